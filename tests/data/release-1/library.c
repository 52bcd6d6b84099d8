/* A library written against the first abi.h, which lies beside it. */
#include <string.h>

#include "abi.h"

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    strcpy(reply.text, "forwards\nbackwards\n");
    return GEMM_OK;
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    planned->plan = (void*)problem;
    planned->workspace_bytes = sizeof(float);
    planned->precision.input_bits = 20;
    return GEMM_OK;
}

#define AT(role, row, col)                                               \
    ((float*)given->data[role])[row * problem->tensors[role].row_stride + \
                                col * problem->tensors[role].col_stride]

int gemm_launch(void* plan, const gemm_arguments* given, gemm_text reply) {
    const gemm_problem* problem = plan;
    float* sum = given->workspace;
    for (int64_t i = 0; i < problem->m; ++i)
        for (int64_t j = 0; j < problem->n; ++j) {
            *sum = 0;
            for (int64_t k = 0; k < problem->k; ++k) *sum += AT(GEMM_A, i, k) * AT(GEMM_B, k, j);
            AT(GEMM_D, i, j) = problem->alpha * *sum;
        }
    return GEMM_OK;
}

void gemm_destroy(void* plan) {}
