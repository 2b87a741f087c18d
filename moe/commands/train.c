// The training loop, for every backend.

#include "moe/base/text.h"
#include "moe/base/threads.h"
#include "moe/commands/commands.h"
#include "moe/run/saver.h"

// --aux-scope step. A step's own load is known only after its last micro-batch, which is too late for the
// others' backward passes. So the next step uses it. The report has counted all micro-batches on all ranks.
static void keep_shares(Session *s) {
    int E = s->o.experts;
    for (int l = first_moe_layer(&s->o); l < s->o.layers; l++) {
        const RouterReport *layer = &s->report.layers[l];
        double picks = fmax(1, total_picks(layer, E));
        for (int e = 0; e < E; e++) s->position.shares[l * E + e] = layer->load[e] / picks;
    }
}

// What surrounds the steps. Only the lead rank has a folder and a display.
typedef struct {
    RunFolder folder;
    Saver saver;
    Health *health;                           // [layers]
    double step_seconds, validation_seconds;  // in all
    double last_seconds;
    bool is_unlogged;  // the last step
} Run;

static void log_last_step(Run *run, const Session *s) {
    if (!run->is_unlogged) return;
    run->is_unlogged = false;
    log_step(run->folder.metrics, s, run->last_seconds);
    run_flush(&run->folder, false);
    health_check(stderr, run->health, &s->report, s->position.step, &s->o);
    progress_step(s, run->last_seconds);
}

static void take_step(Run *run, Session *s) {
    const Backend *backend = s->backend;
    int step = s->position.step + 1;
    double start = seconds_now();
    for (int index = ranks.rank; index < s->o.micro_batches; index += ranks.count) {
        threads_keep_pace();
        Batch batch = session_training_batch(s, index);
        backend->forward(s->model, &batch);
        backend->backward(s->model);
    }
    backend->update(s->model, step, learning_rate(&s->o, s->position.ramp, step));
    log_last_step(run, s);  // while a GPU works: only the report waits for it
    backend->report(s->model, &s->report);
    s->position.step++;
    ranks_sum(s->report.traffic, TRAFFIC_COUNTS);
    if (s->position.shares) keep_shares(s);
    s->position.drawn.batches++;
    s->position.drawn.windows += (uint64_t)s->o.micro_batches * s->o.batch;
    s->position.tokens += (uint64_t)s->report.tokens;
    run->step_seconds += run->last_seconds = seconds_now() - start;
}

static void require_finite(const Run *run, double value, const char *what, int step) {
    if (!isfinite(value)) saver_abandon(&run->saver, step, what);
}

static void check_step(Run *run, const Session *s) {
    const Report *report = &s->report;
    int step = s->position.step;
    require_finite(run, report->loss, "loss", step);
    for (int l = 0; l < s->o.layers; l++) {
        require_finite(run, report->layers[l].aux + report->layers[l].z, "router's loss", step);
    }
    require_finite(run, report->grad_norm, "gradient", step);
    if (saver_commit(&run->saver)) {
        progress_clear();
        saver_warn(&run->saver);
    }
    run->is_unlogged = true;
}

static Score validate(Run *run, Session *s) {
    int step = s->position.step;
    double start = seconds_now();
    Score score = validation_score(s);
    run->validation_seconds += seconds_now() - start;
    if (step < s->o.steps) saver_offer_best(&run->saver, s, score.loss);
    if (!is_lead()) return score;
    require_finite(run, score.loss, "validation loss", step);
    log_validation(run->folder.metrics, step, score);
    run_flush(&run->folder, false);
    if (step == s->o.steps) return score;
    progress_clear();
    fprintf(stderr, "step %d  ", step);
    print_score(stderr, score);
    return score;
}

