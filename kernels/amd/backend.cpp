// abi.h for the AMD kernels: what they accept, which variants they offer, and what one launches.
// A variant is MxN[_splitkS][_persistent].
#include <algorithm>
#include <string>
#include <vector>

#include "abi_text.h"
#include "arguments.h"
#include "runtime.h"

namespace amd {
namespace {

// Indices are 32 bits wide, with room for a tile past the edge. Addresses are 64.
constexpr int64_t kLargestSize = int64_t(1) << 30;
constexpr int64_t kLargestGridThreads = (int64_t(1) << 32) - 1;  // HIP's limit
constexpr int kMostSplits = 16;
constexpr double kMostEmulatedProducts = 2048.0 * 2048 * 2048;

struct Architecture {
    const char* name;
    KernelList (*kernels)();
    int die_compute_units;  // those that share an L2; 0 for all
};
constexpr Architecture kArchitectures[] = {{"gfx942", cdna3_kernels, 38},
                                           {"gfx950", cdna4_kernels, 32},
                                           {"gfx1200", rdna4_kernels, 0},
                                           {"gfx1201", rdna4_kernels, 0}};

int64_t blocks_of(int64_t size, int64_t block) { return (size + block - 1) / block; }

int64_t leading_dimension(const gemm_tensor& tensor) {
    return tensor.column_major ? tensor.col_stride : tensor.row_stride;
}

int bits_of(int format) {
    return format == GEMM_E2M1 ? 4 : format == GEMM_BF16 || format == GEMM_FP16 ? 16 : 8;
}

// A or B, with its scales, seen as rows along K.
struct Side {
    const gemm_tensor &values, &scales;
    bool has_tensor_scale, is_a;

    Side(const gemm_problem& problem, bool a)
        : values(problem.tensors[a ? GEMM_A : GEMM_B]),
          scales(problem.tensors[a ? GEMM_SCALE_A : GEMM_SCALE_B]),
          has_tensor_scale(problem.tensors[a ? GEMM_TENSOR_SCALE_A : GEMM_TENSOR_SCALE_B].format),
          is_a(a) {}

    int64_t rows() const { return is_a ? values.rows : values.cols; }
    int64_t depth() const { return is_a ? values.cols : values.rows; }
    bool k_outermost() const { return bool(values.column_major) == is_a; }
    int64_t lines() const { return k_outermost() ? depth() : rows(); }
    int64_t bytes(int64_t elements) const {
        return blocks_of(elements * bits_of(values.format), 8);
    }

    bool has_blocks(int format, int64_t rows, int64_t depth) const {
        return !has_tensor_scale && scales.format == format &&
               scales.block_rows == (is_a ? rows : depth) &&
               scales.block_cols == (is_a ? depth : rows);
    }

    // One scale for the whole tensor is read as block scales with strides of zero.
    bool suits(const GemmKernel& kernel) const {
        if (values.format != kernel.format) return false;
        if (kernel.scale_kind == ScaleKind::kMx) return has_blocks(GEMM_E8M0, 1, 32);
        const bool wants_scales = kernel.scale_kind == ScaleKind::kFp32Blocks;
        if (scales.format == GEMM_ABSENT) return has_tensor_scale == wants_scales;
        return wants_scales && has_blocks(GEMM_FP32, is_a ? 1 : 128, 128);
    }

    const char* why_unreadable() const {
        if (values.format == GEMM_E2M1 && k_outermost())
            return "fp4 operands must have K innermost: use layout=nt";
        if (values.format == GEMM_E2M1 && (leading_dimension(values) | values.batch_stride) % 2)
            return "every line of an fp4 operand must start on a byte: use even lda and ldb";
        // A lane's offset within a tile is 32 bits wide. It counts lines past K, but not past M or
        // N.
        const int64_t spanned =
            std::min<int64_t>(k_outermost() ? INT64_MAX : rows(), kLargestTileRows);
        if (spanned * bytes(leading_dimension(values)) >> 31)
            return "256 lines of an operand must span less than 2 GiB";
        return nullptr;
    }

