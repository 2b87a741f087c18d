// From what a user gave --data to its data files. A folder may also hold pictures, notes and stray binaries.
#pragma once

#include "moe/files/data.h"

typedef struct {
    int count;
    char *example;  // to free
} Skipped;

// Opens the files that paths_expand finds, and marks each one's split. Without `reads_ids`, a .bin or .npy in
// a folder needs more than its extension to pass for a shard.
Data data_find(const char *list, bool reads_ids, Skipped *skipped);
