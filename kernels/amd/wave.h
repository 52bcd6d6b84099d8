// What device code needs from its compiler: clang's own builtins on an AMD GPU, or the emulator's
// functions of the same names on a CPU. No ROCm header or device library is used on the device.
#pragma once

#include <stdint.h>

namespace amd {
using u32x2 = uint32_t __attribute__((vector_size(8)));
using u32x4 = uint32_t __attribute__((vector_size(16)));
using i32x2 = int32_t __attribute__((vector_size(8)));
using i32x8 = int32_t __attribute__((vector_size(32)));
using i16x4 = int16_t __attribute__((vector_size(8)));
using i16x8 = int16_t __attribute__((vector_size(16)));
using f32x4 = float __attribute__((vector_size(16)));
using f32x8 = float __attribute__((vector_size(32)));
}  // namespace amd

#ifdef __HIP__

#ifndef __HIP_DEVICE_COMPILE__
#include <hip/hip_runtime.h>  // the host's side of each kernel calls hipLaunchKernel
#endif

#define AMD_DEVICE __attribute__((device, always_inline)) inline
#define AMD_KERNEL(threads) __attribute__((global, amdgpu_flat_work_group_size(threads, threads)))
#define AMD_UNROLLED _Pragma("unroll")
#define AMD_ROLLED _Pragma("nounroll")

namespace amd {
using f16x4 = _Float16 __attribute__((vector_size(8)));
using f16x8 = _Float16 __attribute__((vector_size(16)));
using bf16x8 = __bf16 __attribute__((vector_size(16)));

template <int Bytes>
AMD_DEVICE uint8_t* allocate_lds() {
    __attribute__((shared, aligned(256))) uint8_t memory[Bytes];
    return memory;
}

AMD_DEVICE uint16_t to_fp16(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
AMD_DEVICE uint16_t to_bf16(float value) { return __builtin_bit_cast(uint16_t, __bf16(value)); }
AMD_DEVICE float from_fp16(uint16_t code) { return __builtin_bit_cast(_Float16, code); }
}  // namespace amd

#else
#include "emulator/builtins.h"
#endif

namespace amd {

enum class Family { kCdna3, kCdna4, kRdna4 };

// The host names every family's kernels, and a device compiler gives bodies only to its own.
constexpr bool is_compiled_for([[maybe_unused]] Family family) {
#if !defined(__HIP__)
    return true;
#elif defined(__gfx942__)
    return family == Family::kCdna3;
#elif defined(__gfx950__)
    return family == Family::kCdna4;
#elif defined(__gfx1200__) || defined(__gfx1201__)
    return family == Family::kRdna4;
#else
    return false;
#endif
}

constexpr int wave_lanes(Family family) { return family == Family::kRdna4 ? 32 : 64; }

template <class To, class From>
AMD_DEVICE To as(From value) {
    return __builtin_bit_cast(To, value);
}

template <class T>
constexpr T lesser(T left, T right) {
    return left < right ? left : right;
}

template <class T>
constexpr T ceil_div(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

// ROCm runs waves in unaligned mode, so these are one wide access at any address.
template <class T>
AMD_DEVICE T load(const void* address) {
    T value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
AMD_DEVICE void store(void* address, T value) {
    __builtin_memcpy(address, &value, sizeof value);
}

// The same value, but computed before this point and used after it. Left alone, the compiler works
// out every address that follows from a lane's number ahead of all loops, and spills sums for them.
template <class T>
AMD_DEVICE T pinned(T value) {
#ifdef __HIP_DEVICE_COMPILE__
    asm volatile("" : "+v"(value));
#endif
    return value;
}

// Orders LDS alone, so that loads from global memory stay in flight across it.
AMD_DEVICE void lds_barrier() {
    __builtin_amdgcn_sched_barrier(0);
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
    __builtin_amdgcn_sched_barrier(0);
}

// The numbers appear in a thread trace, and docs/reference/amd.md lists them.
enum class Phase { kFetch = 1, kCommit = 2, kWait = 3, kMultiply = 4, kEpilogue = 5 };

AMD_DEVICE void mark([[maybe_unused]] Phase phase) {
#ifdef GEMM_THREAD_TRACE
    __builtin_amdgcn_sched_barrier(0);
    __builtin_amdgcn_s_ttracedata(static_cast<int>(phase));
    __builtin_amdgcn_sched_barrier(0);
#endif
}

}  // namespace amd
