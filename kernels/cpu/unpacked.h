/* For up to MOST_UNPACKED_LINES left lines, where the right operand is read once and packing it
 * would cost more than multiplying it. It is read as it is stored, a few runs at a time. If they
 * have to be decoded, the next few are fetched meanwhile; if not, the processor does that better.
 * Included by routines.h for each real type. */

/* A sum is added to its total: as int32, or as a real. */
INLINE void TYPED(add_to)(const strip_product* product, int64_t at, REAL sum, bool adds) {
    if (product->integer) {
        uint32_t* const total = (uint32_t*)product->sums + at;
        *total = (adds ? *total : 0) + (uint32_t)(int32_t)sum;
    } else {
        REAL* const total = (REAL*)product->sums + at;
        *total = adds ? *total + sum : sum;
    }
}

INLINE const REAL* TYPED(left_line)(const strip_product* product, int64_t row) {
    return (const REAL*)((const char*)product->left + row * product->left_pitch_bytes);
}

/* K is contiguous: dot products, with vectors along K. */
INLINE void TYPED(multiply_dots)(const strip_product* product, const operand* right, patch block,
                                 REAL* scratch) {
    const int64_t whole = block.steps - block.steps % FETCH_STEPS;
    for (int64_t first = 0, pitch; first < block.lines; first += DOT_LINES) {
        const patch group = {block.line + first, smaller(DOT_LINES, block.lines - first),
                             block.step, block.steps};
        const REAL* runs[DOT_LINES] = {TYPED(runs)(right, group, scratch, &pitch)};
        UNROLLED_EACH(i, DOT_LINES) runs[i] = runs[0] + smaller(i, group.lines - 1) * pitch;
        const lookahead ahead = runs_from(right, group.line + DOT_LINES, block.step);
        EACH(row, product->left_lines) {
            const REAL* const left = TYPED(left_line)(product, row);
            VECTOR sums[DOT_LINES] = {{0}};
            for (int64_t step = 0; step < whole; step += FETCH_STEPS) {
                if (runs[0] == scratch) fetch(ahead, DOT_LINES, step);
                UNROLLED_EACH(v, FETCH_STEPS / LANES)
                    UNROLLED_EACH(i, DOT_LINES)
                        sums[i] += ((const VECTOR*)(left + step))[v] *
                                   ((const VECTOR*)(runs[i] + step))[v];
            }
            REAL totals[DOT_LINES] = {0};
            UNROLLED_EACH(i, DOT_LINES)
                UNROLLED_EACH(lane, LANES) totals[i] += sums[i][lane];
            for (int64_t step = whole; step < block.steps; ++step)
                UNROLLED_EACH(i, DOT_LINES) totals[i] += left[step] * runs[i][step];
            EACH(i, group.lines)
                TYPED(add_to)(product, row * product->sums_pitch + first + i, totals[i],
                              product->adds);
        }
    }
}

/* K is not contiguous: each step adds a multiple of its run to a row of sums. */
INLINE void TYPED(multiply_runs)(const strip_product* product, const operand* right, patch block,
                                 REAL* scratch) {
    const int64_t whole = block.lines - block.lines % (2 * LANES);
    REAL* sums[MOST_UNPACKED_LINES];
    EACH(row, product->left_lines) {
        sums[row] = scratch + (SUMMED_RUNS + row) * round_up(block.lines, PANEL_LINES);
        memset(sums[row], 0, block.lines * sizeof(REAL));
    }
    for (int64_t first = 0, pitch; first < block.steps; first += SUMMED_RUNS) {
        const patch group = {block.line, block.lines, block.step + first,
                             smaller(SUMMED_RUNS, block.steps - first)};
        const REAL* const runs = TYPED(runs)(right, group, scratch, &pitch);
        const lookahead ahead = runs_from(right, block.line, group.step + SUMMED_RUNS);
        EACH(row, product->left_lines) {
            const REAL* const left = TYPED(left_line)(product, row) + first;
            for (int64_t line = 0; line < whole; line += 2 * LANES) {
                if (runs == scratch) fetch(ahead, SUMMED_RUNS, line);
                VECTOR* const total = (VECTOR*)(sums[row] + line);
                VECTOR low = total[0], high = total[1];
                EACH(step, group.steps) {
                    const VECTOR* const run = (const VECTOR*)(runs + step * pitch + line);
                    low += left[step] * run[0];
                    high += left[step] * run[1];
                }
                total[0] = low;
                total[1] = high;
            }
            for (int64_t line = whole; line < block.lines; ++line)
                EACH(step, group.steps) sums[row][line] += left[step] * runs[step * pitch + line];
        }
    }
    EACH(row, product->left_lines)
        EACH(line, block.lines)
            TYPED(add_to)(product, row * product->sums_pitch + line, sums[row][line],
                          product->adds);
}

TARGET static void TYPED(multiply_unpacked)(const strip_product* product, const operand* right,
                                            patch block, void* scratch) {
    if (right->k_contiguous)
        TYPED(multiply_dots)(product, right, block, scratch);
    else
        TYPED(multiply_runs)(product, right, block, scratch);
}
