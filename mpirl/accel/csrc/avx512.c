#include "kernels.h"

#if IS_X86
#define MULTIPLY multiply_avx512
#define TARGET __attribute__((target(AVX512)))
#define LANES 16
#define PER_WORD 1
#include "vectors.h"

TARGET INLINE uint64_t nonzero_lanes(Words words) {
    return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
}

TARGET INLINE Floats multiply_add(Floats sums, uint32_t factor, Words b) {
    return _mm512_fmadd_ps((__m512)_mm512_set1_epi32(factor), (__m512)b, sums);
}

#include "product.h"
#endif
