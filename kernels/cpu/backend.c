/* The entry points of abi.h on a CPU. A variant is an instruction set or a dot unit. Threads
 * share nothing but the counters that they draw tiles from, so none waits until the end. */
#include "abi_text.h"
#include "native.h"
#include "pool.h"
#include "shares.h"
#include "weights.h"

enum { CODES_OF_A_BYTE = 256 };

/* The fastest first. */
static const instruction_set* const INSTRUCTION_SETS[] = {
#ifdef __x86_64__
    &AVX512, &AVX2,
#endif
    &PORTABLE, NULL};

static const dot_unit* const DOT_UNITS[] = {
#ifdef HAS_DOT_UNITS
    &AMX_BF16, &AMX_INT8, &AVX512_BF16, &AVX512_VNNI,
#endif
    NULL};

typedef struct {
    const gemm_problem* problem;
    schedule plan;
    int64_t held_bytes; /* for each thread: a tile of SwiGLU's gates */
    float scale_values[2][CODES_OF_A_BYTE]; /* by GEMM_A and GEMM_B */
    weights_plan* weights; /* for integer weights in groups, in place of all the above */
} native_plan;

typedef struct {
    const native_plan* native;
    const gemm_arguments* arguments;
    char* workspace;
    double alpha;
    share* shares;
} launch;

/* Where a tile lies in the problem. */
typedef struct {
    int64_t entry, weights; /* along the batch axis of D, and of B */
    int64_t row, rows, col, cols;
} place;

/* A thread's position among the groups, since the tiles that it draws mostly go up. */
typedef struct {
    int64_t group, first_row, first_row_tile;
} cursor;

static place locate(const gemm_problem* problem, const schedule* plan, int64_t index, cursor* at) {
    const int64_t cols = problem->tensors[GEMM_D].cols;
    const int64_t across = ceil_div(cols, plan->tile_cols), row_tiles = plan->tiles / across;
    const bool goes_down = plan->holds_right && plan->a_is_left; /* along the same right lines */
    const int64_t row_tile = goes_down ? index % row_tiles : index / across;
    place found = {.col = (goes_down ? index / row_tiles : index % across) * plan->tile_cols};
    int64_t end = problem->m;
    if (problem->groups) {
        if (row_tile < at->first_row_tile) *at = (cursor){0};
        for (;; at->first_row += problem->group_rows[at->group++]) {
            const int64_t down = ceil_div(problem->group_rows[at->group], plan->tile_rows);
            if (row_tile < at->first_row_tile + down) break;
            at->first_row_tile += down;
        }
        found.weights = at->group;
        found.row = at->first_row + (row_tile - at->first_row_tile) * plan->tile_rows;
        end = at->first_row + problem->group_rows[at->group];
    } else {
        const int64_t down = ceil_div(problem->m, plan->tile_rows);
        found.entry = found.weights = row_tile / down;
        found.row = row_tile % down * plan->tile_rows;
    }
    found.rows = smaller(plan->tile_rows, end - found.row);
    found.cols = smaller(plan->tile_cols, cols - found.col);
    return found;
}

static matrix matrix_of(const launch* run, int role, int64_t entry, bool lines_are_rows) {
    const gemm_tensor* tensor = &run->native->problem->tensors[role];
    const int64_t row_stride = role == GEMM_BIAS ? 0 : tensor->row_stride;
    return (matrix){
        .data = tensor->format == GEMM_ABSENT ? NULL : run->arguments->data[role],
        .format = tensor->format,
        .origin = entry * tensor->batch_stride,
        .line_stride = lines_are_rows ? row_stride : tensor->col_stride,
        .step_stride = lines_are_rows ? tensor->col_stride : row_stride,
    };
}

static operand operand_of(const launch* run, int role, int64_t entry, int64_t first_line) {
    const gemm_tensor* tensors = run->native->problem->tensors;
    const bool is_a = role == GEMM_A;
    const int scales = is_a ? GEMM_SCALE_A : GEMM_SCALE_B;
    return (operand){
        .codes = matrix_of(run, role, entry, is_a),
        .scales = matrix_of(run, scales, entry, is_a),
        .k_contiguous = tensors[role].column_major != is_a,
        .first_line = first_line,
        .scale_lines = is_a ? tensors[scales].block_rows : tensors[scales].block_cols,
        .scale_steps = is_a ? tensors[scales].block_cols : tensors[scales].block_rows,
        .scale_values = run->native->scale_values[role],
    };
}

static matrix corner_of(const launch* run, int role, place at) {
    const bool a_is_left = run->native->plan.a_is_left;
    matrix whole = matrix_of(run, role, at.entry, a_is_left);
    whole.origin =
        a_is_left ? offset_of(&whole, at.row, at.col) : offset_of(&whole, at.col, at.row);
    return whole;
}

