/* Chooses which operand goes left, the size of a tile, and the blocks within it. */
#include <unistd.h>

#include "native.h"

enum {
    /* With this few lines on one side, reading the other operand takes much of the time. */
    MOST_THIN_LINES = 64,
    THIN_STEPS = 64,
    /* Beyond this, packing is about 1% of the work, and the sums start to fall out of L3. */
    MOST_LEFT_LINES = 2048,
    MOST_RIGHT_LINES = 1024,
    /* Packing an element takes about as long as this many multiply-adds. */
    PACKING_COST = 24,
    /* Less work than this, in multiply-adds, is done before another thread could start on it. */
    LEAST_THREAD_WORK = 1 << 19,
    MOST_STRIP_BYTES = 32 << 10,
    /* Where nothing is packed, only memory counts, and it is quickest in long runs. */
    UNPACKED_STEP_BYTES = 64 << 10,
    MOST_RUN_LINES = 4096,
    /* Fewer right lines are used up sooner than the memory can bring the next strip. */
    LEAST_HELD_LINES = 256,
    LEAST_HELD_TILES = 4, /* for each thread */
    HELD_TILE_LINES = 32,
    MOST_THREAD_TILES = 4, /* that the search adds to its best */
    USUAL_L2_BYTES = 512 << 10,
};

/* Packed right lines get half of the L2 cache. */
static int64_t block_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    const long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (reported > 0) return reported / 2;
#endif
    return USUAL_L2_BYTES / 2;
}

/* The size of the fewest equal parts, none above `most`; `most` is a multiple of `multiple`. */
static int64_t even_part(int64_t total, int64_t most, int64_t multiple) {
    return round_up(ceil_div(total, ceil_div(total, most)), multiple);
}

static bool is_dot_unit(const arithmetic* reals) { return !reals->multiply_unpacked; }

static int64_t most_rows(const gemm_problem* problem) {
    int64_t rows = problem->groups ? 0 : problem->m;
    for (int64_t group = 0; group < problem->groups; ++group)
        rows = larger(rows, problem->group_rows[group]);
    return rows;
}

static int64_t count_row_tiles(const gemm_problem* problem, int64_t tile_rows) {
    int64_t tiles = problem->groups ? 0 : problem->batch * ceil_div(problem->m, tile_rows);
    for (int64_t group = 0; group < problem->groups; ++group)
        tiles += ceil_div(problem->group_rows[group], tile_rows);
    return tiles;
}

/* Vectors normally lie along D's contiguous axis. In a thin problem it matters more that the large
 * operand is read as it is stored, with no transposing. */
static bool puts_a_left(const gemm_problem* problem, int64_t rows, bool packs_right) {
    if (!packs_right) return rows <= problem->n;
    if (rows <= MOST_THIN_LINES && rows < problem->n) return !problem->tensors[GEMM_B].column_major;
    if (problem->n <= MOST_THIN_LINES && problem->n < rows)
        return !problem->tensors[GEMM_A].column_major;
    return !problem->tensors[GEMM_D].column_major;
}

static bool needs_no_packing(const gemm_problem* problem, const schedule* plan) {
    const gemm_tensor *tensors = problem->tensors, *a = &tensors[GEMM_A], *b = &tensors[GEMM_B];
    const int bits = 8 * plan->reals->real_bytes;
    return !plan->packs_right && format_bits(a->format) == bits && format_bits(b->format) == bits &&
           tensors[GEMM_SCALE_A].format == GEMM_ABSENT &&
           tensors[GEMM_SCALE_B].format == GEMM_ABSENT &&
           (plan->a_is_left ? !a->column_major : b->column_major);
}

/* How far the slowest thread is expected to fall behind, in tiles. Smaller tiles then pay, but not
 * on a few cores, nor where they cost much packing or cut a thin problem's long runs. */
