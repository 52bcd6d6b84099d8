// The passes that turn microscaled operands into something that wgmma multiplies.
//
// A line's *spread* is the range of its blocks' exponents, all-zero blocks aside. If every line's
// spread is small, e2m1 codes *fold* into one 8-bit type: each is shifted by its block's distance
// from the line's top exponent, and the epilogue multiplies that exponent back in.
#pragma once

#include "../skinny/decode_loop.cuh"

namespace hopper {

// From the fastest. Every route keeps the operands exact; the data decides which ones can.
enum Route { kInt8Route, kE4m3Route, kE5m2Route, kBf16Route, kFp64Route };

// The passes leave this in the workspace. At most one of the products has any k-blocks.
struct RouteChoice {
    Product direct, promoted;
    Route route;
};

constexpr int kSurveyThreads = 512, kMostSurveyBlocks = 512;
constexpr int kConvertThreads = 256, kConvertBlocksPerSm = 5, kChunksInFlight = 4;

// A folded code holds its value times 2^(top_shift - distance).
struct Fold {
    int top_shift, most_spread;
};
HOPPER_DEVICE constexpr Fold fold_of(int route) {
    return route == kInt8Route ? Fold{4, 3} : route == kE4m3Route ? Fold{6, 14} : Fold{13, 28};
}

// Within this, the product of two lines' scales is a normal fp32.
constexpr int kMostFoldedExponent = 48;

// Scale codes under which every e2m1, e4m3 and e5m2 value is a bf16.
constexpr int kLeastBf16Code = 10, kMostBf16Code = 239;

struct Conversion {
    MxOperand from;
    uint4* to;
    uint8_t* top_codes;  // one a line
    float* line_scales;
    Divisor lines;
    Divisor narrow_chunks, wide_chunks;  // of 16 bytes in a line, at 8 and at 16 bits
};

struct ConvertParams {
    Conversion operands[2];
    uint8_t* ruled_out;  // routes, a bit each, by each block of the survey
    uint32_t routes;
    RouteChoice* choice;
    Epilogue epilogue;
    int batch;
};

HOPPER_DEVICE bool is_zero_block(const MxOperand& operand, int batch, int line, int block) {
    const int words = operand.codes.format == GEMM_E2M1 ? 4 : 8;
    const uint32_t* codes =
        reinterpret_cast<const uint32_t*>(byte_at(operand.codes, batch, line, 4 * words * block));
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < words; ++i) bits |= codes[i];
    return (bits & (words == 4 ? 0x77777777 : 0x7F7F7F7F)) == 0;
}

// By a whole warp. Returns the routes that the line rules out.
HOPPER_DEVICE uint32_t survey_line(const Conversion& operand, int index) {
    const int batch = operand.lines.quotient(index), line = operand.lines.remainder(index);
    const int blocks = ceil_div(operand.from.k, 32);
    const uint8_t* scales = byte_at(operand.from.scales, batch, line, 0);
    int low = 255, top = 0;
    bool has_nan = false;
    for (int first = lane_index(); first < blocks; first += 4 * 32) {
        int codes[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) codes[i] = scales[min(first + 32 * i, blocks - 1)];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            // Quantisers give an all-zero block code 0, so only those blocks need reading.
            if (codes[i] == kE8m0Nan)
                has_nan = true;
            else if (codes[i] ||
                     !is_zero_block(operand.from, batch, line, min(first + 32 * i, blocks - 1)))
                low = min(low, codes[i]), top = max(top, codes[i]);
        }
    }
    low = __reduce_min_sync(~0u, low), top = __reduce_max_sync(~0u, top);
    if (low > top) low = top = kE8m0Bias;
    if (lane_index() == 0) operand.top_codes[index] = top;

    const bool folds = !__any_sync(~0u, has_nan) && abs(top - kE8m0Bias) <= kMostFoldedExponent;
    uint32_t ruled_out = (low < kLeastBf16Code || top > kMostBf16Code) << kBf16Route;
#pragma unroll
    for (int route = kInt8Route; route <= kE5m2Route; ++route)
        ruled_out |= (!folds || top - low > fold_of(route).most_spread) << route;
    return ruled_out;
}

struct Survey {
    using Params = ConvertParams;
    static constexpr int kThreads = kSurveyThreads, kBlocksPerSm = 3;

