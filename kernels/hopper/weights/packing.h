// How gemm_prepare lays out quantised weights. It depends on neither M nor the variant.
//
// A *row* is one of B's N columns, a *strip* is 64 rows, and a *chunk* is 128 along K of one strip.
// A strip's chunks lie end to end. Each holds its codes, then its scales, then its zero points.
// After all strips come an fp32 *factor* for each row, and then, for reordered groups, the k that
// each packed position stands for.
//
// Thread t of a warpgroup multiplies rows 2(t/4) and 2(t/4) + 1 of a strip, which the tensor cores
// know as rows 8 apart. It reads 16 bytes at 16t of every 2048, and finds there the registers of
// its operand in order. A register holds a *pair*: two weights of one row, side by side along K.
#pragma once

#include "../device/params.h"

namespace hopper {

constexpr int kStripRows = 64, kChunkDepth = 128;
constexpr int kChunkSteps = kChunkDepth / 16;  // a step is the depth of one multiply

// How a chunk stores a scale.
enum ScaleCode {
    kUnscaled,     // the row's factor is its only scale
    kAsOperand,    // in A's format
    kExponent,     // e8m0
    kUnsignedE5m3  // holds every e4m3 as a normal number; its sign, or a zero, goes into the codes
};

struct Packing {
    int a_format, b_format;
    int scale_code;
    int scales;       // of one row in one chunk: 0, 1, 2, 4 or 8
    int has_factors;  // other than 1. A NaN among a row's codes or scales moves to its factor
    int is_gated;     // a thread's two rows are a gate and its up

    HOPPER_BOTH constexpr bool is_bf16() const { return a_format == GEMM_BF16; }
    HOPPER_BOTH constexpr bool is_integer() const {
        return b_format != GEMM_E2M1 && b_format != GEMM_E4M3;
    }
    HOPPER_BOTH constexpr bool has_zeros() const {
        return b_format == GEMM_UINT4 || b_format == GEMM_UINT8;
    }
    HOPPER_BOTH constexpr int bits() const {
        return b_format == GEMM_E2M1 || b_format == GEMM_INT4 || b_format == GEMM_UINT4 ? 4 : 8;
    }
    HOPPER_BOTH constexpr int pairs_per_word() const { return 16 / bits(); }
    HOPPER_BOTH constexpr int scale_bytes() const { return scale_code == kAsOperand ? 2 : 1; }

    // Within a chunk. Scales and zero points go by thread / 4, then along K, then by row.
    HOPPER_BOTH constexpr int scales_offset() const {
        return kStripRows * kChunkDepth * bits() / 8;
    }
    HOPPER_BOTH constexpr int zeros_offset() const {
        return scales_offset() + kStripRows * scales * scale_bytes();
    }
    HOPPER_BOTH constexpr int chunk_bytes() const {
        return zeros_offset() + (has_zeros() ? kStripRows * scales : 0);
    }

    // Which of B's columns a packed row is; `n` or more if it is only padding.
    HOPPER_BOTH constexpr int column_of(int row, int n) const {
        return is_gated && row < n ? row / 2 + row % 2 * (n / 2) : row;
    }
};

// Some bits of a pair: the packed word, rotated left, under a mask that holds for both halves.
struct Field {
    int rotation;
    uint32_t mask;
};

// A pair is at most two fields, placed so that few instructions take them out. An integer lands at
// the bottom of the fraction. A float keeps its sign on top and lands across the exponent's lowest
// bits, where it stands for its value times a power of two, subnormals included.
HOPPER_BOTH constexpr Field field_of(const Packing& packing, int pair, int which) {
    constexpr Field kE2m1InBf16[4][2] = {
        {{0, 0x81C0}}, {{4, 0x81C0}}, {{26, 0x81C0}}, {{6, 0x80C0}, {30, 0x0100}}};
    constexpr Field kE2m1InFp16[4][2] = {
        {{0, 0x8E00}}, {{8, 0x8E00}}, {{29, 0x0E00}, {7, 0x8000}}, {{5, 0x0E00}, {15, 0x8000}}};
    constexpr Field kE4m3InBf16[2][2] = {{{0, 0x87F0}}, {{4, 0x80F0}, {28, 0x0700}}};
    constexpr Field kE4m3InFp16[2][2] = {{{0, 0xBF80}}, {{7, 0x3F80}, {1, 0x8000}}};
    if (packing.b_format == GEMM_E2M1)
        return packing.is_bf16() ? kE2m1InBf16[pair][which] : kE2m1InFp16[pair][which];
    if (packing.b_format == GEMM_E4M3)
        return packing.is_bf16() ? kE4m3InBf16[pair][which] : kE4m3InFp16[pair][which];
    return {(32 - pair * packing.bits()) % 32, which ? 0 : (1u << packing.bits()) - 1};
}

// Whether the fields of a word's pairs take each of its bits once.
constexpr bool fields_fill_word(const Packing& packing) {
    uint64_t taken = 0;
    for (int pair = 0; pair < packing.pairs_per_word(); ++pair)
        for (int which = 0; which < 2; ++which) {
            const Field field = field_of(packing, pair, which);
            const uint32_t bits = field.mask * 0x0001000100010001ull >> field.rotation;
            if (taken & bits) return false;
            taken |= bits;
        }
    return taken == 0xFFFFFFFF;
}

// One buffer of prepared weights.
struct Packed {
    uint8_t* chunks;              // [matrix, strip, chunk]
    float* factors;               // [matrix, row]
    int* order;                   // [matrix, k]; null unless the groups are reordered
    int matrices, strips, depth;  // `depth` counts a strip's chunks
};

}  // namespace hopper
