// Writes a promoting warp's totals straight from their registers, behind a multiply.
//
// The tensor cores never touch the totals, so a part of them can leave at any time between its last
// promotion in one tile and its first in the next. D is 16-bit, and only rounded.
#pragma once

#include "tile_writer.cuh"

namespace hopper {

template <int kCols, int kParts>
class RunningWriter {
    static constexpr int kPartSlabs = kCols / kParts / kSlabCols;

  public:
    // `staging` has room for one part.
    HOPPER_DEVICE RunningWriter(const TiledParams& params, uint32_t staging)
        : params_(params), staging_(staging) {}

    HOPPER_DEVICE void aim_at(const Tile& tile, int warp) {
        at_ = {2 * tile.col, tile.row + 16 * warp, tile.batch};
    }

    // Does nothing before the first `aim_at`.
    template <int kPart>
    HOPPER_DEVICE void write_and_clear(float (&totals)[kCols / 2]) const {
        if (at_.batch < 0) return;
        float* part = totals + kPart * kPartSlabs * kSlabSums;
        wait_for_stores<0>();
        __syncwarp();
        if (params_.epilogue.d.format == GEMM_BF16)
            stage<GEMM_BF16>(part);
        else
            stage<GEMM_FP16>(part);
        fence_for_tma();
        __syncwarp();
        if (elect_one()) {
#pragma unroll
            for (int slab = 0; slab < kPartSlabs; ++slab)
                tma_store(
                    params_.d_map,
                    {at_.byte + (kPart * kPartSlabs + slab) * kBlockBytes, at_.line, at_.batch},
                    staging_ + slab * kSlabBytes);
            commit_stores();
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kPartSlabs * kSlabSums; ++i) part[i] = 0;
    }

  private:
    template <int kFormat>
    HOPPER_DEVICE void stage(const float* part) const {
        const uint32_t first = staging_ + swizzled(lane_index() % 16, lane_index() / 16);
#pragma unroll
        for (int i = 0; i < 4 * kPartSlabs; ++i) {
            uint32_t pairs[4];
#pragma unroll
            for (int j = 0; j < 4; ++j)
                pairs[j] = pack<kFormat>(part[8 * i + 2 * j], part[8 * i + 2 * j + 1]);
            store_matrices((first ^ i % 4 * 32) + i / 4 * kSlabBytes, pairs);
        }
    }

    const TiledParams& params_;
    const uint32_t staging_;
    BoxOrigin at_{0, 0, -1};
};

}  // namespace hopper