    static HOPPER_DEVICE void run(const Params& params) {
        uint32_t& ruled_out = shared_at<uint32_t>(shared_base());
        if (threadIdx.x == 0) ruled_out = 0;
        wait_for_previous_kernel();
        let_next_kernel_start();
        __syncthreads();
        const auto lines_to_survey = [](const Conversion& operand) {
            return operand.from.scales.format == GEMM_E8M0 ? operand.from.lines * operand.from.batch
                                                           : 0;
        };
        const int x_lines = lines_to_survey(params.operands[0]),
                  y_lines = lines_to_survey(params.operands[1]);
        constexpr int kWarps = kSurveyThreads / 32;
        for (int line = blockIdx.x * kWarps + warp_index(); line < x_lines + y_lines;
             line += gridDim.x * kWarps) {
            const uint32_t found = survey_line(params.operands[line >= x_lines],
                                               line < x_lines ? line : line - x_lines);
            if (found && lane_index() == 0) atomicOr(&ruled_out, found);
        }
        __syncthreads();
        const int entry = blockIdx.x + threadIdx.x * gridDim.x;  // a small grid fills them all too
        if (entry < kMostSurveyBlocks) params.ruled_out[entry] = ruled_out;
    }
};

HOPPER_DEVICE Route choose_route(const ConvertParams& params) {
    static_assert(kMostSurveyBlocks == 32 * sizeof(uint4));
    if (!params.ruled_out) return kBf16Route;  // NVFP4's scales need no survey
    const uint4 found = __ldcg(reinterpret_cast<const uint4*>(params.ruled_out) + lane_index());
    uint32_t ruled_out = __reduce_or_sync(~0u, found.x | found.y | found.z | found.w);
    ruled_out |= ruled_out >> 16, ruled_out |= ruled_out >> 8;
    return Route(__ffs((params.routes & ~ruled_out) | 1 << kFp64Route) - 1);
}

HOPPER_DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

HOPPER_DEVICE Magnitudes folded_magnitudes(Route route, int distance) {
    if (route == kInt8Route) return {0x03020100u << (3 - distance), 0x0C080604u << (3 - distance)};
    const float scale = power_of_two(fold_of(route).top_shift - distance);
    const auto pair = [&](float low, float high) -> uint32_t {
        uint16_t codes;
        if (route == kE4m3Route)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(codes)
                : "f"(high * scale), "f"(low * scale));
        else
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
                : "=h"(codes)
                : "f"(high * scale), "f"(low * scale));
        return codes;
    };
    return {pair(0, 0.5) | pair(1, 1.5) << 16, pair(2, 3) | pair(4, 6) << 16};
}

// Sixteen e2m1 codes on their way to 16 bytes.
struct FoldedChunk {
    uint2 codes;
    int scale_code, top_code;

    HOPPER_DEVICE static Divisor per_line(const Conversion& operand) {
        return operand.narrow_chunks;
    }

    HOPPER_DEVICE void load(const Conversion& operand, int index, int chunk) {
        const int batch = operand.lines.quotient(index), line = operand.lines.remainder(index);
        codes = {}, scale_code = 0, top_code = operand.top_codes[index];
        if (16 * chunk >= operand.from.k) return;
        codes =
            *reinterpret_cast<const uint2*>(byte_at(operand.from.codes, batch, line, 8 * chunk));
        scale_code = *byte_at(operand.from.scales, batch, line, chunk / 2);
    }

    HOPPER_DEVICE float line_scale(Route route) const {
        return power_of_two(top_code - kE8m0Bias - fold_of(route).top_shift);
    }

    HOPPER_DEVICE uint4 converted(const Conversion&, Route route) const {
        const Magnitudes table =
            folded_magnitudes(route, min(top_code - scale_code, fold_of(route).most_spread));
        const auto four = [&](uint32_t some) {
            return route == kInt8Route ? table.as_int8(some) : table.as_fp8(some);
        };
        return {four(codes.x), four(codes.x >> 16), four(codes.y), four(codes.y >> 16)};
    }
};

// Eight codes of any format on their way to bf16.
struct WidenedChunk {
    Octet octet;

    HOPPER_DEVICE static Divisor per_line(const Conversion& operand) { return operand.wide_chunks; }

    HOPPER_DEVICE void load(const Conversion& operand, int index, int chunk) {
        octet = Octet::load(operand.from, operand.lines.quotient(index),
                            operand.lines.remainder(index), 8 * chunk);
    }

    HOPPER_DEVICE float line_scale(Route) const { return 1; }

