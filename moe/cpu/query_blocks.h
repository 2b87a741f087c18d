// How threads share attention. for_each_query_block cuts every head into blocks of queries, and hands each to
// a function that has only the mathematics to do.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/heads.h"
#include "moe/cpu/small_gemm.h"

enum { QUERY_BLOCK = 32, KEY_BLOCK = 64 };

// Some neighbouring queries of one head. The gradients are set only in the backward pass.
typedef struct {
    int position;           // the first query's, in its sequence
    Matrix q, y, dq, dy;    // [queries, size]
    real *lse;              // [queries]
    Matrix k, v, dk, dv;    // [keys, size], up to the last query's. dk and dv hold the earlier blocks' sums
    Matrix k_left, v_left;  // k and v as the left side of q_t and dy_t: themselves, or rounded to int16

    // Scratch
    Matrix pv;         // [queries, size]
    Matrix q_t, dy_t;  // [size, QUERY_BLOCK]
    real *p, *ds;      // [keys, QUERY_BLOCK] and [KEY_BLOCK, QUERY_BLOCK]
} QueryBlock;

typedef struct {
    real *blocks;       // query_scratch_size for each thread
    real *kv_sums;      // kv_sums_size, for the backward pass
    Rounding rounding;  // --precision's
} AttentionScratch;

// ----------------------------------------------------------------------------------------------------------
// A task is one query head of one sequence or, if those are too few for 32 threads, a split of a long head.
// Split 1 of 3 has query blocks 1, 4, 7 and so on, so that all splits cost about the same. The shape alone
// decides the cut, because it changes the order in which dk and dv are summed.

static int most_splits(Heads h) {
    return (int)ceil_div(32, (size_t)h.B * h.count);
}

static int count_splits(Heads h) {
    const int least_queries = 512;  // a split copies all of its head's keys and values
    return MAX(1, MIN(most_splits(h), h.T / least_queries));
}

// ----------------------------------------------------------------------------------------------------------
// A thread's working memory

// Without a cache, that includes a copy of the head's keys and values, and those again in int16.
static size_t query_scratch_size(int T, int size, bool with_cache) {
    size_t copies = with_cache ? 0 : (size_t)2 * padded(T) * (padded(size) + padded(size / 2 + 1));
    return copies + (size_t)(padded(T) + 5 * padded(size) + KEY_BLOCK) * QUERY_BLOCK;
}

// Takes a matrix, with small_gemm's padding, from the front of some memory.
static Matrix carve(real **memory, int rows, int cols) {
    Matrix whole = matrix(*memory, padded(rows), padded(cols));
    *memory = stored_row(whole, whole.rows);
    return block(whole, 0, 0, rows, cols);
}

// A block with all its scratch, and with room for the backward pass's q, dy and dq.
static QueryBlock carve_block(real *own, int size) {
    QueryBlock b = {.q = carve(&own, QUERY_BLOCK, size)};
    b.dy = carve(&own, QUERY_BLOCK, size);
    b.pv = b.dq = carve(&own, QUERY_BLOCK, size);
    b.q_t = carve(&own, size, QUERY_BLOCK);
    b.dy_t = carve(&own, size, QUERY_BLOCK);
    b.ds = carve(&own, KEY_BLOCK, QUERY_BLOCK).data;
    b.p = own;
    return b;
}

// Copies k and v, because their rows lie far apart in qkv and would evict each other from the L1 cache. Every
// block of queries reads them, so rounding them repays its cost in a long sequence. The other products stay
// in fp32, as each block would have to round its own p and ds.
static void load_keys(QueryBlock *b, Matrix k, Matrix v, Rounding rounding, bool backward) {
    int T = k.rows, size = k.cols;
    real *own = b->p + (size_t)padded(T) * QUERY_BLOCK;  // what the block's scratch has left
    b->k = b->k_left = carve(&own, T, size);
    b->v = b->v_left = carve(&own, T, size);
    copy(b->k, k);
    copy(b->v, v);
    if (rounding < TO_INT16 || T < 256 || size > 256) return;
    b->k_left = round_for_small_gemm(carve(&own, T, size / 2 + 1), b->k);
    if (backward) b->v_left = round_for_small_gemm(carve(&own, T, size / 2 + 1), b->v);
}

// Writes the transpose of a block's q or dy, in the format of the keys. It overwrites pv and dq.
INLINE void transpose_queries(Matrix to, Matrix from, const QueryBlock *b) {
    if (HAS_INT16 && b->k_left.rounding) {
        from = round_for_small_gemm(b->pv, from);
        from.cols++;  // for the units
    }
    copy_transposed(to, from);
}

// Lists a head's tensors, for small_gemm to prefetch.
static void prefetch_head(Head next) {
    Matrix parts[] = {next.dy, next.dq, next.dv, next.dk, next.y, next.q, next.v, next.k};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (parts[i].data) coming_next.list[coming_next.count++] = parts[i];
    }
}

