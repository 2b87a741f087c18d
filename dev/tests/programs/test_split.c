// Held out means held out: which files are trained on, and which are validated on.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/run/dataset.h"

#define TRAIN_ON "train_moe " MICRO " --steps 3 --vocab-size 256 --length 0 --data "

enum { TRAIN_IDS = 300, VAL_IDS = 200, LAYOUT_BYTES = 200, MOST_SOURCES = 8 };

static int count_tokens(const Data *parts, uint64_t identity) {
    int count = 0;
    for (int i = 0; i < parts->file_count; i++)
        count += parts->files[i].identity == identity ? (int)parts->files[i].count : 0;
    return count;
}

static const char *fate_of(const Dataset *d, uint64_t identity) {
    int train = count_tokens(&d->stream, identity), val = count_tokens(&d->val_stream, identity);
    if (train + val != LAYOUT_BYTES) return train + val ? "miscounted" : "unused";
    return !val ? "train" : !train ? "val" : "both";
}

static void check_layout(const char *line) {
    char *files = until_test_ends(format("%s", line)), *sources = strsep(&files, "|");
    const char *fates[26] = {0};
    uint64_t identities[26] = {0};
    int count = 0;
    for (char *entry = strtok(files, " "); entry; entry = strtok(NULL, " "), count++) {
        const char *name = strsep(&entry, ":");
        fates[count] = strcmp(entry, "train") == 0 && !strstr(line, ":val") ? "both" : entry;
        write_text(name, random_letters(LAYOUT_BYTES));
        Data file = data_open(name);
        identities[count] = file.files->identity;
        data_close(&file);
    }
    char *words[5 + MOST_SOURCES] = {"train_moe", "--seq-len", "4", "--data"};
    int word_count = 4;
    for (char *source = strtok(sources, " "); source; source = strtok(NULL, " ")) {
        if (*source == '@') CHECK(chdir(source + 1) == 0);
        if (*source != '@') words[word_count++] = source;
    }
    Options o = options_parse(word_count, words);
    options_resolve(&o, NULL);
    Dataset d;
    Tokenizer tokenizer = {0};
    DataRecord record = {0};
    dataset_open(&d, &o, &tokenizer, &record);
    dataset_encode(&d, &o, &tokenizer, &record);
    for (int i = 0; i < count; i++) {
        const char *fate = fate_of(&d, identities[i]);
        check(strcmp(fate, fates[i]) == 0, __FILE__, __LINE__, "file %d is %s in: %s", i + 1, fate, line);
    }
    data_record_free(&record);
    tokenizer_free(&tokenizer);
    dataset_close(&d);
    options_free(&o);
}

static void the_layouts_that_prepare_is_held_to(void) {
    char *table = until_test_ends(
        format("%s", succeeds("grep '^[^#]' \"$PROJECT\"/dev/tests/programs/layouts.txt").out));
    const char *home = until_test_ends(getcwd(NULL, 0));
    for (const char *line; *(line = strsep(&table, "\n"));) {
        succeeds("rm -rf layout; mkdir layout");
        CHECK(chdir("layout") == 0);
        check_layout(line);
        CHECK(chdir(home) == 0);
    }
}

static void write_prepared_folder(void) {
    succeeds("mkdir D");
    write_shard("D/train_000000.bin", SHARD_16, random_ids(TRAIN_IDS, 256), TRAIN_IDS);
    write_shard("D/val_000000.bin", SHARD_16, random_ids(VAL_IDS, 256), VAL_IDS);
}

static void check_same_training(const char *wanted, const char *phrases, const char *data) {
    const char *err = succeeds("rm -rf run; " TRAIN_ON "%s --out run", data).err;
    CHECK(contains(err, phrases));
    CHECK(same_tensors("run" SAVED, until_test_ends(format("%s" SAVED, wanted)), ""));
    CHECK(number_after(read_file("run" LOG, NULL), "\"val_loss\": ") ==
          number_after(read_file(until_test_ends(format("%s" LOG, wanted)), NULL), "\"val_loss\": "));
}

