/* The validator's product in float64. It shares no code with any kernel under test. */
#pragma once

#include "harness/portable.h"

/* A matrix of A or of B transposed: [outer, k]. Strides count elements. */
struct Factor {
    const uint8_t* codes;
    const double* values; /* of every code, for formats of up to 16 bits; else null */
    const double* scales; /* [outer / scale_outer, k / scale_depth], row-major; or null */
    const uint8_t* zero_points; /* one for each scale; or null */
    const int32_t* groups;      /* which scale each k takes, where they are reordered; or null */
    int64_t bits, offset, outer_stride, k_stride;
    int64_t scale_outer, scale_depth, scale_pitch;
};

DEVICE double element(const Factor& factor, int64_t outer, int64_t k) {
    const int64_t at = factor.offset + outer * factor.outer_stride + k * factor.k_stride;
    double value;
    switch (factor.bits) {
        case 4: value = factor.values[factor.codes[at / 2] >> 4 * (at % 2) & 15]; break;
        case 8: value = factor.values[factor.codes[at]]; break;
        case 16: value = factor.values[((const uint16_t*)factor.codes)[at]]; break;
        case 32: value = ((const float*)factor.codes)[at]; break;
        default: value = ((const double*)factor.codes)[at];
    }
    if (!factor.scales) return value;
    const int64_t group = factor.groups ? factor.groups[k] : k / factor.scale_depth;
    const int64_t block = outer / factor.scale_outer * factor.scale_pitch + group;
    if (factor.zero_points) value -= factor.zero_points[block];
    return value * factor.scales[block];
}

/* decoded[rows, k] = rows first_row onwards of the factor. */
KERNEL decode(Factor factor, int64_t first_row, int64_t rows, int64_t k, double* decoded) {
    for (int64_t i = block_x() * THREADS + thread_index(); i < rows * k; i += grid_threads_x())
        decoded[i] = element(factor, first_row + i / k, i % k);
}

constexpr int TILE = 64, DEPTH = 16, SIDE = 4; /* each of 16×16 threads owns 4×4 outputs */

/* sums[m, n] = Σ a·b and, unless it is null, squares[m, n] = Σ (a·b)², from a[m, k] and b[n, k]. */
KERNEL product(const double* a, const double* b, int64_t m, int64_t n, int64_t k, double* sums,
               double* squares) {
    SHARED double a_tile[DEPTH][TILE + 1], b_tile[DEPTH][TILE + 1];
    const int64_t tiles_n = (n + TILE - 1) / TILE;
    const int64_t row0 = block_x() / tiles_n * TILE, col0 = block_x() % tiles_n * TILE;
    const int across = thread_index() % 16, down = thread_index() / 16;
    double sum[SIDE][SIDE] = {}, square[SIDE][SIDE] = {};

    for (int64_t k0 = 0; k0 < k; k0 += DEPTH) {
        const int64_t at = k0 + across;
        for (int line = down; line < TILE; line += 16) {
            a_tile[across][line] = row0 + line < m && at < k ? a[(row0 + line) * k + at] : 0;
            b_tile[across][line] = col0 + line < n && at < k ? b[(col0 + line) * k + at] : 0;
        }
        block_barrier();
#pragma unroll 2
        for (int step = 0; step < DEPTH; ++step)
#pragma unroll
            for (int i = 0; i < SIDE; ++i)
#pragma unroll
                for (int j = 0; j < SIDE; ++j) {
                    const double left = a_tile[step][down + 16 * i];
                    const double right = b_tile[step][across + 16 * j];
                    sum[i][j] += left * right;
                    square[i][j] += (left * left) * (right * right);
                }
        block_barrier();
    }
#pragma unroll
    for (int i = 0; i < SIDE; ++i)
#pragma unroll
        for (int j = 0; j < SIDE; ++j) {
            const int64_t row = row0 + down + 16 * i, col = col0 + across + 16 * j;
            if (row >= m || col >= n) continue;
            sums[row * n + col] = sum[i][j];
            if (squares) squares[row * n + col] = square[i][j];
        }
}
