// A source is one of the paths given to --data: a file, a folder or a glob. --mix weights the sources, and
// validation scores each by itself.
#pragma once

#include "moe/files/data.h"

enum { MAX_SCORED_SOURCES = 32 };  // more paths than this are a shell's list of files, and not domains

Range source_range(const Data *data, int source);  // empty if none of the files is from it

// The sources that get a loss of their own: all of them, or none.
typedef struct {
    int count;
    char *paths[MAX_SCORED_SOURCES];  // as they were given. The first is to free, and holds them all
    Range ranges[MAX_SCORED_SOURCES];
} Sources;

bool are_scored_apart(const char *paths);  // one a line, or NULL
Sources scored_sources(const Data *data, const char *paths);
