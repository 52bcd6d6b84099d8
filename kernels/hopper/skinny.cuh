// The kernel for products with one short side, whose time is that of reading the weights once.
//
// The weights are X, so the short side is wgmma's width and pads only to 16. A block takes one tile
// of 32 to 128 lines of X, whichever number spreads them evenly over the SMs, and the blocks of a
// cluster split K. Warps 0-7 are the consumers; warps 8, 9 and 10 load X, Y and the scales.
#pragma once

#include "decode_loop.cuh"
#include "prefetch.cuh"
#include "producers.cuh"
#include "skinny_writer.cuh"

namespace hopper {

constexpr int kSkinnyThreads = 32 * (kConsumerWarps + 3);

// Every warp passes this once, after all that it can prepare without the barriers.
HOPPER_DEVICE void wait_for_barriers(const SkinnyParams& params) {
    sync_at(kStartBarrier, kSkinnyThreads);
    if (params.split.value > 1) cluster_arrive_relaxed();
}

template <int kCols, Summation kSummation, typename Start>
HOPPER_DEVICE void load_skinny_scales(const SkinnyParams& params, const SkinnyTile& tile,
                                      BlockRange blocks, Ring ring, Start start) {
    const uint32_t first_stage = shared_base() + params.scales_offset;
    if constexpr (kSummation == Summation::kDecoded) {
        with_mx_formats(params.x_mx, [&](auto format, auto scale_format) {
            constexpr int kWords = Decoding<format.value, scale_format.value>::kScaleWords;
            ScaleStream<kTileRows, kWords> x(params.x_scales, tile.batch, tile.row, blocks,
                                             params.rows);
            start();
            load_scales(ring, first_stage, params.scale_bytes, blocks.count,
                        [&](uint32_t to) { x.copy_next(to); });
        });
    } else {
        ScaleStream<kCols> y(params.y_scales, tile.batch, tile.col, blocks);
        const auto load = [&](auto x) {
            start();
            load_scales(ring, first_stage, params.scale_bytes, blocks.count,
                        [&](uint32_t to) { x.copy_next(to), y.copy_next(to + kTileRows * 4); });
        };
        // This loop can decide a small tile's speed, so it makes no copy that is not needed.
        if (params.rows > 64)
            load(ScaleStream<kTileRows>(params.x_scales, tile.batch, tile.row, blocks));
        else
            load(ScaleStream<64>(params.x_scales, tile.batch, tile.row, blocks));
    }
    wait_for_copies();
}

template <int kCols, Summation kSummation>
HOPPER_DEVICE void produce_skinny_tile(const SkinnyParams& params, const SkinnyTile& tile,
                                       Ring ring, int warp, bool scaled, Timeline& timeline) {
    const BlockRange blocks{tile.k_begin, tile.k_end - tile.k_begin, 1};
    const bool is_y = warp == kYWarp;
    const auto start = [&] {
        wait_for_barriers(params);
        if (is_y || !params.x_is_input) wait_for_previous_kernel();
    };
    if (warp != kScaleWarp) {
        if (elect_one()) prefetch_maps(params.maps[is_y], params.sources[is_y]);
        __syncwarp();
        const OperandStream stream{params.maps[is_y],
                                   params.sources[is_y],
                                   shared_base() + is_y * params.rows * kBlockBytes,
                                   params.stage_bytes,
                                   is_y ? params.cols : params.rows,
                                   !is_y && is_transposed(params.product.mode, kXTransposed),
                                   is_y && kSummation == Summation::kDecoded ? params.y_depth : 1};
        stream.load(ring, tile.batch, is_y ? tile.col : tile.row, blocks, timeline, start);
    } else if (!scaled) {
        start();
    } else if constexpr (kSummation != Summation::kDirect) {
        load_skinny_scales<kCols, kSummation>(params, tile, blocks, ring, start);
    }
}

template <Summation kSummation, int kSums>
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
              scales + kTileRows * 4,
              params.x_scales.words.present() ? params.scale_bytes : 0u,
              alternates ? 2 : 1};
    if constexpr (kSummation == Summation::kDirect) {
        sum_directly<kBf16, kLastFp8>(
            sums, params.product.mode, k_blocks, ring, at, timeline, [] { return false; }, [] {});
    } else if constexpr (kSummation == Summation::kPromoted) {
        with_mode<kFp8, kLastFp8>(params.product.mode, [&](auto mode) {
            sum_promoting<mode.value, 1, 1>(sums, k_blocks, ring, at, timeline,
                                            [](bool, bool) { return true; });
        });
    } else {
        with_mx_formats(params.x_mx, [&](auto format, auto scale_format) {
            at.x_scales =
                scales + first_row * 4 * Decoding<format.value, scale_format.value>::kScaleWords;
            sum_decoding<format.value, scale_format.value>(sums, k_blocks, ring, at, timeline);
        });
    }
}

template <int kCols, Summation kSummation>
__global__ __launch_bounds__(
    kSkinnyThreads, kCols <= kMostColsForTwoBlocks
                        ? 2
                        : 1) void skinny_gemm(const __grid_constant__ SkinnyParams params) {
    using Writer = SkinnyWriter<kCols, kSummation>;
    if (threadIdx.x < 32 * kConsumerWarps) prefetch_heads(params.heads);
    Timeline timeline(params.timeline);
    const int warp = warp_index();
    const bool scaled = kSummation != Summation::kDirect && params.x_scales.words.present();
    const bool clustered = params.split.value > 1;
    const Ring ring{shared_base() + params.barriers_offset, params.stages, 1};
    if (warp >= kConsumerWarps) {
        produce_skinny_tile<kCols, kSummation>(params, SkinnyTile(params), ring, warp, scaled,
                                               timeline);
        if (clustered) cluster_wait();
        return;
    }

    ring.init(warp, scaled ? 2 + 32 : 2,
              params.sharing == Sharing::kBlocks ? kConsumerWarps / 2 : kConsumerWarps);
    Writer::init_inbox(params, warp);
    if (kSummation == Summation::kPromoted && !scaled)
        fill_with_ones(shared_base() + params.scales_offset, params.scale_bytes);
    wait_for_barriers(params);
    const SkinnyTile tile(params);
    wait_for_previous_kernel();
    if (clustered) cluster_wait();  // the other blocks' inboxes now exist
    float sums[kCols / 2] = {};
    // The writer is best set up during the first loads, but one loop cannot spare its registers.
    constexpr bool kSumsFirst = kSummation == Summation::kDecoded && kCols == kMostColsForTwoBlocks;
    if (kSumsFirst) sum_skinny_tile<kSummation>(sums, params, tile, ring, warp / 4, timeline);
    const Writer writer(params, tile, warp);
    if (!kSumsFirst) sum_skinny_tile<kSummation>(sums, params, tile, ring, warp / 4, timeline);
    timeline.begin(kReducing);
    writer.add_up(sums);
    timeline.begin(kEpilogue);
    writer.write(sums);
}

template <int kCols, Summation kSummation>
Kernel skinny_kernel() {
    return {reinterpret_cast<const void*>(skinny_gemm<kCols, kSummation>), kSkinnyThreads};
}

}  // namespace hopper
