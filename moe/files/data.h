// Data files, or parts of them, joined into one stream of tokens.
#pragma once

#include "moe/files/data_file.h"

#define MAX_ENCODED_BYTES 1000000000  // of text whose ids are made at every start, and held in memory

typedef struct {
    DataFile *files;
    int file_count;
    size_t room;
    size_t count;    // tokens
    int vocab_size;  // ids are checked against it as they are read
} Data;

// Tokens [first, first + count) of the stream.
typedef struct {
    const Data *data;
    size_t first, count;
} Range;

// What a message calls the stream.
static inline const char *first_path(const Data *data) {
    return data->files[0].path;
}

Data data_open(const char *list);  // exactly these files, one a line
void data_close(Data *data);
void data_append(Data *data, DataFile file);

typedef struct {  // a folder may also hold pictures, notes and stray binaries
    int count;
    char *example;  // to free
} Skipped;

// Each line of `list` is a file, a folder or a glob. A folder gives the files in and below it that are not
// hidden, in order of name. Without `reads_ids`, a .bin or .npy there needs more than its extension to pass
// for a shard.
Data data_find(const char *list, bool reads_ids, Skipped *skipped);
// Sets each file's `split` from its path alone, and returns whether any is for validation.
bool split_by_name(DataFile *files, int count);

// A stream of parts borrows their files, so they must stay open while it is read.
void data_append_part(Data *data, const DataFile *file, size_t from, size_t to);
Data data_borrow(const Data *data);  // all of each

// Like data/prepare.py, it leaves out a text's byte-order mark and takes a Windows line end for a line end.
void data_normalize(Data *data);
void data_encode(Data *parts, Tokenizer *tokenizer, bool one_bos);  // from bytes to ids, each by itself
char *data_paths(const Data *data);                                 // absolute, one a line, to free
size_t data_bytes(const Data *data);
Range source_range(const Data *data, int source);  // empty if none of the files is from it

void data_read(const Data *data, size_t position, size_t count, int32_t *tokens);
// A hash of the data's size and of samples from it, which together cover a million tokens.
uint64_t data_fingerprint(const Data *data);
// Refuses data that has under `needed` tokens. `why` ends the message.
void data_require(const Data *data, size_t needed, const char *why);
