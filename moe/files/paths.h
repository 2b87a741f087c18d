// From what a user gave --data to a list of files.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// The part of a data set that a path names, as in val.bin, x_train_000001.npy or validation/0.bin.
typedef enum { NO_SPLIT, TRAIN_SPLIT, VAL_SPLIT, TEST_SPLIT } Split;

typedef struct {
    char *path;
    int source;  // which of the paths that were given led to it, from 0
    int folder;  // the folder that was given and held it, numbered from 1; or 0 if it was named itself
    Split split;
    bool beside_validation;  // that folder has validation files, and it is not one of them
} Path;

typedef struct {
    Path *list;  // to free, and each path in it
    int count;
} Paths;

// Each line of `list` is a file, a folder or a glob. A folder gives the files in and below it that are not
// hidden, in order of name.
Paths paths_expand(const char *list);
char *join_current_folder(const char *path);  // to free
// The same, but it refuses a path that a checkpoint's metadata cannot hold.
char *absolute_path(const char *path);

const char *file_name(const char *path);                             // without its folder
bool has_extension(const char *path, const char *extensions);        // one of "a|b", in either case
bool is_one_of(const char *word, size_t size, const char *choices);  // likewise
bool is_shard(const char *path);
char *tokenizer_beside(const char *shard);          // its path, to free; or NULL if there is none
int count_items(const char *list, char separator);  // 1 for NULL

// Opens a regular file to read and gives its size, or fails, saying what was `expected` there.
int open_regular(const char *path, const char *expected, size_t *size);
bool is_folder(const char *path);
