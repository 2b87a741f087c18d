// What the CPU ladders share: the trainer itself, for its kernels, and the harness's view of this machine.
#pragma once

#define MOE_NO_MAIN
#include "train_moe.c"  // NOLINT(bugprone-suspicious-include): the last variants are its static functions

#include "dev/ladder/ladder.h"
#include "dev/ladder/plain_ops.h"

#define FP32_TOLERANCE 1e-5

static inline double wall_seconds(void (*run)(void)) {
    double start = seconds_now();
    run();
    return seconds_now() - start;
}

static inline Machine this_cpu(void) {
    static char name[64];
    snprintf(name, sizeof name, "%d CPU threads with %s", omp_get_max_threads(), SIMD_NAME);
    return (Machine){name, measure_peak_flops, measure_peak_bytes, wall_seconds, NULL};
}

// Tensors are aligned as the trainer's are, and last until free_tensors.
static void *tensors[32];
static int tensor_count;

static inline void *zeros(size_t count, size_t size) {
    void *tensor = aligned_alloc(64, ceil_div(count * size, 64) * 64);
    if (!tensor) fail("out of memory");
    return tensors[tensor_count++] = memset(tensor, 0, count * size);
}

static inline real *random_tensor(size_t count, double scale) {
    real *tensor = zeros(count, sizeof(real));
    for (size_t i = 0; i < count; i++) tensor[i] = (real)(scale * ladder_random(tensor_count, i));
    return tensor;
}

static inline void free_tensors(void) {
    while (tensor_count > 0) free(tensors[--tensor_count]);
}

// The matrix that a ladder's variants write.
static Matrix output;

static inline void clear_output(void) {
    clear(output.data, (size_t)output.rows * output.cols);
}

static inline void poison_output(void) {
    for (size_t i = 0; i < (size_t)output.rows * output.cols; i++) output.data[i] = NAN;
}

static inline void read_output(size_t row, double *values) {
    for (int j = 0; j < output.cols; j++) values[j] = stored_row(output, (int)row)[j];
}

// A backward pass's rows are sums over many tokens, so its reference is worked out whole, into `expected`.
static double *expected;

static inline real *expect_whole_output(size_t rows, size_t cols) {
    output = matrix(zeros(rows * cols, sizeof(real)), (int)rows, (int)cols);
    expected = zeros(rows * cols, sizeof(double));
    return output.data;
}

static inline void expected_row(size_t row, double *values) {
    memcpy(values, expected + row * output.cols, output.cols * sizeof(double));
}

// dot and add_scaled, in float64.
static inline double exact_dot(const real *a, const real *b, size_t n) {
    double total = 0;
    for (size_t i = 0; i < n; i++) total += (double)a[i] * b[i];
    return total;
}

static inline void add_exactly(double *y, double scale, const real *x, size_t n) {
    for (size_t i = 0; i < n; i++) y[i] += scale * x[i];
}

// Checks each variant's `output` against the reference, and times it.
static inline void climb(const char *name, bool timed, double flops, void (*reference)(size_t, double *),
                         const Variant *variants, size_t count) {
    Problem problem = {name, timed, flops, .rows = output.rows, .cols = output.cols, .reference = reference};
    problem.poison = poison_output;
    problem.read = read_output;
    ladder_climb(&problem, variants, count);
}
