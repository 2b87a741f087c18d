// What a run says of itself: in its log, on the screen, and in warnings about its routers.
#pragma once

#include "moe/run/session.h"

typedef struct {
    double loss;           // in nats per token
    double bits_per_byte;  // NaN if the tokens' bytes are not known
    bool trained_on;       // some of its text, so it is no validation loss
    const Sources *sources;
    double source_loss[MAX_SCORED_SOURCES];  // NaN for one with nothing to score
} Score;

int busiest_expert(const RouterReport *layer, int experts);
// Its share of the picks, over an even share. aux can stay near 1 under a lopsided load, if the scores are
// nearly flat, so this is the figure to watch.
double max_over_even(const RouterReport *layer, int experts);

// ---- metrics.c

void log_step(FILE *out, const Session *s, double seconds);
void log_validation(FILE *out, int step, Score score);
// Adds the key "sources" to a JSON object, if there are any.
void write_source_losses(FILE *out, const Score *score);

// ---- progress.c

void progress_start(const Session *s, const char *folder);
void progress_step(const Session *s, double seconds);
// Makes way for a line that is to stay on the screen.
void progress_clear(void);
void print_score(FILE *out, Score score);  // of a validation, as a line, and one for each source

// ---- health.c

typedef enum { HEALTHY, DROPPING, DEAD_EXPERTS, COLLAPSED } Ailment;  // from mildest to worst

typedef struct {
    RouterReport totals;  // over the window so far
    int steps;            // in it
    Ailment said;         // the worst that the user has been told of
} Health;

// Prints the warnings that this step brings. A layer's is not repeated. `health` is [layers], and starts as
// zeros.
void health_check(FILE *out, Health *health, const Report *report, int step, const Options *o);
