// gemm's packing for the 16-bit formats. Two neighbours along K go in the room of one float, so K is half as
// long. For int16 a first pass measures each vector, and notes its unit for the micro-kernel.
#pragma once

#include "moe/cpu/micro_kernel.h"

enum { ROW_GROUP = 4 };  // rows that are read side by side, so that no sum waits for the one before

#if HAS_INT16

// For when K runs along the stored rows. Rounds a group of them from `first` on, into rows of pairs
// that are `stride` apart. It writes whole vectors, and repeats the matrix's last row to fill the group.
INLINE void pair_rows(real *pairs, size_t stride, real *units, Matrix m, int first, Rounding rounding) {
    const real *x[ROW_GROUP];
    vec squares[ROW_GROUP];
    int K = m.cols, k = 0;
    UNROLL for (int i = 0; i < ROW_GROUP; i++) {
        x[i] = stored_row(m, MIN(first + i, m.rows - 1));
        squares[i] = (vec){0};
    }
    for (; k + LANES <= K; k += LANES) {
        UNROLL for (int i = 0; i < ROW_GROUP; i++) {
            squares[i] = add_squares(squares[i], *(const vec *)(x[i] + k));
        }
    }
    real per_unit[ROW_GROUP];
    UNROLL for (int i = 0; i < ROW_GROUP; i++) {
        if (rounding == TO_BF16) break;
        if (k < K) squares[i] = add_squares(squares[i], load_some(x[i] + k, K - k));
        units[i] = unit_of_lanes(squares[i]);
        per_unit[i] = 1 / units[i];
    }
    for (int i = 0; i < ROW_GROUP; i++) {
        const real *next = stored_row(m, MIN(first + 2 * TILE_ROWS + i, m.rows - 1));
        real scale = rounding == TO_BF16 ? 1 : per_unit[i];
        vec *out = (vec *)(pairs + i * stride);
        for (k = 0; k + 2 * LANES <= K; k += 2 * LANES) {
            UNROLL for (int j = 0; j < 2 * LANES; j += LINE) __builtin_prefetch(next + k + j);
            *out++ = pair_along(*(const vec *)(x[i] + k), *(const vec *)(x[i] + k + LANES), scale, rounding);
        }
        if (k == K) continue;
        vec low = load_some(x[i] + k, K - k), high = load_some(x[i] + k + LANES, K - k - LANES);
        *out = pair_along(low, high, scale, rounding);
    }
}

// The units of the stored columns, and their inverses. It writes whole vectors.
INLINE void measure_columns(real *units, real *per_unit, Matrix m) {
    int K = m.rows, cols = m.cols, room = (int)ceil_div(cols, LANES) * LANES, k = 0;
    clear(units, room);
    for (; k + ROW_GROUP <= K; k += ROW_GROUP) {
        const real *x[ROW_GROUP];
        UNROLL for (int i = 0; i < ROW_GROUP; i++) {
            x[i] = stored_row(m, k + i);
            prefetch_row(m, k + i + 2 * ROW_GROUP, cols);
        }
        for (int j = 0; j < cols; j += LANES) {
            vec squares = *(vec *)(units + j);
            UNROLL for (int i = 0; i < ROW_GROUP; i++) {
                squares = add_squares(squares, load_some(x[i] + j, cols - j));
            }
            *(vec *)(units + j) = squares;
        }
    }
    for (; k < K; k++) {
        for (int j = 0; j < cols; j += LANES)
            *(vec *)(units + j) = add_squares(*(vec *)(units + j), load_some(stored_row(m, k) + j, cols - j));
    }
#pragma omp simd
    for (int j = 0; j < room; j++) {
        units[j] = unit_of(units[j], units[j]);
        per_unit[j] = 1 / units[j];
    }
}

