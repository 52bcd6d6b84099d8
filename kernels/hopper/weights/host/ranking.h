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

class WeightsEstimate {
  public:
    WeightsEstimate(const Layer& layer, const WeightsVariant& variant, const Device& device,
                    const WeightsCosts& costs = {})
        : layer_(layer),
          variant_(variant),
          costs_(costs),
          sms_(device.sms),
          units_(units_of(layer, variant)),
          blocks_(blocks_of(layer, variant, device)),
          resident_(std::min<double>(blocks_, device.clusters[variant.split] * variant.split)),
          waves_(std::ceil(units_ * variant.split / resident_)),
          strips_(variant.rows / kStripRows) {}

    double time_us() const {
        return start_us() + tighter(tighter(work_us(), energy_us()), memory_us()) + ends_us();
    }

  private:
    bool has_two_groups() const { return strips_ / variant_.strips() * variant_.k_groups() == 2; }

    double if_bytes(double factor) const { return layer_.packing.bits() == 8 ? factor : 1; }

    // For one chunk of a tile.
    double fetched_kb() const {
        const int tokens = std::min(variant_.tokens, layer_.m);
        return (strips_ * layer_.packing.chunk_bytes() + tokens * 2 * kChunkDepth) / 1e3;
    }

    // Of the busiest SM.
    double work_us() const {
        const int m = layer_.m, tokens = variant_.tokens;
        const double decode_us = (costs_.decode_us + costs_.decode_token_us * tokens) *
                                 (has_two_groups() ? costs_.two_groups : 1) *
                                 if_bytes(costs_.byte_decode);
        const double piece_us = std::max(decode_us, costs_.multiply_us * tokens);
        const int zeros = m > tokens && !layer_.groups ? round_up(m, tokens) - m : 0;
        const double fetch_us =
            costs_.fetch_us_per_kb * fetched_kb() * if_bytes(costs_.byte_fetch) +
            costs_.zero_us * zeros / waves_;
        const int depth = round_up(ceil_div(layer_.depth, variant_.split), variant_.k_groups());
        const double chunks =
            variant_.streams ? std::ceil(units_ * layer_.depth / blocks_) : waves_ * depth;
        return chunks * (tighter(strips_ * piece_us, fetch_us) + costs_.chunk_us);
    }

    // At the power limit, SMs that stand idle leave their energy to the others.
    double energy_us() const {
        return costs_.multiply_energy * strips_ * units_ * layer_.depth / sms_ * variant_.tokens;
    }

    double memory_us() const {
        const double matrices = layer_.groups ? layer_.token_tiles(layer_.m) : layer_.matrices;
        const double mb =
            matrices * layer_.strips * layer_.depth * layer_.packing.chunk_bytes() / 1e6;
        const double tiles = ceil_div(layer_.m, variant_.tokens);
        const double read_again = layer_.groups ? 0 : costs_.byte_read_again * (1 - 1 / tiles);
        return costs_.read_us_per_mb * mb * if_bytes(1 + read_again) *
               (variant_.streams ? costs_.stream_memory : 1) *
               (1 + costs_.idle_memory * (sms_ / resident_ - 1));
    }

    double start_us() const {
        const double tokens_mb = 2e-6 * layer_.batch * layer_.m * layer_.k;
        return costs_.launch_us +
               costs_.first_stage_us_per_kb * fetched_kb() * variant_.k_groups() +
               (layer_.gathers() ? costs_.gather_us + costs_.gather_us_per_mb * tokens_mb : 0);
    }

    // Adding up and writing the tiles.
    double ends_us() const {
        const double sums = variant_.rows * variant_.tokens / 1024.0;
        double each_us =
            costs_.write_us * sums / variant_.split * (has_two_groups() ? costs_.two_writers : 1);
        each_us += variant_.team() > 1
                       ? costs_.block_us + costs_.send_us * sums * variant_.k_groups()
                       : costs_.tile_us;
        if (variant_.split > 1) each_us += costs_.cluster_us + variant_.split * costs_.part_us;
        const double collecting_us =
            costs_.stream_us + costs_.collect_us * sums * (1 + std::ceil(blocks_ / units_));
        return waves_ * each_us + (variant_.streams ? collecting_us : 0);
    }

    const Layer& layer_;
    const WeightsVariant& variant_;
    const WeightsCosts costs_;
    const double sms_, units_, blocks_, resident_, waves_;
    const int strips_;
};

std::vector<WeightsVariant> promising_variants(const Layer& layer, const Device& device,
                                               int count) {
    std::vector<WeightsVariant> found;
    std::vector<double> times_us;
    const auto add_if_fit = [&](const WeightsVariant& variant) {
        if (why_unfit(layer, variant, device)) return;
        const double time_us = WeightsEstimate(layer, variant, device).time_us();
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
