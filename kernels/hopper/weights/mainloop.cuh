// A consumer warpgroup's loop over chunks: by wgmma, or for a few tokens by each warp alone.
#pragma once

#include "../device/ring.cuh"
#include "decode.cuh"
#include "instructions.cuh"
#include "params.h"

namespace hopper {

// Where a warpgroup finds its inputs in stage 0.
struct ChunkPlace {
    uint32_t tokens, weights;
    uint32_t box_bytes;  // from one half of a chunk's tokens to the other
};

// Half a chunk of one strip is decoded while the half before it multiplies.
template <typename Layout, int kSums>
HOPPER_DEVICE void sum_by_warpgroups(float (&totals)[kSums], int chunks, Ring& ring,
                                     const ChunkPlace& at) {
    constexpr WeightsForm kForm = Layout::kForm;
    constexpr Mode kMode = kForm.packing.is_bf16() ? kBf16FromRegisters : kFp16FromRegisters;
    constexpr int kStrips = kForm.strips, kSteps = Layout::kStepsInFlight;
    uint32_t sums[kSums] = {};
    const Descriptor first_tokens = Descriptor::of(at.tokens);
    int previous = 0, chunk = 0;
#pragma unroll 1
    do {
        ring.wait_for_data();
        ChunkShare<Layout> shares[kStrips];
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
            shares[strip].load(at.weights + ring.stage * kForm.weight_bytes() +
                               strip * kForm.strip_bytes());
        const Descriptor tokens = {first_tokens.low + ring.stage * (kForm.token_bytes() / 16)};
#pragma unroll
        for (int first = 0; first < kChunkSteps; first += kSteps) {
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip) {
                uint32_t operands[kSteps][4];
#pragma unroll
                for (int i = 0; i < kSteps; ++i) {
                    shares[strip].template decode<true>(operands[i], first + i);
                    pin(operands[i]);
                }
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < kSteps; ++i)
                    wgmma<kMode>(
                        Width<kForm.tokens>(), sums + strip * (kSums / kStrips), operands[i],
                        tokens.plus(first / 4 * at.box_bytes).at_step(first % 4 + i, false), true);
                wgmma_commit();
                wgmma_wait<1>();
                // A branch here would make ptxas serialise the multiplies.
                if (first == 0 && strip == 0)
                    barrier_arrive_if(chunk > 0 && lane_index() == 0, ring.empty(previous));
            }
        }
        previous = ring.stage;
        ring.advance();
    } while (++chunk < chunks);
    wgmma_wait<0>();
    ring.release(previous);
#pragma unroll
    for (int i = 0; i < kSums; ++i)
        asm volatile("mov.b32 %0, %1;" : "=f"(totals[i]) : "r"(sums[i]) : "memory");
}

// With so few sums, scaling them costs less than scaling the weights, and rounds nothing to 16
// bits.
template <typename Layout, int kSums>
HOPPER_DEVICE void sum_by_warps(float (&totals)[kSums], int chunks, Ring& ring,
                                const ChunkPlace& at) {
    constexpr WeightsForm kForm = Layout::kForm;
    constexpr int kOctets = kForm.tokens / 8;
    constexpr int kStepsPerScale = ChunkShare<Layout>::kStepsPerScale;
    constexpr bool kScalesSums = kForm.scales_sums();
    uint32_t lines[kChunkSteps / 2];  // that this lane names, for each two steps
#pragma unroll
    for (int i = 0; i < kChunkSteps / 2; ++i) {
        const uint32_t line = at.tokens + i / 2 * at.box_bytes + lane_index() % 8 * kBlockBytes;
        lines[i] = line + ((i % 2 * 4 + lane_index() / 8) ^ line / kBlockBytes % 8) * 16;
    }
#pragma unroll
    for (float& total : totals) total = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, ring.advance()) {
        ring.wait_for_data();
        ChunkShare<Layout> share;
        share.load(at.weights + ring.stage * kForm.weight_bytes());
        uint32_t tokens[kOctets][4];
        float sums[kSums] = {};
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
            for (int octet = 0; octet < kOctets && step % 2 == 0; ++octet)
                load_matrices(tokens[octet], lines[step / 2] + ring.stage * kForm.token_bytes() +
                                                 octet * 8 * kBlockBytes);
            uint32_t operand[4];
            share.template decode<!kScalesSums>(operand, step);
#pragma unroll
            for (int octet = 0; octet < kOctets; ++octet)
                multiply_in_warp<kForm.packing.is_bf16()>((kScalesSums ? sums : totals) + 4 * octet,
                                                          operand, tokens[octet] + step % 2 * 2);
            const bool ends_group = kScalesSums && (step + 1) % kStepsPerScale == 0;
#pragma unroll
            for (int i = 0; i < kSums && ends_group; ++i) {
                const uint32_t scales = share.scales(step);
                totals[i] += sums[i] * widen(scales >> i / 2 % 2 * 16, kForm.packing.a_format);
                sums[i] = 0;
            }
        }
        __syncwarp();
        ring.release(ring.stage);
    }
}

}  // namespace hopper
