/* The inner loop of a matrix product: UNITS rows by PANEL columns of sums, which stay in the registers. */

#pragma once

#include "vector.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

enum { UNITS = LANES == 16 ? 8 : 6, PANEL = 2 * LANES };

/* The left factor. Its values are broadcast one at a time, so it may have any strides. */
typedef struct { const float *values; long row, step; } Left;

/* What to fetch into the cache meanwhile: a line for every two steps. */
typedef struct { const float *first; long stride; } Ahead;

/* Flags, to be constants where a tile is multiplied. HALF leaves out the second half of the columns. With PAIRS, the
 * factors hold two bfloat16 values of successive steps in the place of each float. */
enum { HALF = 1, PAIRS = 2 };

INLINE vector multiply_add(vector sum, float a, vector b, int flags) {
#ifdef __AVX512BF16__
    if (flags & PAIRS) return (vector)_mm512_dpbf16_ps((__m512)sum, (__m512bh)all(a), (__m512bh)b);
#endif
    return sum + a * b;
}

/* c = a @ b, or c += a @ b. The rows of `b` and of `c` are that far apart. */
INLINE void multiply_tile(
    float *c, long c_row, Left a, const float *b, long b_row, long depth, int adds, Ahead ahead, int flags
) {
    vector low[UNITS] = {0}, high[UNITS] = {0};
    #define STEP { \
        vector first = AT(b), second = AT(b + LANES); \
        _Pragma("GCC unroll 8") \
        for (int u = 0; u < UNITS; u++) { \
            low[u] = multiply_add(low[u], a.values[u * a.row], first, flags); \
            if (!(flags & HALF)) high[u] = multiply_add(high[u], a.values[u * a.row], second, flags); \
        } \
        a.values += a.step, b += b_row; \
    }
    #pragma GCC unroll 2
    for (; depth >= 2; depth -= 2, ahead.first += ahead.stride) {
        __builtin_prefetch(ahead.first, 0, 2);
        STEP STEP
    }
    if (depth) STEP
    #pragma GCC unroll 8
    for (int u = 0; u < UNITS; u++, c += c_row) {
        if (adds) low[u] += AT(c), high[u] += AT(c + LANES);
        AT(c) = low[u], AT(c + LANES) = high[u];
    }
}
