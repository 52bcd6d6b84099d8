// Adds up the partial sums of a skinny tile and writes them to D.
//
// The warps that hold the same 16 rows form a *team*: one or two in each block of the cluster.
// Their sums are dealt out in *pieces* of 16 x 8. Each warp sends the pieces that are not its own
// to their owners' inboxes in shared memory, and adds what it receives in a fixed order.
// With SwiGLU a piece's upper eight rows are gates, and it makes 8 x 8 of D.
#pragma once

#include "../device/finisher.cuh"
#include "../device/microscaling.cuh"
#include "params.h"

namespace hopper {

struct SkinnyTile {
    int row, col, batch, part, k_begin, k_end;

    HOPPER_DEVICE explicit SkinnyTile(const SkinnyParams& params) {
        part = params.split.remainder(blockIdx.x);
        const int tile = params.split.quotient(blockIdx.x), strip = params.col_tiles.quotient(tile);
        col = params.col_tiles.remainder(tile) * params.cols;
        row = params.row_tiles.remainder(strip) * params.rows;
        batch = params.row_tiles.quotient(strip);
        k_begin = params.split.quotient(params.k_blocks * part);
        k_end = params.split.quotient(params.k_blocks * (part + 1));
    }
};

template <typename Layout>
class SkinnyWriter {
    static constexpr int kCols = Layout::kCols;
    static constexpr bool kDecodes = Layout::kSummation == kDecoded;
    static constexpr int kPieces = kCols / 8;
    static constexpr bool kPaired = Layout::kRun > 0;

  public:
    // Before the block's first barrier.
    static HOPPER_DEVICE void init_inbox(const SkinnyParams& params, int warp) {
        if (params.split.value > 1 && elect_one()) {
            barrier_init(barrier_of(params, warp), 1);
            fence_barrier_init();
        }
    }

    // Works out every address while the first loads are on their way.
    HOPPER_DEVICE SkinnyWriter(const SkinnyParams& params, const SkinnyTile& tile, int warp)
        : params_(params), tile_(tile), warp_(warp), finisher_(params.epilogue) {
        const bool alternates = params.sharing == Sharing::kBlocks,
                   clustered = params.split.value > 1;
        const int lane = lane_index();
        member_ = alternates ? 2 * tile.part + warp / 4 : tile.part;
        const int group = warp / 4;
        row_ = tile.row + (params.sharing == Sharing::kRows ? group * params.group_rows : 0) +
               warp % 4 * 16;
        col_ = tile.col + (params.sharing == Sharing::kCols ? group * kCols : 0);
        rows_ = min(params.group_rows - warp % 4 * 16, params.epilogue.rows - row_);
        if constexpr (kPaired) {  // from here on, rows of D
            rows_ = min(params.group_rows - warp % 4 * 16, tile.row + params.rows - row_) / 2;
            row_ /= 2;
            rows_ = min(rows_, params.epilogue.rows - row_);
        }

        // Lane j looks after piece j.
        const int owner = params.team.remainder(lane);
        const int owner_warp = alternates ? warp % 4 + owner % 2 * 4 : warp;
        const bool is_piece = lane < kPieces && rows_ > 0 && col_ + 8 * lane < params.epilogue.cols;
        owned_ = __ballot_sync(~0u, is_piece && owner == member_);
        sent_ = __ballot_sync(~0u, is_piece && owner != member_);
        destination_ = inbox_of(owner_warp) + (lane - owner + member_) * kPieceBytes;
        if (clustered) {
            const int rank = alternates ? owner / 2 : owner;
            destination_ = in_block(destination_, rank);
            destination_barrier_ = in_block(barrier_of(params, owner_warp), rank);
            if (elect_one())
                barrier_arrive_expecting(barrier_of(params, warp),
                                         __popc(owned_) * (params.team.value - 1) * kPieceBytes);
        }

        if constexpr (!Layout::kStoresQuads) return;
        finisher_.load({row_, col_, params.epilogue.rows, tile.batch, tile.batch});
        const View& d = params.epilogue.d;
        const int quad_row = kPaired ? lane % 4 * 2 : lane % 2 * 8 + lane % 4 / 2 * 4;
        quad_ =
            static_cast<uint16_t*>(d.data) + d.offset(tile.batch, row_ + quad_row, col_ + lane / 4);
        const int cols_left = quad_row < rows_ ? params.epilogue.cols - col_ - lane / 4 : 0;
        stored_ = owned_ & (1 << min(max(cols_left + 7, 0) / 8, kPieces)) - 1;
    }

