// --mix: which source each training window comes from. A source is one of the paths given to --data.
#pragma once

#include "moe/core/options.h"
#include "moe/files/data.h"

typedef struct {
    Range range;
    double share;     // of all the windows
    uint64_t offset;  // added to its count of windows, so that other weights go on from its place
    uint64_t odds;    // its share of those that the sources before it leave, in units of 2^-62
} MixedSource;

typedef struct {
    int count;             // 0 without --mix
    MixedSource *sources;  // to free
} Mix;

Mix read_weights(const char *text);  // all but the ranges
// Refuses weights that do not suit this training data, which came from this many paths.
Mix mix_open(const Options *o, const Data *train, int sources);
// Keeps each source's place after this many windows, which were dealt by `weights` with `offsets`, if any.
// Returns the new offsets, to free, or NULL if all are zero.
char *mix_continue(Mix *mix, const char *weights, const char *offsets, uint64_t windows);
// Puts weights in the order of `now`'s sources, if `before` had its files in other places. To free.
char *mix_follow_paths(const char *weights, const Data *before, const Data *now);
// The source of window number `index`, which then becomes its number among that source's windows.
int mix_source(const Mix *mix, uint64_t *index);