static void files_named_for_validation_are_the_validation_data(void) {
    write_prepared_folder();
    succeeds(TRAIN_ON "D/train_000000.bin --val-data D/val_000000.bin --out wanted");
    check_same_training("wanted", "training: D/train_000000.bin\n|validation: D/val_000000.bin\n", "D");
    check_same_training("wanted", "300 tokens to train on, 200 held out", "D/*.bin");

    static const char *const names[][2] = {{"train.bin", "val.bin"},
                                           {"x_train_000001.bin", "x_val_000000.bin"},
                                           {"val_set_train.bin", "val_set_Valid.bin"},
                                           {"interval.bin", "validation/0.bin"}};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        succeeds("rm -rf val; mkdir -p val/validation; cp D/train* val/%s; cp D/val* val/%s", names[i][0],
                 names[i][1]);
        write_shard("val/test.bin", SHARD_16, random_ids(50, 256), 50);
        check_same_training("wanted", "named for validation or testing: val/test.bin", "val");
    }
    write_shard("other.bin", SHARD_16, random_ids(70, 256), 70);
    CHECK(contains(succeeds(TRAIN_ON "D --val-data other.bin").err, "300 tokens to train on, 70 held out"));
    CHECK(contains(succeeds(TRAIN_ON "D/val_000000.bin").err, "180 tokens to train on, 20 held out"));
}

static void a_split_may_be_given_as_its_folders(void) {
    write_prepared_folder();
    succeeds(TRAIN_ON "D --out wanted");
    check_same_training("wanted", "validation: D/val_000000.bin\n", "D --val-data D");
    succeeds("mkdir -p H/train H/validation H/test; cp D/train* H/train/0.bin; cp D/val* H/validation/0.bin");
    write_shard("H/test/0.bin", SHARD_16, random_ids(50, 256), 50);
    static const char *const ways[] = {"H", "H/*", "H/train/ H/validation/", "H/*/*.bin", "'H/*'"};
    for (size_t i = 0; i < COUNT_OF(ways); i++) check_same_training("wanted", "200 held out", ways[i]);

    succeeds("mkdir test training_data; cp D/* test; cp D/* training_data; cp H/test/0.bin more.bin");
    check_same_training("wanted", "200 held out", "test/*");
    CHECK(contains(succeeds(TRAIN_ON "training_data more.bin").err, "350 tokens to train on, 200 held out"));
}

static void each_of_a_few_files_gives_its_last_tenth(void) {
    succeeds(
        "mkdir d; head -c 950 text.txt >d/a.txt; tail -c 50 text.txt >d/b.txt; tail -c 999 text.txt | head "
        "-c 200 >c.txt");
    succeeds("(head -c 855 d/a.txt; head -c 45 d/b.txt; head -c 180 c.txt) >kept");
    succeeds("(tail -c 95 d/a.txt; tail -c 5 d/b.txt; tail -c 20 c.txt) >cut");
    succeeds(TRAIN_ON "kept --val-data cut --out wanted");
    const char *lines =
        "1080 tokens to train on, 120 held out|training: d/a.txt and 2 more files\n|"
        "validation: a tenth of the text, in d/a.txt and 2 more files\n|set aside: 0 bytes";
    static const char *const ways[] = {"d c.txt", "d/* c.txt", "'d/*' c.txt"};
    for (size_t i = 0; i < COUNT_OF(ways); i++) check_same_training("wanted", lines, ways[i]);
}

static void a_resumed_run_keeps_its_sources_however_they_are_named(void) {
    succeeds("mkdir d; head -c 900 text.txt >d/a.txt; tail -c 300 text.txt >d/b.txt");
    static const char *const ways[] = {"d", "d/*"};
    for (int i = 0; i < 2; i++) {
        succeeds("rm -rf whole run; " TRAIN_ON "%s --warmup 9 --steps 6 --out whole", ways[i]);
        succeeds(TRAIN_ON "%s --warmup 9 --out run", ways[i]);
        succeeds("train_moe --resume run --steps 4 && train_moe --resume run --steps 5 --data %s", ways[!i]);
        succeeds("train_moe --resume run --steps 6");
        CHECK(same_tensors("whole" SAVED, "run" SAVED, ""));
    }
    edit_header("run" SAVED, "run" SAVED, "\"1,1\"", "\"1,x\"");
    refuses(1, "source_files must be counts", "train_moe --resume run --steps 7");
    edit_header("whole" SAVED, "whole" SAVED, "\"0:0-810,", "\"0:0-910,");
    refuses(1, "train_parts|do not fit", "train_moe --resume whole --steps 7");
}

static void a_split_that_leaves_too_little_is_named_with_the_way_round(void) {
    succeeds("mkdir training validation test; echo numpy | tee validation/needs.txt >test/needs.txt");
    succeeds("echo torch >training/needs.txt; truncate -s 900 text.txt");
    refuses(1, "validation/needs.txt: too little|Names such as train and validation split|rename",
            TRAIN_ON ".");
    refuses(1, "too little|Names such as|rename", TRAIN_ON "training test");
    refuses(1, "nothing is left to train on|rename", TRAIN_ON "validation test");
}

