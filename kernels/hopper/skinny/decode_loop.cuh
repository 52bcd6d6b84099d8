// The main loop that reads microscaled weights (X) once, and decodes them to bf16 in registers.
//
// A thread takes 32 adjacent bytes from each of its two rows, and pairs elements as they fall out
// of a word most cheaply. That shuffles K, so the pass that decodes Y shuffles it alike.
#pragma once

#include "../device/mainloop.cuh"
#include "../device/microscaling.cuh"

namespace hopper {

// Where the multiply expects element `k` of Y, when X has `bits` an element.
HOPPER_DEVICE int shuffled_k(int k, int bits) {
    const int per_word = 32 / bits, per_thread = 8 * per_word, within = k % (4 * per_thread);
    const int thread = within / per_thread, word = within % per_thread / per_word;
    const int pair = word * per_word / 2 + k % (per_word / 2);
    return k - within + 8 * pair + 2 * thread + k % per_word / (per_word / 2);
}

// Moves sign and magnitude of elements `pair` and `pair` + half a word into two bf16s, which then
// hold their values times 2^-126 (e2m1) or 2^-120 (e4m3), subnormals included.
template <int kFormat>
HOPPER_DEVICE uint32_t spread_pair(uint32_t word, int pair) {
    if constexpr (kFormat == GEMM_E2M1) {
        if (pair >= 2) word >>= 8;
        const uint32_t twice =
            pair % 2 ? (word & 0x00F000F0) * 0x104 : (word & 0x000F000F) * 0x1040;
        return twice & 0x81C081C0;
    } else {
        if (pair == 0) word <<= 8;
        return (word & 0x80008000) | (word >> 4 & 0x07F007F0);
    }
}

// The bf16 pair that turns spread codes into their scaled values times 2^-kHeadroom.
template <int kFormat, int kScaleFormat>
HOPPER_DEVICE uint32_t multiplier(uint32_t scale_code, uint4 codes) {
    constexpr int kShift = (kFormat == GEMM_E2M1 ? 126 : 120) - kHeadroom;
    if constexpr (kScaleFormat == GEMM_E4M3) {
        const float scale =
            decode_scale(scale_code, GEMM_E4M3) * __int_as_float((127 + kShift) << 23);
        return __byte_perm(__float_as_uint(scale), 0, 0x3232);
    } else {
        bool unfit = scale_code + kShift >= 255;
        unfit |= scale_code < kHeadroom + 3 && (codes.x | codes.y | codes.z | codes.w);
        if constexpr (kFormat == GEMM_E4M3) {
            const auto nans = [](uint32_t word) { return (word & 0x7F7F7F7F) + 0x01010101; };
            unfit |=
                ((nans(codes.x) | nans(codes.y) | nans(codes.z) | nans(codes.w)) & 0x80808080) != 0;
        }
        return unfit ? 0x7FFF7FFF : (scale_code + kShift) * 0x00800080;
    }
}

HOPPER_DEVICE uint32_t multiply_bf16_pairs(uint32_t left, uint32_t right) {
    uint32_t product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
    return product;
}

template <int kFormat, int kScaleFormat>
struct Decoding {
    static constexpr int kPairsPerWord = 16 / bits_of(kFormat);
    static constexpr int kYBoxes = 16 / bits_of(kFormat);  // k-blocks of Y to one of X
    static constexpr int kScaleWords = kYBoxes * 16 / scale_depth(kScaleFormat);
};

template <int kFormat, int kScaleFormat, int kSums>
HOPPER_DEVICE void sum_decoding(float (&totals)[kSums], int k_blocks, Ring& ring, const Stages& at,
                                Timeline& timeline) {
    using Shape = Decoding<kFormat, kScaleFormat>;
    constexpr int kBoxesPerChunk = Shape::kYBoxes / 2, kWordsPerBox = 4 / kBoxesPerChunk;
    const int quarter = lane_index() % 4, row = threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
    uint32_t sums[kSums] = {};
    int previous = 0;
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block) {
        timeline.begin(kWaitingForData);
        ring.wait_for_data();
        timeline.begin(kDecoding);
        const uint32_t offset = ring.stage * at.bytes;
        uint4 chunks[2];
#pragma unroll
        for (int box = 0; box < Shape::kYBoxes; ++box) {
            uint32_t x[4][4];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int line = row + 8 * half;
                if (box % kBoxesPerChunk == 0)
                    chunks[half] = shared_at<uint4>(
                        at.x + offset + swizzled(line, 2 * quarter + box / kBoxesPerChunk));
                const uint32_t scale_code =
                    shared_at<uint8_t>(at.x_scales + ring.stage * at.scale_bytes +
                                       (4 * line + quarter) * Shape::kScaleWords +
                                       box * Shape::kScaleWords / Shape::kYBoxes);
                const uint32_t factor = multiplier<kFormat, kScaleFormat>(scale_code, chunks[half]);
                const uint32_t words[] = {chunks[half].x, chunks[half].y, chunks[half].z,
                                          chunks[half].w};
#pragma unroll
                for (int pair = 0; pair < 8; ++pair) {
                    const uint32_t word =
                        words[box % kBoxesPerChunk * kWordsPerBox + pair / Shape::kPairsPerWord];
                    x[pair / 2][pair % 2 * 2 + half] = multiply_bf16_pairs(
                        spread_pair<kFormat>(word, pair % Shape::kPairsPerWord), factor);
                }
            }
#pragma unroll
            for (auto& fragment : x) pin(fragment);
            wgmma_wait<0>();
            if (box == 0 && block > 0) ring.release(previous);
            multiply_block<kBf16FromRegisters>(
                sums, x, at.y_in(ring.stage).plus(box * 2 * kSums * kBlockBytes), true);
        }
        previous = ring.stage;
        ring.advance(at.step);
    }
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; i < kSums; ++i) totals[i] = __uint_as_float(sums[i]);
}

}  // namespace hopper
