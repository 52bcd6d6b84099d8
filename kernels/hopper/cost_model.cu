// Estimates a variant's time from the work of its busiest SM and the bytes that memory must move.
// Only the order matters, so the repacking that all of a problem's variants share is left out.
// The constants are fitted to timings on an H100.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "variant.h"

namespace hopper {
namespace {

constexpr double kMemoryBytesPerUs = 3.05e6;
constexpr double kL2BytesPerUs = 13.3e6;    // counting the lines that neighbouring SMs share
constexpr double kIdleSmPenalty = 0.067;    // memory slows by this for each idle SM per busy one
constexpr double kTmaLineUs = 0.00117;      // for one SM to fetch 128 bytes
constexpr double kStraddlingPenalty = 2.4;  // when those lie in two cache lines

namespace tiled {
constexpr double kLaunchUs = 2.2, kClusterUs = 0.3, kLastWriteUsPerCol = 0.0015;
constexpr double kMultiplyUsPerCol = 0.0024, kPromoteUs = 0.02, kReceiveLineUs = 0.0012;
constexpr double kTileUs = 0.45, kNewBlockUs = 1.6;
constexpr double kSplitUs = 0.31, kSplitUsPerCol = 0.0145, kSplitUsPerPart = 0.39;
constexpr double kPassesUs = 4.4, kSpareLaunchUs = 3;
constexpr double kUnevenGroupsPenalty = 1.04;  // persistent blocks cannot even out their work
}  // namespace tiled

namespace skinny {
constexpr double kLaunchUs = 2.37, kNewWaveUs = 1.8, kWriteUsPerCol = 0.006;
constexpr double kBlockUs = 0.073, kMultiplyUsPerCol = 0.0003, kPromoteUsPerCol = 0.0022;
constexpr double kSplitUs = 0.05, kSplitUsPerPart = 0.07, kSendUsPerCol = 0.0036;
}  // namespace skinny

// Neither limit hides the other perfectly.
double slower_of(double one_us, double other_us) {
    return std::pow(std::pow(one_us, 8) + std::pow(other_us, 8), 1 / 8.0);
}

double operand_bytes(const Gemm& gemm) {
    return (double(gemm.x.batch) * gemm.x.lines + double(gemm.y.batch) * gemm.y.lines) *
           gemm.x.line_bytes();
}

double memory_us(const Gemm& gemm, double busy_sms, const Device& device) {
    const double output_bytes =
        double(gemm.batch) * gemm.x.lines * gemm.y.lines * bits_of(gemm.epilogue.d.format) / 8;
    return (operand_bytes(gemm) + output_bytes) / kMemoryBytesPerUs *
           (1 + kIdleSmPenalty * (device.sms / busy_sms - 1));
}

// For each busy SM to fetch one k-block of so many lines.
double fetch_us(const Operand& operand, double lines, double busy_sms) {
    const bool in_place = operand.aligned() && !operand.microscaled();
    const bool straddles = in_place && operand.pitch() * operand.bits() % (8 * kBlockBytes);
    return lines * (straddles ? kStraddlingPenalty : 1) *
           std::max(kTmaLineUs, kBlockBytes * busy_sms / kL2BytesPerUs);
}

double tiled_us(const Gemm& gemm, const Variant& variant, const Device& device) {
    using namespace tiled;
    const Schedule plan = schedule_of(gemm, variant, device);
    const int resident = device.clusters[variant.cluster_blocks()];
    const double rounds =
        variant.split > 1 && plan.whole_units ? 1 : ceil_div(plan.units, resident / variant.split);
    const double busy_sms =
        std::min<double>(double(plan.units) * variant.split / rounds, resident) *
        variant.cluster_blocks();
    const double rows = std::min(gemm.x.lines, kTileRows), cols = variant.cols;
    const int converted_bits = variant.routes & 1 << kInt8Route ? 8 : 16;
    const int k_blocks = gemm.microscaled() ? ceil_div(gemm.x.k, 8 * kBlockBytes / converted_bits)
                                            : gemm.x.k_blocks();

    const double load_us = std::max((rows + cols) * kReceiveLineUs,
                                    fetch_us(gemm.x, rows / variant.cluster_cols, busy_sms) +
                                        fetch_us(gemm.y, cols / variant.cluster_rows, busy_sms));
    const double block_us =
        slower_of(cols * kMultiplyUsPerCol + gemm.promotes * kPromoteUs, load_us);
    const int whole_waves = ceil_div(plan.whole_units, resident);
    const int split_waves = ceil_div(plan.units - plan.whole_units, resident / variant.split);
    const int later_waves = whole_waves + split_waves - 1;
    const double blocks =
        double(whole_waves) * k_blocks + double(split_waves) * ceil_div(k_blocks, variant.split);

    double time_us =
        slower_of(blocks * block_us + later_waves * kTileUs, memory_us(gemm, busy_sms, device));
    if (!variant.persistent) time_us += later_waves * kNewBlockUs;
    if (gemm.groups && variant.persistent && whole_waves > 1) time_us *= kUnevenGroupsPenalty;
    time_us += split_waves * (kSplitUs + cols * kSplitUsPerCol + variant.split * kSplitUsPerPart);
    if (gemm.microscaled())
        time_us += kPassesUs + variant.may_fold_to_fp8() * kSpareLaunchUs +
                   operand_bytes(gemm) * (1 + converted_bits / gemm.x.bits()) / kMemoryBytesPerUs;
    return time_us + kLaunchUs + cols * kLastWriteUsPerCol +
           (variant.cluster_blocks() > 1) * kClusterUs;
}

double skinny_us(const Gemm& gemm, const Variant& variant, const Device& device) {
    using namespace skinny;
    const double tiles = double(ceil_div(gemm.x.lines, variant.rows)) *
                         ceil_div(gemm.y.lines, variant.cols) * gemm.batch;
    const double waves = std::ceil(tiles / device.clusters[variant.split]);
    const double busy_sms = tiles * variant.split / waves;
    const Sharing sharing = sharing_of(gemm, variant);
    const double group_cols = variant.cols / (sharing == Sharing::kCols ? 2 : 1);
    const int alternating_groups = sharing == Sharing::kBlocks ? 2 : 1;
    const int y_depth = gemm.microscaled() ? 16 / gemm.x.bits() : 1;

    // Neighbouring blocks fetch the same weights once, unless clusters part them.
    const bool fetches_twice = variant.split > 1 && gemm.y.lines > variant.cols;
    const double x_lines = variant.rows * (1 + fetches_twice);
    const double y_lines =
        y_depth > 1 ? y_depth * variant.cols : std::min(variant.cols, gemm.y.lines);
    const double multiply_us =
        2 / alternating_groups * y_depth *
        (kBlockUs + group_cols * (gemm.promotes ? kPromoteUsPerCol : kMultiplyUsPerCol));
    const double block_us = slower_of(
        multiply_us, fetch_us(gemm.x, x_lines, busy_sms) + fetch_us(gemm.y, y_lines, busy_sms));
    const double work_us = waves * ceil_div(gemm.x.k_blocks(), variant.split) * block_us;

    // Two blocks on an SM hide each other's start and end.
    const double ends = group_cols <= kMostColsForTwoBlocks ? std::ceil(waves / 2) : waves;
    double end_us = group_cols * kWriteUsPerCol;
    if (variant.split > 1)
        end_us += kSplitUs + variant.split * kSplitUsPerPart +
                  alternating_groups * group_cols * kSendUsPerCol;
    return slower_of(work_us, memory_us(gemm, busy_sms, device)) + kLaunchUs +
           (ends - 1) * kNewWaveUs + ends * end_us;
}

}  // namespace

double estimated_us(const Gemm& gemm, const Variant& variant, const Device& device) {
    return variant.skinny ? skinny_us(gemm, variant, device) : tiled_us(gemm, variant, device);
}

}  // namespace hopper
