// Which tokens a command works on: what is trained on, and what is held out.
#pragma once

#include "moe/run/mix.h"
#include "moe/run/sources.h"

// What a checkpoint remembers of its data, beside the paths in its options.
typedef struct {
    uint64_t fingerprint, val_fingerprint;  // 0 if unknown
    bool split_by_name;                     // the validation files were found among --data's
    char *source_files;                     // each source's number of files, as "3,1". NULL: one source
    char *val_sources;       // the paths that the held-out data came from, one a line, if each is scored
    char *val_source_files;  // and their numbers of files, unless tenths are held out
} DataRecord;

void data_record_free(DataRecord *record);

typedef struct {
    Data stream, val_stream;  // whole files. The second is empty if no file is for validation
    Data kept, tenths;        // in that case, the two parts of the first
    Range train, val;         // eval and inspect read `train`, which is then all of the stream
    Mix mix;                  // of `train`
    Sources scored;           // of `val`, or for eval of `train`

    // For the start-up lines
    int repeats, copies, other_splits;  // files that were left out
    const char *leak;                   // a file that is both trained on and validated on, or NULL
    bool older_rule;                    // an earlier version chose to train on files that we would hold out
} Dataset;

// A resumed run goes on with exactly the files that its checkpoint lists, so none of those is left out.
static inline bool files_are_new(const Options *o) {
    return !is_recorded(o, "data") || is_given(o, "val-data");
}

// Opens --data and --val-data. Settles --vocab-size, and gives the model the data's tokenizer if it has none.
// For training, it checks `record` against the data, and then brings it and the options' paths up to date.
void dataset_open(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record);
void dataset_close(Dataset *d);
// Over the training text, or under --mix over the source that is repeated most.
double passes_per_step(const Dataset *d, const Options *o);
// The start-up lines, on standard error.
void dataset_describe(const Dataset *d, const Options *o);
