// --minutes: the clock chooses options before a run starts, and nothing after.
#pragma once

#include "moe/core/backend.h"
#include "moe/run/dataset.h"

// Before the text is encoded and the options are resolved, if minutes_choose_the_model.
void minutes_choose_model(const Backend *backend, Options *o, const Dataset *d, double start);
// Once all else is settled. It prints every choice, and returns the seconds that a step takes.
double minutes_choose_steps(const Backend *backend, Options *o, const Dataset *d, bool is_gpu, double start);
