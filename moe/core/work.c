#include "moe/core/work.h"

// A weight costs a token 6 FLOPs: a multiply and an add going forward, and twice that going backward.
// Attention meets half of the sequence's keys on average, in two products.
Work work_of(Op op, const Options *o) {
    double L = o->layers, C = o->dim, A = attention_width(o), V = o->vocab_size;
    // Over all the layers: the routers' logits, a token's picks, and the rows and columns of those experts.
    double logits = (L - first_moe_layer(o)) * o->experts, dense = o->dense_layers;
    double moe_picks = (L - dense) * (o->top_k + o->shared_experts), picks = dense + moe_picks;
    double ffn = (up_width(o, 1) + 1) * (dense * o->dense_dim + moe_picks * o->expert_dim);
    double qk = (o->heads + o->kv_heads) * o->head_size;
    const Work work[OPS] = {
        [OP_EMBED] = {"embedding", .activations = 4 * C},
        [OP_RMSNORM] = {"rmsnorm", .activations = (2 * L + 1) * 6 * C + o->qk_norm * L * 6 * qk},
        [OP_LINEAR] = {"linear", .flops = 6 * C * (L * (qkv_width(o) + A) + logits + V)},
        [OP_ROPE] = {"rope", .activations = L * 4 * qk},
        [OP_ATTENTION] = {"attention", .flops = 6 * A * L * o->seq_len},
        [OP_ROUTER] = {"router", .activations = 8 * logits},
        [OP_EXPERTS] = {"experts", .flops = 6 * C * ffn},
        [OP_COMBINE] = {"combine", .activations = (2 * picks + 3 * L) * C},
        [OP_EXCHANGE] = {.name = "exchange"},
        [OP_CROSS_ENTROPY] = {"cross-entropy", .activations = 3 * V},
        [OP_GRAD_NORM] = {"gradient norm", .passes = 1},
        [OP_ADAMW] = {"adamw", .passes = 7},
        [OP_MUON] = {"muon", .passes = 5},  // its arithmetic follows the weights: see profile.c
    };
    return work[op];
}

double flops_per_token(const Options *o) {
    double flops = 0;
    for (Op op = 0; op < OPS; op++) flops += work_of(op, o).flops;
    return flops;
}

double layer_flops(const Options *o) {
    return flops_per_token(o) / 3 / o->layers * o->batch * o->seq_len;
}
