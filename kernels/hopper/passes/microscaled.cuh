// The passes that turn microscaled operands into something that wgmma multiplies.
//
// A line's *spread* is the range of its blocks' exponents, all-zero blocks aside. If every line's
// spread is small, e2m1 codes *fold* into one 8-bit type: each is shifted by its block's distance
// from the line's top exponent, and the epilogue multiplies that exponent back in.
#pragma once

#include "../skinny/decode_loop.cuh"

namespace hopper {

// From the fastest. Every route keeps the operands exact; the data decides which ones can.
// e4m3 would serve no better than e5m2: e2m1 has one fraction bit, and needs only the range.
enum Route { kInt8Route, kE5m2Route, kBf16Route, kFp64Route };

// The passes leave this in the workspace.
struct RouteChoice {
    Product product;
    Route route;
};

constexpr int kSurveyThreads = 512, kMostSurveyBlocks = 512;
constexpr int kConvertThreads = 256, kConvertBlocksPerSm = 4;
constexpr int kBlocksInFlight = 2, kOctetsInFlight = 4;  // for each thread that converts them

// A folded code holds its value times 2^(top_shift - distance).
struct Fold {
    int top_shift, most_spread;
};
HOPPER_DEVICE constexpr Fold fold_of(int route) {
    return route == kInt8Route ? Fold{4, 3} : Fold{13, 26};  // e5m2 codes stay normal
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
    Divisor blocks, octets;  // in a line: of 32 and of 8 elements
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

// A block of 32 e2m1 codes on its way to 32 bytes.
template <Route kRoute>
struct FoldedChunk {
    static constexpr int kInFlight = kBlocksInFlight;
    uint4 codes;
    int scale_code, top_code;

    HOPPER_DEVICE static Divisor per_line(const Conversion& operand) { return operand.blocks; }

    HOPPER_DEVICE void load(const Conversion& operand, int index, int block) {
        const int batch = operand.lines.quotient(index), line = operand.lines.remainder(index);
        codes = {}, scale_code = 0, top_code = operand.top_codes[index];
        if (32 * block >= operand.from.k) return;
        codes =
            *reinterpret_cast<const uint4*>(byte_at(operand.from.codes, batch, line, 16 * block));
        scale_code = *byte_at(operand.from.scales, batch, line, block);
    }

    HOPPER_DEVICE float line_scale() const {
        return power_of_two(top_code - kE8m0Bias - fold_of(kRoute).top_shift);
    }

    // A k-block holds its four blocks' first halves and then their second ones, so that every store
    // fills whole sectors. X and Y agree on that order, which leaves their products as they were.
    HOPPER_DEVICE void store(const Conversion&, uint4* line, int block) const {
        const Magnitudes table = magnitudes();
        const auto sixteen = [&](uint32_t first, uint32_t second) {
            const uint2 low = kRoute == kInt8Route ? table.as_int8(first) : table.as_fp8(first);
            const uint2 high = kRoute == kInt8Route ? table.as_int8(second) : table.as_fp8(second);
            return uint4{low.x, low.y, high.x, high.y};
        };
        uint4* to = line + block / 4 * 8 + block % 4;
        to[0] = sixteen(codes.x, codes.y), to[4] = sixteen(codes.z, codes.w);
    }

    // An all-zero block may lie at any distance.
    HOPPER_DEVICE Magnitudes magnitudes() const {
        const uint32_t distance = min(top_code - scale_code, fold_of(kRoute).most_spread);
        if (kRoute == kInt8Route) return {0x18100800u >> distance, 0x60403020u >> distance};
        return {0x72706C00 - distance * 0x04040400, 0x7A787674 - distance * 0x04040404};
    }
};

// Eight codes of any format on their way to bf16.
struct WidenedChunk {
    static constexpr int kInFlight = kOctetsInFlight;
    Octet octet;

    HOPPER_DEVICE static Divisor per_line(const Conversion& operand) { return operand.octets; }

    HOPPER_DEVICE void load(const Conversion& operand, int index, int chunk) {
        octet = Octet::load(operand.from, operand.lines.quotient(index),
                            operand.lines.remainder(index), 8 * chunk);
    }

    HOPPER_DEVICE float line_scale() const { return 1; }

    HOPPER_DEVICE void store(const Conversion& operand, uint4* line, int chunk) const {
        float values[8];
        octet.decode(values, operand.from.codes.format);
        const float scale = decode_scale(octet.scale_code, operand.from.scales.format);
        const auto pair = [&](int i) {
            return pack<GEMM_BF16>(values[i] * scale, values[i + 1] * scale);
        };
        line[chunk] = {pair(0), pair(2), pair(4), pair(6)};
    }
};

template <typename Chunk>
HOPPER_DEVICE void convert_lines(const Conversion& operand) {
    constexpr int kPerBlock = Chunk::kInFlight * kConvertThreads;
    const Divisor per_line = Chunk::per_line(operand);
    const uint32_t count = operand.from.lines * operand.from.batch * per_line.value;
#pragma unroll 1
    for (uint32_t first = blockIdx.x * kPerBlock + threadIdx.x; first < count;
         first += gridDim.x * kPerBlock) {
        Chunk chunks[Chunk::kInFlight];
#pragma unroll
        for (int i = 0; i < Chunk::kInFlight; ++i) {
            const uint32_t index = min(first + i * kConvertThreads, count - 1);
            chunks[i].load(operand, per_line.quotient(index), per_line.remainder(index));
        }
#pragma unroll
        for (int i = 0; i < Chunk::kInFlight; ++i) {
            const uint32_t index = first + i * kConvertThreads;
            if (index >= count) break;
            const uint32_t line = per_line.quotient(index), chunk = per_line.remainder(index);
            chunks[i].store(operand, operand.to + line * operand.octets.value, chunk);
            if (chunk == 0) operand.line_scales[line] = chunks[i].line_scale();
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
            const int narrow_blocks = params.operands[0].blocks.value / 4;
            RouteChoice choice{{}, route};
            if (route == kInt8Route) choice.product = {kInt8, narrow_blocks};
            if (route == kE5m2Route) choice.product = {kBothE5m2, narrow_blocks};
            if (route == kBf16Route) choice.product = {kBf16, 2 * narrow_blocks};
            *params.choice = choice;
        }
        if (route == kFp64Route) return multiply_in_fp64(params);
#pragma unroll 1
        for (const Conversion& operand : params.operands) {
            if (route == kInt8Route)
                convert_lines<FoldedChunk<kInt8Route>>(operand);
            else if (route == kE5m2Route)
                convert_lines<FoldedChunk<kE5m2Route>>(operand);
            else
                convert_lines<WidenedChunk>(operand);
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
        const int line = y.octets.quotient(index), chunk = y.octets.remainder(index);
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
