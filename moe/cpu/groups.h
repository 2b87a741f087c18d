// gemm's packing for the rounded formats. A group of two or four neighbours along K goes in the room of one
// float. For integers a first pass measures each vector, and notes its unit for the micro-kernel.
#pragma once

#include "moe/cpu/micro_kernel.h"

enum { AT_ONCE = 4 };  // rows that are read side by side, so that no sum waits for the one before

#if HAS_INT16

// For when K runs along the stored rows. Rounds AT_ONCE of them from `first` on, into rows of groups that
// are `stride` apart. It writes whole vectors, and repeats the matrix's last row if there are too few.
INLINE void group_rows(real *groups, size_t stride, real *units, Matrix m, int first, Rounding rounding) {
    const real *x[AT_ONCE];
    vec sizes[AT_ONCE];
    int K = m.cols, G = group_size(rounding), k = 0;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        x[i] = stored_row(m, MIN(first + i, m.rows - 1));
        sizes[i] = (vec){0};
    }
    for (; k + LANES <= K; k += LANES) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) sizes[i] = measure(sizes[i], load_all(x[i] + k), rounding);
    }
    real per_unit[AT_ONCE] = {0};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        if (rounding == TO_BF16) break;
        if (k < K) sizes[i] = measure(sizes[i], load_some(x[i] + k, K - k), rounding);
        units[i] = unit_of_lanes(sizes[i], rounding);
        per_unit[i] = 1 / units[i];
    }
    for (int i = 0; i < AT_ONCE; i++) {
        const real *next = stored_row(m, MIN(first + 2 * TILE_ROWS + i, m.rows - 1));
        vec *out = (vec *)(groups + i * stride), in[4];
        for (k = 0; k + G * LANES <= K; k += G * LANES) {
            UNROLL for (int g = 0; g < G; g++) {
                in[g] = load_all(x[i] + k + g * LANES);
                if (g * LANES % LINE == 0) __builtin_prefetch(next + k + g * LANES);
            }
            *out++ = group_along(in, per_unit[i], rounding);
        }
        if (k == K) continue;
        UNROLL for (int g = 0; g < G; g++) in[g] = load_some(x[i] + k + g * LANES, K - k - g * LANES);
        *out = group_along(in, per_unit[i], rounding);
    }
}

// The units of the stored columns, and their inverses. It writes whole vectors.
INLINE void measure_columns(real *units, real *per_unit, Matrix m, Rounding rounding) {
    int K = m.rows, cols = m.cols, room = (int)ceil_div(cols, LANES) * LANES, k = 0;
    vec *sizes = (vec *)units;
    clear(units, room);
    for (; k + AT_ONCE <= K; k += AT_ONCE) {
        const real *x[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            x[i] = stored_row(m, k + i);
            prefetch_row(m, k + i + 2 * AT_ONCE, cols);
        }
        for (int j = 0; j < cols; j += LANES) {
            vec size = sizes[j / LANES];
            UNROLL for (int i = 0; i < AT_ONCE; i++) size =
                measure(size, load_some(x[i] + j, cols - j), rounding);
            sizes[j / LANES] = size;
        }
    }
    for (; k < K; k++) {
        for (int j = 0; j < cols; j += LANES)
            sizes[j / LANES] = measure(sizes[j / LANES], load_some(stored_row(m, k) + j, cols - j), rounding);
    }
#pragma omp simd
    for (int j = 0; j < room; j++) {
        units[j] = unit_of(units[j], units[j], rounding);
        per_unit[j] = 1 / units[j];
    }
}

// For when K runs down the stored columns. Rounds them into panels of [K / group size, width] groups.
INLINE void group_columns(real *groups, real *units, Matrix m, int width, Rounding rounding) {
    static _Thread_local _Alignas(64) real per_unit[BLOCK_COLS];
    int K = m.rows, cols = m.cols, G = group_size(rounding), depth = (int)ceil_div(K, G);
    if (rounding != TO_BF16) measure_columns(units, per_unit, m, rounding);
    for (int k = 0; k < K; k += G) {
        const real *x[4];
        UNROLL for (int g = 0; g < G; g++) {
            x[g] = stored_row(m, MIN(k + g, K - 1));
            if (rounding == TO_BF16) prefetch_row(m, k + 12 + g, cols);
        }
        real *out = groups + k / G * width;
        vec in[4];
        int first = 0;
        for (; first + width <= cols && k + G <= K; first += width, out += width * depth) {
            UNROLL for (int j = 0; j < width; j += LANES) {
                UNROLL for (int g = 0; g < G; g++) in[g] = load_all(x[g] + first + j);
                *(vec *)(out + j) = group_across(in, load_all(per_unit + first + j), rounding);
            }
        }
        for (int j = first; j < cols; j += LANES) {  // the ragged edges
            UNROLL for (int g = 0; g < G; g++) in[g] = load_some(x[g] + j, k + g < K ? cols - j : 0);
            *(vec *)(groups + (j / width * depth + k / G) * width + j % width) =
                group_across(in, load_all(per_unit + j), rounding);
        }
    }
}

