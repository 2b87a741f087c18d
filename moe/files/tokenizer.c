#include "moe/files/tokenizer.h"

#include "moe/files/json.h"

Tokenizer tokenizer_of_bytes(void) {
    Tokenizer t = {.kind = BYTE_TOKENIZER, .count = 256};
    t.offsets = allocate(t.count + 1, sizeof(int32_t));
    t.bytes = allocate(t.count, 1);
    for (int i = 0; i < t.count; i++) {
        t.bytes[i] = (char)i;
        t.offsets[i + 1] = i + 1;
    }
    return t;
}

static void *load_list(const TensorFile *file, const char *name, Dtype dtype, size_t *count) {
    const Tensor *found = tensors_find(file, name);
    *count = found ? found->shape.dims[0] : 0;
    return tensor_load(file, tensors_require(file, name, dtype, (Shape){1, {*count}}));
}

void tokenizer_read_settings(Tokenizer *t, const TensorFile *file) {
    if (tensors_find(file, "tokenizer.stop_ids")) {
        t->stop_ids = load_list(file, "tokenizer.stop_ids", I32, &t->stop_count);
    }
    for (size_t i = 0; i < t->stop_count; i++) {
        if (t->stop_ids[i] >= 0 && t->stop_ids[i] < t->count) continue;
        fail("%s: tokenizer.stop_ids holds %d; expected 0 to %d", file->path, t->stop_ids[i], t->count - 1);
    }
    if (tensors_find(file, "tokenizer.settings")) {
        t->settings = load_list(file, "tokenizer.settings", U8, &t->settings_size);
    }
}

Tokenizer tokenizer_read(const TensorFile *file) {
    Tokenizer t = {.kind = TABLE_TOKENIZER, .path = format("%s", file->path)};
    size_t offsets = 0, bytes = 0;
    t.offsets = load_list(file, "tokenizer.offsets", I32, &offsets);
    t.bytes = load_list(file, "tokenizer.bytes", U8, &bytes);
    t.json = load_list(file, "tokenizer.json", U8, &t.json_size);
    bool valid = offsets >= 2 && offsets - 1 <= MAX_VOCAB && t.offsets[0] == 0 &&
                 (size_t)t.offsets[offsets - 1] == bytes;
    for (size_t i = 1; valid && i < offsets; i++) valid = t.offsets[i - 1] <= t.offsets[i];
    if (!valid) {
        fail("%s: tokenizer.offsets must rise from 0 to the size of tokenizer.bytes, for 1 to %d tokens",
             file->path, MAX_VOCAB);
    }
    t.count = (int)offsets - 1;
    tokenizer_read_settings(&t, file);
    return t;
}

size_t tokenizer_context(const Tokenizer *t, const char *path) {
    if (!t->settings || !strstr(t->settings, "max_position_embeddings")) return 0;
    Json tree = json_parse(path, "tokenizer.settings", (Slice){t->settings, t->settings_size});
    const JsonValue *value = json_get(json_get(tree.root, "config"), "max_position_embeddings");
    size_t context = value ? strtoull(value->text.at, NULL, 10) : 0;
    json_free(&tree);
    return context;
}

bool tokenizers_agree(const Tokenizer *a, const Tokenizer *b) {
    if (a->kind == NO_TOKENIZER || b->kind == NO_TOKENIZER) return true;
    return a->count == b->count && memcmp(a->offsets, b->offsets, (a->count + 1) * sizeof(int32_t)) == 0 &&
           memcmp(a->bytes, b->bytes, a->offsets[a->count]) == 0;
}

void tokenizer_free(Tokenizer *t) {
    free(t->offsets);
    free(t->bytes);
    free(t->json);
    free(t->stop_ids);
    free(t->settings);
    free(t->path);
    free(t->special);
    bpe_free(t->bpe);
    *t = (Tokenizer){0};
}

void tokenizer_add(const Tokenizer *t, TensorFile *file) {
    if (t->kind == TABLE_TOKENIZER) {
        tensors_add(file, "tokenizer.offsets", I32, (Shape){1, {t->count + 1}}, t->offsets);
        tensors_add(file, "tokenizer.bytes", U8, (Shape){1, {t->offsets[t->count]}}, t->bytes);
        tensors_add(file, "tokenizer.json", U8, (Shape){1, {t->json_size}}, t->json);
    }
    if (t->stop_ids) tensors_add(file, "tokenizer.stop_ids", I32, (Shape){1, {t->stop_count}}, t->stop_ids);
    if (t->settings) tensors_add(file, "tokenizer.settings", U8, (Shape){1, {t->settings_size}}, t->settings);
}

static BpeFile bpe_file(const Tokenizer *t) {
    return (BpeFile){t->path, {t->json, t->json_size}, t->count};
}

