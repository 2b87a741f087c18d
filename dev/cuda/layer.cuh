// The ladders' last variants put together: one MoE layer. Forward is the router, the sort, both products and
// the combine, counted as 6 N k F C FLOPs. Backward is the gradients of x and of every weight, the router's
// too, counted as twice that. Published figures for ScatterMoE and SonicMoE time and count the same things.
#pragma once

#include "router.cuh"

namespace layer {

using router::x, router::dlogits, router::r, router::scratch, router::options, router::route;

static Input<bf16> dout, up, down;
static Experts ex;
static bf16 *out;  // [N, C] the layer's output, or the gradient of x
static float *dgate, *workspace;

// Calls visit(e, f, gate, a, b) for each hidden unit of each of the token's picks, with SwiGLU's two inputs.
template <typename Visitor>
static void for_each_unit(size_t n, Visitor visit) {
    for (int i = 0; i < shape.k; i++) {
        size_t p = sorted.place[n * shape.k + i], e = sorted.expert[p];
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
        size_t p = sorted.place[n * shape.k + i], e = sorted.expert[p];
        dx[e] += router::WEIGHT * (gated_dgate[e] - sorted.gate[p] * mean);
    }
}

static void trainer_forward() {
    route();
    experts_forward(ex, x.device, picks);
    combine_alone(out, nullptr, ex.y);
}

static void trainer_backward() {
    experts_backward(dgate, ex, OVERWRITE, workspace, dout.device, x.device, picks);
    router_backward(dlogits, scratch, {dgate, dgate_parts(shape.F)}, r, 1, &options);
    router_logits_backward(out, r, dlogits, x.device, shape.C);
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

static void set_up() {
    router::set_up();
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
    climb({6 * P * F * C, 0}, N, {Output(out, C)}, forward_reference, forward_variants, [] {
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
    climb({12 * P * F * C, 0}, N, {Output(out, C)}, backward_reference, backward_variants, [] {
        expert_up(ex, x.device, picks);  // the backward pass overwrites pre
    });
}

}  // namespace layer
