// The variants worth timing for a problem, by rising estimated time.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "correction.h"

namespace hopper {

constexpr std::pair<int, int> kPlanes[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {3, 1},
                                           {1, 3}, {4, 1}, {1, 4}, {4, 2}, {2, 4}};
// A cluster's blocks keep in step. So a long one writes long runs of D at once, which memory takes
// faster. That pays where K is short, as in attention's scores.
constexpr std::pair<int, int> kLongPlanes[] = {{5, 1}, {1, 5}, {6, 1}, {1, 6},
                                               {7, 1}, {1, 7}, {8, 1}, {1, 8}};
constexpr int kMostBlocksOfShortK = 4;
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
constexpr int kMostCorrected = 200;

struct Candidate {
    Estimate estimate;
    Variant variant;
};

// Whether no narrower multiple of `step` covers the lines in as few tiles.
bool is_snug(int lines, int tile_lines, int step) {
    return tile_lines <= step || ceil_div(lines, tile_lines - step) > ceil_div(lines, tile_lines);
}

class Candidates {
  public:
    std::vector<Candidate> found;

    Candidates(const Gemm& gemm, const Device& device, bool fp8_route = true) : device_(device) {
        if (is_thin_batch(gemm) && k_blocks_of(gemm) <= kMostBlocksOfShortK)
            planes_.insert(planes_.end(), std::begin(kLongPlanes), std::end(kLongPlanes));
        add_skinny(oriented_for_skinny(gemm));
        for (bool swapped : {false, true})
            for (int rows : {64, 128, 192, 256})
                for (int cols = 16; cols <= 256; cols += 8) {
                    Variant tile{false, rows, cols, swapped};
                    // Real MXFP4 seldom folds into int8, and a tuned choice must suit any data.
                    tile.may_fold_to_fp8 = fp8_route && can_fold(gemm);
                    add_tiled(oriented_for(gemm, tile), tile);
                }
    }

  private:
    void add(const Gemm& gemm, const Variant& variant) {
        found.push_back({estimate_of(gemm, variant, device_, kCosts), variant});
    }

    void add_skinny(const Gemm& gemm) {
        for (int cols : {8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128})
            for (int rows : {32, 40, 48, 56, 64, 80, 96, 112, 128})
                for (int split : kSplits) {
                    Variant variant{true, rows, cols};
                    variant.split = split;
                    const int step = gemm.microscaled() ? std::max(cols / 2, 16)
                                     : cols > 64        ? 16
                                                        : 8;
                    if (gemm.y.lines <= 4 * cols && is_snug(gemm.y.lines, cols, step) &&
                        !why_unfit_for_skinny(gemm, variant, device_))
                        add(gemm, variant);
                }
    }

    void add_tiled(const Gemm& gemm, Variant variant) {
        if (why_tile_unfit(gemm, variant) || !is_snug(gemm.x.lines, variant.rows, 64)) return;
        const int down = ceil_div(gemm.x.lines, variant.rows),
                  across = ceil_div(gemm.y.lines, variant.cols);
        // Whole slabs suit every layout and every way of storing.
        const int step = gemm.x.bits() < 16 || !gemm.y.k_major || gemm.y.paired ? 16 : 8;
        const int block_step = gemm.y.paired ? 16 : 8;
        const auto is_worth_trying = [&](int depth) {
            return variant.cols % (gemm.promotes ? 32 : kSlabCols) == 0 ||
                   is_snug(gemm.y.lines, variant.cols, std::lcm(step, block_step * depth));
        };
        if (variant.cols % step) return;
        for (const auto& [rows, cols] : planes_) {
            // A block with no tile still holds an SM.
            if (round_up(down, rows) * double(round_up(across, cols)) > 1.15 * down * across)
                continue;
            variant.cluster_rows = rows, variant.cluster_cols = cols;
            if (!device_.clusters[variant.plane()]) continue;
            const int units = waves_of(gemm, variant, device_).units;
            if (is_worth_trying(1)) add_schedules(gemm, variant, units);
            for (int depth : kSplits) {
                Variant deep = variant;
                deep.cluster_depth = depth;
                if (depth > 1 && deep.cluster_blocks() <= kMostClusterBlocks &&
                    units <= device_.clusters[deep.cluster_blocks()] && is_worth_trying(depth) &&
                    !why_tile_unfit(gemm, deep))
                    add_if_fit(gemm, deep);
            }
        }
    }

