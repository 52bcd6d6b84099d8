// A consumer warpgroup's loop over k-blocks, summing in the tensor cores or promoting to fp32.
#pragma once

#include "ring.cuh"
#include "timeline.cuh"
#include "wgmma.cuh"

namespace hopper {

// Where a warpgroup finds its inputs in stage 0, and how far apart the stages are.
struct Stages {
    uint32_t x, y, bytes;
    uint32_t x_scales, y_scales, scale_bytes;
    int step;  // 2 where the warpgroups take alternate stages

    HOPPER_DEVICE Descriptor x_in(int stage) const {
        return {Descriptor::of(x).low + stage * (bytes / 16)};
    }
    HOPPER_DEVICE Descriptor y_in(int stage) const {
        return {Descriptor::of(y).low + stage * (bytes / 16)};
    }
};

// A *strip* is 64 lines of X. The strips' sums lie end to end.
template <Mode kMode, int kStrips = 1, int kSums>
HOPPER_DEVICE void multiply_block(uint32_t (&sums)[kSums], Descriptor x, Descriptor y, bool add) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
            wgmma<kMode>(
                Width<2 * kSums / kStrips>(), sums + strip * (kSums / kStrips),
                x.plus(strip * kBoxBytes).at_step(step, is_transposed(kMode, kXTransposed)),
                y.at_step(step, is_transposed(kMode, kYTransposed)), add || step > 0);
    }
    wgmma_commit();
}

template <Mode kMode, int kSums>
HOPPER_DEVICE void multiply_block(uint32_t (&sums)[kSums], const uint32_t (&x)[4][4], Descriptor y,
                                  bool add) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step)
        wgmma<kMode>(Width<2 * kSums>(), sums, x[step], y.at_step(step, false), add || step > 0);
    wgmma_commit();
}

// For a warpgroup whose rows all lie past the edge.
HOPPER_DEVICE void skip_blocks(Ring& ring, int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, ring.advance()) {
        ring.wait_for_data();
        ring.release(ring.stage);
    }
}

// Holds the second warpgroup back before its last few k-blocks, until the first has issued its own.
// Each then has the tensor cores to itself while the other packs and stores its result.
struct Stagger {
    bool leads = false;
    int held_block = -1;

    HOPPER_DEVICE void before(int block) const {
        if (block == held_block) sync_at(kStaggerBarrier, 256);
    }
    HOPPER_DEVICE void after_last() const {
        if (leads) arrive_at(kStaggerBarrier, 256);
    }
};

// Sums one or more k-blocks in the tensor cores, keeping one block in flight. `meanwhile` runs once
// a block, behind the multiplies, until it returns false. `finally` runs behind the last.
template <Mode kMode, int kStrips, typename Value, int kSums, typename Meanwhile, typename Finally>
HOPPER_DEVICE void sum_directly(Value (&totals)[kSums], int k_blocks, Ring& ring, const Stages& at,
                                Timeline& timeline, Meanwhile meanwhile, Finally finally,
                                Stagger stagger = {}) {
    uint32_t sums[kSums];
    int previous = 0, block = 0;
    const auto next_block = [&](bool is_first) {
        stagger.before(block);
        timeline.begin(kWaitingForData);
        ring.wait_for_data();
        timeline.begin(kMultiplying);
        multiply_block<kMode, kStrips>(sums, at.x_in(ring.stage), at.y_in(ring.stage), !is_first);
        wgmma_wait<1>();
        if (!is_first) ring.release(previous);
        previous = ring.stage;
        ring.advance(at.step);
    };
    // The second loop is as short as can be.
#pragma unroll 1
    do {
        next_block(block == 0);
    } while (++block < k_blocks && meanwhile());
#pragma unroll 1
    for (; block < k_blocks; ++block) next_block(false);
    stagger.after_last();
    finally();
    wgmma_wait<0>();
    pin(sums);
    ring.release(previous);
#pragma unroll
    for (int i = 0; i < kSums; ++i)
        totals[i] = kMode == kInt8 ? Value(int(sums[i])) : Value(__uint_as_float(sums[i]));
}

// A lane's scales for one k-block. Y has one for every kScaleCols columns: 1, or a multiple of 8.
template <int kSums, int kScaleCols>
class BlockScales {
    static constexpr int kOfY = round_up(kScaleCols == 1 ? kSums / 2 : 2 * kSums / kScaleCols, 2);

