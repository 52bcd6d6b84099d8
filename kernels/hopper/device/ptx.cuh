// One function for each PTX instruction that CUDA C++ lacks. Shared memory is addressed by 32-bit
// offsets throughout, which is what these instructions take.
#pragma once

#include <cuda.h>
#include <stdint.h>

namespace hopper {

#define HOPPER_DEVICE __device__ __forceinline__

HOPPER_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that the warp agrees on the value, so that it uses the uniform registers.
HOPPER_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
HOPPER_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

HOPPER_DEVICE uint32_t sm_number() {
    uint32_t sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    return sm;
}

HOPPER_DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

template <int kRegisters>
HOPPER_DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HOPPER_DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving the registers' computation or uses across this point.
template <int kCount>
HOPPER_DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
    for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

template <int kCount>
HOPPER_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

// Consecutive kernels of a stream

// What that kernel may write must not be read with __ldg, which the compiler can move before this.
HOPPER_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
HOPPER_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Clusters

HOPPER_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
HOPPER_DEVICE void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

HOPPER_DEVICE uint32_t in_block(uint32_t address, int rank) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

// Barriers in shared memory

HOPPER_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

HOPPER_DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The barrier may be another block's.
HOPPER_DEVICE void barrier_arrive_if(bool arrives, uint32_t barrier) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::
            "r"(barrier),
        "r"(int(arrives))
        : "memory");
}

HOPPER_DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

HOPPER_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// For the first phase of a barrier that counts other blocks' writes.
HOPPER_DEVICE void barrier_wait_for_cluster(uint32_t barrier) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
        "@!done bra again;}" ::"r"(barrier)
        : "memory");
}

// Asynchronous copies

struct BoxOrigin {
    int byte, line, batch;
};

HOPPER_DEVICE void prefetch_map(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

HOPPER_DEVICE void prefetch_to_l1(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

HOPPER_DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

HOPPER_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, BoxOrigin at, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(at.byte), "r"(at.line), "r"(at.batch), "r"(barrier)
        : "memory");
}

HOPPER_DEVICE void tma_multicast(uint32_t to, const CUtensorMap& map, BoxOrigin at,
                                 uint32_t barrier, uint16_t ranks) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.byte), "r"(at.line), "r"(at.batch), "r"(barrier), "h"(ranks)
        : "memory");
}

// From a map of paired lines, whose box starts at a whole pair of runs. `at.line` counts those.
HOPPER_DEVICE void tma_load_pairs(uint32_t to, const CUtensorMap& map, BoxOrigin at,
                                  uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, 0, 0, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(at.byte), "r"(at.line), "r"(at.batch), "r"(barrier)
        : "memory");
}

HOPPER_DEVICE void tma_multicast_pairs(uint32_t to, const CUtensorMap& map, BoxOrigin at,
                                       uint32_t barrier, uint16_t ranks) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, 0, 0, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.byte), "r"(at.line), "r"(at.batch), "r"(barrier), "h"(ranks)
        : "memory");
}

HOPPER_DEVICE void tma_store(const CUtensorMap& map, BoxOrigin at, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.byte), "r"(at.line), "r"(at.batch), "r"(from)
        : "memory");
}

HOPPER_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the newest kPending groups of stores have left shared memory.
template <int kPending>
HOPPER_DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

HOPPER_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes zero, and reads nothing, unless `present`.
template <int kWords>
HOPPER_DEVICE void copy_words_async(uint32_t to, const uint32_t* from, bool present) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(4 * kWords), "r"(present ? 4 * kWords : 0)
                 : "memory");
}

HOPPER_DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

HOPPER_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Shared memory

HOPPER_DEVICE uint32_t shared_base() {
    extern __shared__ __align__(1024) uint8_t shared_memory[];
    return __cvta_generic_to_shared(shared_memory);
}

template <typename T>
HOPPER_DEVICE T& shared_at(uint32_t address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Where TMA's 128-byte swizzle puts a line's 16-byte chunk.
HOPPER_DEVICE uint32_t swizzled(int line, int chunk) {
    return line * 128 + (chunk ^ line % 8) * 16;
}

template <bool kTransposes>
struct MatrixSuffix {
    static constexpr char text[] = "";
};
template <>
struct MatrixSuffix<true> {
    static constexpr char text[] = ".trans";
};

// Four 8 x 8 matrices of 16-bit elements, or two.
template <bool kTransposes>
HOPPER_DEVICE void store_matrices(uint32_t address, const uint32_t* from, bool only_two) {
    if (only_two)
        asm volatile("stmatrix.sync.aligned.m8n8.x2%3.shared.b16 [%0], {%1, %2};" ::"r"(address),
                     "r"(from[0]), "r"(from[1]), "C"(MatrixSuffix<kTransposes>::text)
                     : "memory");
    else
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
            "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]),
            "C"(MatrixSuffix<kTransposes>::text)
            : "memory");
}

// Written as `if` statements, these would become branches, which take turns.

HOPPER_DEVICE float4 load_shared_if(bool loads, uint32_t address) {
    float4 values{};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];}"
                 : "+f"(values.x), "+f"(values.y), "+f"(values.z), "+f"(values.w)
                 : "r"(address), "r"(int(loads))
                 : "memory");
    return values;
}

HOPPER_DEVICE void store_shared_if(bool stores, uint32_t address, float4 values) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4};}" ::"r"(
            address),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(int(stores))
        : "memory");
}

HOPPER_DEVICE void store_global_if(bool stores, void* address, uint2 values) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(address),
        "r"(values.x), "r"(values.y), "r"(int(stores))
        : "memory");
}

HOPPER_DEVICE void store_word_if(bool stores, void* address, uint32_t word) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(address),
                 "r"(word), "r"(int(stores))
                 : "memory");
}

// Into any block of the cluster, whose barrier counts the bytes.
HOPPER_DEVICE void send_if(bool sends, uint32_t address, float4 values, uint32_t barrier) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %6, 0;"
        " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];}" ::"r"(address),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier), "r"(int(sends))
        : "memory");
}

HOPPER_DEVICE void send(uint32_t address, uint4 words, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(address),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
        : "memory");
}

// Named barriers. The last three are each the first of several.
constexpr int kStartBarrier = 0, kStaggerBarrier = 1;
constexpr int kTeamBarrier = 2, kTurnBarrier = 2, kStoreBarrier = 4;

HOPPER_DEVICE void sync_at(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

HOPPER_DEVICE void arrive_at(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Of 16-bit elements, held two to a lane as in a wgmma result.
HOPPER_DEVICE uint32_t transpose_8x8(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Flags in global memory

// A value that other data will not hold by chance, so the workspace need not start as zeros.
constexpr uint64_t kFlagSet = 0xFFA7C3D19E5B26F1;

HOPPER_DEVICE uint64_t exchange(uint64_t* flag, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long*>(flag), value);
}

HOPPER_DEVICE void store_releasing(uint64_t* flag, uint64_t value) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

HOPPER_DEVICE uint64_t load_acquiring(const uint64_t* flag) {
    uint64_t value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

}  // namespace hopper
