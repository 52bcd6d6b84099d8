// The tiled kernel's producer warps: one for X, one for Y, one for the scales and one for the log.
#pragma once

#include "../device/producers.cuh"
#include "scheduler.cuh"
#include "seating.cuh"

namespace hopper {

// Every warp passes this once, after all that it can prepare without the barriers.
template <typename Layout>
HOPPER_DEVICE void wait_for_barriers(const Ring& ring) {
    const bool clustered = Layout::kDepth > 1 || ring.sharers > 1;
    if (clustered) cluster_arrive_relaxed();
    sync_at(kStartBarrier, Layout::kThreads);
    if (clustered) cluster_wait();
}

// Every other tile runs backwards along K, starting on what its predecessor left in L2.
HOPPER_DEVICE BlockRange blocks_of(const Tile& tile, bool backwards) {
    const int count = tile.k_end - tile.k_begin;
    return backwards ? BlockRange{tile.k_end - 1, count, -1} : BlockRange{tile.k_begin, count, 1};
}

template <typename Layout>
HOPPER_DEVICE Pairing pairing_of(const TiledParams& params, bool is_y) {
    if constexpr (Layout::kXRun > 0) return {Layout::kXRun, is_y ? 0 : params.epilogue.rows};
    return {Layout::kYRun, is_y ? params.epilogue.cols : 0};
}

// The ring is filled for the wanted seat before the block knows whether it gets it.
template <typename Layout, typename Load>
HOPPER_DEVICE void load_seated(Scheduler<Layout>& scheduler, const Ring& ring, Load load) {
    const auto start = [&] { wait_for_barriers<Layout>(ring), wait_for_previous_kernel(); };
    const int wanted = Seating<Layout>::wanted();
    Tile tile;
    scheduler.sit_at(wanted);
    if (scheduler.next(tile))
        load(tile, BlockRange{0, Layout::kStages, 1}, start);
    else
        start();
    const int given = Seating<Layout>::given(), loaded = given == wanted ? Layout::kStages : 0;
    scheduler.sit_at(given);
    if (scheduler.next(tile)) load(tile, BlockRange{loaded, tile.k_end - loaded, 1}, [] {});
}

// A producer's walk. `load` calls its last argument when it is about to touch the ring.
template <typename Layout, typename Load>
HOPPER_DEVICE void for_each_tile(Scheduler<Layout>& scheduler, const Ring& ring, Load load) {
    if constexpr (Layout::kSeated) return load_seated(scheduler, ring, load);
    int count = 0;
    const auto start = [&] {
        if (count == 0) wait_for_barriers<Layout>(ring), wait_for_previous_kernel();
    };
    for (Tile tile; !(Layout::kOneTile && count) && scheduler.next(tile); ++count) {
        BlockRange blocks = blocks_of(tile, count % 2);
        int wrapped = 0;  // never for a block's first tile
        if (Layout::kStreams && tile.stream_start >= 0) {
            blocks = {tile.k_first, tile.k_end - tile.k_first, 1};
            wrapped = tile.k_first - tile.k_begin;
        }
#pragma unroll 1
        do {
            load(tile, blocks, start);
            blocks = {tile.k_begin, wrapped, 1}, wrapped = 0;
        } while (Layout::kStreams && blocks.count);
    }
    if (count == 0) wait_for_barriers<Layout>(ring);
}

template <typename Layout>
HOPPER_DEVICE void produce_tiles(const TiledParams& params, int k_blocks, Ring& ring, bool is_y,
                                 Timeline& timeline) {
    Scheduler<Layout> scheduler(params, k_blocks);
    const Schedule& plan = params.schedule;
    const int down = scheduler.seat.down, across = scheduler.seat.across;
    const int cluster_rows = plan.cluster_rows.value;
    OperandStream stream{params.maps[is_y],
                         params.sources[is_y],
                         shared_base() + Layout::kTiles + (is_y ? Layout::kRows * kBlockBytes : 0),
                         Layout::kStageBytes,
                         is_y ? Layout::kLoadedCols : Layout::kRows,
                         is_transposed(Layout::kMode, is_y ? kYTransposed : kXTransposed)};
    stream.share = is_y ? down : across;
    stream.sharers = is_y ? cluster_rows : plan.cluster_cols;
    stream.ranks =
        (is_y ? ((1 << cluster_rows) - 1) << cluster_rows * across : plan.x_sharers << down)
        << ring.first_sharer;
    stream.pairing = pairing_of<Layout>(params, is_y);
    for_each_tile(scheduler, ring, [&](const Tile& tile, BlockRange blocks, auto start) {
        if (Layout::kGrouped && !is_y)
            return stream.load_lines(ring, tile.row, tile.row_end - tile.row, blocks, timeline,
                                     start);
        stream.load(ring, is_y ? tile.y_batch : tile.batch,
                    is_y ? tile.col * Layout::kSumsPerCol : tile.row * Layout::kSumsPerRow, blocks,
                    timeline, start);
    });
    timeline.begin(kWaitingForSpace);
}

template <typename Layout>
HOPPER_DEVICE void produce_scales(const TiledParams& params, int k_blocks, Ring ring) {
    constexpr int kRows = Layout::kRows, kScaleCols = Layout::kScaleCols;
    constexpr int kYScales = Layout::kCols / kScaleCols;
    Scheduler<Layout> scheduler(params, k_blocks);
    for_each_tile(scheduler, ring, [&](const Tile& tile, BlockRange blocks, auto start) {
        ScaleStream<kRows> x(params.x_scales, tile.batch, tile.row * Layout::kSumsPerRow, blocks,
                             kRows, pairing_of<Layout>(params, false));
        ScaleStream<kYScales, 1, kScaleCols> y(params.y_scales, tile.y_batch,
                                               tile.col * Layout::kSumsPerCol, blocks, kYScales,
                                               pairing_of<Layout>(params, true));
        start();
        load_scales(ring, shared_base() + Layout::kScales, Layout::kScaleBytes, blocks.count,
                    [&](uint32_t to) { x.copy_next(to), y.copy_next(to + kRows * 4); });
    });
    wait_for_copies();
}

template <typename Layout>
HOPPER_DEVICE void log_tiles(const TiledParams& params, int k_blocks) {
    wait_for_previous_kernel();
    Scheduler<Layout> scheduler(params, k_blocks);
    if constexpr (Layout::kSeated) scheduler.sit_at(Seating<Layout>::given());
    for (Tile tile; scheduler.next(tile);) {
        const int rows = min(Layout::kResultRows, tile.row_end - tile.row);
        if (lane_index() == 0 && rows > 0 && tile.col < params.epilogue.cols)
            params.tile_log.add(tile.batch, tile.row, tile.col, rows, Layout::kResultCols);
        if (Layout::kOneTile) break;
    }
}

}  // namespace hopper
