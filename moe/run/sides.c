#include "moe/run/sides.h"

#include <stdlib.h>

#include "moe/base/random.h"
#include "moe/base/util.h"

enum { MANY_FILES = 50 };

// One in ten, by a hash of the text without its white space.
static bool is_drawn(const DataFile *f) {
    uint64_t sum = 0;
    for (size_t i = 0; i < f->count; i++) {
        uint32_t token = data_file_token(f, i);
        if (token > ' ') sum = sum * 0x100000001B3 + token;
    }
    data_file_release(f, 0);
    return scramble(sum) % 10 == 0;
}

// A large file gives its last tenth. A small one's would be a scrap, so it goes whole to one side, unless
// there are too few small files for chance to share them out.
void hold_out(const DataFile *files, int count, Data *train, Data *val) {
    bool *drawn = allocate(count, sizeof(bool));
    int small = 0, small_drawn = 0;
    for (int i = 0; i < count; i++) {
        if (files[i].count >= LARGE_FILE || files[i].count == 0) continue;
        small++;
        small_drawn += drawn[i] = is_drawn(&files[i]);
    }
    bool go_whole = small >= MANY_FILES && small_drawn > 0 && small_drawn < small;
    for (const DataFile *f = files; f < files + count; f++) {
        size_t cut = !go_whole || f->count >= LARGE_FILE ? f->count * 9 / 10
                     : drawn[f - files]                  ? 0
                                                         : f->count;
        if (cut > 0) data_append_part(train, f, 0, cut);
        if (cut < f->count) data_append_part(val, f, cut, f->count);
    }
    free(drawn);
}

void hold_out_source_ends(const Data *data, Data *train, Data *val) {
    for (const DataFile *f = data->files, *end = f; f < data->files + data->file_count;) {
        size_t count = 0;
        while (end < data->files + data->file_count && end->source == f->source) count += end++->count;
        for (size_t to_keep = count * 9 / 10; f < end; f++) {
            size_t cut = MIN(to_keep, f->count);
            data_append_part(train, f, 0, cut);
            data_append_part(val, f, cut, f->count);
            to_keep -= cut;
        }
    }
}
