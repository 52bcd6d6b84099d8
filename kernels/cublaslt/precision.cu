/* What each of cuBLASLt's algorithms may be held to. */
#include <algorithm>

#include "backend.h"

namespace cublaslt {
namespace {

/* Algorithm ids, named for where the heuristic picks them. */
constexpr int32_t UNALIGNED = 24, HOPPER_DGELU = 39, HOPPER = 66;
constexpr int MEASURED_CAPABILITY = 90;
constexpr size_t MEASURED_VERSION = 1301; /* without its patch number */

/* An algorithm without a fused form of an epilogue stores D, then runs a second kernel over it. The
 * library does not say when, so this lists what was seen to round once in 13.1 on an H100. Elsewhere
 * the same ids name other kernels, and nothing is known. */
bool is_known_to_fuse(const gemm_problem& problem, const Algorithm& algorithm) {
    if (current_device().capability != MEASURED_CAPABILITY ||
        cublasLtGetVersion() / 100 != MEASURED_VERSION)
        return false;
    const bool split = algorithm.splits != 1;
    switch (problem.activation) {
        case GEMM_DGELU: return algorithm.id == HOPPER_DGELU && !has(problem, GEMM_SUM_D);
        case GEMM_GELU: return algorithm.id == HOPPER && !split;
        default:
            return algorithm.id == HOPPER ||
                   (algorithm.id == UNALIGNED && !split && !has(problem, GEMM_AUX_OUT));
    }
}

}  // namespace

void lower_precision(const gemm_problem& problem, const Algorithm& algorithm,
                     gemm_precision& precision) {
    const bool fp8 = format_of(problem, GEMM_A).bits == 8 && problem.accumulator == GEMM_FP32;
    if (fp8 && current_device().capability <= 90) {
        /* Ada's and Hopper's fp8 units keep 14 bits, which the library moves to fp32 as it goes. */
        precision.accumulator_bits = 14;
        precision.alignment_bits = 13;
        precision.block = 16;
        precision.chain = problem.fast_accumulation ? 0 : 128;
    }
    const bool has_tanh = problem.activation == GEMM_GELU || problem.activation == GEMM_DGELU;
    if (has_tanh) precision.tanh_bits = 10;
    /* Some tiles, such as 32x64, set ReLU's bit for a negative sum that is too small for fp16. */
    if (problem.activation == GEMM_RELU && has(problem, GEMM_AUX_OUT)) precision.mask_bits = 14;
    if (!output_is_narrow(problem)) return;

    const int output_bits = format_of(problem, GEMM_D).significand_bits;
    if (algorithm.splits > 1 && algorithm.reduction & NARROW_REDUCTIONS) {
        precision.partial_bits = output_bits;
        precision.partials = std::max(precision.partials, algorithm.splits);
    }
    /* ReLU and its derivative give the same result before rounding as after it. */
    if ((has_tanh || has(problem, GEMM_BIAS)) && !is_known_to_fuse(problem, algorithm))
        precision.epilogue_bits = output_bits;
}

}  // namespace cublaslt
