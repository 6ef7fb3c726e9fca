/* What the C files share. Every matrix is float32, row-major and without gaps. */
#ifndef MPIRL_KERNELS_H
#define MPIRL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* BASELINE marks a function that needs the least instructions on which the kernels run: AVX2 or
 * NEON. They are enabled by function, not by flag, so that one build loads on every x86-64. */
#if defined(__x86_64__)
#define IS_X86 1
#define BASELINE __attribute__((target("avx2,fma,bmi")))
#define BASELINE_LANES 8
#elif defined(__aarch64__)
#define IS_X86 0
#define BASELINE
#define BASELINE_LANES 4
#else
#error "the kernels need x86-64 or 64-bit ARM; elsewhere torch does the work"
#endif
#ifndef CPU_HAS /* the tests emulate AVX-512 where the CPU lacks it */
#define CPU_HAS __builtin_cpu_supports
#define AVX512 "avx2,fma,bmi,avx512f,avx512bw,avx512dq"
#define AVX512_BF16 AVX512 ",avx512bf16"
#endif
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define COMPILER_HAS_BF16 (IS_X86 && (__GNUC__ >= 11 || __clang_major__ >= 11))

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
Multiply multiply_avx2, multiply_avx512, multiply_avx512_bf16, multiply_neon;
/* For so few columns that most lanes of a panel would be empty. It takes b transposed, and neither
 * rectifies nor gates. */
Multiply multiply_narrow;
#define NARROW 12

void transpose(const float *from, size_t rows, size_t columns, float *to);
void sum_rows(const float *matrix, size_t rows, size_t columns, float *sums);

#define MAX_LAYERS 64

/* What comes between a hidden layer's product and its ReLU. The order is that of mlp_pass.py. */
typedef enum { NO_NORM, LAYER_NORM, BATCH_NORM, RUNNING_BATCH_NORM, NORM_COUNT } Norm;

/* One member of an ensemble, applied to `rows` inputs. */
typedef struct {
    size_t rows, layers, sizes[MAX_LAYERS + 1];
    Multiply *outer, *inner; /* for the first and last layer, and for those between */
    Norm norm;
    /* A row of dropout's factors, or of a batch norm's moments, has a value for each hidden unit of
     * each member. These point to this member's first unit, and `stride` is the length of a row. */
    size_t stride;
    const float *dropout; /* [rows, stride], or NULL */
    float *moments;       /* [workers, 2, stride] */
    size_t batches, workers; /* as in BatchNorm */
} Mlp;

size_t mlp_parameters(const Mlp *);
size_t mlp_hidden_units(const Mlp *);
size_t mlp_saved_values(const Mlp *); /* that the forward pass leaves for the backward pass */
size_t mlp_scratch_values(const Mlp *);
void mlp_forward(const Mlp *, const float *flat, const float *x, float *saved, float *y,
                 float *scratch);
/* Overwrites d_flat, and adds to d_x, which is [rows, varying] and holds the gradient of the last
 * `varying` inputs. Either may be NULL. */
void mlp_backward(const Mlp *, const float *flat, const float *x, const float *saved,
                  const float *d_y, float *d_flat, size_t varying, float *d_x, float *scratch);
/* Divides the incoming weights of each unit by their length. */
void mlp_unit_weights(const Mlp *, float *flat, float *scratch);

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
    bool rectify;      /* whether the forward pass ends in a ReLU */
} LayerNorm;

/* `statistics` is [rows, 2]: each row's mean, and the inverse of its standard deviation. */
void layer_norm_forward(const LayerNorm *, const float *bias, float eps, float *y, float *statistics);
/* Here and for BatchNorm: d_x may be d_y, and d_gain and d_bias may both be NULL. */
void layer_norm_backward(const LayerNorm *, const float *statistics, const float *d_y, float *d_x,
                         float *d_gain, float *d_bias);

/* The rows are `batches` batches, one after the other, and each of those has an equal block of rows
 * from each of the `workers`. A worker's blocks are normalized together. */
typedef struct {
    size_t rows, width, batches, workers;
    const float *x;    /* [rows, width] */
    const float *gain; /* [width] */
    float *moments;    /* [workers, 2, stride]: the means, then the variances */
    size_t stride;
    bool is_given; /* whether the moments are constants, and not those of the rows */
} BatchNorm;

/* The forward pass ends in a ReLU. `scratch` holds 3 rows. */
void batch_norm_forward(const BatchNorm *, const float *bias, float *y, float *scratch);
void batch_norm_backward(const BatchNorm *, const float *d_y, float *d_x, float *d_gain,
                         float *d_bias, float *scratch);

#define MAX_ATOMS 1024

/* Distributions over `atoms` evenly spaced values, the first at `low`, given by their logits. */
typedef struct {
    size_t rows, atoms;
    float low, spacing;
    const float *logits; /* [rows, atoms] */
} Categorical;

/* Each result is [rows], and `slope` is its gradient in the logits, or NULL. */
void categorical_mean(const Categorical *, float *mean, float *slope);
void categorical_cross_entropy(const Categorical *, const float *target, float *loss, float *slope);
void categorical_project(const Categorical *, const float *shift, const float *scale,
                         float *projected);

#endif
