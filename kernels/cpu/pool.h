/* Threads that help the caller with one job at a time. All plans share them. */
#ifndef GEMM_CPU_POOL_H
#define GEMM_CPU_POOL_H

#include <stdbool.h>

enum { MOST_THREADS = 1024 };

/* Threads count from 0. One that wakes late may never join, so the job must hand out its
 * work as threads ask for it. */
typedef void pool_job(void* context, int thread);

int available_cpus(void);

/* `threads` counts the caller. False if they cannot be started; else match it with pool_release. */
bool pool_retain(int threads);

/* Returns when every thread that joined the job has left it. A caller that finds the pool at work
 * for another does its job alone.
 *
 * `parallel` is null, or the GOMP_parallel of the caller's OpenMP library. The job then runs on that
 * library's threads, which spin between its own jobs and would keep the pool off their cores. */
void pool_run(int threads, pool_job* job, void* context, void* parallel);

/* The threads end with the last plan. */
void pool_release(void);

#endif
