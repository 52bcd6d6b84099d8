/* The entry points of abi.h, on cuBLASLt.
 *
 * A variant is either an algorithm's name (names.cu), which every call then uses, or, for groups,
 * whose calls differ in size, `each_choiceN`: each call takes the heuristic's Nth choice.
 */
#include <algorithm>

#include "abi_text.h"
#include "backend.h"

namespace cublaslt {
namespace {

using std::string;
using std::to_string;

constexpr char EACH_CHOICE[] = "each_choice";
constexpr int MOST_CANDIDATES = 256;
constexpr int64_t MOST_WORKSPACE_MIB = 1 << 20;

std::unique_ptr<SwigluPass> pass_for(const gemm_problem& problem) {
    return problem.activation == GEMM_SWIGLU ? std::make_unique<SwigluPass>(problem) : nullptr;
}

/* Its workspace holds the staged scales, the sums that a pass reads, and the library's own. */
struct Plan {
    explicit Plan(const gemm_problem& whole)
        : pass(pass_for(whole)),
          problem(pass ? pass->product() : whole),
          slices(slices_of(problem)),
          staging(problem, slices) {
        calls.reserve(slices.size());
        for (const Slice& slice : slices) calls.emplace_back(problem, slice);
        const auto fewer_rows = [](const Slice& a, const Slice& b) { return a.rows < b.rows; };
        largest = std::max_element(slices.begin(), slices.end(), fewer_rows) - slices.begin();
    }

    int64_t own_bytes() const { return staging.bytes() + (pass ? pass->bytes() : 0); }

    const std::unique_ptr<SwigluPass> pass;
    const gemm_problem& problem; /* that the library is given */
    const std::vector<Slice> slices;
    Staging staging;
    std::vector<Call> calls;
    size_t largest;                          /* the call with the most rows */
    std::vector<cublasLtMatmulAlgo_t> algos; /* one a call */
    size_t library_workspace_bytes = 0;
};

int64_t option_within(const char* options, const char* key, int64_t unset, int64_t least,
                      int64_t most) {
    const int64_t value = gemm_option_integer(options, key, unset);
    if (value < least || value > most)
        refuse(string(key) + " is " + to_string(value) + ", but it runs from " + to_string(least) +
               " to " + to_string(most));
    return value;
}

Limits limits_of(const gemm_problem& problem, const char* options) {
    const bool excluded =
        output_is_narrow(problem) && !gemm_option_integer(options, "narrow_reduction", 0);
    return {uint64_t(option_within(options, "workspace_mib", 64, 0, MOST_WORKSPACE_MIB)) << 20,
            CUBLASLT_REDUCTION_SCHEME_MASK & ~(excluded ? NARROW_REDUCTIONS : 0)};
}

/* Never empty: it refuses instead. */
std::vector<cublasLtMatmulHeuristicResult_t> choices_for(const gemm_problem& problem,
                                                         const Call& call, const Limits& limits,
                                                         int count) {
    auto choices = call.heuristic(count, limits.workspace_bytes, limits.reductions);
    if (!choices.empty()) return choices;
    const uint64_t plenty = uint64_t(MOST_WORKSPACE_MIB) << 20;
    if (!call.heuristic(1, plenty, limits.reductions).empty())
        refuse("every cuBLASLt algorithm for this needs more than backend.cublaslt.workspace_mib");
    if (!call.heuristic(1, plenty, CUBLASLT_REDUCTION_SCHEME_MASK).empty())
        refuse(
            "every cuBLASLt algorithm for this adds partial sums in the output type; "
            "backend.cublaslt.narrow_reduction=true admits them");
    refuse(why_no_algorithm(problem));
}

std::vector<string> variants_of(const gemm_problem& whole, const char* options) {
    const Plan plan(whole);
    const gemm_problem& problem = plan.problem;
    const Limits limits = limits_of(problem, options);
    const int64_t candidates = option_within(options, "candidates", 8, 1, MOST_CANDIDATES);
    const int count = gemm_option_is(options, "search", "first") ? 1 : candidates;
    const Call& largest = plan.calls[plan.largest];

    std::vector<string> names;
    std::vector<Algorithm> favourites;
    for (const auto& choice : choices_for(problem, largest, limits, count)) {
        favourites.push_back(describe(choice.algo));
        const string name = problem.groups ? EACH_CHOICE + to_string(favourites.size())
                                           : name_of(favourites.back());
        if (!std::count(names.begin(), names.end(), name)) names.push_back(name);
    }
    if (!gemm_option_is(options, "search", "exhaustive")) return names;
    if (problem.groups)
        for (const Algorithm& favourite : favourites) names.push_back(name_of(favourite));
    for (const Algorithm& algorithm : enumerate(problem, largest, limits, favourites))
        names.push_back(name_of(algorithm));
    return names;
}

/* The N of `each_choiceN`; 0 for any other name. */
int choice_named(const string& variant) {
    for (int choice = 1; choice <= MOST_CANDIDATES; ++choice)
        if (variant == EACH_CHOICE + to_string(choice)) return choice;
    return 0;
}

cublasLtMatmulHeuristicResult_t resolve(const gemm_problem& problem, const Call& call,
                                        const Limits& limits, const string& variant) {
    if (const int choice = choice_named(variant))
        return choices_for(problem, call, limits, choice).back();
    const auto algorithm = algorithm_named(variant);
    if (!algorithm)
        refuse("'" + variant + "' is not the name of a cuBLASLt variant, which reads like " +
               "algo66_tile256x128_stages64xauto_cluster2x1_custom1");
    /* The heuristic vouches for its own choices, and knows the workspace of their epilogues. */
    for (const auto& choice : choices_for(problem, call, limits, 8))
        if (name_of(describe(choice.algo)) == variant) return choice;
    if (algorithm->reduction & ~limits.reductions)
        refuse(variant + " adds partial sums in the output type; " +
               "backend.cublaslt.narrow_reduction=true admits it");
    const auto algo = build(*algorithm, call.types);
    const auto result = algo ? call.check(*algo) : std::nullopt;
    if (!result) refuse("cuBLASLt cannot run this problem with " + variant);
    if (result->workspaceSize > limits.workspace_bytes)
        refuse(variant + " needs " + to_string(ceil_div(result->workspaceSize, 1 << 20)) +
               " MiB, more than backend.cublaslt.workspace_mib");
    return *result;
}

/* No exception may cross the ABI. */
template <typename Action>
int answer(gemm_text reply, Action action) {
    try {
        action();
        return GEMM_OK;
    } catch (const Stop& stop) {
        return gemm_reply(reply, stop.status, "%s", stop.reason.c_str());
    } catch (const std::exception& error) {
        return gemm_reply(reply, GEMM_FAILED, "%s", error.what());
    }
}

}  // namespace
}  // namespace cublaslt

