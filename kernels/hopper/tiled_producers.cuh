// The tiled kernel's producer warps: one for X, one for Y and one for the scales.
#pragma once

#include "producers.cuh"
#include "tiled_layout.cuh"

namespace hopper {

// Every other tile runs backwards along K, starting on what its predecessor left in L2.
HOPPER_DEVICE BlockRange blocks_of(const Tile& tile, bool backwards) {
    const int count = tile.k_end - tile.k_begin;
    return backwards ? BlockRange{tile.k_end - 1, count, -1} : BlockRange{tile.k_begin, count, 1};
}

// A producer's walk. `load` calls its last argument when it is about to touch the ring.
template <typename Scheduler, typename Load>
HOPPER_DEVICE void for_each_tile(Scheduler& scheduler, const Ring& ring, Load load) {
    int count = 0;
    for (Tile tile; scheduler.next(tile); ++count)
        load(tile, blocks_of(tile, count % 2), [&] {
            if (count == 0) wait_for_barriers(ring);
        });
    if (count == 0) wait_for_barriers(ring);
}

template <typename Layout>
HOPPER_DEVICE void produce_tiles(const TiledParams& params, Product product, Ring ring, bool is_y,
                                 Timeline& timeline) {
    constexpr int kCols = Layout::kCols;
    Scheduler<kCols, Layout::kBare> scheduler(params, product.k_blocks);
    const Schedule& plan = params.schedule;
    const int down = scheduler.rank_down(), across = scheduler.rank_across();
    OperandStream stream{params.maps[is_y],
                         params.sources[is_y],
                         shared_base() + Layout::kTiles + is_y * Layout::kXBytes,
                         Layout::kStageBytes,
                         is_y ? kCols : kTileRows,
                         is_transposed(product.mode, is_y ? kYTransposed : kXTransposed)};
    stream.share = is_y ? down : across;
    stream.sharers = is_y ? plan.cluster_rows : plan.cluster_cols;
    stream.ranks = is_y ? 3 << 2 * across : (1 | 1 << plan.cluster_rows) << down;
    for_each_tile(scheduler, ring, [&](const Tile& tile, BlockRange blocks, auto start) {
        stream.load(ring, is_y ? tile.y_batch : tile.batch, is_y ? tile.col : tile.row, blocks,
                    timeline, start);
    });
    timeline.begin(kWaitingForSpace);
    if (!is_y && ring.sharers > 1) ring.wait_until_drained();
}

template <typename Layout>
HOPPER_DEVICE void produce_scales(const TiledParams& params, Product product, Ring ring) {
    constexpr int kCols = Layout::kCols;
    Scheduler<kCols, Layout::kBare> scheduler(params, product.k_blocks);
    for_each_tile(scheduler, ring, [&](const Tile& tile, BlockRange blocks, auto start) {
        ScaleStream<kTileRows> x(params.x_scales, tile.batch, tile.row, blocks);
        ScaleStream<kCols / kSlabCols, 1, kSlabCols> y(params.y_scales, tile.y_batch, tile.col,
                                                       blocks);
        start();
        load_scales(ring, shared_base() + Layout::kScales, Layout::kScaleBytes, blocks.count,
                    [&](uint32_t to) { x.copy_next(to), y.copy_next(to + kTileRows * 4); });
    });
    wait_for_copies();
}

}  // namespace hopper