static void test_files_are_not_trained_on_without_validation_files_either(void) {
    succeeds("mkdir T; head -c 900 text.txt >T/train.txt; tail -c 300 text.txt >T/test.txt");
    succeeds(TRAIN_ON "T/train.txt --out wanted");
    check_same_training("wanted", "810 tokens to train on, 90 held out|or testing: T/test.txt", "T");
}

static void eval_of_a_folder_scores_its_validation_files(void) {
    write_prepared_folder();
    succeeds(TRAIN_ON "D --out run");
    Outcome got = succeeds("train_moe eval --checkpoint run --data D");
    CHECK(strcmp(got.out, succeeds("train_moe eval --checkpoint run --data D/val_000000.bin").out) == 0);
    CHECK(contains(got.err, "D/val_000000.bin"));
    const char *both = succeeds("train_moe eval --checkpoint run --data D/*.bin").out;
    CHECK(number_after(both, "\"tokens\": ") == TRAIN_IDS + VAL_IDS - 1);
    both = succeeds("train_moe eval --checkpoint run --data D D/train_000000.bin").out;
    CHECK(number_after(both, "\"tokens\": ") == TRAIN_IDS + VAL_IDS - 1);
    succeeds("mkdir other");
    write_shard("other/a.bin", SHARD_16, random_ids(70, 256), 70);
    both = succeeds("train_moe eval --checkpoint run --data D other").out;
    CHECK(number_after(both, "\"tokens\": ") == VAL_IDS + 70 - 1);
}

static void a_moved_folder_keeps_its_split(void) {
    write_prepared_folder();
    succeeds(TRAIN_ON "D --warmup 9 --steps 6 --out whole");
    succeeds(TRAIN_ON "D --warmup 9 --out found && " TRAIN_ON "D --val-data D/val* --warmup 9 --out named");
    succeeds("cp -r D E; mv E/val_000000.bin E/renamed.bin; train_moe --resume named --data E --steps 6");
    succeeds("mv D F; train_moe --resume found --data F --steps 5 && train_moe --resume found --steps 6");
    CHECK(same_tensors("whole" SAVED, "found" SAVED, "") && same_tensors("whole" SAVED, "named" SAVED, ""));
}

static void no_file_is_read_twice(void) {
    succeeds("mkdir d; head -c 900 text.txt >d/a.txt; tail -c 300 text.txt >d/b.txt");
    succeeds(TRAIN_ON "d --out tenth");
    check_same_training("tenth", "left out 1 file given a second time", "d d/b.txt");
    succeeds("ln -s b.txt d/c.txt; ln d/a.txt d/d.txt");
    check_same_training("tenth", "left out 2 files given a second time", "d");
}

static void init_draws_batches_that_the_weights_have_not_had(void) {
    succeeds(TRAIN_ON "text.txt --lr 0 --steps 6 --out whole && " TRAIN_ON
                      "text.txt --lr 0 --steps 2 --out a");
    succeeds(
        "train_moe --data text.txt --init a --out b && train_moe --data text.txt --init b --steps 1 --out c");
    succeeds("train_moe --resume c --steps 2");
    const char *losses = "cat %s | grep -o '\"loss\": [0-9.]*'";
    const char *chain = succeeds(losses, "a" LOG " b" LOG " c" LOG).out;
    CHECK(occurrences(chain, "\n") == 6 && strcmp(chain, succeeds(losses, "whole" LOG).out) == 0);
}

void split_tests(void) {
    RUN_IN_FOLDER(files_named_for_validation_are_the_validation_data);
    RUN_IN_FOLDER(a_split_may_be_given_as_its_folders);
    RUN_IN_FOLDER(the_layouts_that_prepare_is_held_to);
    RUN_IN_FOLDER(each_of_a_few_files_gives_its_last_tenth);
    RUN_IN_FOLDER(a_resumed_run_keeps_its_sources_however_they_are_named);
    RUN_IN_FOLDER(a_split_that_leaves_too_little_is_named_with_the_way_round);
    RUN_IN_FOLDER(test_files_are_not_trained_on_without_validation_files_either);
    RUN_IN_FOLDER(eval_of_a_folder_scores_its_validation_files);
    RUN_IN_FOLDER(a_moved_folder_keeps_its_split);
    RUN_IN_FOLDER(no_file_is_read_twice);
    RUN_IN_FOLDER(init_draws_batches_that_the_weights_have_not_had);
}
