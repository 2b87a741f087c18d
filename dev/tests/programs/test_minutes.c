// --induction-init, --train-bpe and --minutes. Nothing here depends on how fast the machine is.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/core/family.h"
#include "moe/files/tokenizer.h"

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

// ----------------------------------------------------------------------------------------------------------

static void the_commonest_pair_merges_first(void) {
    const char *text = "low low low<|endoftext|>lower\xff aaaa", *tokens[] = {"lo", "low", "aa", " low"};
    Tokenizer t = bpe_learn((Slice){text, strlen(text)}, 261);
    CHECK(t.count == 261);
    for (int i = 0; i < 4; i++) {
        Slice token = token_text(&t, 256 + i);
        CHECK(token.size == strlen(tokens[i]) && memcmp(token.at, tokens[i], token.size) == 0);
    }
    Tokens ids = tokenizer_encode(&t, " lows<|endoftext|>", 18, "text");
    CHECK(ids.count == 3 && ids.ids[0] == 259 && ids.ids[1] == 's' && ids.ids[2] == 260);
    free(ids.ids);
    tokenizer_free(&t);

    t = bpe_learn((Slice){"abc", 3}, 1000);  // which runs out of pairs
    CHECK(t.count == 259);
    tokenizer_free(&t);
}

static void a_learnt_bpe_serves_every_command(void) {
    const char *train = TRAIN_MICRO " --train-bpe 300 --warmup 4 --length 0";
    CHECK(contains(succeeds("%s --steps 4 --out whole", train).err, "vocabulary 300"));
    succeeds("%s --steps 2 --out half && train_moe --resume half --steps 4 --length 0", train);
    CHECK(same_tensors("half" SAVED, "whole" SAVED, ""));
    double tokens =
        number_after(succeeds("train_moe eval --checkpoint whole --data text.txt").out, "\"tokens\": ");
    CHECK(tokens > 2000 && tokens < 12000);
    CHECK(contains(succeeds("train_moe sample --checkpoint whole --prompt 'the é'").out, "the é"));
    succeeds("train_moe inspect --checkpoint whole --data text.txt");

    succeeds(
        "(printf '\\357\\273\\277'; awk '{ printf \"%%s\\r\\n\", $0 }' text.txt) > windows.txt; awk 1 "
        "text.txt > unix.txt");
    for (const char **name = (const char *[]){"windows", "unix", NULL}; *name; name++) {
        succeeds("train_moe --data %s.txt " MICRO " --train-bpe 300 --steps 1 --out %s", *name, *name);
    }
    CHECK(same_tensors("windows" SAVED, "unix" SAVED, ""));

    refuses(2, "--train-bpe must be over 256", TRAIN_MICRO " --train-bpe 256");
    refuses(2, "--vocab-size|--train-bpe", TRAIN_MICRO " --train-bpe 400 --vocab-size 300");
    refuses(2, "--train-bpe is for a new model", "train_moe --data text.txt --init whole --train-bpe 300");
    write_shard("ids.bin", SHARD_16, random_ids(1000, 50), 1000);
    refuses(2, "--train-bpe needs text|ids.bin", "train_moe --data ids.bin --train-bpe 300 " MICRO);
}

static void a_bpe_learns_nothing_from_held_out_text(void) {
    succeeds(
        "yes ' QQQQ' | head -c 1500 > q.txt; cat q.txt text.txt > first.txt; cat text.txt q.txt > last.txt");
    static const char *const data[] = {"first.txt", "last.txt", "text.txt --val-data q.txt"};
    for (int i = 0; i < 3; i++) {
        succeeds("train_moe --data %s " MICRO " --train-bpe 400 --steps 1 --out %d", data[i], i);
        CHECK((shell("grep -q QQQQ %d" SAVED, i).status == 0) == (i == 0));
    }
}

static void text_that_is_not_utf8_stays_on_bytes(void) {
    succeeds("(cat text.txt; printf 'caf\\351') > latin.txt");
    Outcome got = succeeds("train_moe --data latin.txt " MICRO " --train-bpe 300 --steps 1");
    CHECK(contains(got.err, "latin.txt is not UTF-8 at byte 20003|vocabulary 256"));
    CHECK(contains(succeeds("train_moe --data latin.txt --minutes 0.001").err, "not UTF-8|vocabulary 256"));
}

// ----------------------------------------------------------------------------------------------------------

static const char *chosen(Outcome got) {
    const char *line = strstr(got.err, "chose  ");
    return CHECK(line) ? until_test_ends(format("%.*s ", (int)strcspn(line + 7, "\n"), line + 7)) : "";
}

