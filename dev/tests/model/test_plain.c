// dev/plain.c: its mathematics, and the program as a reader runs it.

#define main plain_main
#define fail plain_fail
#include "dev/plain.c"  // NOLINT(bugprone-suspicious-include): its functions are static
#undef fail
#undef main

#include "dev/tests/support/child.h"
#include "dev/tests/support/shell.h"
#include "dev/tests/support/suites.h"

// This needs all of the above.
#include "dev/tests/model/plain_step.h"

static double plain_step(Weights w[COPIES], Activations a[2], int step, float lr) {
    model_forward(a, w);
    model_backward(a + 1, w + GRADIENTS, a, w);
    adamw((float *)w, (float *)(w + FIRST_MOMENTS), (float *)(w + SECOND_MOMENTS), (float *)(w + GRADIENTS),
          step, lr);
    double objective = a->loss;
    for (int l = 0; l < L; l++) objective += AUX_WEIGHT * a->aux[l] + Z_WEIGHT * a->z[l];
    return objective;
}

static void plain_gradients_and_updates_are_the_trainers(void) {
    static Weights w[COPIES];
    static Activations a[2];
    check_plain_steps(w, a, 3);
}

static Child start_plain(char *text, char *steps) {
    Child child = child_fork();
    if (child.id > 0) return child;
    plain_main(1 + !!text + !!steps, (char *[]){"plain", text, steps, NULL});
    fflush(stdout);
    _exit(0);
}

// Each byte follows from the one before, so a model that has learnt scores nearly 0 and can recite the text.
static void plain_learns_and_samples(void) {
    succeeds("yes abcdefghijklmnopqrstuvwxyz | head -n 50 >alphabet.txt");
    CHECK(
        child_ends_with(start_plain("alphabet.txt", "80"), 0,
                        "step 1 loss 5.*step 40 loss*step 80 loss 0.[01]*layer 1 *%*aux*sample*defghijklm"));
}

static void plain_refuses_what_it_cannot_use(void) {
    succeeds("head -c %d text.txt >short.txt; head -c %d text.txt >enough.txt", T, T + 1);
    CHECK(child_ends_with(start_plain(NULL, NULL), 1, "usage"));
    CHECK(child_ends_with(start_plain("text.txt", "0"), 1, "usage"));
    CHECK(child_ends_with(start_plain("text.txt", "1e3"), 1, "usage"));
    CHECK(child_ends_with(start_plain("absent.txt", NULL), 1, "absent.txt: No such file"));
    CHECK(child_ends_with(start_plain(".", NULL), 1, "Is a directory"));
    CHECK(child_ends_with(start_plain("short.txt", NULL), 1, "too short"));
    CHECK(child_ends_with(start_plain("enough.txt", "1"), 0, "step 1 loss"));
}

void plain_tests(void) {
    RUN(plain_gradients_and_updates_are_the_trainers);
    RUN_IN_FOLDER(plain_learns_and_samples);
    RUN_IN_FOLDER(plain_refuses_what_it_cannot_use);
}
