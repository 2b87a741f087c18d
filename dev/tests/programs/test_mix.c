// Several sources: --mix, each source's loss, and the scope of the aux loss that goes with them.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/run/windows.h"

#define TRAIN_ON "train_moe " MICRO " --length 0 --data "

// Three sources with no byte in common. The second is a folder.
static void write_sources(void) {
    succeeds(
        "mkdir upper; tr -cd a-z < text.txt > lower.txt; head -c 900 lower.txt | tr a-z A-Z > upper/1.txt; "
        "tail -c 300 lower.txt | tr a-z A-Z > upper/2.txt; seq 100 160 | tr -cd 0-9 > digits.txt");
}
#define THREE "lower.txt upper digits.txt "

static int source_of(double byte) {
    return byte >= 'a' ? 0 : byte >= 'A' ? 1 : 2;
}

static const char *last_validation(const char *run) {
    return succeeds("grep val_loss %s" LOG " | tail -n 1", run).out;
}

static double loss_on(const char *json, const char *path) {
    return number_after(json, until_test_ends(format("{\"path\": \"%s\", \"loss\": ", path)));
}

static void a_step_has_the_shares_and_no_window_spans_two_sources(void) {
    write_sources();
    for (int order = 0; order < count_choices("windows"); order++) {
        succeeds("train_moe dump " MICRO " --batch 100 --grad-accum 4 --data " THREE
                 "--mix 0.1,0.3,0.6 --windows %s --out dump",
                 choice("windows", order).text);
        const double *inputs = read_tensor("dump", "inputs", NULL),
                     *targets = read_tensor("dump", "targets", NULL);
        int rows[3] = {0};
        for (int row = 0; row < 400; row++, inputs += 8, targets += 8) {
            rows[source_of(*inputs)]++;
            for (int t = 0; t < 8; t++) CHECK(source_of(targets[t]) == source_of(*inputs));
        }
        CHECK(rows[0] == 40 && rows[1] == 120 && rows[2] == 240);
    }
}

// Whatever the weights, the sizes and the batches, each source's windows come once in each of its epochs.
static void each_source_is_shuffled_by_itself(void) {
    enum { SOURCES = 3, T = 4, MOST_WINDOWS = 20, DRAWS = 300 };
    for (int trial = 0; trial < 30; trial++) {
        DataFile files[SOURCES] = {0};
        int weights[SOURCES] = {random_int(0, 9), random_int(1, 9), random_int(0, 9)};
        for (int i = 0; i < SOURCES; i++) {
            files[i] = (DataFile){.source = i, .count = random_int(2 * T, (MOST_WINDOWS + 1) * T)};
        }
        char line[100];
        snprintf(line, sizeof line, "--windows shuffled --seq-len %d --mix %d,%d,%d", T, weights[0],
                 weights[1], weights[2]);
        test_context("%s", line);
        Options o = parse_options(line);
        Mix mix = mix_open(&o, &(Data){.files = files, .file_count = SOURCES}, SOURCES);
        size_t starts[SOURCES][DRAWS], drawn[SOURCES] = {0};
        for (uint64_t n = 0, batch = random_int(1, 7); n < DRAWS; n++) {
            size_t start = window_start(&o, 0, &mix, (Drawn){.windows = n - n % batch}, n % batch), i = 0;
            while (i + 1 < SOURCES && start >= files[i].count) start -= files[i++].count;
            CHECK(start + T < files[i].count);
            for (size_t j = drawn[i] - drawn[i] % (files[i].count / T - 1); j < drawn[i]; j++) {
                CHECK(start + T <= starts[i][j] || starts[i][j] + T <= start);
            }
            starts[i][drawn[i]++] = start;
        }
        for (int i = 0; i < SOURCES; i++) {
            double share = (double)weights[i] / (weights[0] + weights[1] + weights[2]);
            CHECK_NEAR((double)drawn[i], DRAWS * share, weights[i] ? 1.5 : 0);
        }
        free(mix.sources);
        options_free(&o);
    }
}

// The rate is constant, so that the run is the same however long it was first meant to be.
static void a_resumed_mix_gives_the_same_bytes(void) {
    write_sources();
    const char *const more[] = {"--windows shuffled --aux-scope step",
                                "--aux-scope sequence --val-data upper text.txt"};
    for (size_t i = 0; i < COUNT_OF(more); i++) {
        const char *train =
            TRAIN_ON THREE "--mix 1,0,2 --warmup 0 --final-lr 1 --aux-weight 1 --eval-every 3";
        succeeds("rm -rf whole parts; %s %s --steps 6 --out whole && %s %s --steps 3 --out parts", train,
                 more[i], train, more[i]);
        succeeds("cd upper && train_moe --resume ../parts --steps 6 --length 0");
        CHECK(same_tensors("whole" SAVED, "parts" SAVED, ""));
        CHECK(contains(last_validation("whole"), "\"path\": \"upper\""));
        CHECK(strcmp(last_validation("whole"), last_validation("parts")) == 0);
    }
}

