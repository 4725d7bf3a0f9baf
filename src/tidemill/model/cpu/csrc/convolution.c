/* A short causal convolution over the segments of a packed batch, with or without SiLU, and its gradient. */

#ifndef BFLOAT16
#include "segments.h"

/* A thread takes this many channels of every row. */
enum { CHANNELS = 256 };

/* `weight` is [taps, channels]. `bias` may be null, and so may `stored`, for zeros. `stride` is that of the input. */
typedef struct {
    const float *input, *weight, *bias, *stored;
    const Segment *all;
    long segments, channels, stride, taps, has_silu;
} Convolution;

/* The input `back` tokens before `row`: a row's number, or else -1 less its place among the stored inputs. */
static long earlier(const Convolution *c, const Segment *own, long row, long back) {
    while (back > row - own->start) {
        back -= row - own->start + 1;
        if (own->parent == NONE) return back - (own->source + 1) * (c->taps - 1);
        own = c->all + own->parent;
        row = own->start + own->length - 1;
    }
    return row - back;
}

static const float *input_at(const Convolution *c, long at) {
    return at >= 0 ? c->input + at * c->stride : c->stored ? c->stored + (-1 - at) * c->channels : 0;
}

/* Before the activation, for `count` channels from `first`. */
static void sum_taps(float *sums, const Convolution *c, const Segment *own, long row, long first, long count) {
    c->bias ? memcpy(sums, c->bias + first, count * sizeof(float)) : memset(sums, 0, count * sizeof(float));
    for (long tap = 0; tap < c->taps; tap++) {
        const float *from = input_at(c, earlier(c, own, row, c->taps - 1 - tap)), *weight = c->weight + tap * c->channels;
        if (!from) continue;
        #pragma omp simd
        for (long i = 0; i < count; i++) sums[i] += weight[first + i] * from[first + i];
    }
}

/* `last` gets the last inputs of each segment that has a target, [targets, taps - 1, channels]. */
void convolve(float *output, float *last, const Convolution *c, long threads) {
    #pragma omp parallel for num_threads(threads) if (c->channels > 2 * CHANNELS || c->all->length > 1)
    for (long first = 0; first < c->channels; first += CHANNELS) {
        long count = least(CHANNELS, c->channels - first), kept = 0;
        float sums[CHANNELS] = {0};
        for (const Segment *own = c->all; own < c->all + c->segments; own++) {
            long end = own->start + own->length;
            for (long row = own->start; row < end; row++) {
                sum_taps(sums, c, own, row, first, count);
                for (long i = 0; c->has_silu && i < count; i += LANES) AT(sums + i) *= sigmoid(AT(sums + i));
                memcpy(output + row * c->channels + first, sums, count * sizeof(float));
            }
            for (long back = c->taps - 2; own->target != NONE && back >= 0; back--, kept += c->channels)
                memcpy(last + kept + first, input_at(c, earlier(c, own, end - 1, back)) + first, count * sizeof(float));
        }
    }
}

/* Adds to `of_input`, and to `of_weight`, which has one more row for the bias. */
void convolve_backward(float *of_input, float *of_weight, const float *gradient, const Convolution *c, long threads) {
    #pragma omp parallel for num_threads(threads)
    for (long first = 0; first < c->channels; first += CHANNELS) {
        long count = least(CHANNELS, c->channels - first);
        float sums[CHANNELS] = {0}, of_sums[CHANNELS] = {0}, *of_bias = of_weight + c->taps * c->channels + first;
        for (const Segment *own = c->all; own < c->all + c->segments; own++)
            for (long row = own->start; row < own->start + own->length; row++) {
                memcpy(of_sums, gradient + row * c->channels + first, count * sizeof(float));
                if (c->has_silu) sum_taps(sums, c, own, row, first, count);
                for (long i = 0; c->has_silu && i < count; i += LANES) {
                    vector gate = sigmoid(AT(sums + i));
                    AT(of_sums + i) *= gate * (1 + AT(sums + i) * (1 - gate));
                }
                #pragma omp simd
                for (long i = 0; i < count; i++) of_bias[i] += of_sums[i];
                for (long tap = 0, at; tap < c->taps; tap++) {
                    if ((at = earlier(c, own, row, c->taps - 1 - tap)) < 0) continue;
                    const float *from = input_at(c, at) + first, *weight = c->weight + tap * c->channels + first;
                    float *of_from = of_input + at * c->channels + first, *of_tap = of_weight + tap * c->channels + first;
                    #pragma omp simd
                    for (long i = 0; i < count; i++) of_from[i] += of_sums[i] * weight[i], of_tap[i] += of_sums[i] * from[i];
                }
            }
    }
}
#endif
