// A problem of abi.h restated as the kernels see it: two operands made of lines, and an epilogue.
#pragma once

#include "params.h"

namespace hopper {

struct Operand {
    View elements;  // [line, k]
    bool k_major;
    int lines, k, batch;
    View block_scales;  // [line / scale_lines, block]
    int scale_lines;

    int bits() const { return bits_of(elements.format); }
    int64_t pitch() const { return k_major ? elements.row_stride : elements.col_stride; }
    int64_t line_bytes() const { return ceil_div(int64_t(k) * bits(), 8); }
    int k_blocks() const { return ceil_div(line_bytes(), kBlockBytes); }
    bool microscaled() const { return block_scales.present() && block_scales.format != GEMM_FP32; }

    // [line, byte] of an aligned K-major operand.
    View bytes() const {
        return {elements.data, elements.batch_stride * bits() / 8, pitch() * bits() / 8, 1,
                elements.format};
    }

    // Whether TMA can read it where it lies.
    bool aligned() const { return (pitch() | elements.batch_stride) * bits() % 128 == 0; }

    ScaleWords fp32_scale_words() const {
        return {block_scales, scale_lines == 128 ? 7 : 0, lines, k_blocks()};
    }

    // Up to `depth` k-blocks of the first lines, at the start of each of K's `parts`.
    Head head(int most_lines, int depth, int64_t blocks, int parts) const;
};

struct Gemm {
    Operand x, y;
    Epilogue epilogue;
    int batch;
    bool promotes;  // fp8 sums go to fp32 after every k-block
    bool has_tensor_scales;
    int groups;
    const int* group_offsets;
    const int64_t* group_rows;  // on the host

    bool microscaled() const { return x.microscaled(); }
    bool block_scaled() const { return x.block_scales.format == GEMM_FP32; }

    Product product() const;

    // The same work with X and Y exchanged.
    Gemm transposed() const;
};

// Null if the kernels can run the problem.
const char* why_unsupported(const gemm_problem& problem);

// X is A and Y is B. Planning passes null pointers in `data`.
Gemm restate(const gemm_problem& problem, void* const* data);

Gemm oriented_for_tiles(const Gemm& gemm);
Gemm oriented_for_skinny(const Gemm& gemm);

}  // namespace hopper
