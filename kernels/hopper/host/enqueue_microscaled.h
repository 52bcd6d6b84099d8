// Plans and launches the passes over microscaled operands.
#pragma once

#include "../passes/microscaled.cuh"
#include "repacker.h"

namespace hopper {

constexpr char kMicroscaledPasses[] = "passes/microscaled.cuh";

// The passes read 16 bytes at a time, so a line that ends sooner needs the repacker's zeros.
Operand prepare_codes(const Operand& operand, Repacker& repacker) {
    return operand.k % 32 ? repacker.copy(operand, true) : repacker.copy_if_needed(operand, true);
}

MxOperand as_mx(const Operand& prepared) {
    return {prepared.bytes(), prepared.block_scales, prepared.lines, prepared.batch, prepared.k};
}

// Takes room for bf16 lines that are a multiple of `k_multiple` long, and points `operand` at it.
Conversion make_room(Operand& operand, int k_multiple, Launcher& launcher) {
    Conversion conversion{as_mx(operand)};
    operand.k = round_up(operand.k, k_multiple);
    const int64_t matrix_elements = int64_t(operand.lines) * operand.k;
    conversion.to = launcher.take<uint4>(operand.batch * matrix_elements / 8);
    conversion.lines = Divisor(operand.lines);
    conversion.blocks = Divisor(operand.k / 32), conversion.octets = Divisor(operand.k / 8);
    operand.elements = {conversion.to, matrix_elements, operand.k, 1, GEMM_BF16};
    operand.block_scales = {};
    return conversion;
}

// Converts both prepared operands by the first of `routes` (a bit for each) that their scales
// allow. Returns the GEMM that is left to do, whose lines are sized for bf16.
Gemm convert_operands(const Gemm& gemm, uint32_t routes, RouteChoice* choice, const Device& device,
                      Launcher& launcher) {
    Gemm left = gemm;
    ConvertParams params{
        {}, launcher.take<uint8_t>(kMostSurveyBlocks), routes, choice, gemm.epilogue, gemm.batch};
    int64_t surveyed_lines = 0, most_chunks = 0;
    for (int which = 0; which < 2; ++which) {
        Operand& operand = which ? left.y : left.x;
        const int64_t lines = int64_t(operand.lines) * operand.batch;
        if (operand.block_scales.format == GEMM_E8M0) surveyed_lines += lines;
        Conversion& conversion = params.operands[which] = make_room(operand, kBlockBytes, launcher);
        conversion.top_codes = launcher.take<uint8_t>(lines);
        conversion.line_scales = launcher.take<float>(lines);
        most_chunks = std::max(most_chunks, lines * conversion.octets.value);
        if (routes != 1 << kBf16Route)
            (which ? left.epilogue.y_line_scales : left.epilogue.x_line_scales) = {
                conversion.line_scales, operand.lines, 1, 0, GEMM_FP32};
    }
    if (!surveyed_lines) params.ruled_out = nullptr;
    const int64_t survey_blocks =
        std::min<int64_t>(ceil_div(surveyed_lines, kSurveyThreads / 32), kMostSurveyBlocks);
    const int64_t convert_blocks = std::min<int64_t>(
        ceil_div(most_chunks, kOctetsInFlight * kConvertThreads), device.sms * kConvertBlocksPerSm);
    if (surveyed_lines)
        launcher.launch({kMicroscaledPasses, "Survey"},
                        {survey_blocks, kSurveyThreads, sizeof(uint32_t)}, &params);
    launcher.launch({kMicroscaledPasses, "Convert"}, {convert_blocks, kConvertThreads}, &params);
    return left;
}

// Decodes the prepared Y to the bf16 lines that the skinny kernel pairs with X's codes.
Operand decode_short_side(const Gemm& gemm, Launcher& launcher) {
    Operand y = gemm.y;
    const ShortSideParams params{make_room(y, 8 * kBlockBytes / gemm.x.bits(), launcher),
                                 gemm.x.bits()};
    const int64_t chunks = int64_t(y.lines) * y.batch * params.y.octets.value;
    launcher.launch({kMicroscaledPasses, "DecodeShuffled"},
                    {ceil_div(chunks, kConvertThreads), kConvertThreads, 16 * kConvertThreads},
                    &params);
    return y;
}

}  // namespace hopper
