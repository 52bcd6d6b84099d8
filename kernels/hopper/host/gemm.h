// A problem of abi.h restated as the kernels see it: two operands made of lines, and an epilogue.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "../device/params.h"

namespace hopper {

struct Operand {
    View elements;  // [line, k]
    bool k_major;
    int lines, k, batch;
    View block_scales;  // [line / scale_lines, block]
    int scale_lines;
    bool paired;  // its halves are SwiGLU's gate and up

    int bits() const { return bits_of(elements.format); }
    int64_t pitch() const { return k_major ? elements.row_stride : elements.col_stride; }
    int64_t line_bytes() const { return ceil_div(int64_t(k) * bits(), 8); }
    int k_blocks() const { return ceil_div(line_bytes(), kBlockBytes); }
    bool microscaled() const { return block_scales.present() && block_scales.format != GEMM_FP32; }

    // [line, byte] of an aligned K-major operand.
    View bytes() const {
        return {elements.data, elements.batch_stride * bits() / 8, pitch() * bits() / 8, 1,
                elements.format};
    }

    // Whether TMA can read it where it lies.
    bool aligned() const { return (pitch() | elements.batch_stride) * bits() % 128 == 0; }

    // TMA would read the last run of such an operand past its end, so it gets a copy with room.
    bool ends_inside_run() const { return paired && lines % (2 * kShortRun); }

    // Only 16-bit wgmma transposes.
    bool stays_k_outermost() const { return !k_major && bits() == 16 && !ends_inside_run(); }

    ScaleWords fp32_scale_words() const {
        return {block_scales, scale_lines == 128 ? 7 : 0, lines, k_blocks()};
    }

    // Up to `depth` k-blocks of the first lines, at the start of each of K's `parts`.
    Head head(int most_lines, int depth, int64_t blocks, int parts) const;
};

struct Gemm {
    Operand x, y;
    Epilogue epilogue;
    int batch;
    bool x_is_b;
    bool promotes;  // fp8 sums go to fp32 after every k-block
    bool has_tensor_scales;
    int groups;
    const int* group_offsets;
    const int64_t* group_rows;  // on the host

    bool microscaled() const { return x.microscaled(); }
    bool block_scaled() const { return x.block_scales.format == GEMM_FP32; }

    int busy_groups() const { return groups - std::count(group_rows, group_rows + groups, 0); }

    bool multiplies_fp8() const {
        return x.bits() == 8 && x.elements.format != GEMM_INT8 && !microscaled();
    }

    // Such a product's loads are all under way at once, and prefetching only gets in their way.
    bool is_brief() const {
        return std::min(x.lines, y.lines) <= 64 &&
               double(x.lines + y.lines) * x.line_bytes() * batch < 11e6;
    }

    Mode mode() const;
    EpilogueForm epilogue_form() const;

