/* As many floats as one register holds, and moving them to and from tensors.
 *
 * The kernels are compiled once for each type of `element`, and always compute in float32.
 */

#pragma once

#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type)), aligned(sizeof(type)), may_alias))
#define AT(address) (*(vector *)(address))

typedef float vector VECTOR_OF(float);
typedef int integers VECTOR_OF(int);
typedef unsigned bits VECTOR_OF(unsigned);

enum { LINE = 64 / sizeof(float) };
/* Below this many values, waking another thread costs more than it saves. */
enum { SHARED = 1 << 14 };

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long pieces(long count, long size) { return (count + size - 1) / size; }
INLINE long rounded_up(long count, long size) { return pieces(count, size) * size; }

#ifdef BFLOAT16
typedef unsigned short element;
typedef element elements VECTOR_OF(element);

INLINE vector load(const element *from) { return (vector)(__builtin_convertvector(*(elements *)from, bits) << 16); }

/* Rounds to the nearest, and ties to even. Arithmetic makes no NaN whose low bits would carry. */
INLINE void store(element *to, vector values) {
    *(elements *)to = __builtin_convertvector(((bits)values + 0x7fff + ((bits)values >> 16 & 1)) >> 16, elements);
}
#else
typedef float element;

INLINE vector load(const element *from) { return AT(from); }
INLINE void store(element *to, vector values) { AT(to) = values; }
#endif

static __attribute__((noinline, cold, unused)) void copy_part(element *to, const element *from, long count) {
    memcpy(to, from, most(count, 0) * sizeof(element));
}

/* These two move the first `count` lanes, or all if there are no more. The lanes that are not loaded are 0. */
INLINE vector load_some(const element *from, long count) {
    if (count >= LANES) return load(from);
    element padded[LANES] = {0};
    copy_part(padded, from, count);
    return load(padded);
}

INLINE void store_some(element *to, vector values, long count) {
    element padded[LANES];
    store(count >= LANES ? to : padded, values);
    if (count < LANES) copy_part(to, padded, count);
}

INLINE integers lane_numbers(void) {
    static const int in_order[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(integers *)in_order;
}

INLINE vector all(float value) { return __builtin_shuffle((vector){value}, (integers){0}); }

INLINE vector where(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE vector larger(vector a, vector b) { return where(a > b, a, b); }

INLINE float total(vector values) {
    #pragma GCC unroll 4
    for (int apart = LANES / 2; apart; apart /= 2) values += __builtin_shuffle(values, lane_numbers() ^ apart);
    return values[0];
}

INLINE float largest(vector values) {
    #pragma GCC unroll 4
    for (int apart = LANES / 2; apart; apart /= 2)
        values = larger(values, __builtin_shuffle(values, lane_numbers() ^ apart));
    return values[0];
}

/* e^x for x of at most 88, as 2^n times a Taylor series. Below -60 it is 0, so that products don't become subnormal. */
INLINE vector exponential(vector x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vector r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, the first of which multiplies exactly */
    vector series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    return (vector)(~(x < -60.f) & (integers)(((series * r + 1) * r + 1) * (vector)(((bits)shifted + 127) << 23)));
}

INLINE vector sigmoid(vector x) {
    vector small = exponential((vector)((bits)x | 1u << 31));
    return where(x < 0, small, all(1)) / (1 + small);
}

INLINE vector hyperbolic_tangent(vector x) { return 2 * sigmoid(2 * x) - 1; }

/* Of two rows, the lanes whose number has that bit clear, or those that have it set. */
INLINE vector interleaved(vector first, vector second, int bit, int is_set) {
    integers lanes = lane_numbers();
    return __builtin_shuffle(first, second, (lanes & ~bit) + is_set * bit + (((lanes & bit) != 0) & LANES));
}

/* Copies a square of LANES rows and columns, swapped. The rows on each side are that far apart. */
INLINE void transpose(float *to, long to_row, const float *from, long from_row) {
    vector rows[LANES];
    #pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[i] = AT(from + i * from_row);
    #pragma GCC unroll 4
    for (int bit = 1; bit < LANES; bit *= 2)
        #pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            if (i & bit) continue;
            vector first = rows[i], second = rows[i + bit];
            rows[i] = interleaved(first, second, bit, 0), rows[i + bit] = interleaved(first, second, bit, 1);
        }
    #pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) AT(to + i * to_row) = rows[i];
}

/* Lane i of the result is the total of row i. It overwrites the rows. */
INLINE vector totals(vector rows[LANES]) {
    #pragma GCC unroll 4
    for (int bit = 1; bit < LANES; bit *= 2)
        #pragma GCC unroll 16
        for (int i = 0; i < LANES; i += 2 * bit)
            rows[i] = interleaved(rows[i], rows[i + bit], bit, 0) + interleaved(rows[i], rows[i + bit], bit, 1);
    return rows[0];
}
