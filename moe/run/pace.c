#include "moe/run/pace.h"

#include <math.h>
#include <stdlib.h>

#include "moe/base/random.h"
#include "moe/base/threads.h"
#include "moe/base/util.h"
#include "moe/core/initialize.h"

enum { MOST_STEPS = 4096 };

typedef struct {
    const Backend *backend;
    const Options *o;
    Model *model;
    Report report;
    int32_t *tokens;
    double *shares;
} Trial;

// As in real text, the nth commonest token comes about 1 / n times as often as the first (Zipf's law).
static Batch random_batch(const Trial *t, uint64_t key) {
    const Options *o = t->o;
    for (int i = 0; i <= o->batch * o->seq_len; i++) {
        t->tokens[i] = (int32_t)powf((float)o->vocab_size, (float)uniform(hash(key, i))) - 1;
    }
    return (Batch){t->tokens, t->tokens + 1, .rows = o->batch, .length = o->seq_len, .shares = t->shares};
}

static double time_step(Trial *t, int step) {
    Batch batch = random_batch(t, hash(step, ranks.rank));
    batch.training = true;
    double start = seconds_now();
    for (; batch.micro < t->o->grad_accum; batch.micro++) {
        threads_keep_pace();
        t->backend->forward(t->model, &batch);
        t->backend->backward(t->model);
    }
    t->backend->update(t->model, step, fmin(t->o->lr, 1e-3));  // a rate at which nothing diverges
    t->backend->report(t->model, &t->report);
    return seconds_now() - start;
}

static double time_validation(Trial *t) {
    Batch batch = random_batch(t, 0);
    double start = seconds_now();
    t->backend->forward(t->model, &batch);
    t->backend->report(t->model, &t->report);
    return seconds_now() - start;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The first step is slow, as it touches every page, and counts only if there is no time for another. On a GPU
// it is far slower, as it loads the kernels, and the second captures the graphs.
static double median_step(Trial *t, double seconds, bool is_gpu) {
    double times[MOST_STEPS], first = time_step(t, 1), sum = 0;
    if (!is_gpu && first > 2 * seconds) return first;
    if (is_gpu) time_step(t, 2);
    int count = 0;
    for (; count < MOST_STEPS && (count == 0 || !ranks_any(sum >= seconds)); count++) {
        sum += times[count] = time_step(t, 3 + count);
    }
    qsort(times, count, sizeof(double), ascending);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
}

Pace pace_measure(const Backend *backend, const Options *options, bool is_gpu, double seconds) {
    Options o = *options;
    o.profile = false;
    double start = seconds_now();
    Trial t = {
        backend,
        &o,
        backend->create(&o, true),
        .report.layers = allocate(o.layers, sizeof(RouterReport)),
        .tokens = allocate((size_t)o.batch * o.seq_len + 1, sizeof(int32_t)),
        .shares = o.aux_scope == PER_STEP ? allocate((size_t)o.layers * o.experts, sizeof(double)) : NULL};
    Params params = params_list(&o);
    for (int i = 0; i < params.count; i++) model_initialize(backend, t.model, &params, i, &o);
    double times[3] = {seconds_now() - start};
    int threads = omp_get_max_threads();
    threads_start_pace(o.threads);
    times[1] = median_step(&t, seconds, is_gpu);
    if (is_gpu) time_validation(&t);  // its kernels too must load
    times[2] = time_validation(&t);
    omp_set_num_threads(threads);
    backend->destroy(t.model);
    void *parts[] = {t.report.layers, t.tokens, t.shares, params.list};
    for (size_t i = 0; i < COUNT_OF(parts); i++) free(parts[i]);
    ranks_sum(times, 3);
    return (Pace){times[0] / ranks.count, times[1] / ranks.count, times[2] / ranks.count};
}
