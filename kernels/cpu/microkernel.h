/* The micro-kernel. Included by routines.h for each real type.
 *
 * A register tile is STRIP_LINES rows of PANEL_VECTORS vectors. Each step loads the vectors from a
 * panel and broadcasts one element of each left line: 12 sums in AVX2's 16 registers, 24 in
 * AVX-512's 32. The last panel is only as many vectors wide as it needs.
 */

typedef uint32_t TYPED(words) __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t TYPED(integers) __attribute__((vector_size(LANES * 4)));

INLINE void TYPED(add_step)(VECTOR sums[][PANEL_VECTORS], const REAL* left, const REAL* right,
                            const int rows, const int vectors) {
    VECTOR panel[PANEL_VECTORS];
    UNROLLED_EACH(v, vectors) panel[v] = ((const VECTOR*)right)[v];
    UNROLLED_EACH(row, rows)
        UNROLLED_EACH(v, vectors) sums[row][v] += left[row * LINE_PITCH] * panel[v];
}

/* `rows` and `vectors` are constants wherever this is inlined, so the sums stay in registers. */
INLINE void TYPED(multiply_tile)(const strip_product* product, const REAL* right, REAL* out,
                                 const int rows, const int vectors) {
    const REAL* const left = product->left;
    const int64_t steps = product->steps, pitch = product->sums_pitch, width = vectors * LANES;
    VECTOR sums[STRIP_LINES][PANEL_VECTORS];
    UNROLLED_EACH(row, rows)
        UNROLLED_EACH(v, vectors) {
            sums[row][v] = (VECTOR){0};
            __builtin_prefetch(out + row * pitch + v * LANES, 1);
        }
    int64_t step = 0;
    for (; step + FETCH_STEPS <= steps; step += FETCH_STEPS) {
        if (right == product->right) fetch(product->ahead, STRIP_LINES, step); /* once is enough */
#pragma GCC unroll 4
        for (int i = 0; i < FETCH_STEPS; ++i)
            TYPED(add_step)(sums, left + step + i, right + (step + i) * width, rows, vectors);
    }
    for (; step < steps; ++step)
        TYPED(add_step)(sums, left + step, right + step * width, rows, vectors);
    if (sizeof(REAL) == 4 && product->integer) {
        /* One step's sum of int8 products is exact in fp32. The total wraps, as int32 sums do. */
        const uint32_t kept = product->adds ? UINT32_MAX : 0;
        UNROLLED_EACH(row, rows)
            UNROLLED_EACH(v, vectors) {
                TYPED(words)* const total = (TYPED(words)*)(out + row * pitch) + v;
                *total = (*total & kept) +
                         (TYPED(words)) __builtin_convertvector(sums[row][v], TYPED(integers));
            }
        return;
    }
    if (product->adds)
        UNROLLED_EACH(row, rows)
            UNROLLED_EACH(v, vectors) sums[row][v] += ((const VECTOR*)(out + row * pitch))[v];
    UNROLLED_EACH(row, rows)
        UNROLLED_EACH(v, vectors) ((VECTOR*)(out + row * pitch))[v] = sums[row][v];
}

/* Edges take the smallest of a few tiles that covers them. */
TARGET static void TYPED(multiply_panels)(const strip_product* product) {
    const int64_t rows = product->left_lines;
    for (int64_t line = 0; line < product->right_lines; line += PANEL_LINES) {
        const REAL* const panel = (const REAL*)product->right + line * product->steps;
        REAL* const out = (REAL*)product->sums + line;
        fetch_output(product, line, PANEL_LINES);
        const int64_t vectors = ceil_div(product->right_lines - line, LANES);
        if (vectors < PANEL_VECTORS) {
            UNROLLED_EACH(narrow, PANEL_VECTORS - 1)
                if (vectors == narrow + 1)
                    TYPED(multiply_tile)(product, panel, out, STRIP_LINES, narrow + 1);
        } else if (rows <= STRIP_LINES / 3)
            TYPED(multiply_tile)(product, panel, out, STRIP_LINES / 3, PANEL_VECTORS);
        else if (rows <= 2 * STRIP_LINES / 3)
            TYPED(multiply_tile)(product, panel, out, 2 * STRIP_LINES / 3, PANEL_VECTORS);
        else
            TYPED(multiply_tile)(product, panel, out, STRIP_LINES, PANEL_VECTORS);
    }
}
