// Turns a tiled variant into kernel parameters and launches: the passes first, then the GEMM.
#include <algorithm>

#include "kernels.h"
#include "variant.h"

namespace hopper {
namespace {

// A wave of 128 x 256 tiles in a band of 16 is 2048 square. With short lines the output would push
// Y out of L2 between bands, and X stays there even in a band twice as tall.
int band_tiles(const Gemm& gemm) { return gemm.x.line_bytes() <= 2048 ? 32 : 16; }

template <bool kBare>
Kernel tiled_kernel_for(int cols, bool promotes) {
    switch (cols) {
        case 256:
            return promotes ? tiled_kernel<256, true, kBare>() : tiled_kernel<256, false, kBare>();
        case 192:
            return promotes ? tiled_kernel<192, true, kBare>() : tiled_kernel<192, false, kBare>();
        case 128:
            return promotes ? tiled_kernel<128, true, kBare>() : tiled_kernel<128, false, kBare>();
        default:
            return promotes ? tiled_kernel<64, true, kBare>() : tiled_kernel<64, false, kBare>();
    }
}

// The heads of the lines that the first wave reads, about half a ring deep.
void choose_heads(TiledParams& params, const Gemm& gemm, const Variant& variant) {
    const Schedule& plan = params.schedule;
    const int blocks = plan.clusters * variant.cluster_blocks(), depth = variant.cols > 64 ? 2 : 4;
    const int parts = plan.whole_units ? 1 : variant.split, units_down = plan.band_height.value;
    const int units_across = ceil_div(plan.clusters / parts, units_down);
    params.heads[0] =
        gemm.x.head(units_down * variant.cluster_rows * kTileRows, depth, blocks, parts);
    params.heads[1] =
        gemm.y.head(units_across * variant.cluster_cols * variant.cols, depth, blocks, parts);
}

}  // namespace

Schedule schedule_of(const Gemm& gemm, const Variant& variant, const Device& device) {
    Schedule plan{variant.cluster_rows, variant.cluster_cols};
    plan.rows = gemm.x.lines;
    int units_down = ceil_div(gemm.x.lines, kTileRows * variant.cluster_rows);
    if (gemm.groups) {
        plan.group_offsets = gemm.group_offsets, plan.groups = gemm.groups, units_down = 0;
        for (int group = 0; group < gemm.groups; ++group)
            units_down += ceil_div(gemm.group_rows[group], kTileRows);
    }
    plan.units_across = ceil_div(gemm.y.lines, variant.cols * variant.cluster_cols);
    plan.units = units_down * plan.units_across * gemm.batch;
    plan.units_per_matrix = Divisor(units_down * plan.units_across);
    plan.split = Divisor(variant.split);

    const int band_height = std::min(units_down, band_tiles(gemm) / variant.cluster_rows);
    plan.band_height = Divisor(band_height);
    plan.units_per_band = Divisor(band_height * plan.units_across);
    plan.last_band = (units_down - 1) / band_height;
    plan.last_band_height = Divisor(units_down - plan.last_band * band_height);

    const int resident =
        variant.persistent ? device.clusters[variant.cluster_blocks()] : plan.units * variant.split;
    if (variant.split == 1) {
        // Fewer clusters in as many waves finish as soon, and share more of their operands.
        plan.clusters = gemm.groups ? std::min(resident, plan.units)
                                    : ceil_div(plan.units, ceil_div(plan.units, resident));
        plan.whole_units = plan.units;
    } else {
        plan.whole_units = (plan.units - 1) / resident * resident;
        plan.teams = std::min(resident / variant.split, plan.units - plan.whole_units);
        plan.clusters = plan.whole_units ? resident : plan.teams * variant.split;
    }
    return plan;
}

void enqueue_tiled(Gemm gemm, const Variant& variant, const Device& device, Records records,
                   Launcher& launcher) {
    Repacker repacker(launcher);
    if (gemm.microscaled()) {
        gemm.x = prepare_codes(gemm.x, repacker), gemm.y = prepare_codes(gemm.y, repacker);
        repacker.launch();
        gemm = convert_operands(gemm, variant.routes, records.route, device, launcher);
    } else {
        // Only 16-bit wgmma transposes, and a group may start where a transposed box may not.
        gemm.x = repacker.copy_if_needed(gemm.x, gemm.x.bits() == 8 || gemm.groups);
        gemm.y = repacker.copy_if_needed(gemm.y, gemm.y.bits() == 8);
        repacker.launch();
    }

    TiledParams params{};
    const View& d = gemm.epilogue.d;
    params.sources[0] =
        launcher.source_of(gemm.x, {kTileRows, variant.cluster_cols, !gemm.groups}, params.maps[0]);
    params.sources[1] =
        launcher.source_of(gemm.y, {variant.cols, variant.cluster_rows, true}, params.maps[1]);
    params.d_has_map =
        d.format != GEMM_FP32 && d.col_stride == 1 && (d.row_stride | d.batch_stride) % 8 == 0;
    if (params.d_has_map) params.d_map = launcher.map_of_output(gemm.epilogue, gemm.batch);
    params.product = gemm.product();
    params.schedule = schedule_of(gemm, variant, device);
    params.x_scales = gemm.x.fp32_scale_words(), params.y_scales = gemm.y.fp32_scale_words();
    params.epilogue = gemm.epilogue;
    params.only_rounds = gemm.epilogue.only_scales_to_16_bits() && gemm.epilogue.alpha == 1 &&
                         !gemm.has_tensor_scales;
    params.timeline = records.timeline;
    if (!launcher.has_launched()) choose_heads(params, gemm, variant);

    const int cluster_blocks = variant.cluster_blocks(),
              blocks = params.schedule.clusters * cluster_blocks;
    const int64_t split_tiles =
        int64_t(params.schedule.units - params.schedule.whole_units) * cluster_blocks;
    params.flags =
        launcher.take<uint64_t>(split_tiles * kConsumerWarps * variant.split * variant.split);
    params.partial_sums =
        launcher.take<float4>(split_tiles * variant.split * kTileRows * variant.cols / 4);

    if (variant.may_fold_to_fp8()) {
        params.chosen_product = &records.route->promoted;
        launcher.launch(tiled_kernel_for<false>(variant.cols, true), blocks, cluster_blocks,
                        &params);
    }
    if (variant.routes) params.chosen_product = &records.route->direct;
    const bool bare = params.only_rounds && params.d_has_map && gemm.epilogue.cols % 8 == 0 &&
                      variant.split == 1 && !gemm.groups && !variant.routes &&
                      params.product.mode <= last_bare_mode(gemm.promotes);
    const Kernel kernel = bare ? tiled_kernel_for<true>(variant.cols, gemm.promotes)
                               : tiled_kernel_for<false>(variant.cols, gemm.promotes);
    launcher.launch(kernel, blocks, cluster_blocks, &params);
}

}  // namespace hopper