static void another_seed_starts_new_epochs(void) {
    write_sources();
    succeeds(TRAIN_ON THREE "--mix 1,1,2 --windows shuffled --steps 1 --out run");
    succeeds("train_moe --resume run --steps 2 --mix 25,25,50");
    CHECK(strcmp(read_metadata("run" SAVED, "windows_drawn"), "4") == 0);
    succeeds("train_moe --resume run --steps 3 --mix 2,1,1 --seed 2");
    CHECK(strtoull(read_metadata("run" SAVED, "windows_drawn"), NULL, 10) == (1ULL << 40) + 2);
    refuses(2, "the checkpoint's --mix 2,1,1 has 3 weights|1 path", "train_moe --resume run --data text.txt");
    succeeds("train_moe --init run --data text.txt --steps 1 --out tuned");
}

// Each id of these shards is its own position. A step has 12 windows, and 6 steps take 40% of each
// source's 90.
static void other_weights_go_on_from_each_sources_place(void) {
    enum { EACH = 728 };
    int32_t ids[2 * EACH + 9];
    for (int i = 0; i < 2 * EACH + 9; i++) ids[i] = i;
    write_shard("a.bin", SHARD_16, ids, EACH);
    write_shard("b.bin", SHARD_16, ids + EACH, EACH);
    write_shard("other.bin", SHARD_16, ids + 2 * (size_t)EACH, 9);
    const char *data = "--data a.bin b.bin --val-data other.bin";
    const char *dump = "train_moe dump %s --mix %s --checkpoint run --out dump";
    succeeds("train_moe " MICRO
             " %s --mix 1,1 --vocab-size 1465 --batch 12 --windows shuffled --steps 1 --length 0 --out run",
             data);
    bool seen[2 * EACH] = {0};
    for (int step = 2; step <= 12; step++) {
        const char *mix = step <= 6 ? "1,1" : step <= 10 ? "2,1" : "1,3";
        succeeds(dump, data, mix);
        const double *inputs = read_tensor("dump", "inputs", NULL);
        for (int i = 0; i < 12 * 8; i++) {
            CHECK(!seen[(int)inputs[i]]);
            seen[(int)inputs[i]] = true;
        }
        succeeds("train_moe --resume run --length 0 --steps %d --mix %s", step, mix);
    }
}

static void weights_follow_their_paths(void) {
    write_sources();
    succeeds(TRAIN_ON THREE "--mix 1,2,5 --steps 1 --out run");
    succeeds("train_moe --resume run --steps 2 --data digits.txt ./lower.txt upper/");
    CHECK(strcmp(read_metadata("run" SAVED, "mix"), "5,1,2") == 0);
    refuses(2, "is for other paths|give --mix",
            "train_moe --resume run --steps 3 --data text.txt digits.txt upper");
}

static void a_source_with_no_validation_files_has_a_loss_too(void) {
    write_text("wiki/train.txt", random_letters(900));
    write_text("wiki/val.txt", random_letters(300));
    CHECK(contains(succeeds(TRAIN_ON "text.txt wiki --mix 1,1 --steps 1 --out run").err,
                   "18900 tokens to train on, 2300 held out"));
    const char *first = last_validation("run");
    CHECK(loss_on(first, "wiki") > 5 && loss_on(first, "text.txt") > 5);
    succeeds("train_moe --resume run --steps 2 --lr 0");
    CHECK(strcmp(strstr(first, "sources"), strstr(last_validation("run"), "sources")) == 0);
}

static void a_dump_has_the_next_steps_gradient_under_the_steps_scope(void) {
    succeeds(TRAIN_ON "text.txt --aux-scope step --aux-weight 1 --precision fp32 --steps 3 --out run");
    succeeds(
        "train_moe dump --checkpoint run --data text.txt --out dump && train_moe --resume run --steps 4");
    TensorFile file = tensors_open("dump");
    double squares = 0;
    for (const Tensor *t = file.tensors; t < file.tensors + file.tensor_count; t++) {
        const double *values = read_tensor("dump", t->name, NULL);
        for (size_t i = 0; i < shape_size(t->shape) && strncmp(t->name, "grad.", 5) == 0; i++)
            squares += values[i] * values[i];
    }
    tensors_close(&file);
    const char *line = strstr(read_file("run" LOG, NULL), "{\"step\": 4");
    CHECK_NEAR(sqrt(squares), number_after(line, "\"grad_norm\": "), 1e-4);
}

