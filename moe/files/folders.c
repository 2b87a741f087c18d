// From what a user gave --data to its data files.

#include <dirent.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include "moe/base/set.h"
#include "moe/files/data.h"

#define LFS_POINTER "version https://git-lfs."

enum { TEXT_PROBE = 8192, OUTWEIGHS = 10 };  // bytes; and times as many bytes
enum { MAX_FILES = 30000 };                  // each is memory-mapped, and Linux allows a process 65,530 maps

typedef enum { TEXT, SHARD, PACKED, OTHER, KINDS } Kind;

static bool starts_with(const DataFile *f, const char *start) {
    return f->size >= strlen(start) && memcmp(f->map, start, strlen(start)) == 0;
}

static const uint8_t *first_nul(const DataFile *f) {
    return f->size ? memchr(f->map, 0, MIN(f->size, TEXT_PROBE)) : NULL;
}

static __attribute__((noreturn)) void refuse_binary(const DataFile *f) {
    if (starts_with(f, LFS_POINTER)) {
        fail("%s: is a Git LFS pointer, and not the data itself. Fetch that with `git lfs pull`", f->path);
    }
    if (starts_with(f, "%PDF-")) fail("%s: is a PDF, not plain text. Convert it, as with pdftotext", f->path);
    fail(
        "%s: is not plain text: found a NUL at byte %td, as in a picture, UTF-16, gzip or parquet. Save text "
        "as UTF-8, or unpack it with data/prepare.py; a file of token ids must be named *.bin or *.npy",
        f->path, first_nul(f) - f->map);
}

static Kind kind_of(const DataFile *f) {
    const char *path = f->path;
    if (starts_with(f, LFS_POINTER) && has_extension(path, "png|jpg|jpeg|gif|pdf|mp4")) return OTHER;
    if (starts_with(f, LFS_POINTER)) refuse_binary(f);
    if (is_shard(path)) return SHARD;
    if (!first_nul(f) && !starts_with(f, "%PDF-")) return TEXT;
    return has_extension(path, "txt|gz|zst|bz2|xz|parquet|arrow") ? PACKED : OTHER;
}

static bool is_surely_shard(const DataFile *f) {
    char *tokenizer = tokenizer_beside(f->path);
    bool sure = tokenizer || has_shard_header(f) || f->split == TRAIN_SPLIT || f->split == VAL_SPLIT;
    free(tokenizer);
    return sure;
}

static uint64_t folder_of(const DataFile *f) {
    return hash_bytes(0, f->path, file_name(f->path) - f->path);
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
        example[TEXT]->path, example[SHARD]->path, human_bytes(bytes[TEXT]).text,
        human_bytes(bytes[SHARD]).text);
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

typedef struct Folder {
    struct stat status;
    const struct Folder *parent;
} Folder;

// NOLINTNEXTLINE(misc-no-recursion): a folder holds folders
static void open_tree(Data *found, const char *path, const Folder *parent, int room) {
    Folder here = {.parent = parent};
    mode_t mode = stat(path, &here.status) == 0 ? here.status.st_mode : 0;
    if (!S_ISDIR(mode)) {
        if (parent && !S_ISREG(mode) && !is_shard(path)) return;  // such as a broken link or a socket
        if (found->file_count == room)
            fail("%s: is over the limit of %d data files; join them", path, MAX_FILES);
        data_append(found, data_file_open(path));
        return;
    }
    for (const Folder *f = parent; f; f = f->parent) {  // a link may lead back to one of these
        if (f->status.st_ino == here.status.st_ino && f->status.st_dev == here.status.st_dev) return;
    }
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_visible, alphasort);
    if (count < 0) fail("%s: cannot list the folder: %s", path, strerror(errno));
    for (int i = 0; i < count; i++) {
        char *child = format("%s%s%s", path, path[strlen(path) - 1] == '/' ? "" : "/", entries[i]->d_name);
        open_tree(found, child, &here, room);
        free(child);
        free(entries[i]);
    }
    free(entries);
}

// A file that was named itself is as a folder of one, so it is refused if it is not data.
static void add_path(Data *data, const char *path, int source, bool reads_ids, Skipped *skipped) {
    Data found = {0};
    int first = data->file_count;
    open_tree(&found, path, NULL, MAX_FILES - first);
    if (!found.files) fail("%s: expected data files in this folder, found none", path);
    split_by_name(found.files, found.file_count);
    Kind kind = choose_kind(found.files, found.file_count, reads_ids);
    for (DataFile *f = found.files; f < found.files + found.file_count; f++) {
        if (kind_of(f) == kind) {
            f->source = source;
            data_file_read_header(f);
            data_append(data, *f);
            continue;
        }
        bool is_note = kind == SHARD && (kind_of(f) == TEXT || has_extension(f->path, "safetensors|pkl"));
        if (!is_note && !skipped->count++) skipped->example = format("%s", f->path);
        data_file_close(f);
    }
    free(found.files);
    if (!split_by_name(data->files + first, data->file_count - first)) return;
    for (DataFile *f = data->files + first; f < data->files + data->file_count; f++) {
        f->beside_validation = f->split != VAL_SPLIT;
    }
}

Data data_find(const char *list, bool reads_ids, Skipped *skipped) {
    Data data = {0};
    char *lines = format("%s", list), *rest = lines;
    for (int source = 0; rest; source++) {
        const char *line = strsep(&rest, "\n");
        glob_t matches;
        if (access(line, F_OK) == 0 || !strpbrk(line, "*?[")) {
            add_path(&data, line, source, reads_ids, skipped);
            continue;
        }
        if (glob(line, 0, NULL, &matches) != 0) fail("%s: no file matches", line);
        for (size_t i = 0; i < matches.gl_pathc; i++)
            add_path(&data, matches.gl_pathv[i], source, reads_ids, skipped);
        globfree(&matches);
    }
    free(lines);
    split_by_name(data.files, data.file_count);
    return data;
}
