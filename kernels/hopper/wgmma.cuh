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

// clang-format off
#define HOPPER_LIST_8 \
    "%0, %1, %2, %3, %4, %5, %6, %7"
#define HOPPER_LIST_16 HOPPER_LIST_8 \
    ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HOPPER_LIST_32 HOPPER_LIST_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HOPPER_LIST_64 HOPPER_LIST_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HOPPER_LIST_96 HOPPER_LIST_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
    "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HOPPER_LIST_128 HOPPER_LIST_96 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
    "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
    "%126, %127"
#define HOPPER_SUMS_8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
    "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define HOPPER_SUMS_16(i) HOPPER_SUMS_8(i), HOPPER_SUMS_8(i + 8)
#define HOPPER_SUMS_32(i) HOPPER_SUMS_16(i), HOPPER_SUMS_16(i + 16)
#define HOPPER_SUMS_64(i) HOPPER_SUMS_32(i), HOPPER_SUMS_32(i + 32)
#define HOPPER_SUMS_96(i) HOPPER_SUMS_64(i), HOPPER_SUMS_32(i + 64)
#define HOPPER_SUMS_128(i) HOPPER_SUMS_64(i), HOPPER_SUMS_64(i + 64)

// d = (add ? d : 0) + x y, with x in shared memory or in registers. The arguments after `sums` are
// the numbers of the asm operands that follow the sums.
#define HOPPER_WGMMA(width, sums, TYPES, FLAGS, ADD, Y, X0, X1, X2, X3)                           \
    template <Mode kMode>                                                                         \
    HOPPER_DEVICE void wgmma(uint32_t (&d)[sums], uint64_t x, uint64_t y, bool add) {             \
        asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned.m64n" #width "%" #TYPES                        \
                     " {" HOPPER_LIST_##sums "}, %" #X0 ", %" #Y ", add%" #FLAGS ";}"             \
                     : HOPPER_SUMS_##sums(0)                                                      \
                     : "C"(Instruction<kMode>::types), "C"(Instruction<kMode>::flags),            \
                       "r"(int(add)), "l"(y), "l"(x));                                            \
    }                                                                                             \
    template <Mode kMode>                                                                         \
    HOPPER_DEVICE void wgmma(uint32_t (&d)[sums], const uint32_t (&x)[4], uint64_t y, bool add) { \
        asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned.m64n" #width "%" #TYPES                        \
                     " {" HOPPER_LIST_##sums "}, {%" #X0 ", %" #X1 ", %" #X2 ", %" #X3 "}, %" #Y  \
                     ", add%" #FLAGS ";}"                                                         \
                     : HOPPER_SUMS_##sums(0)                                                      \
                     : "C"(Instruction<kMode>::types), "C"(Instruction<kMode>::flags),            \
                       "r"(int(add)), "l"(y), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));        \
    }
HOPPER_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14, 15)
HOPPER_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22, 23)
HOPPER_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38, 39)
HOPPER_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70, 71)
HOPPER_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102, 103)
HOPPER_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace hopper
