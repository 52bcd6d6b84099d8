// Phase markers. They compile to nothing unless GEMM_TIMELINE is defined.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

// Zero ends a role's list of events.
enum Phase {
    kEnded,
    kStarting,
    kLoading,
    kWaitingForSpace,
    kWaitingForData,
    kMultiplying,
    kScaling,
    kDecoding,
    kReducing,
    kEpilogue
};

constexpr int kTimelineBlocks = 4;
constexpr int kTimelineRoles =
    4;  // the first warp of each warpgroup: three consumers, the producer
constexpr int kTimelineEvents = 8192;

#ifdef GEMM_TIMELINE

class Timeline {
  public:
    HOPPER_DEVICE Timeline(TimelineEvent* events, int consumer_groups) : events_(events) {
        const bool records = blockIdx.x < kTimelineBlocks && threadIdx.x % 128 == 0;
        const int group = threadIdx.x / 128;
        const int track =
            blockIdx.x * kTimelineRoles + (group < consumer_groups ? group : kTimelineRoles - 1);
        next_ = records ? track * kTimelineEvents : -1;
        begin(kStarting);
    }
    HOPPER_DEVICE ~Timeline() { begin(kEnded); }

    // Ends the phase before it.
    HOPPER_DEVICE void begin(Phase phase) {
        if (next_ < 0) return;
        uint64_t now_ns;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
        const bool is_last = (next_ + 1) % kTimelineEvents == 0;
        reinterpret_cast<uint64_t*>(events_)[next_] = now_ns << 8 | (is_last ? kEnded : phase);
        next_ = is_last ? -1 : next_ + 1;
    }

  private:
    TimelineEvent* events_;
    int next_;
};

#else

struct Timeline {
    HOPPER_DEVICE Timeline(TimelineEvent*, int) {}
    HOPPER_DEVICE void begin(Phase) {}
};

#endif

}  // namespace hopper
