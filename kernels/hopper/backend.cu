// The functions of abi.h. This is the library's only translation unit, and holds no GEMM kernel:
// it names the ones that a plan needs, and the caller compiles them (see host/code.h).
//
// nvcc reads it once for the GPU and once for the host. A first run waits for both, so neither
// pass is shown what it has no use for.
#include "host/placeholder.cuh"

#ifdef __CUDA_ARCH__

// Only so that this library's hash, which names tuning results, changes with its kernels.
#include "skinny/kernel.cuh"
#include "tiled/kernel.cuh"
#include "weights/gather.cuh"
#include "weights/kernel.cuh"
#include "weights/pack.cuh"

#else

#include "abi_text.h"
#include "host/enqueue_skinny.h"
#include "host/enqueue_tiled.h"
#include "host/ranking.h"
#include "weights/host/enqueue.h"
#include "weights/host/ranking.h"

namespace hopper {
namespace {

constexpr int kUsuallyListed = 64;

struct Plan {
    const gemm_problem* problem;
    Variant variant;
    Device device;
    bool has_routes, overlaps;
    std::vector<cudaKernel_t> kernels;
    WeightsVariant weights;  // in place of `variant`, for quantised weights
    int launched_kernels;    // the rest pack those weights
};

#ifdef GEMM_TIMELINE
constexpr int kEventsKept = kTimelineBlocks * kTimelineRoles * kTimelineEvents;
#else
constexpr int kEventsKept = 0;
#endif

constexpr int64_t kMostWorkspaceBytes = int64_t(31) << 30;  // the passes count chunks in an int
constexpr void* kNoData[GEMM_MAX_ROLES] = {};

// They come first in the workspace.
Records take_records(const Plan& plan, Launcher& launcher) {
    return {launcher.take<TimelineEvent>(kEventsKept),
            launcher.take<RouteChoice>(plan.has_routes ? 1 : 0)};
}

// Tensor maps and parameters take well under a microsecond each, so nothing is cached.
void enqueue(const Plan& plan, const gemm_arguments& arguments, const gemm_tile_log& log,
             Launcher& launcher) {
    Records records = take_records(plan, launcher);
    if (is_weight_only(*plan.problem))
        return enqueue_weights(Layer(*plan.problem), plan.weights, plan.device, arguments, log,
                               launcher);
    const Gemm gemm = oriented_for(restate(*plan.problem, arguments.data), plan.variant);
    records.tiles = {log, gemm.x_is_b};
    if (plan.variant.skinny)
        enqueue_skinny(gemm, plan.variant, plan.device, records, launcher);
    else
        enqueue_tiled(gemm, plan.variant, plan.device, records, launcher);
}

// The option `nominal_device` lets tests and tools list variants and sources without a GPU.
int check_support(const gemm_problem& problem, const char* options, Device& device,
                  gemm_text reply) {
    if (const char* reason =
            is_weight_only(problem) ? why_weights_unsupported(problem) : why_unsupported(problem))
        return gemm_reply(reply, GEMM_UNSUPPORTED, "%s", reason);
    if (gemm_option_integer(options, "nominal_device", 0))
        device = kNominalH100;
    else if (const char* reason = describe_device(device))
        return gemm_reply(reply, GEMM_FAILED, "cannot use the GPU: %s", reason);
    return GEMM_OK;
}

int rehearse_weights(Plan& plan, const char* name, Launcher& rehearsal, gemm_text reply) {
    const Layer layer(*plan.problem);
    if (const char* reason = plan.weights.parse(name) ? why_unfit(layer, plan.weights, plan.device)
                                                      : "the name is not of the usual form")
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "no variant '%s' for this problem (%s); one that fits is %s", name,
                          reason, promising_variants(layer, plan.device, 1).front().name().c_str());
    enqueue(plan, {}, {}, rehearsal);
    plan.launched_kernels = rehearsal.sources().size();
    enqueue_packing(layer, kNoData, nullptr, rehearsal);
    return GEMM_OK;
}

// Fills in all of the plan but its kernels.
int rehearse(Plan& plan, const char* options, const char* name, Launcher& rehearsal,
             gemm_text reply) {
    if (const int status = check_support(*plan.problem, options, plan.device, reply)) return status;
    // The timeline's markers are written before a kernel waits for its predecessor.
    plan.overlaps = gemm_option_integer(options, "overlap", 1) && !kEventsKept;
    if (is_weight_only(*plan.problem)) return rehearse_weights(plan, name, rehearsal, reply);
    const Gemm gemm = restate(*plan.problem, kNoData);
    const char* reason = plan.variant.parse(name) ? why_unfit(oriented_for(gemm, plan.variant),
                                                              plan.variant, plan.device)
                                                  : "the name is not of the usual form";
    if (reason)
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "no variant '%s' for this problem (%s); one that fits is %s", name,
                          reason, promising_variants(gemm, plan.device, 1).front().name().c_str());
    if (needs_idle_device(gemm, plan.variant)) plan.overlaps = false;
    plan.has_routes = gemm.microscaled() && !plan.variant.skinny;
    enqueue(plan, {}, {}, rehearsal);
    if (rehearsal.workspace_bytes() > kMostWorkspaceBytes)
        return gemm_reply(reply, GEMM_UNSUPPORTED, "its passes would need more than 31 GiB");
    return GEMM_OK;
}

