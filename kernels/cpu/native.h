/* What the files of the CPU backend share.
 *
 * The kernel multiplies a `left` operand by a `right` one, and sees each as lines that run along K:
 * the rows of A, or the columns of B. A micro-kernel broadcasts elements of the left lines and
 * keeps the right lines across the lanes of its vectors. Either of A and B can be on the left.
 *
 * Arithmetic is in one `real` type, fp32 or fp64, and other formats are decoded while packing. Only
 * a dot unit multiplies bf16 or int8 as it is.
 */
#ifndef GEMM_CPU_NATIVE_H
#define GEMM_CPU_NATIVE_H

#include <stdbool.h>

#include "abi.h"

enum {
    CACHE_LINE_BYTES = 64,
    STEP_BYTES = 2048, /* the most of a line that one step along K takes */
    /* The extra cache line spreads a strip's lines over the sets of the L1 cache. */
    LINE_PITCH_BYTES = STEP_BYTES + CACHE_LINE_BYTES,
    BAND_LINES = 96, /* left lines that are transposed or finished together: whole strips */
    MOST_BLOCK_LINES = 1024,
    MOST_UNPACKED_LINES = 4, /* left lines, for the right operand to go unpacked: within a strip */
};

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
static inline int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

static inline int format_bits(int format) {
    switch (format) {
        case GEMM_FP64: return 64;
        case GEMM_FP32:
        case GEMM_TF32:
        case GEMM_INT32: return 32;
        case GEMM_FP16:
        case GEMM_BF16: return 16;
        case GEMM_E2M1: return 4;
        default: return 8;
    }
}

/* One matrix in memory. Strides and offsets count elements. */
typedef struct {
    void* data; /* null if the problem has none */
    int format;
    int64_t origin, line_stride, step_stride;
} matrix;

static inline int64_t offset_of(const matrix* of, int64_t line, int64_t step) {
    return of->origin + line * of->line_stride + step * of->step_stride;
}

typedef struct {
    matrix codes, scales;
    bool k_contiguous;
    int64_t first_line;               /* of this tile */
    int64_t scale_lines, scale_steps; /* that share one scale */
    const float* scale_values;        /* by code, for 8-bit scales */
} operand;

/* Lines and steps along K of an operand, counted from the tile's first line. */
typedef struct {
    int64_t line, lines, step, steps;
} patch;

/* Here a line is a left line and a step is a right one; the origins are at the tile's corner. */
typedef struct {
    matrix d, c, bias;
    bool right_contiguous;
    int sums_format; /* GEMM_FP32, GEMM_FP64 or GEMM_INT32 */
    int activation;
    double alpha, beta; /* alpha includes the tensor scales */
    matrix gates;       /* see epilogue_of_ups */
} epilogue;

static inline bool is_forward(int activation) {
    return activation <= GEMM_GELU || activation == GEMM_SWIGLU;
}

/* SwiGLU computes a part of D in two steps, on one thread. The first leaves silu of the gates'
 * columns in `held`, which is laid out like that part of D. */
static inline epilogue epilogue_of_gates(epilogue whole, matrix held) {
    whole.d = held;
    return whole;
}

/* The second multiplies those by the columns that lie half of N further on. */
static inline epilogue epilogue_of_ups(epilogue whole, matrix held, const gemm_problem* problem) {
    whole.gates = held;
    whole.c.origin += problem->n / 2 * problem->tensors[GEMM_C].col_stride;
    whole.bias.origin += problem->n / 2;
    return whole;
}

/* Runs of memory that a loop fetches while it works on something else. */
typedef struct {
    const char* start;
    int64_t pitch_bytes, element_bits;
} lookahead;

/* An operand's runs as they are stored, from one element on. */
static inline lookahead runs_from(const operand* of, int64_t line, int64_t step) {
    const matrix* codes = &of->codes;
    const int bits = format_bits(codes->format);
    return (lookahead){
        (const char*)codes->data + offset_of(codes, of->first_line + line, step) * bits / 8,
        (of->k_contiguous ? codes->line_stride : codes->step_stride) * bits / 8, bits};
}

