#include "kernels.h"

#if IS_X86
#define MULTIPLY multiply_avx2
#define TARGET BASELINE
#define LANES 8
#define PER_WORD 1
#include "vectors.h"

TARGET INLINE uint64_t nonzero_lanes(Words words) {
    return _mm256_movemask_ps((__m256)(words != 0));
}

TARGET INLINE Floats multiply_add(Floats sums, uint32_t factor, Words b) {
    return _mm256_fmadd_ps((__m256)_mm256_set1_epi32(factor), (__m256)b, sums);
}

#include "product.h"
#endif
