// What a checkpoint remembers of its data. docs/formats.md has each key.
#pragma once

#include "moe/files/data.h"

typedef struct {
    // As in the metadata, or NULL
    char *data, *val_data;                  // the files
    char *source_files, *val_source_files;  // how many of them each source has, as "3,0,1"
    char *train_parts, *val_parts;          // of `data`'s files, as "0:0-900,1:0-45"
    char *val_sources;                      // the paths that are scored apart, one a line
    char *split;                            // "names", if the validation files were found among --data's
    char *trained_on;                       // a sample of all the text under these weights
    char *held_out;                         // "false", if the validation text is known to be among that
    char *mix, *mix_offsets;

    uint64_t fingerprint, val_fingerprint;  // of the files. 0 if unknown
} DataRecord;

DataRecord data_record_read(const TensorFile *file);  // but for the fingerprints
void data_record_write(TensorFile *file, DataRecord record);
void data_record_free(DataRecord *record);
void replace_text(char **text, char *other);  // frees the one, and takes over the other
// Differs between two runs if they do not train on the same tokens.
uint64_t training_hash(const DataRecord *record);

char *count_source_files(const Data *data, int sources);
void restore_sources(Data *data, const char *counts);  // with no counts, the files are one source
char *list_parts(const Data *parts);
Data restore_parts(const Data *files, const char *list);
