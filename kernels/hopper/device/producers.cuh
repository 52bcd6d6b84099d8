// The loops that fill the ring: a warp for X, one for Y and one for the scales.
//
// A lone warp issues an instruction only every ten cycles or so, and a small tile needs a stage
// every 200. So all that can be worked out before a loop is.
#pragma once

#include "ring.cuh"
#include "timeline.cuh"

namespace hopper {

// The k-blocks of one tile, in the order of loading.
struct BlockRange {
    int first, count, step;
};

// Loads one operand's tiles. Where blocks share them, each loads its part for all.
struct OperandStream {
    const SourceMaps& maps;
    const Source& source;
    uint32_t first_stage;
    int stage_bytes;
    int lines;
    bool transposed;
    int depth = 1;  // k-blocks of this operand in a stage
    int share = 0, sharers = 1;
    uint16_t ranks = 0;
    Pairing pairing;

    // By a whole warp. `start` runs just before the ring is first touched.
    template <typename Start>
    HOPPER_DEVICE void load(Ring& ring, int batch, int first_line, BlockRange blocks,
                            Timeline& timeline, Start start) const {
        const bool whole = first_line < source.edge_line;
        const int own_line = whole && !source.takes_turns ? share * source.box_lines : 0;
        const int bytes = lines * depth * kBlockBytes;
        BoxOrigin at{blocks.first * depth * kBlockBytes, first_line + own_line,
                     batch * source.batch_step};
        const int turns = whole && !source.takes_turns ? 1 : sharers;
        int turn = turns > 1 ? share : 0;  // stages until this block's next
        const bool has_paired_map = pairing.applies() && !transposed;
        if (has_paired_map) at.line = uint32_t(at.line) / (2 * pairing.run);
        const auto load_box = [&](const CUtensorMap& map, uint32_t to, BoxOrigin origin) {
            if (pairing.applies() && transposed) {  // each box is one run
                const uint32_t run = origin.byte / kBlockBytes;
                origin.byte = run / 2 * kBlockBytes + run % 2 * 2 * pairing.half;
            }
            if (has_paired_map && sharers > 1)
                tma_multicast_pairs(to, map, origin, ring.full(), ranks);
            else if (has_paired_map)
                tma_load_pairs(to, map, origin, ring.full());
            else if (sharers > 1)
                tma_multicast(to, map, origin, ring.full(), ranks);
            else
                tma_load(to, map, origin, ring.full());
        };
        const auto for_each_stage = [&](int expected_bytes, int byte_step, int line_step,
                                        auto fill) {
            start();
#pragma unroll 1
            for (int left = blocks.count; left > 0; --left, ring.advance()) {
                timeline.begin(kWaitingForSpace);
                ring.wait_for_space();
                timeline.begin(kLoading);
                if (elect_one()) {
                    barrier_arrive_expecting(ring.full(), expected_bytes);
                    fill(first_stage + ring.stage * stage_bytes);
                }
                __syncwarp();
                at.byte += byte_step, at.line += line_step;
                turn = turn == 0 ? turns - 1 : turn - 1;
            }
        };

        if (__builtin_expect(!transposed && depth == 1, 1)) {
            // TMA takes longer to zero a line past the edge than to load one. Such lines only reach
            // results that are not stored, so they are left as they are.
            const int edge_lines = first_line == source.edge_line ? source.edge_lines : 0;
            const bool loads = whole || edge_lines > 0;
            const CUtensorMap& map = whole ? maps.whole : maps.edge;
            for_each_stage(whole ? bytes : edge_lines * kBlockBytes, blocks.step * kBlockBytes, 0,
                           [&](uint32_t stage) {
                               if (loads && turn == 0)
                                   load_box(map, stage + own_line * kBlockBytes, at);
                           });
            return;
        }
        if (transposed) at.byte = 2 * at.line, at.line = blocks.first * 64;
        const int byte_step = transposed ? 0 : blocks.step * depth * kBlockBytes;
        const int line_step = transposed ? blocks.step * 64 : 0;
        const int box_step = sharers * source.box_lines * kBlockBytes;
        for_each_stage(bytes, byte_step, line_step, [&](uint32_t stage) {
            BoxOrigin box = at;
#pragma unroll 1
            for (int offset = own_line * kBlockBytes; offset < bytes; offset += box_step) {
                load_box(maps.whole, stage + offset, box);
                box.byte += sharers * kBlockBytes;
            }
        });
    }

