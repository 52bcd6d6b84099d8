// The order in which a block takes its tiles. Every warp walks it on its own, with all its lanes.
//
// Tiles go across a band of tokens and then down the rows, so that the band stays in L2. Streamed
// tiles are shared out as the tiled kernel's are: see tiled/scheduler.cuh.
#pragma once

#include "../device/groups.cuh"
#include "params.h"

namespace hopper {

struct WeightsTile {
    int strip, token;
    int token_end;       // of the matrix, or of the group
    int batch, matrix;   // of A and D, and of the weights
    int k_begin, k_end;  // in chunks
    int k_first;         // loading starts here, and wraps round to k_begin
    int stream_start;    // where its chunk 0 lies in the stream
};

template <typename Layout>
class WeightsScheduler {
    static constexpr WeightsForm kForm = Layout::kForm;
    static constexpr int kTokens = kForm.tokens, kTileStrips = kForm.tile_strips();
    static constexpr bool kGrouped = kForm.grouped, kHasTeam = kForm.has_team();
    static constexpr bool kStreams = kForm.division == kStreamed;

  public:
    // With groups, only once the previous kernel has ended.
    HOPPER_DEVICE explicit WeightsScheduler(const WeightsParams& params)
        : params_(params), unit_(blockIdx.x), whole_units_(params.units) {
        if constexpr (kGrouped) {
            int tiles = 0;
#pragma unroll 1
            for (int first = 0; first < params.groups; first += 32)
                tiles += __reduce_add_sync(~0u, tiles_of(first + lane_index()));
            whole_units_ = tiles * params.row_tiles;
        }
        if constexpr (kStreams) {
            const int units = whole_units_;
            whole_units_ = max(units / params.blocks - 1, 0) * params.blocks;
            const int length = (units - whole_units_) * params.packed.depth;
            stretch_ = length / params.blocks, longer_stretches_ = length % params.blocks;
            stretch_end_ = stretch_start(blockIdx.x + 1);
        }
    }

    HOPPER_DEVICE int stretch_start(int block) const {
        return block * stretch_ + min(block, longer_stretches_);
    }

    HOPPER_DEVICE bool next(WeightsTile& tile) {
        const int depth = params_.packed.depth;
        int unit = unit_;
        unit_ += params_.blocks;
        tile.k_first = tile.k_begin = 0, tile.k_end = depth;
        if constexpr (kHasTeam) {
            const int part = params_.split.remainder(unit);
            tile.k_first = tile.k_begin = params_.split.quotient(depth * part);
            tile.k_end = params_.split.quotient(depth * (part + 1));
            unit = params_.split.quotient(unit);
        } else if (unit >= whole_units_) {
            if (!kStreams) return false;
            const int start = stretch_start(blockIdx.x);
            if (stretch_end_ <= start) return false;
            const int index = uint32_t(stretch_end_ - 1) / depth;
            tile.stream_start = index * depth;
            tile.k_begin = max(start - tile.stream_start, 0);
            tile.k_end = stretch_end_ - tile.stream_start;
            const uint32_t done = stretch_start(blockIdx.x + 1) - stretch_end_;
            tile.k_first = tile.k_begin ? tile.k_begin : done % depth;
            stretch_end_ = tile.stream_start;
            unit = whole_units_ + index;
        }
        if constexpr (kGrouped)
            place_in_group(unit, tile);
        else
            place_in_matrix(unit, tile);
        return true;
    }

  private:
    HOPPER_DEVICE void place_in_matrix(int unit, WeightsTile& tile) const {
        tile.batch = params_.units_per_matrix.quotient(unit);
        tile.matrix = tile.batch * params_.weights_step;
        unit = params_.units_per_matrix.remainder(unit);
        const int band = params_.units_per_band.quotient(unit);
        unit = params_.units_per_band.remainder(unit);
        const Divisor &width = params_.band_width, &last_width = params_.last_band_width;
        const bool is_last = band == params_.last_band;
        const int down = is_last ? last_width.quotient(unit) : width.quotient(unit);
        const int across = unit - down * (is_last ? last_width.value : width.value);
        tile.strip = down * kTileStrips;
        tile.token = (band * width.value + across) * kTokens;
        tile.token_end = params_.tokens;
    }

    HOPPER_DEVICE int tiles_of(int group) const {
        if (group >= params_.groups) return 0;
        const int* offsets = params_.group_offsets + group;
        return ceil_div(uint32_t(offsets[1] - offsets[0]), kTokens);
    }

    // A stream is taken from the back, so each search starts anew.
    HOPPER_DEVICE void place_in_group(int unit, WeightsTile& tile) const {
        GroupPlace place;
        GroupSearch<kTokens>().find(params_.group_offsets, params_.groups, params_.row_tiles, unit,
                                    place);
        const int down = place.unit / place.tiles;
        tile.batch = 0, tile.matrix = place.group * params_.weights_step;
        tile.strip = down * kTileStrips;
        tile.token = place.first_row + (place.unit - down * place.tiles) * kTokens;
        tile.token_end = place.row_end;
    }

    const WeightsParams& params_;
    int unit_, whole_units_;
    int stretch_ = 0, longer_stretches_ = 0, stretch_end_ = 0;
};

}  // namespace hopper