    HOPPER_DEVICE uint4 converted(const Conversion& operand, Route) const {
        float values[8];
        octet.decode(values, operand.from.codes.format);
        const float scale = decode_scale(octet.scale_code, operand.from.scales.format);
        const auto pair = [&](int i) {
            return pack<GEMM_BF16>(values[i] * scale, values[i + 1] * scale);
        };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};

template <typename Chunk>
HOPPER_DEVICE void convert_lines(const Conversion& operand, Route route) {
    constexpr int kPerBlock = kChunksInFlight * kConvertThreads;
    const Divisor per_line = Chunk::per_line(operand);
    const uint32_t count = operand.from.lines * operand.from.batch * per_line.value;
#pragma unroll 1
    for (uint32_t first = blockIdx.x * kPerBlock + threadIdx.x; first < count;
         first += gridDim.x * kPerBlock) {
        Chunk chunks[kChunksInFlight];
#pragma unroll
        for (int i = 0; i < kChunksInFlight; ++i) {
            const uint32_t index = min(first + i * kConvertThreads, count - 1);
            chunks[i].load(operand, per_line.quotient(index), per_line.remainder(index));
        }
#pragma unroll
        for (int i = 0; i < kChunksInFlight; ++i) {
            const uint32_t index = first + i * kConvertThreads;
            if (index >= count) break;
            const uint32_t line = per_line.quotient(index), chunk = per_line.remainder(index);
            operand.to[line * operand.wide_chunks.value + chunk] =
                chunks[i].converted(operand, route);
            if (chunk == 0) operand.line_scales[line] = chunks[i].line_scale(route);
        }
    }
}

HOPPER_DEVICE void multiply_in_fp64(const ConvertParams& params) {
    const Epilogue& epilogue = params.epilogue;
    const float alpha = alpha_with_tensor_scales(epilogue);
    for (int line = blockIdx.x; line < params.batch * epilogue.rows; line += gridDim.x) {
        const int batch = line / epilogue.rows, row = line % epilogue.rows;
        for (int col = threadIdx.x; col < epilogue.cols; col += kConvertThreads) {
            const auto value_at = [&](int col) -> float {
                return alpha * exact_product(params.operands[0].from, params.operands[1].from,
                                             batch, row, col);
            };
            if (epilogue.activation != GEMM_SWIGLU) {
                finish_element(epilogue, value_at(col), batch, row, col);
                continue;
            }
            const int up_col = col + epilogue.cols;
            const float gate = with_addends(epilogue, value_at(col), batch, row, col);
            const float up = with_addends(epilogue, value_at(up_col), batch, row, up_col);
            store_element(epilogue.d, swiglu(gate, up), batch, row, col);
        }
    }
}

struct Convert {
    using Params = ConvertParams;
    static constexpr int kThreads = kConvertThreads, kBlocksPerSm = kConvertBlocksPerSm;

    static HOPPER_DEVICE void run(const Params& params) {
        wait_for_previous_kernel();
        let_next_kernel_start();
        const Route route = choose_route(params);
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            const int narrow_blocks = params.operands[0].narrow_chunks.value / 8;
            RouteChoice choice{{}, {}, route};
            if (route == kInt8Route) choice.direct = {kInt8, narrow_blocks};
            if (route == kE4m3Route) choice.promoted = {kFp8, narrow_blocks};
            if (route == kE5m2Route) choice.promoted = {kFp8 + kXE5m2 + kYE5m2, narrow_blocks};
            if (route == kBf16Route) choice.direct = {kBf16, 2 * narrow_blocks};
            *params.choice = choice;
        }
        if (route == kFp64Route) return multiply_in_fp64(params);
#pragma unroll 1
        for (const Conversion& operand : params.operands) {
            if (route == kInt8Route)
                convert_lines<FoldedChunk>(operand, kInt8Route);
            else if (route == kBf16Route)
                convert_lines<WidenedChunk>(operand, route);
            else
                convert_lines<FoldedChunk>(operand, route);
        }
    }
};

struct ShortSideParams {
    Conversion y;
    int x_bits;
};

struct DecodeShuffled {
    using Params = ShortSideParams;
    static constexpr int kThreads = kConvertThreads, kBlocksPerSm = 1;

    static HOPPER_DEVICE void run(const Params& params) {
        const Conversion& y = params.y;
        wait_for_previous_kernel();
        let_next_kernel_start();
        const int index = blockIdx.x * kConvertThreads + threadIdx.x;
        const int line = y.wide_chunks.quotient(index), chunk = y.wide_chunks.remainder(index);
        const bool inside = line < y.from.lines * y.from.batch;
        const Octet octet =
            inside ? Octet::load(y.from, y.lines.quotient(line), y.lines.remainder(line), 8 * chunk)
                   : Octet{};
        float values[8];
        octet.decode(values, y.from.codes.format);
        const float scale =
            decode_scale(octet.scale_code, y.from.scales.format) * power_of_two(kHeadroom);

        // Lines are whole k-blocks of X long, so the shuffle stays within the block's elements.
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int k = 8 * threadIdx.x + i,
                      to = params.x_bits == 4 ? shuffled_k(k, 4) : shuffled_k(k, 8);
            shared_at<uint16_t>(shared_base() + 2 * to) = pack<GEMM_BF16>(values[i] * scale, 0);
        }
        __syncthreads();
        if (inside) y.to[index] = shared_at<uint4>(shared_base() + 16 * threadIdx.x);
    }
};

}  // namespace hopper
