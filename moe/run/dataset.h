// Which tokens a command works on: what is trained on, and what is held out.
#pragma once

#include "moe/files/data.h"
#include "moe/run/data_record.h"
#include "moe/run/mix.h"

enum { MAX_SCORED_SOURCES = 32 };  // more paths than this are a shell's list of files, and not domains

// The sources that get a loss of their own: all of them, or none.
typedef struct {
    int count;
    char *paths[MAX_SCORED_SOURCES];  // as they were given. The first is to free, and holds them all
    Range ranges[MAX_SCORED_SOURCES];
} Sources;

static inline bool are_scored_apart(const char *paths) {  // one a line, or NULL
    return count_items(paths, '\n') >= 2 && count_items(paths, '\n') <= MAX_SCORED_SOURCES;
}

typedef struct {
    Data files, val_files, test_files;  // whole. The first may give some of its text for validation too
    Data whole;                         // the first, as a checkpoint's fingerprint has them
    Data stream, val_stream;            // the parts of them on each side
    bool needs_encoding;                // those two are still bytes, and the model reads other tokens
    bool learns_bpe;                    // those tokens are yet to be learnt
    bool leaks;                         // some of the validation text is trained on, or has been

    Range train, val;  // all of each stream. eval and inspect read `train`, which is then all of the files
    Mix mix;           // of `train`
    Sources scored;    // of `val`, or for eval of `train`

    // For the start-up lines
    Skipped skipped;
    int repeats;        // files that were given a second time
    bool is_narrowed;   // a folder stands for just its validation files
    size_t set_aside;   // tokens that were cut from training, before any encoding
    double share_seen;  // of the sample of training text, that is in the validation text
    bool is_too_large, cannot_cut, past_is_unknown;
} Dataset;

// Opens --data and --val-data, and chooses the two streams. Settles --vocab-size, and gives the model the
// data's tokenizer if it has none.
void dataset_open(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record);
// Then this learns any BPE, encodes any text, refuses too little data for --seq-len, and sets the ranges.
void dataset_encode(Dataset *d, Options *o, Tokenizer *tokenizer, const DataRecord *record);
void dataset_describe(const Dataset *d, const Options *o);  // the start-up lines, on standard error
void dataset_close(Dataset *d);
// Over the training text, or under --mix over the source that is repeated most.
double passes_per_step(const Dataset *d, const Options *o);
int steps_between_validations(const Dataset *d, const Options *o);  // or 0 for none but the last

// ---- Parts of dataset_open and dataset_encode, in sides.c and vocabulary.c

// Chooses the two streams, or restores them from `record`, which it brings up to date. `by_name` says that
// the validation files were found among --data's.
void dataset_split(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record, bool by_name);
// Settles --vocab-size, and refuses files whose tokenizers differ from each other's or from `ours`, the
// model's. A model with no tokenizer takes the data's. Returns whether the data is text that needs encoding.
bool match_tokenizer(const Data *files, const Data *val_files, Options *o, Tokenizer *ours);
// Whether a new model is to have a BPE of its own, by --train-bpe or --minutes, and these files allow one.
bool will_learn_bpe(const Data *files, const Data *val_files, const Options *o);
// Replaces the byte tokenizer with one of --train-bpe tokens, and settles --vocab-size again.
void learn_bpe(const Data *training_text, Options *o, Tokenizer *ours);