using namespace cublaslt;

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    return answer(reply, [&] {
        require_expressible(*problem);
        /* Joined here because gemm_append_line is quadratic, and there can be 50,000 names. */
        string lines;
        for (const string& name : variants_of(*problem, options))
            if (lines.size() + name.size() + 2 <= reply.capacity) lines += name + "\n";
        gemm_reply(reply, GEMM_OK, "%s", lines.c_str());
    });
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    return answer(reply, [&] {
        require_expressible(*problem);
        auto plan = std::make_unique<Plan>(*problem);
        const Limits limits = limits_of(plan->problem, options);
        for (const Call& call : plan->calls) {
            const auto result = resolve(plan->problem, call, limits, variant);
            plan->algos.push_back(result.algo);
            plan->library_workspace_bytes =
                std::max(plan->library_workspace_bytes, result.workspaceSize);
        }
        for (const cublasLtMatmulAlgo_t& algo : plan->algos)
            lower_precision(plan->problem, describe(algo), planned->precision);
        if (plan->pass && output_is_narrow(plan->problem))
            planned->precision.epilogue_bits = format_of(plan->problem, GEMM_D).significand_bits;
        planned->workspace_bytes = plan->own_bytes() + plan->library_workspace_bytes;
        planned->plan = plan.release();
    });
}

int gemm_launch(void* opaque, const gemm_arguments* arguments, gemm_text reply) {
    return answer(reply, [&] {
        Plan& plan = *static_cast<Plan*>(opaque);
        const size_t bytes = plan.library_workspace_bytes;
        char* const start = static_cast<char*>(arguments->workspace);
        char* const workspace = bytes ? start + plan.own_bytes() : nullptr;
        gemm_arguments given = *arguments;
        if (plan.pass) given.data[GEMM_D] = start + plan.staging.bytes();
        plan.staging.enqueue(*arguments);
        for (size_t index = 0; index < plan.calls.size(); ++index)
            plan.calls[index].enqueue(plan.algos[index], given,
                                      plan.staging.for_slice(index, given), workspace, bytes);
        if (plan.pass) plan.pass->enqueue(given.data[GEMM_D], *arguments);
    });
}

void gemm_destroy(void* plan) { delete static_cast<Plan*>(plan); }

int gemm_knows_activation(int activation) { return activation == GEMM_SWIGLU; }

int gemm_workspace_is_scratch(void*) { return 1; }

int gemm_route(void* opaque, const gemm_arguments*, gemm_text reply) {
    const Plan& plan = *static_cast<const Plan*>(opaque);
    string route = plan.staging.repacks_scales() ? "repacks the scales" : "";
    if (plan.calls.size() > 1)
        route +=
            (route.empty() ? "" : ", then ") + to_string(plan.calls.size()) + " calls in a loop";
    if (plan.pass) route += (route.empty() ? "" : ", then ") + string("swiglu in a separate pass");
    return gemm_reply(reply, GEMM_OK, "%s", route.c_str());
}

int gemm_version(gemm_text reply) {
    const size_t version = cublasLtGetVersion();
    return gemm_reply(reply, GEMM_OK, "cuBLASLt %zu.%zu.%zu", version / 10000, version / 100 % 100,
                      version % 100);
}
