// The recipes: where their defaults apply, the schedules, the shuffled windows and Muon's checkpoints.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/core/option_table.h"
#include "moe/run/schedule.h"
#include "moe/run/windows.h"

static bool stored(const char *run, const char *key, const char *value) {
    return strcmp(read_metadata(until_test_ends(format("%s" SAVED, run)), key), value) == 0;
}

static void a_recipe_is_only_defaults(void) {
    for (int preset = 0; preset < PRESET_COUNT; preset++) {
        char *line = until_test_ends(format("--preset %s", choice("preset", preset).text));
        Options fast = parse_options(until_test_ends(format("%s --recipe fast", line)));
        for (const RecipeRow *row = fast_recipe; row < fast_recipe + fast_recipe_rows; row++) {
            line = until_test_ends(format("%s --%s %s", line, row->name, recipe_value(row, preset)));
        }
        Options spelt = parse_options(line);
        for (int i = 0; i < option_count; i++) {
            if (option_table[i].storage == UNSTORED) continue;
            const char *name = option_table[i].name;
            const char *a = until_test_ends(option_text(&fast, name)),
                       *b = until_test_ends(option_text(&spelt, name));
            test_context("--%s of %s", name, line);
            if (a && strcmp(name, "recipe") != 0) CHECK(strcmp(a, b) == 0);
        }
        options_free(&fast);
        options_free(&spelt);
    }
    succeeds(TRAIN_MICRO " --steps 2 --qk-norm no --recipe fast --lr 0.5 --tie-embeddings --out run");
    CHECK(stored("run", "qk-norm", "no") && stored("run", "lr", "0.5") && stored("run", "optimizer", "muon"));
    CHECK(stored("run", "embed-std", "0.02") && stored("run", "out-std", "0"));
}

static void every_preset_has_widths_that_the_gpus_bf16_takes(void) {
    for (int preset = 0; preset < PRESET_COUNT; preset++) {
        Options o = parse_options(until_test_ends(format("--preset %s", choice("preset", preset).text)));
        CHECK(o.dim % 64 == 0 && o.expert_dim % 64 == 0);
        CHECK(o.head_size == 32 || o.head_size == 64 || o.head_size == 128);
        options_free(&o);
    }
}

static void a_checkpoint_keeps_what_goes_with_its_weights(void) {
    succeeds(TRAIN_MICRO " --steps 2 --lr 0.001 --out classic");
    succeeds("train_moe --init classic --data text.txt --recipe fast --out tuned");
    CHECK(stored("tuned", "optimizer", "muon") && stored("tuned", "schedule", "wsd"));
    CHECK(stored("tuned", "qk-norm", "no") && stored("tuned", "embed-lr-scale", "1"));

    succeeds(TRAIN_MICRO " --steps 2 --recipe fast --beta1 0.4 --out fast");
    succeeds("train_moe --init fast --data text.txt --recipe fast --out again");
    CHECK(stored("again", "beta1", "0.4") && stored("again", "optimizer", "muon"));
    succeeds("train_moe --init fast --data text.txt --recipe classic --out back");
    CHECK(stored("back", "beta1", "0.9") && stored("back", "optimizer", "adamw") &&
          stored("back", "qk-norm", "yes"));

    refuses(2, "--recipe fast contradicts|--init", "train_moe --resume classic --recipe fast");
    refuses(2, "--optimizer adamw contradicts|--init", "train_moe --resume fast --optimizer adamw");
    refuses(2, "--muon-experts no contradicts", "train_moe --resume fast --muon-experts no");
    refuses(2, "--qk-norm yes contradicts",
            "train_moe --init \"$PROJECT\"/dev/tests/programs/format1/bytes --data text.txt --qk-norm");
}

static void wsd_holds_its_rate_and_then_falls(void) {
    Options o =
        parse_options("--schedule wsd --lr 1 --steps 24 --warmup 4 --decay-share 0.25 --final-lr 0.5");
    static const double rates[][2] = {{1, 0.25}, {4, 1}, {12, 1}, {19, 1}, {20, 0.9}, {24, 0.5}};
    for (size_t i = 0; i < COUNT_OF(rates); i++) {
        CHECK_NEAR(learning_rate(&o, (Ramp){0}, (int)rates[i][0]), rates[i][1], 1e-12);
    }
    Options longer = o;
    longer.steps = 50;
    CHECK(ramp_between(&o, &longer, (Ramp){0}, 18).step == 0);
    CHECK_NEAR(ramp_between(&o, &longer, (Ramp){0}, 22).share, 0.7, 1e-12);
    options_free(&o);
}

