#include "moe/files/safetensors.h"

#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

#include "moe/files/json.h"
#include "moe/files/paths.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

enum { MAX_HEADER = 100000000, MAX_METADATA = 4096 };

static const char *const dtype_names[] = {"F64", "F32", "I32", "U8"};

size_t dtype_size(Dtype dtype) {
    return (const size_t[]){[F64] = 8, [F32] = 4, [I32] = 4, [U8] = 1}[dtype];
}

static char *shape_text(Shape shape) {
    char *text = NULL;
    FILE *out = open_string(&text, NULL);
    for (int i = 0; i < shape.ndim; i++) fprintf(out, "%s%zu", i ? ", " : "", shape.dims[i]);
    close_string(out);
    return text;
}

static Tensor *append_tensor(TensorFile *file) {
    file->tensors = with_room(file->tensors, &file->room, file->tensor_count + 1, sizeof(Tensor));
    return &file->tensors[file->tensor_count++];
}

void tensors_add_metadata(TensorFile *file, const char *key, char *value) {
    file->metadata = reallocate(file->metadata, file->metadata_count + 1, sizeof(Metadata));
    file->metadata[file->metadata_count++] = (Metadata){format("%s", key), value};
}

void tensors_close(TensorFile *file) {
    for (int i = 0; i < file->tensor_count; i++) free(file->tensors[i].name);
    for (int i = 0; i < file->metadata_count; i++) {
        free(file->metadata[i].key);
        free(file->metadata[i].value);
    }
    if (file->path) close(file->fd);
    free(file->tensors);
    free(file->metadata);
    free(file->path);
    *file = (TensorFile){0};
}

// ----------------------------------------------------------------------------------------------------------
// Reading

static void read_at(const TensorFile *file, size_t position, void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)bytes + done, size - done, (off_t)(position + done));
        if (got <= 0) fail("%s: cannot read: %s", file->path, got < 0 ? strerror(errno) : "it has shrunk");
        done += got;
    }
}

static void parse_metadata(TensorFile *file, const Json *json, const JsonValue *metadata) {
    JSON_EACH(entry, json_require(json, metadata, '{')) {
        const char *key = json_string(json, entry->key);
        if (tensors_metadata(file, key)) fail("%s: its metadata has '%s' twice", file->path, key);
        if (file->metadata_count == MAX_METADATA) {
            fail("%s: has over %d metadata keys", file->path, MAX_METADATA);
        }
        tensors_add_metadata(file, key,
                             format("%s", json_string(json, json_require(json, entry, '"')->text)));
    }
}

static int parse_sizes(size_t *sizes, int most, const Json *json, const JsonValue *list, const char *name) {
    int count = 0;
    JSON_EACH(number, json_require(json, list, '[')) {
        if (count == most) fail("%s: tensor %s has a list of over %d numbers", json->path, name, most);
        sizes[count++] = json_size(json, number);
    }
    return count;
}

static void parse_tensor(Tensor *tensor, const Json *json, const JsonValue *entry) {
    const char *name = entry->key.at;
    const JsonValue *dtype = json_get(json_require(json, entry, '{'), "dtype");
    const JsonValue *shape = json_get(entry, "shape"), *places = json_get(entry, "data_offsets");
    size_t offsets[2] = {0};
    if (!dtype || !shape || !places || parse_sizes(offsets, 2, json, places, name) != 2 ||
        offsets[0] > offsets[1]) {
        fail("%s: tensor %s needs a dtype, a shape and two rising data_offsets", json->path, name);
    }
    *tensor = (Tensor){.name = format("%s", name)};
    tensor->shape.ndim = parse_sizes(tensor->shape.dims, MAX_DIMS, json, shape, name);
    const char *dtype_name = json_string(json, json_require(json, dtype, '"')->text);
    snprintf(tensor->dtype_name, sizeof tensor->dtype_name, "%s", dtype_name);
    tensor->begin = offsets[0];
    tensor->end = offsets[1];
    while (tensor->dtype < OTHER_DTYPE && strcmp(tensor->dtype_name, dtype_names[tensor->dtype]) != 0) {
        tensor->dtype++;
    }
    if (tensor->dtype == OTHER_DTYPE) return;  // refused if it is ever asked for

    size_t bytes = dtype_size(tensor->dtype);
    bool overflow = false;
    for (int i = 0; i < tensor->shape.ndim; i++) {
        overflow |= __builtin_mul_overflow(bytes, tensor->shape.dims[i], &bytes);
    }
    if (overflow || bytes != tensor->end - tensor->begin) {
        fail("%s: tensor %s has %zu bytes, which is not the size of %s [%s]", json->path, tensor->name,
             tensor->end - tensor->begin, tensor->dtype_name, shape_text(tensor->shape));
    }
}

