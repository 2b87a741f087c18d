// The harness must pass a right output and fail each kind of wrong one. Each case has its own process.
#include <math.h>
#include <stdlib.h>

#include "dev/ladder/ladder.h"
#include "dev/tests/support/child.h"
#include "moe/base/util.h"

enum { ROWS = 1000, LAST = ROWS - 1 };  // a large shape's sample has the last row, and not the first

static double output[ROWS];

static void reference(size_t row, double *value) {
    *value = (double)row;
}

static void poison(void) {
    for (int row = 0; row < ROWS; row++) output[row] = NAN;
}

static void read_row(size_t row, double *value) {
    *value = output[row];
}

static bool all_finite(void) {
    bool finite = true;
    for (int row = 0; row < ROWS; row++) finite &= isfinite(output[row]) != 0;
    return finite;
}

static void first_unwritten(void) {
    for (int row = 1; row < ROWS; row++) output[row] = row;
}

static void right(void) {
    first_unwritten();
    output[0] = 0;
}

static void last_wrong(void) {
    right();
    output[LAST] *= 1.001;
}

static void first_wrong(void) {
    right();
    output[0] = 1;
}

static void first_nan(void) {
    right();
    output[0] = NAN;
}

static void two_wrong(void) {
    last_wrong();
    output[0] = INFINITY;
}

static void skips(void) {
    ladder_skip("it is a test");
}

typedef enum { SMALL, LARGE, LARGE_WITH_SEARCH, SIZES } Size;

static double ceiling(void) {
    return 1;
}

static double seconds(void (*run)(void)) {
    run();
    return 1;
}

// The variant follows one that is right and one that is skipped. It must inherit nothing from either.
static bool ends_with(Variant variant, Size size, int status, const char *place) {
    Child child = child_fork();
    if (child.id == 0) {
        Problem problem = {"shape", size != SMALL, 1, 0, ROWS, 1, reference, poison, read_row, NULL};
        if (size == LARGE_WITH_SEARCH) problem.all_finite = all_finite;
        Variant variants[] = {{"skips", skips, 0}, {"right", right, 0}, variant};
        ladder_start("test", (Machine){"nothing", ceiling, ceiling, seconds, NULL}, 0, NULL);
        ladder_climb(&problem, variants, COUNT_OF(variants));
        exit(ladder_finish());
    }
    return child_ends_with(child, status, status ? place : "");
}

int main(void) {
    static const struct {
        Variant variant;
        int status[SIZES];
        const char *place;
    } cases[] = {
        {{"a right output", right, 1e-5}, {0, 0, 0}, ""},
        {{"a wrong number", last_wrong, 1e-5}, {1, 1, 1}, "row 999, column 0: got 999.999, expected 999"},
        {{"a wrong number outside the sample", first_wrong, 1e-5},
         {1, 0, 0},
         "row 0, column 0: got 1, expected 0"},
        {{"a NaN", first_nan, 1e-5}, {1, 1, 1}, "row 0, column 0: got nan"},
        {{"an unwritten number", first_unwritten, 1e-5}, {1, 1, 1}, "row 0, column 0: got nan"},
        {{"the first of two wrong numbers", two_wrong, 1e-5}, {1, 1, 1}, "row 0, column 0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (Size size = SMALL; size < SIZES; size++) {
            if (ends_with(cases[i].variant, size, cases[i].status[size], cases[i].place)) continue;
            fail("the harness misjudges %s", cases[i].variant.name);
        }
        printf("ok    the harness on %s\n", cases[i].variant.name);
    }
    return 0;
}
