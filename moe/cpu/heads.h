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
    Matrix q, k, v;
} Qkv;

// Head number `head` of sequence b, [T, size], in a tensor that has `heads` of them to a row.
static Matrix head_of(const real *tensor, int heads, Heads h, int b, int head) {
    return block(matrix(tensor, h.B * h.T, heads * h.size), b * h.T, head * h.size, h.T, h.size);
}

static Qkv qkv_of(const real *qkv, Heads h, int b, int head) {
    int heads = h.count + 2 * h.kv_count, kv = head / (h.count / h.kv_count);
    return (Qkv){
        .q = head_of(qkv, heads, h, b, head),
        .k = head_of(qkv, heads, h, b, h.count + kv),
        .v = head_of(qkv, heads, h, b, h.count + h.kv_count + kv),
    };
}

typedef struct {
    real *k, *v;  // [kv_count, capacity, size]
    int capacity;
} KvCache;

// The cache's keys and values for one query head, each [capacity, size].
static Qkv cached_kv(KvCache cache, Heads h, int head) {
    size_t offset = (size_t)(head / (h.count / h.kv_count)) * cache.capacity * h.size;
    return (Qkv){.k = matrix(cache.k + offset, cache.capacity, h.size),
                 .v = matrix(cache.v + offset, cache.capacity, h.size)};
}

// Copies one sequence's keys and values into the cache, from position `start` on.
static void append_to_cache(KvCache cache, int start, const real *qkv, Heads h) {
    for (int head = 0; head < h.count; head += h.count / h.kv_count) {
        Qkv fresh = qkv_of(qkv, h, 0, head), all = cached_kv(cache, h, head);
        copy(rows_of(all.k, start, h.T), fresh.k);
        copy(rows_of(all.v, start, h.T), fresh.v);
    }
}
