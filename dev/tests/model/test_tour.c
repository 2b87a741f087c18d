// docs/tour.md, worked again in plain loops. The page must show these numbers, and the trainer must get them.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/child.h"
#include "dev/tests/support/shell.h"
#include "dev/tests/support/suites.h"

enum { N = 4, E = 3, K = 2, C = 2, P = N * K };
#define AUX_WEIGHT 0.1

static const double x[N][C] = {{1, 1}, {1, -1}, {1.4, 0.2}, {-1, 1}};
static const double router[E][C] = {{1, 0}, {0, 0.5}, {-0.5, -0.5}};
static const double up[E][2][C] = {{{1, 0}, {0, 1}}, {{0, 1}, {1, 0}}, {{1, -1}, {1, 0}}};  // w_gate, w_up
static const double down[E][C] = {{1, 0}, {0, 1}, {1, 1}};

typedef struct {
    double logits[N][E], scores[N][E], route[N][E], gates[N][E];
    int token[P], expert[P];
    double pre[P][2], activation[P], h[P], y[P][C], moe[N][C], output[N][C];
    double share[E], importance[E], aux;
    double dout[N][C], dgates[N][E], dscores[N][E], dlogits[N][E], drouter[E][C];
} Tour;

static double dot(const double *a, const double *b, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += a[i] * b[i];
    return total;
}

static void softmax(double *p, const double *logits, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += p[i] = exp(logits[i]);
    for (int i = 0; i < count; i++) p[i] /= total;
}

static void route_tokens(Tour *t) {
    for (int n = 0; n < N; n++) {
        for (int e = 0; e < E; e++) t->logits[n][e] = dot(router[e], x[n], C);
        softmax(t->scores[n], t->logits[n], E);
        double lowest = fmin(t->scores[n][0], fmin(t->scores[n][1], t->scores[n][2]));
        for (int e = 0; e < E; e++) {
            t->route[n][e] = t->scores[n][e] > lowest;
            t->gates[n][e] = t->route[n][e] * t->scores[n][e] / (1 - lowest);
            t->share[e] += t->route[n][e] / P;
            t->importance[e] += t->scores[n][e] / N;
        }
    }
    t->aux = E * dot(t->share, t->importance, E);
}

static void run_experts(Tour *t) {
    for (int e = 0, p = 0; e < E; e++) {
        for (int n = 0; n < N; n++) {
            if (t->route[n][e] == 0) continue;
            t->token[p] = n;
            t->expert[p] = e;
            double a = t->pre[p][0] = dot(up[e][0], x[n], C), b = t->pre[p][1] = dot(up[e][1], x[n], C);
            t->activation[p] = a / (1 + exp(-a)) * b;
            t->h[p] = t->gates[n][e] * t->activation[p];
            for (int c = 0; c < C; c++) t->moe[n][c] += t->y[p][c] = t->h[p] * down[e][c];
            p++;
        }
    }
    for (int i = 0; i < N * C; i++) t->output[i / C][i % C] = x[i / C][i % C] + t->moe[i / C][i % C];
}

// Through the last norm and the head, which is the embedding. Token n's target is token n + 1.
static void come_back_from_the_loss(Tour *t) {
    for (int n = 0; n < N; n++) {
        const double *out = t->output[n];
        double r = 1 / sqrt(dot(out, out, C) / C), logits[N], p[N], dnormed[C] = {0};
        for (int v = 0; v < N; v++) logits[v] = r * dot(x[v], out, C);
        softmax(p, logits, N);
        p[(n + 1) % N] -= 1;
        for (int i = 0; i < N * C; i++) dnormed[i % C] += p[i / C] / N * x[i / C][i % C];
        for (int c = 0; c < C; c++)
            t->dout[n][c] = r * (dnormed[c] - out[c] * r * r * dot(dnormed, out, C) / C);
    }
}