static double expected_lag(const gemm_problem* problem, int64_t rows, const schedule* plan) {
    const bool is_thin = (plan->a_is_left ? rows : problem->n) <= MOST_THIN_LINES;
    const bool right_has_runs = plan->a_is_left ? !problem->tensors[GEMM_B].column_major
                                                : problem->tensors[GEMM_A].column_major;
    const bool packs_cheaply = !plan->packs_right || is_dot_unit(plan->reals);
    return plan->threads > 2 && packs_cheaply && !(is_thin && right_has_runs) ? 0.5 : 0;
}

/* Tries the grids of up to a few tiles a thread, for the one whose last thread ends soonest. */
static void choose_tiles(const gemm_problem* problem, int64_t rows, schedule* plan) {
    const int64_t strip = plan->reals->strip_lines, panel = plan->reals->panel_lines;
    const int64_t row_multiple = plan->a_is_left ? strip : panel;
    const int64_t col_multiple = plan->a_is_left ? panel : strip;
    const int64_t most_right = plan->packs_nothing ? MOST_RUN_LINES : MOST_RIGHT_LINES;
    const int64_t least_down = ceil_div(rows, plan->a_is_left ? MOST_LEFT_LINES : most_right);
    const int64_t least_across =
        ceil_div(problem->n, plan->a_is_left ? most_right : MOST_LEFT_LINES);
    const double lag = expected_lag(problem, rows, plan);
    double best_cost = 0;
    for (int64_t down = least_down; down < least_down + 4 * plan->threads; ++down) {
        const int64_t tile_rows = round_up(ceil_div(rows, down), row_multiple);
        const int64_t row_tiles = count_row_tiles(problem, tile_rows);
        for (int64_t across = least_across; across < least_across + 4 * plan->threads; ++across) {
            const int64_t tile_cols = round_up(ceil_div(problem->n, across), col_multiple);
            const int64_t tiles = row_tiles * ceil_div(problem->n, tile_cols);
            if (best_cost && tiles > MOST_THREAD_TILES * plan->threads + plan->tiles) break;
            const double cost = (ceil_div(tiles, plan->threads) + lag) *
                                (tile_rows * tile_cols + PACKING_COST * (tile_rows + tile_cols));
            if (best_cost && cost >= best_cost) continue;
            best_cost = cost;
            plan->tile_rows = tile_rows;
            plan->tile_cols = tile_cols;
            plan->tiles = tiles;
        }
    }
}

/* A dot unit multiplies so quickly that traffic between the caches decides. If L2 can hold enough
 * right lines for all of K, no sums leave it, and tiles can be small enough to even out threads. */
static void try_holding_right(const gemm_problem* problem, int64_t rows, schedule* plan) {
    const arithmetic* reals = plan->reals;
    const int64_t all_left = plan->a_is_left ? rows : problem->n;
    const int64_t all_right = plan->a_is_left ? problem->n : rows;
    const int64_t panel = reals->panel_lines, line_bytes = problem->k * reals->packed_bytes;
    const int64_t fitting = smaller(block_bytes() / line_bytes / panel * panel, MOST_BLOCK_LINES);
    if (!plan->packs_right || all_left <= MOST_THIN_LINES) return;
    if (problem->activation == GEMM_SWIGLU && plan->a_is_left) return; /* two blocks by turns */
    if (fitting < all_right && !(is_dot_unit(reals) && fitting >= LEAST_HELD_LINES)) return;
    const int64_t right = even_part(all_right, fitting, panel);
    const int64_t left = round_up(HELD_TILE_LINES, reals->strip_lines);
    const int64_t tile_rows = plan->a_is_left ? left : right;
    const int64_t tile_cols = plan->a_is_left ? right : left;
    const int64_t tiles = count_row_tiles(problem, tile_rows) * ceil_div(problem->n, tile_cols);
    if (tiles < LEAST_HELD_TILES * plan->threads) return;
    plan->holds_right = true;
    plan->tile_rows = tile_rows;
    plan->tile_cols = tile_cols;
    plan->tiles = tiles;
}

