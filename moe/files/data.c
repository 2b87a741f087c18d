#include "moe/files/data.h"

#include "moe/base/random.h"

void data_append(Data *data, DataFile file) {
    data->files = with_room(data->files, &data->room, data->file_count + 1, sizeof(DataFile));
    file.first = data->count;
    data->count += file.count;
    data->files[data->file_count++] = file;
}

Data data_open(const char *list) {
    Data data = {0};
    char *lines = format("%s", list);
    for (char *rest = lines; rest;) {
        DataFile file = data_file_open(strsep(&rest, "\n"));
        data_file_read_header(&file);
        data_append(&data, file);
    }
    free(lines);
    return data;
}

void data_close(Data *data) {
    for (int i = 0; i < data->file_count; i++) data_file_close(&data->files[i]);
    free(data->files);
    *data = (Data){0};
}

void data_append_part(Data *data, const DataFile *file, size_t from, size_t to) {
    DataFile part = *file;
    part.is_part = true;
    part.made = NULL;
    part.skipped = from;
    part.count = to - from;
    if (from < to || file->length == 0) data_append(data, part);
}

Data data_borrow(const Data *data) {
    Data parts = {0};
    for (int i = 0; i < data->file_count; i++)
        data_append_part(&parts, &data->files[i], 0, data->files[i].length);
    return parts;
}

static void recount(Data *data) {
    data->count = 0;
    for (DataFile *f = data->files; f < data->files + data->file_count; f++) {
        f->first = data->count;
        data->count += f->count;
    }
}

void data_normalize(Data *data) {
    if (data->count > MAX_ENCODED_BYTES) {
        fail(
            "%s: %s of text is over the %s that a trainer tokenises itself. Make shards with data/prepare.py",
            first_path(data), human_bytes(data->count).text, human_bytes(MAX_ENCODED_BYTES).text);
    }
    for (DataFile *f = data->files; f < data->files + data->file_count; f++) {
        uint8_t *text = f->made = allocate(f->size, 1);
        size_t size = 0;
        for (size_t i = f->size >= 3 && memcmp(f->map, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; i < f->size; i++) {
            if (f->map[i] != '\r' || i + 1 == f->size || f->map[i + 1] != '\n') text[size++] = f->map[i];
        }
        f->tokens = text;
        f->count = f->length = size;
    }
    recount(data);
}

// A cut may fall inside a character, which then goes to the part before it.
static size_t next_character(const DataFile *f, size_t at) {
    while (at > 0 && at < f->length && f->tokens[at] >> 6 == 2) at++;
    return at;
}

void data_encode(Data *parts, Tokenizer *tokenizer, bool one_bos) {
    for (DataFile *f = parts->files; f < parts->files + parts->file_count; f++) {
        size_t from = next_character(f, f->skipped), to = next_character(f, f->skipped + f->count);
        char *name = from ? format("%s, from byte %zu", f->path, from) : format("%s", f->path);
        Tokens tokens = {0};
        if (from < to) tokens = tokenizer_encode(tokenizer, (const char *)f->tokens + from, to - from, name);
        if (from < to && one_bos) bpe_drop_doubled(tokenizer->bpe, &tokens);
        free(name);
        f->tokens = f->made = tokens.ids;
        f->count = f->length = tokens.count;
        f->skipped = 0;
        f->width = sizeof *tokens.ids;
    }
    recount(parts);
}

size_t data_bytes(const Data *data) {
    size_t bytes = 0;
    for (int i = 0; i < data->file_count; i++) bytes += data->files[i].count * data->files[i].width;
    return bytes;
}

Range source_range(const Data *data, int source) {
    Range range = {data, 0, 0};
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        if (f->source < source) range.first += f->count;
        if (f->source == source) range.count += f->count;
    }
    return range;
}

char *data_paths(const Data *data) {
    char *list = NULL;
    FILE *out = open_string(&list, NULL);
    for (int i = 0; i < data->file_count; i++) {
        char *path = join_current_folder(data->files[i].path);
        if (!is_utf8(path) || strchr(path, '\n')) {
            fail("%s: a checkpoint records its data's path, which must be UTF-8 and on one line; rename it",
                 path);
        }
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
                 f->path, index, (size_t)(f->tokens - f->map) + index * f->width, id, data->vocab_size);
        }
        tokens[i] = (int32_t)id;
    }
}

uint64_t data_fingerprint(const Data *data) {
    enum { SAMPLES = 256, SAMPLE_LENGTH = 4096 };
    uint64_t fingerprint = hash(0, data->count);
    size_t length = MIN(SAMPLE_LENGTH, data->count);
    for (size_t sample = 0; sample < SAMPLES && length; sample++) {
        size_t first = (data->count - length) * sample / (SAMPLES - 1);
        const DataFile *f = file_at(data, first);
        for (size_t i = first; i < first + length; i++) {
            fingerprint = fingerprint * 0x100000001B3 + token_at(&f, i);
        }
        data_file_release(f, f->skipped + first + length - f->first);
    }
    return fingerprint;
}

void data_require(const Data *data, size_t needed, const char *why) {
    if (data->count >= needed) return;
    fail("%s%s: %s: expected at least %zu %s, found %zu. %s", first_path(data),
         data->file_count > 1 ? " and the rest" : "", data->count ? "too little data" : "is empty", needed,
         data->files[0].width == 1 ? "bytes" : "tokens", data->count, why);
}
