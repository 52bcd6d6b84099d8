// Turns a tiled variant into kernel parameters and launches: the passes first, then the GEMM.
#pragma once

#include "enqueue_microscaled.h"
#include "variant.h"

namespace hopper {

Schedule schedule_of(const Gemm& gemm, const Variant& variant, const Waves& waves) {
    Schedule plan{Divisor(variant.cluster_rows), Divisor(variant.plane()), variant.cluster_cols};
    for (int across = 0; across < variant.cluster_cols; ++across)
        plan.x_sharers |= 1 << across * variant.cluster_rows;
    plan.clusters = waves.clusters;
    plan.rows = gemm.epilogue.rows;
    plan.units = waves.units, plan.units_across = waves.units_across;
    plan.whole_units = waves.whole_units;
    plan.streamers = Divisor(std::max(waves.streamers, 1));
    plan.units_per_matrix = Divisor(waves.units_down * waves.units_across);

    const int band_height = hopper::band_height(gemm, variant, waves);
    plan.band_height = Divisor(band_height);
    plan.units_per_band = Divisor(band_height * waves.units_across);
    plan.last_band = (waves.units_down - 1) / band_height;
    plan.last_band_height = Divisor(waves.units_down - plan.last_band * band_height);
    plan.group_offsets = gemm.group_offsets, plan.groups = gemm.groups;
    return plan;
}

// The heads of the lines that the first wave reads, about a ring deep.
void choose_heads(TiledParams& params, const Gemm& gemm, const Variant& variant,
                  const Device& device) {
    const Schedule& plan = params.schedule;
    if (!plan.whole_units) return;  // each stretch of a stream starts somewhere else
    const int clusters = std::min(plan.clusters, device.clusters[variant.cluster_blocks()]);
    const int blocks = clusters * variant.cluster_blocks(), parts = variant.cluster_depth;
    const int depth = variant.rows + variant.cols > 192 || gemm.promotes ? 4 : 8;
    const int units_across =
        std::min(ceil_div(clusters, int(plan.band_height.value)), plan.units_across);
    const int units_down =
        std::max<int>(plan.band_height.value, ceil_div(clusters, plan.units_across));
    params.heads[0] =
        gemm.x.head(units_down * variant.cluster_rows * variant.rows, depth, blocks, parts);
    params.heads[1] =
        gemm.y.head(units_across * variant.cluster_cols * variant.cols, depth, blocks, parts);
}

void map_output(TiledParams& params, const Gemm& gemm, const TiledForm& form, Launcher& launcher) {
    if (form.store > kColsByTma) return;
    const View& d = gemm.epilogue.d;
    const int rows = gemm.epilogue.rows, cols = gemm.epilogue.cols;
    const int size = bits_of(d.format) / 8;
    const int widths[] = {form.slab_cols(), form.written_cols() % form.slab_cols()};
    const bool by_rows = form.store == kRowsByTma;
    const Launcher::Extents extents{size * int64_t(by_rows ? cols : rows), by_rows ? rows : cols,
                                    gemm.batch, size * (by_rows ? d.row_stride : d.col_stride),
                                    size * d.batch_stride};
    for (int i = 0; i < 2 && widths[i]; ++i)
        params.d_maps[i] = by_rows ? launcher.map_of(d.data, extents, 16, size * widths[i])
                                   : launcher.map_of(d.data, extents, widths[i],
                                                     kBlockBytes / form.sums_per_row());
}

void enqueue_tiled(Gemm gemm, const Variant& variant, const Device& device, Records records,
                   Launcher& launcher) {
    const Waves waves = waves_of(gemm, variant, device);
    const uint32_t routes = routes_of(gemm, variant);
    Repacker repacker(launcher);
    if (gemm.microscaled()) {
        gemm.x = prepare_codes(gemm.x, repacker), gemm.y = prepare_codes(gemm.y, repacker);
        repacker.launch();
        gemm = convert_operands(gemm, routes, records.route, device, launcher);
    } else {
        // Only 16-bit wgmma transposes, and a group may start where a transposed box may not.
        gemm.x = repacker.copy_if_needed(gemm.x, gemm.x.bits() != 16 || gemm.groups);
        gemm.y = repacker.copy_if_needed(gemm.y, gemm.y.bits() != 16);
        repacker.launch();
    }

    TiledForm form = tiled_form_of(gemm, variant, waves, gemm.promotes);
    TiledParams params{};
    params.k_blocks = gemm.x.k_blocks();
    params.schedule = schedule_of(gemm, variant, waves);
    const Launcher::Tiling x_tiling{gemm.groups ? kGroupBoxLines : variant.rows,
                                    variant.cluster_cols, !gemm.groups, form.x_run};
    params.sources[0] = launcher.source_of(gemm.x, x_tiling, params.maps[0]);
    params.sources[1] = launcher.source_of(
        gemm.y, {variant.cols, variant.cluster_rows, true, form.y_run}, params.maps[1]);
    params.x_scales = gemm.x.fp32_scale_words(), params.y_scales = gemm.y.fp32_scale_words();
    params.epilogue = gemm.epilogue;
    params.timeline = records.timeline, params.tile_log = records.tiles;
    map_output(params, gemm, form, launcher);
    if (!launcher.has_launched() && !gemm.is_brief()) choose_heads(params, gemm, variant, device);

    const int64_t streaming_blocks = waves.streamers * variant.plane();
    params.flags =
        launcher.take<uint64_t>(form.seated ? kSeats : streaming_blocks * 4 * form.groups());
    params.partial_sums = launcher.take<uint4>(streaming_blocks * variant.rows * variant.cols / 4);

    if (routes) form.routed = true, params.chosen_product = &records.route->product;
    if (routes >> kInt8Route & 1) form.other_mode = kInt8;
    form.routed_to_fp8 = variant.may_fold_to_fp8;
    const int cluster_blocks = variant.cluster_blocks();
    const int64_t blocks = form.seated ? kSeats : int64_t(waves.clusters) * cluster_blocks;
    launcher.launch({"tiled/kernel.cuh", "TiledGemm", form},
                    {blocks, form.threads(), form.shared_bytes(), cluster_blocks}, &params);
}

}  // namespace hopper
