/* Transposes, sums of rows, and the products that are too narrow for product.h. */
#include <string.h>

#define LANES BASELINE_LANES
#include "vectors.h"

#if IS_X86
BASELINE INLINE void transpose_8x8(const float *from, size_t from_stride, float *to,
                                   size_t to_stride) {
    for (size_t half = 0; half < 8; half += 4) {
        __m256 r[4];
        for (size_t i = 0; i < 4; i++) {
            const float *upper = from + i * from_stride + half, *lower = upper + 4 * from_stride;
            r[i] = _mm256_castps128_ps256(_mm_loadu_ps(upper));
            r[i] = _mm256_insertf128_ps(r[i], _mm_loadu_ps(lower), 1);
        }
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(c, d, 0xEE));
    }
}
#else
INLINE void transpose_8x8(const float *from, size_t from_stride, float *to, size_t to_stride) {
    for (size_t top = 0; top < 8; top += 4)
        for (size_t left = 0; left < 8; left += 4) {
            Floats r[4];
            for (size_t i = 0; i < 4; i++) r[i] = at(from, (top + i) * from_stride + left);
            float32x4x2_t even = vzipq_f32(r[0], r[2]), odd = vzipq_f32(r[1], r[3]);
            for (size_t pair = 0; pair < 2; pair++) {
                float32x4x2_t columns = vzipq_f32(even.val[pair], odd.val[pair]);
                for (size_t i = 0; i < 2; i++)
                    vst1q_f32(to + (left + 2 * pair + i) * to_stride + top, columns.val[i]);
            }
        }
}
#endif

BASELINE void transpose(const float *from, size_t rows, size_t columns, float *to) {
    const size_t tall = rows / 16 * 16, wide = columns / 8 * 8;
    for (size_t i = 0; i < tall; i += 16) /* so that whole cache lines are written */
        for (size_t j = 0; j < wide; j += 8) {
            /* The CPU does not foresee this order. Fetch the next 16 rows, a piece at a time. */
            for (size_t line = j; line < j + 8; line++)
                __builtin_prefetch(from + (i + 16) * columns + line * 16, 0, 2);
            for (size_t top = i; top < i + 16; top += 8)
                transpose_8x8(from + top * columns + j, columns, to + j * rows + top, rows);
        }
    for (size_t j = 0; j < columns; j++)
        for (size_t i = j < wide ? tall : 0; i < rows; i++) to[j * rows + i] = from[i * columns + j];
}

BASELINE void sum_rows(const float *matrix, size_t rows, size_t columns, float *restrict sums) {
    memset(sums, 0, columns * sizeof *sums);
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0; j < columns; j++) sums[j] += matrix[i * columns + j];
}

/* A critic's last layer has one column. */
BASELINE static void multiply_column(const Product *p) {
    for (size_t row = 0; row < p->rows; row++) {
        const float *a = p->a + row * p->depth;
        Floats sums[4] = {0};
        size_t k = 0;
        for (; k + 4 * LANES <= p->depth; k += 4 * LANES)
            for (size_t v = 0; v < 4; v++) sums[v] += at(a, k + v * LANES) * at(p->b, k + v * LANES);
        float sum = sum_of_four(sums) + (p->bias ? *p->bias : 0);
        for (; k < p->depth; k++) sum += a[k] * p->b[k];
        p->c[row] = sum;
    }
}

BASELINE void multiply_narrow(const Product *p) {
    enum { GROUP = 6 }; /* columns that share the loads of a */
    const size_t depth = p->depth, whole = depth / LANES * LANES, columns = p->columns;
    if (columns == 1) return multiply_column(p);
    for (size_t first = 0; first < columns; first += GROUP) {
        const float *b[GROUP];
        for (size_t j = 0; j < GROUP; j++) b[j] = p->b + MIN(first + j, columns - 1) * depth;
        for (size_t row = 0; row < p->rows; row++) {
            const float *a = p->a + row * depth;
            Floats sums[GROUP] = {0};
            for (size_t k = 0; k < whole; k += LANES)
                for (size_t j = 0; j < GROUP; j++) sums[j] += at(a, k) * at(b[j], k);
#pragma GCC unroll 6
            for (size_t j = 0; j < GROUP; j++) {
                if (first + j == columns) break;
                float sum = sum_of_lanes(sums[j]) + (p->bias ? p->bias[first + j] : 0);
                for (size_t k = whole; k < depth; k++) sum += a[k] * b[j][k];
                p->c[row * columns + first + j] = sum;
            }
        }
    }
}