    // The same work with X and Y exchanged.
    Gemm transposed() const;
};

// TMA coordinates and the schedulers count in 32 bits. Offsets in memory have 64.
constexpr int64_t kMostSide = 1 << 29;
constexpr int64_t kMostElements = int64_t(1) << 34;

constexpr uint32_t kKnownRoles = GEMM_ROLE_BIT(GEMM_GROUP_OFFSETS + 1) - 1;
constexpr uint32_t kTensorScaleRoles =
    GEMM_ROLE_BIT(GEMM_TENSOR_SCALE_A) | GEMM_ROLE_BIT(GEMM_TENSOR_SCALE_B);
constexpr uint32_t kScaleRoles =
    GEMM_ROLE_BIT(GEMM_SCALE_A) | GEMM_ROLE_BIT(GEMM_SCALE_B) | kTensorScaleRoles;

bool is_one_of(int format, std::initializer_list<int> formats) {
    for (int each : formats)
        if (format == each) return true;
    return false;
}

enum class Scaling { kNone, kLine, kBlock, kMicro, kUnknown };

// A scale tensor's sizes along its operand's lines and along K.
struct ScaleShape {
    int64_t lines, depth, blocks, block_stride;
};

ScaleShape shape_of(const gemm_tensor& scale, bool of_a) {
    return of_a ? ScaleShape{scale.block_rows, scale.block_cols, scale.cols, scale.col_stride}
                : ScaleShape{scale.block_cols, scale.block_rows, scale.rows, scale.row_stride};
}

Scaling own_scaling(const gemm_problem& problem, int role) {
    const gemm_tensor& scale = problem.tensors[role];
    const ScaleShape shape = shape_of(scale, role == GEMM_SCALE_A);
    if (scale.format == GEMM_ABSENT) return Scaling::kNone;
    if (scale.format == GEMM_FP32) {
        if (shape.lines == 1 && shape.blocks == 1) return Scaling::kLine;
        const bool fits = shape.depth == 128 && (shape.lines == 1 || shape.lines == 128);
        return fits ? Scaling::kBlock : Scaling::kUnknown;
    }
    const bool fits = (scale.format == GEMM_E8M0 && shape.depth == 32) ||
                      (scale.format == GEMM_E4M3 && shape.depth == 16);
    return fits && shape.lines == 1 && shape.block_stride == 1 ? Scaling::kMicro
                                                               : Scaling::kUnknown;
}

// Up to K = 128 a line's scale is also its block's, and follows the other operand's kind.
Scaling scaling_of(const gemm_problem& problem, int role) {
    const Scaling own = own_scaling(problem, role);
    const Scaling other = own_scaling(problem, GEMM_SCALE_A + GEMM_SCALE_B - role);
    return own == Scaling::kLine && other == Scaling::kBlock && problem.k <= 128 ? other : own;
}

const char* why_formats_unsupported(const gemm_problem& problem) {
    const int a = problem.tensors[GEMM_A].format, b = problem.tensors[GEMM_B].format;
    const Scaling a_scaling = scaling_of(problem, GEMM_SCALE_A);
    const Scaling b_scaling = scaling_of(problem, GEMM_SCALE_B);
    const auto both_are = [&](std::initializer_list<int> formats) {
        return is_one_of(a, formats) && is_one_of(b, formats);
    };
    if (a_scaling == Scaling::kUnknown || b_scaling == Scaling::kUnknown)
        return "scales must be per tensor, per row, 1x128, 128x128, MX or NVFP4";
    if (a_scaling != b_scaling && (a_scaling > Scaling::kLine || b_scaling > Scaling::kLine))
        return "block scales must be of the same kind on both operands";
    if (a_scaling == Scaling::kMicro)
        return both_are({GEMM_E2M1, GEMM_E4M3, GEMM_E5M2})
                   ? nullptr
                   : "microscaled operands must be e2m1, e4m3 or e5m2";
    if (both_are({GEMM_E4M3, GEMM_E5M2})) return nullptr;
    if (a_scaling == Scaling::kBlock) return "fp32 block scales need e4m3 or e5m2 operands";
    if (both_are({GEMM_BF16}) || both_are({GEMM_FP16}) || both_are({GEMM_TF32}) ||
        both_are({GEMM_INT8}))
        return nullptr;
    return "operands must be both bf16, fp16, tf32 or int8, each e4m3 or e5m2, or microscaled";
}

const char* why_results_unsupported(const gemm_problem& problem) {
    const auto all_are = [&](std::initializer_list<int> formats) {
        for (int role : {GEMM_C, GEMM_D, GEMM_BIAS})
            if (problem.tensors[role].format && !is_one_of(problem.tensors[role].format, formats))
                return false;
        return true;
    };
    if (problem.tensors[GEMM_A].format != GEMM_INT8 || gemm_has_quantised_weights(&problem)) {
        if (problem.accumulator != GEMM_FP32) return "sums are kept in fp32";
        return all_are({GEMM_BF16, GEMM_FP16, GEMM_FP32})
                   ? nullptr
                   : "C, D and the bias must be bf16, fp16 or fp32";
    }
    if (problem.accumulator != GEMM_INT32 || !all_are({GEMM_INT32}) ||
        gemm_roles_present(&problem) & kScaleRoles || problem.activation > GEMM_RELU)
        return "int8 goes with int32 for the sums, C, D and the bias, and takes no scales, GELU "
               "or SwiGLU";
    for (double factor : {problem.alpha, problem.beta})
        if (std::abs(factor) > 1 << 24 || factor != int(factor))
            return "with int8, alpha and beta must be whole numbers up to 2^24";
    return nullptr;
}

View transposed(View view) {
    std::swap(view.row_stride, view.col_stride);
    return view;
}

View view_of(const gemm_problem& problem, void* const* data, int role) {
    const gemm_tensor& tensor = problem.tensors[role];
    return {data[role], tensor.batch_stride, tensor.row_stride, tensor.col_stride, tensor.format};
}

Operand operand_of(const gemm_problem& problem, void* const* data, int role, View& line_scales) {
    const bool is_a = role == GEMM_A;
    const int scale_role = is_a ? GEMM_SCALE_A : GEMM_SCALE_B;
    const auto by_lines = [&](int which) {
        return is_a ? view_of(problem, data, which) : transposed(view_of(problem, data, which));
    };
    const gemm_tensor& tensor = problem.tensors[role];
    Operand operand{by_lines(role), bool(tensor.column_major) != is_a,
                    int(is_a ? problem.m : problem.n), int(problem.k), int(tensor.batch)};
    const bool per_line = scaling_of(problem, scale_role) == Scaling::kLine;
    (per_line ? line_scales : operand.block_scales) = by_lines(scale_role);
    operand.scale_lines = shape_of(problem.tensors[scale_role], is_a).lines;
    operand.paired = !is_a && problem.activation == GEMM_SWIGLU;
    return operand;
}

// Null if the kernels can run the problem.
const char* why_unsupported(const gemm_problem& problem) {
    const gemm_tensor* tensors = problem.tensors;
    if (problem.abi_version != GEMM_ABI_VERSION) return "built for another version of abi.h";
    if (gemm_has_quantised_weights(&problem) && problem.k >= 1 << 17)
        return "int8 with scales is summed in int32, which needs K below 2^17";
    if (gemm_roles_present(&problem) & ~kKnownRoles ||
        (problem.activation > GEMM_GELU && problem.activation != GEMM_SWIGLU))
        return "training epilogues (auxiliary tensors and bias gradients) are not implemented";
    if (problem.activation == GEMM_SWIGLU && problem.n % 2) return "SwiGLU needs an even N";
    if (const char* reason = why_formats_unsupported(problem)) return reason;
    if (const char* reason = why_results_unsupported(problem)) return reason;
    if (problem.m > kMostSide || problem.n > kMostSide || problem.k > kMostSide)
        return "M, N and K can be at most 2^29";
    for (int role : {GEMM_A, GEMM_B, GEMM_D}) {
        const gemm_tensor& tensor = tensors[role];
        if (double(tensor.batch) * round_up(tensor.rows, 8) * round_up(tensor.cols, 8) >
            kMostElements)
            return "A, B and D can each hold at most 2^34 elements";
    }
    if (problem.groups && scaling_of(problem, GEMM_SCALE_A) == Scaling::kMicro)
        return "groups are not implemented for microscaled formats";
    if (problem.groups && scaling_of(problem, GEMM_SCALE_B) == Scaling::kBlock &&
        tensors[GEMM_SCALE_B].block_cols != 128)
        return "groups need 128x128 blocks for B's scales";
    return nullptr;
}

// X is A and Y is B. Planning passes null pointers in `data`.
Gemm restate(const gemm_problem& problem, void* const* data) {
    Gemm gemm{};
    Epilogue& epilogue = gemm.epilogue;
    gemm.x = operand_of(problem, data, GEMM_A, epilogue.x_line_scales);
    gemm.y = operand_of(problem, data, GEMM_B, epilogue.y_line_scales);
    gemm.batch = problem.batch;
    gemm.promotes = gemm.block_scaled() || (gemm.multiplies_fp8() && !problem.fast_accumulation);
    gemm.has_tensor_scales = gemm_roles_present(&problem) & kTensorScaleRoles;
    gemm.groups = problem.groups;
    gemm.group_offsets = static_cast<const int*>(data[GEMM_GROUP_OFFSETS]);
    gemm.group_rows = problem.group_rows;

    epilogue.d = view_of(problem, data, GEMM_D);
    epilogue.c = view_of(problem, data, GEMM_C);
    epilogue.bias = {data[GEMM_BIAS], 0, 0, 1, problem.tensors[GEMM_BIAS].format};
    epilogue.tensor_scales[0] = static_cast<const float*>(data[GEMM_TENSOR_SCALE_A]);
    epilogue.tensor_scales[1] = static_cast<const float*>(data[GEMM_TENSOR_SCALE_B]);
    epilogue.alpha = problem.alpha, epilogue.beta = problem.beta;
    epilogue.activation = problem.activation;
    epilogue.rows = problem.m, epilogue.cols = problem.tensors[GEMM_D].cols;
    return gemm;
}

Head Operand::head(int most_lines, int depth, int64_t blocks, int parts) const {
    if (!k_major) return {};
    Head head{static_cast<const uint8_t*>(elements.data), bytes().row_stride};
    head.lines = std::min(most_lines, lines);
    head.lines_each = ceil_div(int64_t(head.lines), blocks / parts);
    head.part_blocks = k_blocks() / parts;
    while (2 << head.depth_log2 <= std::min({depth, head.part_blocks, 128})) ++head.depth_log2;
    head.parts = Divisor(parts);
    return head;
}

Mode Gemm::mode() const {
    const int x_format = x.elements.format, y_format = y.elements.format;
    if (x_format == GEMM_TF32) return kTf32;
    if (x_format == GEMM_INT8) return kInt8;
    if (x.bits() != 16)
        return kFp8 + (x_format == GEMM_E5M2 ? kXE5m2 : 0) + (y_format == GEMM_E5M2 ? kYE5m2 : 0);
    return (x_format == GEMM_BF16 ? kBf16 : kFp16) + (x.k_major ? 0 : kXTransposed) +
           (y.stays_k_outermost() ? kYTransposed : 0);
}

EpilogueForm Gemm::epilogue_form() const {
    return {epilogue.d.format,
            epilogue.c.format,
            epilogue.bias.format,
            epilogue.bias.present() && epilogue.bias.row_stride != 0,
            epilogue.alpha != 1 || has_tensor_scales,
            epilogue.x_line_scales.present(),
            epilogue.y_line_scales.present(),
            epilogue.activation};
}

Gemm Gemm::transposed() const {
    Gemm other = *this;
    Epilogue& turned = other.epilogue;
    std::swap(other.x, other.y), other.x_is_b = !x_is_b;
    std::swap(turned.x_line_scales, turned.y_line_scales);
    std::swap(turned.rows, turned.cols);
    for (View* view : {&turned.d, &turned.c, &turned.bias}) *view = hopper::transposed(*view);
    return other;
}

// Tiles take groups along X, and SwiGLU's pairs best along Y. They are fastest if Y's block scales
// span many lines, and otherwise if D's rows are contiguous.
Gemm oriented_for_tiles(const Gemm& gemm) {
    if (gemm.groups || gemm.y.paired) return gemm;
    if (gemm.block_scaled() && gemm.x.scale_lines != gemm.y.scale_lines)
        return gemm.y.scale_lines == 1 ? gemm.transposed() : gemm;
    return gemm.epilogue.d.col_stride == 1 ? gemm : gemm.transposed();
}

// Y is the short side, and SwiGLU's pairs lie along X.
Gemm oriented_for_skinny(const Gemm& gemm) {
    return gemm.x.lines <= gemm.y.lines || gemm.y.paired ? gemm.transposed() : gemm;
}

}  // namespace hopper
