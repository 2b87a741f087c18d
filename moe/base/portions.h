// Tensors move between files and models a portion at a time, so no second copy of a whole one is in memory:
//
//     for (Portion c = portions_of(0, size); next_portion(&c);)
//         move c.count elements, from c.offset on, through c.floats
#pragma once

#include "moe/base/util.h"

typedef struct {
    size_t offset, count, end;  // in elements
    union {                     // one buffer for the whole program, so these loops cannot nest
        void *memory;
        float *floats;
        double *doubles;
        uint8_t *bytes;
    };
} Portion;

Portion portions_of(size_t first, size_t size);
bool next_portion(Portion *portion);
