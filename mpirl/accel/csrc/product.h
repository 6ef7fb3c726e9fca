/* The matrix product, written once for every instruction set.
 *
 * Most outputs of a ReLU layer are zero, and so are the gradients that come back through it. So a
 * row of c is the sum of only those rows of b whose factor in a is not zero. A panel of b is copied
 * to where it fits the first-level cache, a row's sums stay in registers, and a bit mask leads from
 * one factor to the next.
 *
 * The unit is a 32-bit word: a float, or two bfloat16 that are neighbours along the depth.
 * The including file defines MULTIPLY, TARGET, LANES, PER_WORD, nonzero_lanes and multiply_add,
 * and for bfloat16, pair_lanes and pair_neighbours.
 */
#include <string.h>

enum {
    VECTORS = 8, /* enough independent sums to hide the latency of a multiply-add */
    PANEL_COLUMNS = VECTORS * LANES,
    PANEL_WORDS = 64, /* the bits of a mask */
    PANEL_DEPTH = PANEL_WORDS * PER_WORD,
    BLOCK_ROWS = 256,
    FEW_ROWS = 4, /* too few to repay the copy of a panel */
};

/* A panel's depth of one row of a. */
typedef struct {
    const Word *words;
    uint64_t nonzero;
} Factors;

/* The `count` floats at `from`, and zeros for the rest. */
TARGET INLINE Floats load(const float *from, ptrdiff_t count) {
    if (count >= LANES) return *(const Floats *)from;
    Floats part = {0};
    for (ptrdiff_t lane = 0; lane < count; lane++) part[lane] = from[lane];
    return part;
}

TARGET INLINE void store(float *to, Floats values, ptrdiff_t count) {
    if (count >= LANES) *(Floats *)to = values;
    else for (ptrdiff_t lane = 0; lane < count; lane++) to[lane] = values[lane];
}

/* Into the first-level cache, or for `later` the second. Any address will do. */
TARGET INLINE void prefetch(const float *from, int vectors, bool later) {
#pragma GCC unroll 8
    for (int i = 0; i < vectors * LANES; i += 16) {
        if (later) __builtin_prefetch(from + i, 0, 2);
        else __builtin_prefetch(from + i);
    }
}

/* `room` takes the words if they are not a's own floats. */
TARGET INLINE void find_factors(Factors *factors, const float *a, ptrdiff_t depth, Words *room) {
    *factors = (Factors){.words = PER_WORD == 1 ? (const Word *)a : (const Word *)room};
    for (ptrdiff_t word = 0, k = 0; k < depth; word += LANES, k += LANES * PER_WORD) {
        Words words = (Words)load(a + k, depth - k);
#if PER_WORD == 2
        words = pair_neighbours((Floats)words, load(a + k + LANES, depth - k - LANES));
        room[word / LANES] = words;
#endif
        factors->nonzero |= nonzero_lanes(words) << word;
    }
}

TARGET INLINE void pack_panel(Words *panel, const float *b, size_t stride, size_t depth,
                              ptrdiff_t width, int vectors) {
    for (size_t k = 0; k < depth; k += PER_WORD, b += PER_WORD * stride) {
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) {
            Floats values = load(b + v * LANES, width - v * LANES);
#if PER_WORD == 2
            ptrdiff_t below = k + 1 < depth ? width - v * LANES : 0;
            *panel++ = pair_lanes(values, load(b + stride + v * LANES, below));
#else
            *panel++ = (Words)values;
#endif
        }
    }
}

TARGET INLINE void accumulate(Floats *sums, const Factors *factors, const Word *panel,
                              size_t stride, int vectors) {
    for (uint64_t left = factors->nonzero; left; left &= left - 1) {
        size_t k = __builtin_ctzll(left);
        const Words *b = (const Words *)(panel + k * stride);
        __asm__("" : "+r"(b)); /* one address, not one for each vector */
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) sums[v] = multiply_add(sums[v], factors->words[k], b[v]);
    }
}

/* Adds the depths from k on to `width` columns of c. */
TARGET INLINE void multiply_panel(const Product *p, const Factors *factors, Words *panel, size_t k,
                                  size_t column, ptrdiff_t width, int vectors) {
    const size_t rows = p->rows, stride = p->columns, depth = MIN(p->depth - k, PANEL_DEPTH);
    const bool last = k + depth == p->depth, rectify = last && p->rectify;
    const float *b = p->b + k * stride + column, *gate = last ? p->gate : NULL;
    static const float zeros[PANEL_COLUMNS];
    const float *bias = p->bias ? p->bias + column : zeros;
    const float *next_panel = column + width < stride ? b + width : p->b + (k + depth) * stride;
    float *c = p->c + column;

    const bool in_place = PER_WORD == 1 && rows <= FEW_ROWS && width == vectors * LANES;
    if (!in_place) pack_panel(panel, b, stride, depth, width, vectors);

    for (size_t row = 0; row < rows; row++, c += stride) {
        /* The sums leave time to fetch what the CPU does not foresee. */
        if (row < depth) prefetch(next_panel + row * stride, vectors, true);
        if (gate) prefetch(gate + row * stride + column, vectors, false);
        prefetch(c + stride, vectors, false);
        Floats sums[VECTORS];
        const float *start = k ? c : bias;
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) sums[v] = load(start + v * LANES, width - v * LANES);
        if (in_place) accumulate(sums, factors + row, (const Word *)b, stride, vectors);
        else accumulate(sums, factors + row, (const Word *)panel, vectors * LANES, vectors);
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) {
            Words kept = (Words)sums[v];
            if (rectify) kept &= ~(Words)(sums[v] <= 0); /* keeps a NaN, as torch does */
            if (gate) {
                const float *open = gate + row * stride + column + v * LANES;
                kept &= (Words)(load(open, width - v * LANES) != 0);
            }
            store(c + v * LANES, (Floats)kept, width - v * LANES);
        }
    }
}

TARGET static void multiply_block(const Product *p) {
    Factors factors[BLOCK_ROWS];
    _Alignas(64) Words room[BLOCK_ROWS][PANEL_WORDS / LANES], panel[PANEL_WORDS * VECTORS];
    for (size_t k = 0; k < p->depth; k += PANEL_DEPTH) {
        size_t depth = MIN(p->depth - k, PANEL_DEPTH);
        for (size_t row = 0; row < p->rows; row++)
            find_factors(factors + row, p->a + row * p->depth + k, depth, room[row]);
        /* Each call is compiled for its own constants. */
        size_t column = 0, half = PANEL_COLUMNS / 2;
        for (; column + PANEL_COLUMNS <= p->columns; column += PANEL_COLUMNS)
            multiply_panel(p, factors, panel, k, column, PANEL_COLUMNS, VECTORS);
        for (; column + half <= p->columns; column += half)
            multiply_panel(p, factors, panel, k, column, half, VECTORS / 2);
        if (column < p->columns)
            multiply_panel(p, factors, panel, k, column, p->columns - column, VECTORS / 2);
    }
}

void MULTIPLY(const Product *whole) {
    for (size_t row = 0; row < whole->rows; row += BLOCK_ROWS) {
        Product block = *whole;
        block.rows = MIN(whole->rows - row, BLOCK_ROWS);
        block.a += row * block.depth;
        block.c += row * block.columns;
        if (block.gate) block.gate += row * block.columns;
        multiply_block(&block);
    }
}
