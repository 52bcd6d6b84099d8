/* Planning, packing and launching for integer weights in groups. weights.h has the layout. */
#include "weights.h"

#include <stdatomic.h>

#include "abi_text.h"
#include "pool.h"

enum {
    BAND_ROWS = 32,                   /* of A, which stay in the L2 cache while the panels pass */
    MULTIPLIES_FOR_A_THREAD = 1 << 19, /* fewer take less time than waking it does */
    ELEMENTS_TO_WIDEN_ALONE = 1 << 16,
    RUN = 256, /* elements of A that are converted together */
    /* Where SwiGLU's second half starts inside a panel, each span multiplies one panel twice. */
    MOST_SPAN_PANELS = 8,
};

typedef struct {
    int64_t entry, weights; /* along the batch axis of D, and of B */
    int64_t row, rows;
} band;

struct weights_plan {
    const gemm_problem* problem;
    const weights_kernel* kernel;
    panel_product shape; /* without its pointers and rows */
    int threads;
    int64_t groups, panels, bands;
    int64_t span_cols, spans; /* of D: a thread takes a band's span at a time */
    int64_t order_bytes, matrix_bytes; /* a reordered matrix starts with each k's sorted place */
    band band_list[];
};

typedef struct {
    const weights_plan* plan;
    const gemm_arguments* arguments;
    atomic_llong next;
} job;

static bool has(const gemm_problem* problem, int role) {
    return problem->tensors[role].format != GEMM_ABSENT;
}

static char* on_a_cache_line(void* address) {
    return (char*)address + -(uintptr_t)address % CACHE_LINE_BYTES;
}

static matrix matrix_of(const job* run, int role, int64_t entry, bool lines_are_rows) {
    const gemm_tensor* tensor = &run->plan->problem->tensors[role];
    const int64_t row_stride = role == GEMM_BIAS ? 0 : tensor->row_stride;
    return (matrix){tensor->format == GEMM_ABSENT ? NULL : run->arguments->data[role],
                    tensor->format, entry * tensor->batch_stride,
                    lines_are_rows ? row_stride : tensor->col_stride,
                    lines_are_rows ? tensor->col_stride : row_stride};
}

static char* packed_matrix(const job* run, int64_t weights) {
    return on_a_cache_line(run->arguments->prepared) + weights * run->plan->matrix_bytes;
}

static char* packed_panel(const job* run, int64_t weights, int64_t panel) {
    const weights_plan* plan = run->plan;
    const int64_t panel_bytes = plan->groups * plan->shape.group_bytes;
    return packed_matrix(run, weights) + plan->order_bytes + panel * panel_bytes;
}

/* Null where the groups are in order. */
static int32_t* sorted_places(const job* run, int64_t weights) {
    return run->plan->order_bytes ? (int32_t*)packed_matrix(run, weights) : NULL;
}

static void run_job(int threads, pool_job* work, const weights_plan* plan,
                    const gemm_arguments* arguments) {
    job run = {plan, arguments, 0};
    pool_run(threads, work, &run, arguments->stream);
}

/* Planning. */

static int check_support(const gemm_problem* problem, gemm_text reply) {
    const uint32_t known = (GEMM_ROLE_BIT(GEMM_GROUP_OFFSETS + 1) - 1) |
                           GEMM_ROLE_BIT(GEMM_ZERO_B) | GEMM_ROLE_BIT(GEMM_SCALE_INDEX);
    const gemm_tensor *c = &problem->tensors[GEMM_C], *d = &problem->tensors[GEMM_D];
    const int64_t group = problem->tensors[GEMM_SCALE_B].block_rows;
    const char* reason = NULL;
    if (gemm_roles_present(problem) & ~known || !is_forward(problem->activation))
        reason = "has the forward epilogues (bias, ReLU, GELU, SwiGLU), and no auxiliary tensors "
                 "or gradients";
    else if (c->format != GEMM_ABSENT && c->column_major != d->column_major)
        reason = "needs C and D in the same layout";
    else if (problem->accumulator != GEMM_FP32)
        reason = "sums integer weights in fp32 only";
    else if (problem->k > INT32_MAX || (group < problem->k && group % MOST_WORD_STEPS))
        reason = "needs K below 2^31, and groups that are multiples of 8";
    return reason ? gemm_reply(reply, GEMM_UNSUPPORTED, "native %s", reason) : GEMM_OK;
}

