// The promise: a validation loss is on text that the weights have not been trained on.

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/run/checkpoint.h"

#define OPTIONS MICRO " --steps 1 --eval-windows 1 --length 0 "
#define TRAIN_ON "train_moe " OPTIONS "--data "
#define JOINED(...) ((char *)until_test_ends(format(__VA_ARGS__)))

// The letters on each side, with a bar wherever one part ends.
typedef struct {
    const char *train, *val;
} Sides;

static char *letters_of(const Data *parts) {
    char *text = until_test_ends(allocate(parts->count + parts->file_count + 1, 1)), *end = text;
    for (const DataFile *f = parts->files; f < parts->files + parts->file_count; f++, *end++ = '|') {
        for (size_t i = 0; i < f->count; i++) {
            if (!isspace(*end = (char)data_file_token(f, i))) end++;
        }
    }
    return text;
}

// What a training command with these arguments would read. The shell expands them.
static Sides sides_of(const char *arguments) {
    char *lines = JOINED("%s", succeeds("printf '%%s\\n' train_moe " OPTIONS "%s", arguments).out);
    char **words = (char **)until_test_ends(allocate(strlen(lines), sizeof(char *)));
    int count = 0;
    for (char *word; *(word = strsep(&lines, "\n"));) words[count++] = word;
    Session s = {.o = options_parse(count, words)};
    if (s.o.resume || s.o.init) checkpoint_open(&s, s.o.resume ? s.o.resume : s.o.init);
    options_resolve(&s.o, NULL);
    dataset_open(&s.data, &s.o, &s.tokenizer, &s.position.data);
    Sides sides = {letters_of(&s.data.stream), letters_of(&s.data.val_stream)};
    session_close(&s);
    return sides;
}

// By plain search, from every tenth letter.
static bool share_passage(const char *text, const char *other, size_t length) {
    size_t size = strlen(text), other_size = strlen(other);
    for (size_t at = 0; at + length <= size; at += 10) {
        if (!memchr(text + at, '|', length) && memmem(other, other_size, text + at, length)) return true;
    }
    return false;
}

static bool is_held_out(const char *run) {
    const char *line = succeeds("grep val_loss %s" LOG " | tail -n 1", run).out;
    return contains(line, "val_loss") && !contains(line, "\"held_out\": false");
}

static const char *check_clean(const char *arguments) {
    Sides sides = sides_of(arguments);
    CHECK(!share_passage(sides.val, sides.train, 30));
    const char *err = succeeds("rm -rf run; train_moe " OPTIONS "%s --out run", arguments).err;
    CHECK(is_held_out("run"));
    return err;
}

static double set_aside(const char *err) {
    return number_after(err, "set aside: ");
}

static void a_whole_text_beside_its_parts_loses_the_held_out_part(void) {
    const char *train = random_letters(9000), *valid = random_letters(1000);
    write_text("D/text8", JOINED("%s%s", train, valid));
    write_text("D/text8.train.txt", train);
    write_text("D/text8.valid.txt", valid);
    CHECK_NEAR(set_aside(check_clean("--data D")), 1050, 50);
}

static void validation_and_test_records_are_cut_from_the_training_records(void) {
    const char *records[50], *train = "", *val = "";
    for (int i = 0; i < 50; i++)
        val = JOINED("%s%s", val, records[i] = JOINED("{\"text\": \"%s\"}\n", random_letters(100)));
    for (int i = 0; i < 40; i++)
        train = JOINED("%s{\"text\": \"%s\"}\n%s", train, random_letters(400), records[i * 7 % 50]);
    write_text("D/train.jsonl", train);
    write_text("D/val.jsonl", val);
    double cut = set_aside(check_clean("--data D"));
    CHECK(cut > 40 * 100 && cut < 40 * 250);
    const char *val_letters = sides_of("--data D").val;
    succeeds("mv D/val.jsonl D/test.jsonl");
    CHECK(!share_passage(val_letters, sides_of("--data D").train, 30));
}

