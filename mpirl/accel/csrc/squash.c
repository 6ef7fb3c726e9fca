/* A Gaussian squashed by tanh: a sample and its log-probability, as in actor_critic.py. */
#include <math.h>

#include "kernels.h"

static float clamped(const Squash *s, float log_std) {
    return log_std < s->low ? s->low : log_std > s->high ? s->high : log_std;
}

void squash_forward(const Squash *s, float *action, float *log_prob) {
    const size_t n = s->actions;
    const float constant = 0.5 * log(2 * M_PI) + 2 * M_LN2;
    for (size_t row = 0; row < s->rows; row++) {
        const float *mean = s->head + 2 * n * row, *noise = s->noise + n * row;
        float sum = 0;
        for (size_t i = 0; i < n; i++) {
            float log_std = clamped(s, mean[n + i]), u = mean[i] + expf(log_std) * noise[i];
            /* 1 - tanh(u)^2 = 4 e / (1 + e)^2, which stays exact where tanh rounds to 1. */
            float e = expf(-2 * fabsf(u));
            action[n * row + i] = copysignf((1 - e) / (1 + e), u);
            sum += 2 * (fabsf(u) + logf(1 + e)) - 0.5f * noise[i] * noise[i] - log_std - constant;
        }
        log_prob[row] = sum;
    }
}

void squash_backward(const Squash *s, const float *action, const float *d_action,
                     const float *d_log_prob, float *d_head) {
    const size_t n = s->actions;
    for (size_t row = 0; row < s->rows; row++) {
        for (size_t i = 0; i < n; i++) {
            const size_t at = n * row + i, mean = 2 * n * row + i;
            float a = action[at], log_std = s->head[mean + n];
            float d_mean = d_action[at] * (1 - a * a) + 2 * d_log_prob[row] * a;
            d_head[mean] = d_mean;
            d_head[mean + n] = log_std == clamped(s, log_std)
                                   ? d_mean * expf(log_std) * s->noise[at] - d_log_prob[row]
                                   : 0;
        }
    }
}
