/* Packing for the dot units. A *word* is 32 bits of one line: two bf16 or four int8 along K.
 *
 * Packed left lines are their words in order. A panel is 32 right lines, with the first word of
 * each, then the second, and so on. Both are filled with zeros to a whole cache line along K.
 */
#include <cpuid.h>
#include <immintrin.h>

#include "native.h"

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl")))
#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED_EACH(index, count) \
    _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

enum {
    SIDE = 16, /* words in a vector, and vectors in a square */
    PANEL_LINES = 2 * SIDE,
    PANEL_ROW_BYTES = 4 * PANEL_LINES,
};

static inline int64_t padded_bytes(int64_t steps, int bytes) {
    return round_up(steps * bytes, CACHE_LINE_BYTES);
}

INLINE void transpose_words(__m512i square[SIDE]) {
    __m512i mixed[SIDE];
    UNROLLED_EACH(i, 8) {
        mixed[2 * i] = _mm512_unpacklo_epi32(square[2 * i], square[2 * i + 1]);
        mixed[2 * i + 1] = _mm512_unpackhi_epi32(square[2 * i], square[2 * i + 1]);
    }
    UNROLLED_EACH(i, 4)
        UNROLLED_EACH(j, 2) {
            const __m512i upper = mixed[4 * i + j], lower = mixed[4 * i + j + 2];
            square[4 * i + 2 * j] = _mm512_unpacklo_epi64(upper, lower);
            square[4 * i + 2 * j + 1] = _mm512_unpackhi_epi64(upper, lower);
        }
    /* Each 4x4 part is now transposed in itself. It remains to move the parts. */
    UNROLLED_EACH(i, 2)
        UNROLLED_EACH(j, 4) {
            const __m512i upper = square[8 * i + j], lower = square[8 * i + j + 4];
            mixed[8 * i + j] = _mm512_shuffle_i32x4(upper, lower, 0x88);
            mixed[8 * i + j + 4] = _mm512_shuffle_i32x4(upper, lower, 0xDD);
        }
    UNROLLED_EACH(j, 8) {
        square[j] = _mm512_shuffle_i32x4(mixed[j], mixed[j + 8], 0x88);
        square[j + 8] = _mm512_shuffle_i32x4(mixed[j], mixed[j + 8], 0xDD);
    }
}

static inline uint64_t first_bits(int64_t count) {
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

/* K is contiguous: a vector for each line. A masked load does not touch what it leaves out. */
INLINE void load_lines(lookahead at, int64_t lines, int64_t length_bytes, bool fetches,
                       __m512i square[SIDE]) {
    const uint64_t mask = first_bits(length_bytes);
    UNROLLED_EACH(i, SIDE) {
        const char* const run = at.start + i * at.pitch_bytes;
        if (fetches) __builtin_prefetch(run + SIDE * at.pitch_bytes, 0, 2);
        square[i] = i < lines ? _mm512_maskz_loadu_epi8(mask, run) : _mm512_setzero_si512();
    }
}

/* K is not contiguous: a vector for each word along K, put together from two or four runs. */
INLINE void load_steps(lookahead at, int64_t lines, int64_t steps, const int bytes, bool fetches,
                       __m512i square[SIDE]) {
    const __mmask16 mask = first_bits(lines);
    const char* run = at.start;
    UNROLLED_EACH(i, SIDE) {
        square[i] = _mm512_setzero_si512();
        UNROLLED_EACH(part, 4 / bytes) {
            if (i * (4 / bytes) + part >= steps) continue;
            if (fetches) __builtin_prefetch(run + CACHE_LINE_BYTES / bytes * at.pitch_bytes, 0, 2);
            const __m512i wide = bytes == 2
                                     ? _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, run))
                                     : _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, run));
            square[i] |= _mm512_slli_epi32(wide, 8 * bytes * part);
            run += at.pitch_bytes;
        }
    }
}

/* Packs squares in the order that they are stored, up to a multiple of `line_multiple` lines.
 * `flipped` bits are inverted in every byte. */
INLINE void pack_words(const operand* from, patch part, char* to, const int bytes,
                       const bool as_panels, const int line_multiple, const char flipped) {
    const int64_t depth = CACHE_LINE_BYTES / bytes, line_bytes = padded_bytes(part.steps, bytes);
    const int64_t down = ceil_div(round_up(part.lines, line_multiple), SIDE);
    const int64_t deep = line_bytes / CACHE_LINE_BYTES;
    const bool along_k = from->k_contiguous;
    const lookahead corner = runs_from(from, part.line, part.step);
    for (int64_t outer = 0; outer < (along_k ? down : deep); ++outer)
        for (int64_t inner = 0; inner < (along_k ? deep : down); ++inner) {
            const int64_t line = SIDE * (along_k ? outer : inner);
            const int64_t step = depth * (along_k ? inner : outer);
            const int64_t lines = larger(0, part.lines - line), steps = part.steps - step;
            lookahead at = corner;
            at.start += outer * (along_k ? SIDE : depth) * at.pitch_bytes +
                        inner * (along_k ? CACHE_LINE_BYTES : SIDE * bytes);
            __m512i square[SIDE];
            /* The micro-kernel has fetched left lines already. */
            if (along_k)
                load_lines(at, lines, steps * bytes, as_panels, square);
            else
                load_steps(at, lines, steps, bytes, line % depth == 0, square);
            if (along_k == as_panels) transpose_words(square);
            char* const first = as_panels
                                    ? to + (line - line % PANEL_LINES) * line_bytes +
                                          step * bytes * PANEL_LINES + line % PANEL_LINES * 4
                                    : to + line * LINE_PITCH_BYTES + step * bytes;
            UNROLLED_EACH(i, SIDE)
                if (as_panels || line + i < round_up(part.lines, line_multiple))
                    _mm512_store_si512(first + i * (as_panels ? PANEL_ROW_BYTES : LINE_PITCH_BYTES),
                                       square[i] ^ _mm512_set1_epi8(flipped));
        }
}

/* The pack_lines and pack_panels of an arithmetic. */
#define PACKER(name, ...)                                                               \
    TARGET static void name(const operand* from, patch part, void* to, void* scratch) { \
        (void)scratch;                                                                  \
        pack_words(from, part, to, __VA_ARGS__);                                        \
    }

/* A panel's share of the fetching of the next strip, at one cache line along K. */
INLINE void fetch_share(lookahead ahead, int64_t first, int64_t end, int64_t byte) {
    for (int64_t line = first; line < end; ++line)
        __builtin_prefetch(ahead.start + line * ahead.pitch_bytes + byte, 0, 2);
}
