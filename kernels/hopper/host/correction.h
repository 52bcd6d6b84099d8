// Corrects an estimate for what the cost model leaves out, such as how L2's two halves share a
// line.
//
// It is a network with one hidden layer, from an estimate's traits to the logarithm of its error.
// Thin batches and microscaled formats err in ways of their own, and so have their own networks.
#pragma once

#include <cstring>

#include "cost_model.h"

namespace hopper {

constexpr int kTraitCount = sizeof(Traits) / sizeof(float);

// In the logarithm. It keeps a problem unlike any measured one near its estimate.
constexpr double kMostCorrection = 0.4;

struct Neuron {
    float weights[kTraitCount], bias, output;
};

constexpr Neuron kDenseNetwork[] = {
#include "networks/dense.h"
};
constexpr Neuron kBatchesNetwork[] = {
#include "networks/batches.h"
};
constexpr Neuron kMicroscaledNetwork[] = {
#include "networks/microscaled.h"
};

// Most of the measurements are of overlapping launches. After another library's kernel, blocks land
// elsewhere, and some variants then lose up to a quarter.
constexpr double kPlacementRisk = 1.02;

// Whether it is fast only if the blocks that share lines happen to land in one GPC.
bool depends_on_placement(const Traits& traits) {
    if (traits.skinny || traits.seated || traits.grouped || traits.per_unit_down == 1 ||
        traits.per_unit_across == 1)
        return false;
    const bool fetches_little =
        traits.rows * traits.cols > 1.9 && !traits.k_outermost && !traits.promotes;
    const float sharing = traits.cluster_rows + traits.cluster_cols;
    const bool is_one_wave_of_pairs = sharing == 1 && traits.per_round == 1 && !traits.parts;
    return !fetches_little && (sharing == 0 || is_one_wave_of_pairs);
}

// Small tiles are fast only while a GPC's blocks fetch each line together. Over 256 k-blocks or
// more, seated ones often took 20 to 40% longer than estimated, probably by drifting apart.
constexpr double kDriftRisk = 1.1;

bool may_drift(const Traits& traits) {
    return traits.seated && traits.shortness <= 0.25 && 1 / traits.rows + 1 / traits.cols > 2.1;
}

// As in attention, where one side is a head's size.
bool is_thin_batch(const Gemm& gemm) {
    return gemm.batch > 1 && std::min({gemm.x.lines, gemm.y.lines, gemm.x.k}) <= 256;
}

template <int kCount>
double output_of(const Neuron (&network)[kCount], const Traits& traits) {
    float inputs[kTraitCount];
    std::memcpy(inputs, &traits, sizeof inputs);
    double total = 0;
    for (const Neuron& neuron : network) {
        float sum = neuron.bias;
        for (int i = 0; i < kTraitCount; ++i) sum += neuron.weights[i] * inputs[i];
        total += neuron.output * std::max(sum, 0.0f);
    }
    return total;
}

double corrected_us(const Gemm& gemm, const Estimate& estimate) {
    const Traits& traits = estimate.traits;
    const double total = gemm.microscaled()    ? output_of(kMicroscaledNetwork, traits)
                         : is_thin_batch(gemm) ? output_of(kBatchesNetwork, traits)
                                               : output_of(kDenseNetwork, traits);
    return estimate.time_us * std::exp(std::clamp(total, -kMostCorrection, kMostCorrection)) *
           (depends_on_placement(traits) ? kPlacementRisk : 1) *
           (may_drift(traits) ? kDriftRisk : 1);
}

}  // namespace hopper
