// --minutes: the clock chooses options before a run starts, and nothing after.

#include "moe/base/random.h"
#include "moe/base/threads.h"
#include "moe/core/family.h"
#include "moe/core/option_table.h"
#include "moe/run/session.h"

// Shares of the time. What AIM leaves is for the closing sample, the log, and the saves along the way.
#define AIM 0.975
#define GLANCE 0.002  // at a model that may not be the one
#define TRIAL 0.02    // of the one that is
#define VALIDATION 0.015

#define FIRST_FLOPS 1e11  // a budget for which any machine can time the model at once
#define LONGEST_TRIAL 30  // seconds
#define SAVED_BYTES_A_SECOND 5e8
enum { MOST_GLANCES = 3, MOST_TRIAL_STEPS = 4096, MOST_VALIDATION_TOKENS = 1 << 20 };

// ----------------------------------------------------------------------------------------------------------
// How fast this machine trains a model, found by training it for a moment on random tokens

// In seconds. Every rank gets the same, which is their mean.
typedef struct {
    double setup;       // to create the model and its first weights
    double step;        // the median
    double validation;  // of one micro-batch
} Pace;

// As in real text, the nth commonest token comes about 1 / n times as often as the first (Zipf's law).
static int32_t random_token(const Options *o, uint64_t key) {
    return (int32_t)powf((float)o->vocab_size, (float)uniform(key)) - 1;
}

static double time_step(Session *s, int step) {
    const Options *o = &s->o;
    for (int i = 0; i < o->batch * o->seq_len; i++) {
        s->targets[i] = random_token(o, hash(hash(step, ranks.rank), i));
        s->inputs[i] = s->targets[MAX(0, i - 1)];
    }
    Batch batch = {s->inputs,  s->targets,       o->batch,
                   o->seq_len, .training = true, .shares = s->position.shares};
    double start = seconds_now();
    for (; batch.micro < o->grad_accum; batch.micro++) {
        threads_keep_pace();
        s->backend->forward(s->model, &batch);
        s->backend->backward(s->model);
    }
    s->backend->update(s->model, step, fmin(o->lr, 1e-3));  // a rate at which nothing diverges
    s->backend->report(s->model, &s->report);
    return seconds_now() - start;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The first step is slow, as it touches every page, and counts only if there is no time for another. On a GPU
// it is far slower, as it loads the kernels, and the second captures the graphs.
static double median_step(Session *s, double seconds, bool is_gpu) {
    double times[MOST_TRIAL_STEPS], first = time_step(s, 1), sum = 0;
    if (!is_gpu && first > 2 * seconds) return first;
    if (is_gpu) time_step(s, 2);
    int count = 0;
    for (; count < MOST_TRIAL_STEPS && (count == 0 || !ranks_any(sum >= seconds)); count++) {
        sum += times[count] = time_step(s, 3 + count);
    }
    qsort(times, count, sizeof(double), ascending);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
}

// Takes steps for about this share of --minutes. The options are resolved, and the model must fit in memory.
static Pace measure_pace(const Backend *backend, Options o, bool is_gpu, double share) {
    Session trial = {backend, o, .params = params_list(&o)};
    trial.o.profile = false;
    int threads = omp_get_max_threads();
    double start = seconds_now();
    session_load(&trial);
    double times[3] = {seconds_now() - start};
    times[1] = median_step(&trial, fmin(share * 60 * o.minutes, LONGEST_TRIAL), is_gpu);
    if (is_gpu) session_infer(&trial, o.batch, o.seq_len);  // its kernels too must load
    start = seconds_now();
    session_infer(&trial, o.batch, o.seq_len);
    times[2] = seconds_now() - start;
    omp_set_num_threads(threads);
    session_unload(&trial);
    free(trial.position.shares);
    free(trial.params.list);
    ranks_sum(times, 3);
    return (Pace){times[0] / ranks.count, times[1] / ranks.count, times[2] / ranks.count};
}

// ----------------------------------------------------------------------------------------------------------
// The choices

// By the lead's clock, so that all the ranks choose alike.
static double seconds_left(const Options *o, double start) {
    double seconds = AIM * 60 * o->minutes - (seconds_now() - start);
    ranks_broadcast(&seconds, sizeof seconds);
    return fmax(seconds, 1e-3);
}

static double tokens_per_step(const Options *o) {
    return (double)o->batch * o->seq_len * o->grad_accum * ranks.count;
}

// Lowers the budget until the weights and their moments leave half of the memory for the batch.
static Options model_that_fits(const Backend *backend, Options *o, Budget budget) {
    for (;; budget.flops /= 2) {
        Options model = family_choose(o, budget);
        model.micro_batches = model.grad_accum * ranks.count;
        if (budget.flops < FIRST_FLOPS || !ranks_any(!parameters_fit(backend, &model, 0.5))) return model;
    }
}

static double flops_per_second(const Backend *backend, Options model, bool is_gpu) {
    int threads = omp_get_max_threads();
    threads_fit_work(model.threads, layer_flops(&model));
    fit_to_memory(backend, &model);
    Pace pace = measure_pace(backend, model, is_gpu, GLANCE);
    omp_set_num_threads(threads);
    return flops_per_token(&model) * tokens_per_step(&model) / pace.step;
}

// The model depends on the machine's speed, and that depends on the model: a toy leaves a GPU nearly idle. So
// we time a small one, choose by its speed, and time that choice in turn.
void minutes_choose_model(Session *s, double start) {
    const Backend *backend = s->backend;
    const Dataset *d = &s->data;
    Options *o = &s->o;
    Budget budget = {FIRST_FLOPS,    (double)d->stream.count, (double)d->val_stream.count,  d->learns_bpe,
                     .is_gpu = true, .ranks = ranks.count,    .has_int8 = backend->has_int8};
    ranks_broadcast(&budget, sizeof budget);  // ranks that were given other data are refused later
    Options anywhere = family_choose(o, budget);
    budget.is_gpu = backend->measure(&anywhere, true).is_gpu;
    for (int glances = 0, timed_dim = 0;; glances++) {
        Options model = model_that_fits(backend, o, budget);
        if (model.dim == timed_dim || glances == MOST_GLANCES) return;
        timed_dim = model.dim;
        budget.flops = flops_per_second(backend, model, budget.is_gpu) * seconds_left(o, start);
    }
}

// A short run is validated once, and a long one up to ten times.
static void choose_validation(Options *o, Pace pace, double seconds, double steps) {
    double count = ceil(fmin(steps / 1000, 10));
    double rows = VALIDATION * seconds / count / pace.validation * o->batch * ranks.count;
    option_choose(o, "eval-windows", fmin(rows, (double)MOST_VALIDATION_TOKENS / o->seq_len));
    option_choose(o, "eval-every", count > 1 ? ceil(steps / count) : 0);
}

static double steps_that_fit(const Options *o, const Dataset *d, Pace pace, double seconds) {
    size_t batches = ceil_div(validation_windows(o, d->val.count, 1).count, (size_t)o->batch * ranks.count);
    double validation = pace.validation * (double)batches, every = steps_between_validations(d, o);
    if (d->scored.count > 1) validation *= 2;  // each source is scored again by itself
    if (every == 0) return (seconds - validation) / pace.step;
    double round = every * pace.step + validation, rounds = floor(seconds / round);
    return rounds * every + fmax(0, seconds - rounds * round - validation) / pace.step;
}

static void print_choices(const Options *o) {
    fputs("chose  ", stderr);
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (!spec->name || option_source(o, spec->name) != FROM_CLOCK) continue;
        char *text = option_text(o, spec->name);
        fprintf(stderr, " --%s %s", spec->name, text);
        free(text);
    }
    fputs("\n        With those options in place of --minutes, the run repeats exactly\n", stderr);
}

