// How threads share rows: a tensor's, the tokens', and the sorted picks'. No two write to the same number.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/matrix.h"

// Rows first up to end.
typedef struct {
    size_t first, end, count;
} Span;

INLINE Span span(size_t first, size_t end) {
    return (Span){first, end, end - first};
}

INLINE Matrix rows_in(const real *tensor, Span rows, int cols) {
    return matrix(tensor + rows.first * cols, (int)rows.count, cols);
}

static void clear_in_parallel(real *x, size_t rows, size_t cols) {
#pragma omp parallel for
    for (size_t row = 0; row < rows; row++) clear(x + row * cols, cols);
}

// ----------------------------------------------------------------------------------------------------------
// Tokens go in chunks. A sum over the tokens is taken in each chunk and then over the chunks, so its order is
// the same on any number of threads.

enum { CHUNK = 64 };

INLINE size_t count_chunks(size_t N) {
    return ceil_div(N, CHUNK);
}

INLINE Span tokens_in_chunk(size_t chunk, size_t N) {
    return span(chunk * CHUNK, MIN(N, (chunk + 1) * CHUNK));
}

static void sum_rows(real *total, Mode mode, const real *x, size_t rows, size_t cols) {
    if (mode == OVERWRITE) clear(total, cols);
    for (size_t row = 0; row < rows; row++) add_scaled(total, 1, x + row * cols, cols);
}

// ----------------------------------------------------------------------------------------------------------
// The sorted picks go in parts. `Dispatch`, in train_moe.c, has the picture: expert e has picks start[e] up
// to start[e + 1].

// The experts' work is laid end to end and cut into `parts` of equal cost, so that a collapsed router keeps
// every thread as busy as a balanced one. Loads of 300, 0 and 50 in two parts give part 0 about 200 of expert
// 0's picks, and part 1 all the rest. This returns one part's span of expert e's `count` items: its picks, or
// a weight's rows.
static Span span_in_part(const int *start, int E, int e, int part, int parts, int count) {
    const int64_t overhead = 24;  // reading an expert's weights costs about this many picks
    int64_t total = start[E] + overhead * E;
    int64_t begin = start[e] + overhead * e, cost = start[e + 1] - start[e] + overhead;
    int64_t from = MIN(MAX(total * part / parts - begin, 0), cost) * count / cost;
    int64_t to = MIN(MAX(total * (part + 1) / parts - begin, 0), cost) * count / cost;
    return span(from, to);
}

// A thread takes several parts of a large batch, so that a part's activations stay in the cache.
static int count_parts(const int *start, int E) {
    size_t threads = omp_get_max_threads(), most_picks = 2048;
    return (int)(threads * ceil_div(start[E], threads * most_picks));
}

static Span picks_in_part(const int *start, int E, int e, int part, int parts) {
    Span picks = span_in_part(start, E, e, part, parts, start[e + 1] - start[e]);
    return span(start[e] + picks.first, start[e] + picks.end);
}

// In a parallel region, the calling thread's span of the rows of one of expert e's weights.
static Span own_rows(const int *start, int E, int e, int rows) {
    return span_in_part(start, E, e, omp_get_thread_num(), omp_get_num_threads(), rows);
}
