/* The one interface between the pipeline and a compiled GEMM, on any device.
 *
 *     D = activation(alpha * (A * scales) (B * scales) + beta * C + bias)
 *
 * A library exports the functions at the end of this file with C linkage. It never allocates
 * device memory, times, prints, validates or exits. Everything that one multiply needs,
 * repacking included, happens inside gemm_launch, unless the library has a gemm_prepare step.
 * Structs only ever grow at their end, and enumerators keep their numbers.
 */
#ifndef GEMM_ABI_H
#define GEMM_ABI_H

#include <stddef.h>
#include <stdint.h>

#define GEMM_ABI_VERSION 1
#define GEMM_MAX_ROLES 24

enum gemm_status { GEMM_OK = 0, GEMM_UNSUPPORTED = 1, GEMM_FAILED = 2 };

enum gemm_format {
    GEMM_ABSENT = 0,
    GEMM_FP64 = 1,
    GEMM_FP32 = 2,
    GEMM_TF32 = 3, /* stored as fp32 with the low 13 bits zero */
    GEMM_FP16 = 4,
    GEMM_BF16 = 5,
    GEMM_E4M3 = 6, /* 8-bit outputs saturate; wider ones overflow to infinity */
    GEMM_E5M2 = 7,
    GEMM_E4M3_FNUZ = 8,
    GEMM_E5M2_FNUZ = 9,
    GEMM_E2M1 = 10, /* two a byte, the even offset in the low nibble */
    GEMM_E8M0 = 11,
    GEMM_INT8 = 12,
    GEMM_INT32 = 13,
    GEMM_BIT = 14,   /* eight a byte, the lowest offset in bit 0 */
    GEMM_INT4 = 15,  /* two's complement, packed as GEMM_E2M1 is */
    GEMM_UINT4 = 16, /* packed likewise. Unsigned weights always come with GEMM_ZERO_B */
    GEMM_UINT8 = 17
};

/* Shapes are logical; the strides say how each is stored. */
enum gemm_role {
    GEMM_A = 0,              /* [M, K] */
    GEMM_B = 1,              /* [K, N] */
    GEMM_C = 2,              /* [M, N]; absent when beta is 0 */
    GEMM_D = 3,              /* [M, N], output; [M, N / 2] with GEMM_SWIGLU */
    GEMM_SCALE_A = 4,        /* [ceil(M / block_rows), ceil(K / block_cols)] */
    GEMM_SCALE_B = 5,        /* [ceil(K / block_rows), ceil(N / block_cols)] */
    GEMM_TENSOR_SCALE_A = 6, /* one fp32 for all of A, on top of any GEMM_SCALE_A */
    GEMM_TENSOR_SCALE_B = 7,
    GEMM_BIAS = 8,           /* [1, N], shared by the batch */
    GEMM_GROUP_OFFSETS = 9,  /* [1, groups + 1] int32: the first row of each group, then M */
    GEMM_AUX_IN = 10,        /* [M, N]: ReLU's bit mask or GELU's input, for the derivatives */
    GEMM_AUX_OUT = 11,       /* [M, N], output: the same, saved by the forward pass */
    GEMM_SUM_D = 12,         /* [1, N], output: D summed over M (the bias gradient) */
    GEMM_SUM_A = 13,         /* [1, M], output: A summed over K */
    GEMM_SUM_B = 14,         /* [1, N], output: B summed over K */
    GEMM_ZERO_B = 15,        /* uint8, laid out as GEMM_SCALE_B: a weight is (code - zero) * scale */
    GEMM_SCALE_INDEX = 16    /* [1, K] int32: the row of B's scales and zeros for each k, in place of
                                k / block_rows. It holds those same numbers in another order */
};

/* GELU is the tanh form. The derivatives multiply the result by f'(GEMM_AUX_IN).
 * GEMM_SWIGLU halves the width. With x as any other activation would get it, and N even,
 *
 *     D[i, j] = silu(x[i, j]) * x[i, j + N / 2]        silu(g) = g / (1 + exp(-g))
 *
 * It is given only to a library that asks for it with gemm_knows_activation. */
