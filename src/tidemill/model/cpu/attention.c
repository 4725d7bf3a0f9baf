/* Attention for one new token of each path, which reads the keys and values in place from the cache.
 *
 * A path is read a block at a time, by all the heads that share its keys, so a block comes from memory once.
 * The softmax is online: each head keeps its maximum score so far, and rescales its sums whenever that grows.
 */

#include "vector.h"

/* glibc has it for whole vectors, but its header says so only under -ffast-math. */
__attribute__((simd("notinbranch"), const)) float expf(float);
float tanhf(float);

enum { BLOCK = 32, LINE = 16 };

typedef struct { float maximum, weight; } Softmax;

static inline __attribute__((always_inline)) void take_block(
    float *output, Softmax *softmax, const float *query, const float *keys, const float *values, const long *offsets,
    long count, long dim, float scale, float cap
) {
    float scores[BLOCK], maximum = softmax->maximum;
    for (long k = 0; k < count; k++) {
        float score = dot(query, keys + offsets[k], dim) * scale;
        scores[k] = cap ? tanhf(score / cap) * cap : score;
        maximum = scores[k] > maximum ? scores[k] : maximum;
    }
    for (long k = count; k < BLOCK; k++) scores[k] = maximum;
    #pragma omp simd simdlen(LANES)
    for (long k = 0; k < BLOCK; k++) scores[k] = expf(scores[k] - maximum);
    for (long k = count; k < BLOCK; k++) scores[k] = 0;

    float rescale = expf(softmax->maximum - maximum);
    vector weights = {0};
    for (long k = 0; k < BLOCK; k += LANES) weights += AT(scores + k);
    *softmax = (Softmax){maximum, softmax->weight * rescale + total(weights)};

    long d = 0;
    for (; d + 4 * LANES <= dim; d += 4 * LANES) {
        vector sums[4] = {0};
        for (long k = 0; k < count; k++)
            #pragma GCC unroll 4
            for (int v = 0; v < 4; v++) sums[v] += scores[k] * AT(values + offsets[k] + d + v * LANES);
        #pragma GCC unroll 4
        for (int v = 0; v < 4; v++) AT(output + d + v * LANES) = AT(output + d + v * LANES) * rescale + sums[v];
    }
    for (long rest = d; rest < dim; rest++) output[rest] *= rescale;
    for (long k = 0; d < dim && k < count; k++)
        #pragma omp simd
        for (long rest = d; rest < dim; rest++) output[rest] += scores[k] * values[offsets[k] + rest];
}

/* `output` and `query` are [rows, kv_heads, group, dim], and `keys` and `values` [slots, kv_heads, dim]. A row sees the
 * last `window` slots of its path in `table`, [rows, width], which ends at its entry of `columns`. A `cap` of 0 is none.
 */
void path_attention(
    float *output, const float *query, const float *keys, const float *values, const long *table, const long *columns,
    long rows, long width, long kv_heads, long group, long dim, long window, float scale, float cap, long threads
) {
    /* Neighbouring rows share their prompt, which then stays in the core's cache. */
    #pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (long kv_head = 0; kv_head < kv_heads; kv_head++) {
        for (long row = 0; row < rows; row++) {
            long own = (row * kv_heads + kv_head) * group * dim, end = columns[row] + 1;
            const long *path = table + row * width;
            Softmax softmax[group];
            for (long head = 0; head < group; head++) softmax[head] = (Softmax){-__builtin_inff(), 0};
            for (long i = 0; i < group * dim; i++) output[own + i] = 0;

            for (long first = end - least(end, window); first < end; first += BLOCK) {
                long offsets[BLOCK], count = least(BLOCK, end - first);
                for (long k = 0; k < count; k++) {
                    offsets[k] = (path[first + k] * kv_heads + kv_head) * dim;
                    for (long d = 0; d < dim; d += LINE) {
                        __builtin_prefetch(keys + offsets[k] + d);
                        __builtin_prefetch(values + offsets[k] + d);
                    }
                }
                for (long head = 0, at = own; head < group; head++, at += dim) {
                    /* The usual sizes as constants, so that the loops over them unroll. */
                    #define TAKE(DIM) take_block( \
                        output + at, softmax + head, query + at, keys, values, offsets, count, DIM, scale, cap)
                    if (dim == 64) TAKE(64);
                    else if (dim == 128) TAKE(128);
                    else TAKE(dim);
                }
            }
            for (long head = 0; head < group; head++)
                #pragma omp simd
                for (long d = 0; d < dim; d++) output[own + head * dim + d] /= softmax[head].weight;
        }
    }
}
