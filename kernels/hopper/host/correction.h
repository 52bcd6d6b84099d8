// Corrects an estimate for what the cost model leaves out, such as how L2's two halves share a
// line.
//
// It is a network with one hidden layer, from an estimate's traits to the logarithm of its error.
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

constexpr Neuron kNeurons[] = {
#include "correction_weights.h"
};

// Blocks that share lines without a cluster are fast only if they happen to land side by side.
constexpr double kUnclusteredRisk = 1.02;

double corrected_us(const Estimate& estimate) {
    const Traits& traits = estimate.traits;
    float inputs[kTraitCount];
    std::memcpy(inputs, &traits, sizeof inputs);
    double total = 0;
    for (const Neuron& neuron : kNeurons) {
        float sum = neuron.bias;
        for (int i = 0; i < kTraitCount; ++i) sum += neuron.weights[i] * inputs[i];
        total += neuron.output * std::max(sum, 0.0f);
    }
    const bool is_risky = !traits.skinny && !traits.seated &&
                          traits.cluster_rows + traits.cluster_cols == 0 &&
                          traits.per_unit_down < 1 && traits.per_unit_across < 1;
    return estimate.time_us * std::exp(std::clamp(total, -kMostCorrection, kMostCorrection)) *
           (is_risky ? kUnclusteredRisk : 1);
}

}  // namespace hopper
