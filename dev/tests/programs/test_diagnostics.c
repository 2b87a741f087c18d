// What a run shows of itself: progress, the log, health warnings and bits per byte.

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/base/threads.h"
#include "moe/core/profile.h"
#include "moe/run/report.h"

static void progress_is_plain_lines_in_a_pipe(void) {
    Outcome got = succeeds(TRAIN_MICRO " --steps 5 --prompt 'Once upon' --out run");
    // 8,192 in embed and head, 16 in norm, and in each layer 1,120 and 384 an expert
    CHECK(contains(got.err, "13.5 k total, 12 k active|memory: |threads: 1|SIMD: "));
    CHECK(contains(got.err, "\nstep 1/5  loss 5.|\nstep 5/5|tokens/s| left|dropped 0.0%|load |▄"));
    CHECK(contains(got.err, "without OpenMP") == !HAS_OPENMP);
    CHECK(!strpbrk(got.err, "\033\r"));
    CHECK(contains(got.out, "\nOnce upon|run" SAVED "|run" LOG));
    CHECK_NEAR(number_after(got.out, "validation loss "),
               number_after(read_file("run" LOG, NULL), "\"val_loss\": "), 1e-4);

    got = succeeds(TRAIN_MICRO " --steps 1 --experts 1 --top-k 1 --out dense");
    CHECK(contains(got.err, "dense;") && !contains(got.err, "dropped"));
    CHECK(contains(read_file("dense" LOG, NULL), "\"layers\": []}"));
}

// What stays on a terminal that obeys "go up N lines and erase from there".
static const char *screen_after(const char *output) {
    char *screen = until_test_ends(allocate(strlen(output) + 1, 1)), *end = screen;
    for (; *output; output++) {
        char *code = NULL;
        long lines = strncmp(output, "\033[", 2) == 0 ? strtol(output + 2, &code, 10) : 0;
        if (lines > 0 && strncmp(code, "A\033[J", 4) == 0) {
            while (end > screen && (end[-1] != '\n' || lines-- > 0)) end--;
            output = code + 3;
        } else {
            *end++ = *output;
        }
    }
    *end = 0;
    return screen;
}

static void progress_is_redrawn_in_place_on_a_terminal(void) {
    Outcome got = on_terminal(TRAIN_MICRO " --steps 9 --eval-every 4 --length 0 --out run");
    CHECK(got.status == 0 && contains(got.out, "step 1/9"));
    const char *screen = screen_after(got.out);
    CHECK(occurrences(screen, "tokens/s") == 1 && occurrences(screen, "  layer ") == 2);
    CHECK(contains(screen, "from step 0 to 9|step 4  validation|step 8  validation|step 9/9|left|dropped|▄"));
    CHECK(!contains(got.out, "hides"));
    CHECK(occurrences(got.out, "\033[?7l") == occurrences(got.out, "\033[?7h"));  // wrapping is on again

    got = on_terminal(TRAIN_MICRO " --steps 2 --layers 30 --eval-batches 1 --length 0");
    CHECK(got.status == 0 && occurrences(screen_after(got.out), "  layer ") == 21);
    CHECK(contains(got.out, "the window hides 9 of 30 layers\033"));
    screen = screen_after(on_terminal(TRAIN_MICRO " --steps 2 --experts 64 --top-k 64 --length 0").out);
    CHECK(occurrences(screen, "the window hides 19 of 64 experts") == 1 &&
          occurrences(screen, "▄") == 2 * 45);
    CHECK(contains(screen, "\n  layer 1   aux  1.00  max   1.0x  ▄"));  // 35 columns and 45 bars fill the 80
    got = on_terminal("TERM=dumb " TRAIN_MICRO " --steps 2");
    CHECK(got.status == 0 && !strchr(got.out, '\033'));
}

