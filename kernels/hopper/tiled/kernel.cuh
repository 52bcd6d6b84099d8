// The kernel for large products: persistent and warp-specialised, with tiles of 64 to 256 rows.
//
// One, two or three consumer warpgroups come first. The first three warps of the last warpgroup
// feed the ring with X, Y and block scales. The blocks of a cluster take neighbouring tiles and
// multicast what they share, or take one tile and divide K, or both.
#pragma once

#include "../device/prefetch.cuh"
#include "consumers.cuh"
#include "producers.cuh"

namespace hopper {

template <int... kFields>
struct TiledGemm {
    using Layout = TiledLayout<kFields...>;
    using Params = TiledParams;
    static constexpr int kThreads = Layout::kThreads, kBlocksPerSm = 1;

    static HOPPER_DEVICE void run(const Params& params) {
        constexpr int kGroups = Layout::kGroups, kWarps = Layout::kWarps;
        constexpr bool kRouted = Layout::kForm.routed,
                       kHasTwoModes = Layout::kMode != Layout::kOtherMode;
        Timeline timeline(params.timeline, kGroups);
        const int warp = warp_index(), plane = params.schedule.plane.value;
        Ring ring{shared_base() + Layout::kBarriers, Layout::kStages, plane,
                  Seat<Layout::kDepth>(params.schedule).part * plane};
        if constexpr (Layout::kSeated) Seating<Layout>::look_up();
        if (warp < kWarps) {
            if (warp < 8)
                prefetch_head(params.heads[warp / 4], pairing_of<Layout>(params, warp >= 4));
            if (kGroups == 1) prefetch_head(params.heads[1], pairing_of<Layout>(params, true));
            ring.init(warp, kWarps, Layout::kScaleCols ? 2 + 32 : 2,
                      Layout::kPingpong ? 4 : kWarps);
            if constexpr (Layout::kDepth > 1) ClusterSum<Layout>::init_inbox(warp);
        } else if (elect_one()) {
            if (warp < kWarps + 2)
                prefetch_maps(params.maps[warp - kWarps], params.sources[warp - kWarps]);
            else if (Layout::kForm.store <= kColsByTma &&
                     (warp == kWarps + 2 || Layout::kWrittenCols % Layout::kForm.slab_cols()))
                prefetch_map(params.d_maps[warp - kWarps - 2]);
        }
        __syncwarp();

        // Otherwise each role waits as late as it can.
        if (kRouted || Layout::kGrouped) wait_for_previous_kernel();
        Product product{Layout::kMode, params.k_blocks};
        if constexpr (kRouted) {
            let_next_kernel_start();
            product.mode = uniform(__ldcg(&params.chosen_product->mode));
            product.k_blocks = uniform(__ldcg(&params.chosen_product->k_blocks));
            if (product.k_blocks == 0) return;
        }

        if (warp >= kWarps) {
            if constexpr (kGroups > 1) shrink_registers<kGroups == 3 ? 32 : 40>();
            produce(params, product.k_blocks, ring, warp - kWarps, timeline);
        } else {
            wait_for_barriers<Layout>(ring);
            if constexpr (kGroups > 1) grow_registers<Layout::kForm.consumer_registers()>();
            if constexpr (Layout::kForm.routed_to_fp8)
                if (product.mode == kBothE5m2)
                    return consume<PromotingLayout<Layout>, kBothE5m2>(params, product.k_blocks,
                                                                       ring, warp, timeline);
            if (!kHasTwoModes || product.mode == Layout::kMode)
                consume<Layout, Layout::kMode>(params, product.k_blocks, ring, warp, timeline);
            else if constexpr (kHasTwoModes)
                consume<Layout, Layout::kOtherMode>(params, product.k_blocks, ring, warp, timeline);
        }
    }

    static HOPPER_DEVICE void produce(const Params& params, int k_blocks, Ring ring, int role,
                                      Timeline& timeline) {
        if (role < 2) {
            produce_tiles<Layout>(params, k_blocks, ring, role == 1, timeline);
        } else if (role == 3 || !Layout::kScaleCols) {
            wait_for_barriers<Layout>(ring);
            if constexpr (Layout::kSeated)
                if (role == 3) Seating<Layout>::claim(params.flags);
            if (role == 3 && params.tile_log.is_kept()) log_tiles<Layout>(params, k_blocks);
        } else if constexpr (Layout::kScaleCols > 0) {
            produce_scales<Layout>(params, k_blocks, ring);
        }
        if (role == 0 && ring.sharers > 1) ring.wait_until_drained();
    }
};

}  // namespace hopper
