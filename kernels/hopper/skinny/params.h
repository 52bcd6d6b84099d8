// The skinny kernel's form and params.
#pragma once

#include "../device/params.h"

namespace hopper {

constexpr int kSkinnyWarps = 8;  // that multiply
constexpr int kSkinnyThreads = 32 * (kSkinnyWarps + 3);
constexpr int kMostSkinnyRows = 128;
constexpr int kPieceBytes = 16 * 8 * 4;    // of a tile's partial sums
constexpr int kMostColsForTwoBlocks = 32;  // wider kernels need all of an SM's registers

// How the kernel sums, which follows from the formats.
enum Summation { kDirect, kPromoted, kDecoded };

struct SkinnyForm {
    int cols;  // for one warpgroup
    int summation;
    Mode mode;
    int x_format;      // where it is decoded
    int scale_format;  // of X's block scales, if it has any
    int stores_quads;  // D takes four rows in one store
    EpilogueForm epilogue;

    // In which X's lines are dealt (see Pairing).
    HOPPER_BOTH constexpr int run() const {
        return epilogue.activation == GEMM_SWIGLU ? kShortRun : 0;
    }
};

// What the two warpgroups of a tile divide between them.
enum class Sharing { kRows, kCols, kBlocks };

// What the first loads need comes first, in as few cache lines as possible.
struct SkinnyParams {
    Head heads[2];  // of X and Y
    int k_blocks;
    Sharing sharing;
    int rows, cols;  // of a tile
    int group_rows;  // lines of X for the first warpgroup: a multiple of 8, at most 64
    Divisor split;   // blocks in a cluster, which share a tile and divide K
    Divisor row_tiles, col_tiles;
    int stages, stage_bytes, scale_bytes, inbox_bytes;
    int inbox_offset, scales_offset, barriers_offset, inbox_barriers_offset;  // after the tiles
    int y_depth;        // k-blocks of Y in a stage
    bool x_is_ready;    // the preceding kernel is a pass of ours, and does not write X
    Source sources[2];  // of X and Y
    Divisor team;       // warps that hold sums of the same elements
    ScaleWords x_scales, y_scales;
    Epilogue epilogue;
    MxOperand x_mx, y_mx;
    TimelineEvent* timeline;
    TileLog tile_log;
    SourceMaps maps[2];
};

}  // namespace hopper
