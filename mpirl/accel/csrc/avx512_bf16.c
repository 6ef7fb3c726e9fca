#include "kernels.h"

#if COMPILER_HAS_BF16
#define MULTIPLY multiply_avx512_bf16
#define TARGET __attribute__((target(AVX512_BF16)))
#define LANES 16
#define PER_WORD 2
#include "vectors.h"

TARGET INLINE uint64_t nonzero_lanes(Words words) {
    return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
}

TARGET INLINE Floats multiply_add(Floats sums, uint32_t factor, Words b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(factor), (__m512bh)b);
}

/* The 32 values in order, rounded to bfloat16. */
TARGET INLINE Words pair_neighbours(Floats first, Floats second) {
    return (Words)_mm512_cvtne2ps_pbh(second, first);
}

/* Word i holds even[i] and odd[i]. */
TARGET INLINE Words pair_lanes(Floats even, Floats odd) {
    Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Words order = lane | (lane + LANES) << 16;
    return (Words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(even, odd));
}

#include "product.h"
#endif
