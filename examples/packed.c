/* gemm-pipeline hw=cpu dtype=fp32 layout=nn kernel=examples/packed.c
 *
 * The full interface of abi.h, with an untimed step that makes each column of B contiguous. */
#include "abi_text.h"

static float* at(const gemm_problem* problem, const gemm_arguments* arguments, int role,
                 int64_t row, int64_t col) {
    const gemm_tensor* tensor = &problem->tensors[role];
    return (float*)arguments->data[role] + row * tensor->row_stride + col * tensor->col_stride;
}

int gemm_variants(const gemm_problem* problem, const char* options, gemm_text reply) {
    const uint32_t known = GEMM_ROLE_BIT(GEMM_A) | GEMM_ROLE_BIT(GEMM_B) | GEMM_ROLE_BIT(GEMM_D);
    if (gemm_roles_present(problem) != known || problem->batch > 1 || problem->activation)
        return gemm_reply(reply, GEMM_UNSUPPORTED, "it takes one product, with no epilogue");
    const gemm_tensor* tensors = problem->tensors;
    if (tensors[GEMM_A].format != GEMM_FP32 || tensors[GEMM_B].format != GEMM_FP32 ||
        tensors[GEMM_D].format != GEMM_FP32)
        return gemm_reply(reply, GEMM_UNSUPPORTED, "it takes fp32");
    return gemm_reply(reply, GEMM_OK, "packed\n");
}

int gemm_plan(const gemm_problem* problem, const char* options, const char* variant,
              gemm_planned* planned, gemm_text reply) {
    planned->plan = (void*)problem;
    return gemm_variants(problem, options, reply);
}

int64_t gemm_prepared_bytes(void* plan) {
    const gemm_problem* problem = plan;
    return problem->n * problem->k * sizeof(float);
}

int gemm_prepare(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    const gemm_problem* problem = plan;
    float* columns = arguments->prepared;
    for (int64_t col = 0; col < problem->n; ++col)
        for (int64_t step = 0; step < problem->k; ++step)
            *columns++ = *at(problem, arguments, GEMM_B, step, col);
    return GEMM_OK;
}

int gemm_launch(void* plan, const gemm_arguments* arguments, gemm_text reply) {
    const gemm_problem* problem = plan;
    for (int64_t row = 0; row < problem->m; ++row)
        for (int64_t col = 0; col < problem->n; ++col) {
            const float* column = (const float*)arguments->prepared + col * problem->k;
            float sum = 0;
            for (int64_t step = 0; step < problem->k; ++step)
                sum += *at(problem, arguments, GEMM_A, row, step) * column[step];
            *at(problem, arguments, GEMM_D, row, col) = problem->alpha * sum;
        }
    return GEMM_OK;
}

void gemm_destroy(void* plan) {}