static void a_licence_and_a_windows_twin_are_not_trained_on(void) {
    const char *licence = random_letters(1800);
    for (int i = 0; i < 6; i++)
        write_text(JOINED("books/%d.txt", i), JOINED("%s%s", random_letters(9000 + 2000 * i), licence));
    CHECK(set_aside(check_clean("--data books/*.txt")) > 1500);
    succeeds(
        "(printf '\\357\\273\\277'; sed 's/$/\\r/' books/0.txt) >twin.txt; echo short >a.txt; cp a.txt "
        "b.txt");
    check_clean("--data books twin.txt");
    const char *train = sides_of("--data books/[1-5].txt twin.txt a.txt --val-data books/0.txt b.txt").train;
    CHECK(!share_passage(sides_of("--data books/0.txt").train, train, 30) && !strstr(train, "short"));
}

static void init_and_resume_keep_the_sides_under_other_names(void) {
    for (int i = 0; i < 6; i++) write_text(JOINED("books/%d.txt", i), random_letters(3000 * (i + 1)));
    write_text("new.txt", random_letters(3000));
    Sides first = sides_of("--data books");
    succeeds(TRAIN_ON "books --out first");
    CHECK(strcmp(sides_of("--init first --data books/*").val, first.val) == 0);
    check_clean("--init first --data books/*");
    const char *val = sides_of("--resume first --data books/* new.txt").val;
    CHECK(strstr(val, first.val) && !share_passage(val, first.train, 30));
    succeeds("train_moe --resume first --steps 2 --data books/* new.txt");
    CHECK(is_held_out("first"));
}

static void what_earlier_runs_trained_on_is_never_called_held_out(void) {
    write_text("a.txt", random_letters(5000));
    write_text("b.txt", random_letters(5000));
    succeeds(TRAIN_ON "a.txt --val-data b.txt --out first");
    succeeds("mv a.txt moved.txt; " TRAIN_ON "text.txt --init first --out second");
    Outcome got = succeeds(TRAIN_ON "moved.txt --init second --out third");
    CHECK(is_held_out("second") && !is_held_out("third"));
    CHECK(contains(got.err, "warning: the validation text is not held out") &&
          !contains(got.out, "validation loss"));
    succeeds("train_moe --resume third --steps 2");
    CHECK(!is_held_out("third"));
    succeeds("train_moe --resume third --steps 3 --val-data b.txt");
    CHECK(is_held_out("third"));
}

static void shards_and_text_are_compared_by_what_they_spell(void) {
    enum { TH = 256, PAIRS = 2000 };
    int32_t ids[2 * PAIRS];
    char text[3 * PAIRS + 1] = {0};
    for (size_t i = 0; i < PAIRS; i++) {
        ids[2 * i] = TH;
        ids[2 * i + 1] = random_int('i', 'z');
        memcpy(text + 3 * i, (char[]){'t', 'h', (char)ids[2 * i + 1]}, 3);
    }
    write_text("same.txt", text + 3000);
    succeeds("mkdir D");
    write_tokenizer("D/tokenizer.safetensors", "*|th|</s>");
    write_shard("D/train.bin", SHARD_16, ids, COUNT_OF(ids));
    write_shard("D/val.bin", SHARD_16, ids + 100, 500);
    CHECK_NEAR(set_aside(succeeds(TRAIN_ON "D --out first").err), 550, 50);
    succeeds(TRAIN_ON "text.txt --val-data same.txt --init first --out second");
    CHECK(is_held_out("first") && !is_held_out("second"));
}

static void a_run_that_cannot_hold_text_out_goes_ahead_and_says_so(void) {
    succeeds("yes 'the same line' | head -n 500 >repeats.txt; head -c 40 text.txt >tiny.txt");
    static const char *const ways[] = {"repeats.txt", "text.txt --val-data ./text.txt",
                                       "tiny.txt --val-data tiny.txt"};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        CHECK(contains(succeeds("rm -rf run; " TRAIN_ON "%s --out run", ways[i]).err, "is not held out"));
        CHECK(!is_held_out("run"));
        succeeds("train_moe --resume run --steps 2");
        CHECK(!is_held_out("run"));
    }
}