    void add_schedules(const Gemm& gemm, const Variant& usual, int units) {
        const int resident = device_.clusters[usual.plane()];
        const auto add_changed = [&](auto change) {
            Variant variant = usual;
            change(variant);
            if (!why_tile_unfit(gemm, variant)) add_if_fit(gemm, variant);
        };
        add_if_fit(gemm, usual);
        if (usual.plane() == 1 && 2 * units > kSeats && units <= kSeats && device_.sms == kSeats)
            add_seated(gemm, usual);
        if (units > resident) add_changed([](Variant& variant) { variant.pingpong = true; });
        if (units > resident && gemm.groups)
            add_changed([](Variant& variant) { variant.persistent = false; });
        // Such a kernel would spill registers if it streamed.
        if (usual.may_fold_to_fp8 && usual.rows * usual.cols > 128 * 128) return;
        if (usual.plane() > 2 || units % resident == 0 || usual.cols % 32) return;
        add_changed([](Variant& variant) { variant.streams = true; });
        for (int split : {2, 3, 4})
            if (units % resident * split <= resident)
                add_changed([&](Variant& variant) { variant.split = split; });
    }

    void add_seated(const Gemm& gemm, Variant variant) {
        const Waves waves = waves_of(gemm, variant, device_);
        const auto lines = [&](int band) {
            return seated_lines(waves, band, variant.rows, variant.cols);
        };
        for (int band = 2; band <= std::min(waves.units_down, 9); ++band)
            if (!variant.seated || lines(band) < lines(variant.seated)) variant.seated = band;
        if (variant.seated && waves.units_across > 1) add_if_fit(gemm, variant);
    }

    void add_if_fit(const Gemm& gemm, Variant variant) {
        if (why_schedule_unfit(gemm, variant, device_)) return;
        // Neighbouring clusters' loads are served together, so they should share the operand that
        // multicast does not. In one wave that costs no reuse in L2.
        const Waves waves = waves_of(gemm, variant, device_);
        variant.across = variant.cluster_rows > 1 && variant.cluster_cols == 1 &&
                         variant.cluster_depth == 1 && waves.units == waves.clusters &&
                         !waves.streamers && waves.units_down > 1 && waves.units_across > 1;
        add(gemm, variant);
    }

    const Device& device_;
    std::vector<std::pair<int, int>> planes_{std::begin(kPlanes), std::end(kPlanes)};
};

std::vector<Variant> promising_variants(const Gemm& gemm, const Device& device, int count,
                                        bool fp8_route = true) {
    std::vector<Candidate> candidates = Candidates(gemm, device, fp8_route).found;
    const auto rank = [&] {
        std::stable_sort(candidates.begin(), candidates.end(),
                         [](const Candidate& one, const Candidate& other) {
                             return one.estimate.time_us < other.estimate.time_us;
                         });
    };
    rank();
    // The formula knows little of a thin batch's writes, and so rules out fewer of its variants.
    const int corrected = kMostCorrected * (is_thin_batch(gemm) ? 5 : 1);
    candidates.resize(std::min<size_t>(candidates.size(), std::max(count, corrected)));
    for (Candidate& each : candidates) each.estimate.time_us = corrected_us(gemm, each.estimate);
    rank();

    // Variants of one kind run alike, and would crowd other ideas out of a short search.
    std::map<std::tuple<bool, int, bool, bool, int, int>, int> seen;
    for (auto& [estimate, variant] : candidates) {
        const int height =
            variant.skinny ? (variant.rows > 40) + (variant.rows > 64) : variant.rows;
        const int parts = variant.streams ? 0 : variant.split;
        estimate.time_us *= 1 + 0.01 * seen[{variant.skinny, height, variant.swapped,
                                             variant.pingpong, variant.cluster_depth, parts}]++;
    }
    rank();
    std::vector<Variant> ranked;
    for (const Candidate& each : candidates)
        if (int(ranked.size()) < count) ranked.push_back(each.variant);
    return ranked;
}

}  // namespace hopper