int weights_variants(const gemm_problem* problem, bool lists_all, gemm_text reply) {
    const int status = check_support(problem, reply);
    if (status != GEMM_OK) return status;
    for (const weights_kernel* each = WEIGHTS_KERNELS; each->instructions; ++each) {
        const bool is_wanted = each->instructions != &PORTABLE || lists_all || !reply.text[0];
        if (is_wanted && each->instructions->is_available())
            gemm_append_line(reply, each->instructions->name);
    }
    return GEMM_OK;
}

/* Returns how many there are, and with a null `list` does no more. */
static int64_t list_bands(const gemm_problem* problem, band* list) {
    int64_t count = 0, first = 0;
    for (int64_t weights = 0; weights < problem->tensors[GEMM_B].batch; ++weights) {
        const int64_t rows = problem->groups ? problem->group_rows[weights] : problem->m;
        const int64_t entry = problem->groups ? 0 : weights;
        for (int64_t row = 0; row < rows; row += BAND_ROWS, ++count)
            if (list) list[count] = (band){entry, weights, first + row, smaller(BAND_ROWS, rows - row)};
        if (problem->groups) first += rows;
    }
    return count;
}

int weights_make_plan(const gemm_problem* problem, const char* variant, int most_threads,
                      weights_plan** made, gemm_planned* planned, gemm_text reply) {
    const int status = check_support(problem, reply);
    if (status != GEMM_OK) return status;
    const weights_kernel* kernel = WEIGHTS_KERNELS;
    while (kernel->instructions && strcmp(kernel->instructions->name, variant) != 0) ++kernel;
    if (!kernel->instructions || !kernel->instructions->is_available())
        return gemm_reply(reply, GEMM_UNSUPPORTED,
                          "native has no variant '%s' for integer weights on this processor",
                          variant);
    const int64_t bands = list_bands(problem, NULL), k = problem->k;
    weights_plan* plan = calloc(1, sizeof *plan + bands * sizeof(band));
    if (!plan) return gemm_reply(reply, GEMM_FAILED, "out of memory");

    const int format = problem->tensors[GEMM_B].format;
    panel_product* shape = &plan->shape;
    shape->k = k;
    /* The extra cache line spreads the rows over the sets of the L1 cache. */
    shape->a_pitch = round_up(k, 16) + 16;
    shape->bits = format == GEMM_INT4 || format == GEMM_UINT4 ? 4 : 8;
    shape->has_zeros = has(problem, GEMM_ZERO_B);
    shape->group_steps = problem->tensors[GEMM_SCALE_B].block_rows;
    const int64_t words = ceil_div(shape->group_steps, 32 / shape->bits);
    shape->group_bytes = (words + (shape->has_zeros ? 2 : 1)) * kernel->columns * 4;

    plan->problem = problem;
    plan->kernel = kernel;
    plan->groups = ceil_div(k, shape->group_steps);
    plan->panels = ceil_div(problem->n, kernel->columns);
    const int64_t cols = problem->tensors[GEMM_D].cols;
    const bool straddles = problem->activation == GEMM_SWIGLU && cols % kernel->columns;
    plan->span_cols = kernel->columns * (straddles ? MOST_SPAN_PANELS : 1);
    plan->spans = ceil_div(cols, plan->span_cols);
    plan->bands = list_bands(problem, plan->band_list);
    /* After the places, a count for each group while they are being sorted. */
    if (has(problem, GEMM_SCALE_INDEX))
        plan->order_bytes = round_up(4 * (k + plan->groups), CACHE_LINE_BYTES);
    plan->matrix_bytes = plan->order_bytes + plan->panels * plan->groups * shape->group_bytes;
    const double multiplies = (double)problem->batch * problem->m * problem->n * k;
    const double worthwhile = 1 + multiplies / MULTIPLIES_FOR_A_THREAD;
    plan->threads = smaller(worthwhile < most_threads ? worthwhile : most_threads, bands * plan->panels);
    if (!pool_retain(plan->threads)) {
        gemm_reply(reply, GEMM_FAILED, "could not start %d threads", plan->threads);
        free(plan);
        return GEMM_FAILED;
    }
    *made = plan;
    planned->workspace_bytes = 4 * problem->batch * problem->m * shape->a_pitch + CACHE_LINE_BYTES;
    planned->precision.block = 0;
    return GEMM_OK;
}

/* Packing. */

int64_t weights_prepared_bytes(const weights_plan* plan) {
    return plan->problem->tensors[GEMM_B].batch * plan->matrix_bytes + CACHE_LINE_BYTES;
}

