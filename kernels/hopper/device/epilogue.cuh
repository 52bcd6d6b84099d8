// The epilogue's arithmetic and formats, one element at a time.
#pragma once

#include "params.h"
#include "ptx.cuh"

namespace hopper {

HOPPER_DEVICE float widen(uint32_t code, int format) {
    if (format == GEMM_BF16) return __uint_as_float(code << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(code)));
    return value;
}

template <int kFormat>
HOPPER_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    if constexpr (kFormat == GEMM_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

HOPPER_DEVICE uint32_t pack(float low, float high, int format) {
    return format == GEMM_BF16 ? pack<GEMM_BF16>(low, high) : pack<GEMM_FP16>(low, high);
}

HOPPER_DEVICE float load_element(const View& view, int batch, int row, int col) {
    const int64_t offset = view.offset(batch, row, col);
    if (view.format == GEMM_FP32) return static_cast<float*>(view.data)[offset];
    return widen(static_cast<uint16_t*>(view.data)[offset], view.format);
}

HOPPER_DEVICE float alpha_with_tensor_scales(const Epilogue& epilogue) {
    float alpha = epilogue.alpha;
#pragma unroll
    for (const float* scale : epilogue.tensor_scales)
        if (scale) alpha *= *scale;
    return alpha;
}

// Unlike fmaxf, it keeps a NaN.
HOPPER_DEVICE float relu(float value) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
}

HOPPER_DEVICE uint32_t relu(uint32_t value) { return max(int(value), 0); }

// 1 / (1 + 2^exponent), which is far closer than tanh.approx.
HOPPER_DEVICE float logistic_of_power(float exponent) {
    float power, logistic;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(logistic) : "f"(1 + power));
    return logistic;
}

// (1 + tanh u) / 2 is the logistic function of 2u.
HOPPER_DEVICE float gelu(float value) {
    constexpr float kLinear = -2 * 0.7978845608028654 * 1.4426950408889634;
    constexpr float kCubic = kLinear * 0.044715;
    return value * logistic_of_power(value * (kLinear + kCubic * value * value));
}

HOPPER_DEVICE float swiglu(float gate, float up) {
    return gate * logistic_of_power(gate * -1.4426950408889634f) * up;
}

HOPPER_DEVICE float with_addends(const Epilogue& epilogue, float value, int batch, int row,
                                 int col) {
    if (epilogue.bias.present()) value += load_element(epilogue.bias, 0, row, col);
    if (epilogue.c.present()) value += epilogue.beta * load_element(epilogue.c, batch, row, col);
    return value;
}

HOPPER_DEVICE void store_element(const View& d, float value, int batch, int row, int col) {
    if (d.format == GEMM_FP32)
        static_cast<float*>(d.data)[d.offset(batch, row, col)] = value;
    else
        static_cast<uint16_t*>(d.data)[d.offset(batch, row, col)] = pack(value, 0, d.format);
}

// Everything after the product and alpha, for kernels that hold no whole tile. Not for SwiGLU.
HOPPER_DEVICE void finish_element(const Epilogue& epilogue, float value, int batch, int row,
                                  int col) {
    value = with_addends(epilogue, value, batch, row, col);
    if (epilogue.activation == GEMM_RELU) value = relu(value);
    if (epilogue.activation == GEMM_GELU) value = gelu(value);
    store_element(epilogue.d, value, batch, row, col);
}

}  // namespace hopper
