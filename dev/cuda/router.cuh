// The router, from logits [N, E] to gates [N, E]: a softmax, then each token's k best experts, with ties to
// the lowest. A pick's gate is its score over the sum of the picked scores, and every other gate is zero.
// The rates are of bytes: one table of [N, E] read, and one written.
#pragma once

#include "shapes.cuh"

namespace router {

static Input<bf16> x;
static Input<float> logits, dgates;  // [N, E]
static float *sorted_dgate;          // [P] the picks' dgates, as the experts leave them
static int *plain_chosen;            // [N, k]
static Router r;
static bf16 *dlogits;  // [N, 2, padded E] the trainer's: rounded, and the remainder
static RouterScratch scratch;
static Options options;
static double *sums;

// Expert e's logit is this times x[e], so the first E columns of x can steer the router.
constexpr double WEIGHT = 0.125;

// Has the router find the shape's routing: x[e] becomes positive where the token picks expert e, and negative
// elsewhere. The reference's gates are then the softmax of the picked logits.
static void steer_tokens() {
    for (size_t n = 0; n < N; n++) {
        const int *places = &sorted.place[n * shape.k];
        bf16 *row = &x.host[n * C];
        for (size_t e = 0; e < E; e++) row[e] = (bf16)(-0.1 - fabs((float)row[e]) / 2);
        auto score = [&](int p) { return exp(WEIGHT * x[n * C + sorted.expert[p]]); };
        double total = 0;
        for (int i = 0; i < shape.k; i++) {
            row[sorted.expert[places[i]]] = (bf16)-x[n * C + sorted.expert[places[i]]];
            total += score(places[i]);
        }
        for (int i = 0; i < shape.k; i++) sorted.gate[places[i]] = (float)(score(places[i]) / total);
    }
    upload(x.device, x.host.data(), N * C);
}

static void set_up() {
    x = random_input<bf16>(N * C);
    steer_tokens();
    size_t padded = padded_experts(shape.E), chunks = ceil_div(N, CHUNK);
    std::vector<bf16> weight(padded * C, (bf16)0.0f);
    r.w.remainder = on_device(weight);
    for (size_t e = 0; e < E; e++) weight[e * C + e] = (bf16)WEIGHT;
    r.w.rounded = on_device(weight);
    r.partials = tensor_of<float>(2 * padded * C);
    for (float **table : {&r.logits, &r.scores, &scratch.dscores}) *table = tensor_of<float>(N * E);
    for (float **list : {&r.total, &r.lse, &r.entropy}) *list = tensor_of<float>(N);
    r.share = tensor_of<float>(E);
    r.dispatch = routing;
    scratch.counts = tensor_of<int>(chunks * E);
    scratch.tallies = tensor_of<float>((chunks + 1) * (TALLY_LOAD + 2 * E));
    scratch.arrivals = arrivals;
    dlogits = pool_take_zeros<bf16>(&tensors, N * 2 * padded);
    sums = pool_take_zeros<double>(&tensors, SUM_LOAD + E);
    options = {};
    options.dim = shape.C;
    options.experts = shape.E;
    options.top_k = shape.k;
    options.renormalize = true;
    options.gate_scale = 1;
}

static void route() {
    router_forward(r, sums, scratch, x.device, false, true, &options);
}

// ---------------------------------------------------------------------------------------------------------
// Forward

static void forward_reference(size_t n, double *gates) {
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

// dev/plain.cu's.
static void thread_per_token() {
    ENQUEUE_PLAIN(router_forward, N, shape.N, shape.E, shape.k, plain_chosen, routing.gates, r.scores, r.lse,
                  r.logits);
}

constexpr int PER_LANE = 4;  // experts

// sort_key packs a score and its expert into one integer. The next pick has the largest key below the last
// one's, and the k-th pick's key is the threshold for them all.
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
// E times. A warp can hold a whole row in its registers, read it once, and compare by shuffles.
static void warp_per_token() {
    if (shape.E > 32 * PER_LANE) return ladder_skip("a row does not fit its registers");
    ENQUEUE(warp_kernel, grid_of_warps(N), BLOCK, 0, routing.gates, r.logits, shape.N, shape.E, shape.k);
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
    ENQUEUE(stages_kernel, ceil_div(N, CHUNK), BLOCK, 0, r, shape.k);
}

static const Variant forward[] = {
    {"thread_per_token", thread_per_token, FP32_TOLERANCE},
    {"warp_per_token", warp_per_token, FP32_TOLERANCE},
    {"three_stages", three_stages, FP32_TOLERANCE},
};

// Logits are multiples of 1 / 4, so two are either tied or too far apart for rounding to swap. They lean
// towards the shape's routing.
static void climb_forward() {
    set_up();
    plain_chosen = tensor_of<int>(P);
    logits.host.resize(N * E);
    for (size_t i = 0; i < N * E; i++) logits.host[i] = (float)rint(4 * ladder_random(0, i)) / 4;
    for (size_t p = 0; p < P; p++) logits.host[sorted.token[p] * E + sorted.expert[p]] += 1.5f;
    upload(r.logits, logits.host.data(), N * E);
    climb({0, 2 * N * E * sizeof(float)}, N, {Output(routing.gates, E)}, forward_reference, forward);
}

// ---------------------------------------------------------------------------------------------------------
// Backward: from dgates, the aux loss and the z-loss to dlogits

// Token n's part of the objective, if its logit for expert `moved` were higher by `step`.
static double objective(size_t n, size_t moved, double step) {
    auto numerator = [&](size_t e) { return exp(logits[n * E + e] + (e == moved ? step : 0)); };
    double total = 0, picked = 0, gated = 0, aux = 0;
    for (size_t e = 0; e < E; e++) {
        total += numerator(e);
        aux += numerator(e) * shape.E * (sorted.start[e + 1] - sorted.start[e]) / (double)P;
    }
    for (int i = 0; i < shape.k; i++) {
        size_t e = sorted.expert[sorted.place[n * shape.k + i]];
        picked += numerator(e);
        gated += numerator(e) * dgates[n * E + e];
    }
    return gated / picked +
           (options.aux_weight * aux / total + options.z_weight * pow(log(total), 2)) / shape.N;
}

static void backward_reference(size_t n, double *dlogits) {
    for (size_t e = 0; e < E; e++) dlogits[e] = (objective(n, e, 1e-5) - objective(n, e, -1e-5)) / 2e-5;
}

// dev/plain.cu's.
static void thread_per_token_backward() {
    ENQUEUE_PLAIN(router_backward, N, shape.N, shape.E, scratch.dscores, dgates.device, routing.gates,
                  r.scores, r.lse, r.share);
}

// `thread_per_token` needs a table of dgates, which some kernel must first fill from the experts' sorted
// picks. The trainer fetches a token's k dgates from where the experts left them. As in the forward pass, 8
// lanes share a token's row, and it serves every kind of router. It writes dlogits as two parts in bf16, for
// the tensor cores.
static void from_the_picks() {
    router_backward(dlogits, scratch, {sorted_dgate, 1}, r, 1.0f / (float)N, &options);
    outputs[0] = Output(dlogits, E);
    outputs[0].read = [](double *values, const Output &, size_t n) {
        size_t padded = padded_experts(shape.E);
        Input<bf16> parts = downloaded(dlogits + n * 2 * padded, 2 * padded);
        for (size_t e = 0; e < E; e++) values[e] = parts[e] + parts[padded + e];
    };
}

static const Variant backward[] = {
    {"thread_per_token", thread_per_token_backward, FP32_TOLERANCE},
    {"from_the_picks", from_the_picks, FP32_TOLERANCE + BF16_ROUNDING *BF16_ROUNDING},
};

// The dgates are small, so that all three terms count.
static void climb_backward() {
    set_up();
    options.aux_weight = plain::AUX_WEIGHT;
    options.z_weight = plain::Z_WEIGHT;
    route();
    logits = downloaded(r.logits, N * E);
    dgates = random_input<float>(N * E, 0.01 / shape.N);
    std::vector<float> by_pick(P);
    for (size_t p = 0; p < P; p++) by_pick[p] = dgates.host[sorted.token[p] * E + sorted.expert[p]];
    sorted_dgate = on_device(by_pick);
    climb({0, 2 * N * E * sizeof(float)}, N, {Output(scratch.dscores, E)}, backward_reference, backward);
}

}  // namespace router
