/* A critic's distribution over returns (Bellemare et al. 2017), as in nets/support.py. */
#include <math.h>
#include <string.h>

#define LANES BASELINE_LANES
#include "vectors.h"

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. The series in r is exact to a float's last bit. */
BASELINE INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the lowest bits */
    x = larger((Floats){0} - 80, x); /* 2^n must be a normal float */
    const Floats rounded = x * (float)M_LOG2E + rounder, n = rounded - rounder;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    Floats series = 1.0f / 120 + r * (1.0f / 720);
    series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * series))));
    return series * (Floats)(((Words)rounded + 127) << 23);
}

/* Writes a row's probabilities, and after them negligible ones to fill the last vector. Returns the
 * log of the sum of the logits' exponentials. */
BASELINE static float softmax(const Categorical *c, size_t row, float *restrict p) {
    const size_t atoms = c->atoms;
    *(Floats *)(p + (atoms - 1) / LANES * LANES) = (Floats){0} - INFINITY;
    memcpy(p, c->logits + row * atoms, atoms * sizeof *p);
    Floats tops = at(p, 0), sums = {0};
    for (size_t i = LANES; i < atoms; i += LANES) tops = larger(tops, at(p, i));
    float top = tops[0];
    for (size_t lane = 1; lane < LANES; lane++) top = MAX(top, tops[lane]);
    for (size_t i = 0; i < atoms; i += LANES) sums += *(Floats *)(p + i) = exponential(at(p, i) - top);
    const float sum = sum_of_lanes(sums), inverse = 1 / sum;
    for (size_t i = 0; i < atoms; i += LANES) *(Floats *)(p + i) *= inverse;
    return top + logf(sum);
}

BASELINE static void list_atoms(const Categorical *c, float *values) {
    for (int i = 0; i < (int)c->atoms; i++) values[i] = c->low + i * c->spacing;
}

BASELINE INLINE float dot(const float *a, const float *b, size_t count) {
    Floats sums = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) sums += at(a, i) * at(b, i);
    float sum = sum_of_lanes(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

BASELINE void categorical_mean(const Categorical *c, float *restrict mean, float *restrict slope) {
    _Alignas(32) float p[MAX_ATOMS], z[MAX_ATOMS];
    const size_t atoms = c->atoms;
    list_atoms(c, z);
    for (size_t row = 0; row < c->rows; row++) {
        softmax(c, row, p);
        mean[row] = dot(p, z, atoms);
        for (size_t i = 0; slope && i < atoms; i++) slope[row * atoms + i] = p[i] * (z[i] - mean[row]);
    }
}

BASELINE void categorical_cross_entropy(const Categorical *c, const float *target, float *restrict loss,
                                    float *restrict slope) {
    _Alignas(32) float p[MAX_ATOMS], ones[MAX_ATOMS];
    const size_t atoms = c->atoms;
    for (size_t i = 0; i < atoms; i++) ones[i] = 1;
    for (size_t row = 0; row < c->rows; row++, target += atoms) {
        const float mass = dot(target, ones, atoms);
        loss[row] = mass * softmax(c, row, p) - dot(target, c->logits + row * atoms, atoms);
        for (size_t i = 0; slope && i < atoms; i++) slope[row * atoms + i] = mass * p[i] - target[i];
    }
}

BASELINE void categorical_project(const Categorical *c, const float *shift, const float *scale,
                              float *restrict projected) {
    /* What goes to the atom above is kept apart, so that no sum waits for the one before it. */
    _Alignas(32) float p[MAX_ATOMS], z[MAX_ATOMS], raised[MAX_ATOMS], to_above[MAX_ATOMS];
    _Alignas(32) int below[MAX_ATOMS];
    const size_t atoms = c->atoms;
    const float last = atoms - 1, low = c->low, spacing = c->spacing;
    list_atoms(c, z);
    for (size_t row = 0; row < c->rows; row++, projected += atoms) {
        softmax(c, row, p);
        const float start = (shift[row] - low) / spacing, step = scale[row] / spacing;
        for (size_t i = 0; i < atoms; i++) {
            float place = start + step * z[i];
            place = place > 0 ? place : 0; /* also for a NaN, which must not become an index */
            place = place < last ? place : last;
            below[i] = (int)place;
            raised[i] = p[i] * (place - below[i]);
            projected[i] = to_above[i] = 0;
        }
        for (size_t i = 0; i < atoms; i++) {
            projected[below[i]] += p[i] - raised[i];
            to_above[below[i]] += raised[i];
        }
        for (size_t i = 1; i < atoms; i++) projected[i] += to_above[i - 1];
        if (isnan(start + step)) projected[0] = NAN;
    }
}
