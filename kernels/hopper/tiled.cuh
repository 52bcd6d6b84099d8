// The kernel for large products: 128 x kCols tiles, persistent and warp-specialised.
//
// Warps 0-7 are two consumer warpgroups of 64 rows each. Warps 8, 9 and 10 feed the ring with X, Y
// and block scales. The blocks of a cluster take neighbouring tiles and multicast what they share.
// Formats, layouts, the cluster's shape and the split are run-time values, to keep the build small.
//
// Each kernel also has a *bare* form for the commonest case: no split, groups or routes, and a
// result that is only rounded and stored by TMA. Its consumers have a whole loop for each mode and
// few branches, which saves 0.3 us a tile, and when they promote they never stop for an epilogue.
#pragma once

#include "kernels.h"
#include "prefetch.cuh"
#include "tiled_consumers.cuh"
#include "tiled_producers.cuh"

namespace hopper {

template <int kCols, bool kPromotes, bool kBare>
__global__ __launch_bounds__(kTiledThreads,
                             1) void tiled_gemm(const __grid_constant__ TiledParams params) {
    using Layout = TiledLayout<kCols, kPromotes, kBare>;
    Timeline timeline(params.timeline);
    const int warp = warp_index();
    const bool scaled = kPromotes && params.x_scales.words.present();
    const Ring ring{shared_base() + Layout::kBarriers, Layout::kStages,
                    params.schedule.cluster_rows * params.schedule.cluster_cols};
    if (warp < kConsumerWarps) {
        prefetch_heads(params.heads);
        ring.init(warp, scaled ? 2 + 32 : 2, kConsumerWarps);
    } else if (elect_one()) {
        if (warp <= kYWarp)
            prefetch_maps(params.maps[warp - kXWarp], params.sources[warp - kXWarp]);
        if (warp == kScaleWarp && params.d_has_map) prefetch_map(params.d_map);
    }
    if (kPromotes && !scaled) fill_with_ones(shared_base() + Layout::kScales, Layout::kScaleBytes);

    wait_for_previous_kernel();
    let_next_kernel_start();
    Product product = params.product;
    if (!kBare && params.chosen_product) {
        product.mode = uniform(__ldcg(&params.chosen_product->mode));
        product.k_blocks = uniform(__ldcg(&params.chosen_product->k_blocks));
    }
    if (product.k_blocks == 0) return;

    if (warp >= kConsumerWarps) {
        shrink_registers<40>();
        if (warp <= kYWarp)
            return produce_tiles<Layout>(params, product, ring, warp == kYWarp, timeline);
        if (warp == kScaleWarp && scaled) return produce_scales<Layout>(params, product, ring);
        wait_for_barriers(ring);
    } else {
        wait_for_barriers(ring);
        grow_registers<232>();
        constexpr Mode kFirst = kPromotes ? kFp8 : kBf16;
        if constexpr (kBare && kPromotes) {
            consume_promoted_tiles<Layout>(params, product, ring, warp, timeline);
        } else if constexpr (kBare) {
            with_mode<kFirst, last_bare_mode(kPromotes)>(product.mode, [&](auto mode) {
                consume_tiles<Layout, mode.value, mode.value>(params, product, ring, warp,
                                                              timeline);
            });
        } else {
            consume_tiles<Layout, kFirst, kPromotes ? kLastFp8 : kInt8>(params, product, ring, warp,
                                                                        timeline);
        }
    }
}

template <int kCols, bool kPromotes, bool kBare>
Kernel tiled_kernel() {
    using Layout = TiledLayout<kCols, kPromotes, kBare>;
    return {reinterpret_cast<const void*>(tiled_gemm<kCols, kPromotes, kBare>), kTiledThreads,
            Layout::kBytes};
}

}  // namespace hopper
