// The tests, on the real code. This file checks the model's mathematics, in two parts: properties that any
// model must have, and then small MoE cases worked by hand. dev/tests/ holds the other groups.
//
//     make test                      all of them
//     make test ONLY=gradients       those whose names contain a word; -word leaves them out

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/suites.h"
#include "dev/tests/support/variants.h"
#include "moe/base/random.h"
#include "moe/base/threads.h"
#include "moe/core/muon.h"
#include "moe/core/option_table.h"

// ==========================================================================================================
// 1. Properties of any model

// ----------------------------------------------------------------------------------------------------------
// Gradients, against finite differences in float64

// The objective's slope as one tensor moves along `direction`, by a central difference.
static double measure_slope(Rig *rig, TensorId id, const double *weights, const double *direction) {
    const double h = 1e-6;
    size_t size = rig_size(rig, id);
    double *moved = allocate(size, sizeof(double)), slope = 0;
    for (int sign = -1; sign <= 1; sign += 2) {
        for (size_t i = 0; i < size; i++) moved[i] = weights[i] + sign * h * direction[i];
        rig_write(rig, id, moved);
        slope += sign * rig_objective(rig) / (2 * h);
    }
    rig_write(rig, id, weights);
    free(moved);
    return slope;
}

// Each tensor moves in a random direction, which tests all its elements at once, and then in one element.
static void check_gradients(const char *options) {
    Rig *rig = rig_open(&f64_subject, "%s", options);
    rig_gradients(rig);
    const double **grads = allocate(rig->params.count, sizeof *grads);  // a forward pass rewrites the head's
    for (int p = 0; p < rig->params.count; p++) grads[p] = rig_read(rig, (TensorId){GRAD, p});
    rig_hold_routing(rig);  // or a move might flip a tied pick, and the objective would jump
    for (int p = 0; p < rig->params.count; p++) {
        const Param *param = &rig->params.list[p];
        if (!has_gradient(param)) continue;
        const double *weights = rig_read(rig, (TensorId){PARAM, p}), *grad = grads[p];
        double *direction = allocate(param->size, sizeof(double));
        test_context("%s of %s", param->name, options);
        for (int trial = 0; trial < 2; trial++) {
            size_t lone = random_int(0, (int)param->size - 1);
            double predicted = 0;
            for (size_t i = 0; i < param->size; i++) {
                direction[i] = trial == 0 ? random_real() : i == lone;
                predicted += grad[i] * direction[i];
            }
            CHECK_NEAR(predicted, measure_slope(rig, (TensorId){PARAM, p}, weights, direction),
                       1e-8 + 1e-6 * fabs(predicted));
        }
        free(direction);
    }
    free(grads);
    rig_close(rig);
}

// Attention cuts these heads into splits, and each split has its own part of dk and dv. The head takes their
// tokens in two groups.
#define LONG_HEADS                                                                                   \
    "--layers 1 --dim 8 --heads 2 --kv-heads 1 --experts 3 --expert-dim 4 --vocab-size 5 --batch 1 " \
    "--seq-len 1030"

static void gradients_of_long_heads(void) {
    check_gradients(LONG_HEADS);
}

static void logits_that_were_not_kept_can_be_read(void) {
    Rig *rig = rig_open(&f64_subject, LONG_HEADS);
    rig_forward(rig, 0, true);
    const double *logits = rig_read(rig, (TensorId){ACT_LOGITS, 0}),
                 *x = rig_read(rig, (TensorId){ACT_NORM, 0});
    const double *head = rig_read(rig, rig_weight(rig, PARAM, HEAD, -1));
    int V = rig->o.vocab_size, dim = rig->o.dim;
    for (int i = 0; i < rig->tokens * V; i++) {
        double want = 0;
        for (int c = 0; c < dim; c++) want += x[i / V * dim + c] * head[i % V * dim + c];
        CHECK_NEAR(logits[i], want, 1e-12);
    }
    float part[9];  // from the middle of one row to the middle of another
    rig->backend->read(rig->model, (TensorId){ACT_LOGITS, 0}, 13, COUNT_OF(part), part);
    for (size_t i = 0; i < COUNT_OF(part); i++) CHECK(part[i] == (float)logits[13 + i]);
    rig_close(rig);
}

static void gradients_of_each_variant(void) {
    for (int type = 0; type < count_choices("expert-type"); type++) {
        for (size_t i = 0; i < COUNT_OF(variants); i++) {
            char *options = format(TOY "%s --expert-type %s", variants[i], choice("expert-type", type).text);
            check_gradients(options);
            free(options);
        }
    }
}

// The choices come from the option table, so a new gate or routing is checked as soon as it is listed there.
static void gradients_of_each_choice(void) {
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (!spec->name || spec->type != CHOICE || spec->storage == UNSTORED) continue;
        if (strcmp(spec->name, "precision") == 0) continue;  // finite differences need float64
        for (int i = 0; i < count_choices(spec->name); i++) {
            char *options =
                format(TOY "--top-k 2 --capacity-factor 0.7 --%s %s", spec->name, choice(spec->name, i).text);
            check_gradients(options);
            free(options);
        }
    }
}

static void gradients_of_random_models(void) {
    for (int trial = 0; trial < 40; trial++) {
        char *model = random_variant(), *options = format("%s %s", model, random_recipe());
        check_gradients(options);
        free(model);
        free(options);
    }
}

// ----------------------------------------------------------------------------------------------------------
// One model, computed two ways

