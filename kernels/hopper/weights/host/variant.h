// A way to run a layer of quantised weights: its name, its form and its shared memory.
#pragma once

#include <cstdio>
#include <cstring>
#include <string>

#include "../../host/device.h"
#include "layer.h"

namespace hopper {

// More of an SM's weights under way than this only makes memory serve the SMs unevenly.
constexpr int kMostBytesUnderWay = 52 << 10;

struct WeightsVariant {
    int rows = 0, tokens = 0;  // of a block's tile
    int split = 1;             // blocks of a cluster
    bool streams = false;

    std::string name() const {
        char text[64];
        const int length = std::snprintf(text, sizeof text, "packed_%dx%d%s", rows, tokens,
                                         streams ? "_stream" : "");
        if (split > 1) std::snprintf(text + length, sizeof text - length, "_split%d", split);
        return text;
    }

    // Only a name that `name` could have written passes.
    bool parse(const char* text) {
        std::sscanf(text, "packed_%3dx%3d", &rows, &tokens);
        streams = std::strstr(text, "_stream");
        if (const char* suffix = std::strstr(text, "_split"))
            std::sscanf(suffix, "_split%1d", &split);
        return split > 0 && name() == text;
    }

    // Few tokens leave registers for many warps, which hide each other's decoding.
    int strips() const { return rows == 256 && tokens > 32 ? 2 : 1; }
    int k_groups() const { return rows > kStripRows ? 1 : 2; }
    int team() const { return k_groups() * split; }
};

WeightsForm form_of(const Layer& layer, const WeightsVariant& variant) {
    const gemm_tensor& d = layer.tensor(GEMM_D);
    return {variant.tokens,
            variant.strips(),
            variant.rows / kStripRows / variant.strips(),
            variant.k_groups(),
            variant.tokens <= (layer.packing.is_integer() ? 16 : 8),
            variant.split > 1        ? kInCluster
            : variant.k_groups() > 1 ? kInBlock
            : variant.streams        ? kStreamed
                                     : kWhole,
            layer.groups > 0,
            layer.packing,
            d.format,
            layer.tensor(GEMM_C).format,
            layer.tensor(GEMM_BIAS).format,
            layer.problem.activation,
            layer.problem.alpha != 1 || gemm_roles_present(&layer.problem) & kTensorScaleRoles,
            bits_of(d.format) == 16 && !layer.packing.is_gated && d.col_stride == 1 &&
                (d.row_stride | d.batch_stride | layer.n) % 2 == 0};
}

int64_t units_of(const Layer& layer, const WeightsVariant& variant) {
    return layer.token_tiles(variant.tokens) * ceil_div(layer.n, variant.rows);
}

// 0 if too few fit.
int stages_of(const WeightsVariant& variant, const WeightsForm& form) {
    const int fitting = kRingRoom / (form.token_bytes() + form.weight_bytes());
    const int least = form.by_warps && form.packing.bits() == 8 ? 3 : 4;
    const int wanted = std::max(kMostBytesUnderWay / form.weight_bytes(), least);
    const int inbox_bytes = 4 * form.groups() * round_up(form.quads(), variant.team()) * kQuadBytes;
    if (fitting < 3 || (form.has_team() && inbox_bytes > kRingRoom)) return 0;
    return std::min({fitting, wanted, kMostWeightsStages});
}

// Null if the variant can run the layer.
const char* why_unfit(const Layer& layer, const WeightsVariant& variant, const Device& device) {
    const int rows = variant.rows, tokens = variant.tokens;
    if (!is_one_of(rows, {64, 128, 192, 256})) return "a tile has 64, 128, 192 or 256 rows";
    if (tokens < 8 || tokens > 256 || tokens % (tokens > 64 ? 16 : 8))
        return "a tile has 8 to 64 tokens in steps of 8, or up to 256 in steps of 16";
    if (tokens > (rows == 256 ? 128 : rows == 192 ? 160 : 256))
        return "the sums would not fit in the registers";
    if (variant.team() > 1 && (variant.streams || layer.groups))
        return "streamed or grouped tiles have 128 rows or more, and are not split";
    if (variant.team() > layer.depth || variant.split > kMostClusterBlocks ||
        !device.clusters[variant.split])
        return "K cannot be split so many ways";
    if (!stages_of(variant, form_of(layer, variant))) return "it would not fit in shared memory";
    return nullptr;
}

// Those that take one tile each, or else those that stay.
int64_t blocks_of(const Layer& layer, const WeightsVariant& variant, const Device& device) {
    const int64_t units = units_of(layer, variant);
    if (variant.team() > 1) return units * variant.split;
    if (variant.streams) return std::clamp<int64_t>(units * layer.depth / 4, 1, device.sms);
    return std::clamp<int64_t>(units, 1, device.sms);
}

}  // namespace hopper
