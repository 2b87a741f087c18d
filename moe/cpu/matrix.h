// A view of a row-major matrix. Making one copies nothing.
#pragma once

#include "moe/cpu/simd.h"

// What gemm does to its operands: see rounding.h.
typedef enum { UNROUNDED, TO_BF16, TO_INT16, TO_INT16_UNBIASED, TO_INT8, TO_INT8_UNBIASED } Rounding;

typedef struct {
    real *data;
    int rows, cols;     // as stored
    size_t stride;      // from one stored row to the next
    const int *gather;  // if set, stored row i is row gather[i] of data
    bool transposed;
    Rounding rounding;  // gemm's B has it, for both operands
} Matrix;

typedef enum { OVERWRITE, ACCUMULATE } Mode;  // what a function does to what its output held

INLINE Matrix matrix(const real *data, int rows, int cols) {
    return (Matrix){.data = (real *)data, .rows = rows, .cols = cols, .stride = cols};
}

INLINE Matrix gather(const real *data, const int *indices, int rows, int cols) {
    return (Matrix){.data = (real *)data, .rows = rows, .cols = cols, .stride = cols, .gather = indices};
}

INLINE Matrix transpose(Matrix m) {
    m.transposed = !m.transposed;
    return m;
}

INLINE Matrix rounded(Rounding rounding, Matrix m) {
    m.rounding = rounding;
    return m;
}

// The rows x cols part that starts at (row, col), all four counted after any transposition.
INLINE Matrix block(Matrix m, int row, int col, int rows, int cols) {
    int first = m.transposed ? col : row;
    m.data += m.transposed ? row : col;
    m.rows = m.transposed ? cols : rows;
    m.cols = m.transposed ? rows : cols;
    if (m.gather) {
        m.gather += first;
    } else {
        m.data += first * m.stride;
    }
    return m;
}

INLINE real *stored_row(Matrix m, int row) {
    return m.data + (m.gather ? m.gather[row] : row) * m.stride;
}

// Its columns, after any transposition.
INLINE int width_of(Matrix m) {
    return m.transposed ? m.rows : m.cols;
}

INLINE Matrix rows_of(Matrix m, int first, int count) {
    return block(m, first, 0, count, width_of(m));
}

// The hardware cannot foresee rows that lie far apart, so their reader prefetches a few rows ahead.
INLINE void prefetch_row(Matrix m, int row, int cols) {
    if (row >= m.rows) return;
    for (int col = 0; col < cols; col += LINE) __builtin_prefetch(stored_row(m, row) + col);
}

// Neither is transposed.
INLINE void copy(Matrix to, Matrix from) {
    for (int row = 0; row < from.rows; row++) {
        real *out = stored_row(to, row);
        const real *in = stored_row(from, row);
        int col = 0;
        for (; col + LANES <= from.cols; col += LANES) *(vec *)(out + col) = *(const vec *)(in + col);
        for (; col < from.cols; col++) out[col] = in[col];
    }
}

// to[j][i] = from[i][j], as they are stored. It goes by squares of LANES x LANES, which fit in registers.
static void copy_transposed(Matrix to, Matrix from) {
    for (int row = 0; row < from.rows; row += LANES) {
        int rows = MIN(LANES, from.rows - row), col = 0;
        const real *in[LANES];
        for (int i = 0; i < LANES; i++) in[i] = stored_row(from, row + MIN(i, rows - 1));
        for (; rows == LANES && col + LANES <= from.cols; col += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = *(const vec *)(in[i] + col);
                __builtin_prefetch(in[i] + col + LANES * from.stride, 0, 2);
            }
            transpose_square(square);
            UNROLL for (int j = 0; j < LANES; j++) {
                *(vec *)(to.data + (col + j) * to.stride + row) = square[j];
            }
        }
        for (; col < from.cols; col++) {
            for (int i = 0; i < rows; i++) to.data[col * to.stride + row + i] = in[i][col];
        }
    }
}
