// The router, from logits [N, E] to gates [N, E]: a softmax, then each token's k best experts, with ties to
// the lowest. A pick's gate is its score over the sum of the picked scores, and every other gate is zero.
// The rate is of bytes: the logits read once and the gates written once.
#pragma once

#include "shapes.cuh"

namespace router {

static Input<float> logits;
static Router r;

static void reference(size_t n, double *gates) {
    std::fill_n(gates, E, 0);
    double picked = 0;
    for (size_t e = 0; e < E; e++) {
        int ahead = 0;
        for (size_t other = 0; other < E; other++) {
            double lead = logits[n * E + other] - logits[n * E + e];
            ahead += lead > 0 || (lead == 0 && other < e);
        }
        if (ahead < shape.k) picked += gates[e] = exp(logits[n * E + e]);
    }
    for (size_t e = 0; e < E; e++) gates[e] /= picked;
}

// Every variant picks alike. sort_key packs a score and its expert into one integer. The next pick has the
// largest key below the last one's, and the k-th pick's key is the threshold for them all.
static __global__ void thread_kernel(float *gates, const float *logits, int N, int E, int k) {
    if (grid_thread() >= (size_t)N) return;
    const float *row = logits + grid_thread() * E;
    float *scores = gates + grid_thread() * E, max_logit = -INFINITY, total = 0, picked = 0;
    for (int e = 0; e < E; e++) max_logit = fmaxf(max_logit, row[e]);
    for (int e = 0; e < E; e++) total += expf(row[e] - max_logit);
    for (int e = 0; e < E; e++) scores[e] = expf(row[e] - max_logit) / total;
    SortKey threshold = ~(SortKey)0;
    for (int pick = 0; pick < k; pick++) {
        SortKey best = 0;
        for (int e = 0; e < E; e++) {
            SortKey key = sort_key(scores[e], e, E);
            if (key < threshold) best = max(best, key);
        }
        threshold = best;
    }
    for (int e = 0; e < E; e++) picked += sort_key(scores[e], e, E) >= threshold ? scores[e] : 0;
    for (int e = 0; e < E; e++) scores[e] = sort_key(scores[e], e, E) >= threshold ? scores[e] / picked : 0;
}

// The CPU's loops, with a thread for each token.
static void thread_per_token() {
    LAUNCH(thread_kernel, grid_of_threads(N), BLOCK, 0, stream, routing.gates, r.logits, shape.N, shape.E,
           shape.k);
}

constexpr int PER_LANE = 4;  // experts

static __global__ void warp_kernel(float *gates, const float *logits, int N, int E, int k) {
    if (grid_warp() >= (size_t)N) return;
    size_t row = grid_warp() * E;
    float scores[PER_LANE], max_logit = -INFINITY, total = 0, picked = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        int e = 32 * i + lane_id();
        scores[i] = e < E ? logits[row + e] : -INFINITY;
        max_logit = fmaxf(max_logit, scores[i]);
    }
    max_logit = warp_max(max_logit);
    UNROLL for (float &score : scores) total += score = expf(score - max_logit);
    total = warp_sum(total);

    SortKey keys[PER_LANE], threshold = ~(SortKey)0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        scores[i] /= total;
        keys[i] = sort_key(scores[i], 32 * i + lane_id(), 32 * PER_LANE);
    }
    for (int pick = 0; pick < k; pick++) {
        SortKey best = 0;
        UNROLL for (SortKey key : keys) best = key < threshold ? max(best, key) : best;
        threshold = warp_max(best);
    }
    UNROLL for (int i = 0; i < PER_LANE; i++) picked += scores[i] = keys[i] >= threshold ? scores[i] : 0;
    picked = warp_sum(picked);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        int e = 32 * i + lane_id();
        if (e < E) gates[row + e] = scores[i] / picked;
    }
}

// In `thread_per_token` a warp's lanes are a row apart, so no access is coalesced, and each goes over its row
// k + 5 times. A warp can hold a whole row in its registers, read it once, and compare by shuffles.
static void warp_per_token() {
    if (shape.E > 32 * PER_LANE) return ladder_skip("a row does not fit its registers");
    LAUNCH(warp_kernel, grid_of_warps(N), BLOCK, 0, stream, routing.gates, r.logits, shape.N, shape.E,
           shape.k);
}

static __global__ void stages_kernel(Router r, int k) {
    Token t = my_token(r.dispatch);
    score_experts(r, t, false);
    tokens_choose(r, t, k, false);
    set_gates(r, t, {false, true, 1});
}

// `warp_per_token` knows one way to route, takes 128 experts at most, and keeps nothing for the backward pass
// or the losses. The trainer has 8 lanes for each token, and scores, picks and gates in three stages that
// meet in memory, so that expert choice or a forced routing can replace the middle one. This variant shows
// the cost.
static void three_stages() {
    LAUNCH(stages_kernel, ceil_div(N, CHUNK), BLOCK, 0, stream, r, shape.k);
}

static const Variant variants[] = {
    {"thread_per_token", thread_per_token, FP32_TOLERANCE},
    {"warp_per_token", warp_per_token, FP32_TOLERANCE},
    {"three_stages", three_stages, FP32_TOLERANCE},
};

// Logits are multiples of 1 / 4, so two are either tied or too far apart for rounding to swap. They lean
// towards the shape's routing.
static void set_up_and_climb() {
    logits.host.resize(N * E);
    for (size_t i = 0; i < N * E; i++) logits.host[i] = (float)rint(4 * ladder_random(0, i)) / 4;
    for (size_t p = 0; p < P; p++) logits.host[sorted.token[p] * E + expert_of(p)] += 1.5f;
    r = {};
    r.logits = logits.device = on_device(logits.host);
    r.scores = tensor_of<float>(N * E);
    r.total = tensor_of<float>(N);
    r.lse = tensor_of<float>(N);
    r.entropy = tensor_of<float>(N);
    r.dispatch = routing;
    UsefulWork work = {0, (double)(2 * N * E * sizeof(float))};
    climb(shape.name, shape.timed, work, N, {Output(routing.gates, E)}, reference, variants);
}

static void run() {
    ladder_title("Router: softmax and top-k");
    for_each_layer_shape(set_up_and_climb);
}

}  // namespace router
