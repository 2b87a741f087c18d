// How fast this machine trains a model, found by training it for a moment on random tokens.
#pragma once

#include "moe/core/backend.h"

// In seconds. Every rank gets the same, which is their mean.
typedef struct {
    double setup;       // to create the model and its first weights
    double step;        // the median
    double validation;  // of one micro-batch
} Pace;

// Takes steps for about this long. The options are resolved, and the model must fit in memory.
Pace pace_measure(const Backend *backend, const Options *o, bool is_gpu, double seconds);
