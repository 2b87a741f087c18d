// The least that each op must do for one token, forward and backward: its arithmetic or its memory traffic.
#pragma once

#include "moe/core/options.h"

typedef enum {
    OP_EMBED,
    OP_RMSNORM,
    OP_LINEAR,  // qkv, attn_out, the router's and the head's products
    OP_ROPE,
    OP_ATTENTION,
    OP_ROUTER,  // scores, picks, gates, losses and sorting
    OP_EXPERTS,
    OP_COMBINE,
    OP_EXCHANGE,  // with other ranks, and the wait for them
    OP_CROSS_ENTROPY,
    OP_GRAD_NORM,
    OP_ADAMW,
    OP_MUON,
    OPS
} Op;

typedef struct {
    const char *name;
    double flops;        // in matrix products, for each token
    double activations;  // numbers read or written, for each token
    double passes;       // over an array the size of its parameters, for each step
} Work;

Work work_of(Op op, const Options *o);
double flops_per_token(const Options *o);
double layer_flops(const Options *o);  // of one layer's forward pass over a micro-batch, on average
