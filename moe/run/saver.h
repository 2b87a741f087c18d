// A run's checkpoints: when one is due, and making sure that a bad one never costs the user a good one.
// All ranks make the same calls.
#pragma once

#include "moe/run/run_folder.h"
#include "moe/run/session.h"

// A checkpoint's step, and its loss on one batch that is the same all through the run.
typedef struct {
    int step;
    double loss;
} Checkup;

typedef struct {
    bool enabled;  // unless --save no
    RunFolder *run;
    // Weights can be finite and yet overflow the next backward pass. So a periodic checkpoint waits here, and
    // replaces the last only when the step after it has come out finite.
    TensorFile pending;
    Checkup in_place, waiting;  // the folder's checkpoint, and the pending one
    double lowest_loss;         // among the checkpoints so far
    char *kept;                 // where a good checkpoint was set aside, until the run beats it; or NULL
    Checkup kept_checkup;
    // Any validation may prove the best, so the weights are written at each new low.
    bool keeps_best;
    Checkup best;                // by its validation loss, which is infinite while there is no file
    double last_cost, last_end;  // of a save, in seconds
    double seconds;              // spent on all of them
} Saver;

// Checks that the disk has room. A new run saves step 0, so that it can be resumed however soon it is killed.
Saver saver_start(Session *s, RunFolder *run);
// The seconds between saves that each cost this many, without --save-every. They take 0.5% of the time, or up
// to 2% where that would put over ten minutes of work at risk.
double saver_interval(double cost);
bool saver_is_due(const Saver *saver, const Session *s);  // the lead's answer counts
void saver_write(Saver *saver, Session *s);
void saver_keep_weights(Saver *saver, Session *s);             // if --keep-every asks for them
void saver_offer_best(Saver *saver, Session *s, double loss);  // after a validation
// Removes the best weights, unless the last ones' loss is clearly worse. Returns whether they stay.
bool saver_finish_best(const Saver *saver, double last_loss);
// Puts a pending checkpoint in place. Returns true if a good one was set aside for it.
bool saver_commit(Saver *saver);
// If a good checkpoint has been set aside, says so on standard error, with the way back to it.
void saver_warn(const Saver *saver);
// Ends the run, which has met a value that is not finite.
__attribute__((noreturn)) void saver_abandon(const Saver *saver, int step, const char *what);

// ---- stop.c

// From here on, SIGINT, SIGTERM and SIGHUP only make stop_requested true, so that the run can end its step
// and save. A second Ctrl-C ends the process at once.
void stop_catch_signals(void);
void stop_release_signals(void);
bool stop_requested(void);
