// The tiled kernel's form and params.
#pragma once

#include "../device/params.h"

namespace hopper {

constexpr int kSlabCols = 64;  // a warpgroup stores each strip in slabs of this many 16-bit results
constexpr int kMostTiledStages = 16;
constexpr int kGroupBoxLines = 32;  // a tile loads no box that lies past its last row

// How a tile reaches D. All but the last go through shared memory.
enum Store {
    kRowsByTma,
    kColsByTma,      // D is contiguous along X
    kRowsInSectors,  // rows of 16-bit results that start at any address
    kFromRegisters
};

struct TiledForm {
    int rows, cols;
    int pingpong;  // two warpgroups take alternate tiles
    int depth;     // blocks of a cluster that share a tile and divide K
    int streams;   // tiles may be divided along K among clusters
    int one_tile;  // for each block
    int seated;    // and that tile goes by the block's SM
    int grouped;
    int routed;         // an earlier kernel chooses between the modes
    int routed_to_fp8;  // or a third, kBothE5m2, which promotes
    Mode mode, other_mode;
    int promotes;
    int scale_cols;  // that share one of Y's block scales in a stage; 0 without block scales
    int store;
    EpilogueForm epilogue;
    int x_run, y_run;  // in which SwiGLU's B is dealt (see Pairing); otherwise 0

    // Of consumers. Each takes one or two strips, which are 64 rows.
    HOPPER_BOTH constexpr int groups() const { return pingpong || rows == 256 ? 2 : rows / 64; }
    HOPPER_BOTH constexpr int strips() const { return rows / 64 / (pingpong ? 1 : groups()); }
    HOPPER_BOTH constexpr int threads() const { return 128 * (groups() + 1); }
    HOPPER_BOTH constexpr int consumer_registers() const { return groups() == 3 ? 160 : 232; }

    // A wide promoting tile multiplies in two parts, to leave registers for the totals.
    HOPPER_BOTH constexpr int parts() const { return promotes && cols > 192 ? 2 : 1; }

    // What a consumer has to spare in its main loop, beside its counters and addresses.
    HOPPER_BOTH constexpr int spare_registers() const {
        const int promoted = promotes ? cols / 2 / parts() : 0;
        const int scales = scale_cols == 1 ? cols / 4 : scale_cols ? cols / scale_cols : 0;
        return consumer_registers() - 24 - strips() * cols / 2 - promoted - scales;
    }

    // A block finishes `summed_cols` columns of the sums, which make `written_cols` of D.
    HOPPER_BOTH constexpr int sums_per_col() const { return y_run ? 2 : 1; }
    HOPPER_BOTH constexpr int sums_per_row() const { return x_run ? 2 : 1; }
    HOPPER_BOTH constexpr int summed_cols() const { return cols / depth; }
    HOPPER_BOTH constexpr int written_cols() const { return summed_cols() / sums_per_col(); }
    HOPPER_BOTH constexpr bool stages_words() const {
        return store != kFromRegisters && bits_of(epilogue.d_format) == 32;
    }
    HOPPER_BOTH constexpr int slab_cols() const { return kSlabCols / (stages_words() ? 2 : 1); }
    HOPPER_BOTH constexpr int slabs() const {
        return strips() * ceil_div(written_cols(), slab_cols());
    }

    // A promoting loop never lends its totals to the tensor cores, so it can store them as it goes.
    HOPPER_BOTH constexpr bool writes_running() const {
        return promotes && !one_tile && !streams && !grouped && store <= kColsByTma &&
               !epilogue.reads_tensors() && !routed;
    }

    // The last slabs of a tile, which wait in registers until the next tile multiplies.
    HOPPER_BOTH constexpr int deferred_slabs() const {
        if (one_tile || pingpong || store == kFromRegisters || writes_running()) return 0;
        const int kept = 8 + (epilogue.reads_tensors() || store == kRowsInSectors ? 8 : 0) +
                         (routed || epilogue.c_format ? 8 : 0);
        const int slab_registers = kSlabCols / 4 / sums_per_row();
        return most(0, least(slabs(), (spare_registers() - kept) / slab_registers));
    }

    // An operand with K outermost is loaded 64 lines at a time.
    HOPPER_BOTH constexpr int loaded_cols() const {
        return is_transposed(mode, kYTransposed) ? round_up(cols, 64) : cols;
    }
    HOPPER_BOTH constexpr int stage_bytes() const { return (rows + loaded_cols()) * kBlockBytes; }
    HOPPER_BOTH constexpr int scale_bytes() const {
        return scale_cols ? 4 * (rows + round_up(cols / scale_cols, 4)) : 0;
    }

    // The ring's tiles, scales and barriers, and two more barriers for each consumer warp.
    HOPPER_BOTH constexpr int ring_bytes(int stages) const {
        return stages * (stage_bytes() + scale_bytes() + 2 * kBarrierBytes) +
               8 * groups() * kBarrierBytes;
    }
    HOPPER_BOTH constexpr int stages_beside(int buffers) const {
        const int room = kSharedBytes - groups() * buffers * kBoxBytes - ring_bytes(0);
        return least(kMostTiledStages, room / (ring_bytes(1) - ring_bytes(0)));
    }
    // A fifth stage is mostly worth more than a second buffer. It is not where two warpgroups have
    // many slabs to write at once, or where all four warps wait for each buffer.
    HOPPER_BOTH constexpr int wanted_stages() const {
        return store == kRowsByTma && (pingpong || promotes || groups() == 3) ? 5 : 4;
    }
    HOPPER_BOTH constexpr int stages() const {
        if (one_tile || store == kFromRegisters) return stages_beside(0);
        return stages_beside(stages_beside(2) < wanted_stages() && store != kRowsInSectors ? 1 : 2);
    }