static int by_position(const void *left, const void *right) {
    const Tensor *a = left, *b = right;
    return a->begin != b->begin ? (a->begin > b->begin ? 1 : -1) : (a->end > b->end) - (a->end < b->end);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const Tensor *)left)->name, ((const Tensor *)right)->name);
}

// Leaves the tensors sorted by name.
static void check_layout(TensorFile *file, size_t file_size) {
    if (file->tensor_count == 0) fail("%s: holds no tensors", file->path);
    qsort(file->tensors, file->tensor_count, sizeof(Tensor), by_position);
    size_t end = 0;
    for (const Tensor *t = file->tensors; t < file->tensors + file->tensor_count; end = t++->end) {
        if (t->begin != end) {
            fail("%s: tensor %s starts at byte %zu of the data; expected %zu", file->path, t->name, t->begin,
                 end);
        }
    }
    if (file->data_start + end != file_size) {
        fail("%s: is %s: expected %zu bytes, found %zu", file->path,
             file->data_start + end > file_size ? "truncated" : "too long", file->data_start + end,
             file_size);
    }
    qsort(file->tensors, file->tensor_count, sizeof(Tensor), by_name);
    for (const Tensor *t = file->tensors + 1; t < file->tensors + file->tensor_count; t++) {
        if (by_name(t - 1, t) == 0) fail("%s: has tensor %s twice", file->path, t->name);
    }
}

// Checks that the file starts as the format does, and returns the length of its header.
static size_t header_size(const TensorFile *file, size_t file_size) {
    uint8_t start[9];
    if (file_size < sizeof start) {
        fail("%s: expected a safetensors file, found %s", file->path,
             file_size ? "only a few bytes" : "an empty file");
    }
    read_at(file, 0, start, sizeof start);
    uint64_t size = 0;
    memcpy(&size, start, sizeof size);
    if (size > MAX_HEADER || start[8] != '{') {
        fail("%s: is not a safetensors file: expected a length and a JSON header, found '%.9s'", file->path,
             start);
    }
    if (8 + size > file_size) {
        fail("%s: is truncated: expected a header of %zu bytes, found %zu", file->path, (size_t)size,
             file_size - 8);
    }
    return size;
}

TensorFile tensors_open(const char *path) {
    size_t file_size = 0;
    TensorFile file = {.path = format("%s", path),
                       .fd = open_regular(path, "a safetensors file", &file_size)};
    size_t size = header_size(&file, file_size);
    char *text = allocate(size + 1, 1);
    read_at(&file, 8, text, size);
    file.data_start = 8 + size;
    Json json = json_parse(path, "header", (Slice){text, size});
    JSON_EACH(entry, json.root) {
        if (strcmp(json_string(&json, entry->key), "__metadata__") != 0) {
            parse_tensor(append_tensor(&file), &json, entry);
        } else if (entry->kind || !json_is(entry, "null")) {
            parse_metadata(&file, &json, entry);
        }
    }
    json_free(&json);
    free(text);
    check_layout(&file, file_size);
    return file;
}

TensorFile tensors_peek(const char *path) {
    char start[9] = {0};
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool has_header = fd >= 0 && read(fd, start, sizeof start) > 0 && start[7] == 0 && start[8] == '{';
    if (fd >= 0) close(fd);
    return has_header ? tensors_open(path) : (TensorFile){0};
}

const char *tensors_metadata(const TensorFile *file, const char *key) {
    for (int i = 0; i < file->metadata_count; i++) {
        if (strcmp(file->metadata[i].key, key) == 0) return file->metadata[i].value;
    }
    return NULL;
}

const Tensor *tensors_find(const TensorFile *file, const char *name) {
    if (!file->tensors) return NULL;
    return bsearch(&(Tensor){.name = (char *)name}, file->tensors, file->tensor_count, sizeof(Tensor),
                   by_name);
}

const Tensor *tensors_require(const TensorFile *file, const char *name, Dtype dtype, Shape shape) {
    const Tensor *t = tensors_find(file, name);
    if (!t) fail("%s: tensor %s is missing", file->path, name);
    if (t->dtype != dtype || t->shape.ndim != shape.ndim ||
        memcmp(t->shape.dims, shape.dims, shape.ndim * sizeof(size_t)) != 0) {
        fail("%s: tensor %s: expected %s [%s], found %s [%s]", file->path, name, dtype_names[dtype],
             shape_text(shape), t->dtype_name, shape_text(t->shape));
    }
    return t;
}