static tile tile_at(const launch* run, place at) {
    const gemm_problem* problem = run->native->problem;
    const bool a_is_left = run->native->plan.a_is_left;
    const operand a = operand_of(run, GEMM_A, at.entry, at.row);
    const operand b = operand_of(run, GEMM_B, at.weights, at.col);
    const epilogue output = {
        .d = corner_of(run, GEMM_D, at),
        .c = corner_of(run, GEMM_C, at),
        .bias = corner_of(run, GEMM_BIAS, at),
        .right_contiguous = problem->tensors[GEMM_D].column_major != a_is_left,
        .sums_format = problem->accumulator,
        .activation = problem->activation,
        .alpha = run->alpha,
        .beta = problem->beta,
    };
    return a_is_left ? (tile){a, b, output, at.rows, at.cols, problem->k}
                     : (tile){b, a, output, at.cols, at.rows, problem->k};
}

static void compute_swiglu_tile(const launch* run, tile work, worker_memory* memory) {
    const gemm_problem* problem = run->native->problem;
    const schedule* plan = &run->native->plan;
    const epilogue whole = work.output;
    const matrix held = {
        .data = memory->workspace + plan->thread_bytes,
        .format = problem->accumulator,
        .line_stride = whole.right_contiguous ? work.right_lines : 1,
        .step_stride = whole.right_contiguous ? 1 : work.left_lines,
    };
    work.output = epilogue_of_gates(whole, held);
    compute_tile(plan, &work, memory);
    (plan->a_is_left ? &work.right : &work.left)->first_line += problem->n / 2;
    work.output = epilogue_of_ups(whole, held, problem);
    compute_tile(plan, &work, memory);
}

static void compute_tiles(void* context, int thread) {
    launch* run = context;
    const schedule* plan = &run->native->plan;
    const int64_t thread_bytes = plan->thread_bytes + run->native->held_bytes;
    worker_memory memory = {.workspace = run->workspace + thread * thread_bytes};
    cursor at = {0};
    for (share* from = &run->shares[thread]; from; from = fullest_share(run->shares, plan->threads))
        for (int64_t index; (index = from->next++) < from->end;) {
            const tile work = tile_at(run, locate(run->native->problem, plan, index, &at));
            if (work.output.activation == GEMM_SWIGLU)
                compute_swiglu_tile(run, work, &memory);
            else
                compute_tile(plan, &work, &memory);
        }
}

static int check_support(const gemm_problem* problem, gemm_text reply) {
    const uint32_t known = GEMM_ROLE_BIT(GEMM_GROUP_OFFSETS + 1) - 1;
    const gemm_tensor *c = &problem->tensors[GEMM_C], *d = &problem->tensors[GEMM_D];
    if (gemm_roles_present(problem) & ~known || !is_forward(problem->activation))
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "native has the forward epilogues (bias, ReLU, GELU, SwiGLU), and no "
                          "auxiliary tensors or gradients");
    if (c->format != GEMM_ABSENT && c->column_major != d->column_major)
        return gemm_reply(reply, GEMM_UNSUPPORTED, "native needs C and D in the same layout");
    return GEMM_OK;
}

/* Block scales would have to be applied to the codes, which a dot unit takes as they are. */
static bool can_use(const dot_unit* unit, const gemm_problem* problem) {
    const gemm_tensor* tensors = problem->tensors;
    return tensors[GEMM_A].format == unit->format && tensors[GEMM_B].format == unit->format &&
           tensors[GEMM_SCALE_A].format == GEMM_ABSENT &&
           tensors[GEMM_SCALE_B].format == GEMM_ABSENT &&
           problem->accumulator == (unit->format == GEMM_INT8 ? GEMM_INT32 : GEMM_FP32) &&
           unit->is_available();
}

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    if (has_weight_groups(problem))
        return weights_variants(problem, gemm_option_is(options, "search", "exhaustive"), reply);
    const int status = check_support(problem, reply);
    if (status != GEMM_OK) return status;
    /* Beside wider vectors, portable never wins, and takes the longest to time. */
    const bool lists_all = gemm_option_is(options, "search", "exhaustive");
    for (const dot_unit* const* each = DOT_UNITS; *each; ++each)
        if (can_use(*each, problem)) gemm_append_line(reply, (*each)->name);
    for (const instruction_set* const* each = INSTRUCTION_SETS; *each; ++each)
        if ((*each)->is_available() && (*each != &PORTABLE || lists_all || !reply.text[0]))
            gemm_append_line(reply, (*each)->name);
    return GEMM_OK;
}

