#include "moe/run/minutes.h"

#include <math.h>
#include <stdlib.h>

#include "moe/base/threads.h"
#include "moe/base/util.h"
#include "moe/core/family.h"
#include "moe/core/option_table.h"
#include "moe/run/memory.h"
#include "moe/run/pace.h"
#include "moe/run/windows.h"

// Shares of the time. What AIM leaves is for the closing sample, the log, and the saves along the way.
#define AIM 0.975
#define GLANCE 0.002  // at a model that may not be the one
#define TRIAL 0.02    // of the one that is
#define VALIDATION 0.015

#define FIRST_FLOPS 1e11  // a budget for which any machine can time the model at once
#define LONGEST_TRIAL 30  // seconds
#define SAVED_BYTES_A_SECOND 5e8
enum { MOST_GLANCES = 3, MOST_VALIDATION_TOKENS = 1 << 20 };

// By the lead's clock, so that all the ranks choose alike.
static double seconds_left(const Options *o, double start) {
    double seconds = AIM * 60 * o->minutes - (seconds_now() - start);
    ranks_broadcast(&seconds, sizeof seconds);
    return fmax(seconds, 1e-3);
}

static double trial_seconds(const Options *o, double share) {
    return fmin(share * 60 * o->minutes, LONGEST_TRIAL);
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
    Pace pace = pace_measure(backend, &model, is_gpu, trial_seconds(&model, GLANCE));
    omp_set_num_threads(threads);
    return flops_per_token(&model) * tokens_per_step(&model) / pace.step;
}

// The model depends on the machine's speed, and that depends on the model: a toy leaves a GPU nearly idle. So
// we time a small one, choose by its speed, and time that choice in turn.
void minutes_choose_model(const Backend *backend, Options *o, const Dataset *d, double start) {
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

double minutes_choose_steps(const Backend *backend, Options *o, const Dataset *d, bool is_gpu, double start) {
    Pace pace = pace_measure(backend, o, is_gpu, trial_seconds(o, TRIAL));
    Params params = params_list(o);
    free(params.list);
    double saving = o->save * 16.0 * (double)params.total / SAVED_BYTES_A_SECOND;  // the first and the last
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

    if (!is_lead()) return pace.step;
    print_choices(o);
    if (is_given(o, "steps")) return pace.step;
    if (most_steps < 0.9 * steps)
        note("the run ends early, after %d passes over the text. More text would help", MOST_PASSES);
    if (steps < 1) note("--minutes is too short for even one step, so the run will take longer");
    return pace.step;
}