  public:
    HOPPER_DEVICE void read(uint32_t x_scales, uint32_t y_scales) {
        const int lane = lane_index(), row = threadIdx.x / 32 % 4 * 16 + lane / 4;
        x_[0] = shared_at<float>(x_scales + row * 4);
        x_[1] = shared_at<float>(x_scales + (row + 8) * 4);
#pragma unroll
        for (int i = 0; i < kOfY; i += 2) {
            const int index = kScaleCols == 1 ? 4 * i + lane % 4 * 2 : i;
            const float2 pair = shared_at<float2>(y_scales + index * 4);
            y_[i] = pair.x, y_[i + 1] = pair.y;
        }
    }

    // Adds the sums to the totals from `first` on.
    template <int kCount>
    HOPPER_DEVICE void promote(float (&totals)[kSums], int first,
                               const uint32_t (&sums)[kCount]) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const int sum = first + i;
            const int column = kScaleCols == 1 ? sum / 4 * 2 + sum % 2 : 2 * sum / kScaleCols;
            totals[sum] += __uint_as_float(sums[i]) * (x_[sum / 2 % 2] * y_[column]);
        }
        pin(totals);  // or the compiler issues the next multiply first, and runs out of registers
    }

  private:
    float x_[2], y_[kOfY];
};

// For a problem without block scales.
template <int kSums>
struct BlockScales<kSums, 0> {
    HOPPER_DEVICE void read(uint32_t, uint32_t) {}

    template <int kCount>
    HOPPER_DEVICE void promote(float (&totals)[kSums], int first,
                               const uint32_t (&sums)[kCount]) const {
#pragma unroll
        for (int i = 0; i < kCount; ++i) totals[first + i] += __uint_as_float(sums[i]);
        pin(totals);
    }
};

// fp8 sums keep only 14 bits, so each k-block starts from zero and is then added to fp32 totals,
// times its scales. One warpgroup does that while the other multiplies. A wide tile goes in kParts
// parts, to leave registers for the totals.
//
// `meanwhile(is_first, is_last)` runs behind a block's last multiply: in the first and the last
// block, and in the others until it returns false.
template <Mode kMode, int kParts, int kScaleCols, int kSums, typename Meanwhile>
HOPPER_DEVICE void sum_promoting(float (&totals)[kSums], int k_blocks, Ring& ring, const Stages& at,
                                 Timeline& timeline, Meanwhile meanwhile) {
    constexpr int kPartSums = kSums / kParts;
    Descriptor x = at.x_in(ring.stage), y = at.y_in(ring.stage);
    const auto next_block = [&](bool is_last, auto behind) {
        const int stage = ring.stage;
        BlockScales<kSums, kScaleCols> scales;
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            uint32_t sums[kPartSums];
            timeline.begin(kMultiplying);
            multiply_block<kMode>(sums, x, y.plus(part * 2 * kPartSums * kBlockBytes), false);

            // The time from the wait below to the next multiply decides the loop's speed, so all
            // but the promotion itself happens here, behind the tensor cores.
            if (part == 0)
                scales.read(at.x_scales + stage * at.scale_bytes,
                            at.y_scales + stage * at.scale_bytes);
            if (part == kParts - 1) {
                behind();
                ring.advance(at.step);
                const uint32_t moved = (ring.stage - stage) * (at.bytes / 16);
                x.low += moved, y.low += moved;
                timeline.begin(kWaitingForData);
                if (!is_last) ring.wait_for_data();
                timeline.begin(kMultiplying);
                __syncwarp();  // every lane has read its scales
            }
            wgmma_wait<0>();
            pin(sums);
            if (part == kParts - 1) ring.release(stage);
            timeline.begin(kScaling);
            scales.promote(totals, part * kPartSums, sums);
        }
    };

    timeline.begin(kWaitingForData);
    ring.wait_for_data();
#pragma unroll 1
    for (int left = k_blocks; left > 0;) {
        [[maybe_unused]] bool has_more = false;
        next_block(left == 1, [&] { has_more = meanwhile(left == k_blocks, left == 1); });
        --left;
        // A wide tile gains 1% from a loop without branches; a narrow one loses more to its code.
        if constexpr (kSums > 32) {
            if (has_more) continue;
#pragma unroll 1
            for (; left > 1; --left) next_block(false, [] {});
        }
    }
}

}  // namespace hopper
