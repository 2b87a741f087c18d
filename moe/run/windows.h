// Which windows of the data make up a training batch, or a validation.
#pragma once

#include "moe/run/mix.h"

// The training windows so far, under these weights, in this run and in those that it started from.
typedef struct {
    uint64_t batches;  // a step's random windows are a hash of this count
    uint64_t windows;  // shuffled ones come in one order, however they are cut into batches
} Drawn;

// Under --mix each source has its own epochs, and they never end together. So the count of windows is cut
// into rounds that no run finishes. With a new round, every source starts an epoch in a new order.
#define MIX_ROUND ((uint64_t)1 << 40)

// Where a row of the next step starts, in data of this many tokens. `row` runs through all the step's
// micro-batches. It depends on nothing else, so a checkpoint needs no other state of the loader.
// Under --mix the window lies within one source.
size_t window_start(const Options *o, size_t tokens, const Mix *mix, Drawn drawn, uint64_t row);
// Differs between two runs if a place in the order of one's windows says nothing about the other's.
uint64_t window_order(const Options *o, uint64_t training_hash);
// Skips the rest of an epoch of shuffled windows.
void finish_epoch(const Options *o, size_t tokens, Drawn *drawn);

// Windows of `length` tokens, spread evenly over some data in spans of `group` that lie end to end.
typedef struct {
    size_t length, group;
    size_t count, available;  // windows taken, and spans that the data has room for
} EvenWindows;

// At most `most` of them, or else one span.
EvenWindows even_windows(size_t tokens, size_t length, size_t group, size_t most);
// With several `parts`, this data gets only its part of --eval-windows.
EvenWindows validation_windows(const Options *o, size_t held_out_tokens, int parts);
size_t even_window_start(EvenWindows windows, size_t index);
