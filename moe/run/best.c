#include "moe/run/best.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "moe/base/random.h"
#include "moe/base/util.h"
#include "moe/run/checkpoint.h"

#define CLEARLY_WORSE 0.02  // nats
#define QUICK_BYTES 1e8     // weights that take no time to write

// Two losses compare only if this is the same.
static char *validation_name(const Session *s) {
    EvenWindows w = validation_windows(&s->o, s->data.val.count, 1);
    return format("%016" PRIx64,
                  hash(hash(data_fingerprint(s->data.val.data), w.length), hash(w.group, w.count)));
}

Best best_start(const Saver *saver, const Session *s) {
    const Options *o = &s->o;
    bool can_overfit = o->steps * passes_per_step(&s->data, o) > 1;
    Best best = {.enabled = o->save && (can_overfit || checkpoint_bytes(s, WEIGHTS_ONLY) < QUICK_BYTES),
                 .loss = INFINITY};
    if (!is_lead() || !o->save) return best;
    best.path = format("%s/" BEST_NAME, saver->run->path);
    TensorFile file = tensors_peek(best.path);
    const char *loss = tensors_metadata(&file, "val_loss"), *windows = tensors_metadata(&file, "val_windows");
    char *ours = validation_name(s);
    if (o->resume && loss && windows && strcmp(windows, ours) == 0) {
        best.step = checkpoint_step(&file);
        best.loss = strtod(loss, NULL);
    } else if (access(best.path, F_OK) == 0) {
        char *moved = run_keep_file(saver->run, best.path, MAX(0, checkpoint_step(&file)));
        unlink(best.path);
        note(BEST_NAME " was not chosen on this validation text, and is now %s", file_name(moved));
        free(moved);
    }
    free(ours);
    tensors_close(&file);
    return best;
}

void best_offer(Best *best, Saver *saver, Session *s, double loss) {
    if (!best->enabled || !ranks_any(is_lead() && loss < best->loss)) return;
    char *text = format("%.9g", loss), *windows = validation_name(s);
    best->enabled = saver_write_weights(saver, s, best->path,
                                        (Metadata[]){{"val_loss", text}, {"val_windows", windows}, {0}});
    free(text);
    free(windows);
    if (best->enabled) *best = (Best){best->path, true, s->position.step, loss};
}

bool best_finish(const Best *best, double last_loss) {
    if (last_loss > best->loss + CLEARLY_WORSE) return true;
    if (best->path) unlink(best->path);
    return false;
}
