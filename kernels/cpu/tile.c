/* The loops around the micro-kernel, for one tile of D on one thread:
 *
 *     for each step along K            the tile's left lines are packed once, and live in L3
 *       for each block of right lines  packed into panels, which live in L2
 *         for each strip of left lines it lives in L1 while it meets every panel
 *
 * Where one block is all that a tile has, and all of its K fits in L2, the schedule may hold it
 * there (`holds_right`). Tiles are then a few strips, and only the first of them packs the block.
 *
 * Sums gather in the workspace, block by block. After the last step, each band of them goes through
 * the epilogue while it is still in the cache.
 */
#include "native.h"

/* What one pass over the left lines works on. */
typedef struct {
    patch block;
    char *packed_left, *packed_right, *sums, *scratch;
    bool packs_left, keeps_left, keeps_sums;
} pass;

static void finish_band(const schedule* plan, const epilogue* output, int64_t line, int64_t lines,
                        patch block, const char* sums, char* scratch) {
    const int64_t real_bytes = plan->reals->real_bytes;
    if (output->right_contiguous) {
        for (int64_t i = 0; i < lines; ++i)
            plan->instructions->finish(output, line + i, block.line, block.lines,
                                       sums + i * plan->block_lines * real_bytes);
        return;
    }
    transpose(real_bytes, sums, plan->block_lines, lines, block.lines, scratch, BAND_LINES);
    for (int64_t i = 0; i < block.lines; ++i)
        plan->instructions->finish(output, line, block.line + i, lines,
                                   scratch + i * BAND_LINES * real_bytes);
}

/* Where the next strip is: still in the operand if this pass packs it, else after this one. */
static lookahead next_strip(const schedule* plan, const tile* work, const pass* now, int64_t line,
                            const char* packed) {
    const int64_t strip_lines = plan->reals->strip_lines, next = line + strip_lines;
    if (now->packs_left && work->left.k_contiguous && next < work->left_lines)
        return runs_from(&work->left, next, now->block.step);
    if (plan->holds_right && work->left.k_contiguous) { /* the next step, or the next tile */
        const int64_t step = now->block.step + now->block.steps;
        return step < work->k ? runs_from(&work->left, 0, step) : runs_from(&work->left, next, 0);
    }
    return (lookahead){packed + strip_lines * LINE_PITCH_BYTES, LINE_PITCH_BYTES,
                       8 * plan->reals->packed_bytes};
}

static lookahead output_ahead(const tile* work, patch block, int64_t line) {
    const matrix* d = &work->output.d;
    if (block.step + block.steps < work->k || !work->output.right_contiguous) return (lookahead){0};
    const int bytes = format_bits(d->format) / 8;
    return (lookahead){(const char*)d->data + offset_of(d, line, block.line) * bytes,
                       d->line_stride * bytes, 8 * bytes};
}

/* A strip that meets only one panel is not worth a copy. */
static bool can_stay_in_place(const schedule* plan, const pass* now, patch strip) {
    const arithmetic* reals = plan->reals;
    const bool is_whole = strip.lines == reals->strip_lines &&
                          strip.steps * reals->packed_bytes % CACHE_LINE_BYTES == 0;
    const bool is_used_once = !now->keeps_left && now->block.lines <= reals->panel_lines;
    return plan->packs_nothing || (reals->reads_left_in_place && is_whole && is_used_once);
}

static void compute_band(const schedule* plan, const tile* work, const pass* now, int64_t first) {
    const arithmetic* reals = plan->reals;
    const patch block = now->block;
    const int64_t lines = smaller(BAND_LINES, work->left_lines - first);
    const int64_t row_bytes = plan->block_lines * reals->real_bytes;
    char* const band = now->packed_left + (now->keeps_left ? first * LINE_PITCH_BYTES : 0);
    char* const sums = now->sums + (now->keeps_sums ? first * row_bytes : 0);
    /* A strip at a time is best, except that transposing wants whole cache lines of the source. */
    const bool packs_strips = now->packs_left && work->left.k_contiguous;
    if (now->packs_left && !packs_strips)
        reals->pack_lines(&work->left, (patch){first, lines, block.step, block.steps}, band,
                          now->scratch);

    for (int64_t line = 0; line < lines; line += reals->strip_lines) {
        const patch strip = {first + line, smaller(reals->strip_lines, lines - line), block.step,
                             block.steps};
        char* const packed =
            band + (packs_strips && !now->keeps_left ? 0 : line * LINE_PITCH_BYTES);
        const bool is_in_place = packs_strips && can_stay_in_place(plan, now, strip);
        if (packs_strips && !is_in_place)
            reals->pack_lines(&work->left, strip, packed, now->scratch);
        const lookahead stored = runs_from(&work->left, strip.line, strip.step);
        const strip_product product = {
            .left = is_in_place ? stored.start : packed,
            .left_pitch_bytes = is_in_place ? stored.pitch_bytes : LINE_PITCH_BYTES,
            .right = now->packed_right,
            .left_lines = strip.lines,
            .right_lines = block.lines,
            .steps = block.steps,
            .sums = sums + line * row_bytes,
            .sums_pitch = plan->block_lines,
            .adds = block.step > 0,
            .integer = work->output.sums_format == GEMM_INT32,
            .ahead = next_strip(plan, work, now, strip.line, packed),
            .output = output_ahead(work, block, strip.line),
        };
        if (plan->packs_right)
            reals->multiply_panels(&product);
        else
            reals->multiply_unpacked(&product, &work->right, block, now->scratch);
    }
    if (block.step + block.steps == work->k)
        finish_band(plan, &work->output, first, lines, block, sums, now->scratch);
}

static bool is_packed_already(const schedule* plan, const operand* right, const operand* packed) {
    return plan->holds_right && right->codes.data == packed->codes.data &&
           right->codes.origin == packed->codes.origin && right->first_line == packed->first_line;
}

void compute_tile(const schedule* plan, const tile* work, worker_memory* memory) {
    char* const workspace = memory->workspace;
    const bool packs_right =
        plan->packs_right && !is_packed_already(plan, &work->right, &memory->packed_right);
    memory->packed_right = work->right;
    const arithmetic* reals = plan->reals;
    const int64_t sums_rows = round_up(work->left_lines, reals->strip_lines);
    /* What is used only once goes to the same place each time, and so stays in the cache. */
    pass now = {
        .packed_left = workspace,
        .scratch = workspace + plan->scratch_at,
        .keeps_left = work->right_lines > plan->block_lines,
        .keeps_sums = work->k > plan->steps,
    };
    for (int64_t step = 0; step < work->k; step += plan->steps)
        for (int64_t line = 0; line < work->right_lines; line += plan->block_lines) {
            now.block = (patch){line, smaller(plan->block_lines, work->right_lines - line), step,
                                smaller(plan->steps, work->k - step)};
            now.packs_left = line == 0 || plan->packs_nothing;
            now.sums = workspace + plan->sums_at +
                       (now.keeps_sums ? line * sums_rows * reals->real_bytes : 0);
            now.packed_right = workspace + plan->right_at;
            if (plan->holds_right)
                now.packed_right += step * plan->block_lines * reals->packed_bytes;
            if (packs_right)
                reals->pack_panels(&work->right, now.block, now.packed_right, now.scratch);
            for (int64_t band = 0; band < work->left_lines; band += BAND_LINES)
                compute_band(plan, work, &now, band);
        }
}
