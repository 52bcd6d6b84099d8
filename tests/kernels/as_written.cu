// fp32 kernels for a GPU, as people write them. Name one as kernel=FILE:NAME.
#ifndef THREADS
#define THREADS 128
#endif
#ifndef WAIT_US
#define WAIT_US 0
#endif

namespace {

__global__ void multiply_nn(int m, int n, int k, float alpha, const float* a, const float* b,
                            float beta, float* c) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= m * n) return;
    float sum = 0;
    for (int step = 0; step < k; ++step) sum += a[at / n * k + step] * b[step * n + at % n];
    c[at] = alpha * sum + beta * c[at];
}

__global__ void wait_then_multiply(const float* a, const float* b, float* d) {
    unsigned long long start_ns, now_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
    while (now_ns - start_ns < WAIT_US * 1000ull);
    *d = *a * *b;
}

}  // namespace

// Layout nn, on the default stream.
extern "C" void sgemm(int M, int N, int K, float alpha, const float* A, const float* B, float beta,
                      float* C) {
    multiply_nn<<<(M * N + THREADS - 1) / THREADS, THREADS>>>(M, N, K, alpha, A, B, beta, C);
}

// For 1x1x1.
extern "C" int waits(const float* a, const float* b, float* d, long m, long n, long k,
                     cudaStream_t stream) {
    wait_then_multiply<<<1, 1, 0, stream>>>(a, b, d);
    return cudaGetLastError();
}
