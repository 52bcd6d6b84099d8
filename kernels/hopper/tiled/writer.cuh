// Takes a warp's part of a tile from its registers to D.
//
// A result goes a slab at a time through a buffer in shared memory, and out by TMA or by
// plain stores. As many slabs as there are registers for are packed and left pending, so that the
// next tile's multiplies start at once; behind those, one slab leaves in each k-block. Warps wait
// for each other only where D is contiguous along X, and a line of a slab needs all four.
#pragma once

#include "slab.cuh"

namespace hopper {

template <typename Layout>
class TileWriter {
    static constexpr int kCols = Layout::kWrittenCols, kStrips = Layout::kStrips;
    static constexpr int kSummedCols = Layout::kSummedCols, kSumsPerCol = Layout::kSumsPerCol;
    static constexpr int kHalves = 2 / Layout::kSumsPerRow;  // of eight rows, that a warp writes
    static constexpr int kStore = Layout::kForm.store, kFormat = Layout::kForm.epilogue.d_format;
    static constexpr int kBuffers = Layout::kBuffers, kWidth = Layout::kForm.slab_cols();
    static constexpr int kAcross = ceil_div(kCols, kWidth), kSlabs = kStrips * kAcross;
    static constexpr int kLastCols = kCols - (kAcross - 1) * kWidth;
    static constexpr int kDeferred = Layout::kForm.deferred_slabs(), kAtOnce = kSlabs - kDeferred;
    static constexpr bool kTransposes = kStore == kColsByTma, kInSectors = kStore == kRowsInSectors;
    // TMA clips at the matrix's edges, but knows nothing of groups.
    static constexpr bool kAllByTma = kStore <= kColsByTma && !Layout::kGrouped;
    using Slab = SlabOf<Layout>;
    using TileFinisher = Finisher<Layout, kSummedCols, kStrips, Layout::kXRun, Layout::kYRun>;

  public:
    using Value = typename TileFinisher::Value;

    HOPPER_DEVICE TileWriter(const TiledParams& params, uint32_t tray, int warp)
        : params_(params), finisher_(params.epilogue), tray_(tray), warp_(warp) {}

    HOPPER_DEVICE void prefetch(const Place& place) const { finisher_.prefetch(place); }

    // All that needs no sums. Nothing may be pending.
    HOPPER_DEVICE void aim_at(const Place& place) { place_ = place, finisher_.load(place); }