    // Nothing hides this or the write, so each step is done for all pieces before the next begins.
    HOPPER_DEVICE void add_up(float (&sums)[kCols / 2]) const {
        if (params_.team.value == 1) return;
        const auto values_of = [&](int piece) {
            return float4{sums[4 * piece], sums[4 * piece + 1], sums[4 * piece + 2],
                          sums[4 * piece + 3]};
        };
        uint32_t to[kPieces];
        for_each_piece([&](int piece) {
            to[piece] = __shfl_sync(~0u, destination_, piece) + lane_index() * 16;
        });
        if (params_.split.value > 1) {
            uint32_t barriers[kPieces];
            for_each_piece([&](int piece) {
                barriers[piece] = __shfl_sync(~0u, destination_barrier_, piece);
            });
            for_each_piece([&](int piece) {
                send_if(sent_ >> piece & 1, to[piece], values_of(piece), barriers[piece]);
            });
            barrier_wait_for_cluster(barrier_of(params_, warp_));
        } else {
            for_each_piece([&](int piece) {
                store_shared_if(sent_ >> piece & 1, to[piece], values_of(piece));
            });
            sync_at(kTeamBarrier + warp_ % 4, 64);
        }
#pragma unroll 1
        for (int other = 0; other < params_.team.value - 1; ++other) {
            const uint32_t from =
                own_slots() + (other + (other >= member_) - member_) * kPieceBytes;
            for_each_piece([&](int piece) {
                const float4 terms =
                    load_shared_if(owned_ >> piece & 1, from + piece * kPieceBytes);
                float* sum = sums + 4 * piece;
                sum[0] += terms.x, sum[1] += terms.y, sum[2] += terms.z, sum[3] += terms.w;
            });
        }
    }

    HOPPER_DEVICE void write(float (&sums)[kCols / 2]) const {
        bool in_quads = Layout::kStoresQuads;
        if constexpr (kDecodes) {
            float probe = 0;  // lines past `rows_` hold whatever followed the tile
#pragma unroll
            for (int i = 0; i < kCols / 2; ++i)
                if (lane_index() / 4 + (kPaired ? 0 : i / 2 % 2 * 8) < rows_) probe += sums[i];
            in_quads &= __all_sync(~0u, isfinite(probe));
        }
        if (__builtin_expect(!in_quads, 0))
            write_elements(sums);
        else if constexpr (kPaired)
            write_pairs(sums);
        else
            write_quads(sums);
    }

  private:
    static HOPPER_DEVICE uint32_t barrier_of(const SkinnyParams& params, int warp) {
        return shared_base() + params.inbox_barriers_offset + 8 * warp;
    }
    HOPPER_DEVICE uint32_t inbox_of(int warp) const {
        return shared_base() + params_.inbox_offset + warp * params_.inbox_bytes;
    }

    // Piece j's copies lie side by side in the team's order, so the owner's own place is slot j.
    HOPPER_DEVICE uint32_t own_slots() const { return inbox_of(warp_) + lane_index() * 16; }

    template <typename Use>
    static HOPPER_DEVICE void for_each_piece(Use use) {
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) use(piece);
    }

