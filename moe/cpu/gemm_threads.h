// How threads share one matrix product. The result is gemm's, to the last bit.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/gemm.h"

// Part `part` of gemm. The parts are blocks of c, as near square as their number allows.
static void gemm_part(Matrix c, Matrix a, Matrix b, const real *addend, int part, int parts) {
    int K = width_of(a), panels = (int)ceil_div(c.cols, TILE_COLS), across = 1;
    for (int n = 2; n <= MIN(parts, panels); n++) {
        if (parts % n == 0 && c.cols / n + c.rows / (parts / n) < c.cols / across + c.rows / (parts / across))
            across = n;
    }
    int row_step = (int)ceil_div(c.rows, parts / across);
    int col_step = (int)ceil_div(panels, across) * TILE_COLS;
    int row = part / across * row_step, rows = MIN(row_step, c.rows - row);
    int col = part % across * col_step, cols = MIN(col_step, c.cols - col);
    if (rows <= 0 || cols <= 0) return;
    gemm(block(c, row, col, rows, cols), block(a, row, 0, rows, K), block(b, 0, col, K, cols),
         addend ? addend + row * c.stride + col : NULL);
}

// gemm, called by every thread of a parallel region. None waits for the others.
static inline void gemm_share(Matrix c, Matrix a, Matrix b, const real *addend) {
    gemm_part(c, a, b, addend, omp_get_thread_num(), omp_get_num_threads());
}

static inline void gemm_parallel(Matrix c, Matrix a, Matrix b, const real *addend) {
#pragma omp parallel
    gemm_share(c, a, b, addend);
}

// With fewer elements of c than this, a thread would spend more on reading its operands than on multiplying.
enum { LEAST_SHARE = 8192 };

static inline size_t split_k_workspace(size_t K) {
    return ceil_div(K, PACKED_K) * omp_get_max_threads() * LEAST_SHARE;
}

// gemm_share for a weight's gradient, whose K is long and whose c may be too small to share. Then threads
// take gemm's blocks of K instead (split-K), wait for each other, and add the blocks up in gemm's order.
static inline void gemm_split_k(Matrix c, Matrix a, Matrix b, const real *addend, real *workspace) {
    int K = width_of(a), k_step = k_block_size(a, b), blocks = (int)ceil_div(K, k_step);
    int threads = omp_get_num_threads();
    size_t size = (size_t)c.rows * c.cols;
    if (threads == 1 || blocks < 2 || size > (size_t)threads * LEAST_SHARE) {
        gemm_share(c, a, b, addend);
        return;
    }
    int parts = 1;  // of a block: the fewest that keep 7 threads in 8 busy
    while (8 * blocks * parts < 7 * threads * (int)ceil_div(blocks * parts, threads)) parts++;
#pragma omp for
    for (int task = 0; task < blocks * parts; task++) {
        int k = task / parts * k_step, step = MIN(k_step, K - k);
        gemm_part(matrix(workspace + task / parts * size, c.rows, c.cols), block(a, 0, k, c.rows, step),
                  block(b, k, 0, step, c.cols), NULL, task % parts, parts);
    }
#pragma omp for nowait
    for (int row = 0; row < c.rows; row++) {
        real *total = workspace + (size_t)row * c.cols;
        if (addend) add_scaled(total, 1, addend + row * c.stride, c.cols);
        for (int i = 1; i < blocks; i++) add_scaled(total, 1, total + i * size, c.cols);
        memcpy(stored_row(c, row), total, c.cols * sizeof(real));
    }
}
