/* Vectors of LANES values, which may lie anywhere in an array of floats. */
#include <immintrin.h>

#include "kernels.h"

typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
