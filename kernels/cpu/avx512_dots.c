/* AVX-512's dot products of words, for bf16 and int8, in a register tile of 12x32.
 *
 * VNNI multiplies unsigned bytes by signed ones. So 128 is added to the right operand as it is
 * packed, and each sum starts at -128 times the total of its left line.
 */
#include "native.h"

#ifdef HAS_DOT_UNITS
#include "words.h"

enum { STRIP_LINES = 12, PLUS_128 = -128 /* the bit that adds it when flipped */ };

#define DOTS(name, sums, right, left) \
    __asm__(name " %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left))

#ifndef STAND_INS /* the tests' plain C, for processors without these instructions */
#define BF16_DOTS(sums, right, left) DOTS("vdpbf16ps", sums, right, left)

static bool has_bf16(void) { return AVX512.is_available() && __builtin_cpu_supports("avx512bf16"); }
#endif

static bool has_vnni(void) { return AVX512.is_available() && __builtin_cpu_supports("avx512vnni"); }

typedef int32_t word __attribute__((may_alias));

INLINE __m512i add_dots(__m512i sums, __m512i right, __m512i left, const int bytes) {
    if (bytes == 2)
        BF16_DOTS(sums, right, left);
    else
        DOTS("vpdpbusd", sums, right, left);
    return sums;
}

INLINE int32_t excess_of(const char* line, int64_t line_bytes) {
    __m512i total = _mm512_setzero_si512();
    for (int64_t byte = 0; byte < line_bytes; byte += CACHE_LINE_BYTES)
        total = add_dots(total, _mm512_set1_epi8(PLUS_128), _mm512_load_si512(line + byte), 1);
    return _mm512_reduce_add_epi32(total);
}

/* `vectors` and `bytes` are constants wherever this is inlined, so the sums stay in registers. */
INLINE void multiply_tile(const strip_product* product, int64_t line, const int32_t* starts,
                          const int vectors, const int bytes) {
    const int64_t line_bytes = padded_bytes(product->steps, bytes), pitch = product->sums_pitch;
    const int64_t share = ceil_div(STRIP_LINES, ceil_div(product->right_lines, PANEL_LINES));
    const int64_t fetched = line / PANEL_LINES * share;
    const __m512i* right = (const __m512i*)((const char*)product->right + line * line_bytes);
    word* const out = (word*)product->sums + line;
    fetch_output(product, line, PANEL_LINES);
    __m512i sums[STRIP_LINES][2];
    UNROLLED_EACH(row, STRIP_LINES)
        UNROLLED_EACH(v, vectors) {
            sums[row][v] = _mm512_set1_epi32(starts[row]);
            __builtin_prefetch(out + row * pitch + v * SIDE, 1);
        }
    for (int64_t byte = 0; byte < line_bytes; byte += CACHE_LINE_BYTES) {
        fetch_share(product->ahead, fetched, smaller(fetched + share, STRIP_LINES), byte);
        const word* const left = (const word*)((const char*)product->left + byte);
#pragma GCC unroll 2
        for (int i = 0; i < SIDE; ++i, right += 2)
            UNROLLED_EACH(row, STRIP_LINES) {
                const __m512i each = _mm512_set1_epi32(left[row * (LINE_PITCH_BYTES / 4) + i]);
                UNROLLED_EACH(v, vectors)
                    sums[row][v] = add_dots(sums[row][v], right[v], each, bytes);
            }
    }
    UNROLLED_EACH(row, STRIP_LINES)
        UNROLLED_EACH(v, vectors) {
            __m512i* const total = (__m512i*)(out + row * pitch) + v;
            if (!product->adds)
                *total = sums[row][v];
            else if (bytes == 2)
                *total = (__m512i)((__m512)*total + (__m512)sums[row][v]);
            else
                *total = _mm512_add_epi32(*total, sums[row][v]);
        }
}

INLINE void multiply_strip(const strip_product* product, const int bytes) {
    int32_t starts[STRIP_LINES] = {0};
    for (int row = 0; bytes == 1 && row < product->left_lines; ++row)
        starts[row] = -excess_of((const char*)product->left + row * LINE_PITCH_BYTES,
                                 padded_bytes(product->steps, bytes));
    for (int64_t line = 0; line < product->right_lines; line += PANEL_LINES)
        if (product->right_lines - line <= SIDE)
            multiply_tile(product, line, starts, 1, bytes);
        else
            multiply_tile(product, line, starts, 2, bytes);
}

TARGET static void multiply_bf16(const strip_product* product) { multiply_strip(product, 2); }
TARGET static void multiply_int8(const strip_product* product) { multiply_strip(product, 1); }

PACKER(pack_lines_bf16, 2, false, STRIP_LINES, 0)
PACKER(pack_lines_int8, 1, false, STRIP_LINES, 0)
PACKER(pack_panels_bf16, 2, true, SIDE, 0)
PACKER(pack_panels_int8, 1, true, SIDE, PLUS_128)

const dot_unit AVX512_BF16 = {"avx512_bf16", GEMM_BF16, has_bf16,
                              {4, STRIP_LINES, PANEL_LINES, pack_lines_bf16, pack_panels_bf16,
                               multiply_bf16, .packed_bytes = 2}};
const dot_unit AVX512_VNNI = {"avx512_vnni", GEMM_INT8, has_vnni,
                              {4, STRIP_LINES, PANEL_LINES, pack_lines_int8, pack_panels_int8,
                               multiply_int8, .packed_bytes = 1}};
#endif
