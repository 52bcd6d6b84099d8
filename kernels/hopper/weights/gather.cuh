// The pass that copies activations which TMA cannot read where they lie, or whose K was reordered.
// Each line is padded with zeros to whole boxes.
#pragma once

#include "../device/ptx.cuh"
#include "params.h"

namespace hopper {

// A thread writes 8 elements. A block takes one box of 32 tokens.
struct GatherTokens {
    using Params = GatherParams;
    static constexpr int kThreads = 8 * kGatheredTokens, kBlocksPerSm = 1;

    static HOPPER_DEVICE int group_of(const Params& params, int token) {
        int low = 0, high = params.groups;
        while (high - low > 1) {
            const int middle = (low + high) / 2;
            (params.group_offsets[middle] <= token ? low : high) = middle;
        }
        return low;
    }

    static HOPPER_DEVICE void run(const Params& params) {
        wait_for_previous_kernel();
        let_next_kernel_start();
        const bool k_major = params.from.col_stride == 1;
        const int own_token = k_major ? threadIdx.x / 8 : threadIdx.x % kGatheredTokens;
        const int own_octet = k_major ? threadIdx.x % 8 : threadIdx.x / kGatheredTokens;
        const int tile = params.boxes.quotient(blockIdx.x), batch = params.tiles.quotient(tile);
        const int token = params.tiles.remainder(tile) * kGatheredTokens + own_token;
        const int octet = params.boxes.remainder(blockIdx.x) * 8 + own_octet;
        if (token >= params.tokens) return;

        const int* order = params.order;
        if (order && params.orders > 1)
            order += int64_t(params.groups ? group_of(params, token) : batch) * params.k;
        const auto* from = static_cast<const uint16_t*>(params.from.data);
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int position = 8 * octet + i;
            if (position >= params.k) continue;
            const int k = order ? order[position] : position;
            words[i / 2] |= uint32_t(from[params.from.offset(batch, token, k)]) << i % 2 * 16;
        }
        params.to[(int64_t(batch) * params.tokens + token) * params.boxes.value * 8 + octet] = {
            words[0], words[1], words[2], words[3]};
    }
};

}  // namespace hopper