static void fp32_follows_float64(void) {
    for (int trial = 0; trial < 40; trial++) {
        char *options = random_variant();
        // Under these, equal tokens tie for a place, and rounding would decide between them.
        bool ranks_tokens = strstr(options, "--routing expert") || strstr(options, "--capacity-factor");
        const char *order = ranks_tokens ? "--routing token --drop-order position" : "";
        const char *recipe = random_recipe();
        Rig *single = rig_open(&cpu_subject, "%s %s %s", options, order, recipe);
        Rig *exact = rig_open(&f64_subject, "%s %s %s", options, order, recipe);
        rig_gradients(single);
        rig_gradients(exact);
        CHECK_NEAR(single->report.loss / exact->report.loss, 1, 1e-6);
        check_weights(single, exact, GRAD, 1e-4);
        rig_close(single);
        rig_close(exact);
        free(options);
    }
}

// The experts' weights are several pieces long, and the threads cut them elsewhere at each step.
static void the_norm_is_the_gradients_on_any_threads(void) {
    const char *shape = "--layers 1 --dim 48 --experts 5 --expert-dim 100 --batch 1 --seq-len 12 --lr 0.1";
    Rig *one = rig_open(&cpu_subject, "%s", shape), *many = rig_open(&cpu_subject, "%s --threads 3", shape);
    for (int step = 1; step <= 4; step++) {
        omp_set_num_threads(1);
        rig_step(one, step);
        omp_set_num_threads(3);
        rig_step(many, step);
        double squares = 0;
        for (int i = 0; i < many->params.count; i++) {
            const double *grad = rig_read(many, (TensorId){GRAD, i});
            for (size_t j = 0; j < many->params.list[i].size; j++) squares += grad[j] * grad[j];
        }
        CHECK_NEAR(many->report.grad_norm / sqrt(squares), 1, 1e-6);
        CHECK(many->report.grad_norm == one->report.grad_norm);
    }
    rig_close(one);
    rig_close(many);
}

static void thread_count_changes_no_bit(void) {
    for (int trial = 0; trial < 26; trial++) {
        const char *large[] = {"--layers 1 --batch 11 --capacity-factor 1.25",
                               LONG_HEADS " --routing expert"};
        char *options = trial < 2 ? format("%s", large[trial]) : random_variant();
        const char *recipe = trial > 0 ? random_recipe() : "--recipe fast";
        Rig *one = rig_open(&cpu_subject, "%s %s --threads 1", options, recipe);
        Rig *many = rig_open(&cpu_subject, "%s %s --threads %d", options, recipe, random_int(2, 9));
        for (int step = 1; step <= 2; step++) {
            rig_step(one, step);
            rig_step(many, step);
            CHECK(one->report.loss == many->report.loss && one->report.grad_norm == many->report.grad_norm);
        }
        for (TensorKind kind = PARAM; kind <= ADAM_V; kind++) check_weights(many, one, kind, 0);
        rig_close(one);
        rig_close(many);
        free(options);
    }
}

// The aux loss belongs to a micro-batch, so it is left out.
static void accumulation_equals_a_larger_batch(void) {
    const char *options = "--layers 2 --dim 16 --expert-dim 12 --seq-len 9 --aux-weight 0 --tie-embeddings";
    Rig *whole = rig_open(&f64_subject, "%s --batch 6", options);
    Rig *thirds = rig_open(&f64_subject, "%s --batch 2 --grad-accum 3", options);
    for (int step = 1; step <= 2; step++) {
        rig_step(whole, step);
        rig_step(thirds, step);
        check_weights(thirds, whole, GRAD, 1e-10);
    }
    rig_close(whole);
    rig_close(thirds);
}

// ----------------------------------------------------------------------------------------------------------
// The optimisers

// After one step, m is a tenth of the clipped gradient, and each weight has decayed and moved by lr.
static void adamw_clips_and_decays_only_matrices(void) {
    Rig *rig = rig_open(&f64_subject,
                        "--layers 1 --dim 16 --expert-dim 12 --batch 2 --seq-len 9 --expert-type gelu "
                        "--lr 0.01 --weight-decay 0.5 --clip 0.1");
    const double *before[ROLES] = {0};
    int count = rig->params.count;
    for (int p = 0; p < count; p++) before[p] = rig_read(rig, (TensorId){PARAM, p});
    rig_step(rig, 1);
    double squares = 0, norm = rig->report.grad_norm;
    CHECK(norm > 0.1);
    for (int p = 0; p < count; p++) {
        const Param *param = &rig->params.list[p];
        const double *grad = rig_read(rig, (TensorId){GRAD, p}), *m = rig_read(rig, (TensorId){ADAM_M, p});
        const double *after = rig_read(rig, (TensorId){PARAM, p});
        double decay = strstr(param->name, "norm") || strstr(param->name, "bias") ? 0 : 0.5;
        for (size_t i = 0; i < param->size; i++) {
            double g = grad[i] * 0.1 / (norm + 1e-6);
            squares += grad[i] * grad[i];
            CHECK_NEAR(m[i], 0.1 * g, 1e-15);
            CHECK_NEAR(after[i], before[p][i] * (1 - 0.01 * decay) - 0.01 * g / (fabs(g) + 1e-8), 1e-12);
        }
    }
    CHECK_NEAR(norm, sqrt(squares), 1e-12);
    rig_close(rig);
}

