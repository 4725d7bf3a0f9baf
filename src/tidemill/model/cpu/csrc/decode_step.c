/* All the layers of a Llama-like model, for one new token of each path. `decode_step.py` describes the model. */

#include "kernels.h"

/* A linear layer, with a low-rank adapter unless `rank` is 0. */
typedef struct { const element *weight, *bias, *lora_a, *lora_b; long width, rank; float scale; } Linear;
/* With no weight, there is none. */
typedef struct { const element *weight; float epsilon; } Norm;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    Norm before_attention, of_query, of_key, before_mlp;
    long window, rotates;
    float scale;
} Layer;

/* `hidden` is [rows, width], `cos` and `sin` [rows, dim], and `cache` has each layer's keys and then its values. The
 * rooms are for [rows, the widest of any linear layer's inputs and outputs]. The rest is as in `path_attention`. */
typedef struct {
    element *hidden, *rooms[4], **cache;
    const element *cos, *sin;
    const long *table, *columns;
    long rows, width, table_width, dim, threads;
} Step;

/* Successive linear layers on one input. */
static void project(
    const Step *step, const Linear *layers, long count, element *const *to, const element *from, long depth, int adds
) {
    long rows = step->rows, threads = step->threads;
    Product products[count];
    for (long i = 0; i < count; i++)
        products[i] = (Product){to[i], layers[i].weight, layers[i].bias, layers[i].width, adds, 1};
    thin_products(products, count, from, rows, depth, threads);
    for (const Linear *own = layers; own < layers + count; own++, to++) {
        if (!own->rank) continue;
        element low[rows * own->rank];
        thin_products(&(Product){low, own->lora_a, 0, own->rank, 0, 1}, 1, from, rows, depth, threads);
        thin_products(&(Product){*to, own->lora_b, 0, own->width, 1, own->scale}, 1, low, rows, own->rank, threads);
    }
}

static void normalize(const Step *step, Norm norm, element *to, const element *from, long rows, long width) {
    if (norm.weight) rms_norm(to, from, norm.weight, rows, width, norm.epsilon, 0, step->threads);
}

static void attend(const Step *step, const Layer *layer, element *keys, element *values) {
    element *normal = step->rooms[0], *query = step->rooms[1], *key = step->rooms[2], *value = step->rooms[3];
    long rows = step->rows, dim = step->dim, heads = layer->query.width / dim, kv_heads = layer->key.width / dim;
    normalize(step, layer->before_attention, normal, step->hidden, rows, step->width);
    project(step, &layer->query, 3, step->rooms + 1, normal, step->width, 0);
    normalize(step, layer->of_query, query, query, rows * heads, dim);
    normalize(step, layer->of_key, key, key, rows * kv_heads, dim);
    if (layer->rotates) {
        rotate(query, query, step->cos, step->sin, rows, heads, dim, 1, step->threads);
        rotate(key, key, step->cos, step->sin, rows, kv_heads, dim, 1, step->threads);
    }
    for (long row = 0, size = kv_heads * dim; row < rows; row++) {
        long slot = step->table[row * step->table_width + step->columns[row]];
        memcpy(keys + slot * size, key + row * size, size * sizeof(element));
        memcpy(values + slot * size, value + row * size, size * sizeof(element));
    }
    path_attention(
        normal, query, keys, values, 0, step->table, step->columns, rows, step->table_width, kv_heads, heads / kv_heads,
        dim, dim, layer->window ? layer->window : step->table_width, layer->scale, 0, step->threads
    );
    project(step, &layer->output, 1, &step->hidden, normal, heads * dim, 1);
}

static void feed_forward(const Step *step, const Layer *layer) {
    element *normal = step->rooms[0], *gate = step->rooms[1], *up = step->rooms[2];
    normalize(step, layer->before_mlp, normal, step->hidden, step->rows, step->width);
    project(step, &layer->gate, 2, step->rooms + 1, normal, step->width, 0);
    swiglu(gate, gate, up, step->rows * layer->gate.width, step->threads);
    project(step, &layer->down, 1, &step->hidden, gate, layer->gate.width, 1);
}

void decode_step(Step *step, const Layer *layers, long count, long threads) {
    step->threads = threads;
    for (long i = 0; i < count; i++) {
        attend(step, layers + i, step->cache[2 * i], step->cache[2 * i + 1]);
        feed_forward(step, layers + i);
    }
}
