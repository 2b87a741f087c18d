// The command line, and the commands that use a trained model: eval and sample.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/base/text.h"
#include "moe/core/option_table.h"

static void help_gives_every_option_with_its_range_and_default(void) {
    const char *help = succeeds("train_moe --help").out;
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (!spec->name) continue;
        test_context("--%s", spec->name);
        const char *row = strstr(help, until_test_ends(format("\n  --%s ", spec->name)));
        if (!CHECK(row)) continue;
        row = until_test_ends(format("%.*s\n", (int)strcspn(row + 1, "\n"), row + 1));
        if (spec->fallback && spec->type != FLAG)
            CHECK(strstr(row, until_test_ends(format(" (%s)\n", spec->fallback))));
        if (spec->type != INTEGER && spec->type != NUMBER) continue;
        const char *least = strchr(row, '='), *most = strstr(row, "..");
        CHECK(least && most && strtod(least + 1, NULL) == spec->min && strtod(most + 2, NULL) == spec->max);
    }
    CHECK(strcmp(succeeds("train_moe --version").out, "train_moe " MOE_VERSION "\n") == 0);
}

// These pages speak of no other program's options.
static void the_manual_names_only_real_options(void) {
    const char *help = succeeds("train_moe --help | tr '\\n' ' '").out;
    char *names =
        (char *)succeeds(
            "cd \"$PROJECT/docs\" && grep -oh -e '--[a-z][a-z0-9-]*' training.md model.md formats.md")
            .out;
    CHECK(occurrences(names, "\n") > 50);
    for (char *name; *(name = strsep(&names, "\n"));) {
        test_context("%s", name);
        CHECK(strstr(help, until_test_ends(format(" %s ", name))));
    }
}

