/* gemm-pipeline hw=cpu dtype=fp32 layout=nn kernel=examples/blocked.c \
 *     'signature=[m,n,k,a,b,d]' 'grid={TM:[8,64],TN:[16,128]}'
 *
 * fp32 in layout nn: A is stored [M,K] and B is stored [K,N]. */
#ifndef TM
#define TM 32
#endif
#ifndef TN
#define TN 64
#endif

static int least(int x, int y) { return x < y ? x : y; }

void gemm(int m, int n, int k, const float* a, const float* b, float* d) {
    for (int top = 0; top < m; top += TM)
        for (int left = 0; left < n; left += TN) {
            const int rows = least(TM, m - top), cols = least(TN, n - left);
            float sums[TM][TN] = {0};
            for (long step = 0; step < k; ++step)
                for (long i = 0; i < rows; ++i)
                    for (int j = 0; j < cols; ++j)
                        sums[i][j] += a[(top + i) * k + step] * b[step * n + left + j];
            for (long i = 0; i < rows; ++i)
                for (int j = 0; j < cols; ++j) d[(top + i) * n + left + j] = sums[i][j];
        }
}
