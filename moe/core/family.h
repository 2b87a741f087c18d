// The models that --minutes chooses from, as formulas of the arithmetic and the text that a run can have.
#pragma once

#include "moe/core/options.h"

typedef struct {
    double flops;            // in all, on all the ranks
    double train, held_out;  // tokens; or bytes, if a BPE is to be learnt from them
    bool learns_bpe, is_gpu;
    int ranks;
    bool has_int8;
} Budget;

// A model learns little from a text that it has seen this often, and starts to learn it by heart.
enum { MOST_PASSES = 8 };

// Fills in the tokenizer, shape, context, batch and rates, wherever the user has not. Returns them resolved,
// and leaves `o` to be resolved.
Options family_choose(Options *o, Budget budget);
