// Adds up a tile whose K was divided. The order is fixed, so the result does not depend on who
// finishes first.
#pragma once

#include "scheduler.cuh"

namespace hopper {

HOPPER_DEVICE float4 quad_at(const float* sums, int quad) {
    return {sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]};
}

// A value that other data will not hold by chance, so the workspace need not start as zeros.
constexpr uint64_t kSumsPublished = 0xFFB5E2C78A413D69;

// Through L2. The block that holds a tile's last chunk adds what the blocks before it publish.
// By a whole warp; returns whether its sums are now complete.
template <typename Layout, int kSums>
HOPPER_DEVICE bool add_up_streamed(float (&sums)[kSums], const WeightsParams& params,
                                   const WeightsScheduler<Layout>& scheduler,
                                   const WeightsTile& tile, int warp) {
    const auto slot_of = [&](int block) { return block * Layout::kWarps + warp; };
    const auto quads_of = [&](int block) {
        return params.partial_sums + slot_of(block) * (kSums / 4 * 32) + lane_index();
    };
    if (tile.k_end < params.packed.depth) {
#pragma unroll
        for (int i = 0; i < kSums / 4; ++i) __stcg(quads_of(blockIdx.x) + 32 * i, quad_at(sums, i));
        __syncwarp();
        if (elect_one()) store_releasing(params.flags + slot_of(blockIdx.x), kSumsPublished);
        __syncwarp();
        return false;
    }
    if (tile.k_begin == 0) return true;
#pragma unroll 1
    for (int other = blockIdx.x - 1; scheduler.stretch_start(other + 1) > tile.stream_start;
         --other) {
        uint64_t* flag = params.flags + slot_of(other);
        while (__any_sync(~0u, load_acquiring(flag) != kSumsPublished)) continue;
        if (elect_one()) *flag = 0;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kSums / 4; ++i) {
            const float4 quad = __ldcg(quads_of(other) + 32 * i);
            sums[4 * i] += quad.x, sums[4 * i + 1] += quad.y;
            sums[4 * i + 2] += quad.z, sums[4 * i + 3] += quad.w;
        }
    }
    return true;
}

// Through shared memory. A *team* is the warps, of one block or of a cluster, that hold sums of the
// same elements. Its members own the quads in turn, and receive them in inboxes that take the
// ring's place.
template <typename Layout>
class TeamSum {
    static constexpr WeightsForm kForm = Layout::kForm;
    static constexpr int kQuads = kForm.quads(), kKGroups = kForm.k_groups;
    static constexpr int kRowWarps = 4 * kForm.row_groups;
    static constexpr bool kClustered = kForm.division == kInCluster;

  public:
    // By each consumer warp, before the block's first barrier.
    HOPPER_DEVICE TeamSum(const WeightsParams& params, int warp, uint32_t barriers)
        : warp_(warp), barriers_(barriers) {
        size_ = kClustered ? kKGroups * params.split.value : kKGroups;
        member_ =
            (kClustered ? params.split.remainder(blockIdx.x) * kKGroups : 0) + warp / kRowWarps;
        inbox_bytes_ = round_up(kQuads, size_) * kQuadBytes;
        if (kClustered && elect_one()) {
            const uint32_t barrier = barriers + warp * kBarrierBytes;
            barrier_init(barrier, 1);
            barrier_arrive_expecting(barrier,
                                     (kQuads + size_ - 1 - member_) / size_ * size_ * kQuadBytes);
            fence_barrier_init();
        }
        __syncwarp();
    }

    // Calls `finish(index, quad)` for each quad that this warp owns.
    template <typename Finish>
    HOPPER_DEVICE void add_up(const float (&sums)[4 * kQuads], Finish finish) const {
        const uint32_t inboxes = shared_base() + lane_index() * 16;
        if constexpr (kClustered)
            cluster_arrive_relaxed(), cluster_wait();
        else
            sync_at(kTeamBarrier, 32 * Layout::kWarps);

        uint32_t owner = 0, slot = member_;
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
            const int warp = owner % kKGroups * kRowWarps + warp_ % kRowWarps;
            const uint32_t to = inboxes + warp * inbox_bytes_ + slot * kQuadBytes;
            if constexpr (kClustered)
                send_if(true, in_block(to, owner / kKGroups), quad_at(sums, quad),
                        in_block(barriers_ + warp * kBarrierBytes, owner / kKGroups));
            else
                shared_at<float4>(to) = quad_at(sums, quad);
            if (++owner == size_) owner = 0, slot += size_;
        }
        if constexpr (kClustered)
            barrier_wait_for_cluster(barriers_ + warp_ * kBarrierBytes);
        else
            sync_at(kTeamBarrier, 32 * Layout::kWarps);

        uint32_t from = inboxes + warp_ * inbox_bytes_;
#pragma unroll 2
        for (int quad = member_; quad < kQuads; quad += size_, from += size_ * kQuadBytes) {
            float4 total = shared_at<float4>(from);
            const auto add = [&](float4 part) {
                total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
            };
            add(shared_at<float4>(from + kQuadBytes));
#pragma unroll 1
            for (int other = 2; other < size_; other += 2) {
                const float4 next =
                    load_shared_if(other + 1 < size_, from + (other + 1) * kQuadBytes);
                add(shared_at<float4>(from + other * kQuadBytes)), add(next);
            }
            finish(quad, total);
        }
    }

  private:
    int warp_, size_, member_, inbox_bytes_;
    uint32_t barriers_;
};

}  // namespace hopper