static void lay_out_workspace(const gemm_problem* problem, int64_t left_lines, int64_t right_lines,
                              schedule* plan) {
    const int64_t row_bytes = plan->block_lines * plan->reals->real_bytes;
    const int64_t blocks = ceil_div(right_lines, plan->block_lines);
    const int64_t left_bytes = (blocks > 1 ? left_lines : BAND_LINES) * LINE_PITCH_BYTES;
    const int64_t right_steps = plan->holds_right ? round_up(problem->k, plan->steps) : plan->steps;
    const int64_t right_bytes =
        plan->packs_right ? right_steps * plan->block_lines * plan->reals->packed_bytes : 0;
    const int64_t sums_bytes =
        (problem->k > plan->steps ? blocks * left_lines : BAND_LINES) * row_bytes;
    /* A band, rounded up to whole panels, of decoded lines or of transposed sums. */
    const int64_t scratch_bytes =
        round_up(BAND_LINES, plan->reals->panel_lines) * larger(LINE_PITCH_BYTES, row_bytes);
    plan->right_at = left_bytes;
    plan->sums_at = plan->right_at + round_up(right_bytes, CACHE_LINE_BYTES);
    plan->scratch_at = plan->sums_at + round_up(sums_bytes, CACHE_LINE_BYTES);
    plan->thread_bytes = plan->scratch_at + round_up(scratch_bytes, CACHE_LINE_BYTES);
}

schedule make_schedule(const gemm_problem* problem, const instruction_set* instructions,
                       const arithmetic* reals, int threads) {
    const int64_t rows = most_rows(problem);
    const double work =
        (double)problem->batch * problem->k *
        ((double)problem->m * problem->n + PACKING_COST * (problem->m + problem->n));
    const bool packs_right =
        is_dot_unit(reals) || smaller(rows, problem->n) > MOST_UNPACKED_LINES;
    schedule plan = {
        .instructions = instructions,
        .reals = reals,
        .a_is_left = puts_a_left(problem, rows, packs_right),
        .packs_right = packs_right,
        .threads =
            work / LEAST_THREAD_WORK < threads ? larger(1, work / LEAST_THREAD_WORK) : threads,
    };
    plan.packs_nothing = needs_no_packing(problem, &plan);
    choose_tiles(problem, rows, &plan);
    try_holding_right(problem, rows, &plan);
    plan.threads = smaller(plan.threads, plan.tiles);

    const int64_t left_lines = plan.a_is_left ? plan.tile_rows : plan.tile_cols;
    const int64_t right_lines = plan.a_is_left ? plan.tile_cols : plan.tile_rows;
    const int64_t packed_bytes = reals->packed_bytes, panel = reals->panel_lines;
    /* Wide, shallow blocks read a thin problem's large right operand in long runs. */
    const bool streams_right = plan.packs_right &&
                               (plan.a_is_left ? rows : problem->n) <= MOST_THIN_LINES &&
                               right_lines > 2 * MOST_THIN_LINES;
    /* A strip that meets many panels must stay in the L1 cache. */
    const bool is_tall = reals->strip_lines * STEP_BYTES > MOST_STRIP_BYTES;
    int64_t step_bytes = plan.packs_nothing ? UNPACKED_STEP_BYTES : STEP_BYTES;
    if (is_tall && right_lines > MOST_THIN_LINES)
        step_bytes = MOST_STRIP_BYTES / reals->strip_lines;
    const int64_t most_steps = streams_right ? THIN_STEPS : step_bytes / packed_bytes;
    plan.steps = even_part(problem->k, most_steps, CACHE_LINE_BYTES / packed_bytes);
    const int64_t fitting_panels = block_bytes() / (plan.steps * packed_bytes * panel);
    int64_t most_block_lines = plan.packs_nothing ? MOST_RUN_LINES : MOST_BLOCK_LINES;
    if (packs_right && !plan.holds_right)
        most_block_lines = smaller(larger(1, fitting_panels) * panel, most_block_lines);
    plan.block_lines = even_part(right_lines, most_block_lines, panel);
    lay_out_workspace(problem, left_lines, right_lines, &plan);
    return plan;
}
