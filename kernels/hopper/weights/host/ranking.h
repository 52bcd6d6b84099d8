// Lists the variants for a layer of quantised weights, by their estimated times.
#pragma once

#include <vector>

#include "costs.h"
#include "variant.h"

namespace hopper {

// Two limits that are close hinder each other.
double tighter(double one, double other) {
    return std::pow(std::pow(one, 6) + std::pow(other, 6), 1.0 / 6);
}

double estimate_us(const Layer& layer, const WeightsVariant& variant, const Device& device,
                   const WeightsCosts& costs = {}) {
    const double units = units_of(layer, variant), blocks = blocks_of(layer, variant, device);
    const double resident =
        std::min<double>(blocks, device.clusters[variant.split] * variant.split);
    const int strips = variant.rows / kStripRows, tokens = variant.tokens;
    const int chunk_bytes = layer.packing.chunk_bytes();
    const bool has_two_groups = strips / variant.strips() * variant.k_groups() == 2;

    const double decode_us = (costs.decode_us + costs.decode_token_us * tokens) *
                             (has_two_groups ? costs.two_groups : 1);
    const double waves = std::ceil(units * variant.split / resident);
    const int zeros = layer.m > tokens && !layer.groups ? round_up(layer.m, tokens) - layer.m : 0;
    const double fetched_bytes = strips * chunk_bytes + std::min(tokens, layer.m) * 2 * kChunkDepth;
    const double chunk_us =
        tighter(strips * std::max(decode_us, costs.multiply_us * tokens),
                costs.fetch_us_per_kb * fetched_bytes / 1e3 + costs.zero_us * zeros / waves) +
        costs.chunk_us;
    const double chunks = variant.streams ? std::ceil(units * layer.depth / blocks)
                                          : waves * round_up(ceil_div(layer.depth, variant.split),
                                                             variant.k_groups());

    // At the power limit, SMs that stand idle leave their energy to the others.
    const double energy_us =
        costs.multiply_energy * strips * units * layer.depth / device.sms * tokens;
    const double work_us = tighter(chunks * chunk_us, energy_us);

    const double matrices = layer.groups ? layer.token_tiles(layer.m) : layer.matrices;
    const double memory_us = costs.read_us_per_mb * matrices * layer.strips * layer.depth *
                             chunk_bytes / 1e6 * (variant.streams ? costs.stream_memory : 1) *
                             (1 + costs.idle_memory * (device.sms / resident - 1));

    const double sums = variant.rows * tokens / 1024.0;
    const double tile_us = variant.team() > 1 ? costs.block_us : costs.tile_us;
    double ends_us = waves * (tile_us + costs.write_us * sums / variant.split *
                                            (has_two_groups ? costs.two_writers : 1)) +
                     costs.first_stage_us_per_kb * fetched_bytes * variant.k_groups() / 1e3;
    if (layer.gathers())
        ends_us +=
            costs.gather_us + costs.gather_us_per_mb * 2e-6 * layer.batch * layer.m * layer.k;
    if (variant.team() > 1) ends_us += waves * costs.send_us * sums * variant.k_groups();
    if (variant.split > 1) ends_us += waves * (costs.cluster_us + variant.split * costs.part_us);
    if (variant.streams)
        ends_us += costs.stream_us + costs.collect_us * sums * (1 + std::ceil(blocks / units));
    return costs.launch_us + tighter(work_us, memory_us) + ends_us;
}

std::vector<WeightsVariant> promising_variants(const Layer& layer, const Device& device,
                                               int count) {
    std::vector<WeightsVariant> found;
    std::vector<double> times_us;
    const auto add_if_fit = [&](const WeightsVariant& variant) {
        if (why_unfit(layer, variant, device)) return;
        const double time_us = estimate_us(layer, variant, device);
        const auto place = std::upper_bound(times_us.begin(), times_us.end(), time_us);
        found.insert(found.begin() + (place - times_us.begin()), variant);
        times_us.insert(place, time_us);
    };
    int64_t narrower_tiles = -1;
    for (int tokens = 8; tokens <= 256; tokens += tokens < 64 ? 8 : 16) {
        const int64_t tiles = layer.token_tiles(tokens);
        if (tiles == std::exchange(narrower_tiles, tiles)) continue;
        for (int rows : {64, 128, 192, 256}) {
            for (int split = 1; split <= kMostClusterBlocks; ++split)
                add_if_fit({rows, tokens, split});
            add_if_fit({rows, tokens, 1, true});
        }
    }
    found.resize(std::min<size_t>(found.size(), count));
    return found;
}

}  // namespace hopper
