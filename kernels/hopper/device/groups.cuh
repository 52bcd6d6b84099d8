// Finds a unit of work in a grouped product. The groups' sizes are read from device memory.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

struct GroupPlace {
    int group;
    int first_row, row_end;
    uint32_t tiles;  // that its rows make
    uint32_t unit;   // among the group's own
};

// A whole warp searches, each lane in one group of 32: most of a model's experts may have no rows.
template <int kTileRows>
class GroupSearch {
  public:
    // Each tile of rows is `across` units. A search goes on from where the last one ended.
    HOPPER_DEVICE bool find(const int* offsets, int groups, int across, int unit,
                            GroupPlace& place) {
#pragma unroll 1
        for (; first_group_ < groups; first_group_ += 32) {
            const int own = first_group_ + lane_index();
            const int first_row = offsets[min(own, groups)],
                      row_end = offsets[min(own + 1, groups)];
            int tiles_to_end = ceil_div(uint32_t(row_end - first_row), kTileRows);
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const int below = __shfl_up_sync(~0u, tiles_to_end, distance);
                if (lane_index() >= distance) tiles_to_end += below;
            }
            const int end = units_before_ + tiles_to_end * across;
            const int lane = __popc(__ballot_sync(~0u, end <= unit));
            if (lane < 32) {
                place.group = first_group_ + lane;
                place.first_row = __shfl_sync(~0u, first_row, lane);
                place.row_end = __shfl_sync(~0u, row_end, lane);
                place.tiles = ceil_div(uint32_t(place.row_end - place.first_row), kTileRows);
                place.unit = unit - __shfl_sync(~0u, end, lane) + place.tiles * across;
                return true;
            }
            units_before_ = __shfl_sync(~0u, end, 31);
        }
        return false;
    }

  private:
    int first_group_ = 0, units_before_ = 0;
};

}  // namespace hopper