// Newton-Schulz as it is usually written, with no symmetry and no Gram form: x <- a x + b r x + c r r x.
static void orthogonalize(double *x, size_t rows, size_t cols, int iterations) {
    size_t size = rows * cols;
    double *r = allocate(rows * rows + 2 * size, sizeof(double)), *rx = r + rows * rows, *rrx = rx + size,
           squares = 0;
    for (size_t i = 0; i < size; i++) squares += x[i] * x[i];
    for (size_t i = 0; i < size; i++) x[i] /= fmax(sqrt(squares), 1e-7);
    for (int iteration = 0; iteration < iterations; iteration++) {
        memset(r, 0, (rows * rows + 2 * size) * sizeof(double));
        for (size_t i = 0; i < rows * size; i++) r[i / cols] += x[i / size * cols + i % cols] * x[i % size];
        for (size_t i = 0; i < rows * size; i++) rx[i / size * cols + i % cols] += r[i / cols] * x[i % size];
        for (size_t i = 0; i < rows * size; i++)
            rrx[i / size * cols + i % cols] += r[i / cols] * rx[i % size];
        Quintic q = newton_schulz_quintic(iteration, iterations);
        for (size_t i = 0; i < size; i++) x[i] = q.a * x[i] + q.b * rx[i] + q.c * rrx[i];
    }
    free(r);
}

// On the first step the momentum is a multiple of the gradient, so the update is that, orthogonalised.
static void check_muon(const Subject *subject, const char *options, double tolerance) {
    Rig *rig = rig_open(subject, "%s --optimizer muon --lr 0.5 --weight-decay 0.2 --muon-lr-scale 3 --clip 0",
                        options);
    double *before[2 * ROLES] = {0};
    for (int p = 0; p < rig->params.count; p++) before[p] = rig_read(rig, (TensorId){PARAM, p});
    rig_step(rig, 1);
    int count = 0;
    MuonMatrix *matrices = muon_matrices(&rig->params, &count);
    for (const MuonMatrix *at = matrices; at < matrices + count; at++) {
        size_t size = (size_t)at->rows * at->cols;
        double *want = rig_read(rig, (TensorId){GRAD, at->param}) + at->offset;
        double *got = rig_read(rig, (TensorId){PARAM, at->param}) + at->offset;
        for (size_t i = 0; i < size; i++) want[i] *= 1 - 0.95 * 0.95;
        orthogonalize(want, at->rows, at->cols, rig->o.muon_iterations);
        for (size_t i = 0; i < size; i++) {
            want[i] =
                0.9 * before[at->param][at->offset + i] - 1.5 * 0.2 * sqrt(MAX(at->rows, at->cols)) * want[i];
        }
        CHECK_TENSOR(rig->params.list[at->param].name, got, want, size, tolerance);
    }
    free(matrices);
    rig_close(rig);
}

static void muon_is_plain_newton_schulz(void) {
    for (int trial = 0; trial < 12; trial++) {
        char *model = random_variant(), *options = format("%s --muon-iterations %d", model, 2 + trial % 4);
        check_muon(&f64_subject, options, 1e-10);
        check_muon(&cpu_subject, options, 1e-3);
        free(model);
        free(options);
    }
}

static void newton_schulz_brings_singular_values_near_one(void) {
    const double least[] = {[2] = 0.036, [3] = 0.009, [4] = 0.0022, [5] = 0.002};
    for (int iterations = 2; iterations <= 5; iterations++) {
        for (int i = 1; i <= 10050; i++) {  // a little past 1, where rounding may put one
            double s = i / 1e4;
            for (int k = 0; k < iterations; k++) {
                Quintic q = newton_schulz_quintic(k, iterations);
                s *= q.a + s * s * (q.b + s * s * q.c);
            }
            CHECK(s < 4.0 / 3 && s > (i / 1e4 >= least[iterations] ? 2.0 / 3 : 0));
        }
    }
}

static void muon_takes_each_hidden_matrix_apart_and_keeps_one_moment(void) {
    const char *model =
        "--layers 1 --dim 256 --kv-heads 1 --experts 3 --expert-dim 96 --shared-experts 3 --seq-len 8";
    Rig *adamw = rig_open(&cpu_subject, "%s", model),
        *muon = rig_open(&cpu_subject, "%s --optimizer muon", model);
    const int rows[] = {256, 64, 64, 256, 96, 96, 96, 96, 96, 96, 256, 256, 256, 576, 256};
    int count = 0;
    MuonMatrix *matrices = muon_matrices(&muon->params, &count);
    double saved = -(2 * 576 + 4 * 256) * 256;  // one thread's scratch
    for (int i = 0; CHECK(count == COUNT_OF(rows)) && i < count; i++) {
        CHECK(matrices[i].rows == rows[i]);
        saved += matrices[i].rows * matrices[i].cols;
    }
    CHECK_NEAR((double)(adamw->device.bytes - muon->device.bytes), saved * sizeof(float), 0);
    free(matrices);
    rig_close(adamw);
    rig_close(muon);
}

// ----------------------------------------------------------------------------------------------------------
// Sizes

static int capacity(const char *options, int tokens) {
    Options o = parse_options(options);
    int picks = expert_capacity(&o, tokens);
    options_free(&o);
    return picks;
}

