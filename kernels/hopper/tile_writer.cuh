// Takes one warp's 16 rows of a tile from fp32 registers to D. Warps never wait for each other.
//
// A 16-bit result is packed into half as many registers and left pending, so that the next tile's
// multiplies start at once. Behind them, one slab a k-block goes through a swizzled buffer in
// shared memory and out by TMA, or by plain stores where TMA's alignment or clipping does not fit.
#pragma once

#include "epilogue.cuh"
#include "scheduler.cuh"

namespace hopper {

constexpr int kSlabBytes = 16 * kSlabCols * 2;
constexpr int kSlabSums = kSlabCols / 2;

// A lane's share of the scales and the bias along a tile's edges: its two rows, and every 32nd
// column. A bias along rows takes the first two places.
template <int kCols>
struct TileVectors {
    float row_scales[2], col_scales[kCols / 32], bias[kCols / 32];
};

template <int kCols, int kBuffers, bool kBare>
class TileWriter {
    static constexpr int kSums = kCols / 2, kSlabs = kCols / kSlabCols;

  public:
    HOPPER_DEVICE TileWriter(const TiledParams& params, uint32_t staging)
        : params_(params), epilogue_(params.epilogue), staging_(staging) {}

    // As a tile starts, so that `aim_at` need not wait for memory.
    HOPPER_DEVICE void prefetch_bias(const Tile& tile) const {
        const View& bias = epilogue_.bias;
        if (kBare || !bias.present() || bias.row_stride) return;
        const int col = min(tile.col + lane_index() * (kCols / 32), epilogue_.cols - 1);
        prefetch_to_l1(static_cast<uint8_t*>(bias.data) + col * (bits_of(bias.format) / 8));
    }

    // All that needs no sums. Nothing may be pending.
    HOPPER_DEVICE void aim_at(const Tile& tile, int warp, TileVectors<kCols>& vectors) {
        row_ = tile.row + warp * 16, col_ = tile.col;
        row_end_ = tile.row_end, batch_ = tile.batch;
        const int slabs_inside = min(ceil_div(uint32_t(epilogue_.cols - col_), kSlabCols), kSlabs);
        pending_ = row_ < row_end_ ? (1 << slabs_inside) - 1 : 0;
        vectors = {};
        if (!kBare && __builtin_expect(!params_.only_rounds, 0))
            load_vectors(vectors, tile.y_batch);
    }

    // `slabs` has a bit for each slab that this warp is to write.
    HOPPER_DEVICE void take(float (&sums)[kSums], uint32_t slabs, float alpha,
                            const TileVectors<kCols>& vectors) {
        pending_ &= slabs;
        if (!kBare && __builtin_expect(!params_.only_rounds, 0)) {
            apply_vectors(sums, alpha, vectors);
            if (epilogue_.c.present() || epilogue_.activation != GEMM_IDENTITY ||
                epilogue_.d.format == GEMM_FP32)
                write_now(sums);
        }
        if (epilogue_.d.format == GEMM_BF16)
            pack_all<GEMM_BF16>(packed_, sums);
        else
            pack_all<GEMM_FP16>(packed_, sums);
    }

    // A step short enough to hide behind one k-block. Returns whether more remain.
    HOPPER_DEVICE bool write_some() {
        if (kBare || !halves_to_copy_) {
            if (!pending_) return false;
            const int slab = pop_slab();
            claim_buffer();
#pragma unroll
            for (int each = 0; each < kSlabs; ++each)
                if (each == slab) fill_buffer(packed_ + each * kSlabSums / 2);
            send_buffer(slab);
        }
        if (!kBare && halves_to_copy_) copy_half();
        return pending_ || (!kBare && halves_to_copy_);
    }

    HOPPER_DEVICE void flush() {
#pragma unroll 1
        while (write_some()) continue;
    }

    // Like `flush`, but in straight-line code, for when no multiplies hide it.
    HOPPER_DEVICE void write_all() {
        if (__builtin_expect(pending_ != (1 << kSlabs) - 1 || !suits_tma(col_ + kCols - kSlabCols),
                             0))
            return flush();
        pending_ = 0;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
            claim_buffer();
            fill_buffer(packed_ + slab * kSlabSums / 2);
            fence_for_tma();
            __syncwarp();
            if (elect_one()) store_by_tma(col_ + slab * kSlabCols), commit_stores();
        }
        __syncwarp();  // or the compiler takes the caller's loop for divergent
    }

