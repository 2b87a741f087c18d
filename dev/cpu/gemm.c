// C = A B, from three loops to the trainer's packed micro-kernel. A is [M, K] and B is [K, N].
// Every variant shares the rows of C between the same threads, so only the work of one core differs.

#include "machine.h"

#ifdef WITH_OPENBLAS
#include <cblas.h>
#endif

static size_t M, N, K;
static real *A, *B, *B_t, *C;  // B_t is B transposed, as a linear layer stores it

static void reference(size_t i, double *row) {
    memset(row, 0, N * sizeof(double));
    for (size_t k = 0; k < K; k++) add_exactly(row, A[i * K + k], B + k * N, N);
}

// dev/plain.c's: a dot product for each number of C.
static void naive(void) {
#pragma omp parallel for
    for (size_t i = 0; i < M; i++) plain.linear_forward(K, N, C + i * N, A + i * K, (void *)B_t);
}

// In `naive` each addition waits for the one before, since a compiler may not reorder a sum of floats. With
// the loop along a row of C innermost, the additions are independent, and the loop vectorises.
static void loop_order(void) {
#pragma omp parallel for
    for (size_t i = 0; i < M; i++) {
        memset(C + i * N, 0, N * sizeof(real));
        for (size_t k = 0; k < K; k++) add_scaled(C + i * N, A[i * K + k], B + k * N, N);
    }
}

// The tile of C at (i, j), over k in [first, end). It is summed in registers, and stored once.
static void register_tile(size_t i, size_t j, size_t first, size_t end) {
    if (i + TILE_ROWS > M || j + TILE_COLS > N) {  // a ragged edge, the slow way
        for (size_t row = i; row < MIN(M, i + TILE_ROWS); row++) {
            size_t cols = MIN(TILE_COLS, N - j);
            if (first == 0) memset(C + row * N + j, 0, cols * sizeof(real));
            for (size_t k = first; k < end; k++)
                add_scaled(C + row * N + j, A[row * K + k], B + k * N + j, cols);
        }
        return;
    }
    vec acc[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        const vec *c = (const vec *)(C + (i + r) * N + j);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] = first ? c[v] : (vec){0};
    }
    for (size_t k = first; k < end; k++) {
        const vec *b = (const vec *)(B + k * N + j);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] += A[(i + r) * K + k] * b[v];
        }
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        vec *c = (vec *)(C + (i + r) * N + j);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) c[v] = acc[r][v];
    }
}

// `loop_order` makes two loads and a store for each multiply-add, so it is bound by those and not by the
// arithmetic. An accumulator tile in registers uses each vector of B six times, and is stored only once.
static void register_tiled(void) {
#pragma omp parallel for
    for (size_t i = 0; i < M; i += TILE_ROWS) {
        for (size_t j = 0; j < N; j += TILE_COLS) register_tile(i, j, 0, K);
    }
}

// `register_tiled` streams all of B past every six rows, from L3 or memory once B is large.
// Here one block of B stays in L2 while every row visits it.
static void cache_blocked(void) {
    enum { BLOCK_OF_K = 128, BLOCK_OF_N = 16 * TILE_COLS };
#pragma omp parallel
    for (size_t col = 0; col < N; col += BLOCK_OF_N) {
        for (size_t k = 0; k < K; k += BLOCK_OF_K) {
#pragma omp for schedule(static) nowait  // a thread gets the same rows each time
            for (size_t i = 0; i < M; i += TILE_ROWS) {
                for (size_t j = col; j < MIN(N, col + BLOCK_OF_N); j += TILE_COLS)
                    register_tile(i, j, k, MIN(K, k + BLOCK_OF_K));
            }
        }
    }
}

// In `cache_blocked`, a tile's rows of B lie N numbers apart. When N is a power of two they fall in a few
// cache sets and evict each other, and the prefetcher cannot follow them. The trainer copies each block into
// panels that are read straight through, and gives the ragged edges vector tiles too: see moe/cpu/gemm.h.
static void packed(void) {
    gemm_parallel(output, matrix(A, M, K), matrix(B, K, N), NULL);
}

#if HAS_INT16
// Rounds `count` numbers, `step` apart, to a vector of length 32,760. Returns the value of the integer 1.
static real round_vector(int16_t *out, const real *x, size_t step, size_t count) {
    real squares = 1e-35f;
    for (size_t k = 0; k < count; k++) squares += x[k * step] * x[k * step];
    real unit = real_sqrt(squares) / INT16_LARGEST;
    for (size_t k = 0; k < count; k++) out[k] = (int16_t)lrintf(x[k * step] / unit);
    return unit;
}