static void capacity_rounds_as_written(void) {
    CHECK(capacity("--experts 8 --top-k 2 --capacity-factor 1.25", 1024) == 320);
    CHECK(capacity("--experts 8 --top-k 2 --capacity-factor 1.1", 40) == 11);
    CHECK(capacity("--experts 8 --top-k 2 --capacity-factor 1.1", 400) == 110);
    CHECK(capacity("--experts 8 --top-k 2 --capacity-factor 1.1000001", 40) == 12);
    CHECK(capacity("--experts 8 --top-k 2 --capacity-factor 100", 40) == 40);
    CHECK(capacity("--experts 8 --top-k 2", 40) == 40);
    CHECK(capacity("--experts 8 --top-k 2 --routing expert", 41) == 11);
}

static void parameters_are_counted_past_32_bits(void) {
    Options o = parse_options("--preset base --vocab-size 50304 --experts 1024 --expert-dim 2048");
    Params params = params_list(&o);
    size_t expert = (size_t)3 * 2048 * 768, rest = (size_t)768 * (12 * (4 * 768 + 2 + 1024) + 1 + 2 * 50304);
    CHECK(params.list[params_find(&params, UP, 11)].size == (size_t)1024 * 4096 * 768);
    CHECK(params.total == rest + expert * 12 * 1024);
    CHECK(params.active == rest + expert * 12 * 4);
    free(params.list);
    options_free(&o);
}

// A token's arithmetic is 6 FLOPs for each matrix element that it uses, and attention's.
static void work_follows_the_parameters(void) {
    for (int trial = 0; trial < 100; trial++) {
        char *options = random_variant();
        test_context("%s", options);
        Options o = parse_options(options);
        Params params = params_list(&o);
        double used = (double)params.active;
        for (const Param *p = params.list; p < params.list + params.count; p++) {
            bool is_matrix = !strstr(p->name, "norm") && !strstr(p->name, "bias");
            if (is_matrix && (p->role != EMBED || o.tie_embeddings)) continue;
            used -= (double)p->size * (p->per_expert ? (double)o.top_k / o.experts : 1);
        }
        CHECK_NEAR(flops_per_token(&o), 6 * used + 6.0 * o.layers * o.heads * o.head_size * o.seq_len, 1e-3);
        free(params.list);
        options_free(&o);
        free(options);
    }
}

static void dense_layers_are_held_whole_by_every_rank(void) {
    Options o = parse_options("--dense-layers 1 --shared-experts 1 --bias-rate 0.01 --expert-parallel 4");
    Params params = params_list(&o);
    const Param *dense = &params.list[params_find(&params, UP, 0)];
    const Param *routed = &params.list[params_find(&params, UP, 1)];
    CHECK(dense->size == (size_t)2 * (2 + 1) * 256 * 128);  // as wide as two picks and a shared expert
    CHECK(param_shard(dense, &o, 3).first == 0 && param_shard(dense, &o, 3).size == dense->size);
    CHECK(param_shard(routed, &o, 3).size == routed->size / 4);
    const Role absent[] = {ROUTER, ROUTER_BIAS, SHARED_UP};
    for (size_t i = 0; i < COUNT_OF(absent); i++) {
        CHECK(params_find(&params, absent[i], 0) < 0 && params_find(&params, absent[i], 1) >= 0);
    }
    free(params.list);
    options_free(&o);
}

static void memory_is_linear_in_sequence_length(void) {
    double bytes[3];
    for (int i = 0; i < 3; i++) {
        Rig *rig = rig_open(&cpu_subject, "--layers 1 --batch 1 --seq-len %d", 2048 * (i + 1));
        bytes[i] = (double)rig->device.bytes;
        rig_close(rig);
    }
    CHECK_NEAR((bytes[2] - bytes[1]) / (bytes[1] - bytes[0]), 1, 1e-3);
}

static void new_weights_are_normal_and_independent(void) {
    enum { COUNT = 1 << 15 };
    static float a[COUNT], b[COUNT];
    Options o = parse_options("");
    Params params = params_list(&o);
    param_initialize(a, &params.list[params_find(&params, UP, 0)], 0, COUNT, 1);
    param_initialize(b, &params.list[params_find(&params, UP, 1)], 0, COUNT, 1);
    double mean = 0, variance = 0, covariance = 0, within_one = 0;
    for (int i = 0; i < COUNT; i++) {
        mean += a[i] / COUNT;
        variance += a[i] * a[i] / COUNT;
        covariance += a[i] * b[i] / COUNT;
        within_one += (fabsf(a[i]) < 0.02) / (double)COUNT;
    }
    CHECK_NEAR(mean, 0, 4e-4);
    CHECK_NEAR(sqrt(variance), 0.02, 3e-4);
    CHECK_NEAR(covariance / variance, 0, 0.02);
    CHECK_NEAR(within_one, 0.6827, 0.01);
    param_initialize(b, &params.list[params_find(&params, UP, 0)], 1000, 10, 1);
    for (int i = 0; i < 10; i++) CHECK(b[i] == a[1000 + i]);

    Options other = parse_options("--embed-std 2 --in-std 0.04 --out-std 0 --shared-experts 1");
    Params scaled = params_list(&other);
    const float scales[ROLES] = {
        [EMBED] = 100, [QKV] = 2, [UP] = 2, [SHARED_UP] = 2, [ROUTER] = 1, [HEAD] = 1};
    for (const Param *p = scaled.list; p < scaled.list + scaled.count; p++) {
        Param usual = *p;
        usual.std = 0.02;
        param_initialize(a, &usual, 0, 1, 1);
        param_initialize(b, p, 0, 1, 1);
        if (p->initializer == INIT_NORMAL) CHECK_NEAR(b[0] / a[0], scales[p->role], 1e-4);
    }
    free(scaled.list);
    options_free(&other);

    // The series that stand in for libm must not change one weight, or a seed would give another run.
    const Param *embed = &params.list[params_find(&params, EMBED, -1)];
    for (int64_t seed = 0; seed < 32; seed++) {
        param_initialize(a, embed, 0, COUNT, seed);
        uint64_t key = hash_bytes(seed, "embed", strlen("embed"));
        int same = 0;
        for (int i = 0; i < COUNT; i++) {
            uint64_t bits = hash(key, i);
            same += a[i] ==
                    (float)(0.02 * sqrt(-2 * log(1 - uniform(bits))) * cos(2 * M_PI * uniform(bits << 32)));
        }
        CHECK(same == COUNT);
    }
    free(params.list);
    options_free(&o);
}

