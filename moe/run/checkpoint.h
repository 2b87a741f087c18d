// Checkpoints: the weights, their moments, the options and the tokenizer, in one safetensors file.
#pragma once

#include "moe/run/session.h"

#define CHECKPOINT_NAME "checkpoint.safetensors"

// Opens s->checkpoint from the file or its run folder. Checks its structure, and takes its options, its
// tokenizer, and as much of its position as the command carries on from. It leaves the options resolved.
void checkpoint_open(Session *s, const char *path);
int checkpoint_step(const TensorFile *file);  // -1 if it is no checkpoint
// A hash of all that checkpoint_open and checkpoint_load take from the file's tensors.
uint64_t checkpoint_fingerprint(const Session *s);
// Loads one parameter, and with --resume its moments. False for a router bias that the file has not.
bool checkpoint_load(Session *s, int param);

typedef enum { WEIGHTS_ONLY, WITH_OPTIMIZER } Contents;

// The file takes the place of the one at `path` on tensors_commit. `finite` says whether it deserves to.
// All ranks call it. Only the lead needs the path, and the others get an empty file.
// `more` is NULL, or metadata up to an empty key.
TensorFile checkpoint_write(const Session *s, Contents contents, const char *path, const Metadata *more,
                            bool *finite);
size_t checkpoint_bytes(const Session *s, Contents contents);  // about, past step 0

void add_options_metadata(TensorFile *file, const Options *o);
