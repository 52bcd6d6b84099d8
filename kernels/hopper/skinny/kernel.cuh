// The kernel for products with one short side, whose time is that of reading the weights once.
//
// The weights are X, so the short side is wgmma's width and pads only to 8. A block takes one tile
// of 32 to 128 lines of X, whichever number spreads them evenly over the SMs, and the blocks of a
// cluster split K. Warps 0-7 are the consumers; warps 8, 9 and 10 load X, Y and the scales.
#pragma once

#include "../device/prefetch.cuh"
#include "../device/producers.cuh"
#include "decode_loop.cuh"
#include "writer.cuh"

namespace hopper {

template <int... kFields>
struct SkinnyLayout {
    static constexpr SkinnyForm kForm{kFields...};
    static constexpr int kCols = kForm.cols, kSummation = kForm.summation, kMode = kForm.mode;
    static constexpr bool kScaled = kForm.scale_format != GEMM_ABSENT;
    static constexpr bool kStoresQuads = kForm.stores_quads;
    static constexpr int kXFormat = kForm.x_format, kScaleFormat = kForm.scale_format;
    static constexpr int kRun = kForm.run();
};

template <typename Layout>
HOPPER_DEVICE Pairing pairing_of(const SkinnyParams& params, bool is_x) {
    return {Layout::kRun, is_x ? params.epilogue.rows : 0};
}

// Every warp passes this once, after all that it can prepare without the barriers.
HOPPER_DEVICE void wait_for_barriers(const SkinnyParams& params) {
    sync_at(kStartBarrier, kSkinnyThreads);
    if (params.split.value > 1) cluster_arrive_relaxed();
}

template <typename Layout, typename Start>
HOPPER_DEVICE void load_skinny_scales(const SkinnyParams& params, const SkinnyTile& tile,
                                      BlockRange blocks, Ring ring, Start start) {
    const uint32_t first_stage = shared_base() + params.scales_offset;
    const Pairing pairing = pairing_of<Layout>(params, true);
    if constexpr (Layout::kSummation == kDecoded) {
        constexpr int kWords = Decoding<Layout::kXFormat, Layout::kScaleFormat>::kScaleWords;
        const auto load = [&](auto x) {
            start();
            load_scales(ring, first_stage, params.scale_bytes, blocks.count,
                        [&](uint32_t to) { x.copy_next(to); });
        };
        // Each instruction here is taken from the decoding warps that share this one's scheduler.
        if (kWords > 1 && params.x_scales.is_aligned_to(kWords))
            load(ScaleStream<kMostSkinnyRows, kWords, 1, kWords>(
                params.x_scales, tile.batch, tile.row, blocks, params.rows, pairing));
        else
            load(ScaleStream<kMostSkinnyRows, kWords>(params.x_scales, tile.batch, tile.row, blocks,
                                                      params.rows, pairing));
    } else {
        ScaleStream<Layout::kCols> y(params.y_scales, tile.batch, tile.col, blocks);
        const auto load = [&](auto x) {
            start();
            load_scales(ring, first_stage, params.scale_bytes, blocks.count, [&](uint32_t to) {
                x.copy_next(to), y.copy_next(to + kMostSkinnyRows * 4);
            });
        };
        // This loop can decide a small tile's speed, so it makes no copy that is not needed.
        if (params.rows > 64)
            load(ScaleStream<kMostSkinnyRows>(params.x_scales, tile.batch, tile.row, blocks,
                                              kMostSkinnyRows, pairing));
        else
            load(ScaleStream<64>(params.x_scales, tile.batch, tile.row, blocks, 64, pairing));
    }
    wait_for_copies();
}

template <typename Layout>
HOPPER_DEVICE void produce_skinny_tile(const SkinnyParams& params, const SkinnyTile& tile,
                                       Ring ring, int warp, Timeline& timeline) {
    const BlockRange blocks{tile.k_begin, tile.k_end - tile.k_begin, 1};
    const bool is_y = warp == kSkinnyWarps + 1;
    const auto start = [&] {
        wait_for_barriers(params);
        if (is_y || !params.x_is_ready) wait_for_previous_kernel();
    };
    if (warp < kSkinnyWarps + 2) {
        if (elect_one()) prefetch_maps(params.maps[is_y], params.sources[is_y]);
        __syncwarp();
        OperandStream stream{params.maps[is_y],
                             params.sources[is_y],
                             shared_base() + is_y * params.rows * kBlockBytes,
                             params.stage_bytes,
                             is_y ? params.cols : params.rows,
                             !is_y && is_transposed(Layout::kMode, kXTransposed),
                             is_y && Layout::kSummation == kDecoded ? params.y_depth : 1};
        stream.pairing = pairing_of<Layout>(params, !is_y);
        stream.load(ring, tile.batch, is_y ? tile.col : tile.row, blocks, timeline, start);
    } else if constexpr (Layout::kScaled) {
        load_skinny_scales<Layout>(params, tile, blocks, ring, start);
    } else {
        start();
    }
    if (warp == kSkinnyWarps + 2 && params.tile_log.is_kept()) {
        wait_for_previous_kernel();
        constexpr int kSumsPerResult = Layout::kRun ? 2 : 1;
        if (elect_one())
            params.tile_log.add(tile.batch, tile.row / kSumsPerResult, tile.col,
                                params.rows / kSumsPerResult, params.cols);
        __syncwarp();
    }
}

template <typename Layout, int kSums>
HOPPER_DEVICE void sum_skinny_tile(float (&sums)[kSums], const SkinnyParams& params,
                                   const SkinnyTile& tile, Ring ring, int group,
                                   Timeline& timeline) {
    const bool alternates = params.sharing == Sharing::kBlocks;
    const int first_row = params.sharing == Sharing::kRows ? group * params.group_rows : 0;
    const int first_col = params.sharing == Sharing::kCols ? group * 2 * kSums : 0;
    int k_blocks = tile.k_end - tile.k_begin;
    if (alternates) ring.stage = group, k_blocks = (k_blocks + 1 - group) / 2;
    if (k_blocks == 0) return;

    const uint32_t scales = shared_base() + params.scales_offset;
    Stages at{shared_base() + first_row * kBlockBytes,
              shared_base() + (params.rows + first_col) * kBlockBytes,
              uint32_t(params.stage_bytes),
              scales + first_row * 4,
              scales + kMostSkinnyRows * 4,
              uint32_t(params.scale_bytes),
              alternates ? 2 : 1};
    if constexpr (Layout::kSummation == kDirect) {
        sum_directly<Layout::kMode, 1>(
            sums, k_blocks, ring, at, timeline, [] { return false; }, [] {});
    } else if constexpr (Layout::kSummation == kPromoted) {
        sum_promoting<Layout::kMode, 1, Layout::kScaled ? 1 : 0>(sums, k_blocks, ring, at, timeline,
                                                                 [](bool, bool) { return true; });
    } else {
        at.x_scales =
            scales + first_row * 4 * Decoding<Layout::kXFormat, Layout::kScaleFormat>::kScaleWords;
        sum_decoding<Layout::kXFormat, Layout::kScaleFormat>(sums, k_blocks, ring, at, timeline);
    }
}

template <int... kFields>
struct SkinnyGemm {
    using Layout = SkinnyLayout<kFields...>;
    using Params = SkinnyParams;
    static constexpr int kThreads = kSkinnyThreads;
    static constexpr int kBlocksPerSm = Layout::kCols <= kMostColsForTwoBlocks ? 2 : 1;

