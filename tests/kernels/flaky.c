/* An fp32 GEMM in layout nt on a processor with four make-believe SMs, of which one is faulty.
 *
 * Rows go to the SMs in turn, starting from another on each launch, so only the log can tell which
 * one errs. Once in PERIOD logged launches, that one flips the lowest bit of an element. */
#include <string.h>

#include "tile_log.h"

enum { SMS = 4, FAULTY_SM = 2, PERIOD = 1001 };
static int64_t launches;

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    strcpy(reply.text, "only");
    return GEMM_OK;
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    planned->plan = (void*)problem;
    return GEMM_OK;
}

int gemm_launch(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    const gemm_problem* p = plan;
    const float *a = arguments->data[GEMM_A], *b = arguments->data[GEMM_B];
    float* d = arguments->data[GEMM_D];
    for (int64_t row = 0; row < p->m; ++row)
        for (int64_t col = 0; col < p->n; ++col) {
            float sum = 0;
            for (int64_t i = 0; i < p->k; ++i) sum += a[row * p->k + i] * b[col * p->k + i];
            d[row * p->n + col] = sum;
        }
    return GEMM_OK;
}

int gemm_launch_logged(void* plan, const gemm_arguments* arguments, const gemm_tile_log* log,
                       gemm_text reply) {
    const gemm_problem* p = plan;
    gemm_launch(plan, arguments, reply);
    ++launches;
    for (int row = 0; row < p->m; ++row) {
        const int sm = (row + launches) % SMS;
        log->tiles[(*log->count)++] = (gemm_tile){sm, 0, row, 0, 1, p->n};
        if (launches % PERIOD == 0 && sm == FAULTY_SM && row < SMS)
            ((unsigned char*)arguments->data[GEMM_D])[4 * (row * p->n + 3)] ^= 1;
    }
    return GEMM_OK;
}

void gemm_destroy(void* plan) {}
