// --precision bf16, int16 and int8 on the CPU, where this build has them, and their refusal where not.

#include <stdlib.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/base/text.h"
#include "moe/cpu/simd.h"

typedef struct {
    Subject subject;  // its tolerance is for gradients, on the same routes
    bool built;
    const char *refusal;
} Format;

static const Format formats[] = {
    {{"bf16", &cpu_backend, "--precision bf16", 3e-2},
     HAS_BF16,
     "--precision bf16|AVX512-BF16"},  // the GPU's bound
    {{"int16", &cpu_backend, "--precision int16", 1.5e-3}, HAS_INT16, "--precision int16|VNNI"},
    {{"int8", &cpu_backend, "--precision int8", 0.15}, HAS_VNNI, "--precision int8|VNNI"},
};

// Gradients must also be further off than fp32's could be.
static void gradients_follow_float64(const Format *f) {
    double tolerance = f->subject.tolerance;
    const char *const models[] = {
        "",
        "--expert-type gelu --shared-experts 1 --tie-embeddings --grad-accum 2",
        "--dim 42 --heads 3 --kv-heads 1 --expert-dim 37 --vocab-size 51 --routing expert --qk-norm",
        "--dense-layers 1 --gate sigmoid --capacity-factor 0.8",
        "--batch 1 --seq-len 270 --heads 2 --kv-heads 1",  // long enough for attention to round its keys
        "--batch 1 --seq-len 257 --heads 1 --head-size 46",
    };
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        const char *shape = "--layers 2 --dim 64 --expert-dim 64 --experts 4 --batch 5 --seq-len 61";
        Rig *exact = rig_open(&f64_subject, "%s %s", shape, models[i]);
        Rig *rounded = rig_open(&f->subject, "%s %s", shape, models[i]);
        rig_hold_routing(exact);
        rounded->routes = exact->routes;
        rig_gradients(exact);
        rig_gradients(rounded);
        CHECK_NEAR(rounded->report.loss / exact->report.loss, 1, tolerance / 15);
        check_weights(rounded, exact, GRAD, tolerance);
        TensorId id = rig_weight(exact, GRAD, DOWN, 1);
        CHECK(relative_error(rig_read(rounded, id), rig_read(exact, id), rig_size(exact, id)) >
              tolerance / 30);
        rig_close(rounded);
        rig_close(exact);
    }
}

static void threads_change_no_bit(const Subject *subject) {
    for (int trial = 0; trial < 8; trial++) {
        char *options =
            trial > 1 ? random_variant()
                      : format("--layers 1 %s", trial ? "--batch 7" : "--batch 1 --seq-len 260 --kv-heads 2");
        Rig *one = rig_open(subject, "%s --threads 1", options);
        Rig *many = rig_open(subject, "%s --threads %d", options, random_int(2, 9));
        rig_gradients(one);
        rig_gradients(many);
        check_weights(many, one, GRAD, 0);
        rig_close(one);
        rig_close(many);
        free(options);
    }
}

// Both are given the same gradient. From zero, the weights are then the step itself.
static void muon_in_int16_follows_fp32(void) {
    const char *options =
        "--layers 1 --dim 48 --expert-dim 70 --experts 2 --batch 2 --seq-len 16 --optimizer muon";
    Rig *exact = rig_open(&cpu_subject, "%s", options), *got = rig_open(&formats[1].subject, "%s", options);
    rig_gradients(exact);
    for (int i = 0; i < exact->params.count; i++) {
        rig_write(got, (TensorId){GRAD, i}, rig_read(exact, (TensorId){GRAD, i}));
        rig_fill(got, (TensorId){PARAM, i}, 0);
        rig_fill(exact, (TensorId){PARAM, i}, 0);
    }
    cpu_backend.update(exact->model, 1, 0.01);
    cpu_backend.update(got->model, 1, 0.01);
    check_weights(got, exact, PARAM, 3e-2);
    TensorId id = rig_weight(exact, PARAM, DOWN, 0);
    CHECK(relative_error(rig_read(got, id), rig_read(exact, id), rig_size(exact, id)) > 1e-4);
    rig_close(got);
    rig_close(exact);
}

