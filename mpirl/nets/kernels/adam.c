/* Adam (Kingma and Ba 2015) in one pass over the flat vectors. */
#include <math.h>

#include "kernels.h"

AVX2 void adam_step(const Adam *adam, size_t count, float *restrict weights,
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