static void wrong_command_lines_say_what_is_allowed(void) {
    static const char *const cases[][2] = {
        {"--expert 4", "unknown option --expert|--help"},
        {"--steps 10x", "--steps|whole number from 1|'10x'"},
        {"--steps 1.5", "--steps|'1.5'"},
        {"--steps ''", "--steps|''"},
        {"--steps 0", "--steps|from 1"},
        {"--steps 4294967297", "--steps|'4294967297'"},
        {"--seed 99999999999999999999", "--seed"},
        {"--lr 0,001", "--lr|'0,001'"},
        {"--lr nan", "--lr|'nan'"},
        {"--lr=-1", "--lr|from 0"},
        {"--lr --steps 3", "--lr needs a value"},
        {"--lr 1 2", "unexpected argument '2'"},
        {"--gate tanh", "--gate|softmax|sigmoid|'tanh'"},
        {"--heads 3", "--dim 16|--heads 3"},
        {"--heads 16", "--dim 16|even size"},
        {"--kv-heads 3", "--kv-heads 3|divide --heads 2"},
        {"--top-k 5", "--top-k 5|at most --experts 4"},
        {"--top-k 1 --renormalize yes", "--renormalize|--top-k 2"},
        {"--routing expert --bias-rate 0.1", "--bias-rate|--routing token"},
        {"--batch 65536 --seq-len 65536", "--batch|--grad-accum"},
        {"--data a '' b", "--data needs a path"},
        {"--layer 0", "--layer is not an option of train"},
        {"--resume a --init b", "--resume|--init"},
        {"--resume a --out b", "--resume|--out"},
        {"--prompt a --prompt-ids 1", "--prompt|not both"},
        {"--prompt-ids 1,256", "--prompt-ids|0 to 255|'256'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) refuses(2, cases[i][1], TRAIN_MICRO " %s", cases[i][0]);
    refuses(2, "--data", "train_moe");
    refuses(2, "unknown command 'trian'|eval", "train_moe trian");
    refuses(2, "--checkpoint", "train_moe sample");
    refuses(2, "--out", "train_moe dump --data text.txt");
    CHECK(!exists("runs"));
}

static void a_run_too_large_for_memory_never_starts(void) {
    refuses(1, "of memory|No --batch|--experts",
            TRAIN_MICRO " --layers 256 --dim 8192 --experts 1024 --expert-dim 8192 --out run");
    CHECK(!exists("run"));
}

static void an_option_beats_the_preset_in_any_order(void) {
    const char *shape = "--layers 1 --dim 16 --seq-len=4 --expert-dim 4 --steps 1 --eval-batches 1";
    succeeds("train_moe --data text.txt --preset fine %s --out a", shape);
    succeeds("train_moe train --data text.txt %s --preset fine --out b", shape);
    CHECK(same_bytes("a" SAVED, "b" SAVED));
    CHECK(strcmp(read_metadata("a" SAVED, "dim"), "16") == 0);
    CHECK(strcmp(read_metadata("a" SAVED, "experts"), "64") == 0);
}

static void init_takes_weights_and_options_but_not_progress(void) {
    succeeds(TRAIN_MICRO " --steps 5 --z-weight 0.25 --out a");
    succeeds("train_moe --data text.txt --init a --steps 2 --lr 0 --top-k 1 --out b");
    CHECK(same_tensors("a" SAVED, "b" SAVED, "param."));
    CHECK(strcmp(read_metadata("b" SAVED, "step"), "2") == 0);
    CHECK(strcmp(read_metadata("b" SAVED, "z-weight"), "0.25") == 0);
    CHECK(strcmp(read_metadata("b" SAVED, "top-k"), "1") == 0);

    set_tensor("a" SAVED, "adam_m.embed", 0, 16, 7);
    succeeds("train_moe --data text.txt --init a" SAVED " --steps 2 --lr 0 --top-k 1 --out c");
    CHECK(same_bytes("b" SAVED, "c" SAVED));

    succeeds("train_moe --data text.txt --init a --steps 1 --bias-rate 0.5 --out d");
    // The new bias starts at 0, and a step moves it by the rate, against the expert's share of the 32 picks.
    const double *bias = read_tensor("d" SAVED, "param.layers.0.router_bias", NULL);
    char *loads = strstr(read_file("d" LOG, NULL), "\"load\": [");
    int moved = 0;
    for (int e = 0; e < 4 && loads; e++) {
        long load = strtol(loads + strcspn(loads, "0123456789"), &loads, 10);
        CHECK(bias[e] == (load < 8 ? 0.5 : load > 8 ? -0.5 : 0));
        moved += bias[e] != 0;
    }
    CHECK(moved > 0);
    refuses(2, "--routing contradicts", "train_moe --data text.txt --init d --bias-rate 0 --routing expert");
    refuses(2, "--dim 32 contradicts|--dim 16", "train_moe --data text.txt --init a --dim 32");
    refuses(2, "--expert-type gelu contradicts", "train_moe --resume a --expert-type gelu");
}

static double eval_loss(const char *arguments, int tokens) {
    const char *out = succeeds("train_moe eval --checkpoint run %s", arguments).out;
    CHECK(number_after(out, "\"tokens\": ") == tokens);
    return number_after(out, "{\"loss\": ");
}

static void eval_scores_every_token_whatever_the_batch(void) {
    succeeds(TRAIN_MICRO " --steps 60 --lr 0.02 --capacity-factor 0.5 --eval-batches 999 --out run");
    succeeds("head -c 85 text.txt >all; head -c 81 all >windows; tail -c 5 all >rest");
    double loss = eval_loss("--data all --batch 1", 84);
    CHECK_NEAR(eval_loss("--data all --batch 3", 84), loss, 1e-5);
    CHECK_NEAR(eval_loss("--data all --batch 64", 84), loss, 1e-5);
    CHECK_NEAR((80 * eval_loss("--data windows", 80) + 4 * eval_loss("--data rest", 4)) / 84, loss, 1e-5);
    CHECK_NEAR(number_after(succeeds("train_moe_f64 eval --checkpoint run --data all").out, ": "), loss,
               1e-4);

    succeeds("tail -c 2000 text.txt | head -c 1993 >held_out");
    double logged = number_after(read_file("run" LOG, NULL), "\"val_loss\": ");
    CHECK_NEAR(eval_loss("--data held_out", 1992), logged, 1e-5);
#ifdef __linux__
    refuses(1, "standard output", "train_moe eval --checkpoint run --data all >/dev/full");
#endif
}

// With equal experts and gates that sum to 1, as after upcycling, the model is the same at any --top-k.
static void only_training_bans_a_lone_gate_of_one(void) {
    succeeds(TRAIN_MICRO " --steps 1 --length 0 --out run; head -c 85 text.txt >all");
    static const char *const weights[] = {"layers.0.up", "layers.0.down", "layers.1.up", "layers.1.down"};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        const char *name = until_test_ends(format("param.%s", weights[i]));
        size_t count = 0;
        read_tensor("run" SAVED, name, &count);
        set_tensor("run" SAVED, name, 0, count, 0.05);
    }
    double loss = eval_loss("--data all", 84);
    CHECK_NEAR(eval_loss("--data all --top-k 1", 84), loss, 1e-6);
    CHECK_NEAR(eval_loss("--data all --top-k 1 --renormalize yes", 84), loss, 1e-6);
    CHECK(fabs(eval_loss("--data all --top-k 1 --renormalize no", 84) - loss) > 1e-4);
    CHECK(
        contains(succeeds("train_moe --init run --data text.txt --top-k 1").err, "--renormalize is now off"));
}

static void an_option_that_does_nothing_is_named(void) {
    const char *options =
        "--steps 1 --length 0 --muon-momentum 0.5 --decay-share 0.3 --dense-dim 8 --in-std 0.1";
    CHECK(contains(succeeds(TRAIN_MICRO " %s --out a", options).err,
                   "--muon-momentum has no effect|--decay-share has no effect|--dense-dim has no effect"));
    CHECK(!contains(succeeds(TRAIN_MICRO " %s --recipe fast --dense-layers 1", options).err, "no effect"));
    CHECK(contains(succeeds("train_moe --init a --data text.txt --in-std 1").err, "--in-std has no effect"));
}

static const char *sample_text(const char *arguments) {
    return succeeds("train_moe sample --checkpoint run %s", arguments).out;
}

static void a_model_learns_its_text(void) {
    succeeds(TRAIN_MICRO " --steps 400 --lr 0.02 --batch 4 --length 0 --out run");
    const char *log = read_file("run" LOG, NULL);
    CHECK_NEAR(number_after(log, "\"loss\": "), 5.545, 0.1);         // log(256)
    CHECK(number_after(log, "{\"step\": 400, \"val_loss\": ") < 1);  // the letters' frequencies give 3
    CHECK(strcmp(sample_text("--prompt 'The rou' --length 4 --temperature 0"), "The router \n") == 0);
}

static void sampling_follows_its_options(void) {
    succeeds(TRAIN_MICRO " --steps 1 --out run");
    const char *drawn = sample_text("--length 40 --seed 5"),
               *greedy = sample_text("--length 40 --temperature 0");
    CHECK(strcmp(drawn, sample_text("--length 40 --seed 5 --prompt ''")) == 0);
    CHECK(strcmp(drawn, sample_text("--length 40 --seed 6")) != 0);
    CHECK(strcmp(greedy, drawn) != 0);
    CHECK(strcmp(greedy, sample_text("--length 40 --top-p 1e-9")) == 0);
    CHECK(strcmp(sample_text("--length 9 --prompt Hi"), sample_text("--length 9 --prompt-ids 72,105")) == 0);
    CHECK(strcmp(sample_text("--length 0 --prompt '--žluť 日本語'"), "--žluť 日本語\n") == 0);

    CHECK(contains(succeeds("train_moe sample --checkpoint run --top-k 3 --length 1").err,
                   "--top-k 3 changes the routing|--top-p"));

    const char *longer = sample_text("--length 9 --prompt 'past the context 12345678'");
    CHECK(strcmp(longer + strlen("past the context "), sample_text("--length 9 --prompt 12345678")) == 0);
}

static bool is_safe_for_a_terminal(const char *text) {
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        bool control = (*c < ' ' && *c != '\n' && *c != '\t') || *c == 0x7F || (*c == 0xC2 && c[1] < 0xA0);
        if (control) return false;
    }
    return is_utf8(text);
}

