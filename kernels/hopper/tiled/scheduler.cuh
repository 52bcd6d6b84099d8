// The order in which a block takes its tiles. Every warp role walks it on its own.
//
// Units go down a band and then across it, so that the tiles in progress cover a near-square area
// and share their operands in L2. Whole units come first. The k-blocks of the others lie end to end
// in a *stream*, of which each cluster takes an equal stretch. It takes its stretch from the back,
// so that the sums which another cluster needs are ready long before that one asks.
//
// Clusters share lines in L2 only while they are at the same depth of K. All start at depth 0 and
// end at the last, and a whole tile between those pieces starts at the depth reached so far.
#pragma once

#include "../device/groups.cuh"
#include "params.h"

namespace hopper {

struct Tile {
    int row, col;        // in D
    int row_end;         // of the matrix, or of a group's tile
    int batch, y_batch;  // they differ in a grouped GEMM
    int k_begin, k_end;  // in k-blocks
    int stream_start;    // where its k-block 0 lies in the stream; negative if it is not streamed
    int k_first;         // of a streamed tile: loading starts here, and wraps round to k_begin
};

// A block's position in the grid and in its cluster.
template <int kDepth>
struct Seat {
    int cluster, part, rank;  // the rank within its plane
    int down, across;

    HOPPER_DEVICE explicit Seat(const Schedule& plan) {
        const uint32_t plane = plan.plane.quotient(blockIdx.x);
        cluster = plane / kDepth, part = plane % kDepth;
        rank = plan.plane.remainder(blockIdx.x);
        across = plan.cluster_rows.quotient(rank), down = plan.cluster_rows.remainder(rank);
    }
};

// The first of the k-blocks that one plane of a cluster takes.
template <typename Layout>
HOPPER_DEVICE int part_start(int k_blocks, int part) {
    return uint32_t(k_blocks * part) / Layout::kDepth;
}

// Of a consumer warp's group, in the block that takes that part. See TiledForm::tray_room.
template <typename Layout>
HOPPER_DEVICE uint32_t tray_of(int warp, int k_blocks, int part) {
    if (!Layout::kOneTile) return shared_base() + warp / 4 * Layout::kBuffers * kBoxBytes;
    const uint32_t loaded =
        part_start<Layout>(k_blocks, part + 1) - part_start<Layout>(k_blocks, part);
    return shared_base() + (loaded + warp / 4) % Layout::kStages * Layout::kStageBytes;
}

template <typename Layout>
class Scheduler {
  public:
    const Seat<Layout::kDepth> seat;

    HOPPER_DEVICE Scheduler(const TiledParams& params, int k_blocks)
        : seat(params.schedule), plan_(params.schedule), k_blocks_(k_blocks), unit_(seat.cluster) {
        if constexpr (Layout::kStreams) stretch_end_ = stretch_start(seat.cluster + 1);
    }

    HOPPER_DEVICE int k_blocks() const { return k_blocks_; }

    HOPPER_DEVICE void sit_at(int seat) { unit_ = seat; }

    // Where a cluster's stretch of the stream begins.
    HOPPER_DEVICE int stretch_start(int cluster) const {
        const int length = (plan_.units - plan_.whole_units) * k_blocks_;
        return plan_.streamers.quotient(length * min(cluster, int(plan_.streamers.value)));
    }

    // Only a guess where tiles are streamed or grouped.
    HOPPER_DEVICE bool is_at_last() const { return Layout::kOneTile || unit_ >= plan_.units; }

    HOPPER_DEVICE bool next(Tile& tile) {
        const int unit = unit_;
        unit_ += plan_.clusters;
        tile.k_begin = part_start<Layout>(k_blocks_, seat.part);
        tile.k_end = part_start<Layout>(k_blocks_, seat.part + 1);
        tile.stream_start = -1;
        if constexpr (Layout::kGrouped) return place_in_group(unit, tile);
        if ((!Layout::kOneTile || Layout::kSeated) && unit >= plan_.whole_units)
            return Layout::kStreams && next_in_stream(tile);
        place_in_matrix(unit, tile);
        return true;
    }

  private:
    HOPPER_DEVICE bool next_in_stream(Tile& tile) {
        const int start = stretch_start(seat.cluster);
        if (stretch_end_ <= start) return false;
        const int index = uint32_t(stretch_end_ - 1) / k_blocks_;
        tile.stream_start = index * k_blocks_;
        tile.k_begin = max(start - tile.stream_start, 0);
        tile.k_end = stretch_end_ - tile.stream_start;
        const uint32_t done = stretch_start(seat.cluster + 1) - stretch_end_;
        tile.k_first = tile.k_begin ? tile.k_begin : done % k_blocks_;
        stretch_end_ = tile.stream_start;
        place_in_matrix(plan_.whole_units + index, tile);
        return true;
    }

    HOPPER_DEVICE void place_in_matrix(int unit, Tile& tile) const {
        tile.batch = tile.y_batch = plan_.units_per_matrix.quotient(unit);
        unit = plan_.units_per_matrix.remainder(unit);
        const int band = plan_.units_per_band.quotient(unit);
        unit = plan_.units_per_band.remainder(unit);
        const Divisor &height = plan_.band_height, &last_height = plan_.last_band_height;
        const bool is_last = band == plan_.last_band;
        int across = is_last ? last_height.quotient(unit) : height.quotient(unit);
        const int down =
            band * height.value + unit - across * (is_last ? last_height.value : height.value);
        if (band % 2) across = plan_.units_across - 1 - across;  // turn back over cached columns
        tile.row = (down * plan_.cluster_rows.value + seat.down) * Layout::kResultRows;
        tile.col = (across * plan_.cluster_cols + seat.across) * Layout::kResultCols;
        tile.row_end = plan_.rows;
    }

    // The tiles that share an expert's weights are neighbours, and have about as many rows each. So
    // they keep in step, and the weights are fetched once.
    HOPPER_DEVICE bool place_in_group(int unit, Tile& tile) {
        GroupPlace place;
        if (!search_.find(plan_.group_offsets, plan_.groups, plan_.units_across, unit, place))
            return false;
        const int rows = rows_of_a_tile(place.row_end - place.first_row, place.tiles);
        const int across = place.unit / place.tiles;
        tile.row = place.first_row + (place.unit - across * place.tiles) * rows;
        tile.row_end = min(place.row_end, tile.row + rows);
        tile.col = across * Layout::kResultCols;
        tile.batch = 0, tile.y_batch = place.group;
        return true;
    }

    const Schedule& plan_;
    const int k_blocks_;
    int unit_, stretch_end_;
    GroupSearch<Layout::kRows> search_;
};

}  // namespace hopper