static void many_small_files_go_whole_however_they_are_named(void) {
    for (int i = 0; i < 300; i++) write_text(JOINED("dir/%03d", i), random_letters(200));
    const char *val = sides_of("--data dir").val, *fewer = sides_of("--data dir/1* dir/0*").val;
    int files = occurrences(val, "|");
    CHECK(files > 15 && files < 45 && strlen(val) == files * (200 - 3 + 1UL));
    CHECK(strcmp(sides_of("--data dir/*").val, val) == 0 && *fewer);
    for (char *rest = JOINED("%s", fewer); rest;) CHECK(strstr(val, strsep(&rest, "|")));
}

// ----------------------------------------------------------------------------------------------------------
// The property

// Plants passages of earlier files in later ones, in text with other line ends too.
static void write_tree(int files, bool shards, bool named) {
    const char **texts = (const char **)until_test_ends(allocate(files, sizeof(char *)));
    for (int i = 0; i < files; i++) {
        char *text = random_letters(i < 2 || random_int(0, files) < 2 ? random_int(8000, 13000)
                                                                      : random_int(300, 900));
        const char *other = i > 1 ? texts[random_int(0, i - 1)] : "";
        int kind = i > 1 ? random_int(0, 5) : 0, size = (int)strlen(other), half = (int)strlen(text) / 2;
        if (kind == 1) text = JOINED("%s", other);
        if (kind == 2) text = JOINED("%s%s", text, other + size - 250);
        if (kind == 3)
            text = JOINED("%.*s%.999s%s", half, text, other + random_int(size / 2, size - 120), text + half);
        texts[i] = text;
        const char *folder = !named || i < 2 ? "a" : (const char *[]){"val", "test", "a", "b/c"}[i % 4];
        const char *path = JOINED("T/%s/%d.%s",
                                  named   ? folder
                                  : i % 2 ? "a"
                                          : "b/c",
                                  i, shards ? "bin" : "txt");
        write_text(path, text);
        if (!shards && kind && random_int(0, 3) == 0)
            succeeds("awk '{ print \" \" $0 \"\\r\" }' %s >twin && mv twin %s", path, path);
        int32_t *ids = random_ids(strlen(text), 1);
        for (size_t k = 0; text[k]; k++) ids[k] = (uint8_t)text[k];
        if (shards) write_shard(path, SHARD_16, ids, strlen(text));
    }
}

static const char *any_spelling(void) {
    static const char *const ways[] = {
        "T", "T/*", "'T/*'", "\"$PWD\"/T/", "$(find T -type f | sort -r)", "T/a/../* ./T/a"};
    return ways[random_int(0, COUNT_OF(ways) - 1)];
}

static void no_tree_or_chain_of_runs_leaks_without_saying_so(void) {
    int flagged = 0, clean = 0;
    for (int trial = 0; trial < 16; trial++) {
        bool shards = trial % 4 == 3, named = trial % 3 == 2;
        succeeds("rm -rf T run*");
        write_tree(trial % 2 ? random_int(4, 12) : random_int(60, 80), shards, named);
        const char *seen = "", *own = JOINED("T/%s/0.%s", named ? "a" : "b/c", shards ? "bin" : "txt");
        const char *tests = named ? sides_of("--vocab-size 256 --data T/a --val-data T/test").val : "";
        for (int link = 0, run = 0; link < 3; link++) {
            bool all = link == 0 || random_int(0, 1), resumes = link > 0 && random_int(0, 1);
            const char *data = all                ? any_spelling()
                               : random_int(0, 1) ? "T/a"
                                                  : JOINED("T/a --val-data %s", own);
            const char *from = link ? JOINED("--%s run%d", resumes ? "resume" : "init", run) : "";
            const char *arguments = JOINED("%s --vocab-size 256 --steps %d --data %s", from, link + 1, data);
            Sides sides = sides_of(arguments);
            succeeds("train_moe " OPTIONS "%s %s", arguments, resumes ? "" : JOINED("--out run%d", ++run));
            bool held_out = is_held_out(JOINED("run%d", run));
            test_context("trial %d, run %d: %s", trial, link, arguments);
            CHECK(!share_passage(sides.val, sides.train, 100) && strlen(sides.train) > 2000);
            CHECK(!all || !share_passage(tests, sides.train, 100));
            CHECK(held_out ? !share_passage(sides.val, seen, 170) : share_passage(sides.val, seen, 20));
            seen = JOINED("%s%s", seen, sides.train);
            flagged += !held_out;
            clean += held_out && link > 0;
        }
    }
    CHECK(flagged >= 3 && clean >= 3);
}

