#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "native.h"

/* Long enough to bridge two launches, and short enough not to slow whatever runs next. */
enum { SPIN_NS = 200000 };

/* The caller offers and withdraws; a worker accepts, and goes idle when it is done. */
enum { IDLE, OFFERED, WORKING, DISMISSED };

typedef struct {
    _Alignas(CACHE_LINE_BYTES) atomic_int state;
    pthread_t thread;
} worker;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_int sleepers;
} doorbell;

static struct {
    pthread_mutex_t in_use;     /* held for a job, and to change the rest */
    doorbell offered, finished; /* the workers sleep on one, and the caller on the other */
    pool_job* job;
    void* context;
    int plans, count;
    worker workers[MOST_THREADS - 1];
} pool;

int available_cpus(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return larger(1, sysconf(_SC_NPROCESSORS_ONLN));
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Spins, then sleeps. Both sides write their own variable before they read the other's (`state` and
 * `sleepers`), so either the sleeper sees the change or `ring` sees the sleeper. */
static void wait_while(worker* watched, int state, doorbell* bell) {
    for (const int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline;) {
        if (watched->state != state) return;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    pthread_mutex_lock(&bell->lock);
    ++bell->sleepers;
    while (watched->state == state) pthread_cond_wait(&bell->changed, &bell->lock);
    --bell->sleepers;
    pthread_mutex_unlock(&bell->lock);
}

static void ring(doorbell* bell) {
    if (!bell->sleepers) return;
    /* A sleeper holds the lock from its last look at the state until it is waiting. */
    pthread_mutex_lock(&bell->lock);
    pthread_mutex_unlock(&bell->lock);
    pthread_cond_broadcast(&bell->changed);
}

static bool move(worker* moved, int from, int to) {
    return atomic_compare_exchange_strong(&moved->state, &from, to);
}

static void* serve(void* argument) {
    worker* self = argument;
    while (self->state != DISMISSED) {
        wait_while(self, IDLE, &pool.offered);
        if (!move(self, OFFERED, WORKING)) continue;
        pool.job(pool.context, 1 + (int)(self - pool.workers));
        self->state = IDLE;
        ring(&pool.finished);
    }
    return NULL;
}

/* Also in the child of a fork, which has none of the threads and may have inherited held locks. */
static void start_empty(void) {
    pthread_mutex_init(&pool.in_use, NULL);
    pool.offered = (doorbell){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    pool.finished = (doorbell){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    pool.count = 0;
}

__attribute__((constructor)) static void on_load(void) {
    start_empty();
    pthread_atfork(NULL, NULL, start_empty);
}

static bool grow(int workers) {
    for (; pool.count < workers; ++pool.count) {
        worker* next = &pool.workers[pool.count];
        next->state = IDLE;
        if (pthread_create(&next->thread, NULL, serve, next) != 0) return false;
    }
    return true;
}

bool pool_retain(int threads) {
    pthread_mutex_lock(&pool.in_use);
    ++pool.plans;
    const bool started = grow(threads - 1);
    pthread_mutex_unlock(&pool.in_use);
    if (!started) pool_release();
    return started;
}

typedef void openmp_parallel(void (*run)(void*), void* shared, unsigned threads, unsigned flags);

typedef struct {
    pool_job* job;
    void* context;
    int threads;
    atomic_int joined;
} team;

static void join_team(void* shared) {
    team* of = shared;
    const int thread = of->joined++;
    if (thread < of->threads) of->job(of->context, thread);
}

void pool_run(int threads, pool_job* job, void* context, void* parallel) {
    if (threads > 1 && parallel) {
        /* With as many threads as the caller has set: another number would restart some. */
        ((openmp_parallel*)parallel)(join_team, &(team){job, context, threads, 0}, 0, 0);
        return;
    }
    if (threads == 1 || pthread_mutex_trylock(&pool.in_use) != 0) {
        job(context, 0);
        return;
    }
    grow(threads - 1); /* after a fork */
    const int helpers = smaller(threads - 1, pool.count);
    pool.job = job;
    pool.context = context;
    for (int i = 0; i < helpers; ++i) pool.workers[i].state = OFFERED;
    ring(&pool.offered);
    job(context, 0);
    for (int i = 0; i < helpers; ++i)
        if (!move(&pool.workers[i], OFFERED, IDLE))
            wait_while(&pool.workers[i], WORKING, &pool.finished);
    pthread_mutex_unlock(&pool.in_use);
}

void pool_release(void) {
    pthread_mutex_lock(&pool.in_use);
    if (--pool.plans == 0) {
        for (int i = 0; i < pool.count; ++i) pool.workers[i].state = DISMISSED;
        ring(&pool.offered);
        for (; pool.count > 0; --pool.count) pthread_join(pool.workers[pool.count - 1].thread, NULL);
    }
    pthread_mutex_unlock(&pool.in_use);
}