// With no router weights, every token ties, and picks experts 0 and 1.
static void a_collapse_is_logged_and_reported(void) {
    succeeds(TRAIN_MICRO " --experts 8 --steps 1 --out collapsed");
    set_tensor("collapsed" SAVED, "param.layers.1.router", 0, (size_t)8 * 16, 0);
    Outcome got = succeeds(
        "train_moe --data text.txt --init collapsed --lr 0 --aux-weight 0 --steps 150 "
        "--capacity-factor 1.25 --length 0 --out run");
    CHECK(occurrences(got.err, "layer 1 has collapsed") == 1);
    CHECK(contains(got.err,
                   "step 100: layer 1 has collapsed: expert 0 takes 50%|6 dead experts of 8|"
                   "dropping 69%|Raise --aux-weight|██······ 4.0x"));
    const char *layer = strstr(read_file("run" LOG, NULL), "}, {");
    if (!CHECK(layer)) return;
    CHECK_NEAR(number_after(layer, "\"aux\": "), 1, 1e-6);
    CHECK(number_after(layer, "\"layer\": ") == 1 && number_after(layer, "\"max_over_even\": ") == 4);
    CHECK_NEAR(number_after(layer, "\"z\": "), log(8) * log(8), 1e-5);
    CHECK_NEAR(number_after(layer, "\"entropy\": "), log(8), 1e-5);
    CHECK(number_after(layer, "\"dropped\": ") == 0.6875 && number_after(layer, "\"unserved\": ") == 0.6875);
    CHECK(contains(layer, "\"load\": [16, 16, 0, 0, 0, 0, 0, 0]}]}\n"));
}

static void a_healthy_run_is_quiet_and_a_tight_one_is_not(void) {
    const char *command = TRAIN_MICRO " --steps 300 --aux-weight 0.02 --length 0";
    CHECK(!contains(succeeds("%s", command).err, "warning"));
    const char *err = succeeds("%s --capacity-factor 0.5", command).err;
    CHECK(contains(err, "warning: step 300: layer 0 keeps dropping|Raise --capacity-factor"));
    CHECK(!contains(err, "--aux-weight"));
}

// The warnings of 1,000 steps, on a layer that has this load and drop rate up to a step, and is then even.
static const char *warnings_for(const char *options, const double load[4], double dropped, int until) {
    Options o = parse_options(until_test_ends(format("--layers 1 --experts 4 --warmup 50 %s", options)));
    Health health = {0};
    RouterReport *layer = until_test_ends(allocate(1, sizeof(RouterReport)));
    char *said = NULL;
    size_t size = 0;
    FILE *out = open_string(&said, &size);
    for (int step = 1; step <= 1000; step++) {
        for (int e = 0; e < 4; e++) layer->load[e] = step <= until ? load[e] : 25;
        layer->dropped = step <= until ? dropped : 0;
        health_check(out, &health, &(Report){.layers = layer}, step, &o);
    }
    close_string(out);
    options_free(&o);
    test_context("%s: %s", options, said);
    return until_test_ends(said);
}

static void warnings_wait_out_the_early_spike(void) {
    static const double even[] = {25, 25, 25, 25}, starved[] = {33, 33, 32, 2}, collapsed[] = {0, 0, 50, 50};
    const char *bias = "--aux-weight 0 --bias-rate 0.001", *capped = "--capacity-factor 1.25";
    CHECK(!*warnings_for(capped, collapsed, 37, 250));
    CHECK(!*warnings_for(bias, collapsed, 0, 400));
    CHECK(!*warnings_for(capped, even, 4.9, 1000));
    CHECK(
        contains(warnings_for(capped, even, 6, 1000), "step 300|dropping 6%|--capacity-factor|--aux-weight"));
    CHECK(contains(warnings_for(bias, collapsed, 0, 1000), "step 600|collapsed: expert 2|raise --bias-rate"));
    CHECK(contains(warnings_for("--aux-weight 0", collapsed, 0, 100), "step 100|collapsed"));
    const char *said = warnings_for(capped, starved, 0, 1000);
    CHECK(contains(said, "has 1 dead expert of 4") && !contains(said, "collapsed"));
    CHECK(occurrences(said, "\n") == 1);
}

