// A way to run a problem: its name, and what it means for a kernel's form and schedule.
#pragma once

#include <cstdio>
#include <cstring>
#include <numeric>
#include <string>

#include "../passes/microscaled.cuh"
#include "../skinny/params.h"
#include "../tiled/params.h"
#include "../tiled/seats.h"
#include "code.h"
#include "device.h"
#include "gemm.h"

namespace hopper {

struct Variant {
    bool skinny = false;
    int rows = 0, cols = 0;  // of a block's tile
    bool swapped = false;    // X and Y, against their usual roles
    bool pingpong = false;
    int cluster_rows = 1, cluster_cols = 1, cluster_depth = 1;
    bool across = false;  // tiles are taken row by row, and not in bands
    int seated = 0;       // each SM has a tile of its own, in bands of this many
    int split = 1;  // skinny: blocks of a cluster; tiled: clusters for a tile of the last wave
    bool streams = false;  // the last two waves are shared evenly
    bool persistent = true;
    bool may_fold_to_fp8 = false;

    std::string name() const;
    bool parse(const char* text);

    int plane() const { return cluster_rows * cluster_cols; }
    int cluster_blocks() const { return skinny ? split : plane() * cluster_depth; }
};

// What a launch leaves for the host to read.
struct Records {
    TimelineEvent* timeline;
    RouteChoice* route;
    TileLog tiles;
};

std::string Variant::name() const {
    using std::to_string;
    std::string text = (skinny ? "skinny_" : "") + to_string(rows) + "x" + to_string(cols);
    if (swapped) text += "_swapped";
    if (pingpong) text += "_pingpong";
    if (plane() * cluster_depth > 1)
        text += "_cluster" + to_string(cluster_rows) + "x" + to_string(cluster_cols);
    if (cluster_depth > 1) text += "x" + to_string(cluster_depth);
    if (across) text += "_across";
    if (seated) text += "_seated" + to_string(seated);
    if (split > 1) text += "_split" + to_string(split);
    if (streams) text += "_stream";
    if (!persistent) text += "_plain";
    if (may_fold_to_fp8) text += "_fp8";
    return text;
}

// Only a name that `name` could have written passes.
bool Variant::parse(const char* text) {
    const auto after = [&](const char* word) {
        const char* found = std::strstr(text, word);
        return found ? found + std::strlen(word) : nullptr;
    };
    skinny = after("skinny_"), swapped = after("_swapped"), pingpong = after("_pingpong");
    across = after("_across"), streams = after("_stream"), persistent = !after("_plain"),
    may_fold_to_fp8 = after("_fp8");
    std::sscanf(skinny ? after("skinny_") : text, "%3dx%3d", &rows, &cols);
    if (const char* sizes = after("_cluster"))
        std::sscanf(sizes, "%1dx%1dx%1d", &cluster_rows, &cluster_cols, &cluster_depth);
    if (const char* count = after("_seated")) std::sscanf(count, "%1d", &seated);
    if (const char* count = after("_split")) std::sscanf(count, "%1d", &split);
    return name() == text;
}

// Below, `gemm` is always oriented for the variant.
Gemm oriented_for(const Gemm& gemm, const Variant& variant) {
    if (variant.skinny) return oriented_for_skinny(gemm);
    return variant.swapped ? oriented_for_tiles(gemm).transposed() : oriented_for_tiles(gemm);
}

// Skinny

// Taking alternate k-blocks hides a promotion's latency, but leaves twice the sums to add up.
Sharing sharing_of(const Gemm& gemm, const Variant& variant) {
    if (variant.rows > 64) return Sharing::kRows;
    const bool sums_directly = !gemm.promotes && !gemm.microscaled();
    return sums_directly && variant.cols >= 64 ? Sharing::kCols : Sharing::kBlocks;
}

bool stores_quads(const Epilogue& epilogue) {
    const View& d = epilogue.d;
    return bits_of(d.format) == 16 && d.row_stride == 1 &&
           (d.col_stride | d.batch_stride | epilogue.rows) % 4 == 0;
}

const char* why_unfit_for_skinny(const Gemm& gemm, const Variant& variant, const Device& device) {
    const Operand& x = gemm.x;
    const int rows = variant.rows, cols = variant.cols;
    const Sharing sharing = sharing_of(gemm, variant);
    if (variant.swapped || variant.pingpong || variant.across || variant.streams ||
        !variant.persistent || variant.may_fold_to_fp8 || variant.seated ||
        variant.plane() * variant.cluster_depth > 1)
        return "a skinny tile takes no suffix but _split";
    if (gemm.groups || x.bits() == 32 || gemm.epilogue.d.format == GEMM_INT32)
        return "skinny tiles take no groups, tf32 or int32 results";
    if (x.elements.format == GEMM_INT8 && cols > 32 && cols % (sharing == Sharing::kCols ? 32 : 16))
        return "int8 is not multiplied in that width";
    if (rows < 32 || rows > kMostSkinnyRows || rows % (rows > 64 ? 16 : 8))
        return "a skinny tile has 32 to 64 rows in steps of 8, or up to 128 in steps of 16";
    if (cols < 8 || cols > (gemm.promotes ? 64 : 128) ||
        cols % (sharing == Sharing::kCols ? 16 : 8))
        return "a skinny tile of that width does not exist";
    const bool decodable = x.elements.format == GEMM_E2M1 ||
                           (x.elements.format == GEMM_E4M3 && x.block_scales.format == GEMM_E8M0);
    if (gemm.microscaled() && !(decodable && is_one_of(cols, {16, 32, 64})))
        return "skinny tiles decode e2m1 and MX e4m3, and are then 16, 32 or 64 wide";
    if (x.paired && (rows % (2 * kShortRun) || x.stays_k_outermost()))
        return "with SwiGLU a skinny tile has a multiple of 16 rows, and no 16-bit B with K "
               "outermost";
    if (x.stays_k_outermost() && rows % 64)
        return "an operand with K outermost is read 64 lines at a time";
    // A team has at most 8 warps.
    if (variant.split >
            std::min(x.k_blocks(), sharing == Sharing::kBlocks ? 4 : kMostClusterBlocks) ||
        !device.clusters[variant.split])
        return "K cannot be split so many ways";
    return nullptr;
}

// Tiled

constexpr int kMostInt8K = 232960;           // 96 * 96 * K stays below 2^31
constexpr int kMostPlainSplitBlocks = 4096;  // bounds the workspace

bool can_fold(const Gemm& gemm) {
    for (const Operand* operand : {&gemm.x, &gemm.y})
        if (operand->elements.format != GEMM_E2M1 || operand->block_scales.format != GEMM_E8M0)
            return false;
    return true;
}

// A bit for each Route that the passes may take; none unless the operands are microscaled.
uint32_t routes_of(const Gemm& gemm, const Variant& variant) {
    if (!gemm.microscaled()) return 0;
    uint32_t routes = 1 << kBf16Route;
    if (can_fold(gemm) && gemm.x.k <= kMostInt8K) routes |= 1 << kInt8Route;
    if (variant.may_fold_to_fp8) routes |= 1 << kE5m2Route;
    return routes;
}

// On the route that has the fewest.
int k_blocks_of(const Gemm& gemm) {
    if (!gemm.microscaled()) return gemm.x.k_blocks();
    return ceil_div(gemm.x.k, kBlockBytes) * (can_fold(gemm) ? 1 : 2);
}

// With overlap, a group of several tiles takes up to 10% longer. The likely cause is that blocks
// then land wherever an SM falls free, and no longer share the group's weights in L2.
bool needs_idle_device(const Gemm& gemm, const Variant& variant) {
    return std::any_of(gemm.group_rows, gemm.group_rows + gemm.groups,
                       [&](int64_t rows) { return rows > variant.rows; });
}

// How many clusters share the work, and how.
struct Waves {
    int units_down, units_across, units;
    int clusters;
    int whole_units, streamers;
};

Waves waves_of(const Gemm& gemm, const Variant& variant, const Device& device) {
    Waves waves{gemm.groups ? 0 : ceil_div(gemm.x.lines, variant.rows * variant.cluster_rows),
                ceil_div(gemm.y.lines, variant.cols * variant.cluster_cols)};
    for (int group = 0; group < gemm.groups; ++group)
        waves.units_down += ceil_div(gemm.group_rows[group], variant.rows);
    const int units = waves.units = waves.units_down * waves.units_across * gemm.batch;
    const bool is_plain = !variant.persistent || variant.cluster_depth > 1;
    const int resident =
        is_plain ? units * variant.split : device.clusters[variant.cluster_blocks()];
    if (variant.split == 1 && !variant.streams) {
        // Fewer clusters in as many waves finish as soon, and share more of their operands.
        waves.clusters =
            gemm.groups ? std::min(resident, units) : ceil_div(units, ceil_div(units, resident));
        waves.whole_units = units;
        return waves;
    }
    waves.whole_units = std::max((units - 1) / resident - variant.streams, 0) * resident;
    const int64_t parts = variant.streams ? k_blocks_of(gemm) : variant.split;
    waves.streamers = std::min<int64_t>(resident, (units - waves.whole_units) * parts);
    waves.clusters = waves.whole_units ? resident : waves.streamers;
    return waves;
}

// In units, and as even as can be. A wave of 128 x 256 tiles in a band of 2048 rows is square. With
// short lines the output would push Y out of L2 between bands, and X stays there in a taller one.
int band_height(const Gemm& gemm, const Variant& variant, const Waves& waves) {
    if (variant.across) return 1;
    if (variant.seated) return std::min(variant.seated, waves.units_down);
    const int most_rows = gemm.x.line_bytes() <= 2048 ? 4608 : 2816;
    const int most_units = std::max(most_rows / (variant.rows * variant.cluster_rows), 1);
    return ceil_div(waves.units_down, ceil_div(waves.units_down, most_units));
}

Store store_of(const Gemm& gemm, int written_cols) {
    const View& d = gemm.epilogue.d;
    const bool whole_slabs = written_cols % kSlabCols == 0;
    const bool words = bits_of(d.format) == 32;
    if (words ? gemm.groups || gemm.x.paired || gemm.y.paired : gemm.groups && !whole_slabs)
        return kFromRegisters;
    // TMA counts bytes in an int, and a tile may reach 256 elements past the edge.
    const auto suits_tma = [&](int64_t stride, int64_t length) {
        const int size = bits_of(d.format) / 8;
        return (stride | d.batch_stride | length) * size % 16 == 0 &&
               (length + 256) * size <= INT_MAX;
    };
    const bool stages_rows = d.col_stride == 1 && !gemm.x.paired;
    if (stages_rows && suits_tma(d.row_stride, gemm.epilogue.cols)) return kRowsByTma;
    if (d.row_stride == 1 && suits_tma(d.col_stride, gemm.epilogue.rows) && !gemm.groups)
        return kColsByTma;
    return stages_rows && whole_slabs && !words ? kRowsInSectors : kFromRegisters;
}

// Short runs suit every width. Long ones are whole boxes, and keep block scales few.
int y_run_of(const Gemm& gemm, const Variant& variant) {
    const Operand& y = gemm.y;
    if (!y.paired) return 0;
    const bool shares_scales = gemm.block_scaled() && y.scale_lines > 1 &&
                               y.lines % (2 * kLongRun) == 0 &&
                               variant.cols % (2 * kLongRun * variant.cluster_depth) == 0;
    return y.stays_k_outermost() || shares_scales ? kLongRun : kShortRun;
}

// The passes may still change its mode and add to its epilogue.
TiledForm tiled_form_of(const Gemm& gemm, const Variant& variant, const Waves& waves,
                        bool promotes) {
    TiledForm form{variant.rows, variant.cols, variant.pingpong, variant.cluster_depth};
    form.streams = waves.streamers > 0;
    form.grouped = gemm.groups > 0;
    form.one_tile =
        waves.clusters == waves.units && !form.streams && !form.grouped && !form.pingpong;
    form.seated = variant.seated > 0;
    form.mode = form.other_mode = gemm.mode();
    form.promotes = promotes;
    form.x_run = gemm.x.paired ? kShortRun : 0, form.y_run = y_run_of(gemm, variant);
    if (gemm.block_scaled()) {
        const int neighbours = gemm.y.ends_inside_run() ? 1 : form.y_run ? form.y_run : kSlabCols;
        form.scale_cols = std::gcd(gemm.y.scale_lines, std::gcd(variant.cols, neighbours));
    }
    form.store = store_of(gemm, form.written_cols());
    form.epilogue = gemm.epilogue_form();
    return form;
}

const char* why_tile_unfit(const Gemm& gemm, const Variant& variant) {
    const int rows = variant.rows, cols = variant.cols;
    if (!is_one_of(rows, {64, 128, 192, 256})) return "a tile has 64, 128, 192 or 256 rows";
    if (cols < 8 || cols > 256 || cols % 8) return "a tile's width is a multiple of 8, up to 256";
    if ((gemm.x.elements.format == GEMM_INT8 || can_fold(gemm)) && cols % 16)
        return "int8 is multiplied in widths that are multiples of 16";
    if (gemm.groups && variant.swapped) return "groups cannot be swapped";
    if (gemm.x.paired && (gemm.x.stays_k_outermost() || gemm.microscaled()))
        return "SwiGLU cannot be swapped for microscaled formats, or a 16-bit B with K outermost";
    if (gemm.y.paired && cols % (2 * y_run_of(gemm, variant) * variant.cluster_depth))
        return "with SwiGLU each block of a tile takes a multiple of 16 columns, or of 128 where a "
               "16-bit B has K outermost";
    if (variant.may_fold_to_fp8 && !can_fold(gemm)) return "only MXFP4 folds into fp8";
    const bool promotes = gemm.promotes || variant.may_fold_to_fp8;
    if (variant.pingpong && (promotes || rows > 128))
        return "alternating tiles have at most 128 rows, and do not promote";
    if (promotes && (rows == 256 || (cols > 192 && cols < 256)))
        return "a promoting tile of that size does not exist";
    // ptxas wants one multiply to fit the 128 registers that each of 512 threads starts with.
    if (tiled_form_of(gemm, variant, {}, promotes).spare_registers() < 0 ||
        (rows == 192 && cols > 200) || (rows == (variant.pingpong ? 128 : 256) && cols > 192))
        return "the sums would not fit in the registers";
    return nullptr;
}

// For a tile that fits.
const char* why_schedule_unfit(const Gemm& gemm, const Variant& variant, const Device& device) {
    const int blocks = variant.cluster_blocks(), depth = variant.cluster_depth;
    const bool through_l2 = variant.split > 1 || variant.streams;
    if (blocks > kMostClusterBlocks || !device.clusters[blocks])
        return "a cluster has at most 8 blocks";
    if (gemm.groups && (blocks > 1 || through_l2))
        return "groups take no clusters and are not split";
    if (variant.pingpong + (depth > 1) + (variant.split > 1) + variant.streams > 1 ||
        (!variant.persistent && (variant.pingpong || depth > 1 || variant.streams)))
        return "its suffixes exclude each other";
    if (std::max(variant.split, depth) > k_blocks_of(gemm)) return "K cannot be split so many ways";
    if (variant.cols % (8 * depth))
        return "the width must be a multiple of 8 times the cluster's depth";
    const Waves waves = waves_of(gemm, variant, device);
    const int64_t longest_stream = int64_t(waves.units - waves.whole_units) * 2 * k_blocks_of(gemm);
    if (longest_stream * waves.streamers >= INT_MAX ||
        int64_t(waves.streamers) * blocks > kMostPlainSplitBlocks)
        return "the problem is too large to split so";
    const TiledForm form =
        tiled_form_of(gemm, variant, waves, gemm.promotes || variant.may_fold_to_fp8);
    const int buffers = form.store == kFromRegisters ? 0 : form.store == kRowsInSectors ? 2 : 1;
    if (form.stages() < std::max(3, form.groups() + 1) || form.buffers() < buffers ||
        form.inbox_bytes() > form.tray_room())
        return "it would not fit in shared memory";
    if (variant.seated && (!form.one_tile || blocks > 1 || waves.units > kSeats || variant.across ||
                           !variant.persistent || gemm.microscaled()))
        return "seats are for one wave of tiles, with no other suffix but _swapped";
    if (variant.seated && k_blocks_of(gemm) <= form.stages()) return "K is too short for seats";
    return nullptr;
}

// Null if the variant can run the problem.
const char* why_unfit(const Gemm& gemm, const Variant& variant, const Device& device) {
    if (std::min({variant.cluster_rows, variant.cluster_cols, variant.cluster_depth, variant.split,
                  variant.seated + 1}) < 1)
        return "a count is zero";
    if (variant.skinny) return why_unfit_for_skinny(gemm, variant, device);
    const char* reason = why_tile_unfit(gemm, variant);
    return reason ? reason : why_schedule_unfit(gemm, variant, device);
}

}  // namespace hopper
