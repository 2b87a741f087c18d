// Text and token files: their formats, finding them, and refusing bad ones.

#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"

#define TRAIN_ON "train_moe " MICRO " --steps 3 --eval-batches 1 --data "

// As numpy.save writes it. Each id takes as many bytes as the type's last digit says.
static void write_npy(const char *path, const char *type, const char *shape, const int32_t *ids,
                      size_t count) {
    char *bytes = NULL,
         *header = format("{'descr': '%s', 'fortran_order': False, 'shape': %s, }", type, shape);
    size_t size = 0;
    FILE *out = open_string(&bytes, &size);
    fprintf(out, "\x93NUMPY\1%c%c%c%-117s\n", 0, 118, 0, header);
    for (size_t i = 0; i < count; i++) fwrite(&(int64_t){ids[i]}, type[2] - '0', 1, out);
    close_string(out);
    write_file(path, bytes, size);
    free(bytes);
    free(header);
}

static void the_same_tokens_in_any_form_give_the_same_weights(void) {
    enum { COUNT = 200, CUT = 77 };
    const char *text = succeeds("head -c %d text.txt | tee short.txt", COUNT).out;
    int32_t ids[COUNT];
    for (int i = 0; i < COUNT; i++) ids[i] = (unsigned char)text[i];
    succeeds("mkdir -p shards parts/z; echo notes >shards/README; echo hidden >parts/.hidden; : >parts/m");
    write_file("parts/a", text, CUT);
    write_file("parts/z/b", text + CUT, COUNT - CUT);
    write_text("other.txt", random_letters(50));
    write_shard("other.bin", SHARD_16, random_ids(50, 256), 50);
    write_shard("bare.bin", BARE_IDS, ids, COUNT);
    write_shard("16.bin", SHARD_16, ids, COUNT);
    write_shard("[32].bin", SHARD_32, ids, COUNT);
    write_shard("shards/0.bin", SHARD_16, ids, CUT);
    write_shard("shards/1.bin", SHARD_32, ids + CUT, COUNT - CUT);
    write_npy("u2.npy", "<u2", "(200,)", ids, COUNT);
    write_npy("i4.npy", "<i4", "(200,)", ids, COUNT);
    write_npy("renamed.bin", "<u4", "(200,)", ids, COUNT);

    succeeds(TRAIN_ON "short.txt --batch 16 --val-data other.txt --out text");
    static const char *const forms[] = {
        "bare.bin",  "16.bin", "'[32].bin'", "shards",      "'shards/*.bin'",          "parts/",
        "'parts/*'", "u2.npy", "i4.npy",     "renamed.bin", "parts/m --data short.txt"};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        succeeds("rm -rf run; " TRAIN_ON "%s --batch 16 --vocab-size 256 --out run --val-data other.%s",
                 forms[i], strstr(forms[i], "parts") ? "txt" : "bin");
        CHECK(same_tensors("text" SAVED, "run" SAVED, ""));
    }
    const char *err = succeeds(TRAIN_ON "shards --val-data shards/1.bin --vocab-size 256").err;
    CHECK(contains(err, "77 tokens to train on, 123 held out"));
}

static void text_is_bytes_in_any_script(void) {
    static const char line[] = "\xef\xbb\xbfΓειά 世界\r\ncaf\xe9\r";
    write_file("odd.txt", line, strlen(line));
    succeeds("train_moe dump --data odd.txt --val-data text.txt " MICRO " --seq-len %zu --out dump",
             strlen(line) - 1);
    const double *inputs = read_tensor("dump", "inputs", NULL);
    for (size_t i = 0; line[i + 1]; i++) CHECK(inputs[i] == (unsigned char)line[i]);
}

static void training_never_reads_the_held_out_tenth(void) {
    succeeds("head -c 90 text.txt >a; cp a b; printf 0123456789 >>a; printf 9876543210 >>b");
    succeeds(TRAIN_ON "a --batch 200 --out run_a && " TRAIN_ON "b --batch 200 --out run_b");
    CHECK(same_tensors("run_a" SAVED, "run_b" SAVED, ""));
    CHECK(number_after(read_file("run_a" LOG, NULL), "\"val_loss\": ") !=
          number_after(read_file("run_b" LOG, NULL), "\"val_loss\": "));
}