enum gemm_activation {
    GEMM_IDENTITY = 0,
    GEMM_RELU = 1,
    GEMM_GELU = 2,
    GEMM_DRELU = 3,
    GEMM_DGELU = 4,
    GEMM_SWIGLU = 5
};

/* Element (b, r, c) is at offset b * batch_stride + r * row_stride + c * col_stride, counted in
 * elements. Of row_stride and col_stride one is 1 and the other is the leading dimension;
 * `column_major` says which, because both are 1 for some vectors. */
typedef struct {
    int32_t format; /* gemm_format */
    int32_t column_major;
    int64_t batch, rows, cols;
    int64_t batch_stride, row_stride, col_stride; /* batch_stride is 0 when batch is 1 */
    int64_t block_rows, block_cols; /* of a scale: the operand's elements that share one */
} gemm_tensor;

/* With groups > 0, batch is 1, the rows of A and D are the groups' rows end to end, and B and its
 * scales hold one matrix a group along their batch axis. */
typedef struct {
    int32_t abi_version;
    int32_t accumulator;       /* GEMM_FP32, GEMM_FP64 or GEMM_INT32 */
    int32_t fast_accumulation; /* fp8 sums need not be promoted to fp32 */
    int32_t activation;        /* gemm_activation */
    int64_t m, n, k, batch, groups;
    const int64_t* group_rows; /* on the host, one a group; lives as long as any plan */
    double alpha, beta;
    gemm_tensor tensors[GEMM_MAX_ROLES]; /* by gemm_role */
} gemm_problem;

/* The least precision that a variant promises; docs/reference/validation.md derives the error bound from
 * it. gemm_plan receives the defaults for the problem's accumulator and changes what differs. */
typedef struct {
    int32_t accumulator_bits; /* significand of the running sum: 24; 14 for fp8 wgmma */
    int32_t alignment_bits;   /* kept below the largest exponent in one step: 23 */
    int32_t block;            /* products a truncating step: 4; 0 for IEEE rounding to nearest */
    int32_t chain;            /* terms summed before promotion to fp32; 0 for all of K */
    int32_t input_bits;       /* operands are rounded to this significand; 0 for not at all */
    int32_t partial_bits;     /* split-K partial sums are rounded to this; 0 for not at all */
    int32_t partials;         /* how many such partial sums there are */
    int32_t tanh_bits;        /* GELU's or silu's tanh is off by 2^-this: 20; 10 for tanh.approx */
    int32_t epilogue_bits;    /* the sum is rounded to this before the epilogue; 0 for not at all */
    int32_t unused;           /* a library built before the next fields has padding here */
    int32_t flush_inputs;     /* 1 if subnormal inputs may be read as zero */
    int32_t flush_outputs;    /* 1 if subnormal sums and outputs may become zero */
    int32_t saturate;         /* 1 if an output beyond its range may become the largest value */
    int32_t split_bits;       /* operands are split in two parts this wide; low * low is dropped */
    int32_t strassen_levels;  /* of Strassen's recursion */
    int32_t overflow;         /* 1 if an 8-bit output beyond its range may become infinite or NaN */
    int32_t mask_bits;        /* ReLU's mask is arbitrary for a sum under 2^-this; 0 for never */
} gemm_precision;

typedef struct {
    void* plan; /* the library's own state, handed back to the other functions */
    int64_t workspace_bytes;
    gemm_precision precision;
} gemm_planned;

/* The pipeline aligns every pointer to 256 bytes; other callers promise only 16. The workspace
 * belongs to one plan: it is zero before the first launch, and untouched between launches. */
typedef struct {
    void* data[GEMM_MAX_ROLES]; /* by gemm_role; null where absent */
    void* workspace;
    void* stream; /* cudaStream_t or hipStream_t; null on a CPU */
    void* prepared; /* what gemm_prepare wrote for these weights; unset without that step */
} gemm_arguments;

