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
// --train-bpe. Ids 0 to 255 are the bytes, the merges follow, and the last is <|endoftext|>. There are
// `count` in all, or fewer if the sample has no more pairs to merge. Bytes that are not UTF-8 are passed
// over, and so is the rest of a sample that has very many different words, so its start should be typical.
Tokenizer bpe_learn(Slice sample, int count);
// From a checkpoint, or from the file that data/prepare.py leaves beside its shards.
Tokenizer tokenizer_read(const TensorFile *file);
// The stop ids and the settings, which a model may have even without a table.
void tokenizer_read_settings(Tokenizer *t, const TensorFile *file);
// The positions that an imported model was trained for, or 0. `path` names its file in messages.
size_t tokenizer_context(const Tokenizer *t, const char *path);
// Takes over `other`, which agrees with `t`. With no tokenizer yet, `t` becomes it, but keeps its settings.
// A model learns to end a document with the separator of the data that it is `trained_on`.
void tokenizer_merge(Tokenizer *t, Tokenizer other, bool trained_on);
bool tokenizers_agree(const Tokenizer *a, const Tokenizer *b);
void tokenizer_free(Tokenizer *t);
void tokenizer_add(const Tokenizer *t, TensorFile *file);  // to a file that is about to be written

// The tokenizer's own ids for a text. `source` names the text in messages: a file's path, or "--prompt".
Tokens tokenizer_encode(Tokenizer *t, const char *text, size_t size, const char *source);
// The bytes of text that these stand for, where a special token has none. NaN if any token's are unknown.
double tokenizer_count_bytes(Tokenizer *t, Tokens tokens);
// The token that a document starts from, and those that end one, or a turn of a chat.
int32_t tokenizer_start(const Tokenizer *t);
Tokens tokenizer_stops(const Tokenizer *t);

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