static void bad_data_is_refused_with_the_cause(void) {
    write_shard("good.bin", SHARD_16, random_ids(100, 256), 100);
    write_shard("bare.bin", BARE_IDS, random_ids(100, 256), 100);
    write_npy("wide.npy", "<i8", "(100,)", random_ids(100, 256), 100);
    write_npy("float.npy", "<f4", "(100,)", random_ids(100, 256), 100);
    write_npy("table.npy", "<u2", "(10, 10)", random_ids(100, 256), 100);
    write_npy("cut.npy", "<u2", "(100,)", random_ids(100, 256), 99);
    write_file("bare.npy", "\1\0\2\0", 4);
    write_file("bare32.bin", random_ids(4000, 128256), 4000 * sizeof(int32_t));
    write_file("small32.bin", random_ids(4000, 50), 4000 * sizeof(int32_t));
    write_file("utf16.txt", "\xff\xfeH\0i\0", 6);
    write_file("text.gz", "\x1f\x8b\x08\0", 4);
    succeeds(
        "mkdir none; mkfifo pipe; : >empty.txt; : >empty.bin; head -c 89 text.txt >short.txt; "
        "head -c 1100 good.bin >cut.bin; head -c 99 bare.bin >odd.bin; "
        "(printf XXXX; tail -c +5 good.bin) >magic.bin; "
        "(head -c 4 good.bin; printf '\\2'; tail -c +6 good.bin) >version.bin");
    static const char *const cases[][2] = {
        {"missing.txt", "missing.txt: |No such file"},
        {"'*.json'", "*.json: no file matches"},
        {"none", "none: |found none"},
        {"pipe", "pipe: expected a data file"},
        {"empty.txt", "empty.txt: is empty"},
        {"empty.bin", "empty.bin: |empty"},
        {"short.txt", "short.txt: too little|at least 90 bytes|found 89"},
        {"text.txt --val-data short.txt --seq-len 89", "short.txt: |at least 90 bytes"},
        {"utf16.txt", "utf16.txt: is not plain text|byte 3"},
        {"text.gz", "text.gz: is not plain text"},
        {"cut.bin", "cut.bin: |truncated|expected 1224 bytes|found 1100"},
        {"odd.bin", "odd.bin: |truncated|byte 98"},
        {"magic.bin", "magic.bin: |20240520|found 1482184792"},
        {"version.bin", "version.bin: |version 1|found 2"},
        {"wide.npy", "wide.npy: |16- or 32-bit|'<i8'"},
        {"float.npy", "float.npy: |integers|'<f4'"},
        {"table.npy", "table.npy: |1-D|(10, 10)"},
        {"cut.npy", "cut.npy: |truncated|100 ids"},
        {"bare.npy", "bare.npy: |no NumPy header"},
        {"bare32.bin --vocab-size 128256", "bare32.bin: |32-bit|numpy.save"},
        {"small32.bin --vocab-size 50", "small32.bin: |32-bit"},
        {"text.txt good.bin", "text.txt|good.bin|cannot be mixed"},
        {"text.txt --val-data good.bin", "text.txt|good.bin|cannot be mixed"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) refuses(1, cases[i][1], TRAIN_ON "%s", cases[i][0]);
    refuses(2, "bare.bin: |--vocab-size", TRAIN_ON "bare.bin");
    CHECK(!exists("runs"));
}

static void an_id_beyond_the_vocabulary_is_refused_with_its_place(void) {
    int32_t *ids = random_ids(100, 256);
    write_shard("a.bin", SHARD_16, ids, 100);
    ids[41] = 256;
    write_shard("b.bin", SHARD_16, ids, 100);
    ids[41] = -1;
    write_shard("c.bin", SHARD_32, ids, 100);
    refuses(1, "b.bin: |position 41 |id 256", TRAIN_ON "a.bin b.bin --vocab-size 256 --batch 99 --out run");
    refuses(1, "c.bin: |position 41 |id 4294967295", "train_moe eval --checkpoint run --data c.bin");
}

// The file is a hole, but for one bad id, which only a reader that gets there can find.
static void a_30_gb_file_is_only_sampled(void) {
    succeeds("truncate -s 30000000000 big.bin");
    write_shard("other.bin", SHARD_16, random_ids(200, 256), 200);
    write_shard("zeros.bin", SHARD_16, (int32_t[200]){0}, 200);
    const char *on_big = TRAIN_ON "big.bin --vocab-size 256 --val-data";
    CHECK(contains(succeeds("%s other.bin", on_big).err,
                   "15000000000 tokens to train on, 200 held out|over 25 GB|text, 0% is in"));
    CHECK(contains(succeeds("%s zeros.bin", on_big).err, "200 to score|not held out"));
    succeeds(
        "truncate -s 14999999998 big.bin && printf '\\377\\377' >>big.bin && truncate -s 30000000000 "
        "big.bin");
    refuses(1, "position 7499999999 (byte 14999999998)",
            "train_moe " MICRO
            " --seq-len 1 --eval-windows 2 --steps 1 --vocab-size 256 --data other.bin --val-data big.bin");
}

static void resuming_on_changed_data_needs_its_name(void) {
    succeeds("cp text.txt val.txt; " TRAIN_ON "text.txt --val-data val.txt --out run");
    succeeds("touch text.txt; train_moe --resume run --steps 4");
    succeeds("sed '99s/e/E/' val.txt >text.txt");
    refuses(1, "text.txt: the data has changed|--data", "train_moe --resume run --steps 5");
    succeeds("train_moe --resume run --steps 5 --data text.txt && train_moe --resume run --steps 6");
    refuses(1, "val.txt: the data has changed|--val-data", "echo >>val.txt; train_moe --resume run");
    refuses(1, "text.txt: |No such file", "mv text.txt moved.txt; train_moe --resume run --val-data val.txt");
    succeeds("train_moe --resume run --data moved.txt --val-data val.txt");
}

static void records_given_as_text_are_said_to_be_raw(void) {
    CHECK(!strstr(succeeds(TRAIN_ON "text.txt --out run").err, "raw text"));
    succeeds("cp text.txt a.jsonl; cp text.txt b.CSV");
    CHECK(contains(succeeds(TRAIN_ON "a.jsonl").err, "a.jsonl is read as raw text|prepare.py"));
    CHECK(contains(succeeds(TRAIN_ON "text.txt --val-data a.jsonl").err, "a.jsonl is read as raw text"));
    CHECK(
        contains(succeeds("train_moe eval --checkpoint run --data b.CSV").err, "b.CSV is read as raw text"));
}

static void shards_with_and_without_a_tokenizer_do_not_mix(void) {
    succeeds("mkdir with without");
    write_shard("with/ids.bin", SHARD_16, random_ids(200, 3), 200);
    write_shard("without/ids.bin", SHARD_16, random_ids(200, 3), 200);
    write_tokenizer("with/tokenizer.safetensors", "a|b|ab");
    static const char *const forms[] = {"with without", "without with", "with --val-data without",
                                        "without --val-data with"};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        refuses(1, "without/ids.bin: has no tokenizer", TRAIN_ON "%s", forms[i]);
    }
}

