/* Products of an input of few rows with weights, all contiguous.
 *
 * A BLAS library first copies the weights into a layout of its own, which for few rows costs more than the product.
 * Here the input is copied instead, and each weight is read from memory once, in order.
 */

#include <stdlib.h>

#include "kernels.h"
#include "tile.h"

/* A thread takes GROUP rows of a weight at a time, for up to ROWS rows of the input. */
enum { GROUP = LANES == 16 ? 16 : 24, ROWS = 128, DOT_ROWS = 4, CONVERTED = 512 };

typedef float Sums[ROWS / PANEL][GROUP][PANEL];

/* How many elements take the place of one float in the panels. */
INLINE long per_word(long depth) {
#if defined(BFLOAT16) && defined(__AVX512BF16__)
    if (depth % 2 == 0) return 2;
#endif
    return 1;
}

/* To [panels][steps][PANEL], where a step is one float or a pair of bfloat16 values. Padded with zeros. */
static void pack(float *panels, const element *input, long rows, long depth) {
    long each = per_word(depth), steps = rounded_up(depth / each, LANES);
    for (long row = 0; row < rounded_up(rows, PANEL); row += LANES)
        for (long k = 0; k < steps; k += LANES) {
            float square[LANES][LANES];
            for (long i = 0; i < LANES; i++) {
                const element *from = input + (row + i) * depth + k * each;
                long count = row + i < rows ? depth - k * each : 0;
                if (count <= 0) AT(square[i]) = all(0);
                else if (each == 1) AT(square[i]) = load_some(from, count);
                else if (count >= 2 * LANES) AT(square[i]) = AT(from);
                else AT(square[i]) = all(0), copy_part((element *)square[i], from, count);
            }
            transpose(panels + row / PANEL * PANEL * steps + k * PANEL + row % PANEL, PANEL, square[0], LANES);
        }
}

/* Not inlined, so that its loops have all the registers. */
static __attribute__((noinline)) void fill(
    float *sums, const float *weight, long weight_row, const float *panel, long steps, int adds, Ahead ahead, int flags
) {
    #define FILL(FLAGS) if (flags == (FLAGS)) \
        multiply_tile(sums, PANEL, (Left){weight, weight_row, 1}, panel, PANEL, steps, adds, ahead, FLAGS)
    FILL(0);
    FILL(HALF);
    if (per_word(2) == 1) return;
    FILL(PAIRS);
    FILL(PAIRS | HALF);
}

static void multiply_panels(Sums sums, const element *weight, long units, const float *panels, long rows, long depth) {
    long each = per_word(depth), steps = rounded_up(depth / each, LANES), words = depth * sizeof(element) / 4;
    for (long u = 0; u < units; u += UNITS, weight += UNITS * depth) {
        /* Weights are read in place if they are what the instruction takes, and if the tile is whole. */
        int is_in_place = each * sizeof(element) == sizeof(float) && u + UNITS <= units;
        for (long k = 0, step = is_in_place ? words : CONVERTED; k < depth / each; k += step) {
            float copy[UNITS][CONVERTED];
            long count = least(step, depth / each - k);
            for (long i = 0; !is_in_place && i < UNITS; i++) {
                const element *from = weight + least(i, units - u - 1) * depth + k * each;
                if (each == 2) memcpy(copy[i], from, count * sizeof(float));
                else for (long j = 0; j < count; j += LANES) AT(copy[i] + j) = load_some(from + j, count - j);
            }
            Ahead next = {(const float *)(weight + UNITS * (depth + k * each)), UNITS * each * sizeof(element) / 2};
            const float *left = is_in_place ? (const float *)weight : copy[0];
            for (long row = 0; row < rows; row += PANEL) {
                int flags = (rows - row <= LANES ? HALF : 0) | (each == 2 ? PAIRS : 0);
                fill(sums[row / PANEL][u], left, step, panels + row * steps + k * PANEL, count, k > 0, next, flags);
            }
        }
    }
}

#if defined(BFLOAT16) && defined(__AMX_BF16__)
/* Tiles 0 and 1 are the sums for each half of a panel, 2 is weights, and 3 is a part of the panel. */
static const struct { char palette, unused[15]; short row_bytes[16]; char rows[16]; } TILES = {
    .palette = 1, .row_bytes = {64, 64, 64, 64}, .rows = {16, 16, 16, 16}
};

static void multiply_with_amx(Sums sums, const element *weight, const float *panels, long rows, long depth) {
    _tile_loadconfig(&TILES);
    for (long row = 0; row < rows; row += PANEL) {
        _tile_zero(0);
        _tile_zero(1);
        for (long k = 0; k < depth; k += 32) {
            const float *panel = panels + (row * depth + k * PANEL) / 2;
            for (long line = 0; line < GROUP; line++)
                __builtin_prefetch(weight + GROUP * (depth + k) + line * 32, 0, 2);
            _tile_loadd(2, weight + k, depth * sizeof(element));
            _tile_loadd(3, panel, PANEL * sizeof(float));
            _tile_dpbf16ps(0, 2, 3);
            if (rows - row <= LANES) continue;
            _tile_loadd(3, panel + LANES, PANEL * sizeof(float));
            _tile_dpbf16ps(1, 2, 3);
        }
        _tile_stored(0, sums[row / PANEL][0], PANEL * sizeof(float));
        _tile_stored(1, sums[row / PANEL][0] + LANES, PANEL * sizeof(float));
    }
    _tile_release();
}
#endif

