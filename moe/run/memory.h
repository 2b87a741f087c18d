// Fitting a micro-batch into the device's memory.
#pragma once

#include "moe/core/backend.h"

// Measures the model, and refuses one that does not fit. If the user gave no --batch, it first tries the
// same step in more and smaller micro-batches. All ranks call it, and come to the same batch.
DeviceInfo fit_to_memory(const Backend *backend, Options *o);
// Whether the part that no smaller batch would save fits in this share of the memory.
bool parameters_fit(const Backend *backend, const Options *o, double share);
