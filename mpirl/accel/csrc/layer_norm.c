/* Layer normalization over the last axis (Ba et al. 2016), with a gain and a bias. */
#include <math.h>
#include <string.h>

#define LANES 8
#include "vectors.h"

AVX2 INLINE float sum_of_lanes(Floats lanes) {
    return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
           ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

AVX2 INLINE Floats at(const float *values, size_t index) { return *(const Floats *)(values + index); }

AVX2 void layer_norm_forward(const LayerNorm *n, const float *bias, float eps, float *restrict y,
                             float *statistics) {
    const size_t width = n->width, whole = width / LANES * LANES;
    for (size_t row = 0; row < n->rows; row++, y += width) {
        const float *x = n->x + row * width;
        Floats sums = {0}, squares = {0};
        for (size_t i = 0; i < whole; i += LANES) sums += at(x, i);
        float sum = sum_of_lanes(sums);
        for (size_t i = whole; i < width; i++) sum += x[i];
        const float mean = sum / width;

        /* A second pass, since the mean of the squares loses the variance of values far from 0. */
        for (size_t i = 0; i < whole; i += LANES) squares += (at(x, i) - mean) * (at(x, i) - mean);
        float square_sum = sum_of_lanes(squares);
        for (size_t i = whole; i < width; i++) square_sum += (x[i] - mean) * (x[i] - mean);
        const float inverse_std = 1 / sqrtf(square_sum / width + eps);

        for (size_t i = 0; i < width; i++) y[i] = (x[i] - mean) * inverse_std * n->gain[i] + bias[i];
        statistics[2 * row] = mean;
        statistics[2 * row + 1] = inverse_std;
    }
}

AVX2 void layer_norm_backward(const LayerNorm *n, const float *statistics, const float *d_y,
                              float *restrict d_x, float *restrict d_gain, float *restrict d_bias) {
    const size_t width = n->width, whole = width / LANES * LANES;
    memset(d_gain, 0, width * sizeof *d_gain);
    memset(d_bias, 0, width * sizeof *d_bias);
    for (size_t row = 0; row < n->rows; row++, d_y += width, d_x += width) {
        const float *x = n->x + row * width;
        const float mean = statistics[2 * row], inverse_std = statistics[2 * row + 1];

        /* With z the normalized input: d_x = (d_z - mean(d_z) - z mean(d_z z)) / std. */
        Floats sums = {0}, products = {0};
        for (size_t i = 0; i < whole; i += LANES) {
            Floats d_z = at(d_y, i) * at(n->gain, i);
            sums += d_z;
            products += d_z * (at(x, i) - mean);
        }
        float sum = sum_of_lanes(sums), product = sum_of_lanes(products);
        for (size_t i = whole; i < width; i++) {
            sum += d_y[i] * n->gain[i];
            product += d_y[i] * n->gain[i] * (x[i] - mean);
        }
        const float mean_d_z = sum / width, mean_product = product * inverse_std / width;

        for (size_t i = 0; i < width; i++) {
            const float z = (x[i] - mean) * inverse_std;
            d_x[i] = (d_y[i] * n->gain[i] - mean_d_z - z * mean_product) * inverse_std;
            d_gain[i] += d_y[i] * z;
            d_bias[i] += d_y[i];
        }
    }
}
