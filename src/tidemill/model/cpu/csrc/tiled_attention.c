/* Causal attention over paths of slots, forward and backward, which holds the scores of one block of keys at a time.
 *
 * A thread takes a few successive rows of one path, with all the heads that share a key head. Those queries lie along
 * the lanes, so the softmax needs no sum across a vector.
 */

#include "kernels.h"
#include "tile.h"

enum { KEYS = 48 };

/* One tile's queries for one key head. A local copy's rows are of `width`, or of `padded` if it is transposed. */
typedef struct { const Attention *of; Tile tile; long kv_head, count, padded, width, value_width; } Queries;

INLINE Queries queries_of(const Attention *of, long tile, long kv_head) {
    long count = of->tiles[tile].rows * of->group;
    return (Queries){
        of, of->tiles[tile], kv_head, count, rounded_up(count, PANEL), rounded_up(of->dim, PANEL),
        rounded_up(of->value_dim, PANEL)
    };
}

INLINE long head_of(Queries q, long i) { return q.kv_head * q.of->group + i % q.of->group; }
INLINE long row_of(Queries q, long i) { return q.tile.row + i / q.of->group; }
INLINE long index_of(Queries q, long i) { return row_of(q, i) * q.of->kv_heads * q.of->group + head_of(q, i); }
INLINE long slot_of(Queries q, long key) { return q.of->paths[q.tile.path + key] * q.of->kv_heads + q.kv_head; }
INLINE long first_key(Queries q) { return most(0, q.tile.position - q.of->window + 1); }
INLINE long end_key(Queries q) { return q.tile.position + (q.of->are_siblings ? 1 : q.tile.rows); }

static void copy_row(float *to, const element *from, long dim, float scale) {
    for (long d = 0; d < rounded_up(dim, PANEL); d += LANES) AT(to + d) = load_some(from + d, dim - d) * scale;
}

/* To [padded][width], and transposed. */
static void copy_queries(float *to, float *transposed, Queries q, const element *from, long dim, float scale) {
    long width = rounded_up(dim, PANEL);
    for (long i = 0; i < q.count; i++) copy_row(to + i * width, from + index_of(q, i) * dim, dim, scale);
    memset(to + q.count * width, 0, (q.padded - q.count) * width * sizeof(float));
    for (long i = 0; i < q.padded; i += LANES)
        for (long d = 0; d < width; d += LANES)
            transpose(transposed + d * q.padded + i, q.padded, to + i * width + d, width);
}

/* To [KEYS][width]. The rows that fill the last tile repeat the last key. */
static void copy_keys(float *to, Queries q, const element *from, long dim, long first, long count) {
    for (long k = 0; k < rounded_up(count, UNITS); k++)
        copy_row(to + k * rounded_up(dim, PANEL), from + slot_of(q, first + least(k, count - 1)) * dim, dim, 1);
}

INLINE void fetch(Queries q, const element *from, long dim, long key) {
    for (long d = 0; key < end_key(q) && d < dim; d += 64 / sizeof(element))
        __builtin_prefetch(from + slot_of(q, key) * dim + d, 0, 2);
}

/* The rows of `b` and `c` have `columns`. It makes whole tiles, so `a` and `c` have room for more than `rows`. */
static __attribute__((noinline)) void multiply(
    float *c, Left a, const float *b, long rows, long depth, long columns, int adds
) {
    for (long j = 0; j < columns; j += PANEL)
        for (long i = 0; i < rows; i += UNITS) {
            Left own = {a.values + i * a.row, a.row, a.step};
            multiply_tile(c + i * columns + j, columns, own, b + j, columns, depth, adds, (Ahead){b, 0}, 0);
        }
}

INLINE integers positions_of(Queries q, long i) {
    integers positions;
    for (int lane = 0; lane < LANES; lane++)
        positions[lane] = q.tile.position + (q.of->are_siblings ? 0 : (int)(i + lane) / (int)q.of->group);
    return positions;
}

/* After the cap, and minus infinity where the key at that position is not seen. */
INLINE vector finished(vector scores, const Attention *of, integers positions, long key) {
    if (of->cap) scores = hyperbolic_tangent(scores / of->cap) * of->cap;
    return where((bits)(positions - (int)key) < (unsigned)of->window, scores, all(-__builtin_inff()));
}

static void forward(Queries q) {
    const Attention *of = q.of;
    long padded = q.padded;
    _Alignas(64) float query[padded * q.width], transposed[q.width * padded], sums[(padded + UNITS) * q.value_width];
    _Alignas(64) float keys[KEYS * q.width], values[KEYS * q.value_width], scores[(KEYS + 1) * padded];
    _Alignas(64) float maxima[padded], weights[padded], rescales[padded];
    integers positions[padded / LANES];
    copy_queries(query, transposed, q, of->query, of->dim, of->scale);
    memset(sums, 0, sizeof sums);
    for (long i = 0; i < padded; i += LANES)
        AT(maxima + i) = all(-__FLT_MAX__), AT(weights + i) = all(0), positions[i / LANES] = positions_of(q, i);

    for (long first = first_key(q); first < end_key(q); first += KEYS) {
        long count = least(KEYS, end_key(q) - first);
        copy_keys(keys, q, of->keys, of->dim, first, count);
        copy_keys(values, q, of->values, of->value_dim, first, count);
        multiply(scores, (Left){keys, q.width, 1}, transposed, count, of->dim, padded, 0);
        AT(scores + count * padded) = all(0);
        for (long i = 0; i < padded; i += LANES) {
            vector maximum = AT(maxima + i), weight = {0};
            float *own = scores + i;
            for (long k = 0; k < count; k++) {
                AT(own + k * padded) = finished(AT(own + k * padded), of, positions[i / LANES], first + k);
                maximum = larger(maximum, AT(own + k * padded));
            }
            for (long k = 0; k < count; k++) {
                weight += AT(own + k * padded) = exponential(AT(own + k * padded) - maximum);
                if (i < 2 * LANES) fetch(q, i ? of->values : of->keys, i ? of->value_dim : of->dim, first + KEYS + k);
            }
            AT(rescales + i) = exponential(AT(maxima + i) - maximum);
            AT(maxima + i) = maximum, AT(weights + i) = AT(weights + i) * AT(rescales + i) + weight;
        }
        for (long i = 0; i < q.count; i++)
            for (long d = 0; d < q.value_width; d += LANES) AT(sums + i * q.value_width + d) *= rescales[i];
        multiply(sums, (Left){scores, 1, padded}, values, q.count, count, q.value_width, 1);
    }
    for (long i = 0; i < q.count; i++) {
        element *to = of->output + index_of(q, i) * of->value_dim;
        for (long d = 0; d < of->value_dim; d += LANES)
            store_some(to + d, AT(sums + i * q.value_width + d) * (1 / weights[i]), of->value_dim - d);
        of->lse[head_of(q, i) * of->rows + row_of(q, i)] = maxima[i] + __builtin_logf(weights[i]);
    }
}

