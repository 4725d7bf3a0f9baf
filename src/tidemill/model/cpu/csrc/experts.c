/* The products of a mixture of experts for a decode step, in which each expert has few rows or none. */

#include <stdlib.h>

#include "kernels.h"

/* For each of `pairs` of a token and an expert: output[pair] = input[pair / repeats] @ weight[chosen[pair]].T
 *
 * A pair whose expert doesn't exist is left as it is. */
void expert_products(
    element *output, const element *input, const element *weight, const long *chosen, long pairs, long repeats,
    long experts, long depth, long width, long threads
) {
    #pragma omp parallel num_threads(threads)
    {
        element *own_input = malloc(pairs * (depth + width) * sizeof(element)), *own_output = own_input + pairs * depth;
        if (!own_input) abort();
        #pragma omp for schedule(dynamic)
        for (long expert = 0; expert < experts; expert++) {
            long rows = 0;
            for (long pair = 0; pair < pairs; pair++)
                if (chosen[pair] == expert)
                    memcpy(own_input + rows++ * depth, input + pair / repeats * depth, depth * sizeof(element));
            if (!rows) continue;
            Product product = {own_output, weight + expert * width * depth, .width = width, .scale = 1};
            thin_products(&product, 1, own_input, rows, depth, 1);
            for (long pair = 0, row = 0; row < rows; pair++)
                if (chosen[pair] == expert)
                    memcpy(output + pair * width, own_output + row++ * width, width * sizeof(element));
        }
        free(own_input);
    }
}
