/* Right fp32 kernels with their arguments in the orders that people use. Name one as FILE:NAME. */
#include <stddef.h>

/* Layout nt, with int sizes first and no status. */
void sizes_first(int M, int N, int K, const float* A, const float* B, float* C) {
    for (int i = 0; i < M; ++i)
        for (int j = 0; j < N; ++j) {
            float sum = 0;
            for (int s = 0; s < K; ++s) sum += A[i * K + s] * B[j * K + s];
            C[i * N + j] = sum;
        }
}

/* Layout nn. It reads C even where beta is 0, as most tutorials' kernels do. */
void tutorial(int M, int N, int K, float alpha, const float* A, int lda, const float* B, int ldb,
              double beta, float* C, size_t ldc) {
    for (int i = 0; i < M; ++i)
        for (int j = 0; j < N; ++j) {
            float sum = 0;
            for (int s = 0; s < K; ++s) sum += A[i * lda + s] * B[s * ldb + j];
            C[i * ldc + j] = alpha * sum + beta * C[i * ldc + j];
        }
}

/* The usual order, for layout nn. */
int for_nn(const float* a, const float* b, float* d, long m, long n, long k) {
    for (long at = 0; at < m * n; ++at) d[at] = 0;
    tutorial(m, n, k, 1, a, k, b, n, 0, d, n);
    return 0;
}

/* Its names say nothing about their order. */
void cryptic(long p, long q, long r, const float* x, const float* y, float* z) {
    sizes_first(p, q, r, x, y, z);
}

int refuses(int m, int n, int k, const float* a, const float* b, float* d) {
    sizes_first(m, n, k, a, b, d);
    return 7;
}