static void tabulate_scales(native_plan* native, int role, int scales) {
    uint8_t codes[CODES_OF_A_BYTE];
    const matrix all = {.data = codes, .format = native->problem->tensors[scales].format};
    if (all.format == GEMM_ABSENT || all.format == GEMM_FP32) return;
    for (int code = 0; code < CODES_OF_A_BYTE; ++code) codes[code] = code;
    native->plan.instructions->decode(&all, 0, CODES_OF_A_BYTE, native->scale_values[role]);
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    const int status = has_weight_groups(problem) ? GEMM_OK : check_support(problem, reply);
    if (status != GEMM_OK) return status;
    const instruction_set* instructions = NULL;
    const arithmetic* reals = NULL;
    for (const instruction_set* const* each = INSTRUCTION_SETS; *each; ++each)
        if (strcmp((*each)->name, variant) == 0 && (*each)->is_available()) {
            instructions = *each;
            reals = problem->accumulator == GEMM_FP64 ? &(*each)->fp64 : &(*each)->fp32;
        }
    for (const dot_unit* const* each = DOT_UNITS; *each; ++each)
        if (strcmp((*each)->name, variant) == 0 && can_use(*each, problem)) {
            instructions = INSTRUCTION_SETS[0];
            reals = &(*each)->routines;
        }
    if (!reals)
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "native has no variant '%s' for this problem on this processor; it has "
                          "portable and, where the processor does, avx512, avx2, amx (bf16 and "
                          "int8), avx512_bf16 and avx512_vnni (int8)",
                          variant);
    const int64_t threads = gemm_option_integer(options, "threads", 0);
    if (threads < 0 || threads > MOST_THREADS)
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "threads is %lld, but it runs from 1 to %d, or is 0 for one a CPU",
                          (long long)threads, MOST_THREADS);

    native_plan* native = calloc(1, sizeof *native);
    if (!native) return gemm_reply(reply, GEMM_FAILED, "out of memory");
    native->problem = problem;
    const int most_threads = threads ? threads : smaller(available_cpus(), MOST_THREADS);
    if (has_weight_groups(problem)) {
        const int made =
            weights_make_plan(problem, variant, most_threads, &native->weights, planned, reply);
        if (made == GEMM_OK)
            planned->plan = native;
        else
            free(native);
        return made;
    }
    gemm_problem tiled = *problem; /* tiles cover D, which SwiGLU makes half as wide as B */
    tiled.n = problem->tensors[GEMM_D].cols;
    native->plan = make_schedule(&tiled, instructions, reals, most_threads);
    if (problem->activation == GEMM_SWIGLU)
        native->held_bytes = round_up(
            native->plan.tile_rows * native->plan.tile_cols * reals->real_bytes, CACHE_LINE_BYTES);
    if (!pool_retain(native->plan.threads)) {
        gemm_reply(reply, GEMM_FAILED, "could not start %d threads", native->plan.threads);
        free(native);
        return GEMM_FAILED;
    }
    tabulate_scales(native, GEMM_A, GEMM_SCALE_A);
    tabulate_scales(native, GEMM_B, GEMM_SCALE_B);

    planned->plan = native;
    planned->workspace_bytes =
        native->plan.threads * (native->plan.thread_bytes + native->held_bytes) + CACHE_LINE_BYTES;
    planned->precision.block = 0;
    if (reals->packed_bytes == 2) /* the bf16 instructions know no subnormals */
        planned->precision.flush_inputs = planned->precision.flush_outputs = 1;
    if (problem->fast_accumulation) {
        planned->precision.accumulator_bits = 24;
        planned->precision.alignment_bits = 23;
    }
    return GEMM_OK;
}

int gemm_launch(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    (void)reply;
    const native_plan* native = plan;
    if (native->weights) {
        weights_launch(native->weights, arguments);
        return GEMM_OK;
    }
    const uintptr_t to_alignment = -(uintptr_t)arguments->workspace % CACHE_LINE_BYTES;
    share shares[native->plan.threads];
    deal_shares(shares, native->plan.threads, native->plan.tiles);
    launch run = {native, arguments, (char*)arguments->workspace + to_alignment,
                  native->problem->alpha, shares};
    for (int role = GEMM_TENSOR_SCALE_A; role <= GEMM_TENSOR_SCALE_B; ++role)
        if (native->problem->tensors[role].format != GEMM_ABSENT)
            run.alpha *= *(const float*)arguments->data[role];
    pool_run(native->plan.threads, compute_tiles, &run, arguments->stream);
    return GEMM_OK;
}

int gemm_knows_activation(int activation) { return activation == GEMM_SWIGLU; }

int gemm_workspace_is_scratch(void* plan) {
    (void)plan;
    return 1;
}

int64_t gemm_prepared_bytes(void* plan) {
    const native_plan* native = plan;
    return native->weights ? weights_prepared_bytes(native->weights) : 0;
}

int gemm_prepare(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    (void)reply;
    weights_prepare(((const native_plan*)plan)->weights, arguments);
    return GEMM_OK;
}

void gemm_destroy(void* plan) {
    pool_release();
    free(((native_plan*)plan)->weights);
    free(plan);
}
