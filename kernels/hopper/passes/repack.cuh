// The pass that copies operands which TMA or wgmma cannot read where they lie.
#pragma once

#include "../device/params.h"
#include "../device/ptx.cuh"

namespace hopper {

// Strides of the source count bits, because a line of 4-bit codes can start inside a byte.
struct RepackJob {
    const uint8_t* from;
    uint4* to;
    int64_t pitch_bits, batch_stride_bits, total_bytes;
    int lines, length, bits;  // of one source matrix; `length` elements are contiguous
    bool transposes;
    Divisor to_chunks;                      // of 16 bytes, in a destination line
    Divisor to_lines;                       // in a destination matrix
    Divisor tiles_along, tiles_per_matrix;  // of a transposition
    int chunks, blocks;
};

struct RepackJobs {
    RepackJob each[3];
};

constexpr int kRepackThreads = 256, kChunksPerThread = 4;

// A transposed tile is 128 bytes long both in the source and in the destination.
HOPPER_BOTH constexpr int tile_side(int bits) { return 8 * kBlockBytes / bits; }

// The aligned words that hold 16 bytes of a line. Loading and shifting are apart, so that a thread
// can have several chunks in flight.
struct Chunk {
    uint32_t words[5];
    int shift, valid_bits;

    HOPPER_DEVICE void load(const RepackJob& job, int batch, int line, int chunk) {
        const int64_t bits_left = int64_t(job.length) * job.bits - int64_t(chunk) * 128;
        valid_bits = line < job.lines ? max(int64_t(0), min(bits_left, int64_t(128))) : 0;
        const int64_t bit =
            batch * job.batch_stride_bits + line * job.pitch_bits + int64_t(chunk) * 128;
        const int64_t byte = bit >> 5 << 2;
        shift = bit & 31;
        const uint8_t* from = job.from + byte;
#pragma unroll
        for (uint32_t& word : words) word = 0;
        if (valid_bits == 0) return;
        if (byte + 20 > job.total_bytes) {  // the tensor may end inside a word
#pragma unroll
            for (int i = 0; i < 17 + 3; ++i)
                if (byte + i < job.total_bytes) words[i / 4] |= uint32_t(from[i]) << i % 4 * 8;
        } else if (bit % 128 == 0) {
            const uint4 whole = __ldca(reinterpret_cast<const uint4*>(from));
            words[0] = whole.x, words[1] = whole.y, words[2] = whole.z, words[3] = whole.w;
        } else {
#pragma unroll
            for (int i = 0; i < 5; ++i)
                words[i] = __ldca(reinterpret_cast<const uint32_t*>(from) + i);
        }
    }

    HOPPER_DEVICE uint32_t word(int i) const {
        const uint32_t mask = __funnelshift_lc(~0u, 0, max(valid_bits - 32 * i, 0));
        return __funnelshift_r(words[i], words[i + 1], shift) & mask;
    }
    HOPPER_DEVICE uint4 value() const { return {word(0), word(1), word(2), word(3)}; }
};

HOPPER_DEVICE void copy_chunks(const RepackJob& job, int block) {
    const int first = block * kChunksPerThread * kRepackThreads + threadIdx.x;
    Chunk chunks[kChunksPerThread];
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
        const int index = min(first + i * kRepackThreads, job.chunks - 1),
                  line = job.to_chunks.quotient(index);
        chunks[i].load(job, job.to_lines.quotient(line), job.to_lines.remainder(line),
                       job.to_chunks.remainder(index));
    }
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i)
        if (first + i * kRepackThreads < job.chunks)
            job.to[first + i * kRepackThreads] = chunks[i].value();
}

// Transposes a square of elements held one row to a word, by exchanging ever smaller corners.
template <int kSide>
HOPPER_DEVICE void transpose_words(uint32_t (&words)[kSide]) {
#pragma unroll
    for (int apart = kSide / 2; apart > 0; apart /= 2) {
        const int shift = apart * 32 / kSide;
        const uint32_t low = 0xFFFFFFFFu / ((1u << shift) + 1);
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
            if (i & apart) continue;
            const uint32_t upper = words[i], lower = words[i + apart];
            words[i] = (upper & low) | (lower << shift & ~low);
            words[i + apart] = (upper >> shift & low) | (lower & ~low);
        }
    }
}

template <int kBits>
HOPPER_DEVICE void transpose_tile(const RepackJob& job, int block) {
    constexpr int kSide = tile_side(kBits), kPerWord = 32 / kBits, kPerChunk = 4 * kPerWord;
    const int batch = job.tiles_per_matrix.quotient(block),
              tile = job.tiles_per_matrix.remainder(block);
    const int down = job.tiles_along.quotient(tile), along = job.tiles_along.remainder(tile);
    const int chunk = threadIdx.x % 8, word = threadIdx.x / 8;

#pragma unroll 1
    for (int first = word; first < kSide; first += 64) {
        constexpr int kTogether = kSide > 32 ? 2 : 1;
        Chunk chunks[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i)
            chunks[i].load(job, batch, down * kSide + first + 32 * i, along * 8 + chunk);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            const int line = first + 32 * i;
            shared_at<uint4>(shared_base() + line * 128 + (chunk ^ line / kPerChunk) * 16) =
                chunks[i].value();
        }
    }
    __syncthreads();

    uint32_t squares[4][kPerWord];
#pragma unroll
    for (int square = 0; square < 4; ++square) {
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) {
            const int line = chunk * kPerChunk + square * kPerWord + i;
            squares[square][i] =
                shared_at<uint32_t>(shared_base() + line * 128 + (word ^ chunk * 4) * 4);
        }
        transpose_words(squares[square]);
    }
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
        const int line = along * kSide + word * kPerWord + i, to_chunk = down * 8 + chunk;
        if (line < job.length && to_chunk < job.to_chunks.value)
            job.to[(int64_t(batch) * job.length + line) * job.to_chunks.value + to_chunk] = {
                squares[0][i], squares[1][i], squares[2][i], squares[3][i]};
    }
}

struct Repack {
    using Params = RepackJobs;
    static constexpr int kThreads = kRepackThreads, kBlocksPerSm = 4;

    static HOPPER_DEVICE void run(const Params& jobs) {
        wait_for_previous_kernel();
        let_next_kernel_start();
        int block = blockIdx.x, which = 0;
        while (block >= jobs.each[which].blocks) block -= jobs.each[which++].blocks;
        const RepackJob& job = jobs.each[which];
        if (!job.transposes)
            copy_chunks(job, block);
        else if (job.bits == 32)
            transpose_tile<32>(job, block);
        else if (job.bits == 16)
            transpose_tile<16>(job, block);
        else if (job.bits == 8)
            transpose_tile<8>(job, block);
        else
            transpose_tile<4>(job, block);
    }
};

}  // namespace hopper