    // Only the boxes that hold `count` lines, of an operand that no block shares.
    template <typename Start>
    HOPPER_DEVICE void load_lines(Ring& ring, int first_line, int count, BlockRange blocks,
                                  Timeline& timeline, Start start) const {
        const int box_lines = source.box_lines, loaded = round_up(count, box_lines);
        int byte = blocks.first * kBlockBytes;
        start();
#pragma unroll 1
        for (int left = blocks.count; left > 0; --left, ring.advance()) {
            timeline.begin(kWaitingForSpace);
            ring.wait_for_space();
            timeline.begin(kLoading);
            if (elect_one()) {
                const uint32_t stage = first_stage + ring.stage * stage_bytes;
                barrier_arrive_expecting(ring.full(), loaded * kBlockBytes);
#pragma unroll 1
                for (int line = 0; line < loaded; line += box_lines)
                    tma_load(stage + line * kBlockBytes, maps.whole, {byte, first_line + line, 0},
                             ring.full());
            }
            __syncwarp();
            byte += blocks.step * kBlockBytes;
        }
    }
};

// Copies kWords words of scales a stage for each of `count` lines, kLineStep lines apart. TMA
// cannot do this, because a group's rows, and lines of 8-bit scales, start at any address.
//
// A lane copies kWidth words at once, and every line must be aligned to so many.
template <int kMostLines, int kWords = 1, int kLineStep = 1, int kWidth = 1>
class ScaleStream {
    static constexpr int kLanes = kWords / kWidth;  // for a line
    static constexpr int kCopies = ceil_div(kMostLines * kLanes, 32);

  public:
    HOPPER_DEVICE ScaleStream(const ScaleWords& scales, int batch, int first_line,
                              BlockRange blocks, int count = kMostLines, Pairing pairing = {})
        : is_whole_(count * kLanes == 32 * kCopies),
          copies_(ceil_div(count * kLanes - lane_index(), 32)) {
        const auto index_of = [&](int line) {
            return min(pairing.line_of(line), scales.lines - 1) >> scales.line_shift;
        };
        const int word = blocks.first * kWords + lane_index() % kLanes * kWidth;
        words_left_ = scales.words_per_line - word;
        from_ = static_cast<const uint32_t*>(scales.words.data) +
                scales.words.offset(batch, index_of(first_line), word);
        step_ = blocks.step * kWords * scales.words.col_stride;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
            const int line = first_line + (32 * i + lane_index()) / kLanes * kLineStep;
            offsets_[i] = (index_of(line) - index_of(first_line)) * int(scales.words.row_stride);
        }
        pin(offsets_);  // or the compiler puts this off until the first copy
    }

    // By a whole warp. Only the last stage of a line of several lanes can run out of words.
    HOPPER_DEVICE void copy_next(uint32_t to) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i)
            if (is_whole_ || i < copies_)
                copy_words_async<kWidth>(to + (32 * i + lane_index()) * 4 * kWidth,
                                         from_ + offsets_[i], kLanes == 1 || words_left_ > 0);
        from_ += step_, words_left_ -= kWords;
    }

  private:
    const bool is_whole_;
    const uint32_t* from_;
    int step_, words_left_, copies_;
    uint32_t offsets_[kCopies];
};

// `copy` takes the address of a stage's scales.
template <typename Copy>
HOPPER_DEVICE void load_scales(Ring& ring, uint32_t first_stage, int stage_bytes, int k_blocks,
                               Copy copy) {
#pragma unroll 1
    for (int left = k_blocks; left > 0; --left, ring.advance()) {
        ring.wait_for_space();
        copy(first_stage + ring.stage * stage_bytes);
        barrier_arrive_after_copies(ring.full());
    }
}

// By one thread.
HOPPER_DEVICE void prefetch_maps(const SourceMaps& maps, const Source& source) {
    prefetch_map(maps.whole);
    if (source.edge_lines) prefetch_map(maps.edge);
}

}  // namespace hopper
