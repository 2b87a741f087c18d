// Watching the routers, and saying in plain words when one has gone wrong and what helps.
#pragma once

#include <stdio.h>

#include "moe/core/backend.h"

enum { HEALTH_WINDOW = 50 };  // steps that are judged together, on their totals

typedef enum { HEALTHY, DROPPING, DEAD_EXPERTS, COLLAPSED } Ailment;  // from mildest to worst

typedef struct {
    RouterReport *totals;  // [layers] over the window so far
    Ailment *said;         // [layers] the worst that the user has been told of
    int steps;             // in the window so far
} Health;

Health health_start(const Options *o);
// Prints the warnings that this step brings. A layer's is not repeated.
void health_check(FILE *out, Health *health, const Report *report, int step, const Options *o);
void health_free(Health *health);
