// The harness for the kernel ladders in dev/cpu/ and dev/cuda/. It checks every variant, then times it.
//
//     PROGRAM [--check] [--ladder WORD] [--variant WORD] [--shape WORD]
//
// --check runs only the small, ragged shapes, and times nothing. The others choose by a part of the name.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "dev/emu/sim/counts.h"

typedef struct {
    const char *name;  // says its one new idea
    void (*run)(void);
    double tolerance;  // on a row's worst error, relative to the largest value expected
} Variant;

// One shape of one ladder. The variants all write the same output, which is seen as rows of numbers.
typedef struct {
    const char *name;
    bool timed;           // a large shape: a sample of its rows is compared, and all are searched for NaN
    double flops, bytes;  // the useful work; the rate shown is of flops, unless that is 0
    size_t rows, cols;
    void (*reference)(size_t row, double *values);  // in float64
    void (*poison)(void);                           // fills the output with NaN
    void (*read)(size_t row, double *values);
    bool (*all_finite)(void);  // searches the whole output; if NULL, the harness reads every row to find out
} Problem;

typedef struct {
    const char *name;
    // Each is NULL where nothing may be timed, as on an emulator. They are measured once, when first needed.
    double (*peak_flops)(void);
    double (*peak_bytes)(void);
    double (*seconds)(void (*run)(void));  // of one call
    SimCounts (*take_counts)(void);        // under the simulator: the counts since it was last called
} Machine;

void ladder_start(const char *title, Machine machine, int argc, char **argv);
// For a program that holds several ladders: whether to run this one, and the next results' title.
bool ladder_chosen(const char *file);
void ladder_title(const char *title);
// Whether to set this shape up at all.
bool ladder_wants(const char *shape, bool timed);
void ladder_climb(const Problem *problem, const Variant *variants, size_t count);
// A variant that cannot take this shape or machine calls this instead of running.
void ladder_skip(const char *reason);
int ladder_finish(void);  // the exit status: 1 if a variant was wrong, 2 if none was chosen

// Test data. The same key and index always give the same number, in [-1, 1).
double ladder_random(int key, size_t index);
// Token n's k distinct experts. `skewed` picks expert e in proportion to 1 / (e + 1)^2, where that can be.
void ladder_picks(int *picks, size_t n, int k, int experts, bool skewed);
