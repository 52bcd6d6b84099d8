// Adds up a tile that a team of blocks split along K, through L2.
//
// Every slab has one owner in the team. The others publish their sums of it, and the owner adds
// them in a fixed order, so the result does not depend on who finishes first.
#pragma once

#include "tile_writer.cuh"

namespace hopper {

// A value that other data will not hold by chance, so the workspace need not start as zeros.
constexpr uint64_t kPublished = 0xFFA7C3D19E5B26F1;

// By a whole warp. Returns a bit for each slab that it owns, and that is now complete in `sums`.
template <int kSums>
HOPPER_DEVICE uint32_t exchange_partial_sums(float (&sums)[kSums], const TiledParams& params,
                                             int split_tile, int part, int warp) {
    constexpr int kSlabs = kSums / kSlabSums, kQuads = kSlabSums / 4;
    const Divisor& split = params.schedule.split;
    const int strip = split_tile * kConsumerWarps + warp;
    const auto quads_of = [&](int which_part, int slab) {
        const int64_t index = (int64_t(strip) * split.value + which_part) * kSlabs + slab;
        return params.partial_sums + index * kQuads * 32 + lane_index();
    };

    // Vector stores fix which registers hold the totals. With pairs swapped, a total and the sum
    // that is promoted into it lie in different register banks, and fp8 runs 1.5% faster.
    uint32_t owned = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
        if (split.remainder(warp * kSlabs + slab) == part) {
            owned |= 1 << slab;
            continue;
        }
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
            const float* from = sums + slab * kSlabSums + quad * 4;
            __stcg(quads_of(part, slab) + quad * 32, {from[1], from[0], from[3], from[2]});
        }
    }

    // Lane i raises this part's flag for part i, and then waits for part i's and lowers it. The
    // whole warp waits, or the compiler would treat the tile loop as divergent.
    uint64_t* flags = params.flags + int64_t(strip) * split.value * split.value;
    const int lane = lane_index();
    const bool has_flags = lane < split.value && lane != part;
    __syncwarp();
    if (has_flags) store_releasing(flags + lane * split.value + part, kPublished);
    uint64_t* awaited = flags + part * split.value + (has_flags ? lane : part);
    while (__any_sync(~0u, (load_acquiring(awaited) != kPublished) & has_flags)) continue;
    if (has_flags) *awaited = 0;
    __syncwarp();

    // A narrow tile has the registers to wait for several parts at once.
    constexpr int kTogether = kSlabs == 1 ? 3 : 1;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
        if (!(owned >> slab & 1)) continue;
#pragma unroll 1
        for (int first = 0; first < split.value - 1; first += kTogether) {
            float4 terms[kTogether][kQuads] = {};
#pragma unroll
            for (int i = 0; i < kTogether; ++i) {
                const int other = first + i + (first + i >= part);
                if (i > 0 && other >= split.value) continue;
#pragma unroll
                for (int quad = 0; quad < kQuads; ++quad)
                    terms[i][quad] = __ldcg(quads_of(other, slab) + quad * 32);
            }
#pragma unroll
            for (int i = 0; i < kTogether * kQuads; ++i) {
                const float4& from = terms[i / kQuads][i % kQuads];
                float* to = sums + slab * kSlabSums + i % kQuads * 4;
                to[1] += from.x, to[0] += from.y, to[3] += from.z, to[2] += from.w;
            }
        }
    }
    return owned;
}

}  // namespace hopper