static void the_chosen_options_repeat_the_run(void) {
    static const char *const given[] = {
        "",
        "--experts 1 --seq-len 24 --lr 0.002 --train-bpe 0",
        "--top-k 12 --shared-experts 1 --tie-embeddings --eval-batches 2 --eval-span 48",
        "--optimizer adamw --qk-norm no --vocab-size 300 --steps 2 --grad-accum 2",
        MICRO,
        "--init start",
    };
    succeeds(TRAIN_MICRO " --steps 1 --out start");
    for (size_t i = 0; i < COUNT_OF(given); i++) {
        const char *options =
            chosen(succeeds("train_moe --data text.txt %s --minutes 0.002 --out timed", given[i]));
        succeeds("train_moe --data text.txt %s %s --out again", given[i], options);
        CHECK(same_bytes("timed" SAVED, "again" SAVED));
        char *words = until_test_ends(format("%s", given[i]));
        for (char *word; (word = strsep(&words, " "));) {
            if (word[0] == '-') CHECK(!strstr(options, until_test_ends(format("%s ", word))));
        }
        CHECK(i < 4 ? contains(options, "--dim|--batch") : occurrences(options, "--") == 1);
        CHECK(contains(options, "--train-bpe") == (i == 0 || i == 2 || i == 3));
        succeeds("rm -r timed again");
    }
    refuses(2, "--minutes|--init", "train_moe --resume start --minutes 1");
    refuses(2, "--minutes must be a number", TRAIN_MICRO " --minutes 0");
}

// Sixty seconds would be thousands of steps on any machine.
static void a_short_text_ends_the_run_early(void) {
    Outcome got = succeeds("head -c 1000 text.txt > short.txt; train_moe --data short.txt --minutes 1");
    CHECK(contains(got.err, "More text would help"));
    CHECK_NEAR(number_after(got.err, "the run makes "), MOST_PASSES, 0.5);
}

static void the_family_grows_smoothly_and_suits_a_gpu(void) {
    for (int is_gpu = 0; is_gpu < 2; is_gpu++) {
        double last_active = 0;
        for (int power = 32; power < 68; power++) {
            double flops = exp2(power);
            test_context("%g FLOPs on a %s", flops, is_gpu ? "GPU" : "CPU");
            Options given = options_defaults();
            Options o = family_choose(&given, (Budget){flops, 1e13, 1e9, true, is_gpu, .ranks = 1});
            Params params = params_list(&o);
            double active = (double)params.active, tokens = flops / flops_per_token(&o);
            CHECK(o.experts > o.top_k && o.induction_init && o.optimizer == MUON);
            CHECK(active >= last_active && (!last_active || active < 4 * last_active));
            if (flops > 1e13) CHECK(tokens > 2 * active && tokens < 40 * active);
            if (flops > 1e13) CHECK(tokens / o.batch / o.seq_len > 500);
            if (is_gpu) CHECK(o.dim % 64 == 0 && o.expert_dim % 64 == 0 && o.head_size == 64);
            last_active = active;
            free(params.list);
        }
    }
}

static void int8_is_chosen_only_where_it_pays(void) {
    static const struct {
        double flops, text;
        bool has_int8, chosen;
    } cases[] = {{1e13, 1e9, true, true},
                 {1e13, 1e9, false, false},
                 {1e13, 1e5, true, false},
                 {1e17, 1e12, true, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Options given = options_defaults();
        Budget budget = {cases[i].flops, cases[i].text, cases[i].text / 9,
                         true,           .ranks = 1,    .has_int8 = cases[i].has_int8};
        CHECK((family_choose(&given, budget).precision == INT8) == cases[i].chosen);
    }
}

void minutes_tests(void) {
    RUN_IN_FOLDER(the_induction_circuit_copies_before_any_training);
    RUN_IN_FOLDER(the_circuit_fits_any_shape_in_any_portions);
    RUN(the_commonest_pair_merges_first);
    RUN_IN_FOLDER(a_learnt_bpe_serves_every_command);
    RUN_IN_FOLDER(a_bpe_learns_nothing_from_held_out_text);
    RUN_IN_FOLDER(text_that_is_not_utf8_stays_on_bytes);
    RUN_IN_FOLDER(the_chosen_options_repeat_the_run);
    RUN_IN_FOLDER(a_short_text_ends_the_run_early);
    RUN(the_family_grows_smoothly_and_suits_a_gpu);
    RUN(int8_is_chosen_only_where_it_pays);
}
