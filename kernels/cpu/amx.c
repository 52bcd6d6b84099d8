/* Intel's matrix unit, for bf16 and int8. Its eight registers each hold 16 rows of 64 bytes:
 *
 *     0 to 3   32x32 sums
 *     4, 5     a cache line of each of 32 left lines
 *     6, 7     the same 16 words of each of a panel's 32 lines
 */
#include "native.h"

#ifdef HAS_DOT_UNITS
#include <sys/syscall.h>
#include <unistd.h>

#include "words.h"

enum { STRIP_LINES = 2 * SIDE };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_shapes;

#ifndef STAND_INS /* the tests' plain C, for processors without AMX */
/* GCC's own intrinsics do not tell it that they read memory. */
#define TILE_MOVE(text, address, pitch) \
    __asm__ volatile(text : : "r"(address), "r"((int64_t)(pitch)) : "memory")
#define TILES_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(shapes))
#define TILES_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define TILE_LOAD(tile, from, pitch) TILE_MOVE("tileloadd (%0,%1,1), %%tmm" #tile, from, pitch)
/* For what is read once, and should not push the strip out of the L1 cache. */
#define TILE_STREAM(tile, from, pitch) TILE_MOVE("tileloaddt1 (%0,%1,1), %%tmm" #tile, from, pitch)
#define TILE_STORE(tile, to, pitch) TILE_MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", to, pitch)
#define TILE_DOTS(name, sums, left, right) \
    __asm__ volatile(#name " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

/* Linux saves the tile registers only for a process that has asked, and it may refuse. */
static bool ask_for_amx(void) {
#ifdef __linux__
    enum { BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_STATE = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return AVX512.is_available() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & BF16_TILE_INT8) == BF16_TILE_INT8 &&
           syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
#else
    return false;
#endif
}
#endif

static bool is_available(void) {
    static _Atomic int answer; /* 0 until asked; in a virtual machine, cpuid takes microseconds */
    if (!answer) answer = ask_for_amx() ? 1 : -1;
    return answer > 0;
}

#define MULTIPLY(sums, left, right)                  \
    do {                                             \
        if (bytes == 2)                              \
            TILE_DOTS(tdpbf16ps, sums, left, right); \
        else                                         \
            TILE_DOTS(tdpbssd, sums, left, right);   \
    } while (0)

INLINE void multiply_strip(const strip_product* product, const int bytes) {
    static const tile_shapes WHOLE_TILES = {.palette = 1,
                                            .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                            .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    const int64_t line_bytes = padded_bytes(product->steps, bytes);
    const int64_t left_pitch = product->left_pitch_bytes, sums_pitch = 4 * product->sums_pitch;
    const int64_t share = ceil_div(STRIP_LINES, ceil_div(product->right_lines, PANEL_LINES));
    const char *const upper = product->left, *const lower = upper + SIDE * left_pitch;
    const bool is_tall = product->left_lines > SIDE;
    /* Another library on this thread may have set other shapes since the last strip. */
    TILES_CONFIGURE(WHOLE_TILES);
    for (int64_t line = 0, fetched = 0; line < product->right_lines;
         line += PANEL_LINES, fetched += share) {
        const bool is_wide = product->right_lines - line > SIDE;
        const char* right = (const char*)product->right + line * line_bytes;
        char *const top = (char*)product->sums + 4 * line, *const bottom = top + SIDE * sums_pitch;
        fetch_output(product, line, PANEL_LINES);
        if (product->adds) {
            TILE_STREAM(0, top, sums_pitch);
            if (is_wide) TILE_STREAM(1, top + 4 * SIDE, sums_pitch);
            if (is_tall) TILE_STREAM(2, bottom, sums_pitch);
            if (is_tall && is_wide) TILE_STREAM(3, bottom + 4 * SIDE, sums_pitch);
        } else {
            TILE_ZERO(0);
            TILE_ZERO(1);
            TILE_ZERO(2);
            TILE_ZERO(3);
        }
        for (int64_t byte = 0; byte < line_bytes; byte += CACHE_LINE_BYTES) {
            fetch_share(product->ahead, fetched, smaller(fetched + share, STRIP_LINES), byte);
            TILE_STREAM(6, right, PANEL_ROW_BYTES);
            TILE_LOAD(4, upper + byte, left_pitch);
            MULTIPLY(0, 4, 6);
            if (is_wide) {
                TILE_STREAM(7, right + 4 * SIDE, PANEL_ROW_BYTES);
                MULTIPLY(1, 4, 7);
            }
            if (is_tall) {
                TILE_LOAD(5, lower + byte, left_pitch);
                MULTIPLY(2, 5, 6);
                if (is_wide) MULTIPLY(3, 5, 7);
            }
            right += SIDE * PANEL_ROW_BYTES;
        }
        TILE_STORE(0, top, sums_pitch);
        if (is_wide) TILE_STORE(1, top + 4 * SIDE, sums_pitch);
        if (is_tall) TILE_STORE(2, bottom, sums_pitch);
        if (is_tall && is_wide) TILE_STORE(3, bottom + 4 * SIDE, sums_pitch);
    }
    TILES_RELEASE();
}

TARGET static void multiply_bf16(const strip_product* product) { multiply_strip(product, 2); }
TARGET static void multiply_int8(const strip_product* product) { multiply_strip(product, 1); }

PACKER(pack_lines_bf16, 2, false, SIDE, 0)
PACKER(pack_lines_int8, 1, false, SIDE, 0)
PACKER(pack_panels_bf16, 2, true, SIDE, 0)
PACKER(pack_panels_int8, 1, true, SIDE, 0)

const dot_unit AMX_BF16 = {"amx", GEMM_BF16, is_available,
                           {4, STRIP_LINES, PANEL_LINES, pack_lines_bf16, pack_panels_bf16,
                            multiply_bf16, .packed_bytes = 2, .reads_left_in_place = true}};
const dot_unit AMX_INT8 = {"amx", GEMM_INT8, is_available,
                           {4, STRIP_LINES, PANEL_LINES, pack_lines_int8, pack_panels_int8,
                            multiply_int8, .packed_bytes = 1, .reads_left_in_place = true}};
#endif
