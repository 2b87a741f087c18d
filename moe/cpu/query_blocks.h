// How threads share attention. for_each_query_block cuts every head into blocks of queries, and hands each to
// a function that has only the mathematics to do.
#pragma once

#include "moe/base/threads.h"
#include "moe/cpu/heads.h"
#include "moe/cpu/small_gemm.h"

enum { QUERY_BLOCK = 32, KEY_BLOCK = 64 };

// The tensors of a whole pass.
typedef struct {
    Heads heads;
    const real *qkv;
    real *y, *lse;
    real *dqkv;  // this and dy are NULL in the forward pass
    const real *dy;
    const KvCache *cache;  // NULL, or where the keys and values are: `cached` earlier tokens', then qkv's own
    int cached;
} Attention;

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

typedef struct {
    int b, head;
    int first, step;  // its blocks start at queries first, first + step...
    size_t lse;       // where its head starts in a tensor of [B, heads, T]
} HeadTask;

static int most_splits(Heads h) {
    return (int)ceil_div(32, (size_t)h.B * h.count);
}

static int count_splits(Heads h) {
    const int least_queries = 512;  // a split copies all of its head's keys and values
    return MAX(1, MIN(most_splits(h), h.T / least_queries));
}

static int count_tasks(Heads h) {
    return h.B * h.count * count_splits(h);
}

