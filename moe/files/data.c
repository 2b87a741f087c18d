#include "moe/files/data.h"

#include <stdlib.h>

#include "moe/base/random.h"
#include "moe/base/util.h"

#define MAX_ENCODED_BYTES 1000000000  // of text whose ids are made at every start, and held in memory

static void append(Data *data, DataFile file) {
    file.first = data->count;
    data->count += file.count;
    data->files[data->file_count++] = file;
}

Data data_open(const char *list) {
    Paths paths = paths_expand(list);
    Data data = {.files = allocate(paths.count, sizeof(DataFile))};
    for (int i = 0; i < paths.count; i++) append(&data, data_file_open(paths.list[i]));
    free(paths.list);
    return data;
}

void data_close(Data *data) {
    for (int i = 0; i < data->file_count; i++) data_file_close(&data->files[i]);
    free(data->files);
    *data = (Data){0};
}

Data data_take(Data *data, const bool *chosen) {
    Data all = *data, taken = {.files = allocate(all.file_count, sizeof(DataFile))};
    data->file_count = 0;
    data->count = 0;
    for (int i = 0; i < all.file_count; i++) append(chosen[i] ? &taken : data, all.files[i]);
    return taken;
}

static void append_part(Data *data, DataFile file, size_t from, size_t to) {
    file.skipped = from;
    file.count = to - from;
    if (file.count) append(data, file);
}

void data_cut_tenths(const Data *data, Data *kept, Data *tenths) {
    *kept = *tenths = (Data){.vocab_size = data->vocab_size};
    kept->files = allocate(data->file_count, sizeof(DataFile));
    tenths->files = allocate(data->file_count, sizeof(DataFile));
    for (const DataFile *f = data->files, *end = f; f < data->files + data->file_count;) {
        size_t count = 0;
        while (end < data->files + data->file_count && end->name.source == f->name.source) {
            count += end++->count;
        }
        for (size_t to_keep = count * 9 / 10; f < end; f++) {
            size_t cut = MIN(to_keep, f->count);
            append_part(kept, *f, 0, cut);
            append_part(tenths, *f, cut, f->count);
            to_keep -= cut;
        }
    }
}

void data_encode(Data *data, Tokenizer *tokenizer) {
    if (data->count > MAX_ENCODED_BYTES) {
        fail(
            "%s: %s of text is over the %s that a trainer tokenises itself. Make shards with data/prepare.py",
            first_path(data), human_bytes(data->count).text, human_bytes(MAX_ENCODED_BYTES).text);
    }
    data->count = 0;
    for (DataFile *f = data->files; f < data->files + data->file_count; f++) {
        data_file_encode(f, tokenizer);
        f->first = data->count;
        data->count += f->count;
    }
}

char *data_paths(const Data *data) {
    char *list = NULL;
    FILE *out = open_string(&list, NULL);
    for (int i = 0; i < data->file_count; i++) {
        char *path = absolute_path(data->files[i].name.path);
        fprintf(out, "%s%s", i ? "\n" : "", path);
        free(path);
    }
    close_string(out);
    return list;
}

static int compare_with_file(const void *position, const void *file) {
    const DataFile *f = file;
    size_t at = *(const size_t *)position;
    return (at >= f->first + f->count) - (at < f->first);
}

static const DataFile *file_at(const Data *data, size_t position) {
    return bsearch(&position, data->files, data->file_count, sizeof(DataFile), compare_with_file);
}

// Also moves `f` on to the file that holds this position.
static uint32_t token_at(const DataFile **f, size_t position) {
    while (position >= (*f)->first + (*f)->count) ++*f;
    return data_file_token(*f, position - (*f)->first);
}

void data_read(const Data *data, size_t position, size_t count, int32_t *tokens) {
    const DataFile *f = file_at(data, position);
    for (size_t i = 0; i < count; i++) {
        uint32_t id = token_at(&f, position + i);
        size_t index = f->skipped + position + i - f->first;
        if (id >= (uint32_t)data->vocab_size) {
            fail("%s: the token at position %zu (byte %zu) has id %u; expected one below --vocab-size %d",
                 f->name.path, index, f->header + index * f->width, id, data->vocab_size);
        }
        tokens[i] = (int32_t)id;
    }
}

uint64_t data_fingerprint(const Data *data) {
    enum { SAMPLES = 256, SAMPLE_LENGTH = 4096 };
    uint64_t fingerprint = hash(0, data->count);
    size_t length = MIN(SAMPLE_LENGTH, data->count);
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        size_t first = (data->count - length) * sample / (SAMPLES - 1);
        const DataFile *f = file_at(data, first);
        for (size_t i = first; i < first + length; i++) {
            fingerprint = fingerprint * 0x100000001B3 + token_at(&f, i);
        }
    }
    return fingerprint;
}

void data_require(const Data *data, size_t needed, const char *why) {
    if (data->count >= needed) return;
    fail("%s%s: %s: expected at least %zu %s, found %zu. %s", first_path(data),
         data->file_count > 1 ? " and the rest" : "", data->count ? "too little data" : "is empty", needed,
         data->files[0].width == 1 ? "bytes" : "tokens", data->count, why);
}
