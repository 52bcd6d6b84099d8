// The warpgroup multiply: 64 lines of X by kWidth lines of Y, 32 bytes deep.
//
// Lane l of warp w holds sums 4j and 4j+1 for row 16w + l/4 and columns 8j + 2(l%4) and the next;
// 4j+2 and 4j+3 lie eight rows lower. Sums are untyped words: fp32, or int32 from int8 operands.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

HOPPER_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HOPPER_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
HOPPER_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The text of an instruction: its depth and types, and the flags that follow its operands.
template <Mode kMode>
struct Instruction;

#define HOPPER_INSTRUCTION(mode, types_text, flags_text) \
    template <>                                          \
    struct Instruction<mode> {                           \
        static constexpr char types[] = types_text;      \
        static constexpr char flags[] = flags_text;      \
    };
HOPPER_INSTRUCTION(kBf16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0")
HOPPER_INSTRUCTION(kBf16 + kYTransposed, "k16.f32.bf16.bf16", ", 1, 1, 0, 1")
HOPPER_INSTRUCTION(kBf16 + kXTransposed, "k16.f32.bf16.bf16", ", 1, 1, 1, 0")
HOPPER_INSTRUCTION(kBf16 + kXTransposed + kYTransposed, "k16.f32.bf16.bf16", ", 1, 1, 1, 1")
HOPPER_INSTRUCTION(kFp16, "k16.f32.f16.f16", ", 1, 1, 0, 0")
HOPPER_INSTRUCTION(kFp16 + kYTransposed, "k16.f32.f16.f16", ", 1, 1, 0, 1")
HOPPER_INSTRUCTION(kFp16 + kXTransposed, "k16.f32.f16.f16", ", 1, 1, 1, 0")
HOPPER_INSTRUCTION(kFp16 + kXTransposed + kYTransposed, "k16.f32.f16.f16", ", 1, 1, 1, 1")
HOPPER_INSTRUCTION(kFp8, "k32.f32.e4m3.e4m3", ", 1, 1")
HOPPER_INSTRUCTION(kFp8 + kYE5m2, "k32.f32.e4m3.e5m2", ", 1, 1")
HOPPER_INSTRUCTION(kFp8 + kXE5m2, "k32.f32.e5m2.e4m3", ", 1, 1")
HOPPER_INSTRUCTION(kFp8 + kXE5m2 + kYE5m2, "k32.f32.e5m2.e5m2", ", 1, 1")
HOPPER_INSTRUCTION(kInt8, "k32.s32.s8.s8", "")
HOPPER_INSTRUCTION(kTf32, "k8.f32.tf32.tf32", ", 1, 1")
HOPPER_INSTRUCTION(kBf16FromRegisters, "k16.f32.bf16.bf16", ", 1, 1, 0")

// Of one k-block of a swizzled tile. A transposed tile is a row of 64 x 64 boxes.
struct Descriptor {
    uint32_t low;  // the address and the distance between boxes, both in units of 16 bytes

    HOPPER_DEVICE static Descriptor of(uint32_t tile) {
        return {(tile & 0x3FFFF) / 16 + ((kBoxBytes / 16) << 16)};
    }
    HOPPER_DEVICE Descriptor plus(uint32_t bytes) const { return {low + bytes / 16}; }

    HOPPER_DEVICE uint64_t at_step(int step, bool transposed) const {
        constexpr uint64_t kSwizzle128 = 1ull << 62, kEightLines = (1024ull / 16) << 32;
        return kSwizzle128 | kEightLines | plus(step * (transposed ? 2048 : 32)).low;
    }
};

template <int kLines>
struct Width {};

// clang-format off
#define HOPPER_FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define HOPPER_LIST_4 "%0, %1, %2, %3"
#define HOPPER_LIST_8 HOPPER_LIST_4 ", %4, %5, %6, %7"
#define HOPPER_LIST_12 HOPPER_LIST_8 ", %8, %9, %10, %11"
#define HOPPER_LIST_16 HOPPER_LIST_12 ", %12, %13, %14, %15"
#define HOPPER_LIST_20 HOPPER_LIST_16 ", %16, %17, %18, %19"
#define HOPPER_LIST_24 HOPPER_LIST_20 ", %20, %21, %22, %23"
#define HOPPER_LIST_28 HOPPER_LIST_24 ", %24, %25, %26, %27"
#define HOPPER_LIST_32 HOPPER_LIST_28 ", %28, %29, %30, %31"
#define HOPPER_LIST_36 HOPPER_LIST_32 ", %32, %33, %34, %35"
#define HOPPER_LIST_40 HOPPER_LIST_36 ", %36, %37, %38, %39"
#define HOPPER_LIST_44 HOPPER_LIST_40 ", %40, %41, %42, %43"
#define HOPPER_LIST_48 HOPPER_LIST_44 ", %44, %45, %46, %47"
#define HOPPER_LIST_52 HOPPER_LIST_48 ", %48, %49, %50, %51"
#define HOPPER_LIST_56 HOPPER_LIST_52 ", %52, %53, %54, %55"
#define HOPPER_LIST_60 HOPPER_LIST_56 ", %56, %57, %58, %59"
#define HOPPER_LIST_64 HOPPER_LIST_60 ", %60, %61, %62, %63"
#define HOPPER_LIST_68 HOPPER_LIST_64 ", %64, %65, %66, %67"
#define HOPPER_LIST_72 HOPPER_LIST_68 ", %68, %69, %70, %71"
#define HOPPER_LIST_76 HOPPER_LIST_72 ", %72, %73, %74, %75"
#define HOPPER_LIST_80 HOPPER_LIST_76 ", %76, %77, %78, %79"
#define HOPPER_LIST_84 HOPPER_LIST_80 ", %80, %81, %82, %83"
#define HOPPER_LIST_88 HOPPER_LIST_84 ", %84, %85, %86, %87"
#define HOPPER_LIST_92 HOPPER_LIST_88 ", %88, %89, %90, %91"
#define HOPPER_LIST_96 HOPPER_LIST_92 ", %92, %93, %94, %95"
#define HOPPER_LIST_100 HOPPER_LIST_96 ", %96, %97, %98, %99"
#define HOPPER_LIST_104 HOPPER_LIST_100 ", %100, %101, %102, %103"
#define HOPPER_LIST_108 HOPPER_LIST_104 ", %104, %105, %106, %107"
#define HOPPER_LIST_112 HOPPER_LIST_108 ", %108, %109, %110, %111"
#define HOPPER_LIST_116 HOPPER_LIST_112 ", %112, %113, %114, %115"
#define HOPPER_LIST_120 HOPPER_LIST_116 ", %116, %117, %118, %119"
#define HOPPER_LIST_124 HOPPER_LIST_120 ", %120, %121, %122, %123"
#define HOPPER_LIST_128 HOPPER_LIST_124 ", %124, %125, %126, %127"
#define HOPPER_SUMS_4 HOPPER_FOUR(0)
#define HOPPER_SUMS_8 HOPPER_SUMS_4, HOPPER_FOUR(4)
#define HOPPER_SUMS_12 HOPPER_SUMS_8, HOPPER_FOUR(8)
#define HOPPER_SUMS_16 HOPPER_SUMS_12, HOPPER_FOUR(12)
#define HOPPER_SUMS_20 HOPPER_SUMS_16, HOPPER_FOUR(16)
#define HOPPER_SUMS_24 HOPPER_SUMS_20, HOPPER_FOUR(20)
#define HOPPER_SUMS_28 HOPPER_SUMS_24, HOPPER_FOUR(24)
#define HOPPER_SUMS_32 HOPPER_SUMS_28, HOPPER_FOUR(28)
#define HOPPER_SUMS_36 HOPPER_SUMS_32, HOPPER_FOUR(32)
#define HOPPER_SUMS_40 HOPPER_SUMS_36, HOPPER_FOUR(36)
#define HOPPER_SUMS_44 HOPPER_SUMS_40, HOPPER_FOUR(40)
#define HOPPER_SUMS_48 HOPPER_SUMS_44, HOPPER_FOUR(44)
#define HOPPER_SUMS_52 HOPPER_SUMS_48, HOPPER_FOUR(48)
#define HOPPER_SUMS_56 HOPPER_SUMS_52, HOPPER_FOUR(52)
#define HOPPER_SUMS_60 HOPPER_SUMS_56, HOPPER_FOUR(56)
#define HOPPER_SUMS_64 HOPPER_SUMS_60, HOPPER_FOUR(60)
#define HOPPER_SUMS_68 HOPPER_SUMS_64, HOPPER_FOUR(64)
#define HOPPER_SUMS_72 HOPPER_SUMS_68, HOPPER_FOUR(68)
#define HOPPER_SUMS_76 HOPPER_SUMS_72, HOPPER_FOUR(72)
#define HOPPER_SUMS_80 HOPPER_SUMS_76, HOPPER_FOUR(76)
#define HOPPER_SUMS_84 HOPPER_SUMS_80, HOPPER_FOUR(80)
#define HOPPER_SUMS_88 HOPPER_SUMS_84, HOPPER_FOUR(84)
#define HOPPER_SUMS_92 HOPPER_SUMS_88, HOPPER_FOUR(88)
#define HOPPER_SUMS_96 HOPPER_SUMS_92, HOPPER_FOUR(92)
#define HOPPER_SUMS_100 HOPPER_SUMS_96, HOPPER_FOUR(96)
#define HOPPER_SUMS_104 HOPPER_SUMS_100, HOPPER_FOUR(100)
#define HOPPER_SUMS_108 HOPPER_SUMS_104, HOPPER_FOUR(104)
#define HOPPER_SUMS_112 HOPPER_SUMS_108, HOPPER_FOUR(108)
#define HOPPER_SUMS_116 HOPPER_SUMS_112, HOPPER_FOUR(112)
#define HOPPER_SUMS_120 HOPPER_SUMS_116, HOPPER_FOUR(116)
#define HOPPER_SUMS_124 HOPPER_SUMS_120, HOPPER_FOUR(120)
#define HOPPER_SUMS_128 HOPPER_SUMS_124, HOPPER_FOUR(124)

// d = (add ? d : 0) + x y, with x in shared memory or in registers. The arguments after `sums` are
// the numbers of the asm operands that follow the sums.
#define HOPPER_WGMMA(width, sums, TYPES, FLAGS, ADD, Y, X)                                        \
    template <Mode kMode>                                                                         \
    HOPPER_DEVICE void wgmma(Width<width>, uint32_t* d, uint64_t x, uint64_t y, bool add) {       \
        asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned.m64n" #width "%" #TYPES                        \
                     " {" HOPPER_LIST_##sums "}, %" #X ", %" #Y ", add%" #FLAGS ";}"              \
                     : HOPPER_SUMS_##sums                                                         \
                     : "C"(Instruction<kMode>::types), "C"(Instruction<kMode>::flags),            \
                       "r"(int(add)), "l"(y), "l"(x));                                            \
    }
#define HOPPER_WGMMA_FROM_REGISTERS(width, sums, TYPES, FLAGS, ADD, Y, X0, X1, X2, X3)            \
    template <Mode kMode>                                                                         \
    HOPPER_DEVICE void wgmma(Width<width>, uint32_t* d, const uint32_t (&x)[4], uint64_t y,       \
                             bool add) {                                                          \
        asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned.m64n" #width "%" #TYPES                        \
                     " {" HOPPER_LIST_##sums "}, {%" #X0 ", %" #X1 ", %" #X2 ", %" #X3 "}, %" #Y  \
                     ", add%" #FLAGS ";}"                                                         \
                     : HOPPER_SUMS_##sums                                                         \
                     : "C"(Instruction<kMode>::types), "C"(Instruction<kMode>::flags),            \
                       "r"(int(add)), "l"(y), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));        \
    }
HOPPER_WGMMA(8, 4, 4, 5, 6, 7, 8)
HOPPER_WGMMA(16, 8, 8, 9, 10, 11, 12)
HOPPER_WGMMA(24, 12, 12, 13, 14, 15, 16)
HOPPER_WGMMA(32, 16, 16, 17, 18, 19, 20)
HOPPER_WGMMA(40, 20, 20, 21, 22, 23, 24)
HOPPER_WGMMA(48, 24, 24, 25, 26, 27, 28)
HOPPER_WGMMA(56, 28, 28, 29, 30, 31, 32)
HOPPER_WGMMA(64, 32, 32, 33, 34, 35, 36)
HOPPER_WGMMA(72, 36, 36, 37, 38, 39, 40)
HOPPER_WGMMA(80, 40, 40, 41, 42, 43, 44)
HOPPER_WGMMA(88, 44, 44, 45, 46, 47, 48)
HOPPER_WGMMA(96, 48, 48, 49, 50, 51, 52)
HOPPER_WGMMA(104, 52, 52, 53, 54, 55, 56)
HOPPER_WGMMA(112, 56, 56, 57, 58, 59, 60)
HOPPER_WGMMA(120, 60, 60, 61, 62, 63, 64)
HOPPER_WGMMA(128, 64, 64, 65, 66, 67, 68)
HOPPER_WGMMA(136, 68, 68, 69, 70, 71, 72)
HOPPER_WGMMA(144, 72, 72, 73, 74, 75, 76)
HOPPER_WGMMA(152, 76, 76, 77, 78, 79, 80)
HOPPER_WGMMA(160, 80, 80, 81, 82, 83, 84)
HOPPER_WGMMA(168, 84, 84, 85, 86, 87, 88)
HOPPER_WGMMA(176, 88, 88, 89, 90, 91, 92)
HOPPER_WGMMA(184, 92, 92, 93, 94, 95, 96)
HOPPER_WGMMA(192, 96, 96, 97, 98, 99, 100)
HOPPER_WGMMA(200, 100, 100, 101, 102, 103, 104)
HOPPER_WGMMA(208, 104, 104, 105, 106, 107, 108)
HOPPER_WGMMA(216, 108, 108, 109, 110, 111, 112)
HOPPER_WGMMA(224, 112, 112, 113, 114, 115, 116)
HOPPER_WGMMA(232, 116, 116, 117, 118, 119, 120)
HOPPER_WGMMA(240, 120, 120, 121, 122, 123, 124)
HOPPER_WGMMA(248, 124, 124, 125, 126, 127, 128)
HOPPER_WGMMA(256, 128, 128, 129, 130, 131, 132)
HOPPER_WGMMA_FROM_REGISTERS(16, 8, 8, 9, 10, 11, 12, 13, 14, 15)
HOPPER_WGMMA_FROM_REGISTERS(32, 16, 16, 17, 18, 19, 20, 21, 22, 23)
HOPPER_WGMMA_FROM_REGISTERS(64, 32, 32, 33, 34, 35, 36, 37, 38, 39)
// clang-format on

}  // namespace hopper