// With no head, every id is as likely as any other, so each target costs log2(vocabulary) bits.
static void bits_per_byte_count_the_targets_text(void) {
    enum { THE = 258, END = 259, IDS = 1 + 16 * 4 };
    int32_t ids[IDS];
    for (int i = 0; i < IDS; i++) ids[i] = (int32_t[]){THE, 'a', THE, END}[i % 4];
    succeeds("mkdir data");
    write_shard("data/ids.bin", SHARD_16, ids, IDS);
    write_shard("data/short.bin", SHARD_16, ids, 11);
    write_shard("bare.bin", SHARD_16, ids, IDS);
    write_tokenizer("data/tokenizer.safetensors", "*|th|he|the|</s>");
    const char *train = "train_moe " MICRO " --steps 2 --eval-every 1 --length 0";
    succeeds("%s --data data/ids.bin --val-data data/ids.bin --out flat", train);
    set_tensor("flat" SAVED, "param.head", 0, (size_t)260 * 16, 0);

    // A window of 8 and one of 2. The targets are a, the, </s>, the, a, the, </s>, the, a, the: 18 bytes.
    const char *out = succeeds("train_moe eval --checkpoint flat --data data/short.bin").out;
    CHECK_NEAR(number_after(out, "\"bits_per_byte\": "), 10 * log2(260) / 18, 1e-5);
    // Any 4 targets in a row have 7 bytes: 8.0224 * 4 / 7 = 4.5842.
    Outcome got =
        succeeds("%s --data data/ids.bin --val-data data/ids.bin --init flat --lr 0 --out run", train);
    CHECK_NEAR(number_after(read_file("run" LOG, NULL), "\"val_bits_per_byte\": "), 4 * log2(260) / 7, 1e-5);
    CHECK(contains(got.err, "step 1  loss 5.5607 (4.5842 bits per byte), NOT held out"));
    CHECK(contains(got.out, "\nloss 5.5607 (4.5842 bits per byte), NOT held out"));

    out = succeeds("%s --data text.txt --out bytes; train_moe eval --checkpoint bytes --data text.txt", train)
              .out;
    CHECK_NEAR(number_after(out, "\"bits_per_byte\": "), number_after(out, "\"loss\": ") / log(2), 1e-7);
    out = succeeds("%s --data bare.bin --val-data bare.bin --vocab-size 260 --out bare; cat bare" LOG
                   "; "
                   "train_moe eval --checkpoint bare --data bare.bin",
                   train)
              .out;
    CHECK(contains(out, "\nloss |val_loss|\"tokens\": 64}") && !contains(out, "bits"));
}

static void a_profile_covers_every_op_and_changes_no_weight(void) {
    succeeds(TRAIN_MICRO " --steps 3 --out plain");
    const char *err = succeeds(TRAIN_MICRO " --steps 3 --profile --out timed").err;
    CHECK(contains(err, "\nembedding|\nrmsnorm|\nlinear|\nrope|\nattention|\nrouter|\nexperts|\ncombine"));
    CHECK(contains(err, "\ncross-entropy|\ngradient norm|\nadamw|\nwhole step|100.0%|mean of 2 steps"));
    CHECK(same_bytes("plain/checkpoint.safetensors", "timed/checkpoint.safetensors"));
}

// The profile is made up: in a millisecond, the norm reads the 250,000 gradients that no product has summed.
static void the_norm_is_charged_only_for_the_gradients_that_it_reads(void) {
    Options o = parse_options("--preset tiny");
    Params params = params_list(&o);
    Profile profile = {.seconds[OP_GRAD_NORM][BACKWARD] = 1e-3,
                       .steps = 1,
                       .peak_bytes = 4e9,
                       .parameter_bytes = 4,
                       .presummed = params.total - 250000};
    int terminal = dup(STDERR_FILENO), table = creat("table", 0666);
    dup2(table, STDERR_FILENO);
    profile_print(&profile, &o);
    dup2(terminal, STDERR_FILENO);
    close(terminal);
    close(table);
    CHECK(contains(read_file("table", NULL), "gradient norm| 1.0 GB/s| 25%"));
    free(params.list);
    options_free(&o);
}

void diagnostic_tests(void) {
    RUN_IN_FOLDER(progress_is_plain_lines_in_a_pipe);
    RUN_IN_FOLDER(progress_is_redrawn_in_place_on_a_terminal);
    RUN_IN_FOLDER(a_collapse_is_logged_and_reported);
    RUN_IN_FOLDER(a_healthy_run_is_quiet_and_a_tight_one_is_not);
    RUN_IN_FOLDER(warnings_wait_out_the_early_spike);
    RUN_IN_FOLDER(bits_per_byte_count_the_targets_text);
    RUN_IN_FOLDER(a_profile_covers_every_op_and_changes_no_weight);
    RUN_IN_FOLDER(the_norm_is_charged_only_for_the_gradients_that_it_reads);
}
