// The CPU's hardware primitives, against plain loops in double precision.

#include <float.h>
#include <stdlib.h>

#include "dev/tests/support/suites.h"
#include "moe/cpu/gemm_threads.h"
#include "moe/cpu/gemv.h"
#include "moe/cpu/select.h"
#include "moe/cpu/small_gemm.h"

// A rows x cols operand that may be transposed, gathered or a part of something wider.
static Matrix random_operand(int rows, int cols, bool plain) {
    bool transposed = !plain && random_int(0, 1);
    int height = transposed ? cols : rows, width = transposed ? rows : cols;
    int stride = width + (random_int(0, 1) ? random_int(0, 9) : 0);
    real *data = allocate((size_t)height * stride, sizeof(real));
    for (int i = 0; i < height * stride; i++) data[i] = (real)random_real();
    Matrix m = {.data = data, .rows = height, .cols = width, .stride = stride, .transposed = transposed};
    if (plain || random_int(0, 2) > 0) return m;
    int *indices = allocate(height, sizeof(int));
    for (int i = 0; i < height; i++) indices[i] = random_int(0, height - 1);
    m.gather = indices;
    return m;
}

static double element(Matrix m, int row, int col) {
    return m.transposed ? stored_row(m, col)[row] : stored_row(m, row)[col];
}

static void free_operand(Matrix m) {
    free(m.data);
    free((int *)m.gather);
}

// bf16 keeps 8 significant bits, with ties to even.
static double operand(Matrix m, int row, int col, Rounding rounding) {
    if (rounding != TO_BF16) return element(m, row, col);
    int exponent;
    double fraction = frexp(element(m, row, col), &exponent);
    return ldexp(nearbyint(256 * fraction), exponent - 8);
}

// How far integers may move a dot product. Each element moves by at most half a unit, or a whole one if by
// chance.
static double integer_bound(Matrix a, Matrix b, int row, int col) {
    double a_sum = 0, b_sum = 0, a_squares = 0, b_squares = 0, a_largest = 0, b_largest = 0;
    for (int k = 0; k < width_of(a); k++) {
        double x = fabs(element(a, row, k)), y = fabs(element(b, k, col));
        a_sum += x, b_sum += y, a_squares += x * x, b_squares += y * y;
        a_largest = fmax(a_largest, x), b_largest = fmax(b_largest, y);
    }
    bool int8 = b.rounding >= TO_INT8;
    double a_unit = int8 ? a_largest / 127 : sqrt(a_squares + 1e-35) / INT16_LARGEST;
    double b_unit = int8 ? b_largest / 127 : sqrt(b_squares + 1e-35) / INT16_LARGEST;
    double a_error = (b.rounding == to_nearest(b.rounding) ? 0.51 : 1.01) * a_unit, b_error = 0.51 * b_unit;
    return a_error * b_sum + b_error * a_sum + a_error * b_error * width_of(a);
}

// One of those that this build has.
static Rounding random_rounding(void) {
    Rounding rounding = random_int(UNROUNDED, TO_INT8_UNBIASED);
    return is_built(rounding) ? rounding : UNROUNDED;
}

static void check_product(int rows, int cols, int depth, Rounding rounding) {
    Matrix a = random_operand(rows, depth, false), b = rounded(rounding, random_operand(depth, cols, false));
    Matrix c = random_operand(rows, cols, true), before = c, shared = c;
    size_t bytes = rows * c.stride * sizeof(real);
    before.data = memcpy(allocate(bytes, 1), c.data, bytes);
    shared.data = memcpy(allocate(bytes, 1), c.data, bytes);
    int adding = random_int(0, 2);  // nothing, another matrix, or c itself
    test_context("%d x %d x %d, transposed %d %d", rows, cols, depth, a.transposed, b.transposed);

    gemm(c, a, b, adding == 0 ? NULL : adding == 1 ? before.data : c.data);
    int wrong = 0;
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < (int)c.stride; j++) {
            double want = adding || j >= cols ? element(before, i, j) : 0;
            for (int k = 0; k < depth && j < cols; k++) {
                want += operand(a, i, k, rounding) * operand(b, k, j, rounding);
            }
            double slack = rounding >= TO_INT16 && j < cols ? integer_bound(a, b, i, j) : 0;
            wrong += !(fabs(element(c, i, j) - want) <= 4.0 * FLT_EPSILON * depth + slack);
        }
    }
    CHECK(wrong == 0);

    omp_set_num_threads(random_int(2, 6));
    gemm_parallel(shared, a, b, adding == 0 ? NULL : adding == 1 ? before.data : shared.data);
    CHECK(memcmp(shared.data, c.data, bytes) == 0);
    free_operand(a);
    free_operand(b);
    free_operand(c);
    free(before.data);
    free(shared.data);
}