static double logged_rate(const char *log, int step) {
    return number_after(strstr(log, until_test_ends(format("{\"step\": %d, ", step))), "\"lr\": ");
}

// The run of 200 steps is one of 72 at a constant rate, with the rest of its schedule written in afterwards.
static void a_shortened_run_decays_from_where_it_stood(void) {
    succeeds(TRAIN_MICRO
             " --recipe fast --lr 0.01 --steps 72 --final-lr 1 --eval-windows 1 --length 0 --out run");
    edit_header("run" SAVED, "run" SAVED, "\"steps\":\"72\"", "\"steps\":\"200\"");
    edit_header("run" SAVED, "run" SAVED, "\"final-lr\":\"1\"", "\"final-lr\":\"0.1\"");
    succeeds("train_moe --resume run --steps 87 --length 0");
    const char *log = read_file("run" LOG, NULL);
    for (int step = 72; step <= 87; step++)
        CHECK_NEAR(logged_rate(log, step), 0.01 - 0.0006 * (step - 72), 1e-10);
}

static void no_change_of_steps_makes_the_rate_jump(void) {
    for (int trial = 0; trial < 200; trial++) {
        Options o = parse_options(trial % 2 ? "--lr 1 --warmup 20 --schedule wsd" : "--lr 1 --warmup 20");
        Ramp ramp = {0};
        for (int step = 0, change = 0; change < 4; change++) {
            step = random_int(MAX(step, 20), o.steps);
            Options before = o;
            double stood = learning_rate(&o, ramp, step);
            o.steps = step + random_int(200, 2000);
            ramp = ramp_between(&before, &o, ramp, step);
            test_context("at step %d, from %d steps to %d", step, before.steps, o.steps);
            CHECK_NEAR(learning_rate(&o, ramp, step), stood, 1e-9);
            CHECK_NEAR(learning_rate(&o, ramp, step + 1), stood, 0.0501);
            CHECK_NEAR(learning_rate(&o, ramp, o.steps), o.final_lr, 1e-9);
        }
        options_free(&o);
    }
}

static void a_recipe_brings_its_own_rates_and_warm_up(void) {
    succeeds(TRAIN_MICRO " --steps 2 --recipe fast --out fast && " TRAIN_MICRO " --steps 2 --out classic");
    const char *init = "train_moe --data text.txt --steps 60 --length 0 --init";
    CHECK(contains(succeeds("%s fast --recipe classic --out a", init).err, "recipe's --lr 0.003"));
    CHECK(stored("a", "lr", "0.003") && stored("a", "warmup", "50") && stored("a", "embed-lr-scale", "1"));
    succeeds("%s classic --recipe fast --out b", init);
    CHECK(stored("b", "lr", "0.015") && stored("b", "warmup", "2") && stored("b", "muon-lr-scale", "1.3"));
    succeeds("%s fast --recipe classic --lr 0.5 --out c", init);
    CHECK(stored("c", "lr", "0.5"));
    CHECK(contains(succeeds("%s fast --optimizer adamw --out d", init).err, "checkpoint's --lr 0.015"));

    // An imported model has no preset, and so no recipe's rate is meant for it, or for what is tuned from it.
    edit_header("classic" SAVED, "imported", "\"preset\":\"tiny\",", "");
    succeeds("%s imported --steps 1 --out e && %s e --recipe fast --out f", init, init);
    CHECK(stored("f", "optimizer", "muon") && stored("f", "lr", "0.003") &&
          stored("f", "muon-lr-scale", "1"));
}

