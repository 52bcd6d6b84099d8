// What the host hands to every kernel.
//
// Every kernel computes D[row, col] = sum over k of X[row, k] Y[col, k]. X and Y are A and B in
// either order, and a *line* is one row of either. A *k-block* is 128 bytes of every line.
//
// A kernel is compiled for a *form*: a struct of ints that fixes its tile, formats and epilogue.
// Its *params* hold what may change from one launch to the next.
#pragma once

#include <cuda.h>
#include <stdint.h>

#include "tile_log.h"

namespace hopper {

#define HOPPER_BOTH __host__ __device__ __forceinline__

constexpr int kBlockBytes = 128;
constexpr int kBoxBytes = 64 * kBlockBytes;  // 64 lines of one k-block
constexpr int kSharedBytes = 232448;         // the most that a block may have
constexpr int kBarrierBytes = 8;

template <typename T, typename U>
HOPPER_BOTH constexpr T ceil_div(T value, U divisor) {
    return (value + divisor - 1) / divisor;
}

template <typename T, typename U>
HOPPER_BOTH constexpr T round_up(T value, U multiple) {
    return ceil_div(value, multiple) * multiple;
}

HOPPER_BOTH constexpr int least(int one, int other) { return one < other ? one : other; }
HOPPER_BOTH constexpr int most(int one, int other) { return one > other ? one : other; }

HOPPER_BOTH constexpr int bits_of(int format) {
    if (format == GEMM_FP32 || format == GEMM_TF32 || format == GEMM_INT32) return 32;
    if (format == GEMM_BF16 || format == GEMM_FP16) return 16;
    return format == GEMM_E2M1 ? 4 : 8;
}

// Which wgmma to issue: a family, plus that family's flags.
using Mode = int;
constexpr Mode kBf16 = 0, kFp16 = 4, kXTransposed = 2, kYTransposed = 1;
constexpr Mode kFp8 = 8, kXE5m2 = 2, kYE5m2 = 1, kBothE5m2 = kFp8 + kXE5m2 + kYE5m2;
constexpr Mode kInt8 = 12, kTf32 = 13, kBf16FromRegisters = 14;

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

// SwiGLU multiplies line j of B, a gate, by line j + `half`. So that one lane gets both sums, a
// tile *deals* B's lines: a run of gates, the same run of the second half, and so on.
struct Pairing {
    int run = 0, half = 0;  // either is 0 for lines that keep their order

    HOPPER_BOTH bool applies() const { return run && half; }

    // Where a dealt line lies in B. Those past the end repeat the last pair.
    HOPPER_BOTH int line_of(int dealt) const {
        if (!applies()) return dealt;
        const uint32_t runs = uint32_t(dealt) / run;
        return least(runs / 2 * run + uint32_t(dealt) % run, half - 1) + runs % 2 * half;
    }
};

// A lane's sums lie 8 rows or columns apart. A box with K outermost has 64 lines.
constexpr int kShortRun = 8, kLongRun = 64;

// The steps that an epilogue has.
struct EpilogueForm {
    int d_format, c_format, bias_format;  // GEMM_ABSENT where there is none
    int bias_follows_rows;
    int has_alpha;  // other than 1, or a tensor's scale
    int has_row_scales, has_col_scales;
    int activation;

    HOPPER_BOTH constexpr bool reads_tensors() const {
        return c_format || bias_format || has_row_scales || has_col_scales;
    }
};

struct Epilogue {
    View d, c, bias;
    View x_line_scales, y_line_scales;  // [line, 0]
    const float* tensor_scales[2];      // null where absent
    float alpha, beta;
    int activation;
    int rows, cols;  // of D, which SwiGLU makes half as wide as C and the bias
};

// Block scales as a matrix of 32-bit words: one fp32, or four 8-bit codes along K.
struct ScaleWords {
    View words;      // [line >> line_shift, word]
    int line_shift;  // 7 where 128 lines share their scales
    int lines, words_per_line;

    // Whether every line starts and ends at a multiple of `count` words, which is a power of two.
    HOPPER_BOTH bool is_aligned_to(int count) const {
        const int64_t first = reinterpret_cast<uintptr_t>(words.data) / 4;
        return (first | words.batch_stride | words.row_stride | words_per_line) % count == 0;
    }
};

// An operand as TMA reads it, in boxes of `box_lines` lines.
struct Source {
    int box_lines;
    int edge_line, edge_lines;  // the tile that crosses the edge, if it has a map of its own
    int batch_step;             // 0 where the whole batch shares one matrix
    int takes_turns;            // blocks that share a tile load whole stages in turn, not parts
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

// Which SM computes which tile, for a burn-in.
struct TileLog {
    gemm_tile_log log;
    bool x_is_b;

    __device__ __forceinline__ bool is_kept() const { return log.count; }

    // By one thread, with X's lines as rows.
    __device__ __forceinline__ void add(int batch, int row, int col, int rows, int cols) const {
        if (x_is_b)
            gemm_log_tile(log, batch, col, row, cols, rows);
        else
            gemm_log_tile(log, batch, row, col, rows, cols);
    }
};

// An operand in a microscaling format, K-major, its lines 16-byte aligned and whole blocks long.
struct MxOperand {
    View codes;   // [line, byte]
    View scales;  // [line, block]
    int lines, batch, k;
};

}  // namespace hopper
