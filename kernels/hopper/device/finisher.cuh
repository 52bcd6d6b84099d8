// The epilogue's arithmetic on a warp's sums, in the registers where wgmma leaves them.
#pragma once

#include "epilogue.cuh"

namespace hopper {

// Sums are fp32, or for an integer D words that wrap around.
template <int kDFormat>
struct ValueOf {
    using Type = float;
};
template <>
struct ValueOf<GEMM_INT32> {
    using Type = uint32_t;
};

HOPPER_DEVICE uint32_t as_word(float value) { return __float_as_uint(value); }
HOPPER_DEVICE uint32_t as_word(uint32_t value) { return value; }

// Where a warp's sums belong: 16 rows from `row`, and again 64 lower for each further strip.
struct Place {
    int row, col;
    int row_end;         // of the matrix, or of a group's tile
    int batch, y_batch;  // they differ in a grouped GEMM
};

// Of a lane's sum `i`, within its strip's 16 rows.
HOPPER_DEVICE int row_of_sum(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
HOPPER_DEVICE int col_of_sum(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// Of the vectors along a tile's edges, a lane holds its two rows of each strip and every 32nd
// column. Reads past the matrix's edge are clamped to it.
//
// With SwiGLU the rows or the columns are dealt in runs (see Pairing). A Place then counts those of
// D, and all else counts sums.
template <typename Layout, int kCols, int kStrips, int kRowRun = 0, int kColRun = 0>
class Finisher {
    static constexpr EpilogueForm kSteps = Layout::kForm.epilogue;
    static constexpr int kCFormat = kSteps.c_format, kBiasFormat = kSteps.bias_format;
    static constexpr bool kRowBias = kBiasFormat && kSteps.bias_follows_rows;
    static constexpr bool kColBias = kBiasFormat && !kRowBias;
    static constexpr int kRowValues = 2 * kStrips, kColValues = ceil_div(kCols, 32);

  public:
    using Value = typename ValueOf<kSteps.d_format>::Type;

    HOPPER_DEVICE explicit Finisher(const Epilogue& epilogue) : epilogue_(epilogue) {
        if constexpr (kSteps.has_alpha) alpha_ = as_value(alpha_with_tensor_scales(epilogue));
    }

    HOPPER_DEVICE Value alpha() const { return alpha_; }

    // As a tile starts, so that `load` need not wait for memory.
    HOPPER_DEVICE void prefetch(const Place& place) const {
        if constexpr (kBiasFormat != GEMM_ABSENT) {
            const int index =
                kRowBias ? clamped_row(place, lane_index() / 16 % kStrips, lane_index() & kRowRun)
                         : clamped_col(place, 0, lane_index() * kColValues);
            prefetch_to_l1(static_cast<uint8_t*>(epilogue_.bias.data) +
                           int64_t(index) * (bits_of(kBiasFormat) / 8));
        }
    }

    // All that needs no sums.
    HOPPER_DEVICE void load(const Place& place) {
        place_ = place;
        const View &x_scales = epilogue_.x_line_scales, &y_scales = epilogue_.y_line_scales;
#pragma unroll
        for (int i = 0; i < kRowValues; ++i) {
            const int row = row_of(i / 2, 2 * i);
            row_factors_[i] = alpha_;
            if constexpr (kSteps.has_row_scales)
                row_factors_[i] *= read<GEMM_FP32>(x_scales, x_scales.offset(place.batch, row, 0));
            if constexpr (kRowBias) row_bias_[i] = read<kBiasFormat>(epilogue_.bias, row);
        }
#pragma unroll
        for (int i = 0; i < kColValues; ++i) {
            const int col = clamped_col(place, 32 * i, lane_index());
            if constexpr (kSteps.has_col_scales)
                col_scales_[i] = read<GEMM_FP32>(y_scales, y_scales.offset(place.y_batch, col, 0));
            if constexpr (kColBias) col_bias_[i] = read<kBiasFormat>(epilogue_.bias, col);
        }
    }

    // To `cols` columns of one strip, at most kMostCols. `sums` points at that of `first_col`.
    // All but `sums` must be constants once the caller's loops are unrolled.
    // SwiGLU leaves its results in the first half of the columns, or in the upper eight rows.
    template <int kMostCols>
    HOPPER_DEVICE void apply(Value* sums, int strip, int first_col, int cols) const {
#pragma unroll
        for (int upper = 0; upper < kMostCols / 2; ++upper) {
            if (upper / 2 % 2 || upper >= cols / 2) continue;
            const int held = (first_col + upper / 4 * 8) / 32;
            const int holder = (first_col + col_of_sum(upper)) % 32;
            Value col_scale, col_bias;
            if constexpr (kSteps.has_col_scales)
                col_scale = __shfl_sync(~0u, col_scales_[held], holder);
            if constexpr (kColBias) col_bias = __shfl_sync(~0u, col_bias_[held], holder);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int i = upper + 2 * half, row = 2 * strip + half;
                Value& sum = sums[i];
                if constexpr (kSteps.has_col_scales)
                    sum *= row_factors_[row] * col_scale;
                else if constexpr (kSteps.has_row_scales)
                    sum *= row_factors_[row];
                else if constexpr (kSteps.has_alpha)
                    sum *= alpha_;
                if constexpr (kRowBias) sum += row_bias_[row];
                if constexpr (kColBias) sum += col_bias;
                if constexpr (kCFormat != GEMM_ABSENT) {
                    const int col = clamped_col(place_, first_col, col_of_sum(i));
                    const View& c = epilogue_.c;
                    sum += as_value(epilogue_.beta) *
                           read<kCFormat>(c, c.offset(place_.batch, row_of(strip, i), col));
                }
                if constexpr (kSteps.activation == GEMM_RELU) sum = relu(sum);
                if constexpr (kSteps.activation == GEMM_GELU) sum = gelu(sum);
            }
        }
        if constexpr (kRowRun > 0) {
#pragma unroll
            for (int i = 0; i < kMostCols / 2; ++i)
                if (i % 4 < 2 && i < cols / 2) sums[i] = swiglu(sums[i], sums[i + 2]);
        } else if constexpr (kColRun > 0) {
            constexpr int kRunSums = kColRun / 2;
#pragma unroll
            for (int i = 0; i < kMostCols / 4; ++i) {
                const int gate = i + i / kRunSums * kRunSums;
                if (i < cols / 4) sums[i] = swiglu(sums[gate], sums[gate + kRunSums]);
            }
        }
    }

  private:
    static HOPPER_DEVICE Value as_value(float factor) {
        if constexpr (kSteps.d_format == GEMM_INT32)
            return int(factor);
        else
            return factor;
    }

    template <int kFormat>
    static HOPPER_DEVICE Value read(const View& view, int64_t offset) {
        if constexpr (bits_of(kFormat) == 32)
            return static_cast<const Value*>(view.data)[offset];
        else
            return widen(static_cast<const uint16_t*>(view.data)[offset], kFormat);
    }

    HOPPER_DEVICE int clamped_row(const Place& place, int strip, int row) const {
        if constexpr (kRowRun > 0)
            return Pairing{kRowRun, place.row_end}.line_of(2 * place.row + 64 * strip + row);
        return min(place.row + 64 * strip + row, place.row_end - 1);
    }

    HOPPER_DEVICE int row_of(int strip, int sum) const {
        return clamped_row(place_, strip, row_of_sum(sum));
    }

    HOPPER_DEVICE int clamped_col(const Place& place, int first, int more) const {
        if constexpr (kColRun > 0)
            return Pairing{kColRun, epilogue_.cols}.line_of(2 * place.col + first + more);
        return min(place.col + first + more, epilogue_.cols - 1);
    }

    const Epilogue& epilogue_;
    Value alpha_ = 1;
    Place place_;
    Value row_factors_[kRowValues], row_bias_[kRowValues];
    Value col_scales_[kColValues], col_bias_[kColValues];
};

}  // namespace hopper
