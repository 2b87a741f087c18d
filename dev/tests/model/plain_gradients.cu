// dev/plain.cu's gradients and update, against the float64 trainer's.

#define main plain_main
#define fail plain_fail
#define check plain_check
#include "dev/plain.cu"
#undef check
#undef fail
#undef main

extern "C" {
#include "dev/tests/support/rig.h"
}

// This needs all of the above.
#include "dev/tests/model/plain_step.h"

static double plain_step(Weights w[COPIES], Activations a[2], int step, float lr) {
    model_forward(a, w);
    model_backward(a + 1, w + GRADIENTS, a, w);
    model_update(w, w + FIRST_MOMENTS, w + SECOND_MOMENTS, w + GRADIENTS, &a->sums.gradient_squares, step,
                 lr);
    wait_for_gpu();
    double objective = a->sums.loss;
    for (int l = 0; l < L; l++) {
        objective +=
            AUX_WEIGHT * E * dot(a->sums.share[l], a->sums.importance[l], E) + Z_WEIGHT * a->sums.z[l];
    }
    return objective;
}

static void plain_cuda_gradients_and_updates_are_the_trainers() {
    check_plain_steps((Weights *)allocate_managed(COPIES * sizeof(Weights)),
                      (Activations *)allocate_managed(2 * sizeof(Activations)), 1);
}

int main(int argc, char **argv) {
    tests_start(argc, argv);
    RUN(plain_cuda_gradients_and_updates_are_the_trainers);
    return tests_finish();
}
