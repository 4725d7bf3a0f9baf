/* Short convolutions and recurrences over the segments of a packed batch, and their gradients.
 *
 * recurrent/segments.py describes the segments, and recurrent/rules.py the recurrence. A state's columns don't affect
 * each other, so a state is kept as blocks of COLUMNS, and one block stays in the nearest cache for all the tokens.
 */

#include <omp.h>
#include <string.h>

#include "vector.h"

enum { COLUMNS = 32, PARTS = COLUMNS / LANES, CHUNK = 16, CHANNELS = 256, NONE = -1, FLUSH_TO_ZERO = 0x8040 };

#define EACH_PART _Pragma("GCC unroll 4") for (int p = 0; p < PARTS; p++)

typedef struct {
    long start, length, parent, source, target, fork;
} segment;

/* The input `back` tokens before `row`: a row's number, or else -1 less its place among the stored inputs. */
static long earlier(const segment *all, const segment *own, long row, long back, long reach) {
    while (back > row - own->start) {
        back -= row - own->start + 1;
        if (own->parent == NONE) return back - (own->source + 1) * reach;
        own = all + own->parent;
        row = own->start + own->length - 1;
    }
    return row - back;
}

/* `weight` is [taps, channels]. `stored` may be NULL, for zeros. `last` gets the states of the segments' targets. */
void convolve(
    float *output, float *last, const float *input, const float *weight, const float *bias, const float *stored,
    const segment *all, long segments, long channels, long stride, long taps, long threads
) {
    #pragma omp parallel for num_threads(threads)
    for (long first = 0; first < channels; first += CHANNELS) {
        long count = least(CHANNELS, channels - first), reach = taps - 1;
        float *kept = last + first;
        for (const segment *own = all; own < all + segments; own++) {
            for (long row = own->start, end = row + own->length; row < end; row++) {
                float *sum = output + row * channels + first;
                memcpy(sum, bias + first, count * sizeof(float));
                for (long back = reach; back >= 0; back--) {
                    long at = earlier(all, own, row, back, reach);
                    if (at < 0 && !stored) continue;
                    const float *from = (at < 0 ? stored + (-1 - at) * channels : input + at * stride) + first;
                    const float *factor = weight + (reach - back) * channels + first;
                    #pragma omp simd
                    for (long i = 0; i < count; i++) sum[i] += factor[i] * from[i];
                    if (row == end - 1 && back < reach && own->target != NONE) {
                        memcpy(kept, from, count * sizeof(float));
                        kept += channels;
                    }
                }
            }
        }
    }
}

/* Adds to `for_input` and `for_weight`. */
void convolve_backward(
    float *for_input, float *for_weight, const float *gradient, const float *input, const float *weight,
    const segment *all, long segments, long channels, long stride, long taps, long threads
) {
    #pragma omp parallel for num_threads(threads)
    for (long first = 0; first < channels; first += CHANNELS)
        for (const segment *own = all; own < all + segments; own++)
            for (long row = own->start; row < own->start + own->length; row++)
                for (long back = 0; back < taps; back++) {
                    long at = earlier(all, own, row, back, taps - 1), tap = (taps - 1 - back) * channels;
                    long end = at < 0 ? 0 : least(first + CHANNELS, channels);
                    #pragma omp simd
                    for (long i = first; i < end; i++) {
                        for_input[at * channels + i] += gradient[row * channels + i] * weight[tap + i];
                        for_weight[tap + i] += gradient[row * channels + i] * input[at * stride + i];
                    }
                }
}

/* A head has 1 or `depth` decays. `error` is what the rate multiplies: under the delta rule, the value less what the
 * state has for the key. The forward pass fills it in, unless it is NULL. The strides are from row to row. */
typedef struct {
    const float *query, *key, *value, *rate, *decay;
    float *error;
    const segment *all;
    long segments, forks, heads, group, depth, width, decays, query_stride, key_stride, value_stride, is_delta;
    float epsilon;
} batch;

/* One row, for one block of one head. `at` is its place in a [rows, heads, width] tensor. */
typedef struct {
    const float *query, *key, *decay;
    float key_scale, rate;
    long at, count, decay_step;
} token;

static inline float inverse_length(const batch *b, const float *row) {
    return b->is_delta ? 1 / __builtin_sqrtf(dot(row, row, b->depth) + b->epsilon) : 1;
}

static inline float query_factor(const batch *b) { return b->is_delta ? 1 / __builtin_sqrtf(b->depth) : 1; }

