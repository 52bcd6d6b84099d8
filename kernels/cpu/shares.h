/* Hands out tiles. Each thread has a *share* of neighbouring ones, and helps with the others'
 * when its own is done: a core that shares its matrix unit or lies far from the memory can be
 * three times slower than the rest, and a thread that wakes late may never come. */
#include <stdatomic.h>

#include "native.h"

typedef struct {
    _Alignas(CACHE_LINE_BYTES) atomic_llong next;
    int64_t end;
} share;

static inline void deal_shares(share* shares, int threads, int64_t tiles) {
    for (int thread = 0; thread < threads; ++thread) {
        atomic_init(&shares[thread].next, tiles * thread / threads);
        shares[thread].end = tiles * (thread + 1) / threads;
    }
}

/* The share with the most tiles left, or null. */
static inline share* fullest_share(share* shares, int threads) {
    share* fullest = NULL;
    for (int64_t thread = 0, most = 0; thread < threads; ++thread) {
        const int64_t left = shares[thread].end - shares[thread].next;
        if (left <= most) continue;
        most = left;
        fullest = &shares[thread];
    }
    return fullest;
}
