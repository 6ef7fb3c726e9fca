/* The AVX-512 instructions that the kernels use, in plain C, so that any AVX2 machine tests them. */
#include <immintrin.h>
#include <stdint.h>

#define CPU_HAS(feature) 1
#define AVX512 "avx2,fma,bmi"
#define AVX512_BF16 AVX512

typedef union {
    __m512 ps;
    __m512i si;
    __m512bh bh;
    float f[16];
    uint32_t word[16];
    uint16_t half[32];
} Zmm;

static inline uint16_t narrow(uint32_t bits) {
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float widen(uint16_t half) {
    union { uint32_t bits; float value; } wide = {(uint32_t)half << 16};
    return wide.value;
}

#define EACH(count, result, statement) \
    ({ Zmm out = {0}; for (int i = 0; i < count; i++) statement; out.result; })

#define _mm512_set1_epi32(x) EACH(16, si, out.word[i] = (x))
#define _mm512_test_epi32_mask(x, y) ({ Zmm m = {.si = (x) & (y)}; \
    EACH(16, word[0], out.word[0] |= (m.word[i] != 0) << i); })
#define _mm512_fmadd_ps(x, y, z) ((x) * (y) + (z))
#define _mm512_dpbf16_ps(sums, x, y) ({ Zmm s_ = {.ps = sums}, x_ = {.bh = x}, y_ = {.bh = y}; \
    EACH(16, ps, out.f[i] = s_.f[i] + widen(x_.half[2 * i + 1]) * widen(y_.half[2 * i + 1]) \
                                    + widen(x_.half[2 * i]) * widen(y_.half[2 * i])); })
#define _mm512_cvtne2ps_pbh(high, low) ({ Zmm h_ = {.ps = high}, l_ = {.ps = low}; \
    EACH(32, bh, out.half[i] = narrow(i < 16 ? l_.word[i] : h_.word[i - 16])); })
#define _mm512_permutexvar_epi16(order, x) ({ Zmm o_ = {.si = order}, x_ = {.si = x}; \
    EACH(32, si, out.half[i] = x_.half[o_.half[i] % 32]); })
