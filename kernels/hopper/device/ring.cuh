// The ring of stages between producer and consumer warps.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

// Each stage has a *full* and an *empty* barrier. Every thread keeps its own place in the ring,
// which carries over from one tile to the next.
struct Ring {
    static constexpr int kBytesPerStage = 2 * kBarrierBytes;

    uint32_t barriers;
    int stages;
    int sharers;           // blocks that write into each other's stages, so all must release each
    int first_sharer = 0;  // its rank in the cluster
    int stage = 0;
    uint32_t parity = 0;

    // By the consumer warps, a few stages each: one warp's lanes would only take turns.
    HOPPER_DEVICE void init(int warp, int warps, int producer_arrivals, int reading_warps) const {
        if (!elect_one()) return;
#pragma unroll 1
        for (int which = warp; which < stages; which += warps) {
            barrier_init(barriers + which * kBytesPerStage, producer_arrivals);
            barrier_init(empty(which), reading_warps * sharers);
        }
        fence_barrier_init();
    }

    HOPPER_DEVICE uint32_t full() const { return barriers + stage * kBytesPerStage; }
    HOPPER_DEVICE uint32_t empty(int which) const { return barriers + which * kBytesPerStage + 8; }
    HOPPER_DEVICE void wait_for_data() const { barrier_wait(full(), parity); }
    HOPPER_DEVICE void wait_for_space() const { barrier_wait(empty(stage), parity ^ 1); }

    // By a whole consumer warp, once it has finished reading the stage.
    HOPPER_DEVICE void release(int which) const {
        const uint32_t first =
            sharers > 1 ? in_block(barriers, first_sharer + lane_index()) : barriers;
        barrier_arrive_if(lane_index() < sharers, first + which * kBytesPerStage + 8);
    }

    HOPPER_DEVICE void advance(int step = 1) {
        stage += step;
        if (stage >= stages) stage -= stages, parity ^= 1;
    }

    // Past stages that another warpgroup reads.
    HOPPER_DEVICE void skip(uint32_t count) {
        const uint32_t laps = (stage + count) / stages;
        stage += count - laps * stages, parity ^= laps % 2;
    }

    // A block must outlive the last release that its sharers send it.
    HOPPER_DEVICE void wait_until_drained() {
#pragma unroll 1
        for (int i = 0; i < stages; ++i, advance()) wait_for_space();
    }
};

}  // namespace hopper
