// The start-up lines about the data, on standard error.
#pragma once

#include "moe/run/dataset.h"

void dataset_describe(const Dataset *d, const Options *o);
