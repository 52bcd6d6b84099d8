// Turns a thread's share of a chunk into the tensor cores' operand, in A's format.
#pragma once

#include "../device/epilogue.cuh"
#include "packing.h"

namespace hopper {

// Arithmetic on two 16-bit values in a word.
template <bool kIsBf16>
struct Pairs {
    static HOPPER_DEVICE uint32_t subtract(uint32_t left, uint32_t right) {
        if constexpr (kIsBf16)
            asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
        else
            asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
        return left;
    }

    static HOPPER_DEVICE uint32_t multiply(uint32_t left, uint32_t right) {
        if constexpr (kIsBf16)
            asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
        else
            asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
        return left;
    }

    // Costs nothing: the instruction that uses it picks the half.
    static HOPPER_DEVICE uint32_t twice(uint32_t pair, int half) {
        if (half)
            asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}"
                : "+r"(pair));
        else
            asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}"
                : "+r"(pair));
        return pair;
    }
};

// (word & mask) | others. Left to itself, the compiler spends an instruction on each constant.
HOPPER_DEVICE uint32_t masked_into(uint32_t word, uint32_t mask, uint32_t others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(others));
    return word;
}

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) SharedWords {
    uint32_t words[kBytes / 4];

    HOPPER_DEVICE void load(uint32_t address) { *this = shared_at<SharedWords>(address); }
};
template <>
struct SharedWords<2> {
    uint32_t words[1];

    HOPPER_DEVICE void load(uint32_t address) { words[0] = shared_at<uint16_t>(address); }
};

// `step` and `index` must be constants once the caller's loops are unrolled.
template <typename Layout>
class ChunkShare {
    static constexpr Packing kPacking = Layout::kForm.packing;
    static constexpr bool kIsBf16 = kPacking.is_bf16(), kIsInteger = kPacking.is_integer();
    static constexpr bool kHasZeros = kPacking.has_zeros();
    static constexpr int kBits = kPacking.bits(), kPairs = kPacking.pairs_per_word();
    static constexpr int kScales = kPacking.scales, kScaleCode = kPacking.scale_code;
    static constexpr int kScaleBytes = 2 * most(kScales, 1) * kPacking.scale_bytes();
    static constexpr int kZeroBytes = 2 * most(kScales, 1);
    static constexpr int kScalesOffset = kPacking.scales_offset();
    static constexpr int kZerosOffset = kPacking.zeros_offset();
    static constexpr bool kSplitsBytes = kBits == 8 && kIsBf16;
    // 128 or 1024: the number whose last fraction bit is worth one.
    static constexpr uint32_t kUnit = kIsBf16 ? 0x43004300 : 0x64006400;
    using Math = Pairs<kIsBf16>;
    static_assert(fields_fill_word(kPacking));

  public:
    static constexpr int kStepsPerScale = kChunkSteps / most(kScales, 1);

    HOPPER_DEVICE void load(uint32_t chunk) {
        const int thread = threadIdx.x % 128;
#pragma unroll
        for (int i = 0; i < kBits / 2; ++i) codes_[i].load(chunk + 2048 * i + 16 * thread);
        if constexpr (kScales > 0) scales_.load(chunk + kScalesOffset + thread / 4 * kScaleBytes);
        if constexpr (kHasZeros) zeros_.load(chunk + kZerosOffset + thread / 4 * kZeroBytes);
    }

    // Of the thread's two rows.
    HOPPER_DEVICE uint32_t scales(int step) const {
        const int index = step / kStepsPerScale;
        if constexpr (kScaleCode == kAsOperand) return scales_.words[index];
        const uint32_t bytes = two_bytes(scales_.words, index);
        // e8m0's least scale is a subnormal of bf16.
        if constexpr (kScaleCode == kExponent) return __vmaxu2(bytes << 7, 0x00400040);
        return kIsBf16 ? bytes * 16 + (112 << 7) * 0x10001 : bytes << 7;
    }

    template <bool kAppliesScales>
    HOPPER_DEVICE void decode(uint32_t (&operand)[4], int step) const {
        operand[0] = unscaled<0>(step), operand[1] = unscaled<1>(step);
        operand[2] = unscaled<2>(step), operand[3] = unscaled<3>(step);
        if constexpr (kAppliesScales && kScales > 0) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
                operand[i] = Math::multiply(operand[i], Math::twice(scales(step), i % 2));
        }
    }

  private:
    static HOPPER_DEVICE uint32_t two_bytes(const uint32_t* words, int index) {
        return __byte_perm(words[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
    }

    // A plain shift can run on either of two pipes, and a rotation on only one.
    template <int kRotation, uint32_t kMask>
    static HOPPER_DEVICE uint32_t rotated(uint32_t word) {
        if constexpr (kRotation < 16 && kMask % (1 << kRotation) == 0) return word << kRotation;
        return __funnelshift_l(word, word, kRotation);
    }

    // The integers in the low bits of each half, plus a constant. A byte has one bit too many for
    // bf16's fraction, so its sign chooses between 128 and 256 to take from the other seven.
    static HOPPER_DEVICE uint32_t as_floats(uint32_t word) {
        if constexpr (kSplitsBytes)
            return Math::subtract(masked_into(word, 0x007F007F, kUnit),
                                  masked_into(word, 0x00800080, kUnit));
        return masked_into(word, ((1 << kBits) - 1) * 0x10001, kUnit);
    }

    template <int kRegister>
    HOPPER_DEVICE uint32_t unscaled(int step) const {
        constexpr Field kFirst = field_of(Layout::kForm.packing, kRegister % kPairs, 0);
        constexpr Field kSecond = field_of(Layout::kForm.packing, kRegister % kPairs, 1);
        const int index = (4 * step + kRegister) / kPairs;
        const uint32_t word = codes_[index / 4].words[index % 4];
        uint32_t pair = rotated<kFirst.rotation, kFirst.mask>(word);
        if constexpr (kIsInteger) {
            pair = as_floats(pair);
            if constexpr (kHasZeros) {
                const uint32_t bytes = two_bytes(zeros_.words, step / kStepsPerScale);
                const uint32_t zeros = kSplitsBytes ? as_floats(bytes) : bytes | kUnit;
                return Math::subtract(pair, Math::twice(zeros, kRegister % 2));
            }
            return kSplitsBytes ? pair : Math::subtract(pair, kUnit + (0x10001 << kBits - 1));
        } else {
            pair &= kFirst.mask * 0x10001;
            if constexpr (kSecond.mask != 0)
                pair = masked_into(rotated<kSecond.rotation, kSecond.mask>(word),
                                   kSecond.mask * 0x10001, pair);
            constexpr int kOwnBias = kBits == 4 ? 1 : 7;
            constexpr uint32_t kPower = kIsBf16 ? 254 - kOwnBias << 7 : 30 - kOwnBias << 10;
            return Math::multiply(pair, kPower * 0x10001);
        }
    }

    SharedWords<16> codes_[kBits / 2];
    SharedWords<kScaleBytes> scales_;
    SharedWords<kZeroBytes> zeros_;
};

}  // namespace hopper
