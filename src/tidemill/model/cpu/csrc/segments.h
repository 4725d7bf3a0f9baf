/* The segments of a packed batch, as recurrent/segments.py describes them. Their kernels take only float32. */

#pragma once

#include "vector.h"

enum { NONE = -1 };

typedef struct { long start, length, parent, source, target, fork; } Segment;

/* A state that only decays would end in subnormal numbers, which are slow. Returns the mode to go back to. */
INLINE unsigned flush_to_zero(void) {
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);
    return mode;
}
