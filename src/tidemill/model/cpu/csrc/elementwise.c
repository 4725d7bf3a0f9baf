/* What lies between the products of a layer, and its gradient, each in one pass where torch's operators make many. */

#include "kernels.h"

#define EACH_VECTOR(i, count) for (long i = 0, left = (count); left > 0; i += LANES, left -= LANES)

INLINE float inverse_rms(const element *row, long width, float epsilon) {
    vector squares = {0};
    EACH_VECTOR(i, width) squares += load_some(row + i, left) * load_some(row + i, left);
    return 1 / __builtin_sqrtf(total(squares) / width + epsilon);
}

/* The result is scaled by `offset + weight`. `output` may be `input`. */
void rms_norm(
    element *output, const element *input, const element *weight, long rows, long width, float epsilon, float offset,
    long threads
) {
    #pragma omp parallel for num_threads(threads) if (rows * width >= SHARED)
    for (long at = 0; at < rows * width; at += width) {
        float scale = inverse_rms(input + at, width, epsilon);
        EACH_VECTOR(i, width) {
            vector normal = load_some(input + at + i, left) * scale;
            store_some(output + at + i, normal * (offset + load_some(weight + i, left)), left);
        }
    }
}

/* The weight's gradient is added to `parts` rows of `of_weight`, whose sum then doesn't depend on the threads. Those
 * rows are of whole vectors. */
void rms_norm_backward(
    element *of_input, float *of_weight, const element *gradient, const element *input, const element *weight,
    long rows, long width, long parts, long part_width, float epsilon, float offset, long threads
) {
    #pragma omp parallel for schedule(guided) num_threads(threads) if (rows * width >= SHARED)
    for (long part = 0; part < parts; part++) {
        for (long at = rows * part / parts * width; at < rows * (part + 1) / parts * width; at += width) {
            float scale = inverse_rms(input + at, width, epsilon);
            vector products = {0};
            EACH_VECTOR(i, width) {
                vector own = load_some(gradient + at + i, left) * load_some(input + at + i, left) * scale;
                AT(of_weight + part * part_width + i) += own;
                products += own * (offset + load_some(weight + i, left));
            }
            float along = total(products) * scale / width;
            EACH_VECTOR(i, width) {
                vector own = load_some(gradient + at + i, left) * (offset + load_some(weight + i, left));
                store_some(of_input + at + i, (own - along * load_some(input + at + i, left)) * scale, left);
            }
        }
    }
}

/* The rotary embedding, which pairs the two halves of each head of `input`, [rows, heads, dim]. `cos` and `sin` are
 * [rows, dim], with equal halves. In the `direction` -1 it is its own gradient. `output` may be `input`. */
void rotate(
    element *output, const element *input, const element *cos, const element *sin, long rows, long heads, long dim,
    float direction, long threads
) {
    #pragma omp parallel for num_threads(threads) if (rows * heads * dim >= SHARED)
    for (long row = 0; row < rows; row++)
        for (long at = row * heads * dim, half = dim / 2; at < (row + 1) * heads * dim; at += dim)
            EACH_VECTOR(i, half) {
                vector first = load_some(input + at + i, left), second = load_some(input + at + half + i, left);
                vector along = load_some(cos + row * dim + i, left);
                vector across = load_some(sin + row * dim + i, left) * direction;
                store_some(output + at + i, first * along - second * across, left);
                store_some(output + at + half + i, second * along + first * across, left);
            }
}

/* silu(gate) * up */
void swiglu(element *output, const element *gate, const element *up, long count, long threads) {
    #pragma omp parallel for num_threads(threads) if (count >= SHARED)
    for (long i = 0; i < count; i += LANES) {
        vector own = load_some(gate + i, count - i);
        store_some(output + i, own * sigmoid(own) * load_some(up + i, count - i), count - i);
    }
}

void swiglu_backward(
    element *of_gate, element *of_up, const element *gradient, const element *gate, const element *up, long count,
    long threads
) {
    #pragma omp parallel for num_threads(threads) if (count >= SHARED)
    for (long i = 0; i < count; i += LANES) {
        vector own = load_some(gate + i, count - i), share = sigmoid(own);
        vector weighted = load_some(gradient + i, count - i) * share;
        store_some(of_gate + i, weighted * load_some(up + i, count - i) * (1 + own * (1 - share)), count - i);
        store_some(of_up + i, weighted * own, count - i);
    }
}

/* Replaces each row's logits by the exponentials of their distance from the largest. `statistics` is [3, rows]: that
 * largest, the sum of the exponentials, and the entropy. */
void exponentiate(float *logits, float *statistics, long rows, long width, long threads) {
    #pragma omp parallel for schedule(guided) num_threads(threads) if (rows * width >= SHARED)
    for (long row = 0; row < rows; row++) {
        float *own = logits + row * width;
        long whole = width / LANES * LANES;
        float rest[LANES];
        AT(rest) = all(-__builtin_inff());
        memcpy(rest, own + whole, (width - whole) * sizeof(float));
        vector maxima = AT(rest);
        for (long i = 0; i < whole; i += LANES) maxima = larger(AT(own + i), maxima);
        float maximum = largest(maxima);
        /* In blocks, since one float would lose the many small terms of a vocabulary. */
        double sum = 0, moment = 0;
        for (long first = 0; first <= whole; first += 1024) {
            vector sums = {0}, moments = {0};
            for (long i = first; i < least(first + 1024, whole + 1); i += LANES) {
                float *at = i < whole ? own + i : rest;
                vector distance = larger(all(-100), AT(at) - maximum), weight = AT(at) = exponential(distance);
                sums += weight, moments += weight * distance;
            }
            sum += total(sums), moment += total(moments);
        }
        memcpy(own + whole, rest, (width - whole) * sizeof(float));
        statistics[row] = maximum, statistics[rows + row] = sum;
        statistics[2 * rows + row] = __builtin_log(sum) - moment / sum;
    }
}
