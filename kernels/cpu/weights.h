/* Integer weights in groups against 16-bit activations: w4a16, w4a16_zp and w8a16.
 *
 * The prepare step packs B into panels of four vectors, with an output in each lane. A panel is one
 * run of memory, which holds for each group:
 *
 *     float scales[columns], then float zeros[columns] if there are any,
 *     then int32 words[][columns], each with 8 or 4 signed codes along K, the first lowest.
 *
 * A group's products are summed in fp32 and then scaled, so no weight is ever rounded. Reordered
 * groups are sorted while packing, and each launch gathers A in that order.
 */
#ifndef GEMM_CPU_WEIGHTS_H
#define GEMM_CPU_WEIGHTS_H

#include "native.h"

enum { PANEL_VECTORS = 4, MOST_PANEL_COLUMNS = 64, MOST_WORD_STEPS = 8 };

/* Some rows of A times one panel. */
typedef struct {
    const float* a; /* zero from K up to the end of the last word */
    int64_t a_pitch, rows, k;
    const char* panel;
    int64_t group_steps, group_bytes;
    int bits;
    bool has_zeros;
    float* sums; /* [rows, columns] */
} panel_product;

typedef struct {
    const instruction_set* instructions; /* for its name, conversions and epilogue */
    int columns;
    void (*multiply)(const panel_product* product);
} weights_kernel;

/* The fastest first, and then one without instructions. */
extern const weights_kernel WEIGHTS_KERNELS[];

typedef struct weights_plan weights_plan;

static inline bool has_weight_groups(const gemm_problem* problem) {
    const int scales = problem->tensors[GEMM_SCALE_B].format;
    return scales == GEMM_BF16 || scales == GEMM_FP16;
}

/* As the functions of abi.h, for a problem that has such groups. */
int weights_variants(const gemm_problem* problem, bool lists_all, gemm_text reply);
int weights_make_plan(const gemm_problem* problem, const char* variant, int most_threads,
                      weights_plan** plan, gemm_planned* planned, gemm_text reply);
int64_t weights_prepared_bytes(const weights_plan* plan);
void weights_prepare(const weights_plan* plan, const gemm_arguments* arguments);
void weights_launch(const weights_plan* plan, const gemm_arguments* arguments);

#endif
