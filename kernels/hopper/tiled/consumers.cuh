// The tiled kernel's consumer warpgroups.
#pragma once

#include "../device/mainloop.cuh"
#include "partial_sums.cuh"
#include "seating.cuh"
#include "writer.cuh"

namespace hopper {

// Of a warpgroup, within the tile.
template <typename Layout>
HOPPER_DEVICE int first_row_of(int warp) {
    return Layout::kPingpong ? 0 : warp / 4 * 64 * Layout::kStrips;
}

template <typename Layout>
HOPPER_DEVICE Stages stages_of(int warp) {
    const uint32_t tiles = shared_base() + Layout::kTiles, scales = shared_base() + Layout::kScales;
    const int first_row = first_row_of<Layout>(warp);
    return {tiles + first_row * kBlockBytes,
            tiles + Layout::kRows * kBlockBytes,
            Layout::kStageBytes,
            scales + first_row * 4,
            scales + Layout::kRows * 4,
            Layout::kScaleBytes,
            1};
}

template <typename Layout>
HOPPER_DEVICE Place place_of(const Tile& tile, int part, int warp) {
    constexpr int kSumsPerRow = Layout::kSumsPerRow;
    return {tile.row + first_row_of<Layout>(warp) / kSumsPerRow + warp % 4 * (16 / kSumsPerRow),
            tile.col + part * Layout::kWrittenCols, tile.row_end, tile.batch, tile.y_batch};
}

template <typename Layout>
HOPPER_DEVICE bool lies_outside(const TiledParams& params, const Tile& tile, int warp) {
    return tile.row + first_row_of<Layout>(warp) / Layout::kSumsPerRow >= tile.row_end ||
           tile.col >= params.epilogue.cols;
}

// The held warpgroup has not released the block before, and the ring must take the rest beside it.
// A tile longer than the ring keeps the leader from reaching the barrier twice.
template <typename Layout>
HOPPER_DEVICE Stagger stagger_for(const Tile& tile, bool is_last_tile, int warp) {
    if (Layout::kGroups != 2 || Layout::kPingpong || Layout::kStages < 4) return {};
    const int k_blocks = tile.k_end - tile.k_begin;
    if (k_blocks <= Layout::kStages || tile.row + Layout::kResultRows / 2 >= tile.row_end)
        return {};
    return warp < 4 ? Stagger{true} : Stagger{false, k_blocks - (is_last_tile ? 3 : 2)};
}

// After a block's only tile, a warpgroup waits for its tray as the producer would for that stage.
HOPPER_DEVICE void wait_for_tray(Ring ring, int warp) {
    ring.advance(warp / 4);
    ring.wait_for_space();
}

template <typename Layout, Mode kMode>
HOPPER_DEVICE void consume_tiles(const TiledParams& params, int all_blocks, Ring ring, int warp,
                                 Timeline& timeline) {
    using Writer = TileWriter<Layout>;
    using Value = typename Writer::Value;
    constexpr int kSums = Layout::kStrips * Layout::kCols / 2;
    Scheduler<Layout> scheduler(params, all_blocks);
    const Stages stages = stages_of<Layout>(warp);
    Tile next;
    if constexpr (Layout::kSeated) {
        const int wanted = Seating<Layout>::wanted(), given = Seating<Layout>::given();
        if (given != wanted && wanted < params.schedule.units) skip_blocks(ring, Layout::kStages);
        scheduler.sit_at(given);
    }
    bool has_tile = scheduler.next(next);
    wait_for_previous_kernel();
    let_next_kernel_start();
    Writer writer(params, tray_of<Layout>(warp, all_blocks, scheduler.seat.part), warp);

    for (int count = 0; has_tile; ++count) {
        const Tile tile = next;
        const int k_blocks = tile.k_end - tile.k_begin;
        if constexpr (Layout::kPingpong) {
            if (count % 2 != warp / 4) {
                ring.skip(k_blocks);
                has_tile = scheduler.next(next);
                continue;
            }
            if (count > 0) sync_at(kTurnBarrier + warp / 4, 256);
        }
        const auto move_on = [&] {
            has_tile = !Layout::kOneTile && scheduler.next(next);
            if (Layout::kPingpong && has_tile) arrive_at(kTurnBarrier + 1 - warp / 4, 256);
        };
        if (lies_outside<Layout>(params, tile, warp)) {
            timeline.begin(kWaitingForData);
            skip_blocks(ring, k_blocks);
            move_on();
            continue;
        }

        const Place place = place_of<Layout>(tile, scheduler.seat.part, warp);
        writer.prefetch(place);
        const auto prepare = [&] {
            move_on();
            writer.flush();
            writer.aim_at(place);
            if constexpr (Layout::kOneTile && (Layout::kBuffers || Layout::kDepth > 1))
                wait_for_tray(ring, warp);
            if constexpr (Layout::kDepth > 1)
                ClusterSum<Layout>::invite(params.schedule, scheduler.seat, warp);
        };
        Value sums[kSums] = {};
        if constexpr (Layout::kPromotes) {
            sum_promoting<kMode, Layout::kParts, Layout::kScaleCols>(
                sums, k_blocks, ring, stages, timeline,
                [&](bool, bool) { return writer.write_some(); });
            prepare();
        } else {
            sum_directly<kMode, Layout::kStrips>(
                sums, k_blocks, ring, stages, timeline, [&] { return writer.write_some(); },
                prepare, stagger_for<Layout>(tile, scheduler.is_at_last(), warp));
        }

        if (Layout::kStreams || Layout::kDepth > 1) timeline.begin(kReducing);
        if constexpr (Layout::kStreams)
            if (!add_up_stream<Layout>(sums, params, scheduler, tile, warp)) continue;
        if constexpr (Layout::kDepth > 1) {
            Value own[kSums / Layout::kDepth];
            ClusterSum<Layout>::add_up(own, sums, params.schedule, scheduler, warp);
            timeline.begin(kEpilogue);
            writer.take(own);
        } else {
            timeline.begin(kEpilogue);
            writer.take(sums);
        }
    }
    writer.finish();
}

// A promoting loop that never stops for an epilogue. Each part of the totals leaves behind a
// multiply, between its last promotion in one tile and its first in the next.
template <typename Layout>
HOPPER_DEVICE void consume_running(const TiledParams& params, int k_blocks, Ring ring, int warp,
                                   Timeline& timeline) {
    constexpr int kParts = Layout::kParts;
    Scheduler<Layout> scheduler(params, k_blocks);
    const Stages stages = stages_of<Layout>(warp);
    Tile tile;
    bool has_tile = scheduler.next(tile), has_totals = false;
    wait_for_previous_kernel();
    let_next_kernel_start();
    TileWriter<Layout> writer(params, tray_of<Layout>(warp, k_blocks, 0), warp);
    float totals[Layout::kCols / 2] = {};
    while (has_tile) {
        if (lies_outside<Layout>(params, tile, warp)) {
            timeline.begin(kWaitingForData);
            skip_blocks(ring, k_blocks);
            has_tile = scheduler.next(tile);
            continue;
        }
        const auto meanwhile = [&](bool is_first_block, bool is_last_block) {
            if (is_first_block) {
                timeline.begin(kEpilogue);
                if (has_totals) writer.template write_and_clear<kParts - 1>(totals);
                writer.aim_at(place_of<Layout>(tile, 0, warp));
                has_totals = true, has_tile = scheduler.next(tile);
            }
            if (kParts > 1 && is_last_block) {
                timeline.begin(kEpilogue);
                writer.template write_and_clear<0>(totals);
            }
            return false;
        };
        sum_promoting<Layout::kMode, kParts, Layout::kScaleCols>(totals, k_blocks, ring, stages,
                                                                 timeline, meanwhile);
    }
    timeline.begin(kEpilogue);
    if (has_totals) writer.template write_and_clear<kParts - 1>(totals);
    writer.finish();
}

template <typename Layout, Mode kMode>
HOPPER_DEVICE void consume(const TiledParams& params, int k_blocks, Ring ring, int warp,
                           Timeline& timeline) {
    if constexpr (Layout::kForm.writes_running())
        consume_running<Layout>(params, k_blocks, ring, warp, timeline);
    else
        consume_tiles<Layout, kMode>(params, k_blocks, ring, warp, timeline);
}

}  // namespace hopper