/* Adds `weights @ rows` to the gradients of a block's keys or values. */
static void add_to_slots(
    float *to, Queries q, const float *weights, const float *rows, long dim, long first, long count
) {
    long width = rounded_up(dim, PANEL);
    _Alignas(64) float sums[KEYS * width];
    multiply(sums, (Left){weights, q.padded, 1}, rows, count, q.count, width, 0);
    for (long k = 0; k < count; k++) {
        float *own = to + slot_of(q, first + k) * dim;
        #pragma omp simd
        for (long d = 0; d < dim; d++) own[d] += sums[k * width + d];
    }
}

static void backward(Queries q, const element *gradient, element *of_query, float *of_keys, float *of_values) {
    const Attention *of = q.of;
    long padded = q.padded;
    _Alignas(64) float query[padded * q.width], transposed[q.width * padded], sums[(padded + UNITS) * q.width];
    _Alignas(64) float of_output[padded * q.value_width], of_output_transposed[q.value_width * padded];
    _Alignas(64) float keys[KEYS * q.width], values[KEYS * q.value_width];
    _Alignas(64) float scores[KEYS * padded], of_scores[(KEYS + 1) * padded], lse[padded], means[padded];
    integers positions[padded / LANES];
    copy_queries(query, transposed, q, of->query, of->dim, of->scale);
    copy_queries(of_output, of_output_transposed, q, gradient, of->value_dim, 1);
    memset(sums, 0, sizeof sums);
    for (long i = 0; i < padded; i += LANES) positions[i / LANES] = positions_of(q, i);
    for (long i = 0; i < padded; i++) {
        vector products = {0};
        for (long d = 0, dim = of->value_dim, at = index_of(q, i) * dim; i < q.count && d < dim; d += LANES)
            products += AT(of_output + i * q.value_width + d) * load_some(of->output + at + d, dim - d);
        means[i] = total(products), lse[i] = i < q.count ? of->lse[head_of(q, i) * of->rows + row_of(q, i)] : 0;
    }

    for (long first = first_key(q); first < end_key(q); first += KEYS) {
        long count = least(KEYS, end_key(q) - first);
        copy_keys(keys, q, of->keys, of->dim, first, count);
        copy_keys(values, q, of->values, of->value_dim, first, count);
        multiply(scores, (Left){keys, q.width, 1}, transposed, count, of->dim, padded, 0);
        multiply(of_scores, (Left){values, q.value_width, 1}, of_output_transposed, count, of->value_dim, padded, 0);
        AT(of_scores + count * padded) = all(0);
        for (long k = 0; k < count; k++)
            for (long i = 0, at = k * padded; i < padded; i += LANES, at += LANES) {
                vector score = finished(AT(scores + at), of, positions[i / LANES], first + k);
                vector weight = AT(scores + at) = exponential(score - AT(lse + i));
                if (of->cap) weight *= larger(1 - score * score / (of->cap * of->cap), all(0));
                AT(of_scores + at) = weight * (AT(of_scores + at) - AT(means + i));
            }
        add_to_slots(of_values, q, scores, of_output, of->value_dim, first, count);
        add_to_slots(of_keys, q, of_scores, query, of->dim, first, count);
        multiply(sums, (Left){of_scores, 1, padded}, keys, q.count, count, q.width, 1);
    }
    for (long i = 0; i < q.count; i++)
        for (long d = 0; d < of->dim; d += LANES)
            store_some(of_query + index_of(q, i) * of->dim + d, AT(sums + i * q.width + d) * of->scale, of->dim - d);
}

void tiled_attention(const Attention *of, long threads) {
    #pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long kv_head = 0; kv_head < of->kv_heads; kv_head++)
        for (long tile = 0; tile < of->tile_count; tile++) forward(queries_of(of, tile, kv_head));
}

/* The gradients of the keys and values are added to `parts` copies, so that no two threads write to one. */
void tiled_attention_backward(
    const Attention *of, const element *gradient, element *of_query, float *of_keys, float *of_values, long parts,
    long threads
) {
    #pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long kv_head = 0; kv_head < of->kv_heads; kv_head++)
        for (long part = 0; part < parts; part++) {
            long at = part * of->slots * of->kv_heads;
            float *keys = of_keys + at * of->dim, *values = of_values + at * of->value_dim;
            for (long tile = part; tile < of->tile_count; tile += parts)
                backward(queries_of(of, tile, kv_head), gradient, of_query, keys, values);
        }
}