// The two loops above, compiled once for each rounding.
static __attribute__((noinline)) void round_rows(real *groups, size_t stride, real *units, Matrix m,
                                                 int first) {
    UNROLL for (Rounding each = TO_BF16; each <= TO_INT8_UNBIASED; each++) {
        if (is_built(each) && m.rounding == each) group_rows(groups, stride, units, m, first, each);
    }
}

INLINE void round_columns(real *groups, real *units, Matrix m, int width) {
    UNROLL for (Rounding each = TO_BF16; each <= TO_INT8_UNBIASED; each++) {
        if (is_built(each) && m.rounding == each) group_columns(groups, units, m, width, each);
    }
}

// int8's A is unsigned, and so too large by 128. Each column's sums start at minus 128 times its total, which
// takes that back out. This also makes B signed.
INLINE void offset_columns(real *starts, real *packed, int cols, int depth) {
    for (int j = 0; j < cols; j += TILE_COLS) {
        vec *b = (vec *)(packed + j * depth), totals[TILE_VECTORS] = {0};
        for (int k = 0; k < depth; k++, b += TILE_VECTORS) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = (vec)((ivec)b[v] ^ INT8_OFFSETS);
            add_group_products(totals, ((vec)INT8_OFFSETS)[0], b, TILE_VECTORS, TO_INT8);
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)((vec *)(starts + j))[v] = (vec)(-(ivec)totals[v]);
    }
}

// pack_b, with panels of [s->K, TILE_COLS] groups.
static __attribute__((noinline)) void pack_b_groups(Strip *s, real *packed, Matrix b, int cols) {
    static _Thread_local _Alignas(64) real units[BLOCK_COLS], starts[BLOCK_COLS];
    b.rounding = to_nearest(b.rounding);  // stochastic rounding is for A alone
    if (!b.transposed) round_columns(packed, units, b, TILE_COLS);
    for (int j = 0; j < cols && b.transposed; j += LANES) {
        _Alignas(64) real rows[LANES * BLOCK_K / 2];
        for (int i = 0; i < LANES; i += AT_ONCE)
            round_rows(rows + i * BLOCK_K / 2, BLOCK_K / 2, units + j + i, b, j + i);
        copy_transposed(matrix(packed + j / TILE_COLS * TILE_COLS * s->K + j % TILE_COLS, s->K, TILE_COLS),
                        block(matrix(rows, LANES, BLOCK_K / 2), 0, 0, LANES, s->K));
    }
    if (HAS_VNNI && b.rounding == TO_INT8) offset_columns(starts, packed, cols, s->K);
    s->b_units = units;
    s->b_starts = starts;
}

// Points the strip at A's rows from `row` on. It rounds several strips at a time.
static __attribute__((noinline)) void pack_a_groups(Strip *s, real *packed, Matrix a, int row) {
    static _Thread_local _Alignas(64) real units[BLOCK_ROWS];
    int within = row % (a.transposed ? BLOCK_ROWS : 2 * TILE_ROWS);
    a.rounding = s->rounding;
    if (within == 0 && a.transposed)
        round_columns(packed, units, rows_of(a, row, MIN(BLOCK_ROWS, a.cols - row)), BLOCK_ROWS);
    for (int i = 0; within == 0 && !a.transposed && i < MIN(2 * TILE_ROWS, a.rows - row); i += AT_ONCE)
        round_rows(packed + i * BLOCK_K / 2, BLOCK_K / 2, units + i, a, row + i);
    s->a_step = a.transposed ? BLOCK_ROWS : 1;
    s->a_units = units + within;
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        s->a[i] = packed + (within + i) * (a.transposed ? 1 : BLOCK_K / 2);
    }
}

#else  // never reached
#define round_rows(...) __builtin_trap()
#define pack_b_groups(...) __builtin_trap()
#define pack_a_groups(...) __builtin_trap()
#endif