// That of the weakest route which the variant can take.
void declare_precision(const Gemm& gemm, const Variant& variant, gemm_precision& precision) {
    const bool promotes = gemm.promotes || variant.may_fold_to_fp8;
    const bool sums_fp8 = promotes || gemm.multiplies_fp8();
    precision.accumulator_bits = sums_fp8 ? 14 : 24;
    precision.alignment_bits = sums_fp8 ? 13 : 25;
    precision.block = gemm.x.bits() == 32 ? 8 : 16;
    precision.chain = promotes ? kBlockBytes : 0;
}

cudaError_t read_back(void* to, const void* from, size_t bytes, const gemm_arguments& arguments) {
    const auto stream = static_cast<cudaStream_t>(arguments.stream);
    const cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream);
    return status ? status : cudaStreamSynchronize(stream);
}

Records records_of(const Plan& plan, const gemm_arguments& arguments) {
    Launcher launcher(arguments.workspace, arguments.stream, nullptr, false);
    return take_records(plan, launcher);
}

}  // namespace
}  // namespace hopper

using namespace hopper;

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    Device device;
    if (const int status = check_support(*problem, options, device, reply)) return status;
    const int count = gemm_option_integer(options, "listed", kUsuallyListed);
    const bool fp8_route = gemm_option_integer(options, "fp8_route", 1);
    const auto list = [&](const auto& variants) {
        for (const auto& variant : variants) gemm_append_line(reply, variant.name().c_str());
    };
    if (is_weight_only(*problem))
        list(promising_variants(Layer(*problem), device, count));
    else
        list(promising_variants(restate(*problem, kNoData), device, count, fp8_route));
    return GEMM_OK;
}

int gemm_missing_sources(const gemm_problem* problem, const char* options, const char* name,
                         gemm_text reply) {
    Plan plan{problem};
    Launcher rehearsal;
    if (const int status = rehearse(plan, options, name, rehearsal, reply)) return status;
    for (const std::string& source : rehearsal.sources())
        if (!loaded_kernels().find(source)) gemm_append_line(reply, source.c_str());
    return GEMM_OK;
}

int gemm_load_code(const char* source, const char* path, gemm_text reply) {
    if (const cudaError_t status = loaded_kernels().load(source, path))
        return gemm_reply(reply, GEMM_FAILED, "cannot load %s: %s", path,
                          cudaGetErrorString(status));
    return GEMM_OK;
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* name,
              gemm_planned* planned, gemm_text reply) {
    Plan plan{problem};
    Launcher rehearsal;
    if (const int status = rehearse(plan, options, name, rehearsal, reply)) return status;
    for (const std::string& source : rehearsal.sources()) {
        const cudaKernel_t kernel = loaded_kernels().find(source);
        if (!kernel)
            return gemm_reply(reply, GEMM_FAILED,
                              "its kernels are not loaded: see gemm_missing_sources in abi.h");
        if (const cudaError_t status = allow_all_shared_memory(kernel))
            return gemm_reply(reply, GEMM_FAILED, "%s", cudaGetErrorString(status));
        plan.kernels.push_back(kernel);
    }
    planned->plan = new Plan(plan);
    planned->workspace_bytes = rehearsal.workspace_bytes();
    if (is_weight_only(*problem))
        declare_precision(Layer(*problem), plan.weights, planned->precision);
    else
        declare_precision(restate(*problem, kNoData), plan.variant, planned->precision);
    return GEMM_OK;
}