// ==========================================================================================================
// 2. Faults that MoE trainers are known for, each with a small input and its right value. Every backend runs
// them.

// A shape that every backend takes.
#define SHAPE "--dim 64 --heads 2 --expert-dim 64 --vocab-size 64 --layers 1 --batch 1 "
enum { C = 64, F = 64 };
#define ROUTER_TOLERANCE 1e-5

static const Subject *subject;

// Makes a model whose routers can be steered. Position t holds token t % 64, whose embedding is 8 at index t
// and so has an RMS of 1. Attention adds nothing, so column t of a router holds that token's logits, over 8.
static Rig *steerable(const char *options) {
    Rig *rig = rig_open(subject, SHAPE "--norm-eps 1e-30 %s", options);
    double embed[C * C] = {0};
    for (int t = 0; t < C; t++) embed[t * C + t] = 8;
    rig_write(rig, rig_weight(rig, PARAM, EMBED, -1), embed);
    for (int l = 0; l < rig->o.layers; l++) {
        rig_fill(rig, rig_weight(rig, PARAM, ATTN_OUT, l), 0);
        rig_fill(rig, rig_weight(rig, PARAM, FFN_NORM, l), 1);
        if (l + 1 < rig->o.layers) rig_fill(rig, rig_weight(rig, PARAM, DOWN, l), 0);
    }
    for (int n = 0; n < rig->tokens * rig->o.grad_accum; n++) rig->inputs[n] = n % C;
    return rig;
}

enum { EVERY_TOKEN = -1 };

static void set_logits(Rig *rig, int layer, int token, const double *logits) {
    TensorId id = rig_weight(rig, PARAM, ROUTER, layer);
    double *router = rig_read(rig, id);
    for (int i = 0; i < rig->o.experts * C; i++) {
        if (token == EVERY_TOKEN || i % C == token) router[i] = logits[i / C] / 8;
    }
    rig_write(rig, id, router);
}

static void set_scores(Rig *rig, int layer, int token, const double *scores) {
    double logits[8] = {0};
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): there is a score for each expert
    for (int e = 0; e < rig->o.experts; e++) logits[e] = log(scores[e]);
    set_logits(rig, layer, token, logits);
}

static double aux(const Rig *rig, int layer) {
    return rig->report.layers[layer].aux / rig->report.tokens;
}

static double *activation(Rig *rig, TensorKind kind) {
    return rig_read(rig, (TensorId){kind, 0});
}

// Of token 0's logit for this expert.
static double logit_gradient(Rig *rig, size_t expert) {
    return rig_read(rig, rig_weight(rig, GRAD, ROUTER, 0))[expert * C] / 8;
}

// Layer 0's route table, as digits, with a space after each token.
static bool routes_are(Rig *rig, const char *want) {
    const double *route = activation(rig, ACT_ROUTE);
    for (; *want; want++) {
        if (*want != ' ' && *route++ != *want - '0') return false;
    }
    return true;
}

// ----------------------------------------------------------------------------------------------------------
// The losses

static void shares_add_up_to_one(void) {
    Rig *rig = steerable("--experts 4 --top-k 2 --seq-len 8");
    set_logits(rig, 0, EVERY_TOKEN, (double[]){0, 0, 0, 0});
    rig_forward(rig, 0, true);
    CHECK_NEAR(aux(rig, 0), 1, ROUTER_TOLERANCE);
    CHECK_NEAR(rig->report.layers[0].entropy / 8, log(4), ROUTER_TOLERANCE);
    rig_close(rig);
}

static void aux_follows_the_routing(void) {
    Rig *rig = steerable("--experts 4 --top-k 1 --seq-len 8");
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.7, .1, .1, .1});
    rig_forward(rig, 0, true);
    CHECK_NEAR(aux(rig, 0), 2.8, ROUTER_TOLERANCE);
    CHECK_NEAR(rig->report.layers[0].entropy / 8, -.7 * log(.7) - .3 * log(.1), ROUTER_TOLERANCE);
    rig_close(rig);
}

static void layers_are_not_pooled(void) {
    Rig *rig = steerable("--experts 2 --top-k 1 --seq-len 8 --layers 2");
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.9, .1});
    set_scores(rig, 1, EVERY_TOKEN, (double[]){.1, .9});
    rig_forward(rig, 0, true);
    CHECK_NEAR(aux(rig, 0), 1.8, ROUTER_TOLERANCE);
    CHECK_NEAR(aux(rig, 1), 1.8, ROUTER_TOLERANCE);
    rig_close(rig);
}