static void a_token_model_reads_text_as_its_own_ids(void) {
    enum { HE = 257, THE, LINES = 40, PER_LINE = 4 };
    int32_t ids[LINES * PER_LINE];
    for (int i = 0; i < LINES * PER_LINE; i++) ids[i] = (int32_t[]){THE, ' ', HE, '\n'}[i % PER_LINE];
    succeeds("mkdir data; yes 'the he' | head -n %d >unix.txt", LINES);
    succeeds("(printf '\\357\\273\\277'; sed 's/$/\\r/' unix.txt) >windows.txt");
    write_shard("data/ids.bin", SHARD_16, ids, COUNT_OF(ids));
    write_tokenizer("data/tokenizer.safetensors", "*|th|he|the|</s>");
    succeeds(TRAIN_ON "data --out run && " TRAIN_ON "data --init run --out from_ids");
    const char *loss = succeeds("train_moe eval --checkpoint run --data data").out;
    const char *table = strstr(succeeds("train_moe inspect --checkpoint run --data data").out, "the first");
    for (int windows = 0; windows <= 1; windows++) {
        const char *text = windows ? "windows.txt" : "unix.txt";
        CHECK(strcmp(loss, succeeds("train_moe eval --checkpoint run --data %s", text).out) == 0);
        CHECK(table && strstr(succeeds("train_moe inspect --checkpoint run --data %s", text).out, table));
        succeeds("rm -rf from_text; " TRAIN_ON "%s --init run --out from_text", text);
        CHECK(same_tensors("from_ids" SAVED, "from_text" SAVED, ""));
        succeeds("train_moe --resume from_text --steps 4");
    }
    refuses(1, "big.txt: |over the 1 GB|prepare.py",
            "cp text.txt big.txt; truncate -s 2G big.txt; train_moe eval --checkpoint run --data big.txt");
}

static void data_that_is_cut_short_during_a_run_is_named(void) {
    pid_t job = job_start("env ASAN_OPTIONS=detect_leaks=0 " TRAIN_MICRO " --steps 100000000 --out run");
    CHECK(job_await_file(job, "run" LOG, 1));
    succeeds(": >text.txt");
    Outcome got = job_finish(job);
    CHECK(got.status == 1 && contains(got.err, "error: text.txt: has been truncated"));
}

void data_tests(void) {
    RUN_IN_FOLDER(records_given_as_text_are_said_to_be_raw);
    RUN_IN_FOLDER(shards_with_and_without_a_tokenizer_do_not_mix);
    RUN_IN_FOLDER(a_token_model_reads_text_as_its_own_ids);
    RUN_IN_FOLDER(data_that_is_cut_short_during_a_run_is_named);
    RUN_IN_FOLDER(the_same_tokens_in_any_form_give_the_same_weights);
    RUN_IN_FOLDER(text_is_bytes_in_any_script);
    RUN_IN_FOLDER(training_never_reads_the_held_out_tenth);
    RUN_IN_FOLDER(bad_data_is_refused_with_the_cause);
    RUN_IN_FOLDER(an_id_beyond_the_vocabulary_is_refused_with_its_place);
    RUN_IN_FOLDER(a_30_gb_file_is_only_sampled);
    RUN_IN_FOLDER(resuming_on_changed_data_needs_its_name);
}
