// A matrix times one vector (GEMV), which is nearly all the work of generating a token.
//
// A GEMM packs its weights, because many rows of the input then reuse them. Here each weight is used once, so
// the speed is that at which memory delivers them, and they are read where they lie.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/matrix.h"

enum { STREAMS = 4 };  // rows that a thread reads side by side, so that it has more loads in flight

// The dot products of x with rows first, first + gap, first + 2 gap... of w. `count` is a constant wherever
// this is inlined. Each row has its own accumulator, so its sum does not depend on which rows go with it.
INLINE void dot_rows(real *y, Matrix w, const real *x, const real *addend, int first, int gap, int count) {
    const real *rows[STREAMS];
    vec acc[STREAMS];
    UNROLL for (int i = 0; i < count; i++) {
        rows[i] = w.data + (first + i * gap) * w.stride;
        acc[i] = (vec){0};
    }
    int whole = w.cols / LANES * LANES;
    for (int k = 0; k < whole; k += LANES) {
        UNROLL for (int i = 0; i < count; i++) {
            acc[i] += *(const vec *)(rows[i] + k) * *(const vec *)(x + k);
        }
    }
    UNROLL for (int i = 0; i < count; i++) {
        int row = first + i * gap;
        real total = sum_lanes(&acc[i]) + dot(rows[i] + whole, x + whole, w.cols - whole);
        y[row] = addend ? total + addend[row] : total;
    }
}

// y = w x + addend, on the calling thread. w is neither transposed nor gathered. `addend` may be NULL, or y.
// The rows are cut into STREAMS runs, each of them contiguous in memory.
static __attribute__((noinline)) void gemv(real *y, Matrix w, const real *x, const real *addend) {
    int run = w.rows / STREAMS;
    for (int row = 0; row < run; row++) dot_rows(y, w, x, addend, row, run, STREAMS);
    for (int row = STREAMS * run; row < w.rows; row++) dot_rows(y, w, x, addend, row, 0, 1);
}

// gemv, called by every thread of a parallel region. Each takes some of the rows, and waits for no other.
static inline void gemv_share(real *y, Matrix w, const real *x, const real *addend) {
    int step = (int)ceil_div(ceil_div(w.rows, omp_get_num_threads()), STREAMS) * STREAMS;
    int first = MIN(w.rows, omp_get_thread_num() * step);
    gemv(y + first, rows_of(w, first, MIN(step, w.rows - first)), x, addend ? addend + first : NULL);
}

// Columns [col, col + vectors x LANES) of y = w^T x. `vectors` is a constant wherever this is inlined.
INLINE void weigh_rows(real *y, Matrix w, const real *x, int col, int vectors) {
    vec acc[STREAMS] = {{0}};
    for (int row = 0; row < w.rows; row++) {
        const vec *values = (const vec *)(w.data + row * w.stride + col);
        UNROLL for (int j = 0; j < vectors; j++) acc[j] += x[row] * values[j];
    }
    vec *out = (vec *)(y + col);
    UNROLL for (int j = 0; j < vectors; j++) out[j] = acc[j];
}

// y = w^T x, the sum of w's rows weighted by x, on the calling thread.
static inline void gemv_transposed(real *y, Matrix w, const real *x) {
    int col = 0;
    for (; col + STREAMS * LANES <= w.cols; col += STREAMS * LANES) weigh_rows(y, w, x, col, STREAMS);
    for (; col + LANES <= w.cols; col += LANES) weigh_rows(y, w, x, col, 1);
    for (; col < w.cols; col++) {
        y[col] = 0;
        for (int row = 0; row < w.rows; row++) y[col] += x[row] * w.data[row * w.stride + col];
    }
}
