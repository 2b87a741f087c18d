#include "moe/core/params.h"

#define LOGITS_STD 0.02  // of a new router or head, so that every choice starts out about as likely

Shard param_shard(const Param *param, const Options *o, int rank) {
    int parts = param->per_expert ? o->expert_parallel : 1;
    return (Shard){param->size / parts * (rank % parts), param->size / parts};
}

static void add(Params *params, int layer, const char *name, Role role, Initializer init, Shape shape) {
    Param *p = &params->list[params->count++];
    *p = (Param){.role = role, .layer = layer, .shape = shape, .initializer = init};
    p->size = shape_size(shape);
    p->decayed = init == INIT_NORMAL;
    p->per_expert = role >= UP && role <= DOWN_BIAS && shape.dims[0] > 1;
    int prefix = layer < 0 ? 0 : snprintf(p->name, sizeof p->name, "layers.%d.", layer);
    snprintf(p->name + prefix, sizeof p->name - prefix, "%s", name);
}

static void add_layer(Params *params, const Options *o, int l) {
    Ffn ffn = layer_ffn(o, l);
    size_t C = o->dim, E = ffn.experts, F = ffn.expert_dim, U = up_width(o, ffn.expert_dim);
    size_t shared_F = ffn.shared_dim, shared_U = up_width(o, ffn.shared_dim);
    bool biases = o->expert_type == GELU;
    add(params, l, "attn_norm", ATTN_NORM, INIT_ONES, (Shape){1, {C}});
    add(params, l, "qkv", QKV, INIT_NORMAL, (Shape){2, {qkv_width(o), C}});
    if (o->qk_norm) add(params, l, "q_norm", Q_NORM, INIT_ONES, (Shape){1, {o->head_size}});
    if (o->qk_norm) add(params, l, "k_norm", K_NORM, INIT_ONES, (Shape){1, {o->head_size}});
    add(params, l, "attn_out", ATTN_OUT, INIT_NORMAL, (Shape){2, {C, attention_width(o)}});
    add(params, l, "ffn_norm", FFN_NORM, INIT_ONES, (Shape){1, {C}});
    if (E > 1) add(params, l, "router", ROUTER, INIT_NORMAL, (Shape){2, {E, C}});
    if (E > 1 && o->router_bias) add(params, l, "router_bias", ROUTER_BIAS, INIT_ZEROS, (Shape){1, {E}});
    add(params, l, "up", UP, INIT_NORMAL, (Shape){3, {E, U, C}});
    add(params, l, "down", DOWN, INIT_NORMAL, (Shape){3, {E, C, F}});
    if (biases) add(params, l, "up_bias", UP_BIAS, INIT_ZEROS, (Shape){2, {E, F}});
    if (biases) add(params, l, "down_bias", DOWN_BIAS, INIT_ZEROS, (Shape){2, {E, C}});
    if (shared_F == 0) return;
    add(params, l, "shared_up", SHARED_UP, INIT_NORMAL, (Shape){2, {shared_U, C}});
    add(params, l, "shared_down", SHARED_DOWN, INIT_NORMAL, (Shape){2, {C, shared_F}});
    if (biases) add(params, l, "shared_up_bias", SHARED_UP_BIAS, INIT_ZEROS, (Shape){1, {shared_F}});
    if (biases) add(params, l, "shared_down_bias", SHARED_DOWN_BIAS, INIT_ZEROS, (Shape){1, {C}});
}

static Stack stack_of(const Param *p, const Options *o) {
    if (p->shape.ndim < 2 || p->initializer != INIT_NORMAL || p->layer < 0 || p->role == ROUTER)
        return (Stack){0};
    int rows = (int)p->shape.dims[p->shape.ndim - 2], kv_rows = o->kv_heads * o->head_size;
    if (p->role == QKV) return (Stack){3, {rows - 2 * kv_rows, kv_rows, kv_rows}};
    // Muon's cost follows a matrix's shorter side. If joining w_gate and w_up adds nothing to that, they are
    // cheaper as one, and learn as well.
    bool has_halves = (p->role == UP || p->role == SHARED_UP) && o->expert_type == SWIGLU;
    if (has_halves && rows / 2 < o->dim) return (Stack){2, {rows / 2, rows / 2}};
    return (Stack){1, {rows}};
}

// How a parameter starts, and how it learns.
static void follow_recipe(Param *p, const Options *o) {
    bool writes_to_stream = p->role == ATTN_OUT || p->role == DOWN || p->role == SHARED_DOWN;
    p->stack = stack_of(p, o);
    p->std = p->role == EMBED   ? o->embed_std
             : writes_to_stream ? o->out_std
             : p->stack.count   ? o->in_std
                                : LOGITS_STD;
    p->muon = o->optimizer == MUON && p->stack.count && (o->muon_experts || !p->per_expert);
    p->lr_scale = p->muon ? o->muon_lr_scale : p->role == EMBED ? o->embed_lr_scale : 1;
}

Params params_list(const Options *o) {
    size_t C = o->dim, V = o->vocab_size;
    Params params = {.list = allocate((size_t)(o->layers + 1) * ROLES, sizeof(Param))};
    add(&params, -1, "embed", EMBED, INIT_NORMAL, (Shape){2, {V, C}});
    for (int l = 0; l < o->layers; l++) add_layer(&params, o, l);
    add(&params, -1, "norm", NORM, INIT_ONES, (Shape){1, {C}});
    if (!o->tie_embeddings) add(&params, -1, "head", HEAD, INIT_NORMAL, (Shape){2, {V, C}});

    for (Param *p = params.list; p < params.list + params.count; p++) {
        follow_recipe(p, o);
        params.total += p->size;
        params.active += p->per_expert ? p->size / o->experts * o->top_k : p->size;
    }
    return params;
}

int params_find(const Params *params, Role role, int layer) {
    for (int i = 0; i < params->count; i++) {
        if (params->list[i].role == role && params->list[i].layer == layer) return i;
    }
    return -1;
}