void minutes_choose_steps(Session *s, double start) {
    const Dataset *d = &s->data;
    Options *o = &s->o;
    Pace pace = measure_pace(s->backend, *o, s->device.is_gpu, TRIAL);
    s->step_seconds = pace.step;
    double saving =
        o->save * 16.0 * (double)s->params.total / SAVED_BYTES_A_SECOND;  // the first and the last
    double seconds = seconds_left(o, start) - pace.setup - saving;
    double most_steps = ceil(MOST_PASSES * (double)d->train.count / tokens_per_step(o));
    if (minutes_choose_the_model(o))
        choose_validation(o, pace, seconds, fmin(seconds / pace.step, most_steps));
    double steps = steps_that_fit(o, d, pace, fmax(0, seconds));
    option_choose(o, "steps", fmin(steps, most_steps));
    if (minutes_choose_the_model(o)) option_choose(o, "warmup", ceil(o->steps / 100.0));
    options_fit_warmup(o);
    if (option_source(o, "batch") == FROM_CLOCK && o->grad_accum > 1)
        option_choose(o, "grad-accum", o->grad_accum);

    if (!is_lead()) return;
    print_choices(o);
    if (is_given(o, "steps")) return;
    if (most_steps < 0.9 * steps)
        note("the run ends early, after %d passes over the text. More text would help", MOST_PASSES);
    if (steps < 1) note("--minutes is too short for even one step, so the run will take longer");
}