static HeadTask head_task(Heads h, int task) {
    int splits = count_splits(h), head = task / splits;
    return (HeadTask){head / h.count, head % h.count, task % splits * QUERY_BLOCK, splits * QUERY_BLOCK,
                      (size_t)head * h.T};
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
static void load_keys(QueryBlock *b, Qkv in, Rounding rounding, bool backward) {
    int T = in.k.rows, size = in.k.cols;
    real *own = b->p + (size_t)padded(T) * QUERY_BLOCK;  // what the block's scratch has left
    b->k = b->k_left = carve(&own, T, size);
    b->v = b->v_left = carve(&own, T, size);
    copy(b->k, in.k);
    copy(b->v, in.v);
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

// Lists the next task's part of qkv and of y, or of their gradients, for small_gemm to prefetch.
static void prefetch_next_head(const real *qkv, const real *y, Heads h, int task) {
    if (count_splits(h) > 1 || task + 1 == count_tasks(h)) return;
    HeadTask next = head_task(h, task + 1);
    Qkv in = qkv_of(qkv, h, next.b, next.head);
    Matrix parts[] = {head_of(y, h.count, h, next.b, next.head), in.q, in.v, in.k};
    for (size_t i = 0; i < COUNT_OF(parts); i++) coming_next.list[coming_next.count++] = parts[i];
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

static Qkv kv_sums(real *sums, Heads h, int task) {
    size_t slot = count_sharers(h) > 1 ? task : omp_get_thread_num();
    real *own = sums + slot * 2 * padded(h.T) * padded(h.size);
    Matrix dk = carve(&own, h.T, h.size);
    return (Qkv){.k = dk, .v = carve(&own, h.T, h.size)};
}

// Overwrites dqkv's dk and dv with the totals of the sharers' sums.
static void add_kv_sums(real *dqkv, real *sums, Heads h) {
    int sharers = count_sharers(h), tasks = count_tasks(h);
#pragma omp parallel for collapse(2)
    for (int task = 0; task < tasks; task += sharers) {
        for (int first = 0; first < h.T; first += QUERY_BLOCK) {
            int rows = MIN(QUERY_BLOCK, h.T - first);
            Qkv total = kv_sums(sums, h, task);
            Matrix dk = rows_of(total.k, first, rows), dv = rows_of(total.v, first, rows);
            for (int other = task + 1; other < task + sharers; other++) {
                Qkv part = kv_sums(sums, h, other);
                add_scaled(dk.data, 1, stored_row(part.k, first), rows * dk.stride);
                add_scaled(dv.data, 1, stored_row(part.v, first), rows * dv.stride);
            }
            HeadTask t = head_task(h, task);
            Qkv d = qkv_of(dqkv, h, t.b, t.head);
            copy(rows_of(d.k, first, rows), dk);
            copy(rows_of(d.v, first, rows), dv);
        }
    }
}

// ----------------------------------------------------------------------------------------------------------
// The loop

typedef void BlockFunction(const QueryBlock *block);

// Points a block at the queries from t on, and at the keys that they see.
INLINE void aim_block(QueryBlock *b, const Attention *a, HeadTask task, int t) {
    Heads h = a->heads;
    int queries = MIN(QUERY_BLOCK, h.T - t);
    b->position = a->cached + t;
    b->y = rows_of(head_of(a->y, h.count, h, task.b, task.head), t, queries);
    b->lse = a->lse + task.lse + t;
    b->k.rows = b->v.rows = b->dk.rows = b->dv.rows = b->position + queries;
    b->q.rows = b->dy.rows = b->dq.rows = b->pv.rows = queries;
}

static void forward_task(BlockFunction *attend, QueryBlock *b, const Attention *a, HeadTask task, Matrix q) {
    for (int t = task.first; t < a->heads.T; t += task.step) {
        aim_block(b, a, task, t);
        b->q = rows_of(q, t, b->y.rows);
        attend(b);
    }
}

// small_gemm needs padding, so a block's q, dy and dq are copies.
static void backward_task(BlockFunction *attend, QueryBlock *b, const Attention *a, HeadTask task, Matrix q,
                          Qkv sums) {
    Heads h = a->heads;
    Qkv d = qkv_of(a->dqkv, h, task.b, task.head);
    Matrix dy = head_of(a->dy, h.count, h, task.b, task.head);
    b->dk = sums.k;
    b->dv = sums.v;
    clear(sums.k.data, h.T * sums.k.stride);
    clear(sums.v.data, h.T * sums.v.stride);
    for (int t = task.first; t < h.T; t += task.step) {
        aim_block(b, a, task, t);
        copy(b->q, rows_of(q, t, b->q.rows));
        copy(b->dy, rows_of(dy, t, b->q.rows));
        attend(b);
        copy(rows_of(d.q, t, b->q.rows), b->dq);
    }
    if (count_sharers(h) > 1) return;
    copy(d.k, sums.k);
    copy(d.v, sums.v);
}

// A cache is read where it lies, and up to QUERY_BLOCK rows past its end are read and ignored.
static void for_each_query_block(BlockFunction *attend, Attention a, AttentionScratch scratch) {
    Heads h = a.heads;
    size_t own_size = query_scratch_size(a.cached + h.T, h.size, a.cache);
#pragma omp parallel
    {
        QueryBlock b = carve_block(scratch.blocks + omp_get_thread_num() * own_size, h.size);
        const real *loaded = NULL;  // a thread's next task may read the same keys
#pragma omp for nowait
        for (int i = 0; i < count_tasks(h); i++) {
            HeadTask task = head_task(h, i);
            Qkv in = qkv_of(a.qkv, h, task.b, task.head);
            if (a.cache) {
                b.k = b.k_left = cached_kv(*a.cache, h, task.head).k;
                b.v = b.v_left = cached_kv(*a.cache, h, task.head).v;
            } else if (in.k.data != loaded) {
                load_keys(&b, in, scratch.rounding, a.dqkv);
                loaded = in.k.data;
            }
            coming_next.count = 0;
            if (a.dqkv) prefetch_next_head(a.dqkv, a.dy, h, i);
            if (!a.cache) prefetch_next_head(a.qkv, a.y, h, i);
            if (a.dqkv) {
                backward_task(attend, &b, &a, task, in.q, kv_sums(scratch.kv_sums, h, i));
            } else {
                forward_task(attend, &b, &a, task, in.q);
            }
        }
    }
    if (a.dqkv && count_sharers(h) > 1) add_kv_sums(a.dqkv, scratch.kv_sums, h);
}
