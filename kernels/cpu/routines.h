/* Compiles every inner loop for one instruction set. The including file defines TARGET (a function
 * attribute), VECTOR_BYTES, PANEL_VECTORS and, if there is such an instruction, WIDEN_HALVES. It
 * then fills its instruction_set with ROUTINES.
 *
 * The loops use the vector types of GCC and Clang, so one source serves every processor. */
#include "formats.h"

#include "epilogue.h"

#define UNROLLED_EACH(index, count) _Pragma("GCC unroll 16") EACH(index, count)

#define LANES ((int)(VECTOR_BYTES / sizeof(REAL)))
#define PANEL_LINES (PANEL_VECTORS * LANES)
#define LINE_PITCH ((int64_t)(LINE_PITCH_BYTES / sizeof(REAL)))
#define FETCH_STEPS ((int64_t)(CACHE_LINE_BYTES / sizeof(REAL)))
#define VECTOR TYPED(vector)

enum {
    STRIP_LINES = 6,
    /* Where K is not contiguous, and each step is a run of its own: */
    SLAB_STEPS = 16, /* decoded together, then rearranged */
    RUNS_AHEAD = 4,  /* between the one fetched and the one decoded */
    SUMMED_RUNS = 8, /* read side by side, when not packed */
    /* Where it is: */
    DOT_LINES = 8, /* read side by side, when not packed */
};

_Static_assert(BAND_LINES % STRIP_LINES == 0 && STRIP_LINES % 3 == 0, "bands hold whole strips");
_Static_assert(STEP_BYTES / sizeof(float) * 128 * 128 <= 1 << 24, "a step of int8 is exact");

INLINE patch slab_of(patch part, int64_t step) {
    return (patch){part.line, part.lines, part.step + step, smaller(SLAB_STEPS, part.steps - step)};
}

/* One cache line of each of `runs` runs. */
INLINE void fetch(lookahead ahead, const int runs, int64_t element) {
    const char* line = ahead.start + (element * ahead.element_bits >> 3);
    UNROLLED_EACH(run, runs) {
        __builtin_prefetch(line, 0, 2);
        line += ahead.pitch_bytes;
        /* Otherwise the compiler keeps a pointer for each run, and runs out of registers. */
        __asm__("" : "+r"(line));
    }
}

INLINE void fetch_run(const matrix* from, int64_t offset, int64_t count) {
    const int bits = format_bits(from->format);
    const char* const start = (const char*)from->data + offset * bits / 8;
    for (int64_t byte = 0; byte < count * bits / 8; byte += CACHE_LINE_BYTES)
        __builtin_prefetch(start + byte, 0, 2);
}

#define REAL float
#define TYPED(name) name##_fp32
#include "microkernel.h"
#include "packing.h"
#include "unpacked.h"
#undef REAL
#undef TYPED

#define REAL double
#define TYPED(name) name##_fp64
#include "microkernel.h"
#include "packing.h"
#include "unpacked.h"
#undef REAL
#undef TYPED

#define TILE_OF(real) sizeof(real), STRIP_LINES, PANEL_VECTORS * VECTOR_BYTES / sizeof(real)
#define ROUTINES                                                                       \
    .fp32 = {TILE_OF(float), pack_lines_fp32, pack_panels_fp32, multiply_panels_fp32,  \
             multiply_unpacked_fp32, sizeof(float)},                                   \
    .fp64 = {TILE_OF(double), pack_lines_fp64, pack_panels_fp64, multiply_panels_fp64, \
             multiply_unpacked_fp64, sizeof(double)},                                  \
    .decode = decode_fp32, .finish = finish