// A run of 40 steps is stopped at step 12 by calling that its end, with the decay put off until after it.
static void a_fast_run_extends_as_if_unbroken(void) {
    static const char *const models[] = {"", "--muon-experts no --shared-experts 1 --grad-accum 2"};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        char *command = until_test_ends(format(TRAIN_MICRO " --recipe fast --length 0 %s", models[i]));
        succeeds("rm -rf run whole; %s --steps 40 --final-lr 0 --out whole", command);
        succeeds("%s --steps 12 --final-lr 1 --out run", command);
        succeeds("train_moe --resume run --steps 40 --final-lr 0 --threads 3");
        CHECK(same_bytes("run" SAVED, "whole" SAVED));
        const char *header = read_file("run" SAVED, NULL) + 8;
        CHECK(contains(header,
                       "muon_m.layers.1.qkv|adam_v.embed|adam_v.layers.1.router|adam_v.layers.0.k_norm"));
        CHECK(!strstr(header, "adam_m.layers.1.qkv") && !strstr(header, "adam_v.layers.1.qkv"));
        CHECK(
            contains(header, i == 0 ? "muon_m.layers.0.up" : "adam_v.layers.0.up|muon_m.layers.0.shared_up"));
    }
}

static void an_extended_cosine_ramps_up_however_it_is_stopped(void) {
    succeeds(TRAIN_MICRO " --steps 30 --warmup 4 --lr 0.01 --length 0 --out run; cp -r run whole");
    succeeds("train_moe --resume whole --steps 90 --length 0");
    const char *log = read_file("whole" LOG, NULL);
    CHECK_NEAR(number_after(strstr(log, "{\"step\": 31, "), "\"lr\": "), 0.0015, 1e-10);
    CHECK_NEAR(number_after(strstr(log, "{\"step\": 47, "), "\"lr\": "), 0.0055, 1e-10);

    // A log that cannot grow stops the run part of the way up.
    size_t size = 0;
    read_file("run" LOG, &size);
    succeeds("head -c %zu /dev/zero | tr '\\0' ' ' | cat - run" LOG " > padded && mv padded run" LOG,
             512000 - size - 2000);
    refuses(1, LOG ": cannot write", "ulimit -f 1000; train_moe --resume run --steps 90 --save-every 1");
    double step = strtod(read_metadata("run" SAVED, "step"), NULL);
    CHECK(step > 30 && step < 40 && stored("run", "ramp_step", "30"));
    succeeds("train_moe --resume run --length 0");
    CHECK(same_tensors("run" SAVED, "whole" SAVED, "param."));

    edit_header("run" SAVED, "run" SAVED, "\"ramp_share\":\"0", "\"ramp_share\":\"7");
    refuses(1, "ramp_share", "train_moe --resume run");
}

static void an_epoch_of_shuffled_windows_takes_each_once(void) {
    Options o = parse_options("--windows shuffled --batch 3 --grad-accum 2 --seq-len 8");
    for (int trial = 0; trial < 60; trial++) {
        size_t tokens = trial < 20 ? 9 + trial : random_int(9, 5000), windows = MAX(1, (tokens - 8) / 8);
        size_t in_order = 0, repeated = 0, before[625] = {0};
        test_context("%zu tokens", tokens);
        for (size_t epoch = 0; epoch < 2; epoch++) {
            bool seen[5000] = {0};
            for (size_t i = 0, last = 0; i < windows; i++) {
                size_t drawn = epoch * windows + i,
                       start = window_start(&o, tokens, NULL, (Drawn){.windows = drawn / 6 * 6}, drawn % 6);
                if (!CHECK(start + 8 < tokens)) break;
                CHECK(!seen[start] && (i == 0 || start % 8 == last % 8));
                in_order += start == last + 8;
                repeated += epoch == 1 && start / 8 == before[i] / 8;
                seen[start] = true;
                last = before[i] = start;
            }
        }
        if (windows > 100) CHECK(in_order < windows / 5 && repeated < windows / 10);
    }
    options_free(&o);
}

// Each id of these shards is its own position. 1,140 of them leave 127 windows to train on.
#define ON_IDS \
    "--precision fp32 --vocab-size 1140 --length 0 --keep-every 1 --eval-windows 1 --windows shuffled "
enum { IDS = 1140, WINDOWS = 127 };

static void write_ids(const char *path, int last) {
    int32_t ids[IDS];
    for (int i = 0; i < IDS; i++) ids[i] = i < IDS - 1 ? i : last;
    write_shard(path, SHARD_16, ids, IDS);
}