    // Transposes each piece, so that a lane has four rows of one column: neighbours in D.
    HOPPER_DEVICE void write_quads(float (&sums)[kCols / 2]) const {
        constexpr int kFormat = Layout::kForm.epilogue.d_format;
        finisher_.template apply<kCols>(sums, 0, 0, kCols);
        const View& d = params_.epilogue.d;
        const bool is_odd = lane_index() % 2;
        uint32_t upper[kPieces], lower[kPieces], other[kPieces];
        for_each_piece([&](int piece) {
            const float* from = sums + 4 * piece;
            upper[piece] = transpose_8x8(pack<kFormat>(from[0], from[1]));
            lower[piece] = transpose_8x8(pack<kFormat>(from[2], from[3]));
        });
        for_each_piece([&](int piece) {
            other[piece] = __shfl_xor_sync(~0u, is_odd ? upper[piece] : lower[piece], 1);
        });
        uint16_t* to = quad_;
        for_each_piece([&](int piece) {
            store_global_if(
                stored_ >> piece & 1, to,
                {is_odd ? other[piece] : upper[piece], is_odd ? lower[piece] : other[piece]});
            to += 8 * d.col_stride;
        });
    }

    // The same for SwiGLU, whose pieces leave a lane two rows.
    HOPPER_DEVICE void write_pairs(float (&sums)[kCols / 2]) const {
        constexpr int kFormat = Layout::kForm.epilogue.d_format;
        finisher_.template apply<kCols>(sums, 0, 0, kCols);
        uint16_t* to = quad_;
        for_each_piece([&](int piece) {
            const float* from = sums + 4 * piece;
            store_word_if(stored_ >> piece & 1, to, transpose_8x8(pack<kFormat>(from[0], from[1])));
            to += 8 * params_.epilogue.d.col_stride;
        });
    }

    // Goes through shared memory, so that the long epilogue's code exists once.
    HOPPER_DEVICE void write_elements(const float (&sums)[kCols / 2]) const {
        const Epilogue& epilogue = params_.epilogue;
#pragma unroll
        for (int i = 0; i < kCols / 2; ++i)
            if (owned_ >> i / 4 & 1)
                shared_at<float>(own_slots() + i / 4 * kPieceBytes + i % 4 * 4) = sums[i];
#pragma unroll 1
        for (int i = 0; i < kCols / 2; ++i) {
            const int row_in_warp = lane_index() / 4 + i / 2 % 2 * 8, row = row_ + row_in_warp;
            const int col = col_ + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
            if (!(owned_ >> i / 4 & 1) || row_in_warp >= rows_ || col >= epilogue.cols) continue;
            if constexpr (!kPaired) {
                finish_element(epilogue, scaled_sum(i, row, col), tile_.batch, row, col);
            } else if (row_in_warp < kShortRun) {
                const auto value_of = [&](int sum, int line) {
                    return with_addends(epilogue, scaled_sum(sum, line, col), tile_.batch, line,
                                        col);
                };
                const float value = swiglu(value_of(i, row), value_of(i + 2, row + epilogue.rows));
                store_element(epilogue.d, value, tile_.batch, row, col);
            }
        }
    }

    // Sum `i` of this lane, from shared memory.
    HOPPER_DEVICE float scaled_sum(int i, int row, int col) const {
        const Epilogue& epilogue = params_.epilogue;
        const float sum = shared_at<float>(own_slots() + i / 4 * kPieceBytes + i % 4 * 4);
        float scale = finisher_.alpha();
        if (epilogue.x_line_scales.present())
            scale *= load_element(epilogue.x_line_scales, tile_.batch, row, 0);
        if (epilogue.y_line_scales.present())
            scale *= load_element(epilogue.y_line_scales, tile_.batch, col, 0);
        float value = sum * scale;
        if (kDecodes && !isfinite(sum))
            value = exact_product(params_.x_mx, params_.y_mx, tile_.batch, row, col) * scale;
        return value;
    }

    const SkinnyParams& params_;
    const SkinnyTile& tile_;
    const int warp_;
    Finisher<Layout, kCols, 1, Layout::kRun> finisher_;
    int member_, row_, rows_, col_;
    uint32_t owned_, sent_, stored_;  // pieces, a bit each; the last as this lane's quads
    uint32_t destination_, destination_barrier_;
    uint16_t* quad_;
};

}  // namespace hopper