int64_t gemm_prepared_bytes(void* plan) {
    const gemm_problem& problem = *static_cast<Plan*>(plan)->problem;
    Packed packed;
    return is_weight_only(problem) ? lay_out(packed, Layer(problem), nullptr) : 0;
}

int gemm_prepare(void* opaque, const gemm_arguments* arguments, gemm_text reply) {
    const Plan& plan = *static_cast<Plan*>(opaque);
    if (!is_weight_only(*plan.problem)) return GEMM_OK;
    Launcher launcher(nullptr, arguments->stream, &plan.kernels[plan.launched_kernels], false);
    enqueue_packing(Layer(*plan.problem), arguments->data, arguments->prepared, launcher);
    return launcher.failure() ? gemm_reply(reply, GEMM_FAILED, "%s", launcher.failure()) : GEMM_OK;
}

int gemm_launch_logged(void* opaque, const gemm_arguments* arguments, const gemm_tile_log* log,
                       gemm_text reply) {
    const Plan& plan = *static_cast<Plan*>(opaque);
    Launcher launcher(arguments->workspace, arguments->stream, plan.kernels.data(), plan.overlaps);
    enqueue(plan, *arguments, *log, launcher);
    return launcher.failure() ? gemm_reply(reply, GEMM_FAILED, "%s", launcher.failure()) : GEMM_OK;
}

int gemm_launch(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    const gemm_tile_log none{};
    return gemm_launch_logged(plan, arguments, &none, reply);
}

void gemm_destroy(void* plan) { delete static_cast<Plan*>(plan); }

int gemm_knows_activation(int activation) { return activation == GEMM_SWIGLU; }

int gemm_workspace_is_scratch(void*) { return !kEventsKept; }

int gemm_route(void* opaque, const gemm_arguments* arguments, gemm_text reply) {
    const Plan& plan = *static_cast<Plan*>(opaque);
    if (!restate(*plan.problem, kNoData).microscaled()) return gemm_reply(reply, GEMM_OK, "%s", "");
    if (plan.variant.skinny)
        return gemm_reply(reply, GEMM_OK, "emulated: decoded to bf16 in the kernel");
    static const char* const kRoutes[] = {"folded into int8", "folded into e5m2",
                                          "decoded to bf16", "multiplied in fp64"};
    RouteChoice choice;
    if (const cudaError_t status =
            read_back(&choice, records_of(plan, *arguments).route, sizeof choice, *arguments))
        return gemm_reply(reply, GEMM_FAILED, "%s", cudaGetErrorString(status));
    return gemm_reply(reply, GEMM_OK, "emulated: %s", kRoutes[choice.route]);
}

#ifdef GEMM_TIMELINE
int gemm_timeline(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    static const char* const kRoles[] = {"consumer 0", "consumer 1", "consumer 2", "producer"};
    static const char* const kPhases[] = {
        "",        "starting", "loading",  "waiting for space", "waiting for data", "multiplying",
        "scaling", "decoding", "reducing", "epilogue"};
    std::vector<TimelineEvent> events(kEventsKept);
    const TimelineEvent* recorded = records_of(*static_cast<Plan*>(plan), *arguments).timeline;
    if (const cudaError_t status =
            read_back(events.data(), recorded, kEventsKept * sizeof *recorded, *arguments))
        return gemm_reply(reply, GEMM_FAILED, "%s", cudaGetErrorString(status));

    for (int track = 0; track < kTimelineBlocks * kTimelineRoles; ++track) {
        for (const TimelineEvent* event = &events[track * kTimelineEvents]; event->phase != kEnded;
             ++event) {
            char line[96];
            snprintf(line, sizeof line, "%d,%s,%s,%llu,%llu", track / kTimelineRoles,
                     kRoles[track % kTimelineRoles], kPhases[event->phase],
                     (unsigned long long)event[0].start_ns, (unsigned long long)event[1].start_ns);
            gemm_append_line(reply, line);
            const size_t added = strlen(reply.text);  // so that appending need not rescan the text
            reply.text += added, reply.capacity -= added;
        }
    }
    return GEMM_OK;
}
#endif

#endif  // __CUDA_ARCH__