static void find_the_routers_gradient(Tour *t) {
    for (int p = 0; p < P; p++) {
        int n = t->token[p], e = t->expert[p];
        t->dgates[n][e] = dot(t->dout[n], down[e], C) * t->activation[p];
    }
    for (int n = 0; n < N; n++) {
        double divisor = dot(t->route[n], t->scores[n], E), *d = t->dscores[n];
        for (int e = 0; e < E; e++) {
            d[e] = t->route[n][e] * (t->dgates[n][e] - dot(t->dgates[n], t->gates[n], E)) / divisor;
            d[e] += AUX_WEIGHT * E / N * (t->share[e] - dot(t->share, t->scores[n], E));
        }
        for (int e = 0; e < E; e++) {
            t->dlogits[n][e] = t->scores[n][e] * (d[e] - dot(t->scores[n], d, E));
            for (int c = 0; c < C; c++) t->drouter[e][c] += t->dlogits[n][e] * x[n][c];
        }
    }
}

static Tour work_the_tour(void) {
    Tour t = {0};
    route_tokens(&t);
    run_experts(&t);
    come_back_from_the_loss(&t);
    find_the_routers_gradient(&t);
    return t;
}

// Attention adds nothing and the norms' weights are 1, so the layer's input is the embedding, x.
static void the_trainer_gets_the_tours_numbers(void) {
    Tour t = work_the_tour();
    Rig *rig =
        rig_open(&f64_subject,
                 "--layers 1 --dim 2 --heads 1 --experts 3 --top-k 2 --expert-dim 1 --vocab-size 4 "
                 "--tie-embeddings yes --batch 1 --seq-len 4 --norm-eps 1e-30 --z-weight 0 --aux-weight %g",
                 AUX_WEIGHT);
    rig_write(rig, rig_weight(rig, PARAM, EMBED, -1), (const double *)x);
    rig_write(rig, rig_weight(rig, PARAM, ROUTER, 0), (const double *)router);
    rig_write(rig, rig_weight(rig, PARAM, UP, 0), (const double *)up);
    rig_write(rig, rig_weight(rig, PARAM, DOWN, 0), (const double *)down);
    rig_fill(rig, rig_weight(rig, PARAM, ATTN_OUT, 0), 0);
    rig_fill(rig, rig_weight(rig, PARAM, FFN_NORM, 0), 1);
    rig_fill(rig, rig_weight(rig, PARAM, NORM, -1), 1);
    for (int n = 0; n < N; n++) {
        rig->inputs[n] = n;
        rig->targets[n] = (n + 1) % N;
    }
    rig_forward(rig, 0, true);
    CHECK_TENSOR("logits", rig_read(rig, (TensorId){ACT_ROUTER, 0}), (double *)t.logits, N * E, 1e-12);
    CHECK_TENSOR("route", rig_read(rig, (TensorId){ACT_ROUTE, 0}), (double *)t.route, N * E, 0);
    CHECK_TENSOR("gates", rig_read(rig, (TensorId){ACT_GATES, 0}), (double *)t.gates, N * E, 1e-12);
    CHECK_TENSOR("output", rig_read(rig, (TensorId){ACT_MOE, 0}), (double *)t.output, N * C, 1e-12);
    CHECK_NEAR(rig->report.layers[0].aux / N, t.aux, 1e-12);
    rig_gradients(rig);
    CHECK_TENSOR("drouter", rig_read(rig, rig_weight(rig, GRAD, ROUTER, 0)), (double *)t.drouter, E * C,
                 1e-12);
    rig_close(rig);
}

typedef struct {
    const double *values;
    int count;
} Cell;

// The page must have a table's row that starts with `label` and goes on with these cells.
static void check_row(const char *page, char *label, const Cell *cells) {
    char *row = NULL;
    size_t size = 0;
    FILE *out = open_string(&row, &size);
    fprintf(out, "\n| %s |", label);
    for (; cells->count; cells++) {
        for (int i = 0; i < cells->count; i++) {
            fprintf(out, "%s %g", i ? "," : "", round(1000 * cells->values[i]) / 1000 + 0.0);
        }
        fputs(" |", out);
    }
    close_string(out);
    check(strstr(page, row), __FILE__, __LINE__, "the page lacks the row %s", row + 1);
    free(row);
    free(label);
}

