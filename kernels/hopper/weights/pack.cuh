// The kernels of gemm_prepare, which write the layout of packing.h. They are not timed, so one
// kernel serves every format and stride.
#pragma once

#include "../device/microscaling.cuh"
#include "params.h"

namespace hopper {

// One matrix of B, as the caller stores it.
class StoredWeights {
  public:
    HOPPER_DEVICE StoredWeights(const PackParams& params, int matrix)
        : params_(params), matrix_(matrix) {}

    HOPPER_DEVICE uint32_t code(int k, int column) const {
        const int64_t offset = params_.codes.offset(matrix_, k, column);
        const auto* bytes = static_cast<const uint8_t*>(params_.codes.data);
        return params_.packing.bits() == 8 ? bytes[offset]
                                           : bytes[offset / 2] >> offset % 2 * 4 & 15;
    }

    // These two take a packed position along K, at which the groups are in order.
    HOPPER_DEVICE uint32_t byte(const View& view, int position, int column) const {
        return static_cast<const uint8_t*>(view.data)[view.offset(
            matrix_, position / params_.scale_depth, column / params_.scale_width)];
    }

    HOPPER_DEVICE float scale(int position, int column) const {
        const View& scales = params_.scales;
        if (!scales.present()) return 1;
        if (bits_of(scales.format) == 8)
            return decode_scale(byte(scales, position, column), scales.format);
        return load_element(scales, matrix_, position / params_.scale_depth,
                            column / params_.scale_width);
    }

  private:
    const PackParams& params_;
    int matrix_;
};

// A warp for each group lists its members, in their order along K.
struct OrderGroups {
    using Params = PackParams;
    static constexpr int kThreads = 32, kBlocksPerSm = 1;

    static HOPPER_DEVICE void run(const Params& params) {
        wait_for_previous_kernel();
        const int groups = ceil_div(params.k, params.scale_depth);
        const int matrix = blockIdx.x / groups, group = blockIdx.x % groups;
        const int* index = static_cast<const int*>(params.index.data);
        int* order = params.packed.order + int64_t(matrix) * params.k;
        int position = group * params.scale_depth;
        const int end = min(position + params.scale_depth, params.k);
        for (int k = lane_index(); k - lane_index() < params.k; k += 32) {
            const bool belongs = k < params.k && index[params.index.offset(matrix, 0, k)] == group;
            const uint32_t members = __ballot_sync(~0u, belongs);
            const int own = position + __popc(members & (1u << lane_index()) - 1);
            if (belongs && own < end) order[own] = k;
            position += __popc(members);
        }
        // An index that breaks abi.h's rule must still not send a load astray.
        for (position += lane_index(); position < end; position += 32) order[position] = 0;
    }
};

// A block for each strip.
struct FindFactors {
    using Params = PackParams;
    static constexpr int kThreads = 1024, kBlocksPerSm = 1;

    static HOPPER_DEVICE void run(const Params& params) {
        wait_for_previous_kernel();
        const Packing& packing = params.packing;
        const StoredWeights stored(params, blockIdx.x / params.packed.strips);
        for (int row = threadIdx.x / 32; row < kStripRows; row += kThreads / 32) {
            const int column =
                packing.column_of(blockIdx.x % params.packed.strips * kStripRows + row, params.n);
            const int k_end = column < params.n ? params.k : 0;
            bool has_nan = false;
            for (int k = lane_index(); k < k_end; k += 32) {
                has_nan |= packing.b_format == GEMM_E4M3 && stored.code(k, column) % 128 == 127;
                has_nan |= k % 16 == 0 && isnan(stored.scale(k, column));
            }
            const float factor = k_end && !packing.scales ? stored.scale(0, column) : 1;
            params.packed.factors[int64_t(blockIdx.x) * kStripRows + row] =
                __any_sync(~0u, has_nan) ? __uint_as_float(0x7FFFFFFF) : factor;
        }
    }
};

// A block for each chunk.
struct PackChunks {
    using Params = PackParams;
    static constexpr int kThreads = 128, kBlocksPerSm = 1;

