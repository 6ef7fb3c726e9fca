/* Adam (Kingma and Ba 2015) in one pass over the flat vectors. */
#include <math.h>

#include "kernels.h"

BASELINE void adam_step(const Adam *adam, size_t count, float *restrict weights,
                    const float *restrict gradient, float *restrict mean,
                    float *restrict mean_square) {
    const float rate = adam->lr / (1 - pow(adam->beta1, adam->step));
    const float unbias = 1 / sqrt(1 - pow(adam->beta2, adam->step));
    const float share1 = 1 - adam->beta1, share2 = 1 - adam->beta2;
    const float decay = adam->weight_decay, eps = adam->eps;
    for (size_t i = 0; i < count; i++) {
        float g = gradient[i] + decay * weights[i];
        mean[i] += share1 * (g - mean[i]);
        mean_square[i] += share2 * (g * g - mean_square[i]);
        weights[i] -= rate * mean[i] / (sqrtf(mean_square[i]) * unbias + eps);
    }
}

BASELINE double square_sum(size_t count, const float *values) {
    enum { WIDTH = 32 }; /* independent sums, which the compiler keeps in vectors */
    float sums[WIDTH] = {0};
    double sum = 0;
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        for (size_t lane = 0; lane < WIDTH; lane++) sums[lane] += values[i + lane] * values[i + lane];
    for (; i < count; i++) sum += values[i] * values[i];
    for (size_t lane = 0; lane < WIDTH; lane++) sum += sums[lane];
    return sum;
}
