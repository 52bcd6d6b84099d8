#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <tuple>

#include "variant.h"

namespace hopper {
namespace {

constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
constexpr int kMostInt8K = 232960;           // 96 * 96 * K stays below 2^31
constexpr int kMostPlainSplitBlocks = 4096;  // bounds the workspace
constexpr size_t kMostListed = 64;

std::vector<uint32_t> route_sets(const Gemm& gemm) {
    if (!gemm.microscaled()) return {0};
    const uint32_t bf16 = 1 << kBf16Route, fp8 = 1 << kE4m3Route | 1 << kE5m2Route;
    for (const Operand* operand : {&gemm.x, &gemm.y})
        if (operand->elements.format != GEMM_E2M1 || operand->block_scales.format != GEMM_E8M0)
            return {bf16};
    const uint32_t int8 = (gemm.x.k <= kMostInt8K) << kInt8Route;
    return {int8 | bf16, int8 | fp8 | bf16};
}

bool can_run_tiled(const Gemm& gemm, const Variant& variant, const Device& device) {
    if (gemm.block_scaled() && gemm.y.scale_lines == 1) return false;
    if (gemm.groups && (variant.cluster_blocks() > 1 || variant.split > 1)) return false;
    const int fewest_k_blocks =
        gemm.microscaled() ? ceil_div(gemm.x.k, kBlockBytes) : gemm.x.k_blocks();
    if (variant.split > std::min(fewest_k_blocks, device.clusters[variant.cluster_blocks()]))
        return false;
    if (variant.persistent || variant.split == 1) return true;
    return int64_t(schedule_of(gemm, variant, device).units) * variant.split *
               variant.cluster_blocks() <=
           kMostPlainSplitBlocks;
}

bool can_run_skinny(const Gemm& gemm, const Variant& variant, const Device& device) {
    const Operand& x = gemm.x;
    const bool decodable = x.elements.format == GEMM_E2M1 ||
                           (x.elements.format == GEMM_E4M3 && x.block_scales.format == GEMM_E8M0);
    if (gemm.groups || (gemm.microscaled() && !decodable)) return false;
    if (variant.cols > 64 && (gemm.microscaled() || gemm.promotes)) return false;
    if (x.bits() == 16 && !x.k_major && variant.rows % 64) return false;  // its boxes are 64 wide
    // A team has at most 8 warps.
    if (sharing_of(gemm, variant) == Sharing::kBlocks && variant.split > 4) return false;
    return variant.split <= x.k_blocks() && device.clusters[variant.split] > 0;
}

void add_tiled(std::vector<Variant>& variants, const Gemm& gemm, const Device& device) {
    for (uint32_t routes : route_sets(gemm))
        for (int cols : {256, 192, 128, 64})
            for (auto [down, across] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}})
                for (int split : kSplits)
                    for (bool persistent : {true, false}) {
                        const Variant variant{false,  kTileRows, cols,       down,
                                              across, split,     persistent, routes};
                        if (can_run_tiled(gemm, variant, device)) variants.push_back(variant);
                    }
}

void add_skinny(std::vector<Variant>& variants, const Gemm& gemm, const Device& device) {
    for (int cols : {128, 64, 32, 16})
        for (int rows : {128, 112, 96, 80, 64, 56, 48, 40, 32})
            for (int split : kSplits) {
                const Variant variant{true, rows, cols, 1, 1, split};
                if (can_run_skinny(gemm, variant, device)) variants.push_back(variant);
            }
}

// A narrower skinny tile may cover all of Y, and in one wave a plain launch is the persistent one.
bool is_redundant(const Gemm& gemm, const Variant& variant, const Device& device) {
    if (variant.skinny) return variant.cols > 16 && variant.cols >= 2 * gemm.y.lines;
    return !variant.persistent &&
           schedule_of(gemm, variant, device).clusters <= device.clusters[variant.cluster_blocks()];
}

}  // namespace

std::string Variant::name() const {
    using std::to_string;
    std::string text = (skinny ? "skinny_" : "") + to_string(rows) + "x" + to_string(cols);
    if (cluster_rows * cluster_cols > 1)
        text += "_cluster" + to_string(cluster_rows) + "x" + to_string(cluster_cols);
    if (split > 1) text += "_split" + to_string(split);
    if (!persistent) text += "_plain";
    if (may_fold_to_fp8()) text += "_fp8";
    return text;
}

std::vector<Variant> all_variants(const Gemm& gemm, const Device& device) {
    std::vector<Variant> variants;
    add_tiled(variants, oriented_for_tiles(gemm), device);
    add_skinny(variants, oriented_for_skinny(gemm), device);
    return variants;
}

std::vector<Variant> promising_variants(const Gemm& gemm, const Device& device) {
    const Gemm tiled = oriented_for_tiles(gemm), skinny = oriented_for_skinny(gemm);
    std::multimap<double, Variant> by_time;
    for (const Variant& variant : all_variants(gemm, device)) {
        const Gemm& oriented = variant.skinny ? skinny : tiled;
        if (!is_redundant(oriented, variant, device))
            by_time.emplace(estimated_us(oriented, variant, device), variant);
    }

    // Skinny tiles of nearly one height run alike, and would crowd other ideas out of a short
    // search.
    std::vector<Variant> ranked;
    std::set<std::tuple<int, int, int>> skinny_kinds;
    for (const auto& [time_us, variant] : by_time) {
        const int height = (variant.rows > 40) + (variant.rows > 64);
        if (variant.skinny && !skinny_kinds.emplace(height, variant.cols, variant.split).second)
            continue;
        if (ranked.size() < kMostListed) ranked.push_back(variant);
    }

    // Folding into fp8 pays only on data that the model cannot see, so the tuner always tries it.
    const auto folding =
        std::find_if(ranked.begin(), ranked.end(), std::mem_fn(&Variant::may_fold_to_fp8));
    if (folding != ranked.end() && !ranked.front().skinny && folding != ranked.begin())
        std::rotate(ranked.begin() + 1, folding, folding + 1);
    return ranked;
}

}  // namespace hopper
