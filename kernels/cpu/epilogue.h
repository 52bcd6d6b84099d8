/* From finished sums to D. The arithmetic is in fp64, except for a model's usual SwiGLU. Included
 * once for each instruction set, after formats.h. */

/* Within a few units in the last place. libm's exp would keep the loop around it scalar. */
INLINE double exponential(double x) {
    const double LOG2_E = 0x1.71547652b82fep0;
    const double LN_2_HIGH = 0x1.62e42feep-1, LN_2_LOW = 0x1.a39ef35793c76p-33;
    /* Adding this rounds to a whole number n, and leaves n's biased exponent in the low bits. */
    const double ROUNDER = 0x1.8p52 + 1023;
    const double above = x < -708 ? -708 : x, clamped = above > 709 ? 709 : above;
    union {
        double value;
        uint64_t bits;
    } power = {clamped * LOG2_E + ROUNDER};
    const double n = power.value - ROUNDER, rest = clamped - n * LN_2_HIGH - n * LN_2_LOW;
    power.bits <<= 52;
    double series = 1;
#pragma GCC unroll 13
    for (int term = 13; term > 0; --term) series = 1 + series * (rest * (1.0 / term));
    return x > 709 ? INFINITY : series * power.value;
}

/* x (1 + tanh u) / 2 equals x / (1 + e^-2u), which does not cancel for negative x. */
INLINE double gelu(double x) {
    const double SQRT_2_OVER_PI = 0.7978845608028654;
    return x / (1 + exponential(-2 * SQRT_2_OVER_PI * (x + 0.044715 * x * x * x)));
}

/* One of SwiGLU's two steps. */
TARGET static void apply_swiglu(const matrix* gates, int64_t offset, int64_t count,
                                double* restrict values) {
    if (!gates->data) {
        EACH(i, count) values[i] /= 1 + exponential(-values[i]);
        return;
    }
    double held[CHUNK];
    decode_fp64(gates, offset, count, held);
    EACH(i, count) values[i] *= held[i];
}

/* By the method of `exponential`. Far out it gives zero, and no slow subnormals. */
INLINE float silu_fp32(float gate) {
    const float LOG2_E = 0x1.715476p0f, LN_2_HIGH = 0x1.62e4p-1f, LN_2_LOW = 0x1.7f7d1cp-20f;
    const float ROUNDER = 0x1.8p23f + 127, FAR = 80;
    const float above = gate < -FAR ? -FAR : gate, x = above > FAR ? -FAR : -above;
    union {
        float value;
        uint32_t bits;
    } power = {x * LOG2_E + ROUNDER};
    const float n = power.value - ROUNDER, rest = x - n * LN_2_HIGH - n * LN_2_LOW;
    power.bits <<= 23;
    const float tail = 1.f / 24 + rest * (1.f / 120 + rest * (1.f / 720 + rest * (1.f / 5040)));
    const float series = 1 + rest * (1 + rest * (1.f / 2 + rest * (1.f / 6 + rest * tail)));
    return gate / (gate < -FAR ? INFINITY : 1 + series * power.value);
}

/* Both steps again, for fp32 sums with at most a bias. A short K would not hide the others. */
TARGET static void finish_swiglu_fp32(const epilogue* with, int64_t line, int64_t step,
                                      int64_t count, int64_t bias_stride, const float* sums) {
    for (int64_t done = 0; done < count; done += CHUNK) {
        const int64_t length = smaller(CHUNK, count - done);
        const int64_t d_offset = offset_of(&with->d, line, step) + done;
        float values[CHUNK];
        const float* from = sums + done;
        if (with->bias.data) {
            const int64_t offset = offset_of(&with->bias, line, step) + done * bias_stride;
            decode_fp32(&with->bias, offset, bias_stride ? length : 1, values);
            const float first = values[0];
            EACH(i, length) values[i] = from[i] + (bias_stride ? values[i] : first);
            from = values;
        }
        if (with->gates.data) {
            const float* gates = (float*)with->gates.data + offset_of(&with->gates, line, step);
            EACH(i, length) values[i] = from[i] * gates[done + i];
            encode_fp32(values, length, &with->d, d_offset);
        } else {
            float* restrict gates = (float*)with->d.data + d_offset;
            EACH(i, length) gates[i] = silu_fp32(from[i]);
        }
    }
}

/* Adds `factor` times a run of C or of the bias, which has one value for a whole column of D. */
TARGET static void add_term(const matrix* term, int64_t offset, bool varies, double factor,
                            int64_t count, double* restrict values) {
    double decoded[CHUNK];
    decode_fp64(term, offset, varies ? count : 1, decoded);
    if (varies)
        EACH(i, count) values[i] += factor * decoded[i];
    else
        EACH(i, count) values[i] += factor * decoded[0];
}

TARGET static void finish(const epilogue* with, int64_t line, int64_t step, int64_t count,
                          const void* sums) {
    const int64_t d_offset = offset_of(&with->d, line, step);
    const bool plain =
        with->alpha == 1 && !with->c.data && !with->bias.data && with->activation == GEMM_IDENTITY;
    if (plain && with->sums_format == GEMM_FP32) {
        encode_fp32(sums, count, &with->d, d_offset);
        return;
    }
    if (plain && with->sums_format == GEMM_INT32 && with->d.format == GEMM_INT32) {
        memcpy((int32_t*)with->d.data + d_offset, sums, count * sizeof(int32_t));
        return;
    }
    const matrix raw = {.data = (void*)sums, .format = with->sums_format};
    const int64_t c_offset = offset_of(&with->c, line, step);
    const int64_t bias_offset = offset_of(&with->bias, line, step);
    const int64_t bias_stride =
        with->right_contiguous ? with->bias.step_stride : with->bias.line_stride;
    const double alpha = with->alpha;
    if (with->activation == GEMM_SWIGLU && with->sums_format == GEMM_FP32 && alpha == 1 &&
        !with->c.data) {
        finish_swiglu_fp32(with, line, step, count, bias_stride, sums);
        return;
    }
    for (int64_t done = 0; done < count; done += CHUNK) {
        const int64_t length = smaller(CHUNK, count - done);
        double values[CHUNK];
        decode_fp64(&raw, done, length, values);
        EACH(i, length) values[i] *= alpha;
        if (with->c.data) add_term(&with->c, c_offset + done, true, with->beta, length, values);
        if (with->bias.data)
            add_term(&with->bias, bias_offset + done * bias_stride, bias_stride, 1, length, values);
        if (with->activation == GEMM_RELU)
            EACH(i, length) values[i] = values[i] < 0 ? 0 : values[i];
        if (with->activation == GEMM_GELU)
            EACH(i, length) values[i] = gelu(values[i]);
        if (with->activation == GEMM_SWIGLU)
            apply_swiglu(&with->gates, offset_of(&with->gates, line, step) + done, length, values);
        encode_fp64(values, length, &with->d, d_offset + done);
    }
}
