// The epilogue, straight from registers. A *quad* is a thread's sums for its two rows and two
// tokens.
#pragma once

#include "../device/epilogue.cuh"
#include "scheduler.cuh"

namespace hopper {

// For one strip of a warp. It reads its vectors when it is made, long before the sums are ready.
template <typename Layout>
class StripWriter {
    static constexpr WeightsForm kForm = Layout::kForm;
    static constexpr int kDFormat = kForm.d_format, kCFormat = kForm.c_format;
    static constexpr int kBiasFormat = kForm.bias_format, kActivation = kForm.activation;
    static constexpr bool kHasFactors = kForm.packing.has_factors, kHasAlpha = kForm.has_alpha;
    static constexpr bool kIsGated = kForm.packing.is_gated, kStoresPairs = kForm.stores_pairs;
    static constexpr bool kHasTeam = kForm.has_team();
    static constexpr int kElementBytes = bits_of(kDFormat) / 8;

  public:
    HOPPER_DEVICE void load(const WeightsParams& params, const WeightsTile& tile, int strip) {
        constexpr Packing kPacking = Layout::kForm.packing;
        row_ = (tile.strip + strip) * kStripRows + threadIdx.x % 128 / 4 * 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = min(row_ + half, params.n - 1);
            factors_[half] = kHasAlpha ? alpha_with_tensor_scales(params.epilogue) : 1;
            if constexpr (kHasFactors)
                factors_[half] *=
                    params.packed
                        .factors[int64_t(tile.matrix) * params.packed.strips * kStripRows + row];
            if constexpr (kBiasFormat != GEMM_ABSENT)
                bias_[half] =
                    read<kBiasFormat>(params.epilogue.bias, kPacking.column_of(row, params.n));
        }
        const View& d = params.epilogue.d;
        token_ = tile.token + lane_index() % 4 * 2;
        left_ = row_ < params.n ? tile.token_end - token_ : 0;
        pitch_ = d.row_stride * kElementBytes;
        to_ = static_cast<uint8_t*>(d.data) +
              d.offset(tile.batch, token_, kIsGated ? row_ / 2 : row_) * kElementBytes;
        // Or the compiler leaves all this for the end, where nothing hides it.
        if constexpr (kHasTeam) asm volatile("" : "+l"(to_), "+l"(pitch_), "+r"(left_));
    }

    HOPPER_DEVICE void skip(int octets) {
        to_ += 8 * octets * pitch_, token_ += 8 * octets, left_ -= 8 * octets;
    }

    // The next eight tokens.
    HOPPER_DEVICE void write(const WeightsParams& params, const WeightsTile& tile, float4 quad) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float values[] = {i ? quad.y : quad.x, i ? quad.w : quad.z};
            finish(params, tile, token_ + i, values);
            store(params, to_ + i * pitch_, i < left_, values);
        }
        skip(1);
        asm volatile("" : "+l"(to_));  // or each address takes a multiply of its own
    }

  private:
    template <int kFormat>
    static HOPPER_DEVICE float read(const View& view, int64_t offset) {
        if constexpr (kFormat == GEMM_FP32) return static_cast<const float*>(view.data)[offset];
        return widen(static_cast<const uint16_t*>(view.data)[offset], kFormat);
    }

    HOPPER_DEVICE void finish(const WeightsParams& params, const WeightsTile& tile, int token,
                              float (&values)[2]) const {
        constexpr Packing kPacking = Layout::kForm.packing;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float& value = values[half];
            if constexpr (kHasFactors || kHasAlpha) value *= factors_[half];
            if constexpr (kBiasFormat != GEMM_ABSENT) value += bias_[half];
            if constexpr (kCFormat != GEMM_ABSENT) {
                const View& c = params.epilogue.c;
                const int column = kPacking.column_of(min(row_ + half, params.n - 1), params.n);
                value +=
                    params.epilogue.beta *
                    read<kCFormat>(c, c.offset(tile.batch, min(token, tile.token_end - 1), column));
            }
            if constexpr (kActivation == GEMM_RELU) value = relu(value);
            if constexpr (kActivation == GEMM_GELU) value = gelu(value);
        }
        if constexpr (kIsGated) values[0] = swiglu(values[0], values[1]);
    }

    HOPPER_DEVICE void store(const WeightsParams& params, uint8_t* to, bool exists,
                             const float (&values)[2]) const {
        constexpr int kSingles = kStoresPairs ? 0 : kIsGated ? 1 : 2;
        if constexpr (kStoresPairs) store_word_if(exists, to, pack<kDFormat>(values[0], values[1]));
#pragma unroll
        for (int half = 0; half < kSingles; ++half) {
            uint8_t* own = to + half * params.epilogue.d.col_stride * kElementBytes;
            const bool stores = exists && row_ + half < params.n;
            if constexpr (kDFormat == GEMM_FP32)
                store_word_if(stores, own, __float_as_uint(values[half]));
            else
                store_half_if(stores, own, pack<kDFormat>(values[half], 0));
        }
    }

    static HOPPER_DEVICE void store_word_if(bool stores, void* to, uint32_t word) {
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(to),
                     "r"(word), "r"(int(stores)));
    }

    static HOPPER_DEVICE void store_half_if(bool stores, void* to, uint16_t half) {
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(to),
                     "h"(half), "r"(int(stores)));
    }

    uint8_t* to_;
    int64_t pitch_;
    int row_, token_, left_;
    float factors_[2], bias_[2];
};

}  // namespace hopper
