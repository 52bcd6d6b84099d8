// How a warp's slab lies in its registers, and in the buffer from which it is stored.
#pragma once

#include "../device/finisher.cuh"
#include "params.h"

namespace hopper {

// Of 16-bit results, two to a word. A swapped SwiGLU leaves a warp only its upper eight rows.
template <typename Layout>
struct PairSlab {
    static constexpr int kHalves = 2 / Layout::kSumsPerRow, kWords = kHalves * kSlabCols / 8;
    static constexpr bool kTransposes = Layout::kForm.store == kColsByTma;

    template <typename Value>
    static HOPPER_DEVICE void hold(uint32_t (&pairs)[kWords], const Value* values, int width) {
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
            const Value* pair = values + 4 / kHalves * i;
            if (i < kHalves * width / 8)
                pairs[i] = pack<Layout::kForm.epilogue.d_format>(pair[0], pair[1]);
        }
    }

    // Lines of 128 bytes are swizzled, and the shorter ones of a narrow slab lie end to end.
    static HOPPER_DEVICE void fill(uint32_t buffer, const uint32_t* pairs, int width, int warp) {
        if constexpr (kHalves == 1) return fill_short_lines(buffer, pairs, width, warp);
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (16 * i >= width) continue;
            const uint32_t to =
                kTransposes
                    ? buffer + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2) +
                          i * 16 * kBlockBytes
                : width == kSlabCols ? (buffer + swizzled(lane % 16, lane / 16)) ^ i * 32
                                     : buffer + lane % 16 * width * 2 + lane / 16 * 16 + i * 32;
            store_matrices<kTransposes>(to, pairs + 4 * i, 16 * i + 8 == width);
        }
    }

    // Transposed, into lines of 64 bytes that lie end to end.
    static HOPPER_DEVICE void fill_short_lines(uint32_t buffer, const uint32_t* pairs, int width,
                                               int warp) {
#pragma unroll
        for (int col = 0; col < kSlabCols; col += 32) {
            if (col >= width) continue;
            uint32_t four[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) four[i] = col + 8 * i < width ? pairs[col / 8 + i] : 0;
            const uint32_t to = buffer + (col + lane_index()) * 64 + warp % 4 * 16;
            store_matrices<true>(to, four, false);
        }
    }
};

// Of 32-bit results, and so half as wide. Transposed, it is two boxes of 32 rows.
template <typename Layout>
struct WordSlab {
    static constexpr int kWidth = kSlabCols / 2, kWords = kWidth / 2;
    static constexpr bool kTransposes = Layout::kForm.store == kColsByTma;

    // The swizzle gives two neighbouring rows the same banks, so odd ones start half-way along.
    static HOPPER_DEVICE bool is_rotated(int width) {
        return !kTransposes && width == kWidth && lane_index() / 4 % 2;
    }

    template <typename Value>
    static HOPPER_DEVICE void hold(uint32_t (&words)[kWords], const Value* values, int width) {
#pragma unroll
        for (int i = 0; i < kWords; ++i)
            if (i < width / 2)
                words[i] = as_word(is_rotated(width) ? Value(values[i ^ kWords / 2]) : values[i]);
    }

    static HOPPER_DEVICE void fill(uint32_t buffer, const uint32_t* words, int width, int warp) {
        const int row = row_of_sum(0), col = col_of_sum(0);
#pragma unroll
        for (int i = 0; i < kWords; i += 2) {
            if (i >= width / 2) continue;
            const int down = i / 2 % 2 * 8, across = i / 4 * 8;
            if constexpr (kTransposes) {
                const uint32_t box = buffer + warp / 2 % 2 * (kBoxBytes / 2) + across * kBlockBytes;
#pragma unroll
                for (int next = 0; next < 2; ++next)
                    shared_at<uint32_t>(box + (word_at(col + next, warp % 2 * 16 + row) ^
                                               4 * down)) = words[i + next];
            } else {
                const uint32_t offset =
                    width == kWidth ? (word_at(row, col + 16 * is_rotated(width)) ^ 4 * across)
                                    : 4 * (row * width + col + across);
                shared_at<uint2>(buffer + 4 * down * width + offset) = {words[i], words[i + 1]};
            }
        }
    }

    static HOPPER_DEVICE uint32_t word_at(int line, int word) {
        return swizzled(line, word / 4) + word % 4 * 4;
    }
};

template <typename Layout, bool = Layout::kForm.stages_words()>
struct SlabOf : PairSlab<Layout> {};
template <typename Layout>
struct SlabOf<Layout, true> : WordSlab<Layout> {};

}  // namespace hopper
