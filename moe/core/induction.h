// --induction-init: first weights that can already copy from the context.
#pragma once

#include "moe/core/params.h"

// Wires the circuit into elements [offset, offset + count) of a new parameter, which hold random values.
void induction_wire(float *values, const Param *param, size_t offset, size_t count, const Options *o);
