// --profile: time by op, and each op's share of the machine's ceiling.
#pragma once

#include "moe/core/work.h"

typedef enum { FORWARD, BACKWARD, PASSES } Pass;  // the update counts as backward

// What a trainer gathers over its training steps.
typedef struct {
    double seconds[OPS][PASSES];
    int steps;
    double peak_flops, peak_bytes;          // a second, measured on this machine; 0 to show no rates
    int activation_bytes, parameter_bytes;  // of one number
    size_t presummed;  // gradients of a step that the norm does not read: their products summed their squares
} Profile;

// The CPU's ops finish before they return, so a stopwatch times them. Each lap is charged to one op.
void stopwatch_start(Profile *profile);  // NULL stops it
void stopwatch_lap(Op op, Pass pass);

// Prints the table to standard error.
void profile_print(const Profile *profile, const Options *o);
