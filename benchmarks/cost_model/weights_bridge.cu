// As bridge.cu, for quantised weights. Their model has no traits, and no correction.
#include <vector>

#include "hopper/weights/host/ranking.h"

using namespace hopper;

namespace {
std::vector<std::pair<Layer, WeightsVariant>> points;
}

extern "C" bool add_point(const gemm_problem* problem, const char* name) {
    WeightsVariant variant;
    if (!variant.parse(name) || why_unfit(Layer(*problem), variant, kNominalH100)) return false;
    points.emplace_back(Layer(*problem), variant);
    return true;
}

extern "C" void clear_points() { points.clear(); }

extern "C" int count_traits() { return 0; }

extern "C" void estimate_points(const WeightsCosts* costs, double* times_us, void*) {
    for (const auto& [layer, variant] : points)
        *times_us++ = WeightsEstimate(layer, variant, kNominalH100, *costs).time_us();
}

extern "C" void rank_points(double* times_us) {
    const WeightsCosts costs;
    estimate_points(&costs, times_us, nullptr);
}
