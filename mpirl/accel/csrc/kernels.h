/* What the C files share. Every matrix is float32, row-major and without gaps. */
#ifndef MPIRL_KERNELS_H
#define MPIRL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Instructions are enabled by function, not by flag, so that one build loads on every x86-64. */
#define AVX2 __attribute__((target("avx2,fma,bmi")))
#ifndef CPU_HAS /* the tests emulate AVX-512 where the CPU lacks it */
#define CPU_HAS __builtin_cpu_supports
#define AVX512 "avx2,fma,bmi,avx512f,avx512bw,avx512dq"
#define AVX512_BF16 AVX512 ",avx512bf16"
#endif
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define COMPILER_HAS_BF16 (__GNUC__ >= 11 || __clang_major__ >= 11)

/* c = a b + bias, then rectified or gated. */
typedef struct {
    size_t rows, depth, columns;
    const float *a;    /* [rows, depth]; its zeros cost nothing */
    const float *b;    /* [depth, columns] */
    float *c;          /* [rows, columns] */
    const float *bias; /* [columns], or NULL */
    bool rectify;
    const float *gate; /* [rows, columns], or NULL: c is 0 wherever this is */
} Product;

typedef void Multiply(const Product *);
Multiply multiply_avx2, multiply_avx512, multiply_avx512_bf16;

#define MAX_LAYERS 64

/* One member of a stack, applied to `rows` inputs. */
typedef struct {
    size_t rows, layers, sizes[MAX_LAYERS + 1];
    Multiply *outer, *inner; /* for the first and last layer, and for those between */
} Mlp;

size_t mlp_parameters(const Mlp *);
size_t mlp_hidden_values(const Mlp *);
size_t mlp_scratch_values(const Mlp *);
void mlp_forward(const Mlp *, const float *flat, const float *x, float *hidden, float *y);
/* Overwrites d_flat and adds to d_x. Either may be NULL. */
void mlp_backward(const Mlp *, const float *flat, const float *x, const float *hidden,
                  const float *d_y, float *d_flat, float *d_x, float *scratch);

typedef struct {
    double lr, beta1, beta2, eps, weight_decay, step;
} Adam;

void adam_step(const Adam *, size_t count, float *weights, const float *gradient, float *mean,
               float *mean_square);
double square_sum(size_t count, const float *values);

typedef struct {
    size_t rows, actions;
    float low, high;    /* the limits of a log deviation */
    const float *head;  /* [rows, 2 * actions]: the means, then the log deviations */
    const float *noise; /* [rows, actions] */
} Squash;

void squash_forward(const Squash *, float *action, float *log_prob);
void squash_backward(const Squash *, const float *action, const float *d_action,
                     const float *d_log_prob, float *d_head);

typedef struct {
    size_t rows, width;
    const float *x;    /* [rows, width] */
    const float *gain; /* [width] */
} LayerNorm;

/* `statistics` is [rows, 2]: each row's mean, and the inverse of its standard deviation. */
void layer_norm_forward(const LayerNorm *, const float *bias, float eps, float *y, float *statistics);
void layer_norm_backward(const LayerNorm *, const float *statistics, const float *d_y, float *d_x,
                         float *d_gain, float *d_bias);

#endif
