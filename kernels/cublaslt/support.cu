/* The problem in cuBLASLt's terms, and the reasons why some problems have none. */
#include <map>

#include "backend.h"

namespace cublaslt {
namespace {

using std::string;
using std::to_string;

constexpr uint32_t KNOWN_ROLES = GEMM_ROLE_BIT(GEMM_SUM_B + 1) - 1;

/* By gemm_format. */
const Format FORMATS[] = {
    {"absent", 0, 0, {}},           {"fp64", 64, 53, CUDA_R_64F},   {"fp32", 32, 24, CUDA_R_32F},
    {"tf32", 32, 11, CUDA_R_32F},   {"fp16", 16, 11, CUDA_R_16F},   {"bf16", 16, 8, CUDA_R_16BF},
    {"e4m3", 8, 4, CUDA_R_8F_E4M3}, {"e5m2", 8, 3, CUDA_R_8F_E5M2}, {"e4m3fnuz", 8, 4, {}},
    {"e5m2fnuz", 8, 3, {}},         {"e2m1", 4, 2, CUDA_R_4F_E2M1}, {"e8m0", 8, 1, CUDA_R_8F_UE8M0},
    {"int8", 8, 7, CUDA_R_8I},      {"int32", 32, 31, CUDA_R_32I},  {"bit", 1, 1, {}},
};

bool has_vector_along_n(const gemm_problem& problem) {
    return has(problem, GEMM_BIAS) || has(problem, GEMM_SUM_D) || has(problem, GEMM_AUX_IN) ||
           has(problem, GEMM_AUX_OUT);
}

bool is_int32(double value) { return value >= INT32_MIN && value <= INT32_MAX; }

string formats_in_words(const gemm_problem& problem) {
    string words =
        string(format_of(problem, GEMM_A).name) + " x " + format_of(problem, GEMM_B).name;
    if (has(problem, GEMM_C)) words += string(" + ") + format_of(problem, GEMM_C).name;
    return words + " -> " + format_of(problem, GEMM_D).name;
}

string epilogue_in_words(const gemm_problem& problem) {
    const char* const activations[] = {"", " ReLU", " GELU", " dReLU", " dGELU"};
    string words = has(problem, GEMM_BIAS) ? " bias" : "";
    words += activations[problem.activation];
    if (has(problem, GEMM_AUX_OUT)) words += " aux";
    if (has(problem, GEMM_SUM_D) || has(problem, GEMM_SUM_A) || has(problem, GEMM_SUM_B))
        words += " bias-gradient";
    return words;
}

/* The first of A, B, C and D whose lines are not whole multiples of `bytes`; empty if none. */
string misaligned(const gemm_problem& problem, int bytes) {
    for (gemm_role role : {GEMM_A, GEMM_B, GEMM_C, GEMM_D}) {
        if (!has(problem, role)) continue;
        const gemm_tensor& tensor = problem.tensors[role];
        const int64_t multiple = bytes * 8 / format_of(problem, role).bits;
        const std::pair<const char*, int64_t> extents[] = {
            {"contiguous size", tensor.column_major ? tensor.rows : tensor.cols},
            {"leading dimension", tensor.column_major ? tensor.col_stride : tensor.row_stride},
            {"batch stride", tensor.batch_stride}};
        for (const auto& [what, extent] : extents)
            if (extent % multiple)
                return string("the ") + what + " of " + "ABCD"[role] + " to be a multiple of " +
                       to_string(multiple) + ", and it is " + to_string(extent);
    }
    return "";
}

/* The rules for operands of 8 bits or fewer; empty if the problem breaks none. */
string why_not_narrow(const gemm_problem& problem) {
    const int capability = current_device().capability;
    const int a = problem.tensors[GEMM_A].format, b = problem.tensors[GEMM_B].format;
    const auto mode_a = scale_mode(problem, GEMM_A), mode_b = scale_mode(problem, GEMM_B);
    const auto uses = [&](auto mode) { return mode_a == mode || mode_b == mode; };
    const bool mx = uses(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
    const bool nvfp4 = uses(CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    const bool lines_of_128 = uses(CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    const bool blocks_of_128 = uses(CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    const bool per_row = uses(CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    const bool fp4 = a == GEMM_E2M1 || b == GEMM_E2M1;
    const bool k_contiguous =
        !problem.tensors[GEMM_A].column_major && problem.tensors[GEMM_B].column_major;
    const string family = a == GEMM_INT8 ? "int8" : fp4 ? "fp4" : "fp8";
    const string here =
        "; this GPU is " + to_string(capability / 10) + "." + to_string(capability % 10);

    if (fp4 && !nvfp4) return "has no fp4 kernel but NVFP4, so none for MXFP4";
    if ((mx || nvfp4) && capability < 100)
        return string("runs ") + (mx ? "MXFP8" : "NVFP4") + " from compute capability 10.0" + here;
    if (a != GEMM_INT8 && capability < 89) return "runs fp8 from compute capability 8.9" + here;
    if (a == GEMM_E5M2 && b == GEMM_E5M2)
        return "does not multiply e5m2 by e5m2; dtype.b=e4m3 gives the mixed form";
    if (lines_of_128 || blocks_of_128) {
        if (capability != 90) return "has 128-element scales on compute capability 9.0" + here;
        if (!lines_of_128 || (mode_a != mode_b && !blocks_of_128))
            return "pairs 1x128 scales with 1x128 or 128x128 ones, and 128x128 with no others";
        if (problem.fast_accumulation) return "has no fast accumulation with 128-element scales";
    } else if (mode_a != mode_b) {
        return "needs the same kind of scales on A and B";
    }
    if (!k_contiguous && (capability / 10 != 10 || fp4))
        return "needs K contiguous in both " + family + " operands (layout=nt)";
    const string lines = misaligned(problem, a == GEMM_INT8 ? 4 : 16);
    if (!lines.empty()) return "needs, for " + family + ", " + lines;
    if (lines_of_128 && !problem.groups && (problem.m % 4 || problem.n % 4))
        return "needs M and N to be multiples of 4 with 1x128 scales";
    if (a == GEMM_INT8 && epilogue_of(problem) != CUBLASLT_EPILOGUE_DEFAULT)
        return "has no epilogues for int32 output";
    if ((per_row || lines_of_128) && format_of(problem, GEMM_D).bits == 8)
        return "has no fp8 output with row or 128-element scales";
    if (problem.tensors[GEMM_D].format == GEMM_E5M2 && a != GEMM_E5M2 && b != GEMM_E5M2)
        return "has e5m2 output only where an operand is e5m2";
    return "";
}

}  // namespace

const Format& format_of(const gemm_problem& problem, gemm_role role) {
    return FORMATS[problem.tensors[role].format];
}

/* A handle belongs to the device that was current when it was made. */
const Device& current_device() {
    static thread_local std::map<int, Device> devices;
    int index, major, minor;
    require(cudaGetDevice(&index), "finding the GPU");
    if (auto known = devices.find(index); known != devices.end()) return known->second;
    require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), "the GPU");
    require(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index), "the GPU");
    cublasLtHandle_t handle;
    require(cublasLtCreate(&handle), "cublasLtCreate");
    return devices[index] = {handle, 10 * major + minor};
}

cublasLtEpilogue_t epilogue_of(const gemm_problem& problem) {
    const bool swapped = !problem.tensors[GEMM_D].column_major;
    const bool saves = has(problem, GEMM_AUX_OUT), sums = has(problem, GEMM_SUM_D);
    const int bias = has(problem, GEMM_BIAS) ? CUBLASLT_EPILOGUE_BIAS : 0;
    switch (problem.activation) {
        case GEMM_RELU:
            return cublasLtEpilogue_t(
                bias | (saves ? CUBLASLT_EPILOGUE_RELU_AUX : CUBLASLT_EPILOGUE_RELU));
        case GEMM_GELU:
            return cublasLtEpilogue_t(
                bias | (saves ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU));
        case GEMM_DRELU: return sums ? CUBLASLT_EPILOGUE_DRELU_BGRAD : CUBLASLT_EPILOGUE_DRELU;
        case GEMM_DGELU: return sums ? CUBLASLT_EPILOGUE_DGELU_BGRAD : CUBLASLT_EPILOGUE_DGELU;
    }
    if (has(problem, swapped ? GEMM_SUM_B : GEMM_SUM_A)) return CUBLASLT_EPILOGUE_BGRADA;
    if (has(problem, swapped ? GEMM_SUM_A : GEMM_SUM_B)) return CUBLASLT_EPILOGUE_BGRADB;
    return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

cublasLtMatmulMatrixScale_t scale_mode(const gemm_problem& problem, gemm_role operand) {
    const bool is_a = operand == GEMM_A;
    const gemm_tensor& scales = problem.tensors[is_a ? GEMM_SCALE_A : GEMM_SCALE_B];
    if (scales.format == GEMM_ABSENT) return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    const int64_t lines = is_a ? scales.block_rows : scales.block_cols;
    const int64_t depth = is_a ? scales.block_cols : scales.block_rows;
    if (scales.format == GEMM_E8M0 && lines == 1 && depth == 32)
        return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    if (scales.format == GEMM_E4M3 && lines == 1 && depth == 16)
        return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    if (scales.format == GEMM_FP32) {
        if (lines == 128 && depth == 128) return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
        /* At K = 128 the two kinds coincide, and the other operand's kind decides. */
        const gemm_tensor& other = problem.tensors[is_a ? GEMM_SCALE_B : GEMM_SCALE_A];
        const bool other_is_blocked = other.block_rows == 128 && other.block_cols == 128;
        if (lines == 1 && depth == problem.k && !(depth == 128 && other_is_blocked))
            return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
        if (lines == 1 && depth == 128) return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    }
    refuse("cuBLASLt has no scales for blocks of " + to_string(lines) + "x" + to_string(depth));
}

void require_expressible(const gemm_problem& problem) {
    if (gemm_has_quantised_weights(&problem))
        refuse("cuBLASLt has no weight-only formats, and no scales for int8");
    if (gemm_roles_present(&problem) & ~KNOWN_ROLES)
        refuse("the problem holds a tensor that the cuBLASLt backend does not know");
    for (gemm_role role : {GEMM_A, GEMM_B, GEMM_C, GEMM_D})
        if (has(problem, role) && !format_of(problem, role).type)
            refuse(string("cuBLASLt has no ") + format_of(problem, role).name + " format");
    for (int64_t size : {problem.m, problem.n, problem.k, problem.batch})
        if (size > INT32_MAX) refuse("cuBLASLt takes sizes below 2^31");
    if (problem.tensors[GEMM_D].column_major && has_vector_along_n(problem))
        refuse(
            "cuBLASLt lays the bias and the auxiliary tensor along D's contiguous axis, so this "
            "epilogue needs row-major output (out_layout=n)");
    if (problem.accumulator == GEMM_INT32 && !(is_int32(problem.alpha) && is_int32(problem.beta)))
        refuse("cuBLASLt takes int32 alpha and beta for an integer GEMM");
    if (problem.groups && problem.tensors[GEMM_SCALE_A].block_rows > 1)
        refuse("a loop of cuBLASLt calls cannot use scales of A whose blocks span two groups");
}

string why_no_algorithm(const gemm_problem& problem) {
    const Format &a = format_of(problem, GEMM_A), &b = format_of(problem, GEMM_B);
    const Format& d = format_of(problem, GEMM_D);
    if (a.bits <= 8 && b.bits <= 8) {
        const string rule = why_not_narrow(problem);
        if (!rule.empty()) return "cuBLASLt " + rule;
    } else if (a.type != b.type) {
        return string("cuBLASLt mixes only fp8 operands, not ") + a.name + " and " + b.name;
    } else if ((problem.accumulator == GEMM_FP64) != (a.bits == 64)) {
        return string("cuBLASLt sums in fp64 only for fp64 operands, not for ") + a.name;
    } else if (d.type != a.type && !(a.bits == 16 && d.bits == 32)) {
        return string("cuBLASLt has no ") + d.name + " output for " + a.name + " operands";
    }
    if (has(problem, GEMM_C) && d.bits > 8 && format_of(problem, GEMM_C).type != d.type)
        return "cuBLASLt needs C in the format of D, unless D is fp8";
    if (has(problem, GEMM_SUM_A) && !problem.tensors[GEMM_A].column_major)
        return "cuBLASLt sums A for bgrad_a only when it is stored [K,M] (layout=tn or tt)";
    if (has(problem, GEMM_SUM_B) && problem.tensors[GEMM_B].column_major)
        return "cuBLASLt sums B for bgrad_b only when it is stored [K,N] (layout=nn or tn)";

    string reason = "cuBLASLt has no algorithm for " + formats_in_words(problem);
    if (has(problem, GEMM_SCALE_A)) reason += " and row or block scales";
    if (epilogue_of(problem) == CUBLASLT_EPILOGUE_DEFAULT) return reason + " at this shape";
    reason += " with the" + epilogue_in_words(problem) + " epilogue";
    const string lines = misaligned(problem, 16);
    return lines.empty() ? reason : reason + "; most of its fused kernels need " + lines;
}

}  // namespace cublaslt