static token token_at(const batch *b, long row, long head, long column) {
    long own = row * b->heads + head, shared = head / b->group * b->depth;
    const float *key = b->key + row * b->key_stride + shared;
    return (token){
        b->query + row * b->query_stride + shared, key, b->decay + own * b->decays, inverse_length(b, key),
        b->rate[own], own * b->width + column, least(COLUMNS, b->width - column), b->decays > 1,
    };
}

static inline void load(vector to[PARTS], const float *from, long count) {
    if (count == COLUMNS) memcpy(to, from, COLUMNS * sizeof(float));
    else memcpy(memset(to, 0, COLUMNS * sizeof(float)), from, count * sizeof(float));
}

static inline void store(float *to, const vector from[PARTS], long count) {
    if (count == COLUMNS) memcpy(to, from, COLUMNS * sizeof(float));
    else memcpy(to, from, count * sizeof(float));
}

/* `to` may be `from`. */
static void advance(const batch *b, long row, long head, long column, vector *to, const vector *from, float *output) {
    token t = token_at(b, row, head, column);
    vector error[PARTS], found[PARTS] = {0}, change[PARTS], read[PARTS] = {0};
    load(error, b->value + row * b->value_stride + head * b->width + column, t.count);
    for (long k = 0, depth = b->is_delta ? b->depth : 0; k < depth; k++) {
        float factor = t.key[k] * t.decay[k * t.decay_step];
        EACH_PART found[p] += factor * from[k * PARTS + p];
    }
    EACH_PART change[p] = (error[p] -= t.key_scale * found[p]) * (t.rate * t.key_scale);
    if (b->error) store(b->error + t.at, error, t.count);
    for (long k = 0, depth = b->depth; k < depth; k++) {
        float decay = t.decay[k * t.decay_step], key = t.key[k], query = t.query[k];
        EACH_PART read[p] += query * (to[k * PARTS + p] = decay * from[k * PARTS + p] + key * change[p]);
    }
    float scale = inverse_length(b, t.query) * query_factor(b);
    EACH_PART error[p] = read[p] * scale;
    store(output + t.at, error, t.count);
}

