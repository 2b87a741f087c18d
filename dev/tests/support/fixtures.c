#include "dev/tests/support/fixtures.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "moe/files/tokenizer.h"

const double *read_tensor(const char *path, const char *name, size_t *count) {
    TensorFile file = tensors_open(path);
    const Tensor *tensor = tensors_find(&file, name);
    if (!tensor) fail("%s: has no tensor %s", path, name);
    size_t size = shape_size(tensor->shape);
    double *values = until_test_ends(allocate(size, sizeof(double)));
    const void *stored = until_test_ends(tensor_load(&file, tensor));
    for (size_t i = 0; i < size; i++) {
        if (tensor->dtype == F64) values[i] = ((const double *)stored)[i];
        if (tensor->dtype == F32) values[i] = ((const float *)stored)[i];
        if (tensor->dtype == I32) values[i] = ((const int32_t *)stored)[i];
        if (tensor->dtype == U8) values[i] = ((const uint8_t *)stored)[i];
    }
    tensors_close(&file);
    if (count) *count = size;
    return values;
}

const char *read_metadata(const char *path, const char *key) {
    TensorFile file = tensors_open(path);
    const char *value = tensors_metadata(&file, key);
    char *copy = until_test_ends(format("%s", value ? value : ""));
    tensors_close(&file);
    return copy;
}

void set_tensor(const char *path, const char *name, size_t first, size_t count, double value) {
    size_t size = 0;
    char *bytes = (char *)read_file(path, &size);
    TensorFile file = tensors_open(path);
    const Tensor *tensor = tensors_find(&file, name);
    if (!tensor) fail("%s: has no tensor %s", path, name);
    char *data = bytes + file.data_start + tensor->begin;
    for (size_t i = first; i < first + count; i++) {
        if (tensor->dtype == F32) memcpy(data + 4 * i, &(float){(float)value}, 4);
        if (tensor->dtype == F64) memcpy(data + 8 * i, &value, 8);
        if (tensor->dtype == I32) memcpy(data + 4 * i, &(int32_t){(int32_t)value}, 4);
        if (tensor->dtype == U8) data[i] = (char)value;
    }
    tensors_close(&file);
    write_file(path, bytes, size);
}

void edit_header(const char *from, const char *to, const char *old, const char *replacement) {
    size_t size = 0, edited_size = 0;
    const char *bytes = read_file(from, &size), *found = memmem(bytes, size, old, strlen(old));
    if (!found) fail("%s: its header has no %s", from, old);
    const char *rest = found + strlen(old);
    uint64_t header = 0;
    memcpy(&header, bytes, sizeof header);
    header += strlen(replacement) - strlen(old);

    char *edited = NULL;
    FILE *out = open_string(&edited, &edited_size);
    fwrite(&header, sizeof header, 1, out);
    fwrite(bytes + sizeof header, 1, found - bytes - sizeof header, out);
    fputs(replacement, out);
    fwrite(rest, 1, bytes + size - rest, out);
    close_string(out);
    write_file(to, edited, edited_size);
    free(edited);
}

bool same_tensors(const char *path, const char *other, const char *prefix) {
    TensorFile a = tensors_open(path), b = tensors_open(other);
    int compared = 0, equal = 0;
    for (const Tensor *t = a.tensors; t < a.tensors + a.tensor_count; t++) {
        if (strncmp(t->name, prefix, strlen(prefix)) != 0) continue;
        const Tensor *twin = tensors_require(&b, t->name, t->dtype, t->shape);
        compared++;
        equal += memcmp(until_test_ends(tensor_load(&a, t)), until_test_ends(tensor_load(&b, twin)),
                        t->end - t->begin) == 0;
    }
    tensors_close(&a);
    tensors_close(&b);
    return compared > 0 && equal == compared;
}

void write_shard(const char *path, ShardKind kind, const int32_t *ids, size_t count) {
    int32_t header[256] = {kind == SHARD_32 ? 20240801 : 20240520, kind == SHARD_32 ? 7 : 1, (int32_t)count};
    char *bytes = NULL;
    size_t size = 0;
    FILE *out = open_string(&bytes, &size);
    if (kind != BARE_IDS) fwrite(header, sizeof header, 1, out);
    for (size_t i = 0; i < count; i++) fwrite(&ids[i], kind == SHARD_32 ? 4 : 2, 1, out);
    close_string(out);
    write_file(path, bytes, size);
    free(bytes);
}

