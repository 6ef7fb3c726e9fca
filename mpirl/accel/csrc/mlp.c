/* The forward and backward pass of a ReLU network, laid out as in mlp.py. */
#include <string.h>

#define LANES 8
#include "vectors.h"

size_t mlp_parameters(const Mlp *net) {
    size_t count = 0;
    for (size_t l = 0; l < net->layers; l++) count += (net->sizes[l] + 1) * net->sizes[l + 1];
    return count;
}

size_t mlp_hidden_values(const Mlp *net) {
    size_t width = 0;
    for (size_t l = 1; l < net->layers; l++) width += net->sizes[l];
    return net->rows * width;
}

/* The largest of the weights and the activations, in whole cache lines. */
static size_t largest_matrix(const Mlp *net) {
    size_t largest = net->rows * net->sizes[0];
    for (size_t l = 0; l < net->layers; l++)
        largest = MAX(largest, MAX(net->rows, net->sizes[l]) * net->sizes[l + 1]);
    return (largest + 15) / 16 * 16;
}

size_t mlp_scratch_values(const Mlp *net) { return 3 * largest_matrix(net); }

AVX2 INLINE void transpose_8x8(const float *from, size_t from_stride, float *to, size_t to_stride) {
    for (size_t half = 0; half < 8; half += 4) {
        __m256 r[4];
        for (size_t i = 0; i < 4; i++) {
            const float *upper = from + i * from_stride + half, *lower = upper + 4 * from_stride;
            r[i] = _mm256_castps128_ps256(_mm_loadu_ps(upper));
            r[i] = _mm256_insertf128_ps(r[i], _mm_loadu_ps(lower), 1);
        }
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(c, d, 0xEE));
    }
}

AVX2 static void transpose(const float *from, size_t rows, size_t columns, float *to) {
    const size_t tall = rows / 16 * 16, wide = columns / 8 * 8;
    for (size_t i = 0; i < tall; i += 16) /* so that whole cache lines are written */
        for (size_t j = 0; j < wide; j += 8) {
            /* The CPU does not foresee this order. Fetch the next 16 rows, a piece at a time. */
            for (size_t line = j; line < j + 8; line++)
                __builtin_prefetch(from + (i + 16) * columns + line * 16, 0, 2);
            for (size_t top = i; top < i + 16; top += 8)
                transpose_8x8(from + top * columns + j, columns, to + j * rows + top, rows);
        }
    for (size_t j = 0; j < columns; j++)
        for (size_t i = j < wide ? tall : 0; i < rows; i++) to[j * rows + i] = from[i * columns + j];
}

AVX2 static void sum_rows(const float *matrix, size_t rows, size_t columns, float *restrict sums) {
    memset(sums, 0, columns * sizeof *sums);
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0; j < columns; j++) sums[j] += matrix[i * columns + j];
}

/* A critic's last layer: one column, which would fill one lane of a panel. */
AVX2 static void multiply_column(const Product *p) {
    for (size_t row = 0; row < p->rows; row++) {
        const float *a = p->a + row * p->depth;
        Floats sums[4] = {0};
        size_t k = 0;
        for (; k + 4 * LANES <= p->depth; k += 4 * LANES)
            for (size_t v = 0; v < 4; v++)
                sums[v] += ((const Floats *)(a + k))[v] * ((const Floats *)(p->b + k))[v];
        Floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        float sum = *p->bias;
        for (size_t lane = 0; lane < LANES; lane++) sum += lanes[lane];
        for (; k < p->depth; k++) sum += a[k] * p->b[k];
        p->c[row] = sum;
    }
}

static Multiply *multiply_of(const Mlp *net, size_t layer) {
    return layer == 0 || layer + 1 == net->layers ? net->outer : net->inner;
}

void mlp_forward(const Mlp *net, const float *flat, const float *x, float *hidden, float *y) {
    for (size_t l = 0; l < net->layers; l++) {
        const size_t in = net->sizes[l], out = net->sizes[l + 1];
        const bool last = l + 1 == net->layers;
        Product layer = {net->rows, in, out, x, flat, last ? y : hidden, flat + in * out, !last, NULL};
        (last && out == 1 ? multiply_column : multiply_of(net, l))(&layer);
        x = layer.c;
        flat += (in + 1) * out;
        if (!last) hidden += net->rows * out;
    }
}

AVX2 void mlp_backward(const Mlp *net, const float *flat, const float *x, const float *hidden,
                       const float *d_y, float *d_flat, float *d_x, float *scratch) {
    const size_t rows = net->rows, size = largest_matrix(net);
    float *turned = scratch, *spare = scratch + size, *used = scratch + 2 * size;
    size_t offset = mlp_parameters(net);
    hidden += mlp_hidden_values(net);
    const float *delta = d_y; /* the gradient of the layer's outputs, before the ReLU */

    for (size_t l = net->layers; l-- > 0;) {
        const size_t in = net->sizes[l], out = net->sizes[l + 1];
        const float *input = l ? hidden -= rows * in : x;
        Multiply *multiply = multiply_of(net, l);
        offset -= (in + 1) * out;
        if (d_flat) {
            float *d_weights = d_flat + offset;
            if (l + 1 == net->layers) { /* few outputs: as rows, they leave no lane empty */
                transpose(delta, rows, out, turned);
                multiply(&(Product){out, rows, in, turned, input, .c = spare});
                transpose(spare, out, in, d_weights);
            } else {
                transpose(input, rows, in, turned);
                multiply(&(Product){in, rows, out, turned, delta, .c = d_weights});
            }
            sum_rows(delta, rows, out, d_weights + in * out);
        }
        if (l == 0 && !d_x) return;
        transpose(flat + offset, in, out, turned);
        multiply(&(Product){rows, out, in, delta, turned, spare, .gate = l ? input : NULL});
        float *filled = spare;
        spare = used;
        delta = used = filled;
    }
    for (size_t i = 0; i < rows * net->sizes[0]; i++) d_x[i] += delta[i];
}