    Operand operand() const {
        Operand operand = {};
        const int64_t length = k_outermost() ? rows() : depth();
        operand.batch_bytes = bytes(values.batch_stride);
        operand.line_bytes = bytes(leading_dimension(values));
        operand.matrix_bytes = (lines() - 1) * operand.line_bytes + bytes(length);
        operand.rows = rows();
        operand.k_outermost = k_outermost();
        // A ragged group of rows is read on into the next lines, which the last lines do not have.
        const bool reads_on = k_outermost() && rows() % kTransposedRows;
        const int64_t safe_depth = std::max<int64_t>(depth() - (reads_on ? kTransposedRows : 0), 0);
        operand.whole_stages = safe_depth * bits_of(values.format) / 8 / kStageBytes;
        if (scales.format != GEMM_ABSENT) {
            operand.scale_batch_stride = scales.batch_stride;
            operand.scale_row_stride = is_a ? scales.row_stride : scales.col_stride;
            operand.scale_depth_stride = is_a ? scales.col_stride : scales.row_stride;
        }
        if (scales.format == GEMM_E8M0)
            operand.scale_bands =
                blocks_of(rows(), kLargestTileRows) * (kLargestTileRows / kScaleBandRows);
        return operand;
    }
};

const char* why_unsupported(const gemm_problem& problem) {
    constexpr uint32_t kKnownRoles = GEMM_ROLE_BIT(GEMM_BIAS + 1) - 1;
    if (problem.abi_version != GEMM_ABI_VERSION) return "built for another version of abi.h";
    if (problem.groups) return "no grouped GEMM";
    if (gemm_has_quantised_weights(&problem))
        return "no kernel for weight-only formats, or for int8 with scales";
    if (gemm_roles_present(&problem) & ~kKnownRoles || problem.activation > GEMM_GELU)
        return "the epilogue can add C and a bias, and apply ReLU or GELU, but no more";
    if (problem.accumulator != GEMM_FP32) return "sums are fp32 only";
    for (const gemm_role role : {GEMM_C, GEMM_D, GEMM_BIAS}) {
        const gemm_tensor& tensor = problem.tensors[role];
        if (tensor.format == GEMM_ABSENT) continue;
        if (tensor.format != GEMM_FP32 && tensor.format != GEMM_FP16 && tensor.format != GEMM_BF16)
            return "C, D and the bias must be fp32, fp16 or bf16";
    }
    const auto sizes = {problem.m, problem.n, problem.k, problem.batch};
    if (std::min(sizes) < 1 || std::max(sizes) > kLargestSize)
        return "M, N, K and the batch must be from 1 to 2^30";
    return nullptr;
}

const char* why_no_kernel(const gemm_problem& problem, const Architecture& architecture) {
    const int format = problem.tensors[GEMM_A].format;
    const bool is_fnuz_device = architecture.kernels == cdna3_kernels;
    if (format != problem.tensors[GEMM_B].format) return "A and B must have one format";
    if (problem.tensors[GEMM_SCALE_A].format == GEMM_E8M0 && architecture.kernels != cdna4_kernels)
        return "the MX formats need gfx950's scaled MFMA";
    if (format == GEMM_E4M3 && is_fnuz_device)
        return "its fp8 is the fnuz encoding: use dtype=fp8_block_fnuz";
    if (format == GEMM_E4M3_FNUZ && !is_fnuz_device)
        return "its fp8 is the OCP encoding: use dtype=fp8_block";
    return "there are kernels only for bf16, fp16, e4m3 with block or tensor scales, and on gfx950 "
           "mxfp8 and mxfp4";
}

struct Plan {
    Device device;
    GemmKernel kernel;
    bool persistent;
    Arguments arguments;  // without pointers

    // The workspace holds A's packed scales, B's, and the partial products, each if needed.
    int64_t packed_words(const Operand& operand) const {
        return int64_t(arguments.batch) * operand.scale_bands * arguments.scale_steps * 64;
    }
    int64_t partial_words() const {
        return arguments.partials.batch_stride * arguments.batch * arguments.splits;
    }
    int64_t packing_threads() const {
        return std::max(packed_words(arguments.a), packed_words(arguments.b));
    }
    int64_t summing_threads() const { return partial_words() / arguments.splits / 4; }

    std::string variant() const {
        return std::to_string(kernel.tile_m) + "x" + std::to_string(kernel.tile_n) +
               (arguments.splits > 1 ? "_splitk" + std::to_string(arguments.splits) : "") +
               (persistent ? "_persistent" : "");
    }

