/* weights_panel.h for each instruction set. */
#include "weights.h"

enum { FETCH_AHEAD_BYTES = 4096 };

#define SPECIALISED TARGET static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); ++index)

#ifdef __x86_64__
#include <immintrin.h>

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define TALL_ROWS 8
/* vpermps reads only the lowest four bits of a lane, so nothing needs masking. */
#define NIBBLE_VALUES(words)                \
    _mm512_permutexvar_ps((__m512i)(words), \
                          _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1))
#include "weights_panel.h"

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TALL_ROWS 4
#include "weights_panel.h"
#endif

#define NAMED(name) name##_portable
#define TARGET
#define LANES 4
#define TALL_ROWS 4
#include "weights_panel.h"

const weights_kernel WEIGHTS_KERNELS[] = {
#ifdef __x86_64__
    {&AVX512, 16 * PANEL_VECTORS, multiply_avx512},
    {&AVX2, 8 * PANEL_VECTORS, multiply_avx2},
#endif
    {&PORTABLE, 4 * PANEL_VECTORS, multiply_portable},
    {NULL, 0, NULL}};
