/* The recurrences of recurrent/rules.py over the segments of a packed batch, and their gradients.
 *
 * A state's columns don't affect each other, so a state is kept as blocks of COLUMNS, and one block stays in the nearest
 * cache for all the tokens. That is as fast as the chunked forms, and keeps no state for the backward pass.
 */

#ifndef BFLOAT16
#include <omp.h>

#include "segments.h"

enum { COLUMNS = 32, PARTS = COLUMNS / LANES, CHUNK = 8 };

#define EACH_PART _Pragma("GCC unroll 4") for (int p = 0; p < PARTS; p++)

/* A head has 1 or `depth` decays. With `slope`, [blocks, depth, COLUMNS], it has none, and a rate for each column.
 * `error` is what the rate multiplies: under the delta rule, the value less what the state has for the key. The forward
 * pass fills it in, unless it is null. The strides are from row to row. */
typedef struct {
    const float *query, *key, *value, *rate, *decay, *slope;
    float *error;
    const Segment *all;
    long segments, forks, heads, group, depth, width, decays, query_stride, key_stride, value_stride, is_delta;
    float epsilon;
} Batch;

/* Those of the queries and keys are for each head, [rows, heads, depth]. All but those of the values are added to.
 * With a slope, `decay` is for that. */
typedef struct { const float *output; float *query, *key, *value, *rate, *decay; } Gradients;

/* One row, for one block of one head. `own` is its place in a [rows, heads] tensor, and `at` in [rows, heads, width]. */
typedef struct {
    const float *query, *key, *decay;
    const vector *slope;
    long own, at, count;
} Token;

static Token token_at(const Batch *b, long row, long head, long column) {
    long own = row * b->heads + head, shared = head / b->group * b->depth;
    return (Token){
        b->query + row * b->query_stride + shared, b->key + row * b->key_stride + shared, b->decay + own * b->decays,
        b->slope ? (vector *)(b->slope + column * b->depth) : 0, own, own * b->width + column, b->width - column,
    };
}

static float dot(const float *first, const float *second, long count) {
    vector sums = {0};
    for (long i = 0; i < count; i += LANES) sums += load_some(first + i, count - i) * load_some(second + i, count - i);
    return total(sums);
}

static float key_scale(const Batch *b, const float *key) {
    return b->is_delta ? 1 / __builtin_sqrtf(dot(key, key, b->depth) + b->epsilon) : 1;
}

static float query_scale(const Batch *b, const float *query) {
    return b->is_delta ? key_scale(b, query) / __builtin_sqrtf(b->depth) : 1;
}

#define LOAD(to, from) EACH_PART to[p] = load_some((from) + p * LANES, t.count - p * LANES)
#define STORE(to, value) EACH_PART store_some((to) + p * LANES, value, t.count - p * LANES)
#define STATE(name) name[k * PARTS + p]

/* The state after a row, whose error is known. Adds what the query reads from it to `read`. `to` may be `from`. */
static void update(const Batch *b, Token t, const vector *error, float scale, vector *to, const vector *from, vector *read) {
    vector rate[PARTS], change[PARTS], sums[PARTS] = {0};
    long depth = b->depth, step = b->decays > 1;
    if (t.slope) {
        LOAD(rate, b->rate + t.at);
        for (long k = 0; k < depth; k++)
            EACH_PART {
                STATE(to) = exponential(rate[p] * STATE(t.slope)) * STATE(from) + t.key[k] * rate[p] * error[p];
                sums[p] += t.query[k] * STATE(to);
            }
    } else {
        EACH_PART change[p] = error[p] * (b->rate[t.own] * scale);
        for (long k = 0; read && k < depth; k++) {
            float decay = t.decay[k * step], key = t.key[k], query = t.query[k];
            EACH_PART sums[p] += query * (STATE(to) = decay * STATE(from) + key * change[p]);
        }
        for (long k = 0; !read && k < depth; k++) {
            float decay = t.decay[k * step], key = t.key[k];
            EACH_PART STATE(to) = decay * STATE(from) + key * change[p];
        }
    }
    if (read) EACH_PART read[p] = sums[p];
}

static void advance(const Batch *b, long row, long head, long column, vector *to, const vector *from, float *output) {
    Token t = token_at(b, row, head, column);
    float scale = key_scale(b, t.key);
    vector error[PARTS], found[PARTS] = {0}, read[PARTS];
    for (long k = 0, depth = b->is_delta ? b->depth : 0, step = b->decays > 1; k < depth; k++) {
        float factor = t.key[k] * t.decay[k * step];
        EACH_PART found[p] += factor * STATE(from);
    }
    LOAD(error, b->value + row * b->value_stride + head * b->width + column);
    EACH_PART error[p] -= scale * found[p];
    if (b->error) STORE(b->error + t.at, error[p]);
    update(b, t, error, scale, to, from, read);
    scale = query_scale(b, t.query);
    STORE(output + t.at, read[p] * scale);
}

