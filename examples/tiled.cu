/* gemm-pipeline dtype=bf16 kernel=examples/tiled.cu
 *
 * bf16 in the default layout, nt: A is stored [M,K] and B is stored [N,K]. */
#include <cuda_bf16.h>
#include <stdint.h>

constexpr int TILE = 32;

__global__ void tiled(const nv_bfloat16* a, const nv_bfloat16* b, nv_bfloat16* d, int64_t m,
                      int64_t n, int64_t k) {
    __shared__ float a_tile[TILE][TILE + 1], b_tile[TILE][TILE + 1];
    const int x = threadIdx.x, y = threadIdx.y;
    const int64_t top = int64_t(blockIdx.y) * TILE, left = int64_t(blockIdx.x) * TILE;
    float sum = 0;
    for (int64_t front = 0; front < k; front += TILE) {
        const int64_t step = front + x;
        a_tile[y][x] = top + y < m && step < k ? float(a[(top + y) * k + step]) : 0;
        b_tile[y][x] = left + y < n && step < k ? float(b[(left + y) * k + step]) : 0;
        __syncthreads();
        for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[x][i];
        __syncthreads();
    }
    if (top + y < m && left + x < n) d[(top + y) * n + left + x] = nv_bfloat16(sum);
}

extern "C" int gemm(const void* a, const void* b, void* d, int64_t m, int64_t n, int64_t k,
                    void* stream) {
    const dim3 grid((n + TILE - 1) / TILE, (m + TILE - 1) / TILE), block(TILE, TILE);
    tiled<<<grid, block, 0, cudaStream_t(stream)>>>((const nv_bfloat16*)a, (const nv_bfloat16*)b,
                                                    (nv_bfloat16*)d, m, n, k);
    return cudaGetLastError();
}
