// A new model's weights.
#pragma once

#include "moe/core/backend.h"

// Elements [offset, offset + count) of a parameter's first value: a function of the seed and the name alone.
void param_initialize(float *values, const Param *param, size_t offset, size_t count, int64_t seed);
// --induction-init: wires a circuit that copies from the context into those same elements.
void induction_wire(float *values, const Param *param, size_t offset, size_t count, const Options *o);
// Gives a model the first values of one parameter, or of this rank's part of it.
void model_initialize(const Backend *backend, Model *model, const Params *params, int index,
                      const Options *o);
