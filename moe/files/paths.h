// Files' names, and lists of them.
#pragma once

#include "moe/base/util.h"

const char *file_name(const char *path);                             // without its folder
bool has_extension(const char *path, const char *extensions);        // one of "a|b", in either case
bool is_one_of(const char *word, size_t size, const char *choices);  // likewise
bool is_shard(const char *path);
char *tokenizer_beside(const char *shard);          // its path, to free; or NULL if there is none
char *join_current_folder(const char *path);        // to free
int count_items(const char *list, char separator);  // 1 for NULL

// Opens a regular file to read and gives its size, or fails, saying what was `expected` there.
int open_regular(const char *path, const char *expected, size_t *size);
bool is_folder(const char *path);
