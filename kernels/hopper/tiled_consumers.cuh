// The tiled kernel's consumer warpgroups, of 64 rows each.
#pragma once

#include "mainloop.cuh"
#include "running_writer.cuh"
#include "split_k.cuh"
#include "tiled_layout.cuh"

namespace hopper {

template <typename Layout>
HOPPER_DEVICE Stages stages_of(const TiledParams& params, int warp) {
    const uint32_t tiles = shared_base() + Layout::kTiles, scales = shared_base() + Layout::kScales;
    const int first_row = warp / 4 * 64;
    return {tiles + first_row * kBlockBytes,
            tiles + Layout::kXBytes,
            Layout::kStageBytes,
            scales + first_row * 4,
            scales + kTileRows * 4,
            params.x_scales.words.present() ? Layout::kScaleBytes : 0u,
            1};
}

// The held warpgroup has not released the block before, and the ring must take the rest beside it.
// A tile longer than the ring keeps the leader from reaching the barrier twice.
template <typename Layout>
HOPPER_DEVICE Stagger stagger_for(const Tile& tile, bool is_last_tile, int warp) {
    static_assert(Layout::kStages >= 4);
    const int k_blocks = tile.k_end - tile.k_begin;
    if (k_blocks <= Layout::kStages || tile.row + 64 >= tile.row_end) return {};
    return warp < 4 ? Stagger{true} : Stagger{false, k_blocks - (is_last_tile ? 3 : 2)};
}

// The mode lies in [kFirst, kLast].
template <typename Layout, Mode kFirst, Mode kLast>
HOPPER_DEVICE void consume_tiles(const TiledParams& params, Product product, Ring ring, int warp,
                                 Timeline& timeline) {
    constexpr bool kDefersWrites = Layout::kDefersWrites;
    constexpr int kCols = Layout::kCols;
    Scheduler<kCols, Layout::kBare> scheduler(params, product.k_blocks);
    TileWriter<kCols, Layout::kBuffers, Layout::kBare> writer(
        params, shared_base() + warp * Layout::kBuffers * kSlabBytes);
    const int first_row = warp / 4 * 64;
    const Stages stages = stages_of<Layout>(params, warp);
    const float alpha = Layout::kBare ? 1 : alpha_with_tensor_scales(params.epilogue);
    const auto meanwhile = [&] { return kDefersWrites && writer.write_some(); };

    Tile next;
    for (bool has_tile = scheduler.next(next); has_tile;) {
        const Tile tile = next;
        const int k_blocks = tile.k_end - tile.k_begin;
        if (tile.row + first_row >= tile.row_end || tile.col >= params.epilogue.cols) {
            timeline.begin(kWaitingForData);
            skip_blocks(ring, k_blocks);
            has_tile = scheduler.next(next);
            continue;
        }

        writer.prefetch_bias(tile);
        TileVectors<kCols> vectors;
        const auto prepare = [&] {
            if constexpr (kDefersWrites) writer.flush();
            writer.aim_at(tile, warp, vectors);
            has_tile = scheduler.next(next);
        };
        float sums[kCols / 2] = {};
        if constexpr (Layout::kPromotes) {
            with_mode<kFirst, kLast>(product.mode, [&](auto mode) {
                sum_promoting<mode.value, Layout::kPromotedParts, kSlabCols>(
                    sums, k_blocks, ring, stages, timeline,
                    [&](bool, bool) { return meanwhile(); });
            });
            prepare();
        } else {
            sum_directly<kFirst, kLast>(sums, product.mode, k_blocks, ring, stages, timeline,
                                        meanwhile, prepare,
                                        stagger_for<Layout>(tile, scheduler.is_at_last(), warp));
        }

        uint32_t slabs = ~0u;
        if (!Layout::kBare && tile.split_unit >= 0) {
            timeline.begin(kReducing);
            slabs = exchange_partial_sums(sums, params,
                                          tile.split_unit * ring.sharers + scheduler.rank(),
                                          scheduler.part(), warp);
        }
        timeline.begin(kEpilogue);
        writer.take(sums, slabs, alpha, vectors);
        if constexpr (!kDefersWrites) writer.write_all();
    }
    if constexpr (kDefersWrites) writer.write_all();
    wait_for_stores<0>();
}

// The bare form's promoting loop, which never stops for an epilogue.
template <typename Layout>
HOPPER_DEVICE void consume_promoted_tiles(const TiledParams& params, Product product, Ring ring,
                                          int warp, Timeline& timeline) {
    constexpr int kCols = Layout::kCols, kParts = Layout::kPromotedParts;
    Scheduler<kCols, true> scheduler(params, product.k_blocks);
    RunningWriter<kCols, kParts> writer(params,
                                        shared_base() + warp * Layout::kBuffers * kSlabBytes);
    const Stages stages = stages_of<Layout>(params, warp);
    float totals[kCols / 2] = {};
    Tile tile;
    for (bool has_tile = scheduler.next(tile); has_tile;) {
        if (tile.row + warp / 4 * 64 >= tile.row_end || tile.col >= params.epilogue.cols) {
            timeline.begin(kWaitingForData);
            skip_blocks(ring, product.k_blocks);
            has_tile = scheduler.next(tile);
            continue;
        }
        const auto meanwhile = [&](bool is_first_block, bool is_last_block) {
            if (is_first_block) {
                timeline.begin(kEpilogue);
                writer.template write_and_clear<kParts - 1>(totals);
                writer.aim_at(tile, warp);
                has_tile = scheduler.next(tile);
            }
            if (kParts > 1 && is_last_block) {
                timeline.begin(kEpilogue);
                writer.template write_and_clear<0>(totals);
            }
            return false;
        };
        sum_promoting<kFp8, kParts, kSlabCols>(totals, product.k_blocks, ring, stages, timeline,
                                               meanwhile);
    }
    timeline.begin(kEpilogue);
    writer.template write_and_clear<kParts - 1>(totals);
    wait_for_stores<0>();
}

}  // namespace hopper
