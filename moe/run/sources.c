#include "moe/run/sources.h"

#include <string.h>

#include "moe/base/util.h"

Range source_range(const Data *data, int source) {
    Range range = {data, 0, 0};
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        if (f->source < source) range.first += f->count;
        if (f->source == source) range.count += f->count;
    }
    return range;
}

bool are_scored_apart(const char *paths) {
    int count = count_items(paths, '\n');
    return count >= 2 && count <= MAX_SCORED_SOURCES;
}

Sources scored_sources(const Data *data, const char *paths) {
    Sources sources = {0};
    for (char *rest = are_scored_apart(paths) ? format("%s", paths) : NULL; rest; sources.count++) {
        sources.paths[sources.count] = strsep(&rest, "\n");
        sources.ranges[sources.count] = source_range(data, sources.count);
    }
    return sources;
}
