// One step of a plain program, against the float64 trainer's. It is included after dev/plain.c or
// dev/plain.cu, by a file that then defines plain_step.
#pragma once

enum { VALUES, GRADIENTS, FIRST_MOMENTS, SECOND_MOMENTS, COPIES };

// Forward, backward and AdamW, on a[0]'s tokens. Returns the objective.
static double plain_step(Weights w[COPIES], Activations a[2], int step, float lr);

static float *plain_weight(Weights *w, const Param *p) {
    int l = MAX(p->layer, 0);
    const struct {
        Role role;
        void *start;
    } places[] = {{EMBED, w->embed},
                  {ATTN_NORM, w->attn_norm[l]},
                  {QKV, w->qkv[l]},
                  {ATTN_OUT, w->attn_out[l]},
                  {FFN_NORM, w->ffn_norm[l]},
                  {ROUTER, w->router[l]},
                  {UP, w->up[l]},
                  {DOWN, w->down[l]},
                  {NORM, w->norm},
                  {HEAD, w->head}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (places[i].role == p->role) return (float *)places[i].start;
    }
    fail("the plain model has no %s", p->name);
}

static void check_plain_weights(Rig *rig, Weights *w, TensorKind kind, double tolerance) {
    for (int i = 0; i < rig->params.count; i++) {
        const Param *p = &rig->params.list[i];
        TensorId id = {kind, i};
        double *got = rig_read(rig, id);
        for (size_t j = 0; j < p->size; j++) got[j] = plain_weight(w, p)[j];
        CHECK_TENSOR(p->name, got, rig_read(rig, id), p->size, tolerance);
    }
}

// The trainer is told only the sizes, so the plain model must be the default one. w and a start as zeros.
static void check_plain_steps(Weights w[COPIES], Activations a[2], int steps) {
    Rig *rig = rig_open(&f64_subject,
                        "--layers %d --dim %d --heads %d --experts %d --top-k %d --expert-dim %d "
                        "--vocab-size %d --batch %d --seq-len %d --lr 0.05",
                        L, C, H, E, K, F, V, B, T);
    CHECK(rig->params.total == WEIGHTS);
    memcpy(a->tokens, rig->inputs, sizeof a->tokens);
    memcpy(a->targets, rig->targets, sizeof a->targets);
    for (int step = 1; step <= steps; step++) {
        for (int i = 0; i < rig->params.count; i++) {
            const Param *p = &rig->params.list[i];
            TensorId id = {PARAM, i};
            const double *values = rig_read(rig, id);
            for (size_t j = 0; j < p->size; j++) plain_weight(&w[VALUES], p)[j] = (float)values[j];
        }
        CHECK_NEAR(plain_step(w, a, step, (float)rig->o.lr), rig_objective(rig), 1e-5);
        rig_gradients(rig);
        check_plain_weights(rig, &w[GRADIENTS], GRAD, 1e-5);
        rig->backend->update(rig->model, step, rig->o.lr);
        check_plain_weights(rig, &w[FIRST_MOMENTS], ADAM_M, 1e-4);
        check_plain_weights(rig, &w[SECOND_MOMENTS], ADAM_V, 1e-4);
        check_plain_weights(rig, &w[VALUES], PARAM, 1e-4);
    }
    rig_close(rig);
}
