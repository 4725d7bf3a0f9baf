/* Attention for one new token of each path, which reads the keys and values in place from the cache.
 *
 * A path is read a block at a time, by all the heads that share its keys, so a block comes from memory once.
 * The softmax is online: each head keeps its maximum score so far, and rescales its sums whenever that grows.
 * Where neighbouring rows share a long prefix, they first attend to that together, which makes it a matrix product.
 */

#include <stdlib.h>

#include "kernels.h"

enum { BLOCK = 32, HEADS = 3, AT_ONCE = 4 };
/* What is worth attending to together, and the most that fits on the stack. */
enum { SHARED_KEYS = 64, FEWEST_QUERIES = 12, MOST_QUERIES = 96, WIDEST = 512 };

typedef struct { float maximum; vector weights; } Softmax;

/* The slots of this block and then of the next, which is fetched meanwhile. Beyond the path's end, its last repeats. */
typedef struct { long slots[2 * BLOCK], count; } Block;

/* One key head's keys or values: those of slot 0, their width, and how far apart two slots are. */
typedef struct { const element *first; long dim, stride; } States;

/* Below, `heads` is a constant, and so is `is_whole`: whether the width is of whole groups of AT_ONCE vectors. */
INLINE vector load_at(const element *row, long d, long dim, int is_whole) {
    return is_whole ? load(row + d) : load_some(row + d, dim - d);
}

INLINE void score(
    float scores[][BLOCK], const element *query, States keys, const Block *block, int heads, int is_whole
) {
    for (long first = 0; first < block->count; first += LANES) {
        vector dots[HEADS][LANES];
        for (long k = 0; k < LANES; k += AT_ONCE) {
            vector own[HEADS][AT_ONCE] = {0};
            const long *slots = block->slots + first + k;
            for (long d = 0; d < keys.dim; d += LANES)
                #pragma GCC unroll 4
                for (int i = 0; i < AT_ONCE; i++) {
                    __builtin_prefetch(keys.first + slots[BLOCK + i] * keys.stride + d, 0, 2);
                    vector key = load_at(keys.first + slots[i] * keys.stride, d, keys.dim, is_whole);
                    #pragma GCC unroll 4
                    for (int h = 0; h < heads; h++)
                        own[h][i] += key * load_at(query + h * keys.dim, d, keys.dim, is_whole);
                }
            #pragma GCC unroll 12
            for (int i = 0; i < heads * AT_ONCE; i++)
                dots[i / AT_ONCE][k + i % AT_ONCE] = own[i / AT_ONCE][i % AT_ONCE];
        }
        for (int h = 0; h < heads; h++) AT(scores[h] + first) = totals(dots[h]);
    }
}

/* Turns the products into weights, and rescales the sums so far. */
static void weigh(float *scores, Softmax *softmax, float *sums, long width, long count, float scale, float cap) {
    vector maxima = all(softmax->maximum);
    for (long k = 0; k < count; k += LANES) {
        vector own = AT(scores + k) * scale;
        if (cap) own = hyperbolic_tangent(own / cap) * cap;
        AT(scores + k) = where(lane_numbers() < (int)(count - k), own, all(-__builtin_inff()));
        maxima = larger(maxima, own);
    }
    float maximum = largest(maxima);
    if (maximum != softmax->maximum) {
        vector rescale = exponential(all(softmax->maximum - maximum));
        *softmax = (Softmax){maximum, softmax->weights * rescale};
        for (long d = 0; d < width; d += LANES) AT(sums + d) *= rescale;
    }
    for (long k = 0; k < count; k += LANES) softmax->weights += AT(scores + k) = exponential(AT(scores + k) - maximum);
}

INLINE void add_values(
    float *sums, float weights[][BLOCK], States values, const Block *block, int heads, int is_whole
) {
    for (long d = 0, width = rounded_up(values.dim, AT_ONCE * LANES); d < width; d += AT_ONCE * LANES) {
        vector own[HEADS][AT_ONCE] = {0};
        for (long k = 0; k < block->count; k++) {
            const element *row = values.first + block->slots[k] * values.stride;
            #pragma GCC unroll 4
            for (int i = 0; i < AT_ONCE; i++) {
                if (i * LANES * sizeof(element) % 64 == 0)
                    __builtin_prefetch(values.first + block->slots[BLOCK + k] * values.stride + d + i * LANES, 0, 2);
                vector value = load_at(row, d + i * LANES, values.dim, is_whole);
                #pragma GCC unroll 4
                for (int h = 0; h < heads; h++) own[h][i] += weights[h][k] * value;
            }
        }
        #pragma GCC unroll 12
        for (int i = 0; i < heads * AT_ONCE; i++)
            AT(sums + i / AT_ONCE * width + d + i % AT_ONCE * LANES) += own[i / AT_ONCE][i % AT_ONCE];
    }
}

