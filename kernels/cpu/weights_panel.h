/* The inner loops for packed weights. Included once for each instruction set, with NAMED, TARGET,
 * LANES and TALL_ROWS defined, and NIBBLE_VALUES if one instruction can look sixteen floats up. */

typedef float NAMED(floats) __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t NAMED(words) __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t NAMED(bits) __attribute__((vector_size(4 * LANES)));

SPECIALISED NAMED(floats) NAMED(lowest_codes)(NAMED(words) words, const int bits) {
#ifdef NIBBLE_VALUES
    if (bits == 4) return NIBBLE_VALUES(words);
#endif
    const NAMED(words) on_top = (NAMED(words))((NAMED(bits))words << (32 - bits));
    return __builtin_convertvector(on_top >> (32 - bits), NAMED(floats));
}

/* A register tile of `rows` by `vectors`, over all of K. */
SPECIALISED void NAMED(tile)(const panel_product* of, int64_t row, int first_vector, const int rows,
                             const int vectors, const int bits, const bool has_zeros) {
    const int word_steps = 32 / bits;
    const float* const a = of->a + row * of->a_pitch;
    NAMED(floats)* const totals = (NAMED(floats)*)of->sums + row * PANEL_VECTORS + first_vector;
    UNROLLED(r, rows) UNROLLED(v, vectors) totals[r * PANEL_VECTORS + v] = (NAMED(floats)){0};

    const char* group = of->panel;
    for (int64_t first = 0; first < of->k; first += of->group_steps, group += of->group_bytes) {
        const NAMED(floats)* const scales = (const NAMED(floats)*)group + first_vector;
        const NAMED(floats)* const zeros = scales + PANEL_VECTORS;
        const NAMED(words)* next = (const NAMED(words)*)(zeros + (has_zeros ? PANEL_VECTORS : 0));
        const int64_t end = smaller(first + of->group_steps, of->k);
        NAMED(floats) sums[TALL_ROWS][PANEL_VECTORS];
        UNROLLED(r, rows) UNROLLED(v, vectors) sums[r][v] = (NAMED(floats)){0};
        for (int64_t k = first; k < end; k += word_steps, next += PANEL_VECTORS) {
            /* The processor's own prefetcher stops at every page. */
            UNROLLED(line, (vectors * LANES + 15) / 16)
                __builtin_prefetch((const char*)next + FETCH_AHEAD_BYTES + 64 * line, 0, 2);
            NAMED(words) words[PANEL_VECTORS];
            UNROLLED(v, vectors) words[v] = next[v];
            /* Unrolled, it has the compiler load A too early and run out of registers. */
#pragma GCC unroll 1
            for (int step = 0; step < word_steps; ++step) {
                NAMED(floats) weights[PANEL_VECTORS];
                UNROLLED(v, vectors) {
                    weights[v] = NAMED(lowest_codes)(words[v], bits);
                    if (has_zeros) weights[v] -= zeros[v];
                    words[v] >>= bits;
                }
                UNROLLED(r, rows) UNROLLED(v, vectors)
                    sums[r][v] += a[r * of->a_pitch + k + step] * weights[v];
            }
        }
        UNROLLED(r, rows)
            UNROLLED(v, vectors) totals[r * PANEL_VECTORS + v] += sums[r][v] * scales[v];
    }
}

/* Tall tiles share each decoded weight among many rows. Wide ones keep enough sums in flight. */
SPECIALISED void NAMED(all_rows)(const panel_product* of, const int bits, const bool has_zeros) {
    int64_t row = 0;
    for (; row + TALL_ROWS <= of->rows; row += TALL_ROWS)
        for (int vector = 0; vector < PANEL_VECTORS; vector += 2)
            NAMED(tile)(of, row, vector, TALL_ROWS, 2, bits, has_zeros);
    for (; row + 2 <= of->rows; row += 2) NAMED(tile)(of, row, 0, 2, PANEL_VECTORS, bits, has_zeros);
    if (row < of->rows) NAMED(tile)(of, row, 0, 1, PANEL_VECTORS, bits, has_zeros);
}

TARGET static void NAMED(multiply)(const panel_product* of) {
    if (of->bits == 4)
        of->has_zeros ? NAMED(all_rows)(of, 4, true) : NAMED(all_rows)(of, 4, false);
    else
        of->has_zeros ? NAMED(all_rows)(of, 8, true) : NAMED(all_rows)(of, 8, false);
}

#undef NAMED
#undef TARGET
#undef LANES
#undef TALL_ROWS
#undef NIBBLE_VALUES