static void is_refused_or_resumed(const Format *f) {
    const char *train =
        until_test_ends(format(TRAIN_MICRO " %s --warmup 100 --length 0", f->subject.options));
    refuses(2, f->refusal, "train_moe_f64 --data text.txt %s " MICRO, f->subject.options);
    if (!f->built) {
        refuses(2, f->refusal, "%s", train);
        return;
    }
    CHECK(contains(succeeds("%s --steps 6 --out whole", train).err, f->subject.name));
    succeeds("%s --steps 3 --out run; cp -r run elsewhere", train);
    succeeds("train_moe --resume run --steps 6 --length 0");
    CHECK(same_tensors("run" SAVED, "whole" SAVED, ""));
    succeeds("train_moe_f64 --resume elsewhere --steps 6 --length 0");  // it has neither, and carries on
}

// The released runs, in test_released.c, name no precision and resume in fp32.
static void only_a_new_run_takes_int16_unasked(void) {
    const char *train = TRAIN_MICRO " --warmup 100 --length 0";
    CHECK(contains(succeeds("%s --steps 2 --out run", train).err, "products in int16") == INT16_IS_FASTER);
    succeeds("train_moe --resume run --steps 4 --length 0");
    succeeds("%s --steps 4 --precision %s --out named", train, INT16_IS_FASTER ? "int16" : "fp32");
    CHECK(same_tensors("run" SAVED, "named" SAVED, ""));
    succeeds("%s --steps 1 --precision fp32 --out exact", train);
    CHECK(!contains(succeeds("train_moe --resume exact --steps 2 --length 0").err, "int16"));

    const char *eval = "train_moe eval --data text.txt --checkpoint run";
    const char *dump = "train_moe dump --data text.txt --checkpoint run", *usual = succeeds("%s", eval).out;
    CHECK(strcmp(usual, succeeds("%s --precision fp32", eval).out) == 0);
    if (HAS_INT16) CHECK(strcmp(usual, succeeds("%s --precision int16", eval).out) != 0);
    succeeds("%s --out usual && %s --precision fp32 --out fp32", dump, dump);
    CHECK(same_tensors("usual", "fp32", ""));
}

static void what_is_not_finite_stops_a_run(const Subject *subject) {
    succeeds(TRAIN_MICRO " --steps 1 --length 0 --out start");
    for (int i = 0; i < 2; i++) {  // weights that overflow, in one product and in the next
        set_tensor("start" SAVED, i ? "param.layers.1.up" : "param.head", 0, 256, i ? 1e18 : 3e38);
        refuses(1, "not finite", "train_moe --data text.txt --init start %s --steps 2 --out run%d",
                subject->options, i);
        set_tensor("start" SAVED, "param.head", 0, 256, 0.01);
    }
}

// Its rounding would ruin a model that was trained without it.
static void int8_is_never_chosen_for_other_weights(void) {
    succeeds(TRAIN_MICRO " --steps 1 --length 0 --precision int8 --out start");
    const char *const commands[] = {"--init start --minutes 0.002 --length 0",
                                    "--init start --steps 1 --length 0", "eval --checkpoint start"};
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        CHECK(!contains(succeeds("train_moe %s --data text.txt", commands[i]).err, "int8"));
}

void precision_tests(void) {
    for (const Format *f = formats; f < formats + COUNT_OF(formats); f++) {
        const char *name = f->subject.name;
        if (f->built) RUN_AS("gradients_follow_float64", name, gradients_follow_float64(f));
        if (f->built) RUN_AS("threads_change_no_bit", name, threads_change_no_bit(&f->subject));
        RUN_AS("is_refused_or_resumed", name, (shell_enter(), is_refused_or_resumed(f), shell_leave()));
        if (!f->built || f == formats) continue;  // bf16 has fp32's range, and no units
        RUN_AS("what_is_not_finite_stops_a_run", name,
               (shell_enter(), what_is_not_finite_stops_a_run(&f->subject), shell_leave()));
    }
    RUN_IN_FOLDER(only_a_new_run_takes_int16_unasked);
    if (HAS_INT16) RUN(muon_in_int16_follows_fp32);
    if (HAS_VNNI) RUN_IN_FOLDER(int8_is_never_chosen_for_other_weights);
}
