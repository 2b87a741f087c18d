// --induction-init, --train-bpe and --minutes. Nothing here depends on how fast the machine is.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/core/induction.h"

// Each window of 128 holds 16 different letters in a random order, eight times over.
static void write_repeating_text(const char *path) {
    char text[128 * 40 + 1] = {0}, letters[] = "abcdefghijklmnop";
    for (size_t i = 0; i < sizeof text; i++) {
        for (int n = 0; n < 16 && i % 128 == 0; n++) {
            int other = random_int(0, n);
            char letter = letters[n];
            letters[n] = letters[other];
            letters[other] = letter;
        }
        text[i] = letters[i % 16];
    }
    write_file(path, text, sizeof text);
}

static void the_induction_circuit_copies_before_any_training(void) {
    static const char *const shapes[] = {
        "--recipe fast --dim 96 --heads 3",
        "--recipe fast --dim 64 --heads 1 --layers 3 --dense-layers 1",
        "--recipe fast --dim 128 --heads 4 --kv-heads 2 --head-size 48 --rope-theta 1e6",
        "--qk-norm --dim 96 --heads 3 --out-std 0",
        "--recipe fast --dim 96 --heads 3 --tie-embeddings --embed-std 0.1",
    };
    write_repeating_text("again.txt");
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        double loss[2];
        for (int wired = 0; wired < 2; wired++) {
            Outcome got = succeeds(
                "train_moe --data again.txt --val-data again.txt --layers 2 --experts 2 --expert-dim 8 "
                "--batch 1 --eval-windows 4 --steps 1 --lr 0 --save no --length 0 --induction-init %s %s",
                wired ? "yes" : "no", shapes[i]);
            loss[wired] = number_after(got.out, "loss ");
        }
        CHECK(loss[0] > 5.4 && loss[1] < 4.7);  // a blind guess costs 5.55
    }
    refuses(2, "--induction-init needs --qk-norm", TRAIN_MICRO " --induction-init");
    refuses(2, "--layers 2", TRAIN_MICRO " --induction-init --qk-norm --layers 1");
}

static void the_circuit_fits_any_shape_in_any_portions(void) {
    for (int trial = 0; trial < 30; trial++) {
        const char *model = until_test_ends(random_variant());
        const char *line = until_test_ends(format("%s --layers 3 --qk-norm", model));
        test_context("%s", line);
        Options o = parse_options(line);
        Params params = params_list(&o);
        for (const Param *p = params.list; p < params.list + params.count; p++) {
            float *whole = allocate(p->size, sizeof(float)), *parts = allocate(p->size, sizeof(float));
            size_t cut = random_int(0, (int)p->size);
            induction_wire(whole, p, 0, p->size, &o);
            induction_wire(parts, p, 0, cut, &o);
            induction_wire(parts + cut, p, cut, p->size - cut, &o);
            double squares = 0;
            for (size_t i = 0; i < p->size; i++) squares += whole[i] * whole[i];
            CHECK(isfinite(squares) && memcmp(whole, parts, p->size * sizeof(float)) == 0);
            if (p->layer == 2 || p->role == ROUTER || p->role == UP) CHECK(squares == 0);
            free(whole);
            free(parts);
        }
        free(params.list);
        options_free(&o);
    }
}

void minutes_tests(void) {
    RUN_IN_FOLDER(the_induction_circuit_copies_before_any_training);
    RUN_IN_FOLDER(the_circuit_fits_any_shape_in_any_portions);
}
