/* c = a @ b, or c += a @ b, in float32. `c` is contiguous, and each factor is contiguous or the transpose of that.
 *
 * A thread copies a block of `b` into panels, which stay in its L2 cache. It then copies `a` a strip of rows at a time,
 * and multiplies the strip by one panel after another, each of which stays in its L1 cache.
 */

#include "tile.h"

/* A strip's rows are a line further apart than they need be, so that they don't compete for one set of the cache. */
enum { DEPTH = LANES == 16 ? 192 : 288, COLUMNS = 288, STRIP = 8 * UNITS, APART = DEPTH + LINE };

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

/* To [STRIP][APART], or if `a` is a transpose to [tiles][DEPTH][8], of which UNITS count. Padded with zeros. */
static void pack_left(float *to, Matrix a, long rows, long depth) {
    if (a.column == 1) {
        for (long i = 0; i < rows; i++) memcpy(to + i * APART, from(a, i, 0).values, depth * sizeof(float));
        memset(to + rows * APART, 0, (rounded_up(rows, UNITS) - rows) * APART * sizeof(float));
        return;
    }
    long tiles = pieces(rows, UNITS), last = (tiles - 1) * UNITS;
    /* Eight floats are one move, and are all within the rows unless the next tile has just one. */
    long quick = last + 8 - UNITS <= rows ? tiles - 1 : most(0, tiles - 2);
    for (long k = 0; k < depth; k++)
        for (long tile = 0; tile < tiles; tile++) {
            float *own = to + (tile * DEPTH + k) * 8;
            const float *values = from(a, tile * UNITS, k).values;
            if (tile < quick) memcpy(own, values, 8 * sizeof(float));
            else if ((tile + 1) * UNITS <= rows) memcpy(own, values, UNITS * sizeof(float));
            else for (long u = 0; u < UNITS; u++) own[u] = last + u < rows ? values[u] : 0;
        }
}

/* Not inlined, so that its loop has all the registers. */
static __attribute__((noinline)) void fill(
    float *c, long c_row, const float *a, int is_transposed, const float *panel, long depth, int adds, Ahead ahead
) {
    for (int u = 0; u < UNITS; u++) __builtin_prefetch(c + u * c_row + PANEL - 1, 1);
    if (is_transposed) multiply_tile(c, c_row, (Left){a, 1, 8}, panel, PANEL, depth, adds, ahead, 0);
    else multiply_tile(c, c_row, (Left){a, APART, 1}, panel, PANEL, depth, adds, ahead, 0);
}

/* Each tile of a strip fetches a part of the next strip, which starts at `next`. */
INLINE Ahead part_of(Matrix next, long part) {
    if (next.column == 1) return (Ahead){from(next, least(part, STRIP - 1), 0).values, 2};
    if (part % 4 || part / 8 > STRIP / LINE) return (Ahead){next.values, 0};
    return (Ahead){from(next, part / 8 * LINE, part / 4 % 2).values, 2 * next.column};
}

static void multiply_block(
    float *c, long c_row, Matrix a, const float *panels, long rows, long columns, long depth, int adds
) {
    _Alignas(64) float strip[STRIP / UNITS * 8 * APART], edge[UNITS][PANEL];
    for (long first = 0, is_transposed = a.column != 1; first < rows; first += STRIP) {
        long height = least(STRIP, rows - first), part = 0;
        pack_left(strip, from(a, first, 0), height, depth);
        for (long j = 0; j < columns; j += PANEL)
            for (long i = 0; i < height; i += UNITS) {
                const float *left = strip + (is_transposed ? i / UNITS * 8 * DEPTH : i * APART);
                float *corner = c + (first + i) * c_row + j;
                Ahead ahead = part_of(from(a, first + STRIP, 0), part++);
                if (i + UNITS <= height && j + PANEL <= columns) {
                    fill(corner, c_row, left, is_transposed, panels + j * depth, depth, adds, ahead);
                    continue;
                }
                fill(edge[0], PANEL, left, is_transposed, panels + j * depth, depth, 0, ahead);
                for (long u = 0; u < least(UNITS, height - i); u++, corner += c_row)
                    for (long n = 0; n < least(PANEL, columns - j); n++)
                        corner[n] = edge[u][n] + (adds ? corner[n] : 0);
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