#define CELL(array) \
    { (array), COUNT_OF(array) }
#define CHECK_ROW(label, ...) check_row(page, label, (Cell[]){__VA_ARGS__, {0}})

static void the_page_shows_the_tours_numbers(void) {
    Tour t = work_the_tour();
    const char *page = succeeds("cat \"$PROJECT/docs/tour.md\"").out;
    for (int n = 0; n < N; n++) {
        CHECK_ROW(format("%d", n), CELL(x[n]), CELL(t.logits[n]), CELL(t.scores[n]));
        CHECK_ROW(format("%d", n), CELL(t.route[n]), CELL(t.gates[n]));
        CHECK_ROW(format("%d", n), CELL(t.moe[n]), CELL(t.output[n]));
        CHECK_ROW(format("%d", n), CELL(t.dout[n]), CELL(t.dgates[n]), CELL(t.dscores[n]),
                  CELL(t.dlogits[n]));
    }
    for (int p = 0; p < P; p++) {
        CHECK_ROW(format("%d | %d | %d", p, t.expert[p], t.token[p]), CELL(t.pre[p]), {&t.activation[p], 1},
                  {&t.gates[t.token[p]][t.expert[p]], 1}, {&t.h[p], 1}, CELL(t.y[p]));
    }
    for (int e = 0; e < E; e++) {
        CHECK_ROW(format("%d", e), CELL(router[e]), CELL(up[e][0]), CELL(up[e][1]), CELL(down[e]));
        CHECK_ROW(format("%d", e), {&t.share[e], 1}, {&t.importance[e], 1});
        CHECK_ROW(format("%d", e), CELL(t.drouter[e]));
    }
    CHECK(strstr(page, until_test_ends(format("= %.3f", t.aux))));
}

// In the table of stages, the second column names functions of one trainer, and the third of the other.
static void the_tour_names_real_functions(void) {
    static const char *const trainers[] = {"train_moe.c", "train_moe.cu"};
    for (int i = 0; i < 2; i++) {
        const char *source = succeeds("cat \"$PROJECT/%s\"", trainers[i]).out;
        char *names = (char *)succeeds(
                          "sed -n '/^| Stage/,/^$/p' \"$PROJECT/docs/tour.md\" | tail -n +3 | "
                          "cut -d'|' -f%d | grep -o '[a-z_]\\+`' | tr '`' '('",
                          3 + i)
                          .out;
        CHECK(occurrences(names, "\n") > 10);
        for (char *name; *(name = strsep(&names, "\n"));) {
            check(strstr(source, name), __FILE__, __LINE__, "%s has no %s)", trainers[i], name);
        }
    }
}

// The tour says how to try a new router. These are two slips on the way.
static void make_too_many_picks(Rig *rig) {
    size_t size = (size_t)rig->o.layers * rig->tokens * rig->o.experts;
    rig->routes = memset(allocate(size, 1), KEPT, size);
}

static void use_an_unwritten_gate(Rig *rig) {
    rig->o.gate = count_choices("gate");
}

static bool stops(void (*slip)(Rig *), const char *message) {
    Child child = child_fork();
    if (child.id > 0) return child_ends_with(child, 1, message);
    static Rig *rig;  // so that it is no leak
    rig = rig_open(&f64_subject, MICRO " --vocab-size 5");
    slip(rig);
    rig_forward(rig, 0, true);
    _exit(0);
}

static void a_new_routers_slips_are_named(void) {
    CHECK(stops(make_too_many_picks, "made 64 picks, but there is room for 32*picks_per_token"));
    CHECK(stops(use_an_unwritten_gate, "has no forward pass in other_scores"));
}

void tour_tests(void) {
    RUN(a_new_routers_slips_are_named);
    RUN(the_trainer_gets_the_tours_numbers);
    RUN_IN_FOLDER(the_page_shows_the_tours_numbers);
    RUN_IN_FOLDER(the_tour_names_real_functions);
}