// ----------------------------------------------------------------------------------------------------------
// dk and dv. A task sums them in memory of its own. Tasks that read the same keys leave their sums there, to
// be added up when all have finished.

// The tasks that read one key/value head.
static int count_sharers(Heads h) {
    return h.count / h.kv_count * count_splits(h);
}

// It has room for the most splits at any length, so that memory is in proportion to T.
static size_t kv_sums_size(Heads h) {
    bool may_share = h.count > h.kv_count || most_splits(h) > 1;
    size_t slots = MAX(omp_get_max_threads(), may_share * h.B * h.count * most_splits(h));
    return slots * 2 * padded(h.T) * padded(h.size);
}

// A task's dk (`which` is 0) or dv (1).
static Matrix kv_sum(real *sums, Heads h, int task, int which) {
    size_t slot = count_sharers(h) > 1 ? task : omp_get_thread_num();
    real *own = sums + (2 * slot + which) * padded(h.T) * padded(h.size);
    return carve(&own, h.T, h.size);
}

// Overwrites dqkv's dk and dv with the totals of the sharers' sums.
static void add_kv_sums(const Attention *a, real *sums) {
    Heads h = a->heads;
    int sharers = count_sharers(h), splits = count_splits(h);
#pragma omp parallel for collapse(3)
    for (int task = 0; task < h.B * h.count * splits; task += sharers) {
        for (int first = 0; first < h.T; first += QUERY_BLOCK) {
            for (int which = 0; which < 2; which++) {
                Matrix total = rows_of(kv_sum(sums, h, task, which), first, MIN(QUERY_BLOCK, h.T - first));
                for (int other = task + 1; other < task + sharers; other++) {
                    const real *part = stored_row(kv_sum(sums, h, other, which), first);
                    add_scaled(total.data, 1, part, total.rows * total.stride);
                }
                Head head = head_at(a, task / splits);
                copy(rows_of(which ? head.dv : head.dk, first, total.rows), total);
            }
        }
    }
}

// ----------------------------------------------------------------------------------------------------------
// The loop

typedef void BlockFunction(const QueryBlock *block);

// Points a block at a head's queries from t on, and at the keys that they see, and attends to them.
INLINE void attend_from(BlockFunction *attend, QueryBlock *b, const Attention *a, const Head *head, int t) {
    int queries = MIN(QUERY_BLOCK, a->heads.T - t);
    b->position = a->cached + t;
    b->y = rows_of(head->y, t, queries);
    b->lse = head->lse + t;
    b->k.rows = b->v.rows = b->dk.rows = b->dv.rows = b->position + queries;
    b->q.rows = b->dy.rows = b->dq.rows = b->pv.rows = queries;
    if (a->dqkv) {  // small_gemm needs padding, so here q, dy and dq are copies
        copy(b->q, rows_of(head->q, t, queries));
        copy(b->dy, rows_of(head->dy, t, queries));
        attend(b);
        copy(rows_of(head->dq, t, queries), b->dq);
    } else {
        b->q = rows_of(head->q, t, queries);
        attend(b);
    }
}

// A cache is read where it lies, and up to QUERY_BLOCK rows past its end are read and ignored.
static void for_each_query_block(BlockFunction *attend, Attention a, AttentionScratch scratch) {
    Heads h = a.heads;
    int splits = count_splits(h), tasks = h.B * h.count * splits;
    size_t own_size = query_scratch_size(a.cached + h.T, h.size, a.cache);
#pragma omp parallel
    {
        QueryBlock b = carve_block(scratch.blocks + omp_get_thread_num() * own_size, h.size);
        const real *loaded = NULL;  // a thread's next task may read the same keys
#pragma omp for nowait
        for (int task = 0; task < tasks; task++) {
            Head head = head_at(&a, task / splits);
            if (a.cache) {
                b.k = b.k_left = head.k;
                b.v = b.v_left = head.v;
            } else if (head.k.data != loaded) {
                load_keys(&b, head.k, head.v, scratch.rounding, a.dqkv);
                loaded = head.k.data;
            }
            coming_next.count = 0;
            if (!a.cache && splits == 1 && task + 1 < tasks) prefetch_head(head_at(&a, task + 1));
            if (a.dqkv) {
                Matrix dk = b.dk = kv_sum(scratch.kv_sums, h, task, 0);
                Matrix dv = b.dv = kv_sum(scratch.kv_sums, h, task, 1);
                clear(dk.data, h.T * dk.stride);
                clear(dv.data, h.T * dv.stride);
            }
            for (int t = task % splits * QUERY_BLOCK; t < h.T; t += splits * QUERY_BLOCK)
                attend_from(attend, &b, &a, &head, t);
            if (a.dqkv && count_sharers(h) == 1) {
                copy(head.dk, b.dk);
                copy(head.dv, b.dv);
            }
        }
    }
    if (a.dqkv && count_sharers(h) > 1) add_kv_sums(&a, scratch.kv_sums);
}
