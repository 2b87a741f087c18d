// Causal attention, backward, on the shapes of attention.cuh. For each query and each key that it sees:
//
//     dp = dy . v     ds = p (dp - dy . y) / sqrt(D)     dq += ds k     dk += ds q     dv += p dy
#pragma once

#include "attention.cuh"

namespace attention {

static Input<bf16> dy;
static Input<bf16> saved_y;
static Input<float> saved_lse;  // in base 2
static bf16 *dqkv;
static float *dscores;       // like `scores`
static float *no_rotation;   // RoPE's table, since the trainer's kernels take dq and dk back through RoPE too
static SoftmaxStats *stats;  // the trainer's scratch

// Token n's dq is from the keys up to it, and its dk and dv are from the queries from it on.
static void backward_reference(size_t n, double *row) {
    size_t width = qkv_row_width(h), first = n - n % h.T;
    std::fill_n(row, width, 0);
    for (size_t head = 0; head < (size_t)h.count; head++) {
        size_t q = head * D, k = A + head / (h.count / h.kv_count) * D, v = k + (size_t)h.kv_count * D;
        for (size_t other = first; other < first + h.T; other++) {
            size_t query = std::max(n, other), key = std::min(n, other), out = query * A + q;
            double s = exact_dot(qkv, query * width + q, qkv, key * width + k, D), delta = 0;
            double p = exp2(s * SCALE - saved_lse[first * h.count + head * h.T + query % h.T]);
            for (int i = 0; i < D; i++) delta += dy[out + i] * saved_y[out + i];
            double ds = p * (exact_dot(dy, out, qkv, key * width + v, D) - delta) / sqrt(D);
            for (int i = 0; i < D; i++) {
                if (n == query) row[q + i] += ds * qkv[key * width + k + i];
                if (n == key) row[k + i] += ds * qkv[query * width + q + i];
                if (n == key) row[v + i] += p * dy[out + i];
            }
        }
    }
}

static float *cleared_dqkv() {
    clear(output_in_fp32(), qkv.host.size());
    return output_in_fp32();
}

// dev/plain.cu's. It reads the T x T matrix that the forward pass saved.
static void thread_per_query() {
    if (skipped_as_grouped()) return;
    ENQUEUE_PLAIN(attention_backward, (size_t)N * h.count, N, h.T, A, h.count, cleared_dqkv(), dscores,
                  dy.in_fp32(), scores, qkv.in_fp32());
}

// ---------------------------------------------------------------------------------------------------------

struct Tensors {
    float *dqkv;
    const float *dy, *y, *qkv, *lse;
    const float *saved_p;  // or null
    Heads h;
};

static Tensors tensors_with(const float *saved_p) {
    return {cleared_dqkv(), dy.in_fp32(), saved_y.in_fp32(), qkv.in_fp32(), lse, saved_p, h};
}

// A warp shares a head's 64 numbers, and a lane holds two of them.
DEVICE float2 pair_at(const float *head) {
    return ((const float2 *)head)[lane_id()];
}

DEVICE float warp_dot(float2 a, float2 b) {
    return warp_sum(a.x * b.x + a.y * b.y);
}

DEVICE void add_scaled(float2 &total, float scale, float2 x) {
    total = {total.x + scale * x.x, total.y + scale * x.y};
}

DEVICE void add_atomically(float *head, float scale, float2 x) {
    atomicAdd(head + 2 * lane_id(), scale * x.x);
    atomicAdd(head + 2 * lane_id() + 1, scale * x.y);
}

// All that one query and one key have to give each other.
struct Meeting {
    float2 q, k, dy;
    float p, ds;
};

DEVICE Meeting meet(const Tensors &t, size_t task, size_t query, size_t key) {
    HeadOffsets at = offsets_of(t.h, task);
    size_t width = qkv_row_width(t.h), out = at.y + query * t.h.count * D;
    float2 q = pair_at(t.qkv + at.q + query * width), k = pair_at(t.qkv + at.k + key * width);
    float2 v = pair_at(t.qkv + at.v + key * width), dy = pair_at(t.dy + out), y = pair_at(t.y + out);
    float p =
        t.saved_p ? t.saved_p[out / D * t.h.T + key] : exp2f(warp_dot(q, k) * SCALE - t.lse[at.lse + query]);
    return {q, k, dy, p, p * warp_dot(dy, {v.x - y.x, v.y - y.y}) / sqrtf(D)};
}

static __global__ void query_kernel(Tensors t, bool adds_to_keys) {
    size_t query = grid_warp(), width = qkv_row_width(t.h);
    if (query >= (size_t)t.h.T) return;
    HeadOffsets at = offsets_of(t.h, blockIdx.y);
    float2 dq = {};
    for (size_t key = 0; key <= query; key++) {
        Meeting m = meet(t, blockIdx.y, query, key);
        add_scaled(dq, m.ds, m.k);
        if (!adds_to_keys) continue;
        add_atomically(t.dqkv + at.k + key * width, m.ds, m.q);
        add_atomically(t.dqkv + at.v + key * width, m.p, m.dy);
    }
    ((float2 *)(t.dqkv + at.q + query * width))[lane_id()] = dq;
}

// In `thread_per_query` a warp's lanes are in 32 different heads or rows. Here they share one, so that every
// access is coalesced. And since y = p v, the sum over the keys of p dp is just dy . y, which saves a pass.
static void warp_per_query() {
    if (skipped_as_grouped()) return;
    ENQUEUE(query_kernel, grid_of_queries(BLOCK_WARPS), BLOCK, 0, tensors_with(scores), true);
}

// `warp_per_query` needs T x T numbers kept for every head of every layer. One more dot product gives a score
// again, and p = exp(s - lse). That is slower here, and is FlashAttention's way to save the memory.
static void recomputed() {
    ENQUEUE(query_kernel, grid_of_queries(BLOCK_WARPS), BLOCK, 0, tensors_with(nullptr), true);
}

// A warp takes a key, and goes through the queries of each head that shares it.
static __global__ void key_kernel(Tensors t) {
    size_t key = grid_warp(), width = qkv_row_width(t.h), group = t.h.count / t.h.kv_count;
    if (key >= (size_t)t.h.T) return;
    float2 dk = {}, dv = {};
    for (size_t task = blockIdx.y * group; task < (blockIdx.y + 1) * group; task++) {
        for (size_t query = key; query < (size_t)t.h.T; query++) {
            Meeting m = meet(t, task, query, key);
            add_scaled(dk, m.ds, m.q);
            add_scaled(dv, m.p, m.dy);
        }
    }
    HeadOffsets at = offsets_of(t.h, blockIdx.y * group);
    ((float2 *)(t.dqkv + at.k + key * width))[lane_id()] = dk;
    ((float2 *)(t.dqkv + at.v + key * width))[lane_id()] = dv;
}

// `recomputed` makes four atomic additions each time that a query meets a key. Here they meet twice: once in
// a kernel that owns the query, and once in one that owns the key. Every sum then stays in registers.
static void two_kernels() {
    Tensors t = tensors_with(nullptr);
    ENQUEUE(query_kernel, grid_of_queries(BLOCK_WARPS), BLOCK, 0, t, false);
    ENQUEUE(key_kernel, dim3(grid_of_warps(h.T), h.B * h.kv_count), BLOCK, 0, t);
}

// ---------------------------------------------------------------------------------------------------------

// `two_kernels` loads rows and shuffles for every pair. For a tile of queries and a tile of keys, each of the
// sums is a matrix product. The trainer's two kernels give those to the tensor cores, as its forward pass
// does.
static void tensor_cores() {
    attention_backward(dqkv, stats, dy.device, y, lse, qkv.device, no_rotation, h);
}

// The reference takes the saved y, which is in bf16, and the first variant does without it. A sum has up to
// 12,288 terms. The tensor cores' variants round p, ds and the result.
static const Variant backward[] = {
    {"thread_per_query", thread_per_query, 2 * BF16_ROUNDING},
    {"warp_per_query", warp_per_query, 5 * FP32_TOLERANCE},
    {"recomputed", recomputed, 5 * FP32_TOLERANCE},
    {"two_kernels", two_kernels, 5 * FP32_TOLERANCE},
    {"mma_sync", tensor_cores, 3 * BF16_ROUNDING},
    {"wgmma", on_hopper<tensor_cores>, 3 * BF16_ROUNDING},
};

static void climb_backward() {
    size_t size = (size_t)N * A, queries = size / D;
    dy = random_input<bf16>(size);
    dqkv = tensor_of<bf16>(qkv.host.size());
    stats = tensor_of<SoftmaxStats>((size_t)h.B * h.count * stats_length(h.T));
    std::vector<float> table((size_t)h.T * D);
    for (size_t i = 0; i < table.size(); i++) table[i] = i % D < D / 2 ? 1 : 0;  // cosines, then sines
    no_rotation = on_device(table);

    if (h.kv_count == h.count) {
        dscores = tensor_of<float>(queries * h.T);
        ENQUEUE_PLAIN(attention_forward, queries, N, h.T, A, h.count, tensor_of<float>(size), scores,
                      qkv.in_fp32());
    }
    attention_forward(y, lse, qkv.device, h);
    saved_y = downloaded(y, size);
    saved_lse = downloaded(lse, queries);
    climb({4 * size * (h.T + 1), 0}, N, {Output(dqkv, qkv_row_width(h))}, backward_reference, backward);
}

}  // namespace attention
