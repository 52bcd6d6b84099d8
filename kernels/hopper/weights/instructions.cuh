// The instructions that only the kernel for quantised weights uses.
#pragma once

#include "../device/wgmma.cuh"

namespace hopper {

constexpr Mode kFp16FromRegisters = -1;
HOPPER_INSTRUCTION(kFp16FromRegisters, "k16.f32.f16.f16", ", 1, 1, 0")

// clang-format off
HOPPER_WGMMA_FROM_REGISTERS(24, 12, 12, 13, 14, 15, 16, 17, 18, 19)
HOPPER_WGMMA_FROM_REGISTERS(40, 20, 20, 21, 22, 23, 24, 25, 26, 27)
HOPPER_WGMMA_FROM_REGISTERS(48, 24, 24, 25, 26, 27, 28, 29, 30, 31)
HOPPER_WGMMA_FROM_REGISTERS(56, 28, 28, 29, 30, 31, 32, 33, 34, 35)
HOPPER_WGMMA_FROM_REGISTERS(80, 40, 40, 41, 42, 43, 44, 45, 46, 47)
HOPPER_WGMMA_FROM_REGISTERS(96, 48, 48, 49, 50, 51, 52, 53, 54, 55)
HOPPER_WGMMA_FROM_REGISTERS(112, 56, 56, 57, 58, 59, 60, 61, 62, 63)
HOPPER_WGMMA_FROM_REGISTERS(128, 64, 64, 65, 66, 67, 68, 69, 70, 71)
HOPPER_WGMMA_FROM_REGISTERS(144, 72, 72, 73, 74, 75, 76, 77, 78, 79)
HOPPER_WGMMA_FROM_REGISTERS(160, 80, 80, 81, 82, 83, 84, 85, 86, 87)
HOPPER_WGMMA_FROM_REGISTERS(176, 88, 88, 89, 90, 91, 92, 93, 94, 95)
HOPPER_WGMMA_FROM_REGISTERS(192, 96, 96, 97, 98, 99, 100, 101, 102, 103)
HOPPER_WGMMA_FROM_REGISTERS(208, 104, 104, 105, 106, 107, 108, 109, 110, 111)
HOPPER_WGMMA_FROM_REGISTERS(224, 112, 112, 113, 114, 115, 116, 117, 118, 119)
HOPPER_WGMMA_FROM_REGISTERS(240, 120, 120, 121, 122, 123, 124, 125, 126, 127)
HOPPER_WGMMA_FROM_REGISTERS(256, 128, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

// One warp's 16 x 8 x 16 multiply. Its weights and sums lie in the lanes as they do for wgmma.
template <bool kIsBf16>
HOPPER_DEVICE void multiply_in_warp(float* sums, const uint32_t (&weights)[4],
                                    const uint32_t* tokens) {
#define HOPPER_MMA(types)                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types                                        \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens[0]), \
          "r"(tokens[1]))
    if constexpr (kIsBf16)
        HOPPER_MMA("bf16.bf16");
    else
        HOPPER_MMA("f16.f16");
#undef HOPPER_MMA
}

// Four 8 x 8 matrices of 16-bit elements. Each lane names one of their 32 lines.
HOPPER_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

HOPPER_DEVICE void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

HOPPER_DEVICE void bulk_prefetch(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

HOPPER_DEVICE void load_boxes(uint32_t to, const CUtensorMap& map, int token, int box, int batch,
                              uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(token), "r"(box), "r"(batch), "r"(barrier)
        : "memory");
}

}  // namespace hopper
