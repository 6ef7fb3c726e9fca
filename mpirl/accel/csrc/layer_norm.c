/* Layer normalization over the last axis (Ba et al. 2016), with a gain and a bias. */
#include <math.h>
#include <string.h>

#define LANES BASELINE_LANES
#include "vectors.h"

enum { BLOCK = 4 * LANES }; /* four independent sums hide the latency of an addition */

BASELINE void layer_norm_forward(const LayerNorm *n, const float *bias, float eps, float *restrict y,
                             float *statistics) {
    const size_t width = n->width, whole = width / BLOCK * BLOCK;
    const float floor = n->rectify ? 0 : -INFINITY, *gain = n->gain;
    for (size_t row = 0; row < n->rows; row++, y += width) {
        const float *x = n->x + row * width;
        Floats sums[4] = {0}, squares[4] = {0};
        for (size_t i = 0; i < whole; i += BLOCK)
            for (size_t v = 0; v < 4; v++) sums[v] += at(x, i + v * LANES);
        float sum = sum_of_four(sums);
        for (size_t i = whole; i < width; i++) sum += x[i];
        const float mean = sum / width;

        /* A second pass, since the mean of the squares loses the variance of values far from 0. */
        for (size_t i = 0; i < whole; i += BLOCK)
            for (size_t v = 0; v < 4; v++) {
                Floats centred = at(x, i + v * LANES) - mean;
                squares[v] += centred * centred;
            }
        float square_sum = sum_of_four(squares);
        for (size_t i = whole; i < width; i++) square_sum += (x[i] - mean) * (x[i] - mean);
        const float inverse_std = 1 / sqrtf(square_sum / width + eps);

        for (size_t i = 0; i < width; i++) {
            const float value = (x[i] - mean) * inverse_std * gain[i] + bias[i];
            y[i] = value < floor ? floor : value; /* keeps a NaN */
        }
        statistics[2 * row] = mean;
        statistics[2 * row + 1] = inverse_std;
    }
}

BASELINE void layer_norm_backward(const LayerNorm *n, const float *statistics, const float *d_y,
                              float *d_x, float *restrict d_gain, float *restrict d_bias) {
    const size_t width = n->width, whole = width / BLOCK * BLOCK;
    const float *gain = n->gain;
    if (d_gain) {
        memset(d_gain, 0, width * sizeof *d_gain);
        memset(d_bias, 0, width * sizeof *d_bias);
    }
    for (size_t row = 0; row < n->rows; row++, d_y += width, d_x += width) {
        const float *x = n->x + row * width;
        const float mean = statistics[2 * row], inverse_std = statistics[2 * row + 1];

        /* With z the normalized input: d_x = (d_z - mean(d_z) - z mean(d_z z)) / std. */
        Floats sums[4] = {0}, products[4] = {0};
        for (size_t i = 0; i < whole; i += BLOCK)
            for (size_t v = 0; v < 4; v++) {
                Floats d_z = at(d_y, i + v * LANES) * at(gain, i + v * LANES);
                sums[v] += d_z;
                products[v] += d_z * (at(x, i + v * LANES) - mean);
            }
        float sum = sum_of_four(sums), product = sum_of_four(products);
        for (size_t i = whole; i < width; i++) {
            sum += d_y[i] * gain[i];
            product += d_y[i] * gain[i] * (x[i] - mean);
        }
        const float mean_d_z = sum / width, mean_product = product * inverse_std / width;

        for (size_t i = 0; d_gain && i < width; i++) {
            d_gain[i] += d_y[i] * ((x[i] - mean) * inverse_std);
            d_bias[i] += d_y[i];
        }
#pragma GCC ivdep
        for (size_t i = 0; i < width; i++) {
            const float z = (x[i] - mean) * inverse_std;
            d_x[i] = (d_y[i] * gain[i] - mean_d_z - z * mean_product) * inverse_std;
        }
    }
}