static void aux_gradient_reaches_the_router(void) {
    Rig *rig = steerable("--experts 2 --top-k 1 --seq-len 1 --aux-weight 0.01 --z-weight 0");
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.9, .1});
    rig_fill(rig, rig_weight(rig, PARAM, HEAD, -1), 0);
    rig_gradients(rig);
    CHECK_NEAR(logit_gradient(rig, 0), 0.0018, 0.0018 * ROUTER_TOLERANCE);
    CHECK_NEAR(logit_gradient(rig, 1), -0.0018, 0.0018 * ROUTER_TOLERANCE);
    rig_close(rig);
}

static void z_loss_is_taken_on_logits(void) {
    Rig *rig = steerable("--experts 4 --top-k 2 --seq-len 1");
    set_logits(rig, 0, EVERY_TOKEN, (double[]){2, 0, 0, 0});
    rig_forward(rig, 0, true);
    CHECK_NEAR(rig->report.layers[0].z, 5.47912, ROUTER_TOLERANCE);
    set_logits(rig, 0, EVERY_TOKEN, (double[]){0, 0, 0, 0});
    rig_forward(rig, 0, true);
    CHECK_NEAR(rig->report.layers[0].z, 1.92181, ROUTER_TOLERANCE);
    rig_close(rig);
}

// ----------------------------------------------------------------------------------------------------------
// Gates and picks

static void a_lone_gate_is_its_score(void) {
    Rig *rig = steerable("--experts 4 --top-k 1 --seq-len 1 --aux-weight 0 --z-weight 0");
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.7, .1, .1, .1});
    rig_forward(rig, 0, true);
    CHECK_NEAR(activation(rig, ACT_GATES)[0], 0.7, ROUTER_TOLERANCE);
    rig_gradients(rig);
    // The output is linear in the gate and in `down`, so gate dgate = down . ddown.
    const double *down = rig_read(rig, rig_weight(rig, PARAM, DOWN, 0)),
                 *ddown = rig_read(rig, rig_weight(rig, GRAD, DOWN, 0));
    double dgate = 0;
    for (int i = 0; i < C * F; i++) dgate += down[i] * ddown[i] / 0.7;
    for (int e = 0; e < 4; e++) {
        CHECK_NEAR(logit_gradient(rig, e) / dgate, e == 0 ? .21 : -.07,
                   .21 * MAX(subject->tolerance, ROUTER_TOLERANCE));
    }
    rig_close(rig);
}

static void check_gates(const char *options, const double *logits, const double *want) {
    Rig *rig = steerable(options);
    set_logits(rig, 0, EVERY_TOKEN, logits);
    rig_forward(rig, 0, true);
    for (int e = 0; e < 4; e++) CHECK_NEAR(activation(rig, ACT_GATES)[e], want[e], ROUTER_TOLERANCE);
    rig_close(rig);
}

static void gates_follow_their_options(void) {
    double logits[] = {log(.4), log(.3), log(.2), log(.1)}, odds[] = {log(3), 0, -1, -2};
    check_gates("--experts 4 --seq-len 1", logits, (double[]){.571429, .428571, 0, 0});
    check_gates("--experts 4 --seq-len 1 --renormalize no", logits, (double[]){.4, .3, 0, 0});
    check_gates("--experts 4 --seq-len 1 --gate sigmoid", odds, (double[]){.6, .4, 0, 0});
    check_gates("--experts 4 --seq-len 1 --gate sigmoid --renormalize no", odds, (double[]){.75, .5, 0, 0});
}

static void the_router_is_never_below_fp32(void) {
    Rig *rig = steerable("--experts 3 --top-k 1 --seq-len 3");
    set_logits(rig, 0, 0, (double[]){1.000, 1.002, 0});
    set_logits(rig, 0, 1, (double[]){1, 1, 1});
    set_logits(rig, 0, 2, (double[]){0, 1, 1});
    rig_forward(rig, 0, true);
    CHECK(routes_are(rig, "010 100 010"));
    rig_close(rig);
}

static void the_bias_moves_picks_and_not_gates(void) {
    Rig *rig = steerable("--experts 4 --top-k 1 --seq-len 2 --grad-accum 2 --bias-rate 0.25");
    TensorId bias = rig_weight(rig, PARAM, ROUTER_BIAS, 0);
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.4, .3, .2, .1});
    set_scores(rig, 0, 0, (double[]){.1, .1, .1, .7});
    rig_write(rig, bias, (double[]){0, 0.125, 0, 0});
    rig_forward(rig, 0, true);
    CHECK(routes_are(rig, "0001 0100"));
    CHECK_NEAR(activation(rig, ACT_GATES)[5], .3, ROUTER_TOLERANCE);
    rig_step(rig, 1);  // over both micro-batches, the loads are 0, 3, 0 and 1
    const double *moved = rig_read(rig, bias);
    CHECK(moved[0] == 0.25 && moved[1] == -0.125 && moved[2] == 0.25 && moved[3] == 0);
    rig_close(rig);
}

