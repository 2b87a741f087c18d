#include "moe/run/saver.h"

#include <sys/stat.h>
#include <unistd.h>

#include "moe/base/random.h"
#include "moe/base/text.h"
#include "moe/run/checkpoint.h"
#include "moe/run/report.h"

#define DIVERGED_NATS 0.3   // over the run's lowest loss; a rise from restarting the schedule is smaller
#define CLEARLY_WORSE 0.02  // nats of validation loss
#define QUICK_BYTES 1e8     // weights that take no time to write
enum { CHECKUP_TOKENS = 2048 };

// The loss by which checkpoints are compared. The log's will not do: each is from before its step's update,
// and on a different batch. This batch is of training tokens, since the validation loss also rises when a
// sound model overfits.
static Checkup check_up(Session *s) {
    const Options *o = &s->o;
    int rows = (int)MIN((size_t)o->batch, ceil_div(CHECKUP_TOKENS, o->seq_len));
    for (int row = 0; row < rows; row++) {
        session_fill_row(s, row, o->seq_len, s->data.train,
                         spread(row, rows, s->data.train.count - o->seq_len));
    }
    session_infer(s, rows, o->seq_len);
    return (Checkup){s->position.step, s->report.loss / s->report.tokens};
}

static bool is_far_worse(const Saver *saver, Checkup checkup) {
    return checkup.loss > saver->lowest_loss + DIVERGED_NATS;
}

void saver_abandon(const Saver *saver, int step, const char *what) {
    run_mark_diverged(saver->run, step, what);
    saver_warn(saver);
    if (!saver->enabled || (saver->kept && is_far_worse(saver, saver->in_place)))
        fail("step %d: the %s is not finite", step, what);
    fail("step %d: the %s is not finite. %s is the last good checkpoint; resume with a lower --lr", step,
         what, saver->run->checkpoint);
}

static TensorFile write_if_finite(Saver *saver, const Session *s, Contents contents, const char *path,
                                  const Metadata *more) {
    bool finite = true;
    if (is_lead()) run_flush(saver->run, true);
    TensorFile file = checkpoint_write(s, contents, path, more, &finite);
    if (!finite) saver_abandon(saver, s->position.step, "model");
    return file;
}

void saver_write(Saver *saver, Session *s) {
    if (!saver->enabled) return;
    double start = seconds_now();
    // Random weights are never set aside, so they need no loss.
    saver->waiting = s->position.step > 0 || s->o.has_weights ? check_up(s) : (Checkup){0, INFINITY};
    saver->pending = write_if_finite(saver, s, WITH_OPTIMIZER, saver->run->checkpoint, NULL);
    if (is_lead() && s->position.step > 0 && !isfinite(saver->waiting.loss)) {
        saver_abandon(saver, s->position.step, "loss after the update");
    }
    saver->last_end = seconds_now();
    saver->last_cost = saver->last_end - start;
    saver->seconds += saver->last_cost;
}

// The run matters more than these weights do, so it goes on without them.
static void skip_weights(int step, const char *path, const char *reason) {
    if (!is_lead()) return;
    progress_clear();
    fprintf(stderr, "warning: step %d: %s is not kept: %s\n", step, file_name(path), reason);
}

// Writes this step's weights, if the disk has room. No checkpoint may be pending.
static bool write_weights(Saver *saver, Session *s, const char *path, const Metadata *more) {
    size_t needed = checkpoint_bytes(s, WEIGHTS_ONLY) + checkpoint_bytes(s, WITH_OPTIMIZER);
    if (ranks_any(is_lead() && run_free_bytes(saver->run) < needed)) {
        skip_weights(s->position.step, path, "the disk would have no room for the next checkpoint");
        return false;
    }
    double start = seconds_now();
    TensorFile file = write_if_finite(saver, s, WEIGHTS_ONLY, path, more);
    if (is_lead()) tensors_commit(&file);
    saver->seconds += seconds_now() - start;
    return true;
}

void saver_keep_weights(Saver *saver, Session *s) {
    int step = s->position.step;
    if (s->o.keep_every <= 0 || step % s->o.keep_every != 0) return;
    char *path = is_lead() ? run_weights_path(saver->run, step) : NULL;
    if (ranks_any(path && lstat(path, &(struct stat){0}) == 0)) {
        skip_weights(step, path, "another file has that name");
    } else {
        write_weights(saver, s, path, NULL);
    }
    free(path);
}

// Two validation losses compare only if this is the same.
static char *validation_name(const Session *s) {
    EvenWindows w = validation_windows(&s->o, s->data.val.count, 1);
    return format("%016" PRIx64,
                  hash(hash(data_fingerprint(s->data.val.data), w.length), hash(w.group, w.count)));
}