static void sort_groups(const job* run, int64_t weights) {
    const matrix index = matrix_of(run, GEMM_SCALE_INDEX, weights, true);
    const panel_product* shape = &run->plan->shape;
    int32_t *places = sorted_places(run, weights), *filled = places + shape->k;
    memset(filled, 0, 4 * run->plan->groups);
    for (int64_t k = 0; k < shape->k; ++k) {
        const int32_t group = ((const int32_t*)index.data)[offset_of(&index, 0, k)];
        places[k] = group * shape->group_steps + filled[group]++;
    }
}

/* Unsigned codes and their zero points both move down by half the range, so all are signed. */
static void pack_column(const job* run, int64_t weights, int64_t col, char* panel) {
    const weights_plan* plan = run->plan;
    const panel_product* shape = &plan->shape;
    const matrix b = matrix_of(run, GEMM_B, weights, false);
    const matrix scales = matrix_of(run, GEMM_SCALE_B, weights, false);
    const matrix zeros = matrix_of(run, GEMM_ZERO_B, weights, false);
    const int columns = plan->kernel->columns, lane = col % columns, bits = shape->bits;
    const int half = shape->has_zeros ? 1 << (bits - 1) : 0;
    for (int64_t group = 0; group < plan->groups; ++group) {
        float* head = (float*)(panel + group * shape->group_bytes) + lane;
        plan->kernel->instructions->decode(&scales, offset_of(&scales, col, group), 1, head);
        if (shape->has_zeros)
            head[columns] = ((const uint8_t*)zeros.data)[offset_of(&zeros, col, group)] - half;
    }
    const int32_t* places = sorted_places(run, weights);
    const uint8_t* codes = b.data;
    const uint32_t group_steps = shape->group_steps, head_words = shape->has_zeros ? 2 : 1;
    for (int64_t k = 0; k < shape->k; ++k) {
        const int64_t at = offset_of(&b, col, k);
        const uint32_t code = bits == 4 ? codes[at >> 1] >> 4 * (at & 1) & 15 : codes[at];
        const uint32_t place = places ? places[k] : k;
        const uint64_t bit = (uint64_t)(place % group_steps) * bits;
        uint32_t* words = (uint32_t*)(panel + place / group_steps * shape->group_bytes);
        words[(head_words + bit / 32) * columns + lane] |= (code ^ half) << bit % 32;
    }
}

static void pack_panels(void* context, int thread) {
    (void)thread;
    job* run = context;
    const weights_plan* plan = run->plan;
    const int64_t count = plan->problem->tensors[GEMM_B].batch * plan->panels;
    for (int64_t index; (index = run->next++) < count;) {
        const int64_t weights = index / plan->panels, columns = plan->kernel->columns;
        const int64_t first = index % plan->panels * columns;
        char* panel = packed_panel(run, weights, index % plan->panels);
        memset(panel, 0, plan->groups * plan->shape.group_bytes);
        for (int64_t col = first; col < smaller(first + columns, plan->problem->n); ++col)
            pack_column(run, weights, col, panel);
    }
}

void weights_prepare(const weights_plan* plan, const gemm_arguments* arguments) {
    const job run = {plan, arguments, 0};
    if (plan->order_bytes)
        for (int64_t weights = 0; weights < plan->problem->tensors[GEMM_B].batch; ++weights)
            sort_groups(&run, weights);
    run_job(plan->threads, pack_panels, plan, arguments);
}

/* Launching. */

static float* widened_rows(const job* run, const band* of) {
    const int64_t row = of->entry * run->plan->problem->m + of->row;
    return (float*)on_a_cache_line(run->arguments->workspace) + row * run->plan->shape.a_pitch;
}

static void widen_row(const job* run, const band* of, int64_t row) {
    const panel_product* shape = &run->plan->shape;
    const matrix a = matrix_of(run, GEMM_A, of->entry, true);
    const int32_t* places = sorted_places(run, of->weights);
    float *to = widened_rows(run, of) + row * shape->a_pitch, values[RUN];
    uint16_t gathered[RUN];
    const matrix copy = {.data = gathered, .format = a.format};
    for (int64_t k = 0; k < shape->k; k += RUN) {
        const int64_t count = smaller(RUN, shape->k - k), at = offset_of(&a, of->row + row, k);
        const bool is_strided = a.step_stride != 1;
        for (int64_t i = 0; is_strided && i < count; ++i)
            gathered[i] = ((const uint16_t*)a.data)[at + i * a.step_stride];
        run->plan->kernel->instructions->decode(is_strided ? &copy : &a, is_strided ? 0 : at, count,
                                                places ? values : to + k);
        for (int64_t i = 0; places && i < count; ++i) to[places[k + i]] = values[i];
    }
    memset(to + shape->k, 0, MOST_WORD_STEPS * sizeof *to);
}