char *random_letters(size_t count) {
    char *text = until_test_ends(allocate(count + 1, 1));
    for (size_t i = 0; i < count; i++) text[i] = (char)(i % 51 == 50 ? '\n' : random_int('a', 'z'));
    return text;
}

void write_text(const char *path, const char *text) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        (void)mkdir(until_test_ends(format("%.*s", (int)(slash - path), path)), 0777);
    }
    write_file(path, text, strlen(text));
}

int32_t *random_ids(size_t count, int vocab_size) {
    int32_t *ids = until_test_ends(allocate(count, sizeof(int32_t)));
    for (size_t i = 0; i < count; i++) ids[i] = random_int(0, vocab_size - 1);
    return ids;
}

// Byte-level BPE writes a visible Latin-1 byte as itself, and the others in order from U+0100.
static void write_spelling(FILE *out, const char *before, const char *bytes, int size) {
    fprintf(out, "%s\"", before);
    for (int i = 0; i < size; i++) {
        int b = (unsigned char)bytes[i];
        fprintf(out, "\\u%04x", b <= 32 ? 256 + b : b >= 127 && b <= 160 ? 162 + b : b == 173 ? 323 : b);
    }
    fputc('"', out);
}

static bool has_token(const Tokenizer *t, const char *bytes, int size) {
    for (const int32_t *at = t->offsets; at < t->offsets + t->count; at++) {
        if (at[1] - at[0] == size && memcmp(t->bytes + at[0], bytes, size) == 0) return true;
    }
    return false;
}

static void write_tokenizer_json(Tokenizer *t) {
    FILE *out = open_string(&t->json, &t->json_size);
    fputs("{\"added_tokens\": [", out);
    for (int id = 0, written = 0; id < t->count; id++) {
        int size = t->offsets[id + 1] - t->offsets[id];
        if (size < 3 || t->bytes[t->offsets[id]] != '<') continue;
        fprintf(out, "%s{\"id\": %d, ", written++ ? ", " : "", id);
        write_spelling(out, "\"content\": ", t->bytes + t->offsets[id], size);
        fputs(", \"special\": true, \"normalized\": false", out);
        fputs(", \"single_word\": false, \"lstrip\": false, \"rstrip\": false}", out);
    }
    const char *byte_level = "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": true}";
    fprintf(out, "], \"pre_tokenizer\": %s, \"decoder\": %s, ", byte_level, byte_level);
    fputs("\"model\": {\"type\": \"BPE\", \"vocab\": {", out);
    for (int id = 0; id < t->count; id++) {
        write_spelling(out, id ? ", " : "", t->bytes + t->offsets[id], t->offsets[id + 1] - t->offsets[id]);
        fprintf(out, ": %d", id);
    }
    fputs("}, \"merges\": [", out);
    for (int id = 0, written = 0; id < t->count; id++) {
        const char *token = t->bytes + t->offsets[id];
        for (int size = t->offsets[id + 1] - t->offsets[id], cut = 1; cut < size; cut++) {
            if (!has_token(t, token, cut) || !has_token(t, token + cut, size - cut)) continue;
            write_spelling(out, written++ ? ", [" : "[", token, cut);
            write_spelling(out, ", ", token + cut, size - cut);
            fputc(']', out);
        }
    }
    fputs("]}}", out);
    close_string(out);
}

void write_tokenizer(const char *path, const char *tokens) {
    Tokenizer t = {.kind = TABLE_TOKENIZER};
    t.offsets = allocate(strlen(tokens) + 258, sizeof(int32_t));
    t.bytes = allocate(strlen(tokens) + 256, 1);
    for (int size = 0; *tokens; tokens++) {
        for (int byte = 0; *tokens == '*' && byte < 256; byte++) {
            t.bytes[size++] = (char)byte;
            t.offsets[++t.count] = size;
        }
        if (*tokens == '*' || *tokens == '|') continue;
        t.bytes[size++] = *tokens;
        if (tokens[1] == '|' || !tokens[1]) t.offsets[++t.count] = size;
    }
    write_tokenizer_json(&t);
    TensorFile file = {0};
    tokenizer_add(&t, &file);
    tensors_begin(&file, path);
    tensors_commit(&file);
    tokenizer_free(&t);
}
