/* An optional addition to abi.h, with which a burn-in names the SM behind a wrong output.
 *
 * Blocks land on other SMs from one launch to the next, so each launch writes its own log. */
#ifndef GEMM_TILE_LOG_H
#define GEMM_TILE_LOG_H

#include "abi.h"

/* A rectangle of D that one SM worked on. It may reach past D's edges, and overlap others. */
typedef struct {
    int32_t sm, batch, row, col, rows, cols;
} gemm_tile;

/* Both pointers are the device's. `*count` is zero before the launch, and may pass `capacity`. */
typedef struct {
    uint32_t* count; /* null for no log */
    gemm_tile* tiles;
    uint32_t capacity;
} gemm_tile_log;

#ifdef __cplusplus
extern "C" {
#endif

/* As gemm_launch, with the same output bit for bit. */
int gemm_launch_logged(void* plan, const gemm_arguments* arguments, const gemm_tile_log* log,
                       gemm_text reply);

#ifdef __cplusplus
}
#endif

#ifdef __CUDACC__
/* For one thread of a block to call, once for each tile that the block works on. */
static __device__ __forceinline__ void gemm_log_tile(const gemm_tile_log& log, int batch, int row,
                                                     int col, int rows, int cols) {
    if (!log.count) return;
    int sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    const uint32_t index = atomicAdd(log.count, 1u);
    if (index < log.capacity) log.tiles[index] = {sm, batch, row, col, rows, cols};
}
#endif
#endif