// For when K runs down the stored columns. Rounds them into panels of [K / 2, width] pairs.
INLINE void pair_columns(real *pairs, real *units, Matrix m, int width, Rounding rounding) {
    static _Thread_local _Alignas(64) real per_unit[BLOCK_COLS];
    int K = m.rows, cols = m.cols, depth = (K + 1) / 2;
    if (rounding != TO_BF16) measure_columns(units, per_unit, m);
    for (int k = 0; k < K; k += 2) {
        const real *x = stored_row(m, k), *y = stored_row(m, MIN(k + 1, K - 1));
        for (int i = 0; i < 2 && rounding == TO_BF16; i++) prefetch_row(m, k + 12 + i, cols);
        real *out = pairs + k / 2 * width;
        int first = 0;
        for (; first + width <= cols && k + 1 < K; first += width, out += width * depth) {
            UNROLL for (int j = 0; j < width / LANES; j++) {
                ((vec *)out)[j] = pair_across(((const vec *)(x + first))[j], ((const vec *)(y + first))[j],
                                              ((vec *)(per_unit + first))[j], rounding);
            }
        }
        for (int j = first; j < cols; j += LANES) {  // the ragged edges
            *(vec *)(pairs + (j / width * depth + k / 2) * width + j % width) =
                pair_across(load_some(x + j, cols - j), load_some(y + j, k + 1 < K ? cols - j : 0),
                            *(vec *)(per_unit + j), rounding);
        }
    }
}

// The two loops above, compiled once for each rounding.
static __attribute__((noinline)) void round_rows(real *pairs, size_t stride, real *units, Matrix m,
                                                 int first) {
    if (HAS_BF16 && m.rounding == TO_BF16) pair_rows(pairs, stride, units, m, first, TO_BF16);
    if (m.rounding == TO_INT16) pair_rows(pairs, stride, units, m, first, TO_INT16);
    if (m.rounding == TO_INT16_UNBIASED) pair_rows(pairs, stride, units, m, first, TO_INT16_UNBIASED);
}

INLINE void round_columns(real *pairs, real *units, Matrix m, int width) {
    if (HAS_BF16 && m.rounding == TO_BF16) pair_columns(pairs, units, m, width, TO_BF16);
    if (m.rounding == TO_INT16) pair_columns(pairs, units, m, width, TO_INT16);
    if (m.rounding == TO_INT16_UNBIASED) pair_columns(pairs, units, m, width, TO_INT16_UNBIASED);
}

// pack_b, with panels of [K / 2, TILE_COLS] pairs.
static __attribute__((noinline)) void pack_b_pairs(real *packed, real *units, Matrix b) {
    if (b.rounding == TO_INT16_UNBIASED) b.rounding = TO_INT16;  // which is for A alone
    if (!b.transposed) round_columns(packed, units, b, TILE_COLS);
    for (int j = 0, depth = (b.cols + 1) / 2; j < b.rows && b.transposed; j += LANES) {
        _Alignas(64) real rows[LANES * BLOCK_K / 2];
        for (int i = 0; i < LANES; i += ROW_GROUP)
            round_rows(rows + i * BLOCK_K / 2, BLOCK_K / 2, units + j + i, b, j + i);
        copy_transposed(matrix(packed + j / TILE_COLS * TILE_COLS * depth + j % TILE_COLS, depth, TILE_COLS),
                        block(matrix(rows, LANES, BLOCK_K / 2), 0, 0, LANES, depth));
    }
}

// Points the strip at A's rows from `row` on. It rounds several strips at a time.
static __attribute__((noinline)) void pack_a_pairs(Strip *s, real *packed, Matrix a, int row) {
    static _Thread_local _Alignas(64) real units[BLOCK_ROWS];
    int within = row % (a.transposed ? BLOCK_ROWS : 2 * TILE_ROWS);
    a.rounding = s->rounding;
    if (within == 0 && a.transposed)
        round_columns(packed, units, rows_of(a, row, MIN(BLOCK_ROWS, a.cols - row)), BLOCK_ROWS);
    for (int i = 0; within == 0 && !a.transposed && i < MIN(2 * TILE_ROWS, a.rows - row); i += ROW_GROUP)
        round_rows(packed + i * BLOCK_K / 2, BLOCK_K / 2, units + i, a, row + i);
    s->a_step = a.transposed ? BLOCK_ROWS : 1;
    s->a_units = units + within;
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        s->a[i] = packed + (within + i) * (a.transposed ? 1 : BLOCK_K / 2);
    }
}

#else  // never reached
#define round_rows(...) __builtin_trap()
#define pack_b_pairs(...) __builtin_trap()
#define pack_a_pairs(...) __builtin_trap()
#endif