    static HOPPER_DEVICE void run(const Params& params) {
        using Writer = SkinnyWriter<Layout>;
        if (threadIdx.x < 32 * kSkinnyWarps)
            prefetch_head(params.heads[threadIdx.x / 128],
                          pairing_of<Layout>(params, threadIdx.x < 128));
        Timeline timeline(params.timeline, 2);
        const int warp = warp_index();
        const bool clustered = params.split.value > 1;
        const Ring ring{shared_base() + params.barriers_offset, params.stages, 1};
        if (warp >= kSkinnyWarps) {
            produce_skinny_tile<Layout>(params, SkinnyTile(params), ring, warp, timeline);
            if (clustered) cluster_wait();
            return;
        }

        ring.init(warp, kSkinnyWarps, Layout::kScaled ? 2 + 32 : 2,
                  params.sharing == Sharing::kBlocks ? kSkinnyWarps / 2 : kSkinnyWarps);
        Writer::init_inbox(params, warp);
        wait_for_barriers(params);
        const SkinnyTile tile(params);
        wait_for_previous_kernel();
        let_next_kernel_start();
        if (clustered) cluster_wait();  // the other blocks' inboxes now exist
        float sums[Layout::kCols / 2] = {};
        // The writer is best set up during the first loads, but one loop cannot spare its
        // registers.
        constexpr bool kSumsFirst =
            Layout::kSummation == kDecoded && Layout::kCols == kMostColsForTwoBlocks;
        if (kSumsFirst) sum_skinny_tile<Layout>(sums, params, tile, ring, warp / 4, timeline);
        const Writer writer(params, tile, warp);
        if (!kSumsFirst) sum_skinny_tile<Layout>(sums, params, tile, ring, warp / 4, timeline);
        timeline.begin(kReducing);
        writer.add_up(sums);
        timeline.begin(kEpilogue);
        writer.write(sums);
    }
};

}  // namespace hopper
