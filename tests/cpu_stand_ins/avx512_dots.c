/* kernels/cpu/avx512_dots.c with vdpbf16ps in plain C, after Intel's description of it. */
#include "cpu/native.h"

typedef union {
    float fp32[16];
    uint32_t words[16];
} lanes;

static float widened(uint32_t code) {
    return (lanes){.words = {code & 0x7F80 ? code << 16 : 0}}.fp32[0];
}

__attribute__((noinline)) static void vdpbf16ps(void* to, const void* first, const void* second) {
    lanes sums, x, y;
    __builtin_memcpy(&sums, to, 64);
    __builtin_memcpy(&x, first, 64);
    __builtin_memcpy(&y, second, 64);
    for (int shift = 16; shift >= 0; shift -= 16)
        for (int i = 0; i < 16; ++i)
            sums.fp32[i] += widened(x.words[i] >> shift) * widened(y.words[i] >> shift);
    __builtin_memcpy(to, &sums, 64);
}

static bool has_bf16(void) { return AVX512.is_available(); }

#define STAND_INS
#define BF16_DOTS(sums, right, left) vdpbf16ps(&(sums), &(right), &(left))
#include "cpu/avx512_dots.c"
