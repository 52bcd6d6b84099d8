// Gives each block of a seated kernel the tile that suits its SM (see seats.h).
//
// There is a block for every seat, but nothing promises that each lands on an SM of its own. So a
// block claims its seat in the workspace, and takes a free one if it comes second. Its producers
// fill the ring meanwhile; if the claim fails, the consumers throw those stages away.
#pragma once

#include "../device/ptx.cuh"
#include "params.h"
#include "seats.h"

namespace hopper {

template <typename Layout>
class Seating {
    // In place of a cluster's inboxes.
    static constexpr int kSettled = Layout::kInboxBarriers;
    static constexpr int kWanted = kSettled + kBarrierBytes, kGiven = kWanted + 4;

  public:
    // By the whole block. One thread asks, because a block that is preempted may change its SM.
    static HOPPER_DEVICE void look_up() {
        if (threadIdx.x == Layout::kThreads - 32) {
            shared_at<int>(shared_base() + kWanted) = seat_of_sm(sm_number());
            barrier_init(shared_base() + kSettled, 1);
        }
        sync_at(kStartBarrier, Layout::kThreads);
    }

    static HOPPER_DEVICE int wanted() { return uniform(shared_at<int>(shared_base() + kWanted)); }

    static HOPPER_DEVICE int given() {
        barrier_wait(shared_base() + kSettled, 0);
        return uniform(shared_at<int>(shared_base() + kGiven));
    }

    // By one whole warp. It waits for no other block, so any number of SMs will do.
    static HOPPER_DEVICE void claim(uint64_t* flags) {
        int seat = wanted();
        prefetch_to_l2(flags + seat);
        wait_for_previous_kernel();
        while (__any_sync(~0u, lane_index() == 0 && exchange(flags + seat, kFlagSet) == kFlagSet))
            seat = first_free(flags);
        if (lane_index() == 0) shared_at<int>(shared_base() + kGiven) = seat;
        barrier_arrive_if(lane_index() == 0, shared_base() + kSettled);

        // Once every seat is taken nobody claims any more, and the next launch needs them free.
        __threadfence();
        __syncwarp();
        if (first_free(flags) == kSeats)
            for (int i = lane_index(); i < kSeats; i += 32) flags[i] = 0;
        __syncwarp();
    }

  private:
    static HOPPER_DEVICE int first_free(const volatile uint64_t* flags) {
        int first = kSeats;
#pragma unroll
        for (int seat = 0; seat < kSeats; seat += 32) {
            const int own = min(seat + lane_index(), kSeats - 1);
            if (flags[own] != kFlagSet) first = min(first, own);
        }
        return __reduce_min_sync(~0u, first);
    }
};

}  // namespace hopper
