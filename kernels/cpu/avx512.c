/* A register tile of 6x64 in fp32, and 6x32 in fp64. A 12x32 one, which broadcasts twice as
 * often, is 15% slower on Ice Lake. */
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define VECTOR_BYTES 64
#define PANEL_VECTORS 4
#define WIDEN_HALVES "vcvtph2ps %1, %0"
#include "routines.h"

static bool is_available(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const instruction_set AVX512 = {"avx512", is_available, ROUTINES};
#endif
