// Lets fit.py evaluate the library's own cost model under other constants.
#include <vector>

#include "hopper/host/correction.h"

using namespace hopper;

namespace {
std::vector<std::pair<Gemm, Variant>> points;
constexpr void* kNoData[GEMM_MAX_ROLES] = {};
}  // namespace

// Returns whether the variant fits. `problem` must outlive the point.
extern "C" bool add_point(const gemm_problem* problem, const char* name) {
    Variant variant;
    if (!variant.parse(name)) return false;
    const Gemm gemm = oriented_for(restate(*problem, kNoData), variant);
    if (why_unfit(gemm, variant, kNominalH100)) return false;
    points.emplace_back(gemm, variant);
    return true;
}

extern "C" void clear_points() { points.clear(); }

extern "C" int count_traits() { return sizeof(Traits) / sizeof(float); }

extern "C" void estimate_points(const Costs* costs, double* times_us, Traits* traits) {
    for (const auto& [gemm, variant] : points) {
        const Estimate estimate = estimate_of(gemm, variant, kNominalH100, *costs);
        *times_us++ = estimate.time_us, *traits++ = estimate.traits;
    }
}

// As the library ranks them.
extern "C" void rank_points(double* times_us) {
    for (const auto& [gemm, variant] : points)
        *times_us++ = corrected_us(gemm, estimate_of(gemm, variant, kNominalH100, kCosts));
}
