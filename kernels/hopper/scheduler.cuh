// The order in which a block takes its tiles. Every warp role walks it on its own.
//
// Units go down a band and then across it, so that the tiles in progress cover a near-square area
// and share their operands in L2. Whole units come first. Those left over after the last full wave
// may be split along K, each over a team of neighbouring clusters.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

struct Tile {
    int row, col;
    int row_end;         // of the matrix, or of the group
    int batch, y_batch;  // they differ in a grouped GEMM
    int k_begin, k_end;  // in k-blocks
    int split_unit;      // counts the split units from 0; negative for a whole one
};

template <int kCols, bool kBare>
class Scheduler {
  public:
    HOPPER_DEVICE Scheduler(const TiledParams& params, int k_blocks)
        : plan_(params.schedule), k_blocks_(k_blocks) {}

    HOPPER_DEVICE int rank() const {
        return blockIdx.x & (plan_.cluster_rows * plan_.cluster_cols - 1);
    }
    HOPPER_DEVICE int cluster() const {
        return blockIdx.x >> (plan_.cluster_rows + plan_.cluster_cols - 2);
    }
    HOPPER_DEVICE int rank_down() const { return rank() & (plan_.cluster_rows - 1); }
    HOPPER_DEVICE int rank_across() const { return rank() >> (plan_.cluster_rows - 1); }
    HOPPER_DEVICE int part() const { return plan_.split.remainder(cluster()); }

    // Only a guess where tiles are split or grouped.
    HOPPER_DEVICE bool is_at_last() const { return unit_ + plan_.clusters >= plan_.units; }

    HOPPER_DEVICE bool next(Tile& tile) {
        int unit = unit_ < 0 ? cluster() : unit_ + plan_.clusters;
        tile.k_begin = 0, tile.k_end = k_blocks_, tile.split_unit = -1;
        if (!kBare && plan_.group_offsets) return place_in_group(unit_ = unit, tile);
        if (unit >= plan_.whole_units) {
            if (kBare) return false;
            const int team = plan_.split.quotient(cluster());
            unit = unit_ < plan_.whole_units ? plan_.whole_units + team : unit_ + plan_.teams;
            if (team >= plan_.teams || unit >= plan_.units) return false;
            tile.split_unit = unit - plan_.whole_units;
            tile.k_begin = plan_.split.quotient(k_blocks_ * part());
            tile.k_end = plan_.split.quotient(k_blocks_ * (part() + 1));
        }
        place_in_matrix(unit_ = unit, tile);
        return true;
    }

  private:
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
        tile.row = (down * plan_.cluster_rows + rank_down()) * kTileRows;
        tile.col = (across * plan_.cluster_cols + rank_across()) * kCols;
        tile.row_end = plan_.rows;
    }

    // The tiles that share an expert's weights are neighbours, so the weights are fetched once.
    HOPPER_DEVICE bool place_in_group(int unit, Tile& tile) {
        for (; group_ < plan_.groups; ++group_) {
            const int first_row = __ldg(plan_.group_offsets + group_);
            tile.row_end = __ldg(plan_.group_offsets + group_ + 1);
            const uint32_t height = ceil_div(tile.row_end - first_row, kTileRows);
            const uint32_t index = unit - units_before_group_;
            if (index < height * plan_.units_across) {
                const int across = index / height;
                tile.row = first_row + (index - across * height) * kTileRows;
                tile.col = (across * plan_.cluster_cols + rank_across()) * kCols;
                tile.batch = 0, tile.y_batch = group_;
                return true;
            }
            units_before_group_ += height * plan_.units_across;
        }
        return false;
    }

    const Schedule& plan_;
    const int k_blocks_;
    int unit_ = -1, group_ = 0, units_before_group_ = 0;
};

}  // namespace hopper
