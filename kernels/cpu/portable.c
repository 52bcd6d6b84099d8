/* For any processor: 16-byte vectors, which become SSE2, NEON or plain scalar code. */
#define TARGET
#define VECTOR_BYTES 16
#define PANEL_VECTORS 2
#include "routines.h"

static bool is_available(void) { return true; }

const instruction_set PORTABLE = {"portable", is_available, ROUTINES};