    HOPPER_DEVICE void take(Value (&sums)[kStrips * kSummedCols / 2]) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
            Value* values = finished(sums, slab);
            if constexpr (kStore == kFromRegisters) {
                store_from_registers(values, slab);
            } else if (slab < kAtOnce) {
                uint32_t words[Slab::kWords];
                Slab::hold(words, values, width_of(slab));
                write_slab(words, slab);
            } else {
                Slab::hold(packed_[slab - kAtOnce], values, width_of(slab));
            }
        }
        next_slab_ = kAtOnce;
        __syncwarp();  // or the compiler takes the caller's loop for divergent
    }

    // A step short enough to hide behind one k-block. Returns whether more remain.
    HOPPER_DEVICE bool write_some() {
        if constexpr (kDeferred > 0) {
            if (!halves_to_copy_) {
                if (next_slab_ == kSlabs) return false;
                claim_buffer();
#pragma unroll
                for (int slab = kAtOnce; slab < kSlabs; ++slab)
                    if (slab == next_slab_) fill_buffer(packed_[slab - kAtOnce], slab);
                send_buffer(next_slab_++);
            }
            if (kInSectors && halves_to_copy_) copy_half();
        }
        return kDeferred > 0 && (next_slab_ < kSlabs || halves_to_copy_);
    }

    HOPPER_DEVICE void flush() {
#pragma unroll 1
        while (write_some()) continue;
    }

    // After the last tile. No multiplies hide this, so it is straight-line code where it can be.
    HOPPER_DEVICE void finish() {
        if constexpr (kAllByTma && kDeferred > 0) {
            if (next_slab_ == kAtOnce) {
#pragma unroll
                for (int slab = kAtOnce; slab < kSlabs; ++slab)
                    write_slab(packed_[slab - kAtOnce], slab);
                next_slab_ = kSlabs;
            }
        }
        flush();
        wait_for_stores<0>();
    }

    // One part of a promoting loop's totals, with a single fence if the buffers hold it all.
    template <int kPart>
    HOPPER_DEVICE void write_and_clear(float (&totals)[kSummedCols / 2]) {
        constexpr int kCount = kSlabs / Layout::kParts, kFirst = kPart * kCount;
        constexpr bool kTogether = kCount <= kBuffers;
        if (kTogether) wait_for_stores<0>(), sync_writers();
#pragma unroll
        for (int slab = kFirst; slab < kFirst + kCount; ++slab) {
            uint32_t words[Slab::kWords];
            Slab::hold(words, finished(totals, slab), width_of(slab));
            if (kTogether)
                buffer_index_ = slab - kFirst, fill_buffer(words, slab);
            else
                write_slab(words, slab);
        }
        if (kTogether) {
            fence_for_tma();
            sync_writers();
            if (is_sender()) {
#pragma unroll
                for (int i = 0; i < kCount; ++i) store_by_tma(kFirst + i, buffer_at(i));
                commit_stores();
            }
            __syncwarp();
        }
        constexpr int kPartSums = kSummedCols / 2 / Layout::kParts;
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) totals[kPart * kPartSums + i] = 0;
    }

  private:
    static HOPPER_DEVICE int width_of(int slab) {
        return slab % kAcross == kAcross - 1 ? kLastCols : kWidth;
    }
    HOPPER_DEVICE int row_of(int slab) const {
        return place_.row + uint32_t(slab) / kAcross * (32 * kHalves);
    }
    HOPPER_DEVICE int col_of(int slab) const {
        return place_.col + uint32_t(slab) % kAcross * kWidth;
    }

    HOPPER_DEVICE Value* finished(Value* sums, int slab) const {
        constexpr int kSlabSums = kWidth * kSumsPerCol;  // in a row
        const int strip = slab / kAcross, first_col = slab % kAcross * kSlabSums;
        Value* values = sums + (strip * kSummedCols + first_col) / 2;
        finisher_.template apply<kSlabSums>(values, strip, first_col, width_of(slab) * kSumsPerCol);
        return values;
    }

    HOPPER_DEVICE void store_from_registers(const Value* values, int slab) const {
        const View& d = params_.epilogue.d;
        const int col = col_of(slab) + col_of_sum(0), cols_left = params_.epilogue.cols - col;
        const bool in_pairs = bits_of(kFormat) == 32 && d.col_stride == 1 &&
                              (d.row_stride | d.batch_stride | params_.epilogue.cols) % 2 == 0;
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
            const int row = row_of(slab) + row_of_sum(2 * half);
            const int limit = row < place_.row_end ? cols_left : 0;
            const int64_t first = d.offset(place_.batch, row, col);
            if (in_pairs) {
                uint2* to = reinterpret_cast<uint2*>(static_cast<uint32_t*>(d.data) + first);
#pragma unroll
                for (int step = 0; step < kSlabCols; step += 8) {
                    const Value* pair = values + step / 2 + 2 * half;
                    if (step < width_of(slab))
                        store_global_if(step < limit, to + step / 2,
                                        {as_word(pair[0]), as_word(pair[1])});
                }
                continue;
            }
#pragma unroll
            for (int i = 0; i < kSlabCols / 4; ++i) {
                const int step = i / 2 * 8 + i % 2;
                if (step >= width_of(slab) || step >= limit) continue;
                const Value value = values[i / 2 * 4 + 2 * half + i % 2];
                if constexpr (bits_of(kFormat) == 32)
                    static_cast<Value*>(d.data)[first + step * d.col_stride] = value;
                else
                    static_cast<uint16_t*>(d.data)[first + step * d.col_stride] =
                        pack<kFormat>(value, 0);
            }
        }
    }

    HOPPER_DEVICE void write_slab(const uint32_t* words, int slab) {
        if (Layout::kOneTile && slab < kBuffers)
            buffer_index_ = slab;
        else
            claim_buffer();
        fill_buffer(words, slab);
        send_buffer(slab);
#pragma unroll 1
        while (kInSectors && halves_to_copy_) copy_half();
    }

    // A warp has a quarter of each of its warpgroup's buffers, unless they store together.
    HOPPER_DEVICE uint32_t buffer_at(int index) const {
        return tray_ + index * kBoxBytes + (kTransposes ? 0 : warp_ % 4 * (kBoxBytes / 4));
    }
    HOPPER_DEVICE uint32_t buffer() const { return buffer_at(buffer_index_); }

    HOPPER_DEVICE void sync_writers() const {
        if constexpr (kTransposes)
            sync_at(kStoreBarrier + warp_ / 4, 128);
        else
            __syncwarp();
    }
    HOPPER_DEVICE bool is_sender() const { return (!kTransposes || warp_ % 4 == 0) && elect_one(); }

    // The sender commits one group of stores for every slab, so the oldest is this buffer's.
    HOPPER_DEVICE void claim_buffer() {
        buffer_index_ = buffer_index_ + 1 >= kBuffers ? 0 : buffer_index_ + 1;
        wait_for_stores<most(kBuffers, 1) - 1>();
        sync_writers();
    }

    HOPPER_DEVICE void fill_buffer(const uint32_t* words, int slab) {
        Slab::fill(buffer(), words, width_of(slab), warp_);
    }

    HOPPER_DEVICE void store_by_tma(int slab, uint32_t from) const {
        constexpr int kBytes = bits_of(kFormat) / 8;
        const CUtensorMap& map = params_.d_maps[width_of(slab) < kWidth];
        const int row = row_of(slab), col = col_of(slab);
        tma_store(map, {kBytes * (kTransposes ? row : col), kTransposes ? col : row, place_.batch},
                  from);
        if constexpr (kTransposes && kBytes == 4)
            tma_store(map, {kBytes * row + kBlockBytes, col, place_.batch}, from + kBoxBytes / 2);
    }

    HOPPER_DEVICE void send_buffer(int slab) {
        const bool by_tma = kAllByTma || (!kInSectors && row_of(slab) + 16 <= place_.row_end);
        if (by_tma) fence_for_tma();
        sync_writers();
        if (kInSectors && col_of(slab) + kSlabCols <= params_.epilogue.cols)
            start_copying(slab);
        else if (!by_tma && !kInSectors)
            copy_chunks(slab), __syncwarp();
        else if (!by_tma)
            copy_elements(slab), __syncwarp();
        if (!kInSectors && is_sender()) {
            if (by_tma) store_by_tma(slab, buffer());
            commit_stores();
        }
        __syncwarp();
    }

    HOPPER_DEVICE void start_copying(int slab) {
        halves_to_copy_ = 2, copied_row_ = row_of(slab), copied_col_ = col_of(slab);
        joins_previous_ = slab % kAcross > 0;
        joins_next_ =
            slab % kAcross < kAcross - 1 && copied_col_ + 2 * kSlabCols <= params_.epilogue.cols;
    }

    // For rows that start at any address. Writing part of a 32-byte sector costs L2 several times
    // as much as writing all of it. So eight lanes write a row's four sectors from the one in which
    // the slab starts, and take the elements that precede the slab from the previous buffer.
    HOPPER_DEVICE void copy_half() {
        const View& d = params_.epilogue.d;
        const int eighth = lane_index() % 8;
        const uint32_t previous = buffer_at((buffer_index_ + kBuffers - 1) % kBuffers);
        --halves_to_copy_;
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const int row = halves_to_copy_ * 8 + pass * 4 + lane_index() / 8;
            uint16_t* to = static_cast<uint16_t*>(d.data) +
                           (d.offset(place_.batch, copied_row_ + row, 0) + copied_col_);
            const int lead = uint32_t(reinterpret_cast<uintptr_t>(to)) / 2 % 16,
                      first = 8 * eighth - lead;
            const uint32_t line = swizzled(row, 0);
            uint32_t words[5];
#pragma unroll
            for (int i = 0; i < 5; ++i) {
                const int word = (first >> 1) + i;
                words[i] = shared_at<uint32_t>((word < 0 ? previous : buffer()) +
                                               (line ^ (word & 31) * 4));
            }
            const auto pair = [&](int i) {
                return __funnelshift_r(words[i], words[i + 1], 16 * lead);
            };
            const bool inside = copied_row_ + row < place_.row_end;
            if (inside && (joins_previous_ || eighth >= 2))
                __stwb(reinterpret_cast<uint4*>(to + first), {pair(0), pair(1), pair(2), pair(3)});

            const auto copy_ends = [&](int begin, int end) {
#pragma unroll
                for (int i = 0; i < 2; ++i)
                    if (const int col = begin + 8 * i + eighth; inside && col < end)
                        to[col] = shared_at<uint16_t>(buffer() + (line ^ col * 2));
            };
            if (!joins_previous_) copy_ends(0, 16 - lead);
            if (!joins_next_) copy_ends(kSlabCols - lead, kSlabCols);
        }
        __syncwarp();
    }

    // For aligned rows, where a group ends among them.
    HOPPER_DEVICE void copy_chunks(int slab) const {
        const View& d = params_.epilogue.d;
        const int chunk = lane_index() % 8, col = col_of(slab) + 8 * chunk;
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const int line = 4 * pass + lane_index() / 8, row = row_of(slab) + line;
            const uint4 pairs = shared_at<uint4>(buffer() + swizzled(line, chunk));
            if (row < place_.row_end && col < params_.epilogue.cols)
                __stwb(reinterpret_cast<uint4*>(static_cast<uint16_t*>(d.data) +
                                                (d.offset(0, row, 0) + col)),
                       pairs);
        }
    }

    // For the slab in which unaligned rows end.
    HOPPER_DEVICE void copy_elements(int slab) const {
        const View& d = params_.epilogue.d;
        const int rows = min(place_.row_end - row_of(slab), 16);
        if (col_of(slab) >= params_.epilogue.cols) return;
#pragma unroll 4
        for (int index = 0; index < rows * kSlabCols; index += 32) {
            const int row = index / kSlabCols, across = index % kSlabCols + lane_index();
            const int col = col_of(slab) + across;
            if (col < params_.epilogue.cols)
                static_cast<uint16_t*>(
                    d.data)[d.offset(place_.batch, row_of(slab) + row, 0) + col] =
                    shared_at<uint16_t>(buffer() + (swizzled(row, 0) ^ across * 2));
        }
    }

    const TiledParams& params_;
    TileFinisher finisher_;
    const uint32_t tray_;
    const int warp_;
    Place place_;
    int buffer_index_ = 0, next_slab_ = kSlabs;
    int halves_to_copy_ = 0, copied_row_, copied_col_;  // of the slab in the buffer
    bool joins_previous_, joins_next_;
    uint32_t packed_[most(kDeferred, 1)][Slab::kWords];
};

}  // namespace hopper