  private:
    template <int kFormat, int kPairs>
    static HOPPER_DEVICE void pack_all(uint32_t (&pairs)[kPairs], const float* sums) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) pairs[i] = pack<kFormat>(sums[2 * i], sums[2 * i + 1]);
    }

    HOPPER_DEVICE int pop_slab() {
        const int slab = __ffs(pending_) - 1;
        pending_ &= pending_ - 1;
        return slab;
    }

    // Of sum `i`, clamped for reading.
    HOPPER_DEVICE int row_of(int i) const {
        return min(row_ + lane_index() / 4 + i / 2 % 2 * 8, row_end_ - 1);
    }
    static HOPPER_DEVICE int col_in_tile(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

    HOPPER_DEVICE void load_vectors(TileVectors<kCols>& vectors, int y_batch) const {
        const View &x_scales = epilogue_.x_line_scales, &y_scales = epilogue_.y_line_scales;
        const View& bias = epilogue_.bias;
        const auto col_of = [&](int i) {
            return min(col_ + i * 32 + lane_index(), epilogue_.cols - 1);
        };
        if (x_scales.present())
            gather(vectors.row_scales, x_scales,
                   [&](int i) { return x_scales.offset(batch_, row_of(2 * i), 0); });
        if (y_scales.present())
            gather(vectors.col_scales, y_scales,
                   [&](int i) { return y_scales.offset(y_batch, col_of(i), 0); });
        if (bias.present())
            gather(vectors.bias, bias,
                   [&](int i) { return bias.row_stride ? row_of(2 * i) : col_of(i); });
    }

    // Calls use(i, value) for every sum, with its column's value.
    template <typename Use>
    static HOPPER_DEVICE void with_columns(const float (&values)[kCols / 32], Use use) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
            if (i / 2 % 2) continue;
            const float value = __shfl_sync(~0u, values[i / 16], col_in_tile(i % 16));
            use(i, value), use(i + 2, value);
        }
    }

    HOPPER_DEVICE void apply_vectors(float (&sums)[kSums], float alpha,
                                     const TileVectors<kCols>& vectors) const {
        float factors[2] = {alpha, alpha};
        const bool scales_rows = epilogue_.x_line_scales.present();
        if (scales_rows) factors[0] *= vectors.row_scales[0], factors[1] *= vectors.row_scales[1];
        if (epilogue_.y_line_scales.present()) {
            with_columns(vectors.col_scales,
                         [&](int i, float scale) { sums[i] *= factors[i / 2 % 2] * scale; });
        } else if (scales_rows || alpha != 1) {
#pragma unroll
            for (int i = 0; i < kSums; ++i) sums[i] *= factors[i / 2 % 2];
        }

        if (!epilogue_.bias.present()) return;
        if (epilogue_.bias.row_stride == 0) {
            with_columns(vectors.bias, [&](int i, float value) { sums[i] += value; });
        } else {
#pragma unroll
            for (int i = 0; i < kSums; ++i) sums[i] += vectors.bias[i / 2 % 2];
        }
    }

    // The longer epilogues run a slab at a time, so that their code exists once.
    HOPPER_DEVICE void write_now(const float (&sums)[kSums]) {
#pragma unroll 1
        while (pending_) {
            const int slab = pop_slab();
            float values[kSlabSums];
#pragma unroll
            for (int i = 0; i < kSums; ++i)
                if (i < kSlabSums || i / kSlabSums == slab) values[i % kSlabSums] = sums[i];
            if (epilogue_.c.present()) add_c(values, col_ + slab * kSlabCols);
            if (epilogue_.activation == GEMM_RELU) {
#pragma unroll
                for (float& value : values) value = relu(value);
            } else if (epilogue_.activation == GEMM_GELU) {
#pragma unroll
                for (float& value : values) value = gelu(value);
            }
            if (epilogue_.d.format == GEMM_FP32) {
                store_fp32(values, col_ + slab * kSlabCols);
                continue;
            }
            uint32_t pairs[kSlabSums / 2];
            if (epilogue_.d.format == GEMM_BF16)
                pack_all<GEMM_BF16>(pairs, values);
            else
                pack_all<GEMM_FP16>(pairs, values);
            claim_buffer();
            fill_buffer(pairs);
            send_buffer(slab);
#pragma unroll 1
            while (halves_to_copy_) copy_half();
        }
    }

    HOPPER_DEVICE void add_c(float (&values)[kSlabSums], int col) {
        const View& c = epilogue_.c;
#pragma unroll
        for (int first = 0; first < kSlabSums; first += 16) {
            float terms[16];
            gather(terms, c, [&](int i) {
                return c.offset(batch_, row_of(i),
                                min(col + col_in_tile(first + i), epilogue_.cols - 1));
            });
#pragma unroll
            for (int i = 0; i < 16; ++i) values[first + i] += epilogue_.beta * terms[i];
        }
    }

    // Four lanes' pairs fill a 32-byte sector, so fp32 needs no staging.
    HOPPER_DEVICE void store_fp32(const float (&values)[kSlabSums], int col) {
        const View& d = epilogue_.d;
        const bool in_pairs = d.col_stride == 1 && (d.row_stride | d.batch_stride) % 2 == 0 &&
                              col + kSlabCols <= epilogue_.cols;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = row_ + lane_index() / 4 + half * 8, first = col + col_in_tile(0);
            if (row >= row_end_) continue;
            float* to = static_cast<float*>(d.data) + d.offset(batch_, row, first);
#pragma unroll
            for (int step = 0; step < kSlabCols; step += 8) {
                const float* pair = values + step / 2 + half * 2;
                if (in_pairs) {
                    __stwb(reinterpret_cast<float2*>(to + step), {pair[0], pair[1]});
                } else {
                    if (first + step < epilogue_.cols) to[step * d.col_stride] = pair[0];
                    if (first + step + 1 < epilogue_.cols) to[(step + 1) * d.col_stride] = pair[1];
                }
            }
        }
    }

    HOPPER_DEVICE uint32_t buffer() const { return staging_ + buffer_index_ * kSlabBytes; }

    // The elected lane commits one group for every slab, so the oldest group is this buffer's.
    HOPPER_DEVICE void claim_buffer() {
        buffer_index_ = (buffer_index_ + 1) % kBuffers;
        wait_for_stores<kBuffers - 1>();
        __syncwarp();
    }

    HOPPER_DEVICE void fill_buffer(const uint32_t* pairs) {
        const uint32_t first = buffer() + swizzled(lane_index() % 16, lane_index() / 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) store_matrices(first ^ i * 32, pairs + 4 * i);
    }

    // TMA clips at the matrix's last row, but knows nothing of groups.
    HOPPER_DEVICE bool suits_tma(int col) const {
        if (kBare) return true;
        return params_.d_has_map & (row_ + 16 <= row_end_ | row_end_ == epilogue_.rows) &
               (col + kSlabCols <= epilogue_.cols | epilogue_.cols % 8 == 0);
    }

    HOPPER_DEVICE void store_by_tma(int col) const {
        tma_store(params_.d_map, {col * 2, row_, batch_}, buffer());
    }

    HOPPER_DEVICE void send_buffer(int slab) {
        const int col = col_ + slab * kSlabCols;
        const bool by_tma = suits_tma(col);
        if (by_tma) fence_for_tma();
        __syncwarp();
        if (!by_tma && epilogue_.d.col_stride == 1 && col + kSlabCols <= epilogue_.cols)
            start_copying(slab);
        else if (!by_tma)
            copy_elements(col);
        __syncwarp();
        if (elect_one()) {
            if (by_tma) store_by_tma(col);
            commit_stores();
        }
        __syncwarp();
    }

    HOPPER_DEVICE void start_copying(int slab) {
        halves_to_copy_ = 2, copied_col_ = col_ + slab * kSlabCols;
        joins_previous_ = joins_next_;
        joins_next_ = pending_ >> (slab + 1) & 1 && copied_col_ + 2 * kSlabCols <= epilogue_.cols;
    }

    // For rows that start at any address. Writing part of a 32-byte sector costs L2 several times
    // as much as writing all of it. So eight lanes write a row's four sectors from the one in which
    // the slab starts, and take the elements that precede the slab from the previous buffer.
    HOPPER_DEVICE void copy_half() {
        const View& d = epilogue_.d;
        const int place = lane_index() % 8;
        const uint32_t previous = staging_ + (buffer_index_ + kBuffers - 1) % kBuffers * kSlabBytes;
        --halves_to_copy_;
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const int row = halves_to_copy_ * 8 + pass * 4 + lane_index() / 8;
            uint16_t* to =
                static_cast<uint16_t*>(d.data) + (d.offset(batch_, row_ + row, 0) + copied_col_);
            const int lead = uint32_t(reinterpret_cast<uintptr_t>(to)) / 2 % 16,
                      first = 8 * place - lead;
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
            const bool inside = row_ + row < row_end_;
            if (inside && (joins_previous_ || place >= 2))
                __stwb(reinterpret_cast<uint4*>(to + first), {pair(0), pair(1), pair(2), pair(3)});

            const auto copy_ends = [&](int begin, int end) {
#pragma unroll
                for (int i = 0; i < 2; ++i)
                    if (const int col = begin + 8 * i + place; inside && col < end)
                        to[col] = shared_at<uint16_t>(buffer() + (line ^ col * 2));
            };
            if (!joins_previous_) copy_ends(0, 16 - lead);
            if (!joins_next_) copy_ends(kSlabCols - lead, kSlabCols);
        }
        __syncwarp();
    }

    HOPPER_DEVICE void copy_elements(int col) const {
        const View& d = epilogue_.d;
#pragma unroll 2
        for (int index = lane_index(); index < 16 * kSlabCols; index += 32) {
            // Lanes lie along whichever side of D is contiguous.
            const int row = d.col_stride == 1 ? index / kSlabCols : index % 16;
            const int across = d.col_stride == 1 ? index % kSlabCols : index / 16;
            if (row_ + row < row_end_ && col + across < epilogue_.cols)
                static_cast<uint16_t*>(d.data)[d.offset(batch_, row_ + row, col + across)] =
                    shared_at<uint16_t>(buffer() + (swizzled(row, 0) ^ across * 2));
        }
    }

    const TiledParams& params_;
    const Epilogue& epilogue_;
    const uint32_t staging_;
    uint32_t buffer_index_ = 0;
    uint32_t pending_ = 0;
    int halves_to_copy_ = 0, copied_col_;  // of the slab in the buffer
    bool joins_previous_ = false, joins_next_ = false;
    int row_, col_, row_end_, batch_;
    uint32_t packed_[kSums / 2];
};

}  // namespace hopper