/* `stored` is [states, heads, blocks, depth, COLUMNS]. `room` has 1 + forks blocks for each thread. */
void scan(float *output, float *stored, float *room, const Batch *b, long threads) {
    long size = b->depth * PARTS, blocks = pieces(b->width, COLUMNS), all_blocks = b->heads * blocks;
    long trees = b->forks ? 1 : b->segments, each = b->segments / trees;
    #pragma omp parallel num_threads(threads)
    {
        unsigned mode = flush_to_zero();
        vector *spare = (vector *)room + omp_get_thread_num() * (1 + b->forks) * size, *forks = spare + size;
        #pragma omp for schedule(guided)
        for (long task = 0; task < trees * all_blocks; task++) {
            long block = task % all_blocks, head = block / blocks, column = block % blocks * COLUMNS;
            for (const Segment *own = b->all + task / all_blocks * each, *end = own + each; own < end; own++) {
                vector *target = own->target == NONE ? 0 : (vector *)stored + (own->target * all_blocks + block) * size;
                vector *to = own->fork != NONE ? forks + own->fork * size : target ? target : spare;
                const vector *from = own->parent != NONE ? forks + b->all[own->parent].fork * size
                                     : stored ? (vector *)stored + (own->source * all_blocks + block) * size
                                              : memset(to, 0, size * sizeof(vector));
                for (long row = own->start; row < own->start + own->length; row++, from = to)
                    advance(b, row, head, column, to, from, output);
                if (target && target != to) memcpy(target, to, size * sizeof(vector));
            }
        }
        __builtin_ia32_ldmxcsr(mode);
    }
}

/* Take the state over these rows again, from the errors that the forward pass left. */
static void replay(const Batch *b, long row, long end, long head, long column, vector *to, const vector *from) {
    for (vector error[PARTS]; row < end; row++, from = to) {
        Token t = token_at(b, row, head, column);
        LOAD(error, b->error + t.at);
        update(b, t, error, key_scale(b, t.key), to, from, 0);
    }
}

/* Adds the total of each of `count` vectors to a float. It overwrites them, up to a multiple of LANES. */
static void add_totals(float *to, vector *sums, long count) {
    for (long k = 0; k < count; k += LANES)
        store_some(to + k, load_some(to + k, count - k) + totals(sums + k), count - k);
}

/* Take `later`, the gradient of the state after the row, to that of the state before it. */
static void retreat(const Batch *b, const Gradients *of, Token t, vector *later, const vector *before, const vector *after) {
    long depth = b->depth, step = b->decays > 1, padded = rounded_up(depth, LANES);
    float scale = query_scale(b, t.query);
    vector error[PARTS], of_read[PARTS], of_change[PARTS] = {0}, change[PARTS], of_found[PARTS], sums[2][padded];
    for (long k = depth; k < padded; k++) sums[0][k] = sums[1][k] = all(0);
    LOAD(error, b->error + t.at);
    LOAD(of_read, of->output + t.at);
    EACH_PART of_read[p] *= scale;
    for (long k = 0; k < depth; k++) {
        float query = t.query[k], key = t.key[k];
        vector sum = {0};
        EACH_PART of_change[p] += key * (STATE(later) += query * of_read[p]), sum += STATE(after) * of_read[p];
        sums[0][k] = sum;
    }
    add_totals(of->query + t.own * depth, sums[0], depth);

    if (t.slope) {
        vector rate[PARTS], of_rate[PARTS], *of_slope = (vector *)of->decay + (t.slope - (vector *)b->slope);
        LOAD(rate, b->rate + t.at);
        EACH_PART of_rate[p] = of_change[p] * error[p], change[p] = error[p] * rate[p];
        for (long k = 0; k < depth; k++) {
            vector sum = {0};
            EACH_PART {
                sum += STATE(later) * change[p];
                vector of_exponent = (STATE(later) *= exponential(rate[p] * STATE(t.slope))) * STATE(before);
                of_rate[p] += of_exponent * STATE(t.slope), STATE(of_slope) += of_exponent * rate[p];
            }
            sums[0][k] = sum;
        }
        STORE(of->rate + t.at, of_rate[p]);
        STORE(of->value + t.at, of_change[p] * rate[p]);
        add_totals(of->key + t.own * depth, sums[0], depth);
        return;
    }

    float rate = b->rate[t.own] * (scale = key_scale(b, t.key));
    vector of_rate = {0}, of_decay = {0};
    EACH_PART {
        of_rate += of_change[p] * error[p], change[p] = error[p] * rate;
        of_found[p] = of_change[p] * (b->is_delta ? -rate * scale : 0);
    }
    of->rate[t.own] += total(of_rate) * scale;
    STORE(of->value + t.at, of_change[p] * rate);
    for (long k = 0; k < depth; k++) {
        float decay = t.decay[k * step], key = t.key[k];
        vector written = {0}, found = {0}, decayed = {0};
        EACH_PART {
            vector whole = STATE(later) + key * of_found[p];
            written += STATE(later) * change[p], found += STATE(before) * of_found[p], decayed += STATE(before) * whole;
            STATE(later) = decay * whole;
        }
        sums[0][k] = written + decay * found, sums[1][k] = decayed, of_decay += decayed;
    }
    add_totals(of->key + t.own * depth, sums[0], depth);
    if (step) add_totals(of->decay + t.own * depth, sums[1], depth);
    else of->decay[t.own] += total(of_decay);
}