static void experts_choose_in_training_and_keep_their_cutoffs(void) {
    Rig *rig = steerable("--experts 3 --top-k 1 --seq-len 3 --routing expert --lr 0");
    set_scores(rig, 0, 0, (double[]){.45, .45, .1});
    set_scores(rig, 0, 1, (double[]){.2, .2, .6});
    set_scores(rig, 0, 2, (double[]){.2, .2, .6});
    rig_forward(rig, 0, true);
    CHECK(routes_are(rig, "110 001 000"));
    CHECK_NEAR(activation(rig, ACT_GATES)[1], .45, ROUTER_TOLERANCE);
    CHECK(rig->report.layers[0].unserved == 1 && rig->report.layers[0].dropped == 0);
    rig_step(rig, 1);
    for (int e = 0; e < 3; e++) {
        CHECK_NEAR(rig_read(rig, rig_weight(rig, PARAM, ROUTER_BIAS, 0))[e], e < 2 ? -.45 : -.6,
                   ROUTER_TOLERANCE);
    }
    set_scores(rig, 0, 0, (double[]){.48, .5, .02});
    set_scores(rig, 0, 1, (double[]){.3, .2, .5});
    set_scores(rig, 0, 2, (double[]){.1, .2, .7});
    rig_forward(rig, 0, false);
    CHECK(routes_are(rig, "110 000 001"));
    rig_close(rig);
}

// ----------------------------------------------------------------------------------------------------------
// Capacity

static void a_dropped_token_gets_exactly_nothing(void) {
    Rig *rig = steerable("--experts 4 --top-k 1 --seq-len 8 --capacity-factor 1 --expert-type gelu");
    set_scores(rig, 0, EVERY_TOKEN, (double[]){.7, .1, .1, .1});
    rig_forward(rig, 0, true);
    const RouterReport *layer = &rig->report.layers[0];
    CHECK(layer->load[0] == 8 && layer->dropped == 6 && layer->unserved == 6);
    const double *before = activation(rig, ACT_ATTN_OUT), *after = activation(rig, ACT_MOE);
    for (size_t n = 0; n < 8; n++) CHECK((relative_error(after + n * C, before + n * C, C) == 0) == (n >= 2));
    rig_forward(rig, 0, false);
    CHECK(layer->dropped == 0 && layer->unserved == 0);
    rig_close(rig);
}

static void check_drop_order(const char *options, const char *want) {
    Rig *rig = steerable(options);
    const double first[] = {.6, .8, .9, .8};
    for (int t = 0; t < 4; t++) set_scores(rig, 0, t, (double[]){first[t], 1 - first[t]});
    rig_forward(rig, 0, true);
    CHECK(routes_are(rig, want));
    rig_close(rig);
}

static void a_full_expert_drops_in_the_order_asked(void) {
    check_drop_order("--experts 2 --top-k 1 --seq-len 4 --capacity-factor 1", "20 10 10 20");
    check_drop_order("--experts 2 --top-k 1 --seq-len 4 --capacity-factor 1 --drop-order position",
                     "10 10 20 20");
}

static void capacity_and_drop_rate_are_exact(void) {
    Rig *rig = steerable("--experts 8 --top-k 2 --batch 16 --seq-len 64 --capacity-factor 1.25");
    set_logits(rig, 0, EVERY_TOKEN, (double[]){0, 0, 3, 0, 0, 2, 0, 0});
    rig_forward(rig, 0, true);
    CHECK(rig->report.layers[0].load[2] == 1024 && rig->report.layers[0].load[5] == 1024);
    CHECK(rig->report.layers[0].dropped == 2 * (1024 - 320));
    CHECK(drop_rate(&rig->report.layers[0], 8) == 0.6875);
    CHECK_NEAR(activation(rig, ACT_GATES)[2], 1 / (1 + exp(-1)), ROUTER_TOLERANCE);
    rig_close(rig);
}

// ----------------------------------------------------------------------------------------------------------
// Memory, causality and arithmetic

static void an_empty_expert_reads_no_stale_memory(void) {
    Rig *rig = steerable("--experts 4 --top-k 1 --seq-len 40 --expert-type gelu");
    for (int t = 0; t < 40; t++)
        set_logits(rig, 0, t, (double[]){t % 4 == 0, t % 4 == 1, t % 4 == 2, t % 4 == 3});
    TensorId up = rig_weight(rig, PARAM, UP, 0), norm = rig_weight(rig, PARAM, ATTN_NORM, 0);
    const double *saved = rig_read(rig, up);
    rig_fill(rig, up, NAN);  // a step on these fills the scratch memory and the gradients with NaN
    rig_step(rig, 1);
    CHECK(rig->report.layers[0].load[0] == 10 && !isfinite(rig->report.grad_norm));
    rig_fill(rig, norm, NAN);
    rig_step(rig, 1);

    rig_write(rig, up, saved);
    rig_fill(rig, norm, 1);
    set_logits(rig, 0, EVERY_TOKEN, (double[]){0, 0, 1, 0});
    rig_step(rig, 1);
    CHECK(isfinite(rig->report.loss) &&
          isfinite(rig->report.grad_norm));  // so the bad steps changed no weight
    for (Role role = UP; role <= DOWN_BIAS; role++) {
        TensorId id = rig_weight(rig, GRAD, role, 0);
        const double *grad = rig_read(rig, id);
        int nonzero[4] = {0};
        for (size_t i = 0, size = rig_size(rig, id); i < size; i++) nonzero[4 * i / size] += grad[i] != 0;
        CHECK(nonzero[0] == 0 && nonzero[1] == 0 && nonzero[2] > 0 && nonzero[3] == 0);
    }
    rig_close(rig);
}

// Whether changing the last row after position t changes any logit before that.
static bool future_leaks(const char *options, bool training) {
    enum { T = 40, KNOWN = T + 21 };
    Rig *rig = rig_open(subject, SHAPE "--layers 2 --experts 4 --batch 2 --seq-len %d %s", T, options);
    rig_forward(rig, 0, training);
    const double *before = activation(rig, ACT_LOGITS);
    for (int n = KNOWN; n < 2 * T; n++) rig->inputs[n] = (rig->inputs[n] + 1) % 64;
    rig_forward(rig, 0, training);
    const double *after = activation(rig, ACT_LOGITS);
    CHECK(relative_error(after, before, (size_t)2 * T * 64) > 0);
    bool leaks = relative_error(after, before, (size_t)KNOWN * 64) != 0;
    rig_close(rig);
    return leaks;
}