static void gemm_takes_any_shape(void) {
    for (int i = 0; i < 400; i++) {
        int rows = random_int(1, 70), cols = random_int(0, 3) ? random_int(1, 140) : 8 * random_int(1, 4);
        check_product(rows, cols, random_int(0, 70), UNROUNDED);
    }
    for (int i = 0; i < 8; i++) {  // several blocks each way
        int rows = random_int(50, 110), cols = random_int(300, 500);
        check_product(rows, cols, random_int(400, 900), UNROUNDED);
    }
}

static void symmetric_products_equal_whole_ones(void) {
    for (int i = 0; i < 100; i++) {
        int size = i > 0 ? random_int(1, 150) : 450, depth = i > 0 ? random_int(1, 70) : 760;
        Matrix a = random_operand(size, depth, false);
        Matrix got = random_operand(size, size, true), want = got;
        size_t bytes = size * got.stride * sizeof(real);
        want.data = memcpy(allocate(bytes, 1), got.data, bytes);
        test_context("%d x %d, transposed %d", size, depth, a.transposed);
        gemm_symmetric(got, a, transpose(a));
        gemm(want, a, transpose(a), NULL);
        CHECK(memcmp(got.data, want.data, bytes) == 0);
        free_operand(a);
        free_operand(got);
        free(want.data);
    }
}

static void gemv_takes_any_shape(void) {
    for (int trial = 0; trial < 300; trial++) {
        int rows = random_int(1, 70), cols = random_int(1, 150), wrong = 0;
        Matrix w = random_operand(rows, cols, true), vectors = random_operand(2, MAX(rows, cols), true);
        const real *x = stored_row(vectors, 0), *addend = trial % 2 ? stored_row(vectors, 1) : NULL;
        real *y = allocate(rows, sizeof(real)), *shared = allocate(rows, sizeof(real));
        real *mixed = allocate(cols, sizeof(real));
        test_context("%d x %d", rows, cols);
        gemv(y, w, x, addend);
        gemv_transposed(mixed, w, x);
        for (int i = 0; i < rows; i++) {
            double want = addend ? addend[i] : 0;
            for (int k = 0; k < cols; k++) want += element(w, i, k) * x[k];
            wrong += !(fabs(y[i] - want) <= 4.0 * FLT_EPSILON * cols);
        }
        for (int j = 0; j < cols; j++) {
            double want = 0;
            for (int k = 0; k < rows; k++) want += element(w, k, j) * x[k];
            wrong += !(fabs(mixed[j] - want) <= 4.0 * FLT_EPSILON * rows);
        }
        CHECK(wrong == 0);

        omp_set_num_threads(random_int(2, 6));
#pragma omp parallel
        gemv_share(shared, w, x, addend);
        CHECK(memcmp(shared, y, rows * sizeof(real)) == 0);
        free_operand(w);
        free_operand(vectors);
        free(y);
        free(shared);
        free(mixed);
    }
}

static void check_rounded_products(Rounding rounding) {
    for (int i = 0; i < 60; i++) {
        int rows = random_int(1, 70), cols = random_int(1, 140);
        check_product(rows, cols, random_int(0, i % 10 ? 70 : 900), rounding);
    }
    check_product(7, BLOCK_COLS + 9, 5, rounding);
}

static void gemm_in_bf16_rounds_its_operands_and_nothing_else(void) {
    check_rounded_products(TO_BF16);
}

static void gemm_is_within_its_rounding(Rounding format) {
    check_rounded_products(format);
    check_rounded_products(unbiased(format));
}