static void find_best(Saver *saver, const Session *s) {
    const char *path = saver->run->best;
    TensorFile file = tensors_peek(path);
    const char *loss = tensors_metadata(&file, "val_loss"), *windows = tensors_metadata(&file, "val_windows");
    char *ours = validation_name(s);
    if (s->o.resume && loss && windows && strcmp(windows, ours) == 0) {
        saver->best = (Checkup){checkpoint_step(&file), strtod(loss, NULL)};
    } else if (access(path, F_OK) == 0) {
        char *moved = run_keep_file(saver->run, path, MAX(0, checkpoint_step(&file)));
        unlink(path);
        note("%s was not chosen on this validation text, and is now %s", file_name(path), file_name(moved));
        free(moved);
    }
    free(ours);
    tensors_close(&file);
}

void saver_offer_best(Saver *saver, Session *s, double loss) {
    if (!saver->keeps_best || !ranks_any(is_lead() && loss < saver->best.loss)) return;
    Metadata more[] = {{"val_loss", format("%.9g", loss)}, {"val_windows", validation_name(s)}, {0}};
    saver->keeps_best = write_weights(saver, s, saver->run->best, more);
    if (saver->keeps_best) saver->best = (Checkup){s->position.step, loss};
    free(more[0].value);
    free(more[1].value);
}

bool saver_finish_best(const Saver *saver, double last_loss) {
    if (last_loss > saver->best.loss + CLEARLY_WORSE) return true;
    if (saver->enabled && is_lead()) unlink(saver->run->best);
    return false;
}

bool saver_commit(Saver *saver) {
    if (!saver->pending.path) return false;
    double start = seconds_now();
    bool set_aside = is_far_worse(saver, saver->waiting) && !saver->kept;
    if (set_aside) {
        saver->kept = run_keep_file(saver->run, saver->run->checkpoint, saver->in_place.step);
        saver->kept_checkup = saver->in_place;
    }
    tensors_commit(&saver->pending);
    saver->in_place = saver->waiting;
    saver->lowest_loss = fmin(saver->lowest_loss, saver->in_place.loss);
    if (saver->kept && saver->in_place.loss <= saver->kept_checkup.loss) {  // it was only a spike
        remove(saver->kept);
        replace_text(&saver->kept, NULL);
    }
    double cost = seconds_now() - start;
    saver->last_cost += cost;
    saver->seconds += cost;
    return set_aside;
}

void saver_warn(const Saver *saver) {
    if (!is_far_worse(saver, saver->in_place) || !saver->kept) return;
    fprintf(stderr, "warning: the run has diverged: its loss was %.2f at step %d, and is %.2f at step %d. ",
            saver->kept_checkup.loss, saver->kept_checkup.step, saver->in_place.loss, saver->in_place.step);
    fputs("The good checkpoint is kept. To go back to it:\n    mv ", stderr);
    print_shell_word(stderr, saver->kept);
    fputc(' ', stderr);
    print_shell_word(stderr, saver->run->checkpoint);
    fputs("\n    and then, with a lower --lr if need be, --resume ", stderr);
    print_shell_word(stderr, saver->run->path);
    fputc('\n', stderr);
}

Saver saver_start(Session *s, RunFolder *run) {
    Saver saver = {.run = run, .enabled = s->o.save, .in_place = {0, INFINITY}, .best = {0, INFINITY}};
    if (!saver.enabled) return saver;
    if (is_lead() && s->position.step < s->o.steps) {
        int every = s->o.keep_every, to_keep = every > 0 ? s->o.steps / every - s->position.step / every : 0;
        run_require_room(run, checkpoint_bytes(s, WITH_OPTIMIZER),
                         to_keep * (double)checkpoint_bytes(s, WEIGHTS_ONLY));
    }
    if (s->o.resume) saver.in_place = check_up(s);  // even at step 0, where it may be an imported model
    saver.lowest_loss = saver.in_place.loss;
    if (!s->o.resume) {
        saver_write(&saver, s);
        saver_commit(&saver);
    }
    // A first guess: step 0 has no moments, which are two thirds of a checkpoint, and reading beats writing.
    saver.last_cost = 3 * (s->o.resume ? s->load_seconds : saver.last_cost);
    saver.last_end = seconds_now();
    bool can_overfit = s->o.steps * passes_per_step(&s->data, &s->o) > 1;
    saver.keeps_best = can_overfit || checkpoint_bytes(s, WEIGHTS_ONLY) < QUICK_BYTES;
    if (is_lead()) find_best(&saver, s);
    return saver;
}

double saver_interval(double cost) {
    return fmax(10, fmax(fmin(cost / 0.005, 600), cost / 0.02));
}

bool saver_is_due(const Saver *saver, const Session *s) {
    if (s->o.save_every != UNSET) return s->o.save_every > 0 && s->position.step % s->o.save_every == 0;
    return seconds_now() - saver->last_end >= saver_interval(saver->last_cost);
}
