/* gemm-pipeline hw=cpu dtype=fp32 kernel=examples/naive.c
 *
 * fp32 in the default layout, nt: A is stored [M,K] and B is stored [N,K]. */
#include <stdint.h>

int gemm(const void* a, const void* b, void* d, int64_t m, int64_t n, int64_t k, void* stream) {
    const float *left = a, *right = b;
    float* out = d;
    for (int64_t row = 0; row < m; ++row)
        for (int64_t col = 0; col < n; ++col) {
            float sum = 0;
            for (int64_t step = 0; step < k; ++step)
                sum += left[row * k + step] * right[col * k + step];
            out[row * n + col] = sum;
        }
    return 0;
}
