// A problem with quantised weights and 16-bit activations, restated as its kernels see it.
#pragma once

#include <numeric>

#include "../../host/gemm.h"
#include "../params.h"

namespace hopper {

bool is_weight_only(const gemm_problem& problem) {
    return gemm_has_quantised_weights(&problem) && bits_of(problem.tensors[GEMM_A].format) == 16;
}

struct Layer {
    const gemm_problem& problem;
    int m, n, k, batch, groups;
    int matrices, strips, depth;  // of the packed weights
    Packing packing;

    explicit Layer(const gemm_problem& problem);

    const gemm_tensor& tensor(int role) const { return problem.tensors[role]; }
    bool has(int role) const { return tensor(role).format != GEMM_ABSENT; }

    // In all the batch, or in all groups.
    int64_t token_tiles(int tokens) const {
        int64_t tiles = groups ? 0 : int64_t(batch) * ceil_div(m, tokens);
        for (int group = 0; group < groups; ++group)
            tiles += ceil_div(problem.group_rows[group], tokens);
        return tiles;
    }

    // Whether a pass copies the activations first.
    bool gathers() const {
        const gemm_tensor& a = tensor(GEMM_A);
        return has(GEMM_SCALE_INDEX) || a.col_stride != 1 || k % kBoxDepth ||
               (a.row_stride | a.batch_stride) % 8;
    }
};

Layer::Layer(const gemm_problem& problem)
    : problem(problem),
      m(problem.m),
      n(problem.n),
      k(problem.k),
      batch(problem.batch),
      groups(problem.groups),
      matrices(1),
      strips(ceil_div(n, kStripRows)),
      depth(ceil_div(k, kChunkDepth)),
      packing{tensor(GEMM_A).format, tensor(GEMM_B).format} {
    for (int role : {GEMM_B, GEMM_SCALE_B, GEMM_ZERO_B, GEMM_SCALE_INDEX})
        if (tensor(role).batch_stride) matrices = tensor(role).batch;
    const gemm_tensor& scales = tensor(GEMM_SCALE_B);
    if (has(GEMM_SCALE_B) && (scales.rows > 1 || packing.has_zeros())) {
        packing.scales =
            scales.rows > 1 ? kChunkDepth / std::gcd<int64_t>(scales.block_rows, kChunkDepth) : 1;
        packing.scale_code = scales.format == GEMM_E4M3                        ? kUnsignedE5m3
                             : scales.format == GEMM_E8M0 && packing.is_bf16() ? kExponent
                                                                               : kAsOperand;
    }
    packing.has_factors = !packing.is_integer() || (has(GEMM_SCALE_B) && !packing.scales);
    packing.is_gated = problem.activation == GEMM_SWIGLU;
}

// Null if the kernels can run the problem.
const char* why_weights_unsupported(const gemm_problem& problem) {
    constexpr uint32_t kRoles = kKnownRoles & ~GEMM_ROLE_BIT(GEMM_SCALE_A) |
                                GEMM_ROLE_BIT(GEMM_ZERO_B) | GEMM_ROLE_BIT(GEMM_SCALE_INDEX);
    const gemm_tensor* tensors = problem.tensors;
    const int a = tensors[GEMM_A].format, b = tensors[GEMM_B].format;
    const gemm_tensor& scales = tensors[GEMM_SCALE_B];
    if (problem.abi_version != GEMM_ABI_VERSION) return "built for another version of abi.h";
    if (tensors[GEMM_SCALE_A].format) return "16-bit activations take no scales but a tensor's";
    if (gemm_roles_present(&problem) & ~kRoles ||
        is_one_of(problem.activation, {GEMM_DRELU, GEMM_DGELU}))
        return "training epilogues are not implemented for quantised weights";
    if (!is_one_of(b, {GEMM_INT4, GEMM_UINT4, GEMM_INT8, GEMM_UINT8, GEMM_E2M1, GEMM_E4M3}))
        return "quantised weights must be integers of 4 or 8 bits, e2m1 or e4m3";
    if (scales.rows > 1 && scales.block_rows % 16) return "a group must be a multiple of 16 long";
    if (scales.rows > 1 && scales.format == GEMM_FP32 && a != GEMM_BF16)
        return "fp32 block scales need bf16 activations, whose range holds them";
    if (is_one_of(scales.format, {GEMM_E8M0, GEMM_E4M3}) && !is_one_of(b, {GEMM_E2M1, GEMM_E4M3}))
        return "MX and NVFP4 scales go with e2m1 or e4m3 weights";
    if (problem.activation == GEMM_SWIGLU && problem.n % 2) return "SwiGLU needs an even N";
    if (const char* reason = why_results_unsupported(problem)) return reason;
    if (problem.m > kMostSide || problem.n > kMostSide || problem.k > kMostSide / 4)
        return "M and N can be at most 2^29, and K 2^27";
    const auto too_large = [&](double matrices, int64_t lines, int64_t length) {
        return matrices * round_up(lines, kStripRows) * round_up(length, kChunkDepth) >
               4 * kMostElements;
    };
    if (too_large(problem.batch, problem.m, problem.k) ||
        too_large(problem.batch, problem.m, problem.n) ||
        too_large(tensors[GEMM_B].batch, problem.n, problem.k))
        return "A, B and D can each hold at most 2^36 elements";
    return nullptr;
}

// The parts of a prepared buffer at `base`. Returns the bytes that they take.
int64_t lay_out(Packed& packed, const Layer& layer, void* base) {
    const int64_t strips = int64_t(layer.matrices) * layer.strips;
    const int64_t factors = round_up(strips * layer.depth * layer.packing.chunk_bytes(), 256);
    const int64_t order = factors + strips * kStripRows * sizeof(float);
    const bool reordered = layer.has(GEMM_SCALE_INDEX);
    const uintptr_t start = reinterpret_cast<uintptr_t>(base);
    packed = {reinterpret_cast<uint8_t*>(start),
              reinterpret_cast<float*>(start + factors),
              reordered ? reinterpret_cast<int*>(start + order) : nullptr,
              layer.matrices,
              layer.strips,
              layer.depth};
    return order + (reordered ? int64_t(layer.matrices) * layer.k * sizeof(int) : 0);
}

}  // namespace hopper