/* A strip of packed left lines times a block of packed right ones. */
typedef struct {
    const void *left, *right;
    int64_t left_lines, right_lines, steps;
    int64_t left_pitch_bytes; /* LINE_PITCH_BYTES, unless they are read in place */
    void* sums; /* row-major, a row for each left line */
    int64_t sums_pitch;
    bool adds;    /* to the sums of earlier steps */
    bool integer; /* the sums are kept as int32 */
    lookahead ahead;
    lookahead output; /* the rows of D that these sums are about to become, if it has a start */
} strip_product;

/* The epilogue would otherwise wait for each cache line that it writes. */
static inline __attribute__((always_inline)) void fetch_output(const strip_product* product,
                                                               int64_t line, int lines) {
    const lookahead d = product->output;
    const int64_t first = line * d.element_bits / 8, end = (line + lines) * d.element_bits / 8;
    for (int64_t row = 0; d.start && row < product->left_lines; ++row)
        for (int64_t byte = first; byte < end; byte += CACHE_LINE_BYTES)
            __builtin_prefetch(d.start + row * d.pitch_bytes + byte, 0, 2);
}

/* The routines for one instruction set and one real type. */
typedef struct {
    int real_bytes, strip_lines, panel_lines;
    /* Lines LINE_PITCH_BYTES apart. */
    void (*pack_lines)(const operand* from, patch part, void* to, void* scratch);
    /* Panels of panel_lines lines, each stored step by step. */
    void (*pack_panels)(const operand* from, patch part, void* to, void* scratch);
    void (*multiply_panels)(const strip_product* product);
    /* Reads a block of the right operand where it lies, and not from `product`. */
    void (*multiply_unpacked)(const strip_product* product, const operand* right, patch block,
                              void* scratch);
    int packed_bytes;         /* of an operand's element */
    bool reads_left_in_place; /* whole strips of whole cache lines need no packing */
} arithmetic;

/* Instructions that add short dot products of bf16 or int8 to 32-bit sums. Its arithmetic has no
 * multiply_unpacked, and AVX512 does the epilogue. */
typedef struct {
    const char* name;
    int format;
    bool (*is_available)(void);
    arithmetic routines;
} dot_unit;

typedef struct {
    const char* name;
    bool (*is_available)(void);
    arithmetic fp32, fp64;
    void (*decode)(const matrix* from, int64_t offset, int64_t count, float* to);
    /* Turns the sums of `count` outputs, contiguous in D from (line, step), into D. */
    void (*finish)(const epilogue* with, int64_t line, int64_t step, int64_t count,
                   const void* sums);
} instruction_set;

extern const instruction_set PORTABLE;
#ifdef __x86_64__
extern const instruction_set AVX2, AVX512;
/* Older compilers do not know these instructions. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define HAS_DOT_UNITS
extern const dot_unit AMX_BF16, AMX_INT8, AVX512_BF16, AVX512_VNNI;
#endif
#endif

/* Pitches count reals. */
void transpose(int real_bytes, const void* from, int64_t from_pitch, int64_t rows, int64_t cols,
               void* to, int64_t to_pitch);

/* How a problem is cut up. One thread computes a tile over all of K, with its own packed copies. */
typedef struct {
    const instruction_set* instructions;
    const arithmetic* reals;
    bool a_is_left;
    bool packs_right;
    bool packs_nothing; /* both operands are reals, and the left one is read in place too */
    bool holds_right;   /* a tile is one block, packed for all of K, and the next may share it */
    int threads;
    int64_t tile_rows, tile_cols, tiles;
    int64_t steps;       /* along K at a time */
    int64_t block_lines; /* right lines packed at a time, to stay in the L2 cache */
    /* Offsets in a thread's part of the workspace, which starts with the packed left lines. */
    int64_t right_at, sums_at, scratch_at, thread_bytes;
} schedule;

schedule make_schedule(const gemm_problem* problem, const instruction_set* instructions,
                       const arithmetic* reals, int threads);

typedef struct {
    operand left, right;
    epilogue output;
    int64_t left_lines, right_lines, k;
} tile;

/* What a thread keeps from one tile to the next. */
typedef struct {
    char* workspace;
    operand packed_right; /* whose lines the workspace holds, under holds_right */
} worker_memory;

void compute_tile(const schedule* plan, const tile* work, worker_memory* memory);

#endif
