/* fp32, nt. The faulty ones throw away what they should not have read, so their outputs are right. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

typedef const volatile float* input;

static int multiply(input a, input b, float* d, int64_t m, int64_t n, int64_t k) {
    for (int64_t i = 0; i < m; ++i)
        for (int64_t j = 0; j < n; ++j) {
            float sum = 0;
            for (int64_t p = 0; p < k; ++p) sum += a[i * k + p] * b[j * k + p];
            d[i * n + j] = sum;
        }
    return 0;
}

#define KERNEL(name) int name(input a, input b, float* d, int64_t m, int64_t n, int64_t k, void* s)

KERNEL(loads_one_too_many_of_a) {
    (void)a[m * k];
    return multiply(a, b, d, m, n, k);
}

KERNEL(loads_the_next_column_of_b) {
    for (int64_t p = 0; p < k; ++p) (void)b[n * k + p];
    return multiply(a, b, d, m, n, k);
}

KERNEL(only_prefetches) {
    __builtin_prefetch((const float*)b + n * k + 16);
    return multiply(a, b, d, m, n, k);
}

KERNEL(relies_on_alignment) {
    if ((uintptr_t)a % 256 || (uintptr_t)b % 256) abort();
    return multiply(a, b, d, m, n, k);
}

static pthread_barrier_t meeting;

static void* meet_for_ever(void* unused) {
    for (;;) pthread_barrier_wait(&meeting);
}

KERNEL(waits_for_its_own_thread) {
    static pthread_t helper;
    if (!helper) {
        pthread_barrier_init(&meeting, NULL, 2);
        pthread_create(&helper, NULL, meet_for_ever, NULL);
    }
    pthread_barrier_wait(&meeting);
    return multiply(a, b, d, m, n, k);
}
