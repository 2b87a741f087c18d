// Which part of a data set each file's name puts it in. dev/tests/programs/layouts.txt has many examples.

#include <ctype.h>

#include "moe/base/set.h"
#include "moe/files/data.h"

// train.py and test.c are programs, not parts of a data set.
#define SOURCE_CODE "c|cc|cpp|cu|cuh|h|hpp|go|ipynb|java|jl|js|lua|py|r|rb|rs|sh|toml|ts|yaml|yml"

static const char *next_name(const char *names) {
    names += strcspn(names, "/");
    return names + (*names == '/');
}

// One name in a path, of a folder or a file.
typedef struct {
    Split split;          // by its last such word
    bool needs_training;  // "dev" and "eval" have other meanings too
    uint64_t folder;      // a hash of the path up to it
    uint64_t rest;        // a hash of its other words, apart from extensions; 0 if there are none
} Name;

static Name read_name(const char *path, const char *at) {
    Name name = {.folder = hash_bytes(0, path, at - path)};
    const char *end = at + strcspn(at, "/");
    if (!*end && has_extension(at, SOURCE_CODE)) return name;
    uint64_t words = 0;
    bool in_extension = false;
    for (size_t length = 0; at < end; at += MAX(length, 1)) {
        for (length = 0; isalpha((unsigned char)at[length]) || at[length] & 0x80;) length++;
        Split split = is_one_of(at, length, "train|training")                  ? TRAIN_SPLIT
                      : is_one_of(at, length, "val|valid|validation|dev|eval") ? VAL_SPLIT
                      : is_one_of(at, length, "test|testing")                  ? TEST_SPLIT
                                                                               : NO_SPLIT;
        if (split) name = (Name){split, is_one_of(at, length, "dev|eval"), name.folder, words};
        in_extension = !split && (in_extension || *at == '.');
        if (!is_one_of(at, length, "set|data|of") && !split) words = hash_bytes(words, at, length);
        if (!in_extension) name.rest = words;
    }
    return name;
}

// What is known of a folder's names, as members of a set.
enum { HAS_TRAINING = TEST_SPLIT + 1, HAS_HELD_OUT };

static uint64_t fact(Name name, int what) {
    return hash(hash(name.folder, what), what < HAS_TRAINING ? name.rest : 0);
}

static bool holds_out(Name name, const Set *facts) {
    if (name.split < VAL_SPLIT) return false;
    if (name.needs_training && !set_has(facts, fact(name, HAS_TRAINING))) return false;
    Split other = name.split == VAL_SPLIT ? TEST_SPLIT : VAL_SPLIT;
    return !name.rest || set_has(facts, fact(name, TRAIN_SPLIT)) || set_has(facts, fact(name, other));
}

// The outermost name decides. But a training folder with nothing held out beside it may be split inside.
static Split split_of(const char *path, size_t shared, const Set *facts) {
    Split split = NO_SPLIT;
    for (const char *at = path + shared; *at; at = next_name(at)) {
        Name name = read_name(path, at);
        if (holds_out(name, facts)) return name.split;
        if (name.split == TRAIN_SPLIT) split = TRAIN_SPLIT;
        if (name.split == TRAIN_SPLIT && set_has(facts, fact(name, HAS_HELD_OUT))) break;
    }
    return split;
}

// Without "." and "..". Links are not followed: a link's name is the one that the user chose.
static char *plain_path(const char *path) {
    char *plain = join_current_folder(path), *end = plain;
    for (const char *name = plain; *name;) {
        size_t length = strcspn(name, "/");
        const char *next = next_name(name);
        if (is_one_of(name, length, "..")) {
            while (end > plain && *--end != '/') continue;
        } else if (!is_one_of(name, length, "|.")) {
            *end++ = '/';
            end = (char *)memmove(end, name, length) + length;
        }
        name = next;
    }
    *end = 0;
    return plain;
}

bool split_by_name(DataFile *files, int count) {
    char **paths = (char **)allocate(count, sizeof(char *));
    size_t shared = SIZE_MAX, names = 0;  // the length of the deepest folder that holds them all
    for (int i = 0; i < count; i++) {
        const char *path = paths[i] = plain_path(files[i].path);
        size_t length = 0;
        for (size_t c = 0; c < shared && path[c] && path[c] == paths[0][c]; c++) {
            if (path[c] == '/') length = c + 1;
        }
        shared = length;
        names += count_items(path, '/');
    }
    Set facts = set_with_room(2 * names);
    for (int pass = 0; pass < 2; pass++) {  // whether a name holds files out depends on those beside it
        for (int i = 0; i < count; i++) {
            for (const char *at = paths[i] + shared; *at; at = next_name(at)) {
                Name name = read_name(paths[i], at);
                set_add(&facts, fact(name, name.split));
                if (name.split == TRAIN_SPLIT) set_add(&facts, fact(name, HAS_TRAINING));
                if (holds_out(name, &facts)) set_add(&facts, fact(name, HAS_HELD_OUT));
            }
        }
    }
    int found[TEST_SPLIT + 1] = {0};
    for (int i = 0; i < count; i++) found[files[i].split = split_of(paths[i], shared, &facts)]++;
    bool all_alike = MAX(found[VAL_SPLIT], found[TEST_SPLIT]) == count;  // which tells nothing apart
    for (int i = 0; i < count; i++) {
        if (all_alike) files[i].split = NO_SPLIT;
        free(paths[i]);
    }
    free((void *)paths);
    set_free(&facts);
    return found[VAL_SPLIT] && !all_alike;
}
