// Making sure that the data's token ids mean to the model what they meant to whoever wrote them.

#include "moe/run/dataset.h"

// What a data set's files say of their tokens, gathered one stream at a time.
typedef struct {
    const char *example;  // the first file's path
    const char *bare;     // a shard's, with no tokenizer beside it
    Tokenizer tokenizer;
    int vocab_size;  // the largest that a shard's header implies, or 0
} Vocabulary;

static void add_tokenizer(Vocabulary *v, const char *path, bool trained_on) {
    TensorFile file = tensors_open(path);
    Tokenizer found = tokenizer_read(&file);
    tensors_close(&file);
    if (!tokenizers_agree(&v->tokenizer, &found))
        fail("%s: differs from the earlier shards' tokenizer", path);
    tokenizer_merge(&v->tokenizer, found, trained_on);
}

static void add_vocabulary(Vocabulary *v, const Data *data, bool trained_on) {
    char *previous = NULL;
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        if (is_shard(f->path) != is_shard(v->example)) {
            fail("%s and %s: text and token shards cannot be mixed", v->example, f->path);
        }
        v->vocab_size = MAX(v->vocab_size, f->vocab_size);
        if (!is_shard(f->path)) continue;
        char *path = tokenizer_beside(f->path);
        if (!path) v->bare = f->path;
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
    tokenizer_merge(ours, bytes, false);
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
    tokenizer_merge(ours, v->tokenizer, true);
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

// ----------------------------------------------------------------------------------------------------------
// --train-bpe

#define ENCODED_BYTES_A_MINUTE 6e8  // a quarter of what one core encodes

static bool is_all_utf8(const Data *data) {
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        size_t valid = utf8_valid_size((Slice){(const char *)data_file_tokens(f), f->count});
        if (valid == f->count) continue;
        note("%s is not UTF-8 at byte %zu, so the model reads bytes, and no BPE is learnt", f->path, valid);
        return false;
    }
    return true;
}

bool will_learn_bpe(const Data *files, const Data *val_files, const Options *o) {
    if (o->train_bpe == 0 || o->resume) return false;
    bool is_text = !is_shard(first_path(files));
    if (o->train_bpe != UNSET) {
        if (!is_text) usage_error("--train-bpe needs text, and %s holds tokens already", first_path(files));
    } else if (!minutes_choose_the_model(o) || !is_text ||
               (is_given(o, "vocab-size") && o->vocab_size <= 256)) {
        return false;
    } else if ((double)(files->count + val_files->count) >
               MIN(MAX_ENCODED_BYTES, ENCODED_BYTES_A_MINUTE * o->minutes)) {
        note(
            "there is too much text to tokenise in this run, so the model reads bytes. It would learn faster "
            "from a part of the text, or from shards that data/prepare.py has made");
        return false;
    }
    return is_all_utf8(files) && is_all_utf8(val_files);
}

// The sample is pieces from all over the text. They come in a scattered order, so that its start is a fair
// sample too. With a kilobyte for each token, the BPE is nearly that of the whole text.
void learn_bpe(const Data *text, Options *o, Tokenizer *ours) {
    enum { PIECE = 4096, LEAST_PIECES = 1024, MOST_PIECES = 4096, PRIME = 1000003 };
    size_t available = ceil_div(text->count, PIECE), size = 0;
    size_t pieces = MIN(available, (size_t)MIN(MAX(o->train_bpe / 4, LEAST_PIECES), MOST_PIECES));
    char *sample = allocate(pieces, PIECE);
    Data bytes = *text;
    bytes.vocab_size = 256;
    for (size_t i = 0; i < pieces; i++) {
        int32_t ids[PIECE];
        size_t first = PIECE * spread(i * PRIME % pieces, pieces, available),
               count = MIN(PIECE, text->count - first);
        data_read(&bytes, first, count, ids);
        for (size_t k = 0; k < count; k++) sample[size++] = (char)ids[k];
    }
    tokenizer_free(ours);
    *ours = bpe_learn((Slice){sample, size}, o->train_bpe);
    free(sample);
    if (!is_given(o, "vocab-size")) o->vocab_size = ours->count;
}
