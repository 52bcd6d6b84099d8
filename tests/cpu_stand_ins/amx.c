/* kernels/cpu/amx.c with its instructions in plain C, after Intel's description of them. */
#include <stdlib.h>
#include <string.h>

#include "cpu/native.h"

typedef union {
    float fp32[16];
    uint32_t int32[16];
    uint16_t bf16[32];
    int8_t int8[64];
} tile_row;

static _Thread_local tile_row tiles[8][16];
static _Thread_local bool is_configured;

static void configure(const uint8_t* shapes) {
    uint8_t whole_tiles[64] = {1};
    for (int tile = 0; tile < 8; ++tile) {
        whole_tiles[16 + 2 * tile] = 64;
        whole_tiles[48 + tile] = 16;
    }
    if (memcmp(shapes, whole_tiles, 64)) abort();
    is_configured = true;
}

static tile_row* rows_of(int tile) {
    if (!is_configured) abort();
    return tiles[tile];
}

static float widened(uint16_t code) {
    return (tile_row){.int32 = {code & 0x7F80 ? (uint32_t)code << 16 : 0}}.fp32[0];
}

#define EVERY(index, count) for (int index = 0; index < (count); ++index)

static void tdpbf16ps(tile_row* sums, const tile_row* left, const tile_row* right) {
    EVERY(m, 16) EVERY(k, 32) {
        const float factor = widened(left[m].bf16[k]);
        EVERY(n, 16) sums[m].fp32[n] += factor * widened(right[k / 2].bf16[2 * n + k % 2]);
    }
}

static void tdpbssd(tile_row* sums, const tile_row* left, const tile_row* right) {
    EVERY(m, 16) EVERY(k, 64) EVERY(n, 16)
        sums[m].int32[n] += left[m].int8[k] * right[k / 4].int8[4 * n + k % 4];
}

static bool ask_for_amx(void) { return AVX512.is_available(); }

#define STAND_INS
#define TILES_CONFIGURE(shapes) configure((const uint8_t*)&(shapes))
#define TILES_RELEASE() (is_configured = false)
#define TILE_ZERO(tile) memset(rows_of(tile), 0, sizeof tiles[0])
#define TILE_LOAD(tile, from, pitch) EVERY(r, 16) memcpy(rows_of(tile) + r, from + r * pitch, 64)
#define TILE_STREAM TILE_LOAD
#define TILE_STORE(tile, to, pitch) EVERY(r, 16) memcpy(to + r * pitch, rows_of(tile) + r, 64)
#define TILE_DOTS(name, sums, left, right) name(rows_of(sums), rows_of(left), rows_of(right))
#include "cpu/amx.c"
