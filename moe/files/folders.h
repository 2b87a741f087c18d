// From what a user gave --data to its data files. A folder may also hold pictures, notes and stray binaries.
#pragma once

#include "moe/files/data.h"

typedef struct {
    int count;
    char *example;  // to free
} Skipped;

// Each line of `list` is a file, a folder or a glob. A folder gives the files in and below it that are not
// hidden, in order of name. Without `reads_ids`, a .bin or .npy there needs more than its extension to pass
// for a shard.
Data data_find(const char *list, bool reads_ids, Skipped *skipped);
// Sets each file's `split` from its path alone, and returns whether any is for validation.
bool split_by_name(DataFile *files, int count);
