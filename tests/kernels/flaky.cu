// fp32 `nt` kernels for a burn-in to catch on a GPU. Name one as kernel=FILE:NAME.
#include <stdint.h>

namespace {

__global__ void multiply(const float* a, const float* b, float* d, int64_t m, int64_t n, int64_t k,
                         bool flips, int cycles) {
    const int64_t at = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (at >= m * n) return;
    float sum = 0;
    for (int64_t step = 0; step < k; ++step) sum += a[at / n * k + step] * b[at % n * k + step];
    for (const int64_t start = clock64(); clock64() - start < cycles;) {
    }
    d[at] = __uint_as_float(__float_as_uint(sum) ^ (flips && at == 3 * n + 5));
}

}  // namespace

#define GEMM(name) \
    extern "C" int name(float* a, float* b, float* d, int64_t m, int64_t n, int64_t k, cudaStream_t s)
#define MULTIPLY(...) multiply<<<(m * n + 255) / 256, 256, 0, s>>>(a, b, d, m, n, k, __VA_ARGS__)

// The lowest bit of D[3, 5], once in 2,000 launches.
GEMM(flips) {
    static int64_t launches;
    return MULTIPLY(++launches % 2000 == 0, 0), 0;
}

// From its 3,000th launch on, by about a millisecond.
GEMM(slows) {
    static int64_t launches;
    return MULTIPLY(false, ++launches < 3000 ? 0 : 2'000'000), 0;
}