/* A reason, a list or a description: NUL-terminated text in the caller's buffer. */
typedef struct {
    char* text;
    size_t capacity;
} gemm_text;

/* A kernel must refuse a problem that holds a tensor it does not know. */
#define GEMM_ROLE_BIT(role) (1u << (role))
static inline uint32_t gemm_roles_present(const gemm_problem* problem) {
    uint32_t roles = 0;
    for (int role = 0; role < GEMM_MAX_ROLES; ++role)
        if (problem->tensors[role].format != GEMM_ABSENT) roles |= GEMM_ROLE_BIT(role);
    return roles;
}

/* Integer weights with scales, or weights of 4 or 8 bits against 16-bit activations. */
static inline int gemm_has_quantised_weights(const gemm_problem* problem) {
    const int a = problem->tensors[GEMM_A].format, b = problem->tensors[GEMM_B].format;
    if (b == GEMM_INT8) return problem->accumulator != GEMM_INT32;
    return (a == GEMM_FP16 || a == GEMM_BF16) && b >= GEMM_E4M3;
}

#ifdef __cplusplus
extern "C" {
#endif

/* Each returns a gemm_status, and unless that is GEMM_OK writes the reason to `reply`.
 * `options` holds a "key=value\n" line for each of the backend's options, and always
 * "search=first", "search=heuristic" or "search=exhaustive". Of a heuristic search's variants the
 * tuner times as many as "candidates" says. */

/* Writes the variants that can run the problem to `reply`, one a line, the best guess first. */
int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply);

/* `problem` lives until gemm_destroy. */
int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply);

/* On a GPU it only enqueues on the stream, and can be captured in a graph. On a CPU the output is
 * complete when it returns. Pointers and their contents change from one launch to the next. */
int gemm_launch(void* plan, const gemm_arguments* arguments, gemm_text reply);

void gemm_destroy(void* plan);

/* Optional. Returns 1 for each activation after GEMM_DGELU that the library was written for. It is
 * never shown a problem with any other of those, whose D it might overrun. */
int gemm_knows_activation(int activation);

/* Optional, both or neither: an untimed step that packs weights or lays out scales, once for many
 * launches. It sees only B, the bias, the scales and what goes with them,
 * and enqueues work that fills
 * `arguments->prepared`. The launches on those weights get the same buffer, and must only read it.
 * Several such buffers are in use at once. A plan whose size is 0 has no such step. */
int64_t gemm_prepared_bytes(void* plan);
int gemm_prepare(void* plan, const gemm_arguments* arguments, gemm_text reply);

/* Optional. Says in a few words how the finished launch with these arguments was computed, where
 * that depends on the data or the device lacks the format. It may synchronise. */
int gemm_route(void* plan, const gemm_arguments* arguments, gemm_text reply);

/* Optional, and only in a build with -DGEMM_TIMELINE. Writes the finished launch's phases, a line
 * each: "block,role,phase,start_ns,end_ns". It may synchronise. */
int gemm_timeline(void* plan, const gemm_arguments* arguments, gemm_text reply);

/* Optional. Returns 1 if the plan keeps nothing in its workspace and needs no zeros there, which
 * spares a caller who takes new memory for each launch from clearing it. */
int gemm_workspace_is_scratch(void* plan);

/* Optional, as a pair, for a library whose GPU kernels are compiled only when they are wanted.
 * Before gemm_plan the caller asks for the sources that the variant needs and that are not loaded
 * yet; each ends with an empty line, which is no part of it. It compiles each to a code object,
 * with the library's own flags and this folder on the include path, and hands back the file. */
int gemm_missing_sources(const gemm_problem* problem, const char* options, const char* variant,
                         gemm_text reply);
int gemm_load_code(const char* source, const char* path, gemm_text reply);

/* Optional. The version of the vendor library behind this one. */
int gemm_version(gemm_text reply);

#ifdef __cplusplus
}
#endif
#endif
