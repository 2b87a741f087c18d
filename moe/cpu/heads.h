// Where attention's heads lie: in qkv, and in sampling's key/value cache.
#pragma once

#include "moe/cpu/matrix.h"

// A row of qkv holds `count` query heads, then `kv_count` key heads, then as many value heads. With 4 and 2
// (grouped-query attention) it is q0 q1 q2 q3 k0 k1 v0 v1, and q0 and q1 both read k0 and v0.
typedef struct {
    int B, T;
    int count, kv_count;
    int size;  // of one head
} Heads;

typedef struct {
    real *data;  // [2 kv_count, capacity, size]: the key heads, and then the value heads
    int capacity;
} KvCache;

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

// The part of those that belongs to one query head of one sequence.
typedef struct {
    Matrix q, k, v, y, dq, dk, dv, dy;  // [T, size]
    real *lse;                          // [T]
} Head;

// Head number `head` of sequence b, [T, size], in a tensor that has `heads` of them to a row.
static Matrix head_of(const real *tensor, int heads, Heads h, int b, int head) {
    if (!tensor) return (Matrix){0};
    return block(matrix(tensor, h.B * h.T, heads * h.size), b * h.T, head * h.size, h.T, h.size);
}

static Matrix cached_head(KvCache cache, Heads h, size_t head) {
    return matrix(cache.data + head * cache.capacity * h.size, cache.capacity, h.size);
}

// `index` counts the query heads of all B sequences.
INLINE Head head_at(const Attention *a, int index) {
    Heads h = a->heads;
    int b = index / h.count, q = index % h.count, heads = h.count + 2 * h.kv_count;
    int k = h.count + q / (h.count / h.kv_count), v = k + h.kv_count;
    return (Head){
        .q = head_of(a->qkv, heads, h, b, q),
        .k = a->cache ? cached_head(*a->cache, h, k - h.count) : head_of(a->qkv, heads, h, b, k),
        .v = a->cache ? cached_head(*a->cache, h, v - h.count) : head_of(a->qkv, heads, h, b, v),
        .y = head_of(a->y, h.count, h, b, q),
        .dq = head_of(a->dqkv, heads, h, b, q),
        .dk = head_of(a->dqkv, heads, h, b, k),
        .dv = head_of(a->dqkv, heads, h, b, v),
        .dy = head_of(a->dy, h.count, h, b, q),
        .lse = a->lse + (size_t)index * h.T,
    };
}

// Copies one sequence's keys and values into the cache, from position `start` on.
static void append_to_cache(KvCache cache, int start, const real *qkv, Heads h) {
    for (int head = 0; head < 2 * h.kv_count; head++) {
        Matrix fresh = head_of(qkv, h.count + 2 * h.kv_count, h, 0, h.count + head);
        copy(rows_of(cached_head(cache, h, head), start, h.T), fresh);
    }
}