void tensor_read(const TensorFile *file, const Tensor *tensor, size_t offset, size_t count, void *values) {
    size_t size = dtype_size(tensor->dtype);
    read_at(file, file->data_start + tensor->begin + offset * size, values, count * size);
}

void *tensor_load(const TensorFile *file, const Tensor *tensor) {
    void *bytes = allocate(tensor->end - tensor->begin + 1, 1);
    read_at(file, file->data_start + tensor->begin, bytes, tensor->end - tensor->begin);
    return bytes;
}

// ----------------------------------------------------------------------------------------------------------
// Writing

static char *unfinished;  // the temporary file being written

static void remove_unfinished(void) {
    if (unfinished) unlink(unfinished);
}

static __attribute__((noreturn)) void cannot_write(const TensorFile *file) {
    fail("%s: cannot write: %s. Any earlier file there is unchanged", file->path, strerror(errno));
}

static void write_at(const TensorFile *file, size_t position, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(file->fd, (const char *)bytes + done, size - done, (off_t)(position + done));
        if (put < 0) cannot_write(file);
        done += put;
    }
}

void tensors_add(TensorFile *file, const char *name, Dtype dtype, Shape shape, const void *values) {
    *append_tensor(file) = (Tensor){format("%s", name), dtype, .shape = shape, .values = values};
}

void tensors_print_metadata(FILE *out, const TensorFile *file) {
    fputc('{', out);
    for (int i = 0; i < file->metadata_count; i++) {
        if (i > 0) fputc(',', out);
        json_write_string(out, file->metadata[i].key);
        fputc(':', out);
        json_write_string(out, file->metadata[i].value);
    }
    fputc('}', out);
}

// Gives the tensors their places, widest type first so that each is aligned, and describes them.
static void write_header(FILE *out, TensorFile *file) {
    fputs("{\"__metadata__\":", out);
    tensors_print_metadata(out, file);
    size_t end = 0;
    for (Dtype dtype = F64; dtype < OTHER_DTYPE; dtype++) {
        for (Tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
            if (t->dtype != dtype) continue;
            t->begin = end;
            t->end = end += shape_size(t->shape) * dtype_size(dtype);
            char *shape = shape_text(t->shape);
            fprintf(out, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}", t->name,
                    dtype_names[dtype], shape, t->begin, t->end);
            free(shape);
        }
    }
    fputc('}', out);
    while (ftell(out) % 8 != 0) fputc(' ', out);
}

void tensors_begin(TensorFile *file, const char *path) {
    static bool cleans_up;
    if (!cleans_up) cleans_up = atexit(remove_unfinished) == 0;
    struct stat old;
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode)) {
        fail("%s: cannot write: it is not a regular file", path);
    }
    file->path = format("%s", path);
    unfinished = format("%s" UNFINISHED_SUFFIX, path);
    file->fd = open(unfinished, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (file->fd < 0) cannot_write(file);

    char *header = NULL;
    size_t size = 0;
    FILE *out = open_string(&header, &size);
    write_header(out, file);
    close_string(out);
    write_at(file, 0, &(uint64_t){size}, 8);
    write_at(file, 8, header, size);
    file->data_start = 8 + size;
    free(header);
    for (const Tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
        if (t->values) write_at(file, file->data_start + t->begin, t->values, t->end - t->begin);
    }
}

void tensor_write(const TensorFile *file, int index, size_t offset, size_t count, const void *values) {
    const Tensor *tensor = &file->tensors[index];
    size_t size = dtype_size(tensor->dtype), position = file->data_start + tensor->begin + offset * size;
    write_at(file, position, values, count * size);
#ifdef __linux__
    // The disk can write a large portion while the next is fetched, and not all of them at the commit.
    off_t bytes = (off_t)(count * size);
    if (bytes >= 1 << 20) sync_file_range(file->fd, (off_t)position, bytes, SYNC_FILE_RANGE_WRITE);
#endif
}

void tensors_commit(TensorFile *file) {
    if (fsync(file->fd) != 0 || rename(unfinished, file->path) != 0) cannot_write(file);
    // The rename outlasts a power cut once the folder is synced. Either file is whole, so this may fail.
    int folder = open(dirname(unfinished), O_RDONLY | O_CLOEXEC);
    if (folder >= 0) {
        (void)fsync(folder);
        close(folder);
    }
    free(unfinished);
    unfinished = NULL;
    tensors_close(file);
}
