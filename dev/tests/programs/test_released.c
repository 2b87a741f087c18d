// What a released program stored must open whole, and resume. format1/ was written by version 0.1.0
// (3def977):
//
//     shards/                 data/prepare.py text.txt --train-bpe 270 --val-fraction 0.3
//     bytes/, tokens/         five steps on text.txt, and on all of shards/
//     *.resumed.jsonl         their logs after that program had resumed them to step 10
//
// format2/ was written by commit 9b810fb, and has runs of five steps with their *.resumed.jsonl:
//
//     sources/                --data big.txt mine.txt, which held out the last tenth of the two together
//     nested/                 --data D/train D/val --windows shuffled, which did the same
//     fast/                   --data D --recipe fast, started by --init with a larger batch, and extended
//
// format2b/ was written by version 0.3.0 (0ab118f), in the same way:
//
//     mix/                    --data books mine.txt --mix 1,2 --windows shuffled. Both books end alike
//     bos/                    --data mine.txt books/a.txt for a model with a BOS, which mine.txt spells out
//     too
//
// Never write these files again with a later program.

#include <string.h>
#include <unistd.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"

// A checkpoint names its data by absolute paths, so those are pointed at the copy.
static void copy_run(const char *version, const char *name, int data_files) {
    succeeds("rm -rf run; cp -r \"$PROJECT\"/dev/tests/programs/format%s/* . && cp -r %s run", version, name);
    const char *written_in = until_test_ends(format("/tmp/format%s", version));
    for (int i = 0; i < data_files; i++) {
        edit_header("run" SAVED, "run" SAVED, written_in, until_test_ends(getcwd(NULL, 0)));
    }
}

// Another instruction set rounds differently, so the numbers are near and not equal.
static const char *check_resumes_as_released(const char *name, const char *options) {
    const char *err = succeeds("train_moe --resume run --steps 10 %s", options).err;
    const char *got = read_file("run" LOG, NULL);
    const char *want = read_file(until_test_ends(format("%s.resumed.jsonl", name)), NULL);
    static const char *const keys[] = {"\"loss\": ", "\"lr\": ", "\"grad_norm\": ", "\"val_loss\": "};
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        if (!CHECK(occurrences(got, keys[k]) == occurrences(want, keys[k]))) continue;
        for (const char *a = got, *b = want; (a = strstr(a, keys[k])) && (b = strstr(b, keys[k])); a++, b++) {
            CHECK_NEAR(number_after(a, keys[k]) / number_after(b, keys[k]), 1, 1e-4);
        }
    }
    CHECK(strcmp(read_metadata("run" SAVED, "format_version"), "2") == 0);
    return err;
}

static void a_released_byte_run_resumes(void) {
    copy_run("1", "bytes", 1);
    check_resumes_as_released("bytes", "");
    CHECK(strcmp(read_metadata("run" SAVED, "save-every"), "200") == 0);
    succeeds("train_moe --init bytes --data text.txt --lr 0 --steps 1 --out tuned");
    CHECK(same_tensors("bytes" SAVED, "tuned" SAVED, "param.layers.0.up"));
}

static void a_released_token_run_resumes_and_reads_text(void) {
    copy_run("1", "tokens", 2);
    CHECK(contains(check_resumes_as_released("tokens", ""), " held out, vocabulary"));
    CHECK(same_tensors("tokens" SAVED, "run" SAVED, "tokenizer."));
    CHECK(contains(succeeds("train_moe --resume run --steps 11 --data shards").err,
                   "validation: shards/val_000000.bin|not held out"));

    // The shards are the text's ids, after one separator.
    size_t train = 0, val = 0;
    read_file("shards/train_000000.bin", &train);
    read_file("shards/val_000000.bin", &val);
    size_t ids = (train - 1024) / 2 + (val - 1024) / 2 - 1;
    const char *out = succeeds("train_moe eval --checkpoint tokens --data text.txt").out;
    CHECK(number_after(out, "\"tokens\": ") == ids - 1);
}

static void format_2_resumes_on_its_own_text_and_batches(void) {
    static const char *const runs[][2] = {{"sources", ""},
                                          {"sources", "--data big.txt mine.txt"},
                                          {"nested", ""},
                                          {"fast", ""},
                                          {"fast", "--data D"}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        copy_run("2", runs[i][0], 2);
        check_resumes_as_released(runs[i][0], runs[i][1]);
    }
    // Its 20 batches of validation were 40 windows, and 8 steps had drawn 32.
    copy_run("2", "fast", 2);
    succeeds("train_moe --resume run --steps 6 --batch 3");
    CHECK(strcmp(read_metadata("run" SAVED, "eval-windows"), "40") == 0);
    CHECK(strcmp(read_metadata("run" SAVED, "windows_drawn"), "38") == 0);
}

static void version_3_resumes_on_its_own_text_and_batches(void) {
    static const char *const runs[][2] = {
        {"mix", ""}, {"mix", "--data books/* mine.txt"}, {"bos", ""}, {"bos", "--data mine.txt books/a.txt"}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        bool is_mix = i < 2;
        copy_run("2b", runs[i][0], is_mix ? 5 : 4);
        CHECK(contains(check_resumes_as_released(runs[i][0], runs[i][1]), "not held out") == is_mix);
        CHECK(contains(read_file("run" LOG, NULL), "\"held_out\": false") == is_mix);
        const char *before = succeeds("train_moe describe --resume run | grep -o '\"validation.*\"}'").out;
        CHECK(contains(succeeds("train_moe --resume run --steps 11 >&2; train_moe describe --resume run").out,
                       strtok((char *)before, "\n")));
    }
    const char *once =
        succeeds("tail -c +4 mine.txt >bare.txt; train_moe eval --checkpoint bos --data bare.txt").out;
    CHECK(strcmp(once, succeeds("train_moe eval --checkpoint bos --data mine.txt").out) == 0);
}

// It trained on most of D/val, which the names would now hold out.
static void a_released_run_that_leaked_says_so_on_new_terms(void) {
    static const char *const ways[] = {"--resume run --steps 6", "--init run --steps 1"};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        copy_run("2", "nested", 2);
        CHECK(contains(succeeds("train_moe %s --data D", ways[i]).err, "validation: D/val|is not held out"));
    }
    CHECK(contains(succeeds("mv D E; train_moe --init run --steps 1 --data E").err, "has moved or changed"));
}

void released_tests(void) {
    RUN_IN_FOLDER(format_2_resumes_on_its_own_text_and_batches);
    RUN_IN_FOLDER(version_3_resumes_on_its_own_text_and_batches);
    RUN_IN_FOLDER(a_released_run_that_leaked_says_so_on_new_terms);
    RUN_IN_FOLDER(a_released_byte_run_resumes);
    RUN_IN_FOLDER(a_released_token_run_resumes_and_reads_text);
}
