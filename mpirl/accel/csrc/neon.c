#include "kernels.h"

#if !IS_X86
#define MULTIPLY multiply_neon
#define TARGET
#define LANES 4
#define PER_WORD 1
#include "vectors.h"

INLINE uint64_t nonzero_lanes(Words words) {
    return vaddvq_u32(vtstq_u32(words, words) & (uint32x4_t){1, 2, 4, 8});
}

INLINE Floats multiply_add(Floats sums, uint32_t factor, Words b) {
    return vfmaq_f32(sums, (float32x4_t)vdupq_n_u32(factor), (float32x4_t)b);
}

#include "product.h"
#endif
