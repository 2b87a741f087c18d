#include "moe/run/sources.h"

#include <stdlib.h>
#include <string.h>

#include "moe/base/util.h"

char *count_source_files(const Data *data, int sources) {
    char *counts = NULL;
    FILE *out = open_string(&counts, NULL);
    for (int source = 0, first = 0, end = 0; source < sources; source++, first = end) {
        while (end < data->file_count && data->files[end].name.source == source) end++;
        fprintf(out, "%s%d", source ? "," : "", end - first);
    }
    close_string(out);
    return counts;
}

void restore_sources(Data *data, const char *counts) {
    long left = 0;
    for (int i = 0, source = counts ? -1 : 0; i < data->file_count; i++, left--) {
        while (left == 0 && counts && *counts) {
            char *end = NULL;
            left = strtol(counts, &end, 10);
            if (left < 0 || end == counts) fail("the checkpoint's source_files must be counts, as in 3,1");
            counts = end + (*end == ',');
            source++;
        }
        data->files[i].name.source = source;
    }
}

int count_items(const char *list, char separator) {
    int count = 1;
    for (; list && *list; list++) count += *list == separator;
    return count;
}

Range source_range(const Data *data, int source) {
    Range range = {data, 0, 0};
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        if (f->name.source < source) range.first += f->count;
        if (f->name.source == source) range.count += f->count;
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
