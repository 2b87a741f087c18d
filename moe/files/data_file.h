// One data file, memory-mapped: text, or token ids in any of the usual shard formats.
#pragma once

#include "moe/files/paths.h"
#include "moe/files/tokenizer.h"

// The part of a data set that a path names, as in val.bin, x_train_000001.npy or validation/0.bin.
typedef enum { NO_SPLIT, TRAIN_SPLIT, VAL_SPLIT, TEST_SPLIT } Split;

// The whole file, or a part that borrows its tokens.
typedef struct {
    char *path;
    int source;  // which of the paths that were given led to it, from 0
    Split split;
    bool beside_validation;  // that path is a folder with validation files, and this is not one of them
    bool is_part;
    int number;         // among the files that were opened with it
    uint64_t identity;  // equal for two names of one file
    uint8_t *map;
    size_t size;            // of the file
    const uint8_t *tokens;  // in the map, or in `made`
    void *made;             // to free, if the tokens are not the file's own bytes
    size_t width, length;   // bytes in a token, and tokens in all
    size_t skipped, count;  // tokens ahead of this part, and in it
    size_t first;           // its place in the stream that it is part of
    int vocab_size;         // what its format implies, or 0
} DataFile;

DataFile data_file_open(const char *path);
void data_file_close(DataFile *f);
void data_file_read_header(DataFile *f);  // finds its tokens, or refuses it
bool has_shard_header(const DataFile *f);
// Refuses bare ids that were plainly saved wider than the 16 bits at which they would be read.
void data_file_check_width(const DataFile *f, int vocab_size);

const uint8_t *data_file_tokens(const DataFile *f);  // for token_in. It notes the file, in case reading fails
// Gives back the pages around this token, so that a pass over a large file does not fill the memory.
void data_file_release(const DataFile *f, size_t index);

static inline uint32_t token_in(const uint8_t *tokens, size_t width, size_t index) {
    uint32_t id = tokens[index * width];
    if (width == 2) memcpy(&id, tokens + index * 2, 2);
    if (width == 4) memcpy(&id, tokens + index * 4, 4);
    return id;
}

static inline uint32_t data_file_token(const DataFile *f, size_t index) {  // of the part
    return token_in(data_file_tokens(f), f->width, f->skipped + index);
}
