/* The kernels that other kernels call. Their own files say what they do. */

#pragma once

#include "vector.h"

/* output = scale * input @ weight.T + bias, which `adds` adds to what is there. The bias may be null. */
typedef struct { element *output; const element *weight, *bias; long width, adds; float scale; } Product;

void thin_products(const Product *products, long count, const element *input, long rows, long depth, long threads);

/* Some rows of the batch: the first, how many, the first one's position, and where their path starts in `paths`. */
typedef struct { long row, rows, position, path; } Tile;

/* `query` is [rows, kv_heads, group, dim] and `keys` [slots, kv_heads, dim]. `output` and `values` have `value_dim` in
 * place of `dim`, and `lse` is [kv_heads, group, rows]. A row sees the last `window` slots. A `cap` of 0 is none.
 * If a tile's rows `are_siblings`, they don't follow each other, and each sees the path up to the tile's position.
 */
typedef struct {
    const element *query, *keys, *values;
    element *output;
    float *lse;
    const long *paths;
    const Tile *tiles;
    long tile_count, rows, slots, kv_heads, group, dim, value_dim, window;
    float scale, cap;
    long are_siblings;
} Attention;

void tiled_attention(const Attention *of, long threads);

void path_attention(
    element *output, const element *query, const element *keys, const element *values, const float *sinks,
    const long *table, const long *columns, long rows, long width, long kv_heads, long group, long dim, long value_dim,
    long window, float scale, float cap, long threads
);

void rms_norm(
    element *output, const element *input, const element *weight, long rows, long width, float epsilon, float offset,
    long threads
);

void rotate(
    element *output, const element *input, const element *cos, const element *sin, long rows, long heads, long dim,
    float direction, long threads
);

void swiglu(element *output, const element *gate, const element *up, long count, long threads);