/* `stored` is [states, heads, blocks, depth, COLUMNS]. `room` has 1 + forks blocks for each thread. */
void scan(float *output, float *stored, float *room, const batch *b, long threads) {
    long size = b->depth * PARTS, blocks = (b->width + COLUMNS - 1) / COLUMNS, all_blocks = b->heads * blocks;
    long trees = b->forks ? 1 : b->segments, each = b->segments / trees;
    #pragma omp parallel num_threads(threads)
    {
        /* A state that only decays would end in subnormal numbers, which are slow. */
        unsigned mode = __builtin_ia32_stmxcsr();
        __builtin_ia32_ldmxcsr(mode | FLUSH_TO_ZERO);
        vector *spare = (vector *)room + omp_get_thread_num() * (1 + b->forks) * size, *forks = spare + size;
        #pragma omp for schedule(guided)
        for (long task = 0; task < trees * all_blocks; task++) {
            long block = task % all_blocks, head = block / blocks, column = block % blocks * COLUMNS;
            for (const segment *own = b->all + task / all_blocks * each, *end = own + each; own < end; own++) {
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
static void replay(const batch *b, long row, long end, long head, long column, vector *to, const vector *from) {
    for (; row < end; row++, from = to) {
        token t = token_at(b, row, head, column);
        vector error[PARTS], change[PARTS];
        load(error, b->error + t.at, t.count);
        EACH_PART change[p] = error[p] * (t.rate * t.key_scale);
        for (long k = 0, depth = b->depth; k < depth; k++) {
            float decay = t.decay[k * t.decay_step], key = t.key[k];
            EACH_PART to[k * PARTS + p] = decay * from[k * PARTS + p] + key * change[p];
        }
    }
}

/* Those of the queries and keys are for each head, [rows, heads, depth]. All but `value` are added to. */
typedef struct {
    const float *output;
    float *query, *key, *value, *rate, *decay;
} gradients;

/* Take `later`, the gradient of the state after the row, to that of the state before it. */
static void retreat(
    const batch *b, const gradients *of, long row, long head, long column, vector *later, const vector *before,
    const vector *after
) {
    token t = token_at(b, row, head, column);
    long own = row * b->heads + head, depth = b->depth;
    float *of_query = of->query + own * depth, *of_key = of->key + own * depth, *of_decay = of->decay + own * b->decays;
    float scale = inverse_length(b, t.query) * query_factor(b);
    vector error[PARTS], loaded[PARTS], of_read[PARTS], of_change[PARTS] = {0}, change[PARTS], of_found[PARTS];
    load(error, b->error + t.at, t.count);
    load(loaded, of->output + t.at, t.count);
    EACH_PART of_read[p] = loaded[p] * scale;
    for (long k = 0; k < depth; k++) {
        float query = t.query[k], key = t.key[k];
        vector sum = {0};
        EACH_PART {
            of_change[p] += key * (later[k * PARTS + p] += query * of_read[p]);
            sum += after[k * PARTS + p] * of_read[p];
        }
        of_query[k] += total(sum);
    }
    vector of_rate = {0}, of_one_decay = {0};
    EACH_PART {
        of_rate += of_change[p] * error[p];
        change[p] = error[p] * (t.rate * t.key_scale);
        loaded[p] = of_change[p] * (t.rate * t.key_scale);
        of_found[p] = loaded[p] * (b->is_delta ? -t.key_scale : 0);
    }
    of->rate[own] += total(of_rate) * t.key_scale;
    store(of->value + t.at, loaded, t.count);
    for (long k = 0; k < depth; k++) {
        float decay = t.decay[k * t.decay_step], key = t.key[k];
        vector written = {0}, found = {0}, decayed = {0};
        EACH_PART {
            vector whole = later[k * PARTS + p] + key * of_found[p];
            written += later[k * PARTS + p] * change[p];
            found += before[k * PARTS + p] * of_found[p];
            decayed += before[k * PARTS + p] * whole;
            later[k * PARTS + p] = decay * whole;
        }
        of_key[k] += total(written + decay * found);
        if (t.decay_step) of_decay[k] += total(decayed);
        else of_one_decay += decayed;
    }
    of_decay[0] += total(of_one_decay);
}

/* `gradient` took the row's length for a constant. */
static void through_length(const batch *b, float *gradient, const float *row) {
    float scale = inverse_length(b, row), along = dot(gradient, row, b->depth) * scale * scale;
    #pragma omp simd
    for (long k = 0; k < b->depth; k++) gradient[k] -= along * row[k];
}

/* `room` has `each` blocks for each thread: CHUNK + 2, two for a fork, and one for a chunk of the longest segment. */
void scan_backward(const gradients *of, float *room, const batch *b, long rows, long each, long threads) {
    long size = b->depth * PARTS, bytes = size * sizeof(vector);
    #pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long head = 0; head < b->heads; head++) {
        unsigned mode = __builtin_ia32_stmxcsr();
        __builtin_ia32_ldmxcsr(mode | FLUSH_TO_ZERO);
        vector *later = (vector *)room + omp_get_thread_num() * each * size, *zero = memset(later + size, 0, bytes);
        vector *states = zero + size, *forks = states + CHUNK * size, *of_forks = forks + b->forks * size;
        vector *chunk_ends = of_forks + b->forks * size;
        #define FIRST_STATE(own) (own->parent == NONE ? zero : forks + b->all[own->parent].fork * size)
        for (long column = 0; column < b->width; column += COLUMNS) {
            memset(of_forks, 0, b->forks * bytes);
            for (const segment *own = b->all; own < b->all + b->segments; own++)
                if (own->fork != NONE)
                    replay(b, own->start, own->start + own->length, head, column, forks + own->fork * size, FIRST_STATE(own));
            for (const segment *own = b->all + b->segments; own-- > b->all;) {
                long last = (own->length - 1) / CHUNK;
                #define CHUNK_STATE(chunk) (chunk ? chunk_ends + (chunk - 1) * size : FIRST_STATE(own))
                for (long chunk = 0, row = own->start; chunk < last; chunk++, row += CHUNK)
                    replay(b, row, row + CHUNK, head, column, chunk_ends + chunk * size, CHUNK_STATE(chunk));
                memcpy(later, own->fork == NONE ? zero : of_forks + own->fork * size, bytes);
                for (long chunk = last; chunk >= 0; chunk--) {
                    long row = own->start + chunk * CHUNK, count = least(CHUNK, own->length - chunk * CHUNK);
                    #define BEFORE(i) (i ? states + (i - 1) * size : CHUNK_STATE(chunk))
                    for (long i = 0; i < count; i++)
                        replay(b, row + i, row + i + 1, head, column, states + i * size, BEFORE(i));
                    for (long i = count; i--;)
                        retreat(b, of, row + i, head, column, later, BEFORE(i), states + i * size);
                }
                if (own->parent != NONE)
                    for (long i = 0; i < size; i++) of_forks[b->all[own->parent].fork * size + i] += later[i];
            }
        }
        for (long row = 0; b->is_delta && row < rows; row++) {
            token t = token_at(b, row, head, 0);
            through_length(b, of->query + (row * b->heads + head) * b->depth, t.query);
            through_length(b, of->key + (row * b->heads + head) * b->depth, t.key);
        }
        __builtin_ia32_ldmxcsr(mode);
    }
}