/* For `count` heads that share these keys, as many at once as the registers hold. */
static void take_block(
    float *sums, Softmax *softmax, const element *query, long count, States keys, States values, const Block *block,
    float scale, float cap
) {
    long width = rounded_up(values.dim, AT_ONCE * LANES), is_whole = width == values.dim && keys.dim % LANES == 0;
    for (long head = 0, heads; head < count; head += heads) {
        float scores[HEADS][BLOCK];
        heads = !is_whole ? 1 : count - head == HEADS + 1 ? 2 : least(HEADS, count - head);
        #define SPECIALIZED(function, ...) \
            if (!is_whole) function(__VA_ARGS__, 1, 0); \
            else if (heads == 1) function(__VA_ARGS__, 1, 1); \
            else if (heads == 2) function(__VA_ARGS__, 2, 1); \
            else function(__VA_ARGS__, 3, 1)
        SPECIALIZED(score, scores, query + head * keys.dim, keys, block);
        for (long h = head; h < head + heads; h++)
            weigh(scores[h - head], softmax + h, sums + h * width, width, block->count, scale, cap);
        SPECIALIZED(add_values, sums + head * width, scores, values, block);
    }
}

/* Fills `tiles` with runs of rows that share a prefix, and returns how many there are. */
static long find_siblings(Tile *tiles, const long *table, const long *columns, long rows, long width, long group) {
    long count = 0;
    for (long first = 0, end; first < rows; first = end) {
        long shared = columns[first];
        for (end = first + 1; end < rows && (end + 1 - first) * group <= MOST_QUERIES; end++) {
            long length = 0, limit = least(shared, columns[end]);
            while (length < limit && table[first * width + length] == table[end * width + length]) length++;
            if (length < SHARED_KEYS || (end > first + 1 && 2 * length < shared)) break;
            shared = length;
        }
        if (end > first + 1 && (end - first) * group >= FEWEST_QUERIES)
            tiles[count++] = (Tile){first, end - first, shared - 1, first * width};
    }
    return count;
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
    Tile *tiles = malloc(rows * sizeof(Tile));
    long *starts = calloc(rows, sizeof(long));
    float *lse = malloc(rows * kv_heads * group * sizeof(float));
    if (rows && !(tiles && starts && lse)) abort();
    long may_share = window >= width && !sinks && most(dim, value_dim) <= WIDEST;
    long count = may_share ? find_siblings(tiles, table, columns, rows, width, group) : 0;
    if (2 * count * kv_heads >= threads) {
        for (const Tile *tile = tiles; tile < tiles + count; tile++)
            for (long row = tile->row; row < tile->row + tile->rows; row++) starts[row] = tile->position + 1;
        Attention shared = {
            query, keys, values, output, lse, table, tiles, count, rows, 0, kv_heads, group, dim, value_dim, width,
            scale, cap, .are_siblings = 1
        };
        tiled_attention(&shared, threads);
    }

    /* A slot's heads lie together in memory, so a thread reads them all unless that would leave others idle. */
    long together = rows >= 4 * threads ? kv_heads : 1, heads = together * group;
    #pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long row = 0; row < rows; row++) {
        for (long kv_head = 0; kv_head < kv_heads; kv_head += together) {
            long own = (row * kv_heads + kv_head) * group, end = columns[row] + 1;
            const long *path = table + row * width;
            Softmax softmax[heads];
            float sums[heads][rounded_up(value_dim, AT_ONCE * LANES)];
            memset(sums, 0, sizeof sums);
            for (long head = 0; head < heads; head++)
                softmax[head] = sinks ? (Softmax){sinks[kv_head * group + head], {1}} : (Softmax){-__FLT_MAX__, {0}};
            for (long head = 0; starts[row] && head < heads; head++) {
                softmax[head] = (Softmax){lse[(kv_head * group + head) * rows + row], {1}};
                for (long d = 0; d < value_dim; d += LANES)
                    AT(sums[head] + d) = load_some(output + (own + head) * value_dim + d, value_dim - d);
            }

            for (long first = most(starts[row], end - window); first < end; first += BLOCK) {
                Block block = {.count = least(BLOCK, end - first)};
                for (long k = 0; k < 2 * BLOCK; k++) block.slots[k] = path[least(first + k, end - 1)];
                for (long head = 0, at = kv_head; head < heads; head += group, at++) {
                    States own_keys = {keys + at * dim, dim, kv_heads * dim};
                    States own_values = {values + at * value_dim, value_dim, kv_heads * value_dim};
                    const element *queries = query + (own + head) * dim;
                    take_block(sums[head], softmax + head, queries, group, own_keys, own_values, &block, scale, cap);
                }
            }
            for (long head = 0; head < heads; head++) {
                float weight = total(softmax[head].weights);
                for (long d = 0; d < value_dim; d += LANES)
                    store_some(output + (own + head) * value_dim + d, AT(sums[head] + d) / weight, value_dim - d);
            }
        }
    }
    free(tiles), free(starts), free(lse);
}