// `packed` is near the peak of fp32, so only other arithmetic can beat it. x86 does two 16-bit multiply-adds
// in the room of one float's, but integers overflow. So scale each row of A and each column of B to a length
// under 2^15. No element is longer than its vector, and no dot product is over the product of the lengths,
// 2^30. This is the idea alone, with none of the tiling above, and so it is slow.
static void int16_loops(void) {
    int16_t *a = allocate((M + N) * K, sizeof(int16_t)), *b = a + M * K;
    real *a_unit = allocate(M + N, sizeof(real)), *b_unit = a_unit + M;
    for (size_t i = 0; i < M; i++) a_unit[i] = round_vector(a + i * K, A + i * K, 1, K);
    for (size_t j = 0; j < N; j++) b_unit[j] = round_vector(b + j * K, B + j, N, K);
#pragma omp parallel for
    for (size_t i = 0; i < M; i++) {
        for (size_t j = 0; j < N; j++) {
            int32_t total = 0;
            for (size_t k = 0; k < K; k++) total += a[i * K + k] * b[j * K + k];
            C[i * N + j] = (real)total * a_unit[i] * b_unit[j];
        }
    }
    free(a);
    free(a_unit);
}

// The trainer keeps `packed`'s tiles, and rounds each block of K as it packs it: see moe/cpu/rounding.h.
static void int16_packed(void) {
    gemm_parallel(output, matrix(A, M, K), rounded(TO_INT16, matrix(B, K, N)), NULL);
}
#endif

#if HAS_VNNI
// VNNI also does four 8-bit multiply-adds in that room. Rounding is coarser, and packing costs no less.
static void int8_packed(void) {
    gemm_parallel(output, matrix(A, M, K), rounded(TO_INT8, matrix(B, K, N)), NULL);
}
#endif

#ifdef WITH_OPENBLAS
static void openblas(void) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, M, N, K, 1, A, K, B, N, 0, C, N);
}
#endif

static const Variant variants[] = {
    {"naive", naive, FP32_TOLERANCE},
    {"loop_order", loop_order, FP32_TOLERANCE},
    {"register_tiled", register_tiled, FP32_TOLERANCE},
    {"cache_blocked", cache_blocked, FP32_TOLERANCE},
    {"packed", packed, FP32_TOLERANCE},
#if HAS_INT16
    {"int16_loops", int16_loops, 1e-3},  // 11 bits
    {"int16_packed", int16_packed, 1e-3},
#endif
#if HAS_VNNI
    {"int8_packed", int8_packed, 2e-2},  // 7 bits for the largest element, and fewer for the rest
#endif
#ifdef WITH_OPENBLAS
    {"openblas", openblas, FP32_TOLERANCE},
#endif
};

static const struct {
    const char *name;
    bool timed;
    size_t M, N, K;
} shapes[] = {
    {"one element: 1 x 1 x 1", false, 1, 1, 1},
    {"ragged: 37 x 83 x 29", false, 37, 83, 29},
    {"ragged blocks: 61 x 1031 x 401", false, 61, 1031, 401},
    {"an expert of tiny: 512 x 512 x 128", true, 512, 512, 128},
    {"qkv of small: 2048 x 1152 x 384", true, 2048, 1152, 384},
    {"square: 1024 x 1024 x 1024", true, 1024, 1024, 1024},
};

int main(int argc, char **argv) {
    ladder_start("GEMM", this_cpu(), argc, argv);
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        if (!ladder_wants(shapes[s].name, shapes[s].timed)) continue;
        M = shapes[s].M;
        N = shapes[s].N;
        K = shapes[s].K;
        A = random_tensor(M * K, 1);
        B = random_tensor(K * N, 1);
        B_t = zeros(N * K, sizeof(real));
        for (size_t i = 0; i < N * K; i++) B_t[i] = B[i % K * N + i / K];
        C = zeros(M * N, sizeof(real));
        output = matrix(C, M, N);
        climb(shapes[s].name, shapes[s].timed, 2.0 * M * N * K, reference, variants, COUNT_OF(variants));
        free_tensors();
    }
    return ladder_finish();
}
