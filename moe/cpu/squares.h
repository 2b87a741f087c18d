// The gradient's norm is a sum over pieces of the weights. With many experts and few tokens, fetching their
// gradients again just for that is a tenth of a step. So a piece's squares are summed as soon as it is
// written, while it is in the cache. `squares` has a sum for each piece of one weight, or NaN if unknown.
#pragma once

#include "moe/cpu/matrix.h"

enum { PIECE_SIZE = 4096 };

INLINE size_t count_pieces(size_t size) {
    return ceil_div(size, PIECE_SIZE);
}

// Compiled just once, so that a piece has the same sum whoever takes it.
static __attribute__((noinline)) real sum_of_squares(const real *x, size_t count) {
    __asm__("" : "+r"(count));  // or gcc would make a copy for PIECE_SIZE
    return dot(x, x, count);
}

// For each piece of `grad` that lies wholly within the rows just written.
static void note_squares(real *squares, const real *grad, Matrix written) {
    size_t first = written.data - grad, end = first + written.rows * written.stride;
    for (size_t i = ceil_div(first, PIECE_SIZE); i < end / PIECE_SIZE; i++)
        squares[i] = sum_of_squares(grad + i * PIECE_SIZE, PIECE_SIZE);
}

// For the pieces that were not noted. Every thread of a parallel region calls this, and none waits.
static void sum_squares_by_piece(real *squares, const real *grad, size_t size) {
#pragma omp for schedule(dynamic, 8) nowait
    for (size_t i = 0; i < count_pieces(size); i++) {
        size_t first = i * PIECE_SIZE;
        if (isnan(squares[i])) squares[i] = sum_of_squares(grad + first, MIN(PIECE_SIZE, size - first));
    }
}

// How many of a weight's gradients lie in noted pieces.
static size_t count_noted(const real *squares, size_t size) {
    size_t noted = 0;
    for (size_t i = 0; i < count_pieces(size); i++) noted += isnan(squares[i]) ? 0 : PIECE_SIZE;
    return noted;
}

// When a weight of this size is to get another gradient.
static void forget_squares(real *squares, size_t size) {
    for (size_t i = 0; squares && i < count_pieces(size); i++) squares[i] = NAN;
}
