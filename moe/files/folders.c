#include "moe/files/folders.h"

#include "moe/base/random.h"
#include "moe/base/set.h"
#include "moe/files/split.h"

#define LFS_POINTER "version https://git-lfs."

enum { TEXT_PROBE = 8192, OUTWEIGHS = 10 };  // bytes; and times as many bytes

typedef enum { TEXT, SHARD, PACKED, OTHER, KINDS } Kind;

static bool starts_with(const DataFile *f, const char *start) {
    return f->size >= strlen(start) && memcmp(f->map, start, strlen(start)) == 0;
}

static const uint8_t *first_nul(const DataFile *f) {
    return f->size ? memchr(f->map, 0, MIN(f->size, TEXT_PROBE)) : NULL;
}

static __attribute__((noreturn)) void refuse_binary(const DataFile *f) {
    if (starts_with(f, LFS_POINTER)) {
        fail("%s: is a Git LFS pointer, and not the data itself. Fetch that with `git lfs pull`",
             f->name.path);
    }
    if (starts_with(f, "%PDF-"))
        fail("%s: is a PDF, not plain text. Convert it, as with pdftotext", f->name.path);
    fail(
        "%s: is not plain text: found a NUL at byte %td, as in a picture, UTF-16, gzip or parquet. Save text "
        "as UTF-8, or unpack it with data/prepare.py; a file of token ids must be named *.bin or *.npy",
        f->name.path, first_nul(f) - f->map);
}

static Kind kind_of(const DataFile *f) {
    const char *path = f->name.path;
    if (starts_with(f, LFS_POINTER) && has_extension(path, "png|jpg|jpeg|gif|pdf|mp4")) return OTHER;
    if (starts_with(f, LFS_POINTER)) refuse_binary(f);
    if (is_shard(path)) return SHARD;
    if (!first_nul(f) && !starts_with(f, "%PDF-")) return TEXT;
    return has_extension(path, "txt|gz|zst|bz2|xz|parquet|arrow") ? PACKED : OTHER;
}

static bool is_surely_shard(const DataFile *f) {
    char *tokenizer = tokenizer_beside(f->name.path);
    bool sure =
        tokenizer || has_shard_header(f) || f->name.split == TRAIN_SPLIT || f->name.split == VAL_SPLIT;
    free(tokenizer);
    return sure;
}

static uint64_t folder_of(const DataFile *f) {
    return hash_bytes(0, f->name.path, file_name(f->name.path) - f->name.path);
}

// Whether a folder stands for its text or for its shards: whichever has far more bytes. Text beside a shard
// is its source or its notes, as nanoGPT's input.txt is, and has no weight.
static Kind choose_kind(const DataFile *files, int count, bool reads_ids) {
    Set has_shards = set_with_room(count);
    size_t bytes[KINDS] = {0};
    const DataFile *example[KINDS] = {0};
    for (const DataFile *f = files; f < files + count; f++) {
        if (kind_of(f) == SHARD && is_surely_shard(f)) set_add(&has_shards, folder_of(f));
    }
    for (const DataFile *f = files; f < files + count; f++) {
        Kind kind = kind_of(f);
        bool among_shards = set_has(&has_shards, folder_of(f));
        if (!example[kind] || f->size > example[kind]->size) example[kind] = f;
        if (kind == SHARD ? among_shards || reads_ids : !among_shards) bytes[kind] += f->size;
    }
    set_free(&has_shards);
    if (example[SHARD] && (!example[TEXT] || bytes[SHARD] > OUTWEIGHS * bytes[TEXT])) return SHARD;
    if (example[PACKED] && bytes[PACKED] > OUTWEIGHS * bytes[TEXT]) refuse_binary(example[PACKED]);
    if (!example[TEXT]) refuse_binary(files);
    if (!example[SHARD] || bytes[TEXT] >= OUTWEIGHS * bytes[SHARD]) return TEXT;
    fail(
        "%s and %s: their folder has %s of text and %s of shards, so either might be meant. Name the one "
        "that is",
        example[TEXT]->name.path, example[SHARD]->name.path, human_bytes(bytes[TEXT]).text,
        human_bytes(bytes[SHARD]).text);
}

static void add_folder(Data *data, DataFile *files, int count, bool reads_ids, Skipped *skipped) {
    split_by_name(files, count);
    Kind kind = choose_kind(files, count, reads_ids);
    int first = data->file_count;
    for (DataFile *f = files; f < files + count; f++) {
        if (kind_of(f) == kind) {
            data_file_read_header(f);
            data_append(data, *f);
            continue;
        }
        bool is_note =
            kind == SHARD && (kind_of(f) == TEXT || has_extension(f->name.path, "safetensors|pkl"));
        if (!is_note && !skipped->count++) skipped->example = format("%s", f->name.path);
        data_file_close(f);
    }
    if (!split_by_name(data->files + first, data->file_count - first)) return;
    for (DataFile *f = data->files + first; f < data->files + data->file_count; f++) {
        f->name.beside_validation = f->name.split != VAL_SPLIT;
    }
}

Data data_find(const char *list, bool reads_ids, Skipped *skipped) {
    Paths paths = paths_expand(list);
    DataFile *files = allocate(paths.count, sizeof(DataFile));
    Data data = {0};
    for (int i = 0; i < paths.count; i++) files[i] = data_file_open(paths.list[i]);
    // A file that was named itself is as a folder of one, so it is refused if it is not data.
    for (int first = 0, end = 1; first < paths.count; first = end++) {
        int folder = files[first].name.folder;
        while (folder && end < paths.count && files[end].name.folder == folder) end++;
        add_folder(&data, files + first, end - first, reads_ids, skipped);
    }
    split_by_name(data.files, data.file_count);
    free(files);
    free(paths.list);
    return data;
}