// ----------------------------------------------------------------------------------------------------------
// Folders

static void a_checkout_trains_on_its_text_and_counts_the_rest(void) {
    succeeds(TRAIN_ON
             "text.txt --out wanted; mkdir -p C/tests/shards C/.git; cp text.txt C; cp text.txt C/.git");
    write_file("C/logo.png", "\x89PNG\r\n\0\0", 8);
    write_text("C/paper.pdf", "%PDF-1.4\nwith no NUL");
    write_text("C/photo.jpg", "version https://git-lfs.github.com/spec/v1\n");
    write_shard("C/tests/shards/train_0.bin", SHARD_16, random_ids(200, 256), 200);
    write_shard("C/firmware.bin", BARE_IDS, random_ids(50000, 256), 50000);
    const char *err = succeeds("ln -s nowhere C/link; " TRAIN_ON "C --out run").err;
    CHECK(contains(err, "skipped 5 files that are not text") &&
          same_tensors("run" SAVED, "wanted" SAVED, ""));

    refuses(1, "C/paper.pdf: is a PDF", TRAIN_ON "C/paper.pdf");
    refuses(1, "C/logo.png: is not plain text", TRAIN_ON "text.txt C/logo.png");
    refuses(1, "C/text.txt and C/firmware.bin|either might be meant", TRAIN_ON "C --vocab-size 256");
    refuses(1, "C/all.gz: is not plain text|prepare.py", "truncate -s 1M C/all.gz; " TRAIN_ON "C");
    refuses(1, "C/train.txt: is a Git LFS pointer", "cp C/photo.jpg C/train.txt; " TRAIN_ON "C");
}

static void a_checkouts_fixtures_are_not_its_only_validation(void) {
    write_text("C/main.txt", random_letters(200000));
    write_text("C/fixtures/train/0.txt", random_letters(100));
    write_text("C/fixtures/val/0.txt", random_letters(100));
    CHECK(contains(check_clean("--data C"), " 20110 held out"));
}

static void a_link_back_to_a_folder_above_is_not_followed(void) {
    succeeds("mkdir -p C/sub; cp text.txt C; ln -s . C/loop; ln -s .. C/sub/up");
    CHECK(!contains(succeeds(TRAIN_ON "C").err, "a second time"));
}

static void nanogpts_folder_is_its_shards(void) {
    succeeds("mkdir N; cp text.txt N/input.txt; echo 'import os' >N/prepare.py; printf '\\0' >N/meta.pkl");
    write_shard("N/train.bin", BARE_IDS, random_ids(900, 65), 900);
    write_shard("N/val.bin", BARE_IDS, random_ids(100, 65), 100);
    CHECK(contains(succeeds(TRAIN_ON "N --vocab-size 65").err, "900 tokens to train on, 100 held out"));
    refuses(2, "N/train.bin: needs --vocab-size", TRAIN_ON "N");
}

void held_out_tests(void) {
    RUN_IN_FOLDER(a_whole_text_beside_its_parts_loses_the_held_out_part);
    RUN_IN_FOLDER(validation_and_test_records_are_cut_from_the_training_records);
    RUN_IN_FOLDER(a_licence_and_a_windows_twin_are_not_trained_on);
    RUN_IN_FOLDER(init_and_resume_keep_the_sides_under_other_names);
    RUN_IN_FOLDER(what_earlier_runs_trained_on_is_never_called_held_out);
    RUN_IN_FOLDER(shards_and_text_are_compared_by_what_they_spell);
    RUN_IN_FOLDER(a_run_that_cannot_hold_text_out_goes_ahead_and_says_so);
    RUN_IN_FOLDER(many_small_files_go_whole_however_they_are_named);
    RUN_IN_FOLDER(no_tree_or_chain_of_runs_leaks_without_saying_so);
    RUN_IN_FOLDER(a_checkout_trains_on_its_text_and_counts_the_rest);
    RUN_IN_FOLDER(a_checkouts_fixtures_are_not_its_only_validation);
    RUN_IN_FOLDER(a_link_back_to_a_folder_above_is_not_followed);
    RUN_IN_FOLDER(nanogpts_folder_is_its_shards);
}
