// Asks L2 for the start of both operands, by their addresses.
//
// TMA's first load must wait for the barriers and for its tensor map, and memory would stand idle
// meanwhile. Prefetching further ahead than this is slower than not prefetching at all.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

// By a warpgroup, as its first instructions. It need not wait for the previous kernel, because
// whatever that still writes goes through L2 too.
HOPPER_DEVICE void prefetch_head(const Head& head, Pairing pairing = {}) {
    const int thread = threadIdx.x % 128;
    const int first_line = head.parts.quotient(blockIdx.x) * head.lines_each;
    const int end_line = min(first_line + head.lines_each, head.lines);
    const int block =
        head.parts.remainder(blockIdx.x) * head.part_blocks + (thread & (1 << head.depth_log2) - 1);
#pragma unroll 1
    for (int line = first_line + (thread >> head.depth_log2); line < end_line;
         line += 128 >> head.depth_log2)
        prefetch_to_l2(head.data + pairing.line_of(line) * head.pitch + block * kBlockBytes);
    __syncwarp();
}

}  // namespace hopper
