// Turns a skinny variant into kernel parameters and launches: the passes first, then the GEMM.
#pragma once

#include "../device/ring.cuh"
#include "enqueue_microscaled.h"
#include "variant.h"

namespace hopper {

constexpr int kMostSkinnyStages = 32;
constexpr int kHeadCacheLines = 512;  // for each SM: about 2 us of memory's time in all

// Lines of 8-bit scales that are no whole number of words are copied to ones that are.
ScaleWords micro_scale_words(const Operand& operand, Repacker& repacker) {
    const int blocks = ceil_div(operand.k, scale_depth(operand.block_scales.format));
    View words = operand.block_scales;
    if ((blocks | words.row_stride | words.batch_stride) % 4)
        words = repacker.copy({words, true, operand.lines, blocks, operand.batch}, true).elements;
    words.batch_stride /= 4, words.row_stride /= 4;
    return {words, 0, operand.lines, ceil_div(blocks, 4)};
}

// Gives the ring all the shared memory that the inbox leaves. Returns the bytes used.
int lay_out_shared_memory(SkinnyParams& params, const SkinnyForm& form, int budget_bytes) {
    const bool needs_inbox = params.team.value > 1 || !form.stores_quads || params.y_depth > 1;
    params.inbox_bytes = needs_inbox ? round_up(form.cols / 8, params.team.value) * kPieceBytes : 0;
    // wgmma always reads 64 lines of X, which may reach past the last stage.
    const int last_rows =
        params.sharing == Sharing::kRows ? params.rows - params.group_rows : params.rows;
    const int overreach_bytes = (64 - last_rows - params.cols) * kBlockBytes;
    const int inbox_bytes = std::max(kSkinnyWarps * params.inbox_bytes, overreach_bytes);
    const int per_stage = params.stage_bytes + params.scale_bytes + Ring::kBytesPerStage;
    const int stages =
        std::min({(budget_bytes - inbox_bytes - 8 * kSkinnyWarps) / per_stage, kMostSkinnyStages,
                  round_up(ceil_div(params.k_blocks, params.split.value), 2)});
    params.stages = params.sharing == Sharing::kBlocks ? stages / 2 * 2 : stages;
    params.inbox_offset = params.stages * params.stage_bytes;
    params.scales_offset = params.inbox_offset + inbox_bytes;
    params.barriers_offset = params.scales_offset + params.stages * params.scale_bytes;
    params.inbox_barriers_offset = params.barriers_offset + params.stages * Ring::kBytesPerStage;
    return params.inbox_barriers_offset + 8 * kSkinnyWarps;
}

void enqueue_skinny(Gemm gemm, const Variant& variant, const Device& device, Records records,
                    Launcher& launcher) {
    SkinnyParams params{};
    Repacker repacker(launcher);
    params.y_depth = 1;
    params.rows = variant.rows, params.cols = variant.cols;
    params.sharing = sharing_of(gemm, variant);
    const int group_cols = params.sharing == Sharing::kCols ? variant.cols / 2 : variant.cols;
    SkinnyForm form{group_cols, gemm.microscaled() ? kDecoded
                                : gemm.promotes    ? kPromoted
                                                   : kDirect};
    form.scale_format = gemm.x.block_scales.format;
    params.group_rows = params.sharing == Sharing::kRows ? variant.rows / 2 : variant.rows;
    if (gemm.x.paired) params.group_rows = round_up(params.group_rows, 2 * kShortRun);
    if (gemm.microscaled()) {
        gemm.x = prepare_codes(gemm.x, repacker), gemm.y = prepare_codes(gemm.y, repacker);
        params.x_scales = micro_scale_words(gemm.x, repacker);
        params.x_mx = as_mx(gemm.x), params.y_mx = as_mx(gemm.y);
        repacker.launch();
        params.x_is_ready = true;  // the pass below waits for the repacker before it lets us start
        gemm.y = decode_short_side(gemm, launcher);
        params.y_depth = 16 / gemm.x.bits();
        params.scale_bytes =
            kMostSkinnyRows * params.y_depth * 64 / scale_depth(gemm.x.block_scales.format);
        form.x_format = gemm.x.elements.format;
    } else {
        gemm.x = repacker.copy_if_needed(gemm.x, gemm.x.bits() == 8);
        const bool keeps_x = repacker.empty();
        gemm.y = repacker.copy_if_needed(gemm.y, true);
        params.x_is_ready = keeps_x && !repacker.empty();
        repacker.launch();
        params.x_scales = gemm.x.fp32_scale_words(), params.y_scales = gemm.y.fp32_scale_words();
        params.scale_bytes = gemm.block_scaled() ? 4 * (kMostSkinnyRows + variant.cols) : 0;
        form.mode = gemm.mode();
    }

    params.epilogue = gemm.epilogue;
    params.row_tiles = Divisor(ceil_div(gemm.x.lines, variant.rows));
    params.col_tiles = Divisor(ceil_div(gemm.y.lines, variant.cols));
    form.stores_quads = stores_quads(gemm.epilogue), form.epilogue = gemm.epilogue_form();
    params.sources[0] =
        launcher.source_of(gemm.x, {variant.rows, 1, true, form.run()}, params.maps[0]);
    params.sources[1] =
        launcher.source_of(gemm.y, {variant.cols, 1, params.y_depth == 1}, params.maps[1]);
    params.k_blocks = gemm.x.k_blocks();
    params.split = Divisor(variant.split);
    params.stage_bytes = (variant.rows + params.y_depth * variant.cols) * kBlockBytes;
    params.team = Divisor(variant.split * (params.sharing == Sharing::kBlocks ? 2 : 1));
    params.timeline = records.timeline, params.tile_log = records.tiles;

    const int64_t tiles = int64_t(params.row_tiles.value) * params.col_tiles.value * gemm.batch;
    const int64_t blocks = tiles * variant.split;
    // The first stage arrives behind the whole head, and a promoting loop is too slow to catch up.
    const int deepest = gemm.is_brief() ? 1 : gemm.promotes ? 4 : 16;
    const int head_depth = std::min<int64_t>(
        kHeadCacheLines * std::min<int64_t>(tiles, device.sms) / gemm.x.lines, deepest);
    if (params.x_is_ready || !launcher.has_launched())
        params.heads[0] = gemm.x.head(gemm.x.lines, head_depth, blocks, variant.split);
    if (!launcher.has_launched())
        params.heads[1] = gemm.y.head(gemm.y.lines, 4 * head_depth, blocks, variant.split);
    const bool doubles_up =
        group_cols <= kMostColsForTwoBlocks && tiles > device.clusters[variant.split];
    int shared_bytes = 0;
    if (doubles_up) shared_bytes = lay_out_shared_memory(params, form, (kSharedBytes - 1024) / 2);
    // A warpgroup holds one stage while it waits for its next.
    if (!doubles_up || params.stages < std::min(4, ceil_div(params.k_blocks, variant.split)))
        shared_bytes = lay_out_shared_memory(params, form, kSharedBytes);
    launcher.launch({"skinny/kernel.cuh", "SkinnyGemm", form},
                    {blocks, kSkinnyThreads, shared_bytes, variant.split}, &params);
}

}  // namespace hopper
