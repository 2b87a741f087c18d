// The CPU's two ceilings, measured on all threads: arithmetic, and memory bandwidth.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/simd.h"

// FLOP/s of independent multiply-adds on registers. It is the best of many tries, because new threads can
// share a core for a while.
static inline double measure_peak_flops(void) {
    enum { CHAINS = 12, ROUNDS = 1 << 22 };
    static volatile real unknown = (real)0.5, sink;  // so that the compiler must do the work
    double best = 0;
    for (int try = 0; try < 100; try++) {
        double start = seconds_now();
#pragma omp parallel
        {
            real factor = unknown;
            vec chain[CHAINS];
            UNROLL for (int i = 0; i < CHAINS; i++) chain[i] = (vec){0} + factor * (real)i;
            for (int round = 0; round < ROUNDS; round++) {
                UNROLL for (int i = 0; i < CHAINS; i++) chain[i] = chain[i] * factor + factor;
            }
            UNROLL for (int i = 1; i < CHAINS; i++) chain[0] += chain[i];
            vec all = chain[0];
#pragma omp critical
            sink = sink + sum_lanes(&all);
        }
        best = fmax(best, 2.0 * LANES * CHAINS * ROUNDS * omp_get_max_threads() / (seconds_now() - start));
    }
    return best;
}

// Bytes a second, read and written, of y += x on arrays far larger than the caches; the best of a few tries.
static inline double measure_peak_bytes(void) {
    enum { COUNT = 1 << 25 };
    real *x = allocate(COUNT, sizeof(real)), *y = allocate(COUNT, sizeof(real));
#pragma omp parallel for
    for (int i = 0; i < COUNT; i++) x[i] = y[i] = 1;
    double best = 0;
    for (int try = 0; try < 5; try++) {
        double start = seconds_now();
#pragma omp parallel for simd
        for (int i = 0; i < COUNT; i++) y[i] += x[i];
        best = fmax(best, 3.0 * COUNT * sizeof(real) / (seconds_now() - start));
    }
    volatile real sink = y[COUNT - 1];
    (void)sink;
    free(x);
    free(y);
    return best;
}
