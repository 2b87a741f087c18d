#include "moe/run/data_record.h"

#include "moe/base/random.h"
#include "moe/base/util.h"

// The first three are options too, and are written with those.
enum { OPTION_KEYS = 3 };
static const struct {
    const char *name;
    size_t offset;
} keys[] = {
#define KEY(field) \
    { #field, offsetof(DataRecord, field) }
    {"val-data", offsetof(DataRecord, val_data)},
    KEY(data),
    KEY(mix),
    KEY(split),
    KEY(source_files),
    KEY(val_sources),
    KEY(val_source_files),
    KEY(train_parts),
    KEY(val_parts),
    KEY(trained_on),
    KEY(held_out),
    KEY(mix_offsets),
};

static char **text_of(DataRecord *record, size_t key) {
    return (char **)((char *)record + keys[key].offset);
}

DataRecord data_record_read(const TensorFile *file) {
    DataRecord record = {0};
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        const char *text = tensors_metadata(file, keys[k].name);
        if (text) *text_of(&record, k) = format("%s", text);
    }
    return record;
}

void data_record_write(TensorFile *file, DataRecord record) {
    for (size_t k = OPTION_KEYS; k < COUNT_OF(keys); k++) {
        const char *text = *text_of(&record, k);
        if (text && is_utf8(text)) tensors_add_metadata(file, keys[k].name, format("%s", text));
    }
}

void data_record_free(DataRecord *record) {
    for (size_t k = 0; k < COUNT_OF(keys); k++) free(*text_of(record, k));
}

void replace_text(char **text, char *other) {
    free(*text);
    *text = other;
}

uint64_t training_hash(const DataRecord *r) {
    uint64_t key =
        r->train_parts ? hash_bytes(r->fingerprint, r->train_parts, strlen(r->train_parts)) : r->fingerprint;
    return r->mix && r->source_files ? hash_bytes(key, r->source_files, strlen(r->source_files)) : key;
}

char *count_source_files(const Data *data, int sources) {
    char *counts = NULL;
    FILE *out = open_string(&counts, NULL);
    for (int source = 0, first = 0, end = 0; source < sources; source++, first = end) {
        while (end < data->file_count && data->files[end].source == source) end++;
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
        data->files[i].source = source;
    }
}

char *list_parts(const Data *parts) {
    char *list = NULL;
    FILE *out = open_string(&list, NULL);
    for (const DataFile *f = parts->files; f < parts->files + parts->file_count; f++) {
        fprintf(out, "%s%d:%zu-%zu", f > parts->files ? "," : "", f->number, f->skipped,
                f->skipped + f->count);
    }
    close_string(out);
    return list;
}

Data restore_parts(const Data *files, const char *list) {
    Data parts = {0};
    for (char *at = (char *)list; at && *at; at += *at == ',') {
        size_t number = strtoull(at, &at, 10), from = *at == ':' ? strtoull(at + 1, &at, 10) : SIZE_MAX;
        size_t to = *at == '-' ? strtoull(at + 1, &at, 10) : SIZE_MAX;
        if (number >= (size_t)files->file_count || from > to || to > files->files[number].length) {
            fail("%s: the checkpoint's train_parts and val_parts do not fit this data", first_path(files));
        }
        data_append_part(&parts, &files->files[number], from, to);
    }
    return parts;
}
