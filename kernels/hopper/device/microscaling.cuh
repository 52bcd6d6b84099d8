// Decoding MXFP8, MXFP4 and NVFP4, for which Hopper has no instructions.
#pragma once

#include "epilogue.cuh"

namespace hopper {

constexpr int kE8m0Bias = 127, kE8m0Nan = 255;

// The skinny kernel decodes X times 2^-kHeadroom, with one multiply a pair, and Y carries the
// inverse. Scales that do not fit this become NaN, which sends an element to `exact_product`.
constexpr int kHeadroom = 32;

// Elements along K that share a scale.
HOPPER_BOTH constexpr int scale_depth(int scale_format) {
    return scale_format == GEMM_E8M0 ? 32 : 16;
}

HOPPER_DEVICE float2 decode_fp8_pair(uint16_t codes, int format) {
    uint32_t halves;
    if (format == GEMM_E5M2)
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
    else
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return {widen(halves, GEMM_FP16), widen(halves >> 16, GEMM_FP16)};
}

HOPPER_DEVICE float decode_scale(uint32_t code, int format) {
    if (format != GEMM_E8M0) return decode_fp8_pair(code, GEMM_E4M3).x;
    return __uint_as_float(code == 0 ? 1 << 22 : code == kE8m0Nan ? 0x7FFFFFFF : code << 23);
}

// Eight bytes below 128, one for each magnitude of e2m1.
struct Magnitudes {
    uint32_t low, high;

    // Of the positive ones among four codes. `prmt` takes a selector's top bit as a request for the
    // byte's sign, so negative codes give zero.
    HOPPER_DEVICE uint32_t of_positive(uint32_t codes) const {
        uint32_t bytes;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(codes));
        return bytes;
    }
    HOPPER_DEVICE uint32_t of_negative(uint32_t codes) const { return of_positive(codes ^ 0x8888); }

    // These two take eight codes.
    HOPPER_DEVICE uint2 as_int8(uint32_t codes) const {
        const auto four = [&](uint32_t some) {
            return (0x80808080 + of_positive(some) - of_negative(some)) ^ 0x80808080;
        };
        return {four(codes), four(codes >> 16)};
    }
    HOPPER_DEVICE uint2 as_fp8(uint32_t codes) const {
        const uint32_t positive = codes & 0x77777777;
        const auto signs = [&](int bytes) {
            return __byte_perm(codes << 4, codes, bytes) & 0x80808080;
        };
        return {of_positive(positive) | signs(0x5140), of_positive(positive >> 16) | signs(0x7362)};
    }
};

HOPPER_DEVICE const uint8_t* byte_at(const View& view, int batch, int line, int byte) {
    return static_cast<const uint8_t*>(view.data) + view.offset(batch, line, 0) + byte;
}

// Eight neighbouring elements of a line, from a multiple of eight.
struct Octet {
    uint2 codes;
    uint32_t scale_code;

    HOPPER_DEVICE static Octet load(const MxOperand& operand, int batch, int line, int first) {
        Octet octet{};
        if (first >= operand.k) return octet;
        if (operand.codes.format == GEMM_E2M1)
            octet.codes.x =
                *reinterpret_cast<const uint32_t*>(byte_at(operand.codes, batch, line, first / 2));
        else
            octet.codes =
                *reinterpret_cast<const uint2*>(byte_at(operand.codes, batch, line, first));
        const int block = operand.scales.format == GEMM_E8M0 ? first / 32 : first / 16;
        octet.scale_code = *byte_at(operand.scales, batch, line, block);
        return octet;
    }

    // Without the scale.
    HOPPER_DEVICE void decode(float (&values)[8], int format) const {
        constexpr Magnitudes kAsE4m3{0x3C383000, 0x4C484440};
        const uint2 bytes = format == GEMM_E2M1 ? kAsE4m3.as_fp8(codes.x) : codes;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = decode_fp8_pair((i < 2 ? bytes.x : bytes.y) >> i % 2 * 16, format);
            values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
        }
    }
};

// One element in fp64: slow, and right even where scales reach beyond bf16's range.
HOPPER_DEVICE double exact_product(const MxOperand& x, const MxOperand& y, int batch, int row,
                                   int col) {
    double total = 0;
#pragma unroll 1
    for (int first = 0; first < x.k; first += 8) {
        const Octet x_octet = Octet::load(x, batch, row, first);
        const Octet y_octet = Octet::load(y, batch, col, first);
        float x_values[8], y_values[8];
        x_octet.decode(x_values, x.codes.format), y_octet.decode(y_values, y.codes.format);
        double sum = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x_values[i] * y_values[i];
        total += sum * decode_scale(x_octet.scale_code, x.scales.format) *
                 decode_scale(y_octet.scale_code, y.scales.format);
    }
    return total;
}

}  // namespace hopper
