// Byte-pair encoding: text to the very ids that Hugging Face's tokenizers library gives, from a
// tokenizer.json. docs/data.md lists what is covered. Anything else is refused, never approximated.
#pragma once

#include "moe/base/text.h"

typedef struct {
    int32_t *ids;  // to free
    size_t count;
} Tokens;

typedef struct {
    const char *path;  // for messages; must outlive the Bpe
    Slice json;        // with a NUL after it
    int count;         // every id must be below this
} BpeFile;

typedef struct Bpe Bpe;

Bpe *bpe_load(BpeFile file);
Tokens bpe_encode(Bpe *bpe, Slice text, const char *source);  // `source` names the text in messages
// If the encoded text spelled out the <s> or </s> that the tokenizer adds, leaves one of each.
void bpe_drop_doubled(const Bpe *bpe, Tokens *tokens);
void bpe_free(Bpe *bpe);

// These work for tokenizers that bpe_load refuses, too.
int32_t bpe_bos(BpeFile file);           // the token that goes right before every text, or -1
bool *bpe_special_tokens(BpeFile file);  // whether each id is special, as separators and BOS are; to free
