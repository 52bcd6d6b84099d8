/* Copies a patch of an operand into the order that a micro-kernel reads, decoded and scaled.
 * Included by routines.h for each real type.
 *
 * What lies past an edge feeds only sums that are never read. It is zeroed all the same, because
 * stray subnormals there would slow the multiplies. */

INLINE REAL TYPED(scale_at)(const operand* of, int64_t offset) {
    if (of->scales.format == GEMM_FP32) return ((const float*)of->scales.data)[offset];
    return of->scale_values[((const uint8_t*)of->scales.data)[offset]];
}

INLINE void TYPED(scale_line)(const operand* of, int64_t line, patch part, REAL* restrict values) {
    const int64_t length = of->scale_steps;
    int64_t offset = offset_of(&of->scales, line / of->scale_lines, part.step / length);
    for (int64_t at = 0, block_end = length - part.step % length; at < part.steps;
         block_end += length, offset += of->scales.step_stride) {
        const int64_t end = smaller(block_end, part.steps);
        const REAL scale = TYPED(scale_at)(of, offset);
        for (; at + LANES <= end; at += LANES) *(VECTOR*)(values + at) *= scale;
        for (; at < end; ++at) values[at] *= scale;
    }
}

/* One scale for each of `lines` lines, at one step. */
INLINE void TYPED(gather_scales)(const operand* of, int64_t first, int64_t lines, int64_t step,
                                 REAL* restrict scales) {
    int64_t offset = offset_of(&of->scales, first / of->scale_lines, step / of->scale_steps);
    for (int64_t line = 0, within = first % of->scale_lines; line < lines; ++line) {
        scales[line] = TYPED(scale_at)(of, offset);
        if (++within < of->scale_lines) continue;
        within = 0;
        offset += of->scales.line_stride;
    }
}

/* Decodes a patch as it is stored: a run for each line if K is contiguous, else for each step. */
TARGET __attribute__((noinline)) static void TYPED(decode_patch)(const operand* from, patch part,
                                                                 REAL* to, int64_t pitch) {
    const int64_t first = from->first_line + part.line;
    if (from->k_contiguous) {
        for (int64_t line = first; line < first + part.lines; ++line, to += pitch) {
            TYPED(decode)(&from->codes, offset_of(&from->codes, line, part.step), part.steps, to);
            if (from->scales.data) TYPED(scale_line)(from, line, part, to);
        }
        return;
    }
    REAL scales[MOST_BLOCK_LINES];
    for (int64_t step = part.step; step < part.step + part.steps; ++step, to += pitch) {
        /* The runs are too short and too far apart for the processor to see them coming. */
        fetch_run(&from->codes, offset_of(&from->codes, first, step + RUNS_AHEAD), part.lines);
        TYPED(decode)(&from->codes, offset_of(&from->codes, first, step), part.lines, to);
        if (!from->scales.data) continue;
        if (step == part.step || step % from->scale_steps == 0)
            TYPED(gather_scales)(from, first, part.lines, step, scales);
        EACH(i, part.lines) to[i] *= scales[i];
    }
}

/* The runs of decode_patch, in place if they need no decoding. */
INLINE const REAL* TYPED(runs)(const operand* from, patch part, REAL* scratch, int64_t* pitch) {
    const matrix* codes = &from->codes;
    if (format_bits(codes->format) == 8 * sizeof(REAL) && !from->scales.data) {
        *pitch = from->k_contiguous ? codes->line_stride : codes->step_stride;
        return (const REAL*)codes->data + offset_of(codes, from->first_line + part.line, part.step);
    }
    *pitch = from->k_contiguous ? LINE_PITCH : round_up(part.lines, PANEL_LINES);
    TYPED(decode_patch)(from, part, scratch, *pitch);
    return scratch;
}

TARGET static void TYPED(pack_lines)(const operand* from, patch part, void* to, void* scratch) {
    for (int64_t line = part.lines; line % STRIP_LINES; ++line)
        memset((REAL*)to + line * LINE_PITCH, 0, part.steps * sizeof(REAL));
    if (from->k_contiguous) {
        TYPED(decode_patch)(from, part, to, LINE_PITCH);
        return;
    }
    for (int64_t step = 0, pitch; step < part.steps; step += SLAB_STEPS) {
        const patch slab = slab_of(part, step);
        const REAL* runs = TYPED(runs)(from, slab, scratch, &pitch);
        transpose(sizeof(REAL), runs, pitch, slab.steps, slab.lines, (REAL*)to + step, LINE_PITCH);
    }
}

TARGET static void TYPED(pack_panels)(const operand* from, patch part, void* target,
                                      void* scratch) {
    REAL* const to = target;
    const int64_t whole = part.lines - part.lines % PANEL_LINES;
    const int64_t last_width = round_up(part.lines - whole, LANES);
    if (part.lines % LANES)
        memset(to + whole * part.steps, 0, last_width * part.steps * sizeof(REAL));
    int64_t pitch;
    if (from->k_contiguous) {
        for (int64_t line = 0; line < part.lines; line += PANEL_LINES) {
            const patch panel = {part.line + line, smaller(PANEL_LINES, part.lines - line),
                                 part.step, part.steps};
            const REAL* runs = TYPED(runs)(from, panel, scratch, &pitch);
            transpose(sizeof(REAL), runs, pitch, panel.lines, part.steps, to + line * part.steps,
                      line < whole ? PANEL_LINES : last_width);
        }
        return;
    }
    for (int64_t step = 0; step < part.steps; step += SLAB_STEPS) {
        const patch slab = slab_of(part, step);
        const REAL* runs = TYPED(runs)(from, slab, scratch, &pitch);
        for (int64_t line = 0; line < part.lines; line += PANEL_LINES) {
            const int64_t width = line < whole ? PANEL_LINES : last_width;
            REAL* const panel = to + line * part.steps + step * width;
            const int64_t lines = part.lines - line;
            EACH(i, slab.steps) {
                const REAL* const run = runs + i * pitch + line;
                /* A constant size makes the usual copy a few vector moves. */
                if (lines >= PANEL_LINES)
                    UNROLLED_EACH(v, PANEL_VECTORS)
                        ((VECTOR*)(panel + i * width))[v] = ((const VECTOR*)run)[v];
                else
                    memcpy(panel + i * width, run, lines * sizeof(REAL));
            }
        }
    }
}
