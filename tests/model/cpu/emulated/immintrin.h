/* The AMX and AVX-512 BF16 instructions that the kernels use, in plain C, for a processor that lacks them. */

#pragma once

#include <stdlib.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef unsigned __m512bh __attribute__((vector_size(64)));

static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    return sums + (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000) + (__m512)(a << 16) * (__m512)(b << 16);
}

static __thread __m512bh tiles[8][16];
static __thread unsigned char configuration[64];

/* A real processor faults on a tile that has not been configured. Only whole ones are emulated. */
static inline __m512bh *tile(int number) {
    if (configuration[0] != 1 || configuration[16 + 2 * number] != 64 || configuration[48 + number] != 16) abort();
    return tiles[number];
}

static inline void _tile_loadconfig(const void *from) { memcpy(configuration, from, 64); }
static inline void _tile_release(void) { memset(configuration, 0, 64); }
static inline void _tile_zero(int number) { memset(tile(number), 0, sizeof tiles[0]); }

static inline void _tile_loadd(int number, const void *from, long stride) {
    for (int row = 0; row < 16; row++) memcpy(tile(number) + row, (const char *)from + row * stride, 64);
}

static inline void _tile_stored(int number, void *to, long stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)to + row * stride, tile(number) + row, 64);
}

static inline void _tile_dpbf16ps(int sums, int a, int b) {
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++) {
            __m512bh pair = (__m512bh){0} + tile(a)[row][k];
            tile(sums)[row] = (__m512bh)_mm512_dpbf16_ps((__m512)tile(sums)[row], pair, tile(b)[k]);
        }
}
