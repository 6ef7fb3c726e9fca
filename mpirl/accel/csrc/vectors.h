/* Vectors of LANES values, which may lie anywhere in an array of floats. */
#include "kernels.h"

#if IS_X86
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if LANES == BASELINE_LANES
BASELINE INLINE Floats at(const float *values, size_t index) {
    return *(const Floats *)(values + index);
}

#if IS_X86
BASELINE INLINE float sum_of_lanes(Floats lanes) {
    __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

/* A NaN in b is kept. */
BASELINE INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
INLINE float sum_of_lanes(Floats lanes) { return vaddvq_f32(lanes); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
#endif

BASELINE INLINE float sum_of_four(const Floats *sums) {
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}
#endif
