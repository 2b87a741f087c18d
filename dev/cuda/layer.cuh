// The ladders' last variants put together: one MoE layer. Forward is the router, the sort, both products and
// the combine, counted as 6 N k F C FLOPs. Backward is the gradients of x and of every weight, the router's
// too, counted as twice that. Published figures for ScatterMoE and SonicMoE time and count the same things.
#pragma once

#include "shapes.cuh"

namespace layer {

static Input<bf16> x, dout, up, down;
static Experts ex;
static bf16 *out;  // [N, C] the layer's output, or the gradient of x
static bf16 *dlogits;
static float *dgate, *workspace;
static Router router;
static RouterScratch scratch;
static Options options;
static double *sums;

// Expert e's logit is this times x[e], so the first E columns of x can steer the router.
constexpr double ROUTER_WEIGHT = 0.125;

// Calls visit(e, f, gate, a, b) for each hidden unit of each of the token's picks, with SwiGLU's two inputs.
template <typename Visitor>
static void for_each_unit(size_t n, Visitor visit) {
    for (int i = 0; i < shape.k; i++) {
        size_t p = sorted.place[n * shape.k + i], e = expert_of(p);
        for (size_t f = 0; f < F; f++) {
            size_t row = (e * 2 * F + f) * C;
            visit(e, f, sorted.gate[p], exact_dot(x, n * C, up, row, C),
                  exact_dot(x, n * C, up, row + F * C, C));
        }
    }
}

static void forward_reference(size_t n, double *row) {
    std::fill_n(row, C, 0);
    for_each_unit(n, [&](size_t e, size_t f, double gate, double a, double b) {
        double h = gate * a / (1 + exp(-a)) * b;
        for (size_t c = 0; c < C; c++) row[c] += down[(e * C + c) * F + f] * h;
    });
}

// A pick's logit gets gate (dgate - the gates' mean of dgate), as the router's own losses are off.
// Only dx is compared here. gemm_gradient.cuh checks the weights' kernel, and `make test` every gradient.
static void backward_reference(size_t n, double *dx) {
    std::fill_n(dx, C, 0);
    std::vector<double> gated_dgate(E);
    double mean = 0;
    for_each_unit(n, [&](size_t e, size_t f, double gate, double a, double b) {
        double d = 0, s = 1 / (1 + exp(-a));
        for (size_t c = 0; c < C; c++) d += gate * dout[n * C + c] * down[(e * C + c) * F + f];
        double da = d * b * s * (1 + a * (1 - s)), db = d * a * s;
        size_t row = (e * 2 * F + f) * C;
        for (size_t c = 0; c < C; c++) dx[c] += da * up[row + c] + db * up[row + F * C + c];
        gated_dgate[e] += db * b;
        mean += db * b;
    });
    for (int i = 0; i < shape.k; i++) {
        size_t p = sorted.place[n * shape.k + i], e = expert_of(p);
        dx[e] += ROUTER_WEIGHT * (gated_dgate[e] - sorted.gate[p] * mean);
    }
}

static void route() {
    router_forward(router, sums, scratch, x.device, false, true, &options);
}

static void trainer_forward() {
    route();
    experts_forward(ex, x.device, picks);
    combine_alone(out, nullptr, ex.y);
}

static void trainer_backward() {
    experts_backward(dgate, ex, OVERWRITE, workspace, dout.device, x.device, picks);
    router_backward(dlogits, scratch, {dgate, dgate_parts(shape.F)}, router, 1, &options);
    router_logits_backward(out, router, dlogits, x.device, shape.C);
    combine_alone(out, out, ex.y);
}

// h, each pick's result and their sum are each rounded, and in the backward pass so is pre.
static const Variant forward_variants[] = {
    {"trainer", trainer_forward, 3 * BF16_ROUNDING},
    {"wgmma", on_hopper<trainer_forward>, 3 * BF16_ROUNDING},
};
static const Variant backward_variants[] = {
    {"trainer", trainer_backward, 4 * BF16_ROUNDING},
    {"wgmma", on_hopper<trainer_backward>, 4 * BF16_ROUNDING},
};

// Has the router find the shape's routing: x[e] becomes positive where the token picks expert e, and negative
// elsewhere. The reference's gates are then the softmax of the picked logits.
static void steer_tokens() {
    for (size_t n = 0; n < N; n++) {
        const int *places = &sorted.place[n * shape.k];
        bf16 *row = &x.host[n * C];
        for (size_t e = 0; e < E; e++) row[e] = (bf16)(-0.1 - fabs((float)row[e]) / 2);
        auto score = [&](int p) { return exp(ROUTER_WEIGHT * x[n * C + expert_of(p)]); };
        double total = 0;
        for (int i = 0; i < shape.k; i++) {
            row[expert_of(places[i])] = (bf16)-x[n * C + expert_of(places[i])];
            total += score(places[i]);
        }
        for (int i = 0; i < shape.k; i++) sorted.gate[places[i]] = (float)(score(places[i]) / total);
    }
    upload(x.device, x.host.data(), N * C);
}

static void set_up_router() {
    size_t padded = padded_experts(shape.E), chunks = ceil_div(N, CHUNK);
    std::vector<bf16> weight(padded * C, (bf16)0.0f);
    router.w.remainder = on_device(weight);
    for (size_t e = 0; e < E; e++) weight[e * C + e] = (bf16)ROUTER_WEIGHT;
    router.w.rounded = on_device(weight);
    router.partials = tensor_of<float>(2 * padded * C);
    for (float **table : {&router.logits, &router.scores, &scratch.dscores}) *table = tensor_of<float>(N * E);
    for (float **list : {&router.total, &router.lse, &router.entropy}) *list = tensor_of<float>(N);
    router.share = tensor_of<float>(E);
    router.dispatch = routing;
    scratch.counts = tensor_of<int>(chunks * E);
    scratch.tallies = tensor_of<float>((chunks + 1) * (TALLY_LOAD + 2 * E));
    scratch.arrivals = arrivals;
    dlogits = pool_take_zeros<bf16>(&tensors, N * 2 * padded);
    sums = pool_take_zeros<double>(&tensors, SUM_LOAD + E);
    options.dim = shape.C;
    options.experts = shape.E;
    options.top_k = shape.k;
    options.renormalize = true;
    options.gate_scale = 1;
}

static void set_up() {
    x = random_input<bf16>(N * C);
    steer_tokens();
    set_up_router();
    up = random_input<bf16>(E * 2 * F * C, 2 / sqrt(shape.C));
    down = random_input<bf16>(E * C * F, 2 / sqrt(shape.F));
    ex = swiglu_experts();
    ex.up.rounded = up.device;
    ex.down.rounded = down.device;
    ex.y = tensor_of<bf16>(P * C);
    out = tensor_of<bf16>(N * C);
}

static void climb_forward() {
    set_up();
    UsefulWork work = {6.0 * (double)(P * F * C), 0};
    climb(shape.name, shape.timed, work, N, {Output(out, C)}, forward_reference, forward_variants, [] {
        poison(ex.h, P * F);  // or a variant could pass on what the one before it left
        poison(ex.y, P * C);
        poison(routing.gate, P);
    });
}

static void climb_backward() {
    set_up();
    dout = random_input<bf16>(N * C);
    ex.up.grad = tensor_of<float>(E * 2 * F * C);
    ex.down.grad = tensor_of<float>(E * C * F);
    dgate = tensor_of<float>(P * dgate_parts(shape.F));
    workspace = tensor_of<float>(experts_workspace_size(picks.max_count, ex.C, ex.F, ex.U));
    route();
    UsefulWork work = {12.0 * (double)(P * F * C), 0};
    climb(shape.name, shape.timed, work, N, {Output(out, C)}, backward_reference, backward_variants, [] {
        expert_up(ex, x.device, picks);  // the backward pass overwrites pre
    });
}

static void run() {
    ladder_title("Whole MoE layer, forward");
    for_each_layer_shape(climb_forward);
    ladder_title("Whole MoE layer, backward");
    for_each_layer_shape(climb_backward);
}

}  // namespace layer