Tokens tokenizer_encode(Tokenizer *t, const char *text, size_t size, const char *source) {
    if (t->kind == TABLE_TOKENIZER) {
        if (!t->bpe) t->bpe = bpe_load(bpe_file(t));
        return bpe_encode(t->bpe, (Slice){text, size}, source);
    }
    if (t->kind == NO_TOKENIZER) {
        usage_error("%s needs a tokenizer, and this model has none: give --prompt-ids", source);
    }
    Tokens tokens = {allocate(size, sizeof(int32_t)), size};
    for (size_t i = 0; i < size; i++) tokens.ids[i] = (unsigned char)text[i];
    return tokens;
}

double tokenizer_count_bytes(Tokenizer *t, Tokens tokens) {
    if (t->kind == TABLE_TOKENIZER && !t->special) t->special = bpe_special_tokens(bpe_file(t));
    size_t bytes = 0;
    for (size_t i = 0; i < tokens.count; i++) {
        int32_t id = tokens.ids[i];
        if (id >= t->count) return NAN;
        if (!t->special || !t->special[id]) bytes += token_text(t, id).size;
    }
    return (double)bytes;
}

// ----------------------------------------------------------------------------------------------------------
// Where a text starts and ends. Tokenizers do not mark the tokens for that, but they agree on a few names.

static const char *const ends_of_text[] = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", NULL};
static const char *const ends_of_turn[] = {"<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", NULL};

// The id of the first of these names that is a token, or -1.
static int32_t find_token(const Tokenizer *t, const char *const *names) {
    for (; *names; names++) {
        size_t size = strlen(*names);
        for (int32_t id = 0; id < t->count; id++) {
            Slice token = token_text(t, id);
            if (token.size == size && memcmp(token.at, *names, size) == 0) return id;
        }
    }
    return -1;
}

Tokens tokenizer_stops(const Tokenizer *t) {
    Tokens stops = {allocate(t->stop_count + 2, sizeof(int32_t)), t->stop_count};
    if (t->stop_ids) {
        memcpy(stops.ids, t->stop_ids, t->stop_count * sizeof(int32_t));
        return stops;
    }
    int32_t named[] = {find_token(t, ends_of_text), find_token(t, ends_of_turn)};
    for (size_t i = 0; i < COUNT_OF(named); i++) {
        if (named[i] >= 0) stops.ids[stops.count++] = named[i];
    }
    return stops;
}

// Puts the other's stop ids ahead of its own, but for those that it has already.
static void add_stops(Tokenizer *t, const Tokenizer *other) {
    for (size_t i = other->stop_count; i-- > 0;) {
        Tokens stops = tokenizer_stops(t);
        bool is_new = true;
        for (size_t k = 0; k < stops.count; k++) is_new &= stops.ids[k] != other->stop_ids[i];
        if (is_new) {
            t->stop_count = stops.count + 1;
            t->stop_ids = reallocate(t->stop_ids, t->stop_count, sizeof(int32_t));
            t->stop_ids[0] = other->stop_ids[i];
            memcpy(t->stop_ids + 1, stops.ids, stops.count * sizeof(int32_t));
        }
        free(stops.ids);
    }
}

void tokenizer_merge(Tokenizer *t, Tokenizer other, bool trained_on) {
    if (t->kind != NO_TOKENIZER) {
        if (trained_on) add_stops(t, &other);
        tokenizer_free(&other);
        return;
    }
    if (t->settings) {
        free(other.settings);
        other.settings = t->settings;
        other.settings_size = t->settings_size;
    }
    *t = other;
}

// The token that the tokenizer puts first; or else the one between documents; or else a line end.
int32_t tokenizer_start(const Tokenizer *t) {
    int32_t id = t->kind == TABLE_TOKENIZER ? bpe_bos(bpe_file(t)) : -1;
    // prepare.py's stop id is its separator. An imported model, which has settings, may stop at a turn's end.
    if (id < 0 && t->stop_count && !t->settings) id = t->stop_ids[0];
    if (id < 0) id = find_token(t, ends_of_text);
    if (id < 0 && t->stop_count) id = t->stop_ids[0];
    if (id < 0) id = find_token(t, (const char *[]){"\n", NULL});
    return MAX(id, 0);
}

// ----------------------------------------------------------------------------------------------------------
// Printing

static void flush_held(TokenPrinter *p, bool more) {
    size_t written = write_escaped(p->out, p->held, p->held_size, more);
    p->held_size -= written;
    memmove(p->held, p->held + written, p->held_size);
}

void print_text(TokenPrinter *p, Slice text) {
    for (size_t i = 0; i < text.size; i++) {
        p->held[p->held_size++] = text.at[i];
        flush_held(p, true);
    }
}

void print_token(TokenPrinter *p, int32_t id) {
    if (id < p->tokenizer->count) {
        print_text(p, token_text(p->tokenizer, id));
    } else {
        fprintf(p->out, "%d ", id);
    }
}

void finish_tokens(TokenPrinter *p) {
    flush_held(p, false);
}