/* So few rows would leave most lanes of a panel empty, so each sum is a dot product. `depth` is of whole vectors. */
INLINE void multiply_rows(
    float sums[GROUP][PANEL], const element *weight, long units, const element *input, long rows, long depth
) {
    for (long u = 0; u < units; u += 2) {
        const element *first = weight + u * depth, *second = first + (u + 1 < units) * depth;
        vector dots[2][DOT_ROWS] = {0};
        for (long k = 0; k < depth; k += LANES) {
            __builtin_prefetch(first + 4 * depth + 2 * k, 0, 2);
            if (sizeof(element) * LANES == 64) __builtin_prefetch(first + 4 * depth + 2 * k + LANES, 0, 2);
            #pragma GCC unroll 4
            for (long row = 0; row < rows; row++) {
                dots[0][row] += load(first + k) * load(input + row * depth + k);
                dots[1][row] += load(second + k) * load(input + row * depth + k);
            }
        }
        #pragma GCC unroll 4
        for (long row = 0; row < rows; row++)
            sums[u][row] = total(dots[0][row]), sums[u + 1][row] = total(dots[1][row]);
    }
}

/* How many of the last rows go without a panel. Instructions for pairs are quicker even with a nearly empty one. */
INLINE long dot_rows(long rows, long depth) {
    long last = per_word(depth) == 1 ? rows % PANEL : rows;
    return last <= DOT_ROWS && depth % LANES == 0 ? last : 0;
}

static void multiply(
    Sums sums, const element *weight, long units, const element *input, const float *panels, long rows, long depth
) {
    long last = dot_rows(rows, depth), packed = rows - last;
#if defined(BFLOAT16) && defined(__AMX_BF16__)
    if (packed && units == GROUP && depth % 32 == 0) return multiply_with_amx(sums, weight, panels, rows, depth);
#endif
    if (packed) multiply_panels(sums, weight, units, panels, packed, depth);
    #define MULTIPLY_ROWS(ROWS) if (last == ROWS) \
        multiply_rows(sums[packed / PANEL], weight, units, input + packed * depth, ROWS, depth)
    MULTIPLY_ROWS(1);
    MULTIPLY_ROWS(2);
    MULTIPLY_ROWS(3);
    MULTIPLY_ROWS(4);
}

static void write_out(const Product *product, Sums sums, long unit, long first_row, long rows) {
    for (long row = 0; row < rows; row += LANES)
        for (long u = 0, count; (count = product->width - unit - u) > 0 && u < GROUP; u += LANES) {
            float square[LANES][LANES];
            transpose(square[0], LANES, sums[row / PANEL][u] + row % PANEL, PANEL);
            vector bias = product->bias ? load_some(product->bias + unit + u, count) : all(0);
            for (long i = 0; i < least(LANES, rows - row); i++) {
                element *to = product->output + (first_row + row + i) * product->width + unit + u;
                vector old = product->adds ? load_some(to, count) : all(0);
                store_some(to, AT(square[i]) * product->scale + bias + old, count);
            }
        }
}

void thin_products(const Product *products, long count, const element *input, long rows, long depth, long threads) {
    long groups = 0;
    for (long i = 0; i < count; i++) groups += pieces(products[i].width, GROUP);
    float *panels = aligned_alloc(64, rounded_up(least(rows, ROWS), PANEL) * rounded_up(depth, LANES) * sizeof(float));
    if (!panels) abort();
    for (long first = 0; first < rows; first += ROWS, input += ROWS * depth) {
        long own = least(ROWS, rows - first);
        pack(panels, input, own - dot_rows(own, depth), depth);
        /* Guided, so that a thread that starts late, or shares its core, leaves its part to the others. */
        #pragma omp parallel for schedule(guided) num_threads(threads)
        for (long group = 0; group < groups; group++) {
            const Product *product = products;
            long unit = group * GROUP;
            for (; unit >= product->width; product++) unit -= rounded_up(product->width, GROUP);
            _Alignas(64) Sums sums;
            long units = least(GROUP, product->width - unit);
            multiply(sums, product->weight + unit * depth, units, input, panels, own, depth);
            write_out(product, sums, unit, first, own);
        }
    }
    free(panels);
}

void thin_product(
    element *output, const element *input, const element *weight, const element *bias, long rows, long depth,
    long width, long threads
) {
    thin_products(&(Product){output, weight, bias, width, .scale = 1}, 1, input, rows, depth, threads);
}
