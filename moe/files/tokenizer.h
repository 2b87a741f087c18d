// Between token ids and text. Ids become text by a table of each token's bytes, and bpe.c goes the other way.
#pragma once

#include "moe/base/constants.h"
#include "moe/files/bpe.h"
#include "moe/files/safetensors.h"

typedef enum {
    NO_TOKENIZER,    // ids stand for themselves
    BYTE_TOKENIZER,  // a token is a byte
    TABLE_TOKENIZER,
} TokenizerKind;

typedef struct {
    TokenizerKind kind;
    int count;         // 0 with NO_TOKENIZER
    int32_t *offsets;  // [count + 1] token t is bytes[offsets[t]] up to bytes[offsets[t + 1]]
    char *bytes;
    char *json;  // Hugging Face's tokenizer.json
    size_t json_size;
    int32_t *stop_ids;  // sampling ends at any of these; NULL if the file does not say
    size_t stop_count;
    char *settings;  // an imported model's, as JSON, carried along for export; may be NULL
    size_t settings_size;
    char *path;     // of the file that it came from
    Bpe *bpe;       // made from `json` when the first text comes
    bool *special;  // [count] made from `json` when bytes are first counted
} Tokenizer;

static inline Slice token_text(const Tokenizer *t, int32_t id) {
    return (Slice){t->bytes + t->offsets[id], (size_t)(t->offsets[id + 1] - t->offsets[id])};
}

Tokenizer tokenizer_of_bytes(void);
// From a checkpoint, or from the file that data/prepare.py leaves beside its shards.
Tokenizer tokenizer_read(const TensorFile *file);
// The stop ids and the settings, which a model may have even without a table.
void tokenizer_read_settings(Tokenizer *t, const TensorFile *file);
// The positions that an imported model was trained for, or 0. `path` names its file in messages.
size_t tokenizer_context(const Tokenizer *t, const char *path);
// Makes `t`, which is NO_TOKENIZER, into the other, but keeps its own settings.
void tokenizer_adopt(Tokenizer *t, Tokenizer other);
bool tokenizers_agree(const Tokenizer *a, const Tokenizer *b);
void tokenizer_free(Tokenizer *t);

// Writing one into a file: add before tensors_begin, and store after it, at the index that add returned.
int tokenizer_add(const Tokenizer *t, TensorFile *file);
void tokenizer_store(const Tokenizer *t, const TensorFile *file, int index);

// The tokenizer's own ids for a text. `source` names the text in messages: a file's path, or "--prompt".
Tokens tokenizer_encode(Tokenizer *t, const char *text, size_t size, const char *source);
// The bytes of text that these stand for, where a special token has none. NaN if any token's are unknown.
double tokenizer_count_bytes(Tokenizer *t, Tokens tokens);
// The token that a document starts from, and those that end one, or a turn of a chat.
int32_t tokenizer_start(const Tokenizer *t);
Tokens tokenizer_stops(const Tokenizer *t);
// Puts the other's stop ids ahead of its own, but for those that it has already.
void tokenizer_add_stops(Tokenizer *t, const Tokenizer *other);

// Prints tokens as they come, escaped, holding back the start of a character until the rest arrives.
typedef struct {
    const Tokenizer *tokenizer;
    FILE *out;
    char held[4];
    size_t held_size;
} TokenPrinter;

void print_text(TokenPrinter *printer, Slice text);
void print_token(TokenPrinter *printer, int32_t id);
void finish_tokens(TokenPrinter *printer);