static void no_control_byte_or_padding_id_is_printed(void) {
    succeeds(TRAIN_MICRO " --layers 1 --seq-len 1 --steps 1 --vocab-size 257 --out run");
    const char *text = sample_text("--length 10000 --temperature 1");
    CHECK(is_safe_for_a_terminal(text));
    CHECK(contains(text, "\\x1b|\\x00|\\x07|\\xff"));
    CHECK(!strstr(text, "256 "));  // how an id with no bytes would print

    text = sample_text("--length 0 --prompt '\033[2J \xc2\x9b \xed\xa0\x80 a\r\nb\rc \xe2\x82'");
    CHECK(strcmp(text, "\\x1b[2J \\xc2\\x9b \\xed\\xa0\\x80 a\nb\\x0dc \\xe2\\x82\n") == 0);
    refuses(1, "no\\x1b[2Jfile", "train_moe --data 'no\033[2Jfile'");
    Outcome got = succeeds(TRAIN_MICRO " --steps 1 --out 'a\033[2Jb'");
    CHECK(is_safe_for_a_terminal(got.out) && is_safe_for_a_terminal(got.err));
}

void command_tests(void) {
    RUN_IN_FOLDER(help_gives_every_option_with_its_range_and_default);
    RUN_IN_FOLDER(the_manual_names_only_real_options);
    RUN_IN_FOLDER(wrong_command_lines_say_what_is_allowed);
    RUN_IN_FOLDER(only_training_bans_a_lone_gate_of_one);
    RUN_IN_FOLDER(an_option_that_does_nothing_is_named);
    RUN_IN_FOLDER(a_run_too_large_for_memory_never_starts);
    RUN_IN_FOLDER(an_option_beats_the_preset_in_any_order);
    RUN_IN_FOLDER(init_takes_weights_and_options_but_not_progress);
    RUN_IN_FOLDER(eval_scores_every_token_whatever_the_batch);
    RUN_IN_FOLDER(a_model_learns_its_text);
    RUN_IN_FOLDER(sampling_follows_its_options);
    RUN_IN_FOLDER(no_control_byte_or_padding_id_is_printed);
}