    // Rough cycles, from published rates and not from measurement. It only orders the tuner's
    // candidates: a stage takes its MFMAs' time or its loads', and split-K another kernel's.
    double estimated_cycles() const {
        const double stage =
            std::max(kernel.tile_m * kernel.tile_n / 16.0, (kernel.tile_m + kernel.tile_n) * 3.2);
        const double rounds = blocks_of(arguments.work_items, device.compute_units);
        const double exposed_stages = persistent ? 2 + 2 * rounds : 4 * rounds;
        const double summing = 8000 + double(partial_words()) / device.compute_units;
        const double cycles =
            stage * (rounds * blocks_of(arguments.stages, arguments.splits) + exposed_stages) +
            (arguments.splits > 1 ? summing : 0);
        const bool same_as_plain = persistent && arguments.blocks == arguments.work_items;
        return same_as_plain ? 1000 * cycles : cycles;
    }
};

Arguments problem_arguments(const gemm_problem& problem) {
    const Side a(problem, true), b(problem, false);
    const auto matrix = [&](gemm_role role) {
        const gemm_tensor& tensor = problem.tensors[role];
        return Matrix{nullptr, tensor.batch_stride, tensor.row_stride, tensor.col_stride,
                      tensor.format};
    };
    Arguments arguments = {};
    arguments.a = a.operand();
    arguments.b = b.operand();
    arguments.epilogue = {matrix(GEMM_C),       matrix(GEMM_BIAS),   matrix(GEMM_D),
                          float(problem.alpha), float(problem.beta), problem.activation};
    arguments.epilogue.bias.batch_stride = arguments.epilogue.bias.row_stride = 0;
    arguments.k = problem.k;
    arguments.batch = problem.batch;
    arguments.stages = blocks_of(a.bytes(problem.k), kStageBytes);
    arguments.scale_steps = arguments.stages * (a.values.format == GEMM_E2M1 ? 2 : 1);
    return arguments;
}

void add_variants(Plan plan, std::vector<Plan>& plans) {
    Arguments& arguments = plan.arguments;
    const int64_t m = arguments.a.rows, n = arguments.b.rows;
    arguments.tiles_m = blocks_of(m, plan.kernel.tile_m);
    arguments.tiles_n = blocks_of(n, plan.kernel.tile_n);
    const uint32_t resident = resident_blocks(plan.device, plan.kernel);
    for (int splits = 1; splits <= std::min(kMostSplits, arguments.stages); splits *= 2) {
        const double items =
            double(arguments.tiles_m) * arguments.tiles_n * arguments.batch * splits;
        if (items > kLargestSize) return;
        arguments.work_items = items;
        arguments.splits = splits;
        const int64_t padded_n = blocks_of(n, 4) * 4;
        if (splits > 1) arguments.partials = {nullptr, m * padded_n, padded_n, 1, GEMM_FP32};
        const int64_t helper_threads = std::max(plan.packing_threads(), plan.summing_threads());
        if (helper_threads + kHelperThreads > kLargestGridThreads) return;
        for (const bool persistent : {false, true}) {
            plan.persistent = persistent;
            arguments.blocks = std::min(arguments.work_items, persistent ? resident : UINT32_MAX);
            if (int64_t(arguments.blocks) * plan.kernel.threads <= kLargestGridThreads)
                plans.push_back(plan);
        }
    }
}

// Every variant that can run the problem, the best guess first.
int find_plans(const gemm_problem& problem, const char* options, std::vector<Plan>& plans,
               gemm_text reply) {
    Device device;
    if (const int status = describe_device(problem, options, device, reply)) return status;
    const auto refuse = [&](const char* reason) {
        return gemm_reply(reply, GEMM_UNSUPPORTED, "%s%s: %s", device.emulated ? "emulated " : "",
                          device.architecture, reason);
    };
    const Architecture* architecture = std::find_if(
        std::begin(kArchitectures), std::end(kArchitectures),
        [&](const Architecture& each) { return !strcmp(each.name, device.architecture); });
    if (architecture == std::end(kArchitectures))
        return refuse("there are kernels only for gfx942, gfx950, gfx1200 and gfx1201");
    if (const char* reason = why_unsupported(problem)) return refuse(reason);

    const Side a(problem, true), b(problem, false);
    std::vector<GemmKernel> kernels;
    for (const GemmKernel& kernel : architecture->kernels())
        if (a.suits(kernel) && b.suits(kernel)) kernels.push_back(kernel);
    if (kernels.empty()) return refuse(why_no_kernel(problem, *architecture));
    for (const Side& side : {a, b})
        if (const char* reason = side.why_unreadable()) return refuse(reason);
    if (device.emulated &&
        1.0 * problem.m * problem.n * problem.k * problem.batch > kMostEmulatedProducts)
        return refuse(
            "emulation stops at as many products as 2048x2048x2048 has: use a smaller shape");

    Arguments arguments = problem_arguments(problem);
    const int die_units = architecture->die_compute_units;
    arguments.dies = die_units ? blocks_of(device.compute_units, die_units) : 1;
    for (const GemmKernel& kernel : kernels)
        add_variants({device, kernel, false, arguments}, plans);
    if (plans.empty()) return refuse("the problem needs a larger grid than HIP can launch");
    std::stable_sort(plans.begin(), plans.end(), [](const Plan& left, const Plan& right) {
        return left.estimated_cycles() < right.estimated_cycles();
    });
    return GEMM_OK;
}

Arguments with_pointers(const Plan& plan, const gemm_arguments& given) {
    const auto either = [&](gemm_role first, gemm_role second) {
        return given.data[given.data[first] ? first : second];
    };
    Arguments arguments = plan.arguments;
    arguments.a.data = static_cast<const uint8_t*>(given.data[GEMM_A]);
    arguments.b.data = static_cast<const uint8_t*>(given.data[GEMM_B]);
    arguments.a.scales = either(GEMM_SCALE_A, GEMM_TENSOR_SCALE_A);
    arguments.b.scales = either(GEMM_SCALE_B, GEMM_TENSOR_SCALE_B);
    Epilogue& epilogue = arguments.epilogue;
    if (epilogue.c.format != GEMM_ABSENT) epilogue.c.data = given.data[GEMM_C];
    if (epilogue.bias.format != GEMM_ABSENT) epilogue.bias.data = given.data[GEMM_BIAS];
    epilogue.d.data = given.data[GEMM_D];
    arguments.a.packed_scales = static_cast<uint32_t*>(given.workspace);
    arguments.b.packed_scales = arguments.a.packed_scales + plan.packed_words(arguments.a);
    arguments.partials.data = arguments.b.packed_scales + plan.packed_words(arguments.b);
    return arguments;
}

}  // namespace
}  // namespace amd

