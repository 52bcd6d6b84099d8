// Adds up a tile that several blocks divided along K. The order is fixed, so the result does not
// depend on who finishes first.
#pragma once

#include "../device/finisher.cuh"
#include "scheduler.cuh"

namespace hopper {

HOPPER_DEVICE void add_word(float& sum, uint32_t word) { sum += __uint_as_float(word); }
HOPPER_DEVICE void add_word(uint32_t& sum, uint32_t word) { sum += word; }

// Vector stores fix which registers hold the totals. With pairs swapped, a total and the sum that
// is promoted into it lie in different register banks, and fp8 runs 1.5% faster.
template <typename Value>
HOPPER_DEVICE uint4 quad_of(const Value* sums) {
    return {as_word(sums[1]), as_word(sums[0]), as_word(sums[3]), as_word(sums[2])};
}

template <typename Value>
HOPPER_DEVICE void add_quad(Value* sums, uint4 quad) {
    add_word(sums[1], quad.x), add_word(sums[0], quad.y);
    add_word(sums[3], quad.z), add_word(sums[2], quad.w);
}

// For a streamed tile, through L2. The cluster that holds the tile's last k-block adds what the
// clusters before it publish. By a whole warp; returns whether its sums are now complete.
template <typename Layout, typename Value, int kSums>
HOPPER_DEVICE bool add_up_stream(Value (&sums)[kSums], const TiledParams& params,
                                 const Scheduler<Layout>& scheduler, const Tile& tile, int warp) {
    const Seat<1>& seat = scheduler.seat;
    const Schedule& plan = params.schedule;
    const auto slot_of = [&](int cluster) {
        return (cluster * plan.plane.value + seat.rank) * Layout::kWarps + warp;
    };
    const auto quads_of = [&](int cluster) {
        return params.partial_sums + int64_t(slot_of(cluster)) * (kSums / 4 * 32) + lane_index();
    };
    if (tile.k_end < scheduler.k_blocks()) {
#pragma unroll
        for (int i = 0; i < kSums / 4; ++i)
            __stcg(quads_of(seat.cluster) + 32 * i, quad_of(sums + 4 * i));
        __syncwarp();
        if (elect_one()) store_releasing(params.flags + slot_of(seat.cluster), kFlagSet);
        __syncwarp();
        return false;
    }
    if (tile.k_begin == 0) return true;
#pragma unroll 1
    for (int other = seat.cluster - 1; scheduler.stretch_start(other + 1) > tile.stream_start;
         --other) {
        // The whole warp waits, or the compiler would treat the tile loop as divergent.
        uint64_t* flag = params.flags + slot_of(other);
        while (__any_sync(~0u, load_acquiring(flag) != kFlagSet)) continue;
        if (elect_one()) *flag = 0;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kSums / 4; ++i)
            add_quad(sums + 4 * i, __ldcg(quads_of(other) + 32 * i));
    }
    return true;
}

// For a cluster with several planes, through shared memory. Each plane owns an equal range of the
// tile's columns, and receives the others' sums of it in its trays.
template <typename Layout>
class ClusterSum {
    static constexpr int kDepth = Layout::kDepth, kStrips = Layout::kStrips;
    static constexpr int kStripQuads = Layout::kSummedCols / 8, kQuads = kStrips * kStripQuads;
    static constexpr int kPartBytes = kQuads * 32 * 16, kInboxBytes = (kDepth - 1) * kPartBytes;

  public:
    // By each consumer warp, before the block's first barrier.
    static HOPPER_DEVICE void init_inbox(int warp) {
        if (!elect_one()) return;
        barrier_init(barrier_of(warp), 1);
        barrier_arrive_expecting(barrier_of(warp), kInboxBytes);
        barrier_init(invitations_of(warp), kDepth - 1);
        fence_barrier_init();
    }

    // By a whole warp, once its tray is free. Lane i tells plane i.
    static HOPPER_DEVICE void invite(const Schedule& plan, const Seat<kDepth>& seat, int warp) {
        const int part = min(lane_index(), kDepth - 1);
        barrier_arrive_if(lane_index() < kDepth && part != seat.part,
                          in_block(invitations_of(warp), part * plan.plane.value + seat.rank));
    }

    // By a whole warp.
    template <typename Value>
    static HOPPER_DEVICE void add_up(Value (&own)[4 * kQuads],
                                     const Value (&sums)[4 * kQuads * kDepth], const Schedule& plan,
                                     const Scheduler<Layout>& scheduler, int warp) {
        const Seat<kDepth>& seat = scheduler.seat;
        const auto inbox_of = [&](int part) {
            return tray_of<Layout>(warp, scheduler.k_blocks(), part) + warp % 4 * kInboxBytes +
                   lane_index() * 16;
        };
        const uint32_t inbox = inbox_of(seat.part);
        barrier_wait(invitations_of(warp), 0);
#pragma unroll
        for (int part = 0; part < kDepth; ++part) {
            const auto sums_at = [&](int quad) {
                return sums + 4 * ((quad / kStripQuads * kDepth + part) * kStripQuads +
                                   quad % kStripQuads);
            };
            const int rank = part * plan.plane.value + seat.rank;
            const uint32_t to =
                in_block(inbox_of(part), rank) + (seat.part - (seat.part > part)) * kPartBytes;
            const uint32_t barrier = in_block(barrier_of(warp), rank);
            if (part != seat.part) {
#pragma unroll
                for (int quad = 0; quad < kQuads; ++quad)
                    send(to + quad * 512, quad_of(sums_at(quad)), barrier);
            }
#pragma unroll
            for (int i = 0; i < 4 * kQuads; ++i)
                if (part == 0 || part == seat.part) own[i] = sums_at(i / 4)[i % 4];
        }
        barrier_wait_for_cluster(barrier_of(warp));
#pragma unroll
        for (int quad = 0; quad < (kDepth - 1) * kQuads; ++quad)
            add_quad(own + quad % kQuads * 4, shared_at<uint4>(inbox + quad * 512));
        if (Layout::kBuffers) sync_at(kStoreBarrier + warp / 4, 128);  // the inboxes become buffers
    }

  private:
    static HOPPER_DEVICE uint32_t barrier_of(int warp) {
        return shared_base() + Layout::kInboxBarriers + 2 * warp * kBarrierBytes;
    }
    static HOPPER_DEVICE uint32_t invitations_of(int warp) {
        return barrier_of(warp) + kBarrierBytes;
    }
};

}  // namespace hopper
