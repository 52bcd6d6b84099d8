/* A register tile of 6x16 in fp32, and 6x8 in fp64. */
#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BYTES 32
#define PANEL_VECTORS 2
#define WIDEN_HALVES "vcvtph2ps %1, %0"
#include "routines.h"

/* Every processor with these two also has F16C, which older compilers cannot ask about. */
static bool is_available(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const instruction_set AVX2 = {"avx2", is_available, ROUTINES};
#endif
