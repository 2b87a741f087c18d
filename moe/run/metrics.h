// The lines of metrics.jsonl.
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

void log_step(FILE *out, const Session *s, double seconds);
void log_validation(FILE *out, int step, Score score);
// Adds the key "sources" to a JSON object, if there are any.
void write_source_losses(FILE *out, const Score *score);
