// The forms and params of the kernels for quantised weights. A *token* is one of A's M rows.
#pragma once

#include "packing.h"

namespace hopper {

constexpr int kBoxDepth = 64;  // of 16-bit activations in one swizzled line
constexpr int kGatheredTokens = 32;
constexpr int kQuadBytes = 32 * 16;  // four sums from each lane of a warp: 16 rows by 8 tokens

// Shared memory holds the ring, or the inboxes that take its place, and then two barriers for each
// stage and one for each warp's inbox.
constexpr int kMostWeightsStages = 8;
constexpr int kRingRoom = kSharedBytes - (2 * kMostWeightsStages + 16) * kBarrierBytes;

// Who holds the sums of one tile.
enum Division {
    kWhole,     // one warpgroup for each part of it; a block takes tile after tile
    kStreamed,  // the same, but a tile may be divided along K among blocks, through L2
    kInBlock,   // warpgroups divide K; a block takes one tile
    kInCluster  // the blocks of a cluster do so too
};

struct WeightsForm {
    int tokens;
    int strips;                // for one warpgroup
    int row_groups, k_groups;  // warpgroups, along the rows and along K
    int by_warps;              // mma.sync, and not wgmma
    int division;
    int grouped;
    Packing packing;
    int d_format, c_format, bias_format, activation;
    int has_alpha;
    int stores_pairs;  // D takes a thread's two rows in one store

    HOPPER_BOTH constexpr int groups() const { return row_groups * k_groups; }
    HOPPER_BOTH constexpr int tile_strips() const { return strips * row_groups; }
    HOPPER_BOTH constexpr int quads() const { return strips * tokens / 8; }
    HOPPER_BOTH constexpr bool has_team() const { return division >= kInBlock; }

    // A stage is one chunk deep for each warpgroup along K.
    HOPPER_BOTH constexpr int token_bytes() const { return k_groups * tokens * kChunkDepth * 2; }
    HOPPER_BOTH constexpr int strip_bytes() const { return k_groups * packing.chunk_bytes(); }
    HOPPER_BOTH constexpr int weight_bytes() const { return tile_strips() * strip_bytes(); }

    // Where the sums need them, a whole warpgroup of producers gives up its registers.
    HOPPER_BOTH constexpr bool moves_registers() const {
        return 4 * quads() > (groups() == 2 ? 64 : groups() == 3 ? 48 : 16);
    }
    HOPPER_BOTH constexpr int threads() const {
        return 128 * groups() + (moves_registers() ? 128 : 64);
    }

    // An integer times its scale is not rounded to A's format.
    HOPPER_BOTH constexpr bool scales_sums() const {
        return by_warps && packing.is_integer() && packing.scales;
    }
};

struct WeightsParams {
    Packed packed;
    int head_chunks;  // of each strip, asked of L2 before the previous kernel has ended
    int tokens;
    int stages;
    int box_tokens;                 // fewer than a tile's where that is all there are
    int weights_step, tokens_step;  // 0 where the whole batch shares one matrix
    Divisor split;                  // blocks in a cluster
    int blocks;
    int units;  // tiles in all; with groups, the kernel counts them
    int row_tiles;
    Divisor units_per_matrix, units_per_band, band_width, last_band_width;  // in tiles of tokens
    int last_band;
    int groups;
    const int* group_offsets;
    uint64_t* flags;
    float4* partial_sums;
    int n;
    Epilogue epilogue;  // its rows are tokens
    TileLog tile_log;
    CUtensorMap token_map;  // [batch, box, token, byte]
};

struct PackParams {
    Packing packing;
    Packed packed;
    View codes, scales, zeros, index;  // [k, column]
    int scale_depth, scale_width;
    int n, k;
};

struct GatherParams {
    View from;  // [token, k]
    uint4* to;
    int tokens, k;
    Divisor boxes, tiles;  // along a line, and in one matrix
    const int* order;
    int orders;
    int groups;
    const int* group_offsets;
};

}  // namespace hopper