static void widen_bands(void* context, int thread) {
    (void)thread;
    job* run = context;
    for (int64_t index; (index = run->next++) < run->plan->bands;) {
        const band* each = &run->plan->band_list[index];
        for (int64_t row = 0; row < each->rows; ++row) widen_row(run, each, row);
    }
}

/* Turns `cols` columns of a panel's sums into those of `output` from `col` on. */
static void finish_columns(const weights_kernel* kernel, const epilogue* output, bool by_rows,
                           const band* of, int64_t col, int64_t cols, const float* sums) {
    for (int64_t row = 0; by_rows && row < of->rows; ++row)
        kernel->instructions->finish(output, of->row + row, col, cols,
                                     sums + row * kernel->columns);
    for (int64_t i = 0; !by_rows && i < cols; ++i) {
        float column[BAND_ROWS];
        for (int64_t row = 0; row < of->rows; ++row) column[row] = sums[row * kernel->columns + i];
        kernel->instructions->finish(output, col + i, of->row, of->rows, column);
    }
}

/* The span of `output` that starts at `first`, from B's columns `shift` further on. */
static void multiply_span(const job* run, const band* of, const epilogue* output, int64_t first,
                          int64_t shift) {
    const weights_plan* plan = run->plan;
    const gemm_tensor* d = &plan->problem->tensors[GEMM_D];
    const int64_t columns = plan->kernel->columns, end = smaller(first + plan->span_cols, d->cols);
    _Alignas(CACHE_LINE_BYTES) float sums[BAND_ROWS * MOST_PANEL_COLUMNS];
    panel_product product = plan->shape;
    product.a = widened_rows(run, of);
    product.rows = of->rows;
    product.sums = sums;
    for (int64_t col = first, cols; col < end; col += cols) {
        const int64_t skipped = (col + shift) % columns;
        cols = smaller(columns - skipped, end - col);
        product.panel = packed_panel(run, of->weights, (col + shift) / columns);
        plan->kernel->multiply(&product);
        finish_columns(plan->kernel, output, !d->column_major, of, col, cols, sums + skipped);
    }
}

static void multiply_swiglu_span(const job* run, const band* of, epilogue whole, int64_t first) {
    const gemm_problem* problem = run->plan->problem;
    const bool by_rows = !problem->tensors[GEMM_D].column_major;
    float gates[BAND_ROWS * MOST_SPAN_PANELS * MOST_PANEL_COLUMNS];
    matrix held = {gates, GEMM_FP32, 0, by_rows ? run->plan->span_cols : BAND_ROWS, 1};
    held.origin = -(by_rows ? offset_of(&held, of->row, first) : offset_of(&held, first, of->row));
    const epilogue of_gates = epilogue_of_gates(whole, held);
    const epilogue of_ups = epilogue_of_ups(whole, held, problem);
    multiply_span(run, of, &of_gates, first, 0);
    multiply_span(run, of, &of_ups, first, problem->n / 2);
}

static void multiply_spans(void* context, int thread) {
    (void)thread;
    job* run = context;
    const weights_plan* plan = run->plan;
    const gemm_problem* problem = plan->problem;
    const bool by_rows = !problem->tensors[GEMM_D].column_major;
    for (int64_t index; (index = run->next++) < plan->bands * plan->spans;) {
        const band* of = &plan->band_list[index / plan->spans];
        const int64_t first = index % plan->spans * plan->span_cols;
        const epilogue output = {
            .d = matrix_of(run, GEMM_D, of->entry, by_rows),
            .c = matrix_of(run, GEMM_C, of->entry, by_rows),
            .bias = matrix_of(run, GEMM_BIAS, 0, by_rows),
            .right_contiguous = true,
            .sums_format = GEMM_FP32,
            .activation = problem->activation,
            .alpha = problem->alpha,
            .beta = problem->beta,
        };
        if (problem->activation == GEMM_SWIGLU)
            multiply_swiglu_span(run, of, output, first);
        else
            multiply_span(run, of, &output, first, 0);
    }
}

void weights_launch(const weights_plan* plan, const gemm_arguments* arguments) {
    const gemm_problem* problem = plan->problem;
    const bool is_small = problem->batch * problem->m * problem->k <= ELEMENTS_TO_WIDEN_ALONE;
    run_job(is_small ? 1 : plan->threads, widen_bands, plan, arguments);
    run_job(plan->threads, multiply_spans, plan, arguments);
}
