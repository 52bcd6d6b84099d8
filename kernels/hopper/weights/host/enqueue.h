// Turns a layer of quantised weights into kernel parameters and launches.
#pragma once

#include "../../host/launcher.h"
#include "variant.h"

namespace hopper {

constexpr int kBandTokens = 1024;
// For each SM. A longer head holds up the first tokens, which arrive behind it.
constexpr int kHeadBytes = 24 << 10;

void enqueue_packing(const Layer& layer, void* const* data, void* prepared, Launcher& launcher) {
    const auto view = [&](int role) { return view_of(layer.problem, data, role); };
    const gemm_tensor& scales = layer.tensor(GEMM_SCALE_B);
    PackParams params{layer.packing,
                      {},
                      view(GEMM_B),
                      view(GEMM_SCALE_B),
                      view(GEMM_ZERO_B),
                      view(GEMM_SCALE_INDEX),
                      scales.rows > 1 ? int(scales.block_rows) : layer.k,
                      scales.cols > 1 ? int(scales.block_cols) : layer.n,
                      layer.n,
                      layer.k};
    lay_out(params.packed, layer, prepared);
    const int64_t strips = int64_t(layer.matrices) * layer.strips;
    if (layer.has(GEMM_SCALE_INDEX))
        launcher.launch({"weights/pack.cuh", "OrderGroups"},
                        {int64_t(layer.matrices) * ceil_div(layer.k, params.scale_depth), 32},
                        &params);
    if (layer.packing.has_factors)
        launcher.launch({"weights/pack.cuh", "FindFactors"}, {strips, 1024}, &params);
    launcher.launch({"weights/pack.cuh", "PackChunks"}, {strips * layer.depth, 128}, &params);
}

// Returns the activations as they will lie in the workspace.
View gather_tokens(const Layer& layer, const View& from, const WeightsParams& gemm,
                   Launcher& launcher) {
    const int boxes = ceil_div(layer.k, kBoxDepth), tiles = ceil_div(layer.m, kGatheredTokens);
    const int64_t pitch = int64_t(boxes) * kBoxDepth;
    const GatherParams params{from,
                              launcher.take<uint4>(pitch / 8 * layer.m * layer.batch),
                              layer.m,
                              layer.k,
                              Divisor(boxes),
                              Divisor(tiles),
                              gemm.packed.order,
                              layer.matrices,
                              layer.groups,
                              gemm.group_offsets};
    launcher.launch({"weights/gather.cuh", "GatherTokens"},
                    {int64_t(boxes) * tiles * layer.batch, 8 * kGatheredTokens}, &params);
    return {params.to, layer.batch > 1 ? pitch * layer.m : 0, pitch, 1, from.format};
}

// One load brings all the boxes of a stage. Past the last box or token it gives zeros.
void map_tokens(WeightsParams& params, const Layer& layer, const View& a, int boxes,
                Launcher& launcher) {
    params.tokens_step = a.batch_stride != 0;
    const cuuint64_t sizes[] = {kBlockBytes, cuuint64_t(layer.m),
                                cuuint64_t(ceil_div(layer.k, kBoxDepth)),
                                cuuint64_t(params.tokens_step ? layer.batch : 1)};
    const cuuint64_t strides[] = {
        cuuint64_t(2 * a.row_stride), kBlockBytes,
        cuuint64_t(params.tokens_step ? 2 * a.batch_stride : kBlockBytes)};
    const cuuint32_t box[] = {kBlockBytes, cuuint32_t(params.box_tokens), cuuint32_t(boxes), 1};
    params.token_map = launcher.map_of(a.data, 4, sizes, strides, box);
}

void schedule_tiles(WeightsParams& params, const Layer& layer, const WeightsVariant& variant) {
    const int across = ceil_div(layer.m, variant.tokens);
    const int width = ceil_div(across, ceil_div(layer.m, kBandTokens));
    params.units = units_of(layer, variant);
    params.row_tiles = ceil_div(layer.n, variant.rows);
    params.units_per_matrix = Divisor(layer.groups ? 1 : across * params.row_tiles);
    params.units_per_band = Divisor(width * params.row_tiles);
    params.last_band = (across - 1) / width;
    params.band_width = Divisor(width);
    params.last_band_width = Divisor(across - params.last_band * width);
    params.split = Divisor(variant.split);
}

void enqueue_weights(const Layer& layer, const WeightsVariant& variant, const Device& device,
                     const gemm_arguments& arguments, const gemm_tile_log& log,
                     Launcher& launcher) {
    const WeightsForm form = form_of(layer, variant);
    WeightsParams params{};
    lay_out(params.packed, layer, arguments.prepared);
    params.tokens = layer.m, params.n = layer.n;
    params.stages = stages_of(variant, form);
    params.weights_step = layer.matrices > 1;
    params.blocks = blocks_of(layer, variant, device);
    params.head_chunks = ceil_div(kHeadBytes, form.tile_strips() * layer.packing.chunk_bytes());
    schedule_tiles(params, layer, variant);
    params.groups = layer.groups;
    params.group_offsets = static_cast<const int*>(arguments.data[GEMM_GROUP_OFFSETS]);
    params.epilogue = restate(layer.problem, arguments.data).epilogue;
    params.tile_log = {log, false};

    View a = view_of(layer.problem, arguments.data, GEMM_A);
    if (layer.gathers()) a = gather_tokens(layer, a, params, launcher);
    params.box_tokens = std::min(variant.tokens, layer.m);  // TMA is slow to fill in zeros
    map_tokens(params, layer, a, 2 * variant.k_groups(), launcher);

    const int64_t streaming_warps = variant.streams ? params.blocks * 4 * form.groups() : 0;
    params.flags = launcher.take<uint64_t>(streaming_warps);
    params.partial_sums = launcher.take<float4>(streaming_warps * form.quads() * 32);
    // With less than all the shared memory, two blocks could land on one SM and leave another idle.
    launcher.launch({"weights/kernel.cuh", "WeightsGemm", form},
                    {params.blocks, form.threads(), kSharedBytes, variant.split}, &params);
}

// A weight times its scale is rounded to A's format, unless that holds it or the sums are scaled.
void declare_precision(const Layer& layer, const WeightsVariant& variant,
                       gemm_precision& precision) {
    const Packing& packing = layer.packing;
    const bool rounds = packing.scale_code == kAsOperand && !form_of(layer, variant).scales_sums();
    precision.accumulator_bits = 24, precision.alignment_bits = 25, precision.block = 16;
    precision.input_bits = !rounds ? 0 : packing.is_bf16() ? 8 : 11;
}

}  // namespace hopper
