/* The timer's and the validator's own kernels, for NVIDIA and AMD. Every scalar parameter has 64
 * bits, so that the driver is handed one kind of argument. */
#include "abi.h"
#include "harness/portable.h"
#include "harness/reference.h"

/* Holds the stream until the host has queued a turn's launches. The timeout frees a kernel under
 * test that waits for the stream from inside its call. */
KERNEL gate(volatile uint32_t* flags, uint64_t timeout_ns) {
    const uint64_t start = clock_ns();
    while (!flags[0])
        if (clock_ns() - start > timeout_ns) {
            flags[1] = 1;
            return;
        }
}

/* A bijection in which every input bit reaches every output bit. */
DEVICE uint64_t scramble(uint64_t word) {
    constexpr uint64_t odd = 0xd6e8feb86659fd93ull;
    word = (word ^ (word >> 32)) * odd;
    word = (word ^ (word >> 32)) * odd;
    return word ^ (word >> 32);
}

struct alignas(16) WordPair {
    uint64_t low, high;
};

/* Adds a hash of every 16 bytes and their position to sums[slot]. Slots lie along the grid's y. */
KERNEL checksum(const char* slots, int64_t slot_bytes, unsigned long long* sums) {
    SHARED uint64_t partial[THREADS];
    const WordPair* pairs = (const WordPair*)(slots + block_y() * slot_bytes);
    const int thread = thread_index();
    uint64_t sum = 0;
    for (int64_t i = block_x() * THREADS + thread; i < slot_bytes / 16; i += grid_threads_x()) {
        const WordPair pair = pairs[i];
        sum += scramble(scramble(pair.low + 0x9e3779b97f4a7c15ull * (i + 1)) ^ pair.high);
    }
    partial[thread] = sum;
    for (int half = THREADS / 2; half; half /= 2) {
        block_barrier();
        if (thread < half) partial[thread] += partial[thread + half];
    }
    if (thread == 0) atomic_add(sums + block_y(), partial[0]);
}

KERNEL negate_columns(uint8_t* data, int64_t batch, int64_t rows, int64_t cols,
                      int64_t batch_stride, int64_t row_stride, int64_t col_stride, int64_t format,
                      int64_t bits, uint64_t mask) {
    const bool lacks_negative_zero = format == GEMM_E4M3_FNUZ || format == GEMM_E5M2_FNUZ;
    for (int64_t i = block_x() * THREADS + thread_index(); i < batch * rows; i += grid_threads_x())
        for (int col = 0; col < cols; ++col) {
            if (!(mask >> col & 1)) continue;
            const int64_t offset = i / rows * batch_stride + i % rows * row_stride + col * col_stride;
            const int64_t sign_bit = (offset + 1) * bits - 1;
            if (format == GEMM_INT8)
                data[offset] = -data[offset];
            else if (!lacks_negative_zero || data[offset]) /* atomic: two rows can share a byte */
                atomic_xor((unsigned*)data + sign_bit / 32, 1u << sign_bit % 32);
        }
}

/* Sets differs[slot] where a slot is not `expected`, bit for bit. A thread holds its expected bytes
 * while it goes through all the slots, so a launch costs one read of its output. */
KERNEL compare(const WordPair* outputs, int64_t slot_bytes, int64_t slots, const WordPair* expected,
               uint8_t* differs) {
    constexpr int IN_FLIGHT = 4;
    const int64_t pairs = slot_bytes / 16;
    for (int64_t i = block_x() * THREADS + thread_index(); i < pairs; i += grid_threads_x()) {
        const WordPair wanted = expected[i];
        for (int64_t first = 0; first < slots; first += IN_FLIGHT) {
            WordPair found[IN_FLIGHT];
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; ++j) {
                found[j] = wanted; /* not ?:, for which clang puts `wanted` in scratch memory */
                if (first + j < slots) found[j] = outputs[(first + j) * pairs + i];
            }
#pragma unroll
            for (int j = 0; j < IN_FLIGHT; ++j)
                if ((found[j].low ^ wanted.low) | (found[j].high ^ wanted.high))
                    differs[first + j] = 1;
        }
    }
}
