/* Batch normalization (Ioffe and Szegedy 2015), over the rows of each worker apart. */
#include <math.h>
#include <string.h>

#include "kernels.h"

#define EPS 1e-3f /* as in normalized_mlp.py */

static size_t rows_of_a_worker(const BatchNorm *n) { return n->rows / n->workers; }

/* Where a worker's row of this number begins. */
static size_t start_of(const BatchNorm *n, size_t worker, size_t number) {
    const size_t block = rows_of_a_worker(n) / n->batches, batch = number / block;
    return ((batch * n->workers + worker) * block + number % block) * n->width;
}

BASELINE static void find_moments(const BatchNorm *n, size_t worker, float *restrict mean,
                              float *restrict variance) {
    const size_t width = n->width, rows = rows_of_a_worker(n);
    for (size_t i = 0; i < width; i++) mean[i] = variance[i] = 0;
    for (size_t row = 0; row < rows; row++) {
        const float *x = n->x + start_of(n, worker, row);
        for (size_t i = 0; i < width; i++) mean[i] += x[i];
    }
    for (size_t i = 0; i < width; i++) mean[i] /= rows;
    for (size_t row = 0; row < rows; row++) {
        const float *x = n->x + start_of(n, worker, row);
        for (size_t i = 0; i < width; i++) variance[i] += (x[i] - mean[i]) * (x[i] - mean[i]);
    }
    for (size_t i = 0; i < width; i++) variance[i] /= rows;
}

BASELINE void batch_norm_forward(const BatchNorm *n, const float *bias, float *restrict y,
                             float *restrict factor) {
    const size_t width = n->width;
    for (size_t worker = 0; worker < n->workers; worker++) {
        float *mean = n->moments + 2 * worker * n->stride, *variance = mean + n->stride;
        if (!n->is_given) find_moments(n, worker, mean, variance);
        for (size_t i = 0; i < width; i++) factor[i] = n->gain[i] / sqrtf(variance[i] + EPS);
        for (size_t row = 0; row < rows_of_a_worker(n); row++) {
            const size_t start = start_of(n, worker, row);
            const float *x = n->x + start;
            for (size_t i = 0; i < width; i++) {
                const float value = (x[i] - mean[i]) * factor[i] + bias[i];
                y[start + i] = value < 0 ? 0 : value; /* keeps a NaN */
            }
        }
    }
}

BASELINE void batch_norm_backward(const BatchNorm *n, const float *d_y, float *d_x, float *d_gain,
                              float *d_bias, float *scratch) {
    const size_t width = n->width, rows = rows_of_a_worker(n);
    float *sum = scratch, *product = scratch + width, *factor = scratch + 2 * width;
    for (size_t i = 0; d_gain && i < width; i++) d_gain[i] = d_bias[i] = 0;
    for (size_t worker = 0; worker < n->workers; worker++) {
        const float *mean = n->moments + 2 * worker * n->stride, *variance = mean + n->stride;
        memset(scratch, 0, 2 * width * sizeof *scratch);
        for (size_t row = 0; row < rows && (d_gain || !n->is_given); row++) {
            const size_t start = start_of(n, worker, row);
            const float *x = n->x + start;
#pragma GCC ivdep
            for (size_t i = 0; i < width; i++) {
                sum[i] += d_y[start + i];
                product[i] += d_y[start + i] * (x[i] - mean[i]);
            }
        }

        /* With z the normalized input: d_x = (d_y - mean(d_y) - z mean(d_y z)) gain / std.
         * Given moments do not depend on x, so they lack both means. */
        const float share = n->is_given ? 0 : 1.0f / rows;
        for (size_t i = 0; i < width; i++) {
            const float inverse_std = 1 / sqrtf(variance[i] + EPS);
            if (d_gain) d_gain[i] += product[i] * inverse_std, d_bias[i] += sum[i];
            sum[i] *= share;
            product[i] *= share * inverse_std * inverse_std;
            factor[i] = n->gain[i] * inverse_std;
        }
        for (size_t row = 0; row < rows; row++) {
            const size_t start = start_of(n, worker, row);
            const float *x = n->x + start;
#pragma GCC ivdep
            for (size_t i = 0; i < width; i++)
                d_x[start + i] = (d_y[start + i] - sum[i] - (x[i] - mean[i]) * product[i]) * factor[i];
        }
    }
}