// Each row of A meets itself in B, which gives the largest sum that there can be.
static void gemm_takes_extremes(Rounding format) {
    enum { ZEROS, EQUAL, NEGATIVE, LONE, OUTLIER, HUGE_ROW, TINY_ROW, TOO_SMALL, FINITE, ROWS = FINITE + 3 };
    for (int trial = 0; trial < 24; trial++) {
        int depth = (int[]){1, 37, 2 * PACKED_K, BLOCK_K}[trial % 4], spike = random_int(0, depth - 1);
        real rows[ROWS * BLOCK_K], columns[ROWS * BLOCK_K], c[ROWS * ROWS];
        for (int k = 0; k < depth; k++) {
            real x = (real)random_real();
            bool here = k == spike;
            real column[ROWS] = {0,
                                 0.7f,
                                 -0.7f,
                                 here ? 1 + x / 2 : 0,
                                 here ? -1e6f : x,
                                 1e17f * x,
                                 1e-15f * x,
                                 1e-19f,
                                 here ? NAN : x,
                                 here ? -INFINITY : x,
                                 here ? (format == TO_INT16 ? 1e20f : -NAN) : x};
            memcpy(columns + k * ROWS, column, sizeof column);
        }
        copy_transposed(matrix(rows, ROWS, depth), matrix(columns, depth, ROWS));
        Matrix a = trial / 4 % 2 ? matrix(rows, ROWS, depth) : transpose(matrix(columns, depth, ROWS));
        Matrix b = rounded(trial < 8 ? format : unbiased(format), transpose(a));
        gemm(matrix(c, ROWS, ROWS), a, b, NULL);
        for (int i = 0; i < ROWS; i++) {
            for (int j = 0; j < ROWS; j++) {
                test_context("trial %d: row %d by row %d", trial, i, j);
                double want = 0, got = c[i * ROWS + j];
                for (int k = 0; k < depth; k++) want += element(a, i, k) * element(b, k, j);
                if (i >= FINITE || j >= FINITE) {
                    CHECK(!isfinite(got));
                } else {
                    CHECK(i == ZEROS || j == ZEROS ? got == 0
                                                   : fabs(got - want) <= integer_bound(a, b, i, j) + FLT_MIN);
                }
            }
        }
    }
}

// Rows like the loss's gradient: a spike, and then numbers that are all under half a unit.
static void gemm_can_keep_small_numbers_beside_a_spike(Rounding format) {
    enum { ROWS = 40, DEPTH = 256 };
    real a[ROWS * DEPTH], b[DEPTH], nearest[ROWS], by_chance[ROWS];
    double scale = format == TO_INT16 ? 1 : 256;  // of the unit
    for (int i = 0; i < ROWS * DEPTH; i++)
        a[i] = i % DEPTH ? (real)(scale * (1e-5 + 3e-6 * random_real())) : -1;
    for (int k = 0; k < DEPTH; k++) b[k] = k > 0;
    gemm(matrix(nearest, ROWS, 1), matrix(a, ROWS, DEPTH), rounded(format, matrix(b, DEPTH, 1)), NULL);
    gemm(matrix(by_chance, ROWS, 1), matrix(a, ROWS, DEPTH), rounded(unbiased(format), matrix(b, DEPTH, 1)),
         NULL);
    CHECK(sum(nearest, ROWS) == 0);
    CHECK_NEAR(sum(by_chance, ROWS) / (ROWS * (DEPTH - 1) * scale * 1e-5), 1, 0.1);
}

static void split_k_gives_gemms_bits(void) {
    for (int trial = 0; trial < 60; trial++) {
        int rows = random_int(1, 40), cols = random_int(1, 150), depth = random_int(1, 900);
        Matrix a = random_operand(depth, rows, true), b = random_operand(depth, cols, false);
        Matrix c = random_operand(rows, cols, true), shared = c;
        size_t bytes = rows * c.stride * sizeof(real);
        shared.data = memcpy(allocate(bytes, 1), c.data, bytes);
        bool adding = random_int(0, 1);
        b.rounding = random_rounding();
        omp_set_num_threads(random_int(2, 9));
        test_context("%d x %d x %d on %d threads", rows, cols, depth, omp_get_max_threads());
        real *workspace = allocate(split_k_workspace(depth), sizeof(real));

        gemm(c, transpose(a), b, adding ? c.data : NULL);
#pragma omp parallel
        gemm_split_k(shared, transpose(a), b, adding ? shared.data : NULL, workspace);
        CHECK(memcmp(shared.data, c.data, bytes) == 0);
        free_operand(a);
        free_operand(b);
        free_operand(c);
        free(shared.data);
        free(workspace);
    }
}

static Matrix padded_with_nan(int rows, int cols) {
    Matrix m = random_operand(padded(rows), padded(cols), true);
    for (int i = 0; i < m.rows; i++) {
        for (int j = i < rows ? cols : 0; j < m.cols; j++) stored_row(m, i)[j] = NAN;
    }
    return block(m, 0, 0, rows, cols);
}

static void small_gemm_ignores_its_padding(void) {
    for (int trial = 0; trial < 60; trial++) {
        int rows = random_int(1, 70), cols = random_int(1, 70), depth = random_int(1, 70), wrong = 0;
        Matrix a = trial % 2 ? transpose(padded_with_nan(depth, rows)) : padded_with_nan(rows, depth);
        Matrix b = padded_with_nan(depth, cols), c = padded_with_nan(rows, cols);
        coming_next.list[0] = b;
        coming_next.list[1] = c;
        coming_next.count = 2;
        test_context("%d x %d x %d, transposed %d", rows, cols, depth, a.transposed);
        small_gemm(c, a, b, OVERWRITE);
        small_gemm(c, a, b, ACCUMULATE);
        for (int i = 0; i < rows; i++) {
            for (int j = 0; j < cols; j++) {
                double want = 0;
                for (int k = 0; k < depth; k++) want += 2 * element(a, i, k) * element(b, k, j);
                wrong += !(fabs(element(c, i, j) - want) <= 8.0 * FLT_EPSILON * depth);
            }
        }
        CHECK(wrong == 0);
        free_operand(a);
        free_operand(b);
        free_operand(c);
    }
}