typedef struct {
    bool seen[IDS];
    int drawn, distinct;  // among the first WINDOWS
} Epoch;

// Counts the windows of the step that follows a checkpoint's, and holds that to step `step` of the run's log.
static void see_step(Epoch *epoch, const char *dump_options, const char *run, int step) {
    succeeds("train_moe dump %s --out dump", dump_options);
    size_t count = 0;
    const double *inputs = read_tensor("dump", "inputs", &count);
    for (size_t i = 0; i < count && epoch->drawn < WINDOWS; i += 8, epoch->drawn++) {
        epoch->distinct += !epoch->seen[(int)inputs[i] / 8];
        epoch->seen[(int)inputs[i] / 8] = true;
    }
    const char *line = strstr(read_file(until_test_ends(format("%s" LOG, run)), NULL),
                              until_test_ends(format("{\"step\": %d, ", step)));
    CHECK_NEAR(number_after(line, "\"loss\": "), *read_tensor("dump", "loss", NULL), 1e-6);
}

static void see_steps(Epoch *epoch, const char *data, const char *run, int first, int last) {
    for (int step = first; step <= last; step++) {
        char *options =
            format("--data %s --checkpoint %s/weights-step-%06d.safetensors", data, run, step - 1);
        see_step(epoch, until_test_ends(options), run, step);
    }
}

static void an_epoch_survives_a_change_of_batch(void) {
    write_ids("ids.bin", 0);
    succeeds("train_moe --data ids.bin " MICRO " " ON_IDS "--batch 8 --steps 8 --out first");
    Epoch half = {0};
    see_step(&half, "--data ids.bin " MICRO " --vocab-size 1140 --windows shuffled --batch 8", "first", 1);
    see_steps(&half, "ids.bin", "first", 2, 8);
    static const int changes[][3] = {
        {2, 1, false}, {16, 1, false}, {3, 5, false}, {4, 1, true}};  // and --init
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        int rows = changes[i][0] * changes[i][1], from = changes[i][2] ? 0 : 8;
        int last = from + (int)ceil_div(WINDOWS - 64, rows);
        char *batch = until_test_ends(format("--batch %d --grad-accum %d", changes[i][0], changes[i][1]));
        succeeds("rm -rf run; %s " ON_IDS "%s --steps %d",
                 from ? "cp -r first run; train_moe --resume run"
                      : "train_moe --init first --data ids.bin --out run",
                 batch, last);
        Epoch epoch = half;
        see_step(&epoch, until_test_ends(format("--data ids.bin --checkpoint first %s", batch)), "run",
                 from + 1);
        see_steps(&epoch, "ids.bin", "run", from + 2, last);
        CHECK(epoch.distinct == WINDOWS);
    }

    // On other data, a whole epoch starts.
    write_ids("other.bin", 1);
    succeeds("train_moe --init first --data other.bin " ON_IDS "--batch 64 --steps 2 --out tuned");
    Epoch epoch = {0};
    see_step(&epoch, "--data other.bin --checkpoint first --batch 64", "tuned", 1);
    see_steps(&epoch, "other.bin", "tuned", 2, 2);
    CHECK(epoch.distinct == WINDOWS);
}

void recipe_tests(void) {
    RUN_IN_FOLDER(an_epoch_survives_a_change_of_batch);
    RUN_IN_FOLDER(a_recipe_brings_its_own_rates_and_warm_up);
    RUN_IN_FOLDER(a_shortened_run_decays_from_where_it_stood);
    RUN(no_change_of_steps_makes_the_rate_jump);
    RUN_IN_FOLDER(a_recipe_is_only_defaults);
    RUN(every_preset_has_widths_that_the_gpus_bf16_takes);
    RUN_IN_FOLDER(a_checkpoint_keeps_what_goes_with_its_weights);
    RUN(wsd_holds_its_rate_and_then_falls);
    RUN_IN_FOLDER(a_fast_run_extends_as_if_unbroken);
    RUN_IN_FOLDER(an_extended_cosine_ramps_up_however_it_is_stopped);
    RUN(an_epoch_of_shuffled_windows_takes_each_once);
}