static void the_future_does_not_leak(void) {
    CHECK(!future_leaks("", true));
    CHECK(!future_leaks("--capacity-factor 0.7 --drop-order position", true));
    CHECK(!future_leaks("--capacity-factor 0.7", false));
    CHECK(!future_leaks("--routing expert", false));
    CHECK(future_leaks("--capacity-factor 0.7", true));  // allowed, and shows that the test can see a leak
}

// Hidden unit 0 sits at +100 and unit 1 at -100, and both feed the output alike.
static void activations_saturate_cleanly(void) {
    for (int type = SWIGLU; type <= GELU; type++) {
        Rig *rig = steerable(type == GELU ? "--experts 1 --seq-len 1 --expert-type gelu"
                                          : "--experts 1 --seq-len 1");
        static double up[2 * F][C], down[C][F];
        up[0][0] = 100.0 / 8;
        up[1][0] = -100.0 / 8;
        up[F][0] = up[F + 1][0] = 1.0 / 8;
        down[1][0] = down[1][1] = 1.0 / 64;
        rig_write(rig, rig_weight(rig, PARAM, UP, 0), *up);
        rig_write(rig, rig_weight(rig, PARAM, DOWN, 0), *down);
        if (type == GELU) rig_fill(rig, rig_weight(rig, PARAM, UP_BIAS, 0), 0);
        rig_gradients(rig);
        const double *dup = rig_read(rig, rig_weight(rig, GRAD, UP, 0));
        double dh = rig_read(rig, rig_weight(rig, GRAD, DOWN, 0))[F] / 100 / 64;  // ddown[1][0] = 100 dout[1]
        CHECK_NEAR(dup[0] / 8 / dh, 1, subject->tolerance);
        CHECK_NEAR(dup[C] / 8 / dh, 0, 1e-30);
        rig_close(rig);
    }
}

static void runs_repeat_bit_for_bit(void) {
    Rig *rigs[2];
    for (int r = 0; r < 2; r++) {
        rigs[r] =
            rig_open(subject, SHAPE "--experts 8 --top-k 4 --batch 2 --seq-len 50 --threads %d", 1 + 2 * r);
        for (int step = 1; step <= 2; step++) rig_step(rigs[r], step);
    }
    check_weights(rigs[0], rigs[1], PARAM, 0);
    rig_close(rigs[0]);
    rig_close(rigs[1]);
}

void case_tests(const Subject *under_test) {
    subject = under_test;
#define CASE(test) RUN_AS(#test, subject->name, test())
    CASE(shares_add_up_to_one);
    CASE(aux_follows_the_routing);
    CASE(layers_are_not_pooled);
    CASE(aux_gradient_reaches_the_router);
    CASE(z_loss_is_taken_on_logits);
    CASE(a_lone_gate_is_its_score);
    CASE(gates_follow_their_options);
    CASE(the_router_is_never_below_fp32);
    CASE(the_bias_moves_picks_and_not_gates);
    CASE(experts_choose_in_training_and_keep_their_cutoffs);
    CASE(a_dropped_token_gets_exactly_nothing);
    CASE(a_full_expert_drops_in_the_order_asked);
    CASE(capacity_and_drop_rate_are_exact);
    CASE(an_empty_expert_reads_no_stale_memory);
    CASE(the_future_does_not_leak);
    CASE(activations_saturate_cleanly);
    CASE(runs_repeat_bit_for_bit);
}

// ==========================================================================================================

int main(int argc, char **argv) {
    tests_start(argc, argv);
    primitive_tests();
    RUN(gradients_of_long_heads);
    RUN(logits_that_were_not_kept_can_be_read);
    RUN(gradients_of_each_variant);
    RUN(gradients_of_each_choice);
    RUN(gradients_of_random_models);
    RUN(fp32_follows_float64);
    RUN(thread_count_changes_no_bit);
    RUN(the_norm_is_the_gradients_on_any_threads);
    RUN(accumulation_equals_a_larger_batch);
    RUN(adamw_clips_and_decays_only_matrices);
    RUN(muon_is_plain_newton_schulz);
    RUN(newton_schulz_brings_singular_values_near_one);
    RUN(muon_takes_each_hidden_matrix_apart_and_keeps_one_moment);
    RUN(capacity_rounds_as_written);
    RUN(parameters_are_counted_past_32_bits);
    RUN(work_follows_the_parameters);
    RUN(dense_layers_are_held_whole_by_every_rank);
    RUN(memory_is_linear_in_sequence_length);
    RUN(new_weights_are_normal_and_independent);
    case_tests(&cpu_subject);
    case_tests(&f64_subject);
    tour_tests();
    plain_tests();
    inference_tests();
    precision_tests();
    command_tests();
    run_tests();
    recipe_tests();
    minutes_tests();
    layer_tests();
    file_tests();
    data_tests();
    split_tests();
    held_out_tests();
    mix_tests();
    released_tests();
    tokenizer_tests();
    diagnostic_tests();
    router_tests();
    machine_tests();
    cuda_tests();
    rank_tests();
    launch_tests();
    return tests_finish();
}