using namespace amd;

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    std::vector<Plan> plans;
    if (const int status = find_plans(*problem, options, plans, reply)) return status;
    for (const Plan& plan : plans) gemm_append_line(reply, plan.variant().c_str());
    return GEMM_OK;
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    std::vector<Plan> plans;
    if (const int status = find_plans(*problem, options, plans, reply)) return status;
    for (const Plan& plan : plans) {
        if (plan.variant() != variant) continue;
        planned->plan = new Plan(plan);
        planned->workspace_bytes = 4 * (plan.packed_words(plan.arguments.a) +
                                        plan.packed_words(plan.arguments.b) + plan.partial_words());
        if (plan.kernel.scale_kind == ScaleKind::kFp32Blocks) planned->precision.chain = 128;
        return GEMM_OK;
    }
    return gemm_reply(reply, GEMM_UNSUPPORTED,
                      "no variant %s for this problem; %s is one, and split-K needs 128 bytes of K "
                      "for each split",
                      variant, plans.front().variant().c_str());
}

int gemm_launch(void* state, const gemm_arguments* given, gemm_text reply) {
    const Plan& plan = *static_cast<const Plan*>(state);
    const Arguments arguments = with_pointers(plan, *given);
    const auto run_pass = [&](KernelFunction pass, int64_t threads) -> int {
        if (threads == 0) return GEMM_OK;
        return launch(plan.device, pass, blocks_of(threads, kHelperThreads), kHelperThreads,
                      arguments, given->stream, reply);
    };
    Arguments product = arguments;
    if (arguments.splits > 1) product.epilogue = {{}, {}, arguments.partials, 1, 0, GEMM_IDENTITY};

    if (const int status = run_pass(scale_packing_kernel(), plan.packing_threads())) return status;
    if (const int status = launch(plan.device, plan.kernel.function, arguments.blocks,
                                  plan.kernel.threads, product, given->stream, reply))
        return status;
    return run_pass(partial_summing_kernel(), plan.summing_threads());
}

void gemm_destroy(void* state) { delete static_cast<Plan*>(state); }

int gemm_route(void* state, const gemm_arguments*, gemm_text reply) {
    const Plan& plan = *static_cast<const Plan*>(state);
    const char* architecture = plan.device.architecture;
    if (plan.device.emulated)
        return gemm_reply(reply, GEMM_OK, "%s %s emulated on the CPU; not run on AMD hardware",
                          architecture, plan.kernel.instruction);
    return gemm_reply(reply, GEMM_OK,
                      "%s %s; before its release this kernel was only compiled and emulated",
                      architecture, plan.kernel.instruction);
}
