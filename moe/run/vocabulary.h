// Making sure that the data's token ids mean to the model what they meant to whoever wrote them.
#pragma once

#include "moe/core/options.h"
#include "moe/files/data.h"

// Settles --vocab-size, and refuses files whose tokenizers differ from each other's or from `ours`, the
// model's. A model with no tokenizer takes the data's. Returns whether the data is text that needs encoding.
bool match_tokenizer(const Data *files, const Data *val_files, Options *o, Tokenizer *ours);

// Whether a new model is to have a BPE of its own, by --train-bpe or --minutes, and these files allow one.
bool will_learn_bpe(const Data *files, const Data *val_files, const Options *o);
// Replaces the byte tokenizer with one of --train-bpe tokens, and settles --vocab-size again.
void learn_bpe(const Data *training_text, Options *o, Tokenizer *ours);
