/* The kernels that a decode step is made of. Their own files say what they do. */

#pragma once

#include "vector.h"

/* output = scale * input @ weight.T + bias, which `adds` adds to what is there. The bias may be null. */
typedef struct { element *output; const element *weight, *bias; long width, adds; float scale; } Product;

void thin_products(const Product *products, long count, const element *input, long rows, long depth, long threads);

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
