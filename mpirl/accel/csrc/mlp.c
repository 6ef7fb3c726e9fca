/* The forward and backward pass of a ReLU network, with or without a norm in each hidden layer.
 *
 * A layer's parameters lie as in nets/mlp.py and nets/normalized_mlp.py: the weights [in, out], the
 * bias, and then its norm's gain and bias. A batch norm would cancel the first bias, so it has none.
 */
#include <math.h>

#include "kernels.h"

#define LAYER_NORM_EPS 1e-5f /* as in normalized_mlp.py */

/* A layer's sizes, and where its parts begin. */
typedef struct {
    size_t in, out;
    bool is_last, has_norm, has_bias;
    Multiply *multiply;
    size_t weights, bias, gain, norm_bias, end; /* among the parameters */
    size_t before_norm, statistics, output, saved_end; /* among the saved values */
    size_t first_unit; /* among the hidden units */
} Layer;

static size_t whole_cache_lines(size_t values) { return (values + 15) / 16 * 16; }

static Layer layer_of(const Mlp *net, size_t index) {
    Layer layer = {0};
    for (size_t l = 0; l <= index; l++) {
        layer.first_unit += layer.out;
        layer.in = net->sizes[l], layer.out = net->sizes[l + 1];
        layer.is_last = l + 1 == net->layers;
        layer.has_norm = !layer.is_last && net->norm != NO_NORM;
        layer.has_bias = !layer.has_norm || net->norm == LAYER_NORM;
        layer.multiply = l == 0 || layer.is_last ? net->outer : net->inner;

        layer.weights = layer.end;
        layer.bias = layer.weights + layer.in * layer.out;
        layer.gain = layer.bias + layer.has_bias * layer.out;
        layer.norm_bias = layer.gain + layer.has_norm * layer.out;
        layer.end = layer.norm_bias + layer.has_norm * layer.out;

        const size_t matrix = layer.is_last ? 0 : whole_cache_lines(net->rows * layer.out);
        layer.before_norm = layer.saved_end;
        layer.statistics = layer.before_norm + layer.has_norm * matrix;
        layer.output = layer.statistics + layer.has_norm * whole_cache_lines(2 * net->rows);
        layer.saved_end = layer.output + matrix;
    }
    return layer;
}

size_t mlp_parameters(const Mlp *net) { return layer_of(net, net->layers - 1).end; }
size_t mlp_hidden_units(const Mlp *net) { return layer_of(net, net->layers - 1).first_unit; }
size_t mlp_saved_values(const Mlp *net) { return layer_of(net, net->layers - 1).saved_end; }

/* The largest of the weights, the activations and a batch norm's scratch. */
static size_t largest_matrix(const Mlp *net) {
    size_t largest = net->rows * net->sizes[0];
    for (size_t l = 0; l < net->layers; l++)
        largest = MAX(largest, MAX(MAX(net->rows, 3), net->sizes[l]) * net->sizes[l + 1]);
    return whole_cache_lines(largest);
}

size_t mlp_scratch_values(const Mlp *net) { return 3 * largest_matrix(net); }

/* Multiplies a hidden layer's values, or their gradient, by dropout's factors. */
BASELINE static void drop_out(const Mlp *net, const Layer *layer, float *restrict values) {
    for (size_t row = 0; net->dropout && row < net->rows; row++, values += layer->out) {
        const float *factors = net->dropout + row * net->stride + layer->first_unit;
        for (size_t i = 0; i < layer->out; i++) values[i] *= factors[i];
    }
}

static LayerNorm layer_norm_of(const Mlp *net, const Layer *layer, const float *flat,
                               const float *saved) {
    return (LayerNorm){net->rows, layer->out, saved + layer->before_norm, flat + layer->gain, true};
}

static BatchNorm batch_norm_of(const Mlp *net, const Layer *layer, const float *flat,
                               const float *saved) {
    return (BatchNorm){net->rows, layer->out, net->batches, net->workers,
                       saved + layer->before_norm, flat + layer->gain,
                       net->moments + layer->first_unit, net->stride,
                       net->norm == RUNNING_BATCH_NORM};
}

static void norm_forward(const Mlp *net, const Layer *layer, const float *flat, float *saved,
                         float *scratch) {
    const float *bias = flat + layer->norm_bias;
    drop_out(net, layer, saved + layer->before_norm);
    if (net->norm == LAYER_NORM) {
        LayerNorm norm = layer_norm_of(net, layer, flat, saved);
        layer_norm_forward(&norm, bias, LAYER_NORM_EPS, saved + layer->output,
                           saved + layer->statistics);
    } else {
        BatchNorm norm = batch_norm_of(net, layer, flat, saved);
        batch_norm_forward(&norm, bias, saved + layer->output, scratch);
    }
}