// Trains to the last step, or until any rank is asked to stop, and saves. Returns the last validation.
static Score run_steps(Run *run, Session *s) {
    const Options *o = &s->o;
    // The weights that a run resumes from may be the best that it will have.
    bool is_done = s->position.step == o->steps, may_be_best = run->saver.keeps_best && s->position.step > 0;
    Score score = is_done || may_be_best ? validation_score(s) : (Score){.loss = NAN};
    if (!is_done) saver_offer_best(&run->saver, s, score.loss);
    int every = steps_between_validations(&s->data, o);
    for (bool last = is_done; !last;) {
        take_step(run, s);
        int step = s->position.step;
        if (is_lead()) check_step(run, s);
        bool validates = step == o->steps || (every > 0 && step % every == 0);
        if (!s->device.is_gpu || validates || o->keep_every > 0) log_last_step(run, s);
        if (validates) score = validate(run, s);
        saver_keep_weights(&run->saver, s);

        // Signals and clocks differ between ranks, so they vote.
        enum { STOP, SAVE, VOTES };
        double votes[VOTES] = {[STOP] = stop_requested(), [SAVE] = is_lead() && saver_is_due(&run->saver, s)};
        ranks_sum(votes, VOTES);
        last = votes[STOP] > 0 || step == o->steps;
        if (last || votes[SAVE] > 0) {
            log_last_step(run, s);
            saver_write(&run->saver, s);
        }
        fflush(stderr);
    }
    saver_commit(&run->saver);
    return score;
}

static void print_path(const char *label, const char *path) {
    if (!is_lead()) return;
    fputs(label, stdout);
    print_shell_word(stdout, path);
    putchar('\n');
}

static void print_results(const Run *run, Session *s, Tokens prompt, Score score, bool interrupted) {
    const Options *o = &s->o;
    if (s->position.step < o->steps) {
        printf("stopped %s at step %d of %d\n", o->save ? "and saved" : "unsaved", s->position.step,
               o->steps);
        if (o->save) print_path("carry on with --resume ", run->folder.path);
        return;
    }
    putchar('\n');
    print_score(stdout, score);
    // A run of a few steps gets a short sample, which would otherwise take longer than it did.
    int length = is_given(o, "length") ? o->length : MIN(o->length, 2 * o->steps);
    if (length > 0 && !interrupted) {
        puts("\nsample:");
        print_sample(s, prompt, length);
    }
    if (is_lead()) putchar('\n');
    if (saver_finish_best(&run->saver, score.loss)) {
        printf("The loss was lowest at step %d, at %.4f, so use the best weights and not the last.\n",
               run->saver.best.step, run->saver.best.loss);
        print_path("best        ", run->folder.best);
    }
    if (o->save) print_path("checkpoint  ", run->folder.checkpoint);
    print_path("metrics     ", run->folder.metrics_path);
}

static void print_times(const Run *run, double seconds) {
    double steps = run->step_seconds / seconds, validation = run->validation_seconds / seconds;
    double saving = run->saver.seconds / seconds;
    fflush(stdout);
    fprintf(stderr, "wall time   %.1f s: %.1f%% steps, %.1f%% validation, %.1f%% saving, %.1f%% the rest\n",
            seconds, 100 * steps, 100 * validation, 100 * saving, 100 * (1 - steps - validation - saving));
}

void train(Session *s) {
    const Options *o = &s->o;
    double start = seconds_now();
    Run run = {0};
    if (o->resume && is_lead()) run.folder = run_reopen(o->resume);
    session_open(s);
    Tokens prompt = prompt_tokens(s);
    session_load(s);
    stop_catch_signals();
    if (is_lead() && o->resume) run_rewind(&run.folder, s->position.step);
    if (is_lead() && !o->resume) run.folder = run_create(o->out);
    run.saver = saver_start(s, &run.folder);
    if (is_lead()) progress_start(s, run.folder.path);
    run.health = allocate(o->layers, sizeof(Health));

    Score score = run_steps(&run, s);
    bool interrupted = ranks_any(stop_requested());  // also keeps every rank alive until the save is done
    stop_release_signals();
    print_results(&run, s, prompt, score, interrupted);
    if (is_lead()) {
        print_times(&run, seconds_now() - start);
        saver_warn(&run.saver);
        run_close(&run.folder);
    }
    free(run.health);
    free(run.saver.kept);
    free(prompt.ids);
}