    // Each warpgroup has a *tray*, which serves first as the inbox for other planes' sums and then
    // as buffers of one slab each. The trays lie before the ring; but after a block's only tile,
    // the stages that were filled longest ago are its trays.
    HOPPER_BOTH constexpr int tray_room() const {
        return one_tile ? stage_bytes() : (kSharedBytes - ring_bytes(stages())) / groups();
    }
    HOPPER_BOTH constexpr int inbox_bytes() const {
        return (depth - 1) * 64 * strips() * summed_cols() * 4;
    }
    HOPPER_BOTH constexpr int buffers() const {
        return store == kFromRegisters ? 0 : least(most(slabs(), 2), tray_room() / kBoxBytes);
    }
    HOPPER_BOTH constexpr int ring_offset() const {
        return one_tile ? 0 : groups() * buffers() * kBoxBytes;
    }
    HOPPER_BOTH constexpr int shared_bytes() const { return ring_offset() + ring_bytes(stages()); }
};

// Of all but the last of a group's tiles. A warp stores 16 rows at once.
HOPPER_BOTH constexpr int rows_of_a_tile(uint32_t group_rows, uint32_t tiles) {
    return round_up(ceil_div(group_rows, tiles), 16);
}

// A *unit* is the tiles that one cluster computes together. They form a *plane*, of which a cluster
// has `depth`.
struct Schedule {
    Divisor cluster_rows, plane;  // in blocks
    int cluster_cols;
    int x_sharers;  // a bit for each rank that shares the first block's X
    int clusters;
    int rows;
    int units, units_across;
    int whole_units;
    Divisor streamers;  // the first clusters share the later units' k-blocks evenly
    Divisor units_per_matrix, units_per_band, band_height, last_band_height;
    int last_band;
    const int* group_offsets;  // null unless grouped
    int groups;
};

// What the first loads need comes first, in as few cache lines as possible.
struct TiledParams {
    Head heads[2];  // of X and Y
    int k_blocks;
    const Product* chosen_product;  // where the form is routed
    Schedule schedule;
    Source sources[2];  // of X and Y
    ScaleWords x_scales, y_scales;
    Epilogue epilogue;
    uint4* partial_sums;
    uint64_t* flags;
    TimelineEvent* timeline;
    TileLog tile_log;
    SourceMaps maps[2];
    CUtensorMap d_maps[2];  // for a whole slab, and for a narrower last one
};

// The form's values as constants that device code can name.
template <int... kFields>
struct TiledLayout {
    static constexpr TiledForm kForm{kFields...};
    static constexpr int kRows = kForm.rows, kCols = kForm.cols, kDepth = kForm.depth;
    static constexpr bool kPingpong = kForm.pingpong, kStreams = kForm.streams;
    static constexpr bool kOneTile = kForm.one_tile, kSeated = kForm.seated;
    static constexpr bool kGrouped = kForm.grouped, kPromotes = kForm.promotes;
    static constexpr Mode kMode = kForm.mode, kOtherMode = kForm.other_mode;
    static constexpr int kScaleCols = kForm.scale_cols, kParts = kForm.parts();
    static constexpr int kGroups = kForm.groups(), kStrips = kForm.strips();
    static constexpr int kWarps = 4 * kGroups, kThreads = kForm.threads();
    static constexpr int kLoadedCols = kForm.loaded_cols(), kWrittenCols = kForm.written_cols();
    static constexpr int kXRun = kForm.x_run, kYRun = kForm.y_run;
    static constexpr int kSumsPerRow = kForm.sums_per_row(), kSumsPerCol = kForm.sums_per_col();
    static constexpr int kResultRows = kRows / kSumsPerRow, kResultCols = kCols / kSumsPerCol;
    static constexpr int kSummedCols = kForm.summed_cols();
    static constexpr int kStages = kForm.stages(), kBuffers = kForm.buffers();
    static constexpr int kStageBytes = kForm.stage_bytes(), kScaleBytes = kForm.scale_bytes();

    // Offsets in shared memory.
    static constexpr int kTiles = kForm.ring_offset();
    static constexpr int kScales = kTiles + kStages * kStageBytes;
    static constexpr int kBarriers = kScales + kStages * kScaleBytes;
    static constexpr int kInboxBarriers = kBarriers + kStages * 2 * kBarrierBytes;
};

// For the consumers of a kernel that was routed to fp8. Shared memory is laid out alike.
template <typename Direct>
struct PromotingLayout : Direct {
    static constexpr TiledForm kForm = [](TiledForm form) {
        form.promotes = true;
        return form;
    }(Direct::kForm);
    static constexpr bool kPromotes = true;
    static constexpr int kParts = kForm.parts();
};

}  // namespace hopper