/* Turns `delta` from the gradient of the norm's outputs into that of the product's. */
static void norm_backward(const Mlp *net, const Layer *layer, const float *flat, const float *saved,
                          float *delta, float *d_flat, float *scratch) {
    float *d_gain = d_flat ? d_flat + layer->gain : NULL;
    float *d_bias = d_flat ? d_flat + layer->norm_bias : NULL;
    if (net->norm == LAYER_NORM) {
        LayerNorm norm = layer_norm_of(net, layer, flat, saved);
        layer_norm_backward(&norm, saved + layer->statistics, delta, delta, d_gain, d_bias);
    } else {
        BatchNorm norm = batch_norm_of(net, layer, flat, saved);
        batch_norm_backward(&norm, delta, delta, d_gain, d_bias, scratch);
    }
    drop_out(net, layer, delta);
}

void mlp_forward(const Mlp *net, const float *flat, const float *x, float *saved, float *y,
                 float *scratch) {
    for (size_t l = 0; l < net->layers; l++) {
        const Layer layer = layer_of(net, l);
        Product product = {net->rows, layer.in, layer.out, x, flat + layer.weights,
                           layer.is_last ? y : saved + layer.before_norm,
                           layer.has_bias ? flat + layer.bias : NULL,
                           .rectify = !layer.is_last && !layer.has_norm};
        if (layer.is_last && layer.out <= NARROW) {
            transpose(product.b, layer.in, layer.out, scratch);
            product.b = scratch;
            multiply_narrow(&product);
        } else {
            layer.multiply(&product);
        }
        if (layer.has_norm) norm_forward(net, &layer, flat, saved, scratch);
        x = saved + layer.output;
    }
}

/* The gradient of a layer's weights and bias, from that of its product's outputs, `delta`. */
static void find_parameter_gradient(const Mlp *net, const Layer *layer, const float *input,
                                    const float *delta, float *d_flat, float *turned, float *spare) {
    const size_t rows = net->rows, in = layer->in, out = layer->out;
    if (layer->is_last && out <= 2 * NARROW) { /* as rows, few outputs leave no lane empty */
        transpose(delta, rows, out, turned);
        layer->multiply(&(Product){out, rows, in, turned, input, .c = spare});
        transpose(spare, out, in, d_flat + layer->weights);
    } else {
        transpose(input, rows, in, turned);
        layer->multiply(&(Product){in, rows, out, turned, delta, .c = d_flat + layer->weights});
    }
    if (layer->has_bias) sum_rows(delta, rows, out, d_flat + layer->bias);
}

BASELINE void mlp_backward(const Mlp *net, const float *flat, const float *x, const float *saved,
                       const float *d_y, float *d_flat, size_t varying, float *d_x, float *scratch) {
    const size_t rows = net->rows, size = largest_matrix(net);
    float *turned = scratch, *spare = scratch + size, *used = scratch + 2 * size;
    const float *delta = d_y; /* the gradient of the outputs of the layer's product */

    for (size_t l = net->layers - 1; l > 0; l--) {
        const Layer layer = layer_of(net, l), below = layer_of(net, l - 1);
        const float *input = saved + below.output;
        if (d_flat) find_parameter_gradient(net, &layer, input, delta, d_flat, turned, spare);
        transpose(flat + layer.weights, layer.in, layer.out, turned);
        layer.multiply(&(Product){rows, layer.out, layer.in, delta, turned, spare, .gate = input});
        if (below.has_norm) norm_backward(net, &below, flat, saved, spare, d_flat, turned);
        float *filled = spare;
        spare = used;
        delta = used = filled;
    }

    const Layer first = layer_of(net, 0);
    if (d_flat) find_parameter_gradient(net, &first, x, delta, d_flat, turned, spare);
    if (!d_x) return;
    const float *weights = flat + (first.in - varying) * first.out;
    if (varying <= NARROW) {
        multiply_narrow(&(Product){rows, first.out, varying, delta, weights, .c = spare});
    } else {
        transpose(weights, varying, first.out, turned);
        first.multiply(&(Product){rows, first.out, varying, delta, turned, .c = spare});
    }
    for (size_t i = 0; i < rows * varying; i++) d_x[i] += spare[i];
}

BASELINE void mlp_unit_weights(const Mlp *net, float *restrict flat, float *restrict factors) {
    for (size_t l = 0; l < net->layers; l++) {
        const Layer layer = layer_of(net, l);
        const size_t in = layer.in, out = layer.out;
        float *weights = flat + layer.weights;
        for (size_t j = 0; j < out; j++) factors[j] = 0;
        for (size_t i = 0; i < in; i++)
            for (size_t j = 0; j < out; j++) factors[j] += weights[i * out + j] * weights[i * out + j];
        for (size_t j = 0; j < out; j++) factors[j] = 1 / MAX(sqrtf(factors[j]), 1e-12f);
        for (size_t i = 0; i < in; i++)
            for (size_t j = 0; j < out; j++) weights[i * out + j] *= factors[j];
    }
}
