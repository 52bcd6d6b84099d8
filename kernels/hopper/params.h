// What the host hands to the kernels.
//
// Every kernel computes D[row, col] = sum over k of X[row, k] Y[col, k]. X and Y are A and B in
// either order, and a *line* is one row of either. A *k-block* is 128 bytes of every line.
#pragma once

#include <cuda.h>
#include <stdint.h>

#include "abi.h"

namespace hopper {

#define HOPPER_BOTH __host__ __device__ __forceinline__

constexpr int kBlockBytes = 128;
constexpr int kBoxBytes = 64 * kBlockBytes;  // 64 lines of one k-block
constexpr int kSharedBytes = 232448;         // the most that a block may have
constexpr int kConsumerWarps = 8;
constexpr int kXWarp = 8, kYWarp = 9, kScaleWarp = 10;
constexpr int kTileRows = 128;
constexpr int kSlabCols = 64;  // a warp stores its 16 rows in slabs this wide

template <typename T, typename U>
HOPPER_BOTH constexpr T ceil_div(T value, U divisor) {
    return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
HOPPER_BOTH constexpr T round_up(T value, U multiple) {
    return ceil_div(value, multiple) * multiple;
}

HOPPER_BOTH constexpr int bits_of(int format) {
    if (format == GEMM_FP32) return 32;
    if (format == GEMM_BF16 || format == GEMM_FP16) return 16;
    return format == GEMM_E2M1 ? 4 : 8;
}

// Which wgmma to issue: a family, plus that family's flags.
using Mode = int;
constexpr Mode kBf16 = 0, kFp16 = 4, kXTransposed = 2, kYTransposed = 1;
constexpr Mode kFp8 = 8, kXE5m2 = 2, kYE5m2 = 1;
constexpr Mode kLastFp8 = kFp8 + kXE5m2 + kYE5m2;
constexpr Mode kInt8 = 12, kBf16FromRegisters = 13;

HOPPER_BOTH constexpr bool is_transposed(Mode mode, Mode operand_flag) {
    return mode < kFp8 && (mode & operand_flag);
}

// A kernel with no k-blocks returns at once.
struct Product {
    Mode mode;
    int k_blocks;
};

// A strided batch of matrices. A stride of zero repeats a vector.
struct View {
    void* data;
    int64_t batch_stride, row_stride, col_stride;
    int format;  // GEMM_ABSENT where the problem has no such tensor

    HOPPER_BOTH bool present() const { return format != GEMM_ABSENT; }
    HOPPER_BOTH int64_t offset(int batch, int row, int col) const {
        return batch * batch_stride + row * row_stride + col * col_stride;
    }
};

struct Epilogue {
    View d, c, bias;
    View x_line_scales, y_line_scales;  // [line, 0]
    const float* tensor_scales[2];      // null where absent
    float alpha, beta;
    int activation;
    int rows, cols;

    bool only_scales_to_16_bits() const {
        return d.format != GEMM_FP32 && !c.present() && !bias.present() &&
               activation == GEMM_IDENTITY && !x_line_scales.present() && !y_line_scales.present();
    }
};

// Block scales as a matrix of 32-bit words: one fp32, or four 8-bit codes along K.
struct ScaleWords {
    View words;      // [line >> line_shift, word]
    int line_shift;  // 7 where 128 lines share their scales
    int lines, words_per_line;
};

// An operand as TMA reads it, in boxes of `box_lines` lines.
struct Source {
    int box_lines;
    int edge_line, edge_lines;  // the tile that crosses the edge, if it has a map of its own
    int batch_step;             // 0 where the whole batch shares one matrix
};

struct SourceMaps {
    CUtensorMap whole, edge;
};

// Divides numbers below 2^31 with one multiply.
struct Divisor {
    uint32_t value, multiplier, shift;

    Divisor() = default;
    explicit Divisor(uint32_t divisor) : value(divisor), shift(0) {
        while ((1ull << shift) < divisor) ++shift;
        multiplier = ceil_div(1ull << (31 + shift), divisor);
    }
    HOPPER_BOTH int quotient(uint32_t number) const {
        return uint32_t(uint64_t(2 * number) * multiplier >> 32) >> shift;
    }
    HOPPER_BOTH int remainder(int number) const { return number - quotient(number) * value; }
};

// A *unit* is the tiles that one cluster computes together.
struct Schedule {
    int cluster_rows, cluster_cols;  // tiles in a unit: 1 or 2 each way
    int clusters;
    int rows;
    int units, units_across;
    int whole_units;  // each of the later units is split along K over a team of clusters
    int teams;
    Divisor split, units_per_matrix, units_per_band, band_height, last_band_height;
    int last_band;
    const int* group_offsets;  // null unless grouped
    int groups;
};

// The first k-blocks of an operand's first lines, shared out evenly among the blocks.
struct Head {
    const uint8_t* data;
    int64_t pitch;
    int lines, lines_each;
    int depth_log2;
    int part_blocks;  // each part of a split K has a head of its own
    Divisor parts;
};

struct TimelineEvent {
    uint64_t phase : 8, start_ns : 56;
};

// What the first loads need comes first, in as few cache lines as possible.
struct TiledParams {
    Head heads[2];  // of X and Y
    Product product;
    const Product* chosen_product;  // replaces `product` where an earlier kernel picks the route
    Schedule schedule;
    Source sources[2];  // of X and Y
    ScaleWords x_scales, y_scales;
    Epilogue epilogue;
    bool d_has_map;
    bool only_rounds;  // to 16 bits: the epilogue has no arithmetic
    float4* partial_sums;
    uint64_t* flags;
    TimelineEvent* timeline;
    SourceMaps maps[2];
    CUtensorMap d_map;
};

// An operand in a microscaling format, K-major, its lines 16-byte aligned and whole blocks long.
struct MxOperand {
    View codes;   // [line, byte]
    View scales;  // [line, block]
    int lines, batch, k;
};

// How a skinny kernel sums, which follows from the formats.
enum class Summation { kDirect, kPromoted, kDecoded };

// What the two warpgroups of a skinny tile divide between them.
enum class Sharing { kRows, kCols, kBlocks };

struct SkinnyParams {
    Head heads[2];  // of X and Y
    Product product;
    Sharing sharing;
    int rows, cols;  // of a tile
    int group_rows;  // lines of X for one warpgroup: a multiple of 8, at most 64
    Divisor split;   // blocks in a cluster, which share a tile and divide K
    Divisor row_tiles, col_tiles;
    int stages, stage_bytes, scale_bytes, inbox_bytes;
    int inbox_offset, scales_offset, barriers_offset, inbox_barriers_offset;  // after the tiles
    int y_depth;        // k-blocks of Y in a stage
    bool stores_quads;  // D takes four rows in one store, with nothing but alpha to apply
    bool x_is_input;    // so it can be read while the preceding pass still runs
    Source sources[2];  // of X and Y
    Divisor team;       // warps that hold sums of the same elements
    ScaleWords x_scales, y_scales;
    Epilogue epilogue;
    MxOperand x_mx, y_mx;
    TimelineEvent* timeline;
    SourceMaps maps[2];
};

struct Kernel {
    const void* function;
    int threads, shared_bytes;
};

}  // namespace hopper
