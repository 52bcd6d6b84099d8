/* What the files of the cuBLASLt backend share.
 *
 * The library is column-major. A row-major D is therefore computed as its transpose, B^T A^T, which
 * moves no data: our B becomes the library's A, and our N its m.
 */
#pragma once

#include <cublasLt.h>

#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "abi.h"

namespace cublaslt {

/* Thrown anywhere, and turned into a status and a reply at the ABI. */
struct Stop {
    gemm_status status;
    std::string reason;
};

[[noreturn]] inline void refuse(const std::string& reason) { throw Stop{GEMM_UNSUPPORTED, reason}; }

inline void require(cublasStatus_t status, const char* action) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw Stop{status == CUBLAS_STATUS_NOT_SUPPORTED ? GEMM_UNSUPPORTED : GEMM_FAILED,
               std::string(action) + " returned " + cublasLtGetStatusName(status)};
}

inline void require(cudaError_t error, const char* action) {
    if (error != cudaSuccess)
        throw Stop{GEMM_FAILED, std::string(action) + ": " + cudaGetErrorString(error)};
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

/* cuBLASLt wants its workspace on this boundary, and no kernel gains from more. */
constexpr int64_t FULL_ALIGNMENT_BYTES = 256;

inline bool has(const gemm_problem& problem, gemm_role role) {
    return problem.tensors[role].format != GEMM_ABSENT;
}

/* ---- support.cu: formats, and why a problem cannot run ---- */

struct Format {
    const char* name;
    int bits, significand_bits;
    std::optional<cudaDataType_t> type;
};

struct Device {
    cublasLtHandle_t handle;
    int capability; /* 90 for 9.0 */
};

const Format& format_of(const gemm_problem& problem, gemm_role role);
const Device& current_device();
cublasLtEpilogue_t epilogue_of(const gemm_problem& problem);
cublasLtMatmulMatrixScale_t scale_mode(const gemm_problem& problem, gemm_role operand);

/* Refuses what cannot even be put to the library. */
void require_expressible(const gemm_problem& problem);

/* The documented rule that a problem breaks, once the library has found no algorithm for it. */
std::string why_no_algorithm(const gemm_problem& problem);

/* ---- calls.cu: from a problem to calls of cublasLtMatmul ---- */

/* The part of a problem that one call computes. */
struct Slice {
    int64_t first_row, rows;
    int64_t entry;   /* along the batch axis of A, C and D */
    int64_t weights; /* along that of B */
    int64_t batch;
};

std::vector<Slice> slices_of(const gemm_problem& problem);

/* Where a slice's part of a tensor starts. */
int64_t offset_bytes(const gemm_problem& problem, const Slice& slice, gemm_role role);

/* Device pointers that replace a call's own scales and scalars; null where there are none. */
struct Staged {
    const void *scale_a, *scale_b;
    const float* alpha_and_beta;
};

struct Types {
    cublasComputeType_t compute;
    cudaDataType_t scale, a, b, c, d;
};

class Call {
  public:
    Call(const gemm_problem& problem, const Slice& slice);

    std::vector<cublasLtMatmulHeuristicResult_t> heuristic(int count, uint64_t workspace_bytes,
                                                           uint32_t reductions) const;
    /* Empty if the algorithm cannot run this call. */
    std::optional<cublasLtMatmulHeuristicResult_t> check(const cublasLtMatmulAlgo_t& algo) const;
    void enqueue(const cublasLtMatmulAlgo_t& algo, const gemm_arguments& arguments,
                 const Staged& staged, void* workspace, size_t workspace_bytes);

    const Types types;

  private:
    void point_at(const gemm_arguments& arguments, const Staged& staged);
    void* address(const gemm_arguments& arguments, gemm_role role) const;
    uint32_t alignment_bytes(gemm_role role) const;

    const gemm_problem& problem_;
    const Slice slice_;
    const gemm_role left_, right_; /* the library's A and B */
    const cublasLtHandle_t handle_;
    Owned<cublasLtMatmulDesc_t> operation_;
    Owned<cublasLtMatrixLayout_t> a_, b_, c_, d_;
};

/* ---- staging.cu: scales that the library cannot read where they lie ---- */

class Staging {
  public:
    Staging(const gemm_problem& problem, const std::vector<Slice>& slices);

    /* Of the start of the workspace. */
    int64_t bytes() const { return bytes_; }
    bool repacks_scales() const { return !copies_[0].empty() || !copies_[1].empty(); }
    void enqueue(const gemm_arguments& arguments) const;
    Staged for_slice(size_t index, const gemm_arguments& arguments) const;

    /* The scales of one operand for one call. Lines are rows of A or columns of B. */
    struct Copy {
        int64_t source_bytes, target_bytes, lines;
    };

  private:
    const gemm_problem& problem_;
    std::vector<Copy> copies_[2]; /* by GEMM_A and GEMM_B: one a slice, or none */
    int64_t bytes_ = 0;
};

/* Whether tensor scales reach the library through alpha, because block scales take their place. */
bool folds_tensor_scales(const gemm_problem& problem);

/* ---- swiglu.cu: the pass that follows the library's product ---- */

class SwigluPass {
  public:
    explicit SwigluPass(const gemm_problem& problem);

    /* What is left for the library: the problem without its activation, and with all N columns. */
    const gemm_problem& product() const { return product_; }
    int64_t bytes() const { return bytes_; } /* of that product's D */
    void enqueue(const void* sums, const gemm_arguments& arguments) const;

  private:
    const gemm_problem& problem_;
    gemm_problem product_;
    int64_t bytes_;
};

/* ---- names.cu and search.cu: algorithms ---- */

/* Every attribute of a cublasLtMatmulAlgo_t. */
struct Algorithm {
    int32_t id = 0;
    uint32_t tile = 0, stages = 0;
    uint16_t cluster = 0, inner_shape = 0;
    int32_t splits = 1;
    uint32_t reduction = 0, swizzle = 0, custom = 0;
};

std::string name_of(const Algorithm& algorithm);
std::optional<Algorithm> algorithm_named(const std::string& name);
Algorithm describe(const cublasLtMatmulAlgo_t& algo);
std::optional<cublasLtMatmulAlgo_t> build(const Algorithm& algorithm, const Types& types);

struct Limits {
    uint64_t workspace_bytes;
    uint32_t reductions; /* a mask of cublasLtReductionScheme_t */
};

/* Everything else that can run the call, in an order of which any beginning is a fair sample. */
std::vector<Algorithm> enumerate(const gemm_problem& problem, const Call& call,
                                 const Limits& limits, const std::vector<Algorithm>& favourites);

/* ---- precision.cu ---- */

constexpr uint32_t NARROW_REDUCTIONS =
    CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;

inline bool output_is_narrow(const gemm_problem& problem) {
    return format_of(problem, GEMM_D).bits < 32;
}

void lower_precision(const gemm_problem& problem, const Algorithm& algorithm,
                     gemm_precision& precision);

}  // namespace cublaslt
