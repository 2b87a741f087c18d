// Making, reading and damaging the files that the programs use. Results last until the test ends.
#pragma once

#include "dev/tests/support/shell.h"

#define SAVED "/checkpoint.safetensors"
#define LOG "/metrics.jsonl"

const double *read_tensor(const char *path, const char *name, size_t *count);  // `count` may be NULL
const char *read_metadata(const char *path, const char *key);                  // or ""
// Sets elements [first, first + count) of a tensor, in place.
void set_tensor(const char *path, const char *name, size_t first, size_t count, double value);
// Copies a safetensors file, with the first `old` in its header replaced.
void edit_header(const char *from, const char *to, const char *old, const char *replacement);
// Whether two checkpoints have the same tensors, among those whose names start with `prefix`.
bool same_tensors(const char *path, const char *other, const char *prefix);

typedef enum { BARE_IDS, SHARD_16, SHARD_32 } ShardKind;
void write_shard(const char *path, ShardKind kind, const int32_t *ids, size_t count);
char *random_letters(size_t count);                   // which no model can predict, in lines of 50
void write_text(const char *path, const char *text);  // and makes its folders
int32_t *random_ids(size_t count, int vocab_size);
// A byte-level BPE, from each token's bytes, separated by '|'. "*" stands for all 256 bytes, a token in angle
// brackets is special, and any two tokens that make up another merge into it: "*|th|he|the|</s>" has 260.
void write_tokenizer(const char *path, const char *tokens);