static void wrong_weights_are_refused(void) {
    write_sources();
    const char *const wrong[] = {"", "1,,1", "1,1,", "1,-1,1", "1,nan,1", "inf,1,1", "1:1:1", "60%,30%,10%"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        refuses(2, "--mix must be numbers|6,3,1", TRAIN_ON THREE "--mix '%s'", wrong[i]);
    }
    refuses(2, "needs a weight above 0", TRAIN_ON THREE "--mix 0,0,0");
    refuses(2, "has 2 weights|3 paths", TRAIN_ON THREE "--mix 1,1");
    refuses(1, "path 3 of --data has 164 tokens", TRAIN_ON THREE "--mix 1,1,1 --seq-len 164");
    refuses(1, "path 2 of --data has 0 tokens", TRAIN_ON "lower.txt lower.txt --mix 1,1");
    CHECK(!exists("runs"));
}

static void each_source_has_the_loss_that_it_has_alone(void) {
    write_sources();
    const char *const paths[] = {"lower.txt", "upper", "digits.txt"};
    succeeds(TRAIN_ON THREE "--steps 5 --eval-windows 30 --out run");
    const char *all = succeeds("train_moe eval --checkpoint run --data " THREE).out;
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        const char *alone = succeeds("train_moe eval --checkpoint run --data %s", paths[i]).out;
        CHECK(!contains(alone, "sources") && loss_on(all, paths[i]) == number_after(alone, "\"loss\": "));
        succeeds("rm -rf one; train_moe --init run --lr 0 --steps 1 --eval-windows 10 --out one --data %s",
                 paths[i]);
        CHECK(loss_on(last_validation("run"), paths[i]) ==
              number_after(last_validation("one"), "val_loss\": "));
    }
}

static void one_held_out_text_has_one_loss(void) {
    succeeds("mkdir -p W/train W/val; cp text.txt W/train; tail -c 900 text.txt | tr a-z A-Z > W/val/b.txt");
    succeeds(TRAIN_ON "W/* --steps 2 --eval-windows 10 --out run");
    CHECK(loss_on(last_validation("run"), "W/val") == number_after(last_validation("run"), "val_loss\": "));
    CHECK(contains(last_validation("run"), "{\"path\": \"W/train\", \"loss\": null}"));
}

static void odd_sources_are_scored_or_null(void) {
    succeeds("head -c 30 text.txt > 'a\"b.txt'; : > empty.txt; " TRAIN_ON
             "'a\"b.txt' text.txt empty.txt --steps 1 --out run");
    CHECK(loss_on(last_validation("run"), "a\\\"b.txt") > 1);  // its tenth is shorter than a window
    CHECK(contains(last_validation("run"), "{\"path\": \"empty.txt\", \"loss\": null}]}"));
    succeeds("for i in $(seq 10 42); do echo $i is a text > $i.txt; done");
    CHECK(occurrences(succeeds("train_moe eval --checkpoint run --data [1-3]?.txt 4[01].txt").out, "path") ==
          32);
    CHECK(!contains(succeeds("train_moe eval --checkpoint run --data ??.txt").out, "sources"));
}

static void the_steps_scope_ignores_how_a_step_is_split(void) {
    const char *train =
        "train_moe_f64 --data text.txt " MICRO " --length 0 --steps 4 --aux-weight 1 --aux-scope";
    for (int i = 0; i < count_choices("aux-scope"); i++) {
        Choice scope = choice("aux-scope", i);
        succeeds("rm -rf a b; %s %s --batch 6 --out a && %s %s --grad-accum 3 --out b", train, scope.text,
                 train, scope.text);
        size_t count = 0;
        const double *a = read_tensor("a" SAVED, "param.layers.0.router", &count);
        const double *b = read_tensor("b" SAVED, "param.layers.0.router", NULL);
        double most = 0;
        for (size_t j = 0; j < count; j++) most = fmax(most, fabs(a[j] - b[j]));
        CHECK(i == PER_MICRO_BATCH ? most > 1e-5 : most < 1e-8);
    }
    set_tensor("a" SAVED, "last_shares", 1, 1, NAN);
    refuses(1, "element 1 of last_shares", "train_moe --resume a --steps 5");
}

void mix_tests(void) {
    RUN_IN_FOLDER(a_step_has_the_shares_and_no_window_spans_two_sources);
    RUN(each_source_is_shuffled_by_itself);
    RUN_IN_FOLDER(a_resumed_mix_gives_the_same_bytes);
    RUN_IN_FOLDER(another_seed_starts_new_epochs);
    RUN_IN_FOLDER(other_weights_go_on_from_each_sources_place);
    RUN_IN_FOLDER(weights_follow_their_paths);
    RUN_IN_FOLDER(a_source_with_no_validation_files_has_a_loss_too);
    RUN_IN_FOLDER(a_dump_has_the_next_steps_gradient_under_the_steps_scope);
    RUN_IN_FOLDER(wrong_weights_are_refused);
    RUN_IN_FOLDER(each_source_has_the_loss_that_it_has_alone);
    RUN_IN_FOLDER(one_held_out_text_has_one_loss);
    RUN_IN_FOLDER(odd_sources_are_scored_or_null);
    RUN_IN_FOLDER(the_steps_scope_ignores_how_a_step_is_split);
}
