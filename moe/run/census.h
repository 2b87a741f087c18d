// Counting a model's picks on a sample of the data, for `inspect`.
#pragma once

#include "moe/run/session.h"

enum { TOKENS_COUNTED = 1 << 16, TYPICAL_TOKENS = 8 };  // the most of a file, and of an expert

// Its layers are numbered from first_layer. They are all those with a router, or the one that --layer names.
typedef struct {
    const Data *data;
    int first_layer, layers, experts;
    size_t tokens, *file_tokens;  // that were counted, in all and in each file
    int32_t *ids;                 // the distinct ones, in order. They are often few beside the vocabulary
    int id_count;
    uint32_t **by_token;  // [vocabulary][layers, E] picks, or NULL for a token that was not met
    uint32_t *by_file;    // [layers, files, E] picks
    uint32_t
        *together;    // [layers, E, E] tokens that picked both experts, so the diagonal is each one's picks
    uint8_t *picked;  // [tokens, layers, E] as bits, with each row padded to whole bytes; or NULL
} Census;

Census census_start(const Options *o, const Data *data);
// Counts windows spread evenly over each file, or all of a short one.
void census_take(Census *c, Session *s, bool keeps_picks);
void census_free(Census *c);

// The tokens that picked this expert and each of the others, [E].
static inline uint32_t *census_together(const Census *c, int layer, int expert) {
    return c->together + ((size_t)layer * c->experts + expert) * c->experts;
}

// An expert's share of a layer's picks: in one file, or with ALL_FILES in all of them.
enum { ALL_FILES = -1 };
double census_share(const Census *c, int layer, int expert, int file);
// Fills `ids` with the tokens most typical of an expert, best first, and returns how many there are.
int census_typical(const Census *c, int layer, int expert, int32_t ids[TYPICAL_TOKENS]);
