// Attention's products. They are as small as 32 x 32 x 32 and already in the L1 cache, so gemm's blocking,
// packing and ragged edges would cost as much as the arithmetic. This has only a micro-kernel, with a tile
// that divides a block of queries.
#pragma once

#include "moe/cpu/groups.h"

#if defined(__aarch64__) && VECTOR_BYTES == 16
enum { SMALL_ROWS = 4, SMALL_VECTORS = 4 };
#else
enum { SMALL_ROWS = VECTOR_BYTES == 64 ? 8 : 4, SMALL_VECTORS = 2 };
#endif
enum { SMALL_COLS = SMALL_VECTORS * LANES };

// With AVX2, gcc would rather load a vector again for each multiply-add, and the loads become the bottleneck.
#if defined(__AVX2__) && VECTOR_BYTES == 32
#define KEEP_IN_REGISTER(vector) __asm__("" : "+x"(vector))
#else
#define KEEP_IN_REGISTER(vector) (void)0
#endif

// The room that small_gemm needs for this many rows or columns.
INLINE int padded(int count) {
    return (count + SMALL_COLS - 1) / SMALL_COLS * SMALL_COLS;
}

// Matrices that will be needed soon. Asking for all at once would stall, as the processor tracks only so many
// cache misses. So each tile asks for a few lines, which arrive while it multiplies.
static _Thread_local struct {
    Matrix list[8];
    int count;  // it works from the last one back
} coming_next;

INLINE void prefetch_some(void) {
    if (coming_next.count == 0) return;
    Matrix *m = &coming_next.list[coming_next.count - 1];
    const real *row = m->data;
    int rows = m->rows, lines = MAX(1, SMALL_ROWS * SMALL_COLS / 20);  // 12 with AVX-512
    for (; lines > 0 && rows > 0; rows--, row += m->stride) {
        for (int col = 0; col < m->cols; col += LINE, lines--) __builtin_prefetch(row + col, 0, 2);
    }
    m->data = (real *)row;
    m->rows = rows;
    coming_next.count -= rows == 0;
}

// One tile of c, where `rows`, `vectors` and `int16` are constants.
INLINE void small_tile(Matrix c, Matrix a, Matrix b, bool add, int rows, int vectors, bool int16) {
    size_t row_step = a.transposed ? 1 : a.stride, k_step = a.transposed ? a.stride : 1;
    prefetch_some();
    vec acc[8][SMALL_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            acc[i][j] = (vec){0};
            if (add && j * LANES % LINE == 0) __builtin_prefetch(c.data + i * c.stride + j * LANES, 1);
        }
    }
    const real *a_column = a.data, *b_row = b.data;
    for (int k = width_of(a); k > 0; k--, a_column += k_step, b_row += b.stride) {
        vec b_vectors[SMALL_VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) {
            b_vectors[j] = ((const vec *)b_row)[j];
            KEEP_IN_REGISTER(b_vectors[j]);
        }
        UNROLL for (int i = 0; i < rows; i++) {
            real x = a_column[i * row_step];
            if (int16) add_group_products(acc[i], x, b_vectors, vectors, TO_INT16);
            UNROLL for (int j = 0; j < vectors; j++) {
                if (!int16) acc[i][j] += x * b_vectors[j];
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        vec *out = (vec *)(c.data + i * c.stride);
        UNROLL for (int j = 0; j < vectors; j++) {
            if (int16) acc[i][j] = from_int32(acc[i][j], a_column[i * row_step], ((const vec *)b_row)[j]);
            if (add) acc[i][j] += out[j];
            out[j] = acc[i][j];
        }
    }
}

// A row of tiles. The last may be narrow, as it is for heads of 48 under AVX-512.
INLINE void small_strip(Matrix c, Matrix a, Matrix b, bool add, int row, int rows, bool int16) {
    a.data += row * (a.transposed ? 1 : a.stride);
    c.data += row * c.stride;
    for (; c.cols > LANES; c.cols -= SMALL_COLS, c.data += SMALL_COLS, b.data += SMALL_COLS)
        small_tile(c, a, b, add, rows, SMALL_VECTORS, int16);
    if (c.cols > 0) small_tile(c, a, b, add, rows, 1, int16);
}

INLINE void small_strips(Matrix c, Matrix a, Matrix b, bool add, bool int16) {
    if (width_of(a) < 1) __builtin_unreachable();  // which spares the main loop some copies
    int row = 0;
    // Eight accumulators barely hide a multiply-add's latency, so most rows go in sixes: 32 is 4 x 6 + 2 x 4.
    if (SMALL_ROWS * SMALL_VECTORS == 8) {
        for (; row < c.rows / 12 * 12; row += 6) small_strip(c, a, b, add, row, 6, int16);
    }
    for (; row < c.rows; row += SMALL_ROWS) small_strip(c, a, b, add, row, SMALL_ROWS, int16);
}

// c = a b, or c += a b. Only `a` may be transposed, and none gathered. It works in whole tiles, so all three
// need padding. What the padding holds does not matter, since K is exact.
static __attribute__((noinline)) void small_gemm(Matrix c, Matrix a, Matrix b, Mode mode) {
    if (HAS_INT16 && a.rounding) {
        small_strips(c, a, b, mode == ACCUMULATE, true);
    } else {
        small_strips(c, a, b, mode == ACCUMULATE, false);
    }
}

// small_gemm does no rounding of its own. In int16 its operands come from here: each row of `from` becomes
// its pairs, and then its unit. `to` has room for those, with padding. The result is an `a`, or `b`'s
// transpose.
static inline Matrix round_for_small_gemm(Matrix to, Matrix from) {
    int depth = (from.cols + 1) / 2;
    for (int first = 0; first < from.rows; first += AT_ONCE) {
        real units[AT_ONCE] = {0};
        round_rows(stored_row(to, first), to.stride, units, rounded(TO_INT16, from), first);
        for (int i = 0; i < AT_ONCE; i++) stored_row(to, first + i)[depth] = units[i];
    }
    return rounded(TO_INT16, block(to, 0, 0, from.rows, depth));
}