/* One block's gradients. `room` has CHUNK + 2 blocks, two for each fork, and one for each chunk of a segment. */
static void block_backward(const Batch *b, const Gradients *of, long head, long column, vector *room) {
    long size = b->depth * PARTS, bytes = size * sizeof(vector);
    vector *later = room, *states = later + size, *zero = states + CHUNK * size, *of_forks = zero + size;
    vector *forks = of_forks + b->forks * size, *chunk_ends = forks + b->forks * size;
    memset(zero, 0, (1 + b->forks) * bytes);
    #define FIRST_STATE (own->parent == NONE ? zero : forks + b->all[own->parent].fork * size)
    #define BEFORE_CHUNK (chunk ? chunk_ends + (chunk - 1) * size : FIRST_STATE)
    #define BEFORE_ROW (i ? states + (i - 1) * size : BEFORE_CHUNK)
    for (const Segment *own = b->all; own < b->all + b->segments; own++)
        if (own->fork != NONE)
            replay(b, own->start, own->start + own->length, head, column, forks + own->fork * size, FIRST_STATE);
    for (const Segment *own = b->all + b->segments; own-- > b->all;) {
        long last = (own->length - 1) / CHUNK;
        for (long chunk = 0, row = own->start; chunk < last; chunk++, row += CHUNK)
            replay(b, row, row + CHUNK, head, column, chunk_ends + chunk * size, BEFORE_CHUNK);
        memcpy(later, own->fork == NONE ? zero : of_forks + own->fork * size, bytes);
        for (long chunk = last; chunk >= 0; chunk--) {
            long row = own->start + chunk * CHUNK, count = least(CHUNK, own->length - chunk * CHUNK);
            for (long i = 0; i < count; i++) replay(b, row + i, row + i + 1, head, column, states + i * size, BEFORE_ROW);
            for (long i = count; i--;)
                retreat(b, of, token_at(b, row + i, head, column), later, BEFORE_ROW, states + i * size);
        }
        for (long i = 0; own->parent != NONE && i < size; i++) of_forks[b->all[own->parent].fork * size + i] += later[i];
    }
}

/* `gradient` took the row's length for a constant. */
static void through_length(const Batch *b, float *gradient, const float *row) {
    float scale = key_scale(b, row), along = dot(gradient, row, b->depth) * scale * scale;
    #pragma omp simd
    for (long k = 0; k < b->depth; k++) gradient[k] -= along * row[k];
}

/* `room` has `each` blocks for each thread. A head's blocks are divided into `shares`, which only one with a slope can
 * have several of. Each share has its own gradients of the queries and keys. */
void scan_backward(const Gradients *of, float *room, const Batch *b, long rows, long each, long shares, long threads) {
    #pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < b->heads * shares; task++) {
        unsigned mode = flush_to_zero();
        long head = task / shares, share = task % shares;
        Gradients own = *of;
        own.query += share * rows * b->heads * b->depth, own.key += share * rows * b->heads * b->depth;
        for (long column = share * COLUMNS; column < b->width; column += shares * COLUMNS)
            block_backward(b, &own, head, column, (vector *)room + omp_get_thread_num() * each * b->depth * PARTS);
        for (long row = 0; b->is_delta && row < rows; row++) {
            Token t = token_at(b, row, head, 0);
            through_length(b, own.query + t.own * b->depth, t.query);
            through_length(b, own.key + t.own * b->depth, t.key);
        }
        __builtin_ia32_ldmxcsr(mode);
    }
}
#endif