static void exp_and_cdf_match_libm(void) {
    for (int i = -87000; i <= 87000; i++) {
        float x = (float)i / 1000;
        test_context("x = %g", x);
        CHECK_NEAR(real_exp(x) / exp((double)x), 1, 3e-7);
        CHECK_NEAR(normal_cdf(x / 8), erfc(-x / 8 * M_SQRT1_2) / 2, 4e-7);
    }
    CHECK(real_exp(0) == 1 && real_exp(-INFINITY) == 0 && real_exp(-1e30f) == 0);
    CHECK(isnan(real_exp(NAN)));
}

static void selection_keeps_the_largest_and_breaks_ties_low(void) {
    for (int trial = 0; trial < 500; trial++) {
        Candidate list[200];
        int count = random_int(1, 200), keep = random_int(0, count), distinct = random_int(1, 300),
            misplaced = 0;
        bool seen[200] = {0};
        for (int i = 0; i < count; i++) list[i] = (Candidate){(real)random_int(1, distinct), i};
        keep_largest(list, count, keep);
        for (int i = 0; i < count; i++) {
            misplaced += seen[list[i].index];
            seen[list[i].index] = true;
            for (int j = keep; j < count && i < keep; j++) {
                misplaced += list[j].key > list[i].key ||
                             (list[j].key == list[i].key && list[j].index < list[i].index);
            }
        }
        CHECK(misplaced == 0);
    }
}

// A score is marked if fewer than k of its row beat it.
static void top_k_marks_the_largest_and_breaks_ties_low(void) {
    enum { MOST = 70 };
    for (int trial = 0; trial < 100; trial++) {
        real scores[MOST * MOST], bias[MOST];
        uint8_t marks[MOST * MOST];
        int rows = random_int(1, MOST), E = random_int(1, MOST), k = random_int(1, E), wrong = 0;
        int distinct = random_int(1, 100), picks[MOST];
        for (int i = 0; i < rows * E; i++) scores[i] = (real)random_int(-distinct, distinct);
        for (int e = 0; e < E; e++) bias[e] = trial % 2 ? (real)random_int(-3, 3) : 0;
        memset(marks, 9, sizeof marks);
        test_context("%d of %d, in %d rows", k, E, rows);
        mark_top_k(marks, matrix(scores, rows, E), trial % 2 ? bias : NULL, k);
        for (int row = 0; row < rows; row++) {
            CHECK(find_all(picks, marks + row * E, E, 1) == k);
            for (int e = 0, found = 0; e < E; e++) {
                Candidate own = {scores[row * E + e] + bias[e], e};
                int ahead = 0;
                for (int i = 0; i < E; i++)
                    ahead += beats((Candidate){scores[row * E + i] + bias[i], i}, own);
                wrong += marks[row * E + e] != (ahead < k);
                if (ahead < k) wrong += picks[found++] != e;
            }
        }
        CHECK(wrong == 0);
    }
}

void primitive_tests(void) {
    RUN(gemm_takes_any_shape);
    RUN(symmetric_products_equal_whole_ones);
    RUN(gemv_takes_any_shape);
    if (HAS_BF16) RUN(gemm_in_bf16_rounds_its_operands_and_nothing_else);
    for (Rounding format = TO_INT16; format <= TO_INT8 && is_built(format); format += TO_INT8 - TO_INT16) {
        const char *name = format == TO_INT16 ? "int16" : "int8";
        RUN_AS("gemm_is_within_its_rounding", name, gemm_is_within_its_rounding(format));
        RUN_AS("gemm_takes_extremes", name, gemm_takes_extremes(format));
        RUN_AS("gemm_can_keep_small_numbers_beside_a_spike", name,
               gemm_can_keep_small_numbers_beside_a_spike(format));
    }
    RUN(split_k_gives_gemms_bits);
    RUN(small_gemm_ignores_its_padding);
    RUN(exp_and_cdf_match_libm);
    RUN(selection_keeps_the_largest_and_breaks_ties_low);
    RUN(top_k_marks_the_largest_and_breaks_ties_low);
}
