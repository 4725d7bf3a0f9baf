/* c = a @ b, or c += a @ b, in float32. `c` is contiguous, and each factor is contiguous or the transpose of that.
 *
 * A thread copies a block of `b` into panels that fill half of its L2 cache, and multiplies every row of `a` by them.
 */

#include "tile.h"

enum { DEPTH = 256, COLUMNS = 288, STRIP = 8 * UNITS };

typedef struct { const float *values; long row, column; } Matrix;

INLINE Matrix from(Matrix matrix, long row, long column) {
    return (Matrix){matrix.values + row * matrix.row + column * matrix.column, matrix.row, matrix.column};
}

/* To [panels][depth][PANEL], padded with zeros. */
static void pack_right(float *to, Matrix b, long depth, long columns) {
    #define PLACE(k, j) (to + (j) / PANEL * PANEL * depth + (k) * PANEL + (j) % PANEL)
    long whole_columns = columns / PANEL * PANEL, whole_depth = b.column == 1 ? depth : depth / LANES * LANES;
    for (long k = 0; b.column == 1 && k < depth; k++)
        for (long j = 0; j < whole_columns; j += PANEL) {
            __builtin_prefetch(from(b, k + 8, j).values);
            memcpy(PLACE(k, j), from(b, k, j).values, PANEL * sizeof(float));
        }
    for (long j = 0; b.column != 1 && j < whole_columns; j += LANES)
        for (long k = 0; k < whole_depth; k += LANES) {
            for (int i = 0; i < LANES; i++) __builtin_prefetch(from(b, k, j + LANES + i).values);
            transpose(PLACE(k, j), PANEL, from(b, k, j).values, b.column);
        }
    for (long j = 0; j < rounded_up(columns, PANEL); j++)
        for (long k = j < whole_columns ? whole_depth : 0; k < depth; k++)
            *PLACE(k, j) = j < columns ? *from(b, k, j).values : 0;
}

/* To [tiles][depth][8], of which UNITS count. */
static void pack_left(float *to, Matrix a, long rows, long depth) {
    long whole = a.row == 1 ? most(0, rows - (8 - UNITS)) / UNITS : 0;
    for (long k = 0; k < depth; k++)
        for (long tile = 0; tile < whole; tile++)
            memcpy(to + (tile * depth + k) * 8, from(a, tile * UNITS, k).values, 8 * sizeof(float));
    for (long i = whole * UNITS; i < least(STRIP, rounded_up(rows, UNITS)); i++)
        for (long k = 0; k < depth; k++)
            to[(i / UNITS * depth + k) * 8 + i % UNITS] = i < rows ? *from(a, i, k).values : 0;
}

/* Not inlined, so that its loop has all the registers. */
static __attribute__((noinline)) void fill(
    float *c, long c_row, Left a, const float *panel, long depth, int adds, Ahead ahead
) {
    for (int u = 0; u < UNITS; u++) __builtin_prefetch(c + u * c_row + PANEL - 1, 1);
    if (a.step == 1) multiply_tile(c, c_row, (Left){a.values, a.row, 1}, panel, PANEL, depth, adds, ahead, 0);
    else multiply_tile(c, c_row, (Left){a.values, 1, 8}, panel, PANEL, depth, adds, ahead, 0);
}

/* The first panels of the tile at row `i` each fetch a part of what is multiplied, or packed, next. */
INLINE Ahead next_of(Matrix a, long i, long panel) {
    if (a.column == 1) return (Ahead){from(a, i + UNITS + least(panel, UNITS - 1), 0).values, 2};
    long part = i % STRIP / UNITS * 2 + panel, lines = STRIP / LINE + 1;
    if (panel >= 2 || part >= 2 * lines) return (Ahead){a.values, 0};
    return (Ahead){from(a, i - i % STRIP + STRIP + part / 2 * LINE, part % 2).values, 2 * a.column};
}

static void multiply_block(
    float *c, long c_row, Matrix a, const float *panels, long rows, long columns, long depth, int adds
) {
    _Alignas(64) float strip[STRIP / UNITS * DEPTH * 8], edge[UNITS][PANEL];
    for (long i = 0; i < rows; i += UNITS) {
        long units = least(UNITS, rows - i);
        Left left = {strip, 1, 8};
        if (a.column != 1) {
            if (i % STRIP == 0) pack_left(strip, from(a, i, 0), least(STRIP + 8 - UNITS, rows - i), depth);
            left.values += i % STRIP / UNITS * depth * 8;
        } else if (units < UNITS) pack_left(strip, from(a, i, 0), units, depth);
        else left = (Left){from(a, i, 0).values, a.row, 1};

        for (long j = 0; j < columns; j += PANEL) {
            float *corner = c + i * c_row + j;
            Ahead ahead = next_of(a, i, j / PANEL);
            if (units == UNITS && j + PANEL <= columns) {
                fill(corner, c_row, left, panels + j * depth, depth, adds, ahead);
                continue;
            }
            fill(edge[0], PANEL, left, panels + j * depth, depth, 0, ahead);
            for (long u = 0; u < units; u++, corner += c_row)
                for (long n = 0; n < least(PANEL, columns - j); n++) corner[n] = edge[u][n] + (adds ? corner[n] : 0);
        }
    }
}

void product(
    float *c, const float *left, const float *right, long rows, long depth, long columns, long left_is_transposed,
    long right_is_transposed, long adds, long threads
) {
    Matrix a = left_is_transposed ? (Matrix){left, 1, rows} : (Matrix){left, depth, 1};
    Matrix b = right_is_transposed ? (Matrix){right, 1, depth} : (Matrix){right, columns, 1};
    /* Blocks of equal size, and as many for each thread. The rows are divided only if the columns are too few. */
    long panels = pieces(columns, PANEL), across = pieces(columns, COLUMNS), down = 1;
    if (rounded_up(across, threads) * 6 <= panels) across = rounded_up(across, threads);
    else down = least(across % threads ? threads : 1, pieces(rows, 2 * STRIP));
    long tiles = pieces(rows, UNITS), step = rounded_up(pieces(depth, pieces(depth, DEPTH)), LINE);

    #pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long block = 0; block < across; block++) {
        for (long part = 0; part < down; part++) {
            _Alignas(64) float packed[DEPTH * COLUMNS];
            long j = panels * block / across * PANEL, width = least(panels * (block + 1) / across * PANEL, columns) - j;
            long i = tiles * part / down * UNITS, height = least(tiles * (part + 1) / down * UNITS, rows) - i;
            for (long k = 0; k < depth; k += step) {
                long count = least(step, depth - k);
                pack_right(packed, from(b, k, j), count, width);
                multiply_block(c + i * columns + j, columns, from(a, i, k), packed, height, width, count, adds || k);
            }
        }
    }
}
