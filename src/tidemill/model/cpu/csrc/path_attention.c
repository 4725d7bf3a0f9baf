/* Attention for one new token of each path, which reads the keys and values in place from the cache.
 *
 * A path is read a block at a time, by all the heads that share its keys, so a block comes from memory once.
 * The softmax is online: each head keeps its maximum score so far, and rescales its sums whenever that grows.
 */

#include "kernels.h"

enum { BLOCK = 16 };

typedef struct { float maximum; vector weights; } Softmax;
typedef struct { const element *keys[BLOCK], *values[BLOCK]; long count; } Block;

INLINE void fetch(const element *first, long count) {
    for (long d = 0; d < count; d += 64 / sizeof(element)) __builtin_prefetch(first + d, 0, 2);
}

/* `sums` has room for whole vectors. The block's entries beyond its count repeat its last. */
INLINE void take_block(
    float *sums, Softmax *softmax, const element *query, const Block *block, long dim, long value_dim, float scale,
    float cap
) {
    float scores[BLOCK];
    vector maxima = all(softmax->maximum);
    for (long first = 0; first < BLOCK; first += LANES) {
        vector dots[LANES] = {0};
        for (long d = 0; d < dim; d += LANES) {
            vector own = load_some(query + d, dim - d);
            #pragma GCC unroll 16
            for (long k = 0; k < LANES; k++) dots[k] += own * load_some(block->keys[first + k] + d, dim - d);
        }
        vector score = totals(dots) * scale;
        if (cap) score = hyperbolic_tangent(score / cap) * cap;
        AT(scores + first) = where(lane_numbers() < (int)(block->count - first), score, all(-__builtin_inff()));
        maxima = larger(maxima, score);
    }
    float maximum = largest(maxima);
    vector rescale = exponential(all(softmax->maximum - maximum));
    *softmax = (Softmax){maximum, softmax->weights * rescale};
    for (long k = 0; k < BLOCK; k += LANES) softmax->weights += AT(scores + k) = exponential(AT(scores + k) - maximum);

    long d = 0;
    for (; d + 64 <= value_dim; d += 64) {
        vector own[64 / LANES];
        #pragma GCC unroll 8
        for (int v = 0; v < 64 / LANES; v++) own[v] = AT(sums + d + v * LANES) * rescale;
        for (long k = 0; k < block->count; k++)
            #pragma GCC unroll 8
            for (int v = 0; v < 64 / LANES; v++) own[v] += scores[k] * load(block->values[k] + d + v * LANES);
        #pragma GCC unroll 8
        for (int v = 0; v < 64 / LANES; v++) AT(sums + d + v * LANES) = own[v];
    }
    for (; d < value_dim; d += LANES) {
        vector own = AT(sums + d) * rescale;
        for (long k = 0; k < block->count; k++) own += scores[k] * load_some(block->values[k] + d, value_dim - d);
        AT(sums + d) = own;
    }
}

/* `query` is [rows, kv_heads, group, dim] and `keys` [slots, kv_heads, dim]. `output` and `values` have `value_dim` in
 * place of `dim`. A row sees the last `window` slots of its path in `table`, [rows, width], which ends at its entry of
 * `columns`. `sinks` has a score for each head, or is null. A `cap` of 0 is none.
 */
void path_attention(
    element *output, const element *query, const element *keys, const element *values, const float *sinks,
    const long *table, const long *columns, long rows, long width, long kv_heads, long group, long dim, long value_dim,
    long window, float scale, float cap, long threads
) {
    /* A slot's heads lie together in memory, so a thread reads them all unless that would leave others idle. */
    long together = rows >= 4 * threads ? kv_heads : 1, heads = together * group, padded = rounded_up(value_dim, LANES);
    #pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long row = 0; row < rows; row++) {
        for (long kv_head = 0; kv_head < kv_heads; kv_head += together) {
            long own = (row * kv_heads + kv_head) * group, end = columns[row] + 1;
            const long *path = table + row * width;
            Softmax softmax[heads];
            float sums[heads][padded];
            memset(sums, 0, sizeof sums);
            for (long head = 0; head < heads; head++)
                softmax[head] = sinks ? (Softmax){sinks[kv_head * group + head], {1}} : (Softmax){-__FLT_MAX__, {0}};

            for (long first = end - least(end, window); first < end; first += BLOCK) {
                for (long head = 0; head < heads; head++) {
                    Block block;
                    block.count = least(BLOCK, end - first);
                    for (long k = 0; k < BLOCK; k++) {
                        long at = path[least(first + k, end - 1)] * kv_heads + kv_head + head / group;
                        block.keys[k] = keys + at * dim, block.values[k] = values + at * value_dim;
                    }
                    /* Each head fetches its share of the next block. */
                    for (long k = first + BLOCK + head; k < least(first + 2 * BLOCK, end); k += heads) {
                        fetch(keys + (path[k] * kv_heads + kv_head) * dim, together * dim);
                        fetch(values + (path[k] * kv_heads + kv_head) * value_dim, together * value_dim);
                    }
                    /* Where the width is known to be of whole vectors, the loops have no branches. */
                    #define TAKE(DIM) take_block( \
                        sums[head], softmax + head, query + (own + head) * dim, &block, DIM, value_dim, scale, cap)
                    if (dim % LANES) TAKE(dim);
                    else TAKE((long)((unsigned)dim / LANES) * LANES);
                }
            }
            for (long head = 0; head < heads; head++) {
                float weight = total(softmax[head].weights);
                for (long d = 0; d < value_dim; d += LANES)
                    store_some(output + (own + head) * value_dim + d, AT(sums[head] + d) / weight, value_dim - d);
            }
        }
    }
}
