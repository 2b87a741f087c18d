// Counting sorts: the scans of the router's, and the host's for the embedding.
//
// The router sorts the picks by expert in three steps: count what each chunk of 32 tokens puts in each
// bucket, scan the counts into offsets, and let a warp place its chunk. With two buckets and three chunks:
//
//     counts   chunk 0:  20 12       offsets    0  0       start   0 62 96
//              chunk 1:  12 20                 20 12
//              chunk 2:  30  2                 32 32
//
// So chunk 1's items for bucket 1 go to the places from 62 + 12 on.
#pragma once

#include <numeric>

#include "moe/cuda/memory.cuh"
#include "moe/cuda/reduce.cuh"

constexpr int CHUNK = 32;

// An exclusive scan down each column of counts, in place, which leaves the columns' totals in `start`. A
// block takes 32 columns, and each of its warps a stretch of the rows.
DEVICE void scan_columns(int *counts, int *start, int buckets, int chunks) {
    __shared__ int stretches[32][32];
    int bucket = (int)blockIdx.x * 32 + lane_id(), warps = (int)blockDim.x / 32;
    int each = (chunks - 1) / warps + 1, first = warp_id() * each;
    int end = bucket < buckets ? min(first + each, chunks) : 0, mine = 0, before = 0;
#pragma unroll 8
    for (int row = first; row < end; row++) mine += counts[(size_t)row * buckets + bucket];
    stretches[warp_id()][lane_id()] = mine;
    __syncthreads();
    for (int warp = 0; warp < warp_id(); warp++) before += stretches[warp][lane_id()];
#pragma unroll 8
    for (int row = first; row < end; row++) {
        int count = counts[(size_t)row * buckets + bucket];
        counts[(size_t)row * buckets + bucket] = before;
        before += count;
    }
    if (warp_id() == warps - 1 && bucket < buckets) start[bucket] = before;
}

// One block then turns those totals into the buckets' starts.
DEVICE void scan_totals(int *start, int buckets) {
    int bucket = (int)threadIdx.x, total = bucket < buckets ? start[bucket] : 0, before = block_prefix(total);
    if (bucket < buckets) start[bucket] = before;
    if (bucket == buckets - 1) start[buckets] = before + total;
}

// On the host: the indices that sort these keys, which lie in [0, limit). Equal keys stay in order.
inline std::vector<int> argsort(const int32_t *keys, int count, int limit) {
    std::vector<int> order(count), next(limit + 1);
    for (int i = 0; i < count; i++) next[keys[i] + 1]++;
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int i = 0; i < count; i++) order[next[keys[i]]++] = i;
    return order;
}
