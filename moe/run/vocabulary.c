#include "moe/run/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "moe/base/util.h"

// What a data set's files say of their tokens, gathered one stream at a time.
typedef struct {
    const char *example;  // the first file's path
    const char *bare;     // a shard's, with no tokenizer beside it
    Tokenizer tokenizer;
    int vocab_size;  // the largest that a shard's header implies, or 0
} Vocabulary;

// Takes over `found`, which agrees with `ours`. A model learns to end a document with the separator of the
// data that it is trained on.
static void merge_tokenizer(Tokenizer *ours, Tokenizer found, bool trained_on) {
    if (ours->kind == NO_TOKENIZER) {
        tokenizer_adopt(ours, found);
        return;
    }
    if (trained_on) tokenizer_add_stops(ours, &found);
    tokenizer_free(&found);
}

static void add_tokenizer(Vocabulary *v, const char *path, bool trained_on) {
    TensorFile file = tensors_open(path);
    Tokenizer found = tokenizer_read(&file);
    tensors_close(&file);
    if (!tokenizers_agree(&v->tokenizer, &found))
        fail("%s: differs from the earlier shards' tokenizer", path);
    merge_tokenizer(&v->tokenizer, found, trained_on);
}

static void add_vocabulary(Vocabulary *v, const Data *data, bool trained_on) {
    char *previous = NULL;
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        if (is_shard(f->name.path) != is_shard(v->example)) {
            fail("%s and %s: text and token shards cannot be mixed", v->example, f->name.path);
        }
        v->vocab_size = MAX(v->vocab_size, f->vocab_size);
        if (!is_shard(f->name.path)) continue;
        char *path = tokenizer_beside(f->name.path);
        if (!path) v->bare = f->name.path;
        if (path && (!previous || strcmp(path, previous) != 0)) add_tokenizer(v, path, trained_on);
        free(previous);
        previous = path;
    }
    free(previous);
}

// Text is bytes, unless the model has a tokenizer of its own.
static bool read_as_text(const Vocabulary *v, const Options *o, Tokenizer *ours) {
    Tokenizer bytes = tokenizer_of_bytes();
    if (ours->kind == NO_TOKENIZER && is_recorded(o, "vocab-size") && o->vocab_size > bytes.count) {
        fail("%s: expected token shards for this model, which has no tokenizer, found text", v->example);
    }
    bool needs_encoding = !tokenizers_agree(ours, &bytes);
    merge_tokenizer(ours, bytes, false);
    return needs_encoding;
}

static void read_as_shards(Vocabulary *v, const Options *o, Tokenizer *ours) {
    if (o->vocab_size == 0) {
        usage_error("%s: needs --vocab-size, since neither its header nor a tokenizer gives one", v->example);
    }
    bool files_are_new = !is_recorded(o, "data") || is_given(o, "val-data");
    if (v->bare && v->tokenizer.count && files_are_new) {
        fail(
            "%s: has no tokenizer.safetensors beside it, and other shards have, so their ids may mean "
            "different things. If the same tokenizer made it, copy that file there",
            v->bare);
    }
    if (!tokenizers_agree(ours, &v->tokenizer)) {
        fail("%s: was made with another tokenizer than the model's", v->example);
    }
    if (v->tokenizer.count > o->vocab_size) {
        usage_error("--vocab-size is %d, but the tokenizer beside %s needs at least %d", o->vocab_size,
                    v->example, v->tokenizer.count);
    }
    merge_tokenizer(ours, v->tokenizer, true);
}

bool match_tokenizer(const Data *files, const Data *val_files, Options *o, Tokenizer *ours) {
    Vocabulary v = {.example = first_path(files)};
    add_vocabulary(&v, files, true);
    add_vocabulary(&v, val_files, false);
    if (is_default(o, "vocab-size")) o->vocab_size = v.tokenizer.count ? v.tokenizer.count : v.vocab_size;
    if (!is_shard(v.example)) return read_as_text(&v, o, ours);
    read_as_shards(&v, o, ours);
    for (int i = 0; i < files->file_count; i++) data_file_check_width(&files->files[i], o->vocab_size);
    for (int i = 0; i < val_files->file_count; i++)
        data_file_check_width(&val_files->files[i], o->vocab_size);
    return false;
}