    // A code's bits where field_of's masks expect them. bf16 decodes bytes as signed ones, and all
    // other integers are decoded as unsigned.
    static HOPPER_DEVICE uint32_t spread(const Packing& packing, uint32_t code) {
        const uint32_t top = 1 << packing.bits() - 1;
        if (packing.is_integer()) {
            const bool wants_signed = packing.bits() == 8 && packing.is_bf16();
            return wants_signed == packing.has_zeros() ? code ^ top : code;
        }
        const int shift = (packing.is_bf16() ? 7 : 10) - (packing.bits() == 4 ? 1 : 3);
        return (code & top ? 0x8000 : 0) | (code & top - 1) << shift;
    }

    static HOPPER_DEVICE uint32_t scale_code(const Packing& packing, float scale) {
        if (packing.scale_code == kAsOperand) return pack(scale, 0, packing.a_format);
        if (packing.scale_code == kExponent) return __float_as_uint(scale) >> 23;
        return scale == 0 || isnan(scale) ? 120 : (__float_as_uint(fabsf(scale)) >> 20) - 112 * 8;
    }

    static HOPPER_DEVICE void run(const Params& params) {
        wait_for_previous_kernel();
        const Packing& packing = params.packing;
        const Packed& packed = params.packed;
        const int strip = blockIdx.x / packed.depth, matrix = strip / packed.strips;
        const int first_row = strip % packed.strips * kStripRows + threadIdx.x / 4 * 2;
        const int first_position = blockIdx.x % packed.depth * kChunkDepth;
        const StoredWeights stored(params, matrix);
        uint8_t* chunk = packed.chunks + int64_t(blockIdx.x) * packing.chunk_bytes();

        // Padding is a weight of zero. Another could overflow with its scale, and spoil a sum.
        const auto code_at = [&](int position, int column) -> uint32_t {
            if (column >= params.n) return 0;
            if (position >= params.k)
                return packing.has_zeros() ? stored.byte(params.zeros, params.k - 1, column) : 0;
            const int k =
                packed.order ? packed.order[int64_t(matrix) * params.k + position] : position;
            const uint32_t code = stored.code(k, column);
            if (packing.scale_code != kUnsignedE5m3) return code;
            const float scale = stored.scale(position, column);
            return scale == 0 ? 0 : scale < 0 ? code ^ 1 << packing.bits() - 1 : code;
        };
        const int pairs = packing.pairs_per_word();
#pragma unroll 1
        for (int index = 0; index < 4 * kChunkSteps / pairs; ++index) {
            uint32_t word = 0;
#pragma unroll 1
            for (int pair = 0; pair < pairs; ++pair) {
                const int held = index * pairs + pair;
                const int column = packing.column_of(first_row + held % 2, params.n);
                const int position = first_position + held / 2 * 8 + threadIdx.x % 4 * 2;
                const uint32_t halves = spread(packing, code_at(position, column)) |
                                        spread(packing, code_at(position + 1, column)) << 16;
                for (int which = 0; which < 2; ++which) {
                    const Field field = field_of(packing, pair, which);
                    const uint32_t bits = halves & field.mask * 0x10001;
                    word |= __funnelshift_r(bits, bits, field.rotation);
                }
            }
            reinterpret_cast<uint32_t*>(chunk)[index / 4 * 512 + threadIdx.x * 4 + index % 4] =
                word;
        }

#pragma unroll 1
        for (int own = threadIdx.x % 4; own < 2 * packing.scales; own += 4) {
            const int column = packing.column_of(first_row + own % 2, params.n);
            const int position =
                min(first_position + own / 2 * (kChunkDepth / packing.scales), params.k - 1);
            const bool exists = column < params.n;
            const int slot = threadIdx.x / 4 * 2 * packing.scales + own;
            const uint32_t code = scale_code(packing, exists ? stored.scale(position, column) : 1);
            if (packing.scale_bytes() == 2)
                reinterpret_cast<uint16_t*>(chunk + packing.scales_offset())[slot] = code;
            else
                chunk[packing.scales_offset() + slot] = code;
            if (packing.has_zeros())
                chunk[packing.zeros_offset() + slot] =
                    spread(packing, exists ? stored.byte(params.zeros, position, column) : 0);
        }
    }
};

}  // namespace hopper
