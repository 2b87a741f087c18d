// Text in and text out. dev/tests/python/test_tokenizer.py compares the ids with Hugging Face's.

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/run/session.h"

#define TRAIN_ON "train_moe " MICRO " --steps 3 --eval-batches 1 --data "

static void a_token_model_samples_text_wherever_it_goes(void) {
    succeeds("mkdir data other");
    write_shard("data/ids.bin", SHARD_16, random_ids(200, 6), 200);
    write_shard("other/ids.bin", SHARD_16, random_ids(200, 6), 200);
    write_tokenizer("data/tokenizer.safetensors", "a|b|ab|\n|\xc3|\xa9");
    write_tokenizer("other/tokenizer.safetensors", "a|b|ba|\n|\xc3|\xa9");
    refuses(2, "--vocab-size is 5|at least 6", TRAIN_ON "data --vocab-size 5");
    refuses(1, "other/tokenizer.safetensors: differs", TRAIN_ON "data other");
    succeeds(TRAIN_ON "data --vocab-size 64 --out run && mv run moved && rm -r data");

    const char *sample = "train_moe sample --checkpoint moved --length 200";
    const char *text = succeeds("%s --prompt abaé", sample).out;
    CHECK(strncmp(text, "abaé", strlen("abaé")) == 0 && strlen(text) > 200);
    CHECK(!strchr(text, ' '));  // which would follow a padding id
    CHECK(strcmp(text, succeeds("%s --prompt-ids '[2, 0, 4, 5]'", sample).out) == 0);
    refuses(1, "other/ids.bin: |another tokenizer", "train_moe eval --checkpoint moved --data other");
    set_tensor("moved" SAVED, "tokenizer.offsets", 2, 1, 99);
    refuses(1, "moved" SAVED "|tokenizer.offsets", "%s", sample);
}

static void without_a_tokenizer_samples_are_ids(void) {
    write_shard("ids.bin", SHARD_16, random_ids(200, 50257), 200);
    succeeds(TRAIN_ON "ids.bin --dim 4 --steps 1 --length 0 --out run");
    CHECK(strcmp(read_metadata("run" SAVED, "vocab-size"), "50257") == 0);
    const char *text = succeeds("train_moe sample --checkpoint run --prompt-ids 50256,7 --length 3").out;
    CHECK(strncmp(text, "50256 7 ", 8) == 0 && occurrences(text, " ") == 5);
    refuses(2, "--prompt needs a tokenizer|--prompt-ids", "train_moe sample --checkpoint run --prompt a");
    refuses(1, "text.txt: expected token shards", "train_moe eval --checkpoint run --data text.txt");
}

// JSON is easier to read here with ' for ".
static char *with_quotes(const char *text) {
    char *json = until_test_ends(format("%s", text));
    for (char *c = json; (c = strchr(c, '\''));) *c = '"';
    return json;
}

#define LLAMA2_TOKENS "<unk>|<s>|</s>| |a|b| a|ab| ab|\n|é"
static const char llama2_json[] =
    "{'added_tokens': [{'id': 1, 'content': '<s>', 'normalized': true, 'lstrip': true},"
    "                  {'id': 2, 'content': '</s>', 'normalized': false, 'rstrip': true}],"
    " 'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'}, {'type': 'Prepend', 'prepend': "
    "'▁'},"
    "                {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '\\u2581'}]},"
    " 'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'<s>': {'ids': [1]}},"
    "                    'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}]},"
    " 'model': {'type': 'BPE', 'unk_token': '<unk>', 'fuse_unk': true, 'byte_fallback': true,"
    "           'vocab': {'<unk>': 0, '<s>': 1, '</s>': 2, '▁': 3, 'a': 4, 'b': 5, '▁a': 6, 'ab': 7, '▁ab': "
    "8,"
    "                     '<0x0A>': 9, 'é': 10},"
    "           'merges': ['a b', ['▁', 'a'], '▁ ab']}}";

static const char byte_level_json[] =
    "{'added_tokens': [{'id': 10, 'content': '</s>', 'normalized': true}],"
    " 'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'Digits', 'individual_digits': true},"
    "                   {'type': 'ByteLevel', 'add_prefix_space': true}]},"
    " 'model': {'vocab': {'Ġ': 0, 'a': 1, 'b': 2, '1': 3, 'Ċ': 4, 'Ã': 5, '©': 6, 'aa': 7, 'Ġa': 8, 'Ã©': 9},"
    "           'merges': ['a a', 'Ġ a', 'Ã ©'], 'ignore_merges': true}}";

// Trains `run` with these tokens, and with this tokenizer.json and stop id unless they are NULL and -1.
static void train_with(const char *tokens, const char *json, int32_t stop_id) {
    succeeds("rm -rf data run; mkdir data");
    write_tokenizer("table", tokens);
    TensorFile table = tensors_open("table"), file = {0};
    Tokenizer t = tokenizer_read(&table), edited = t;
    if (json) edited.json = with_quotes(json), edited.json_size = strlen(json);
    if (stop_id >= 0) edited.stop_ids = &stop_id, edited.stop_count = 1;
    edited.settings = "\1\2\3", edited.settings_size = 3;
    tokenizer_add(&edited, &file);
    tensors_begin(&file, "data/tokenizer.safetensors");
    tensors_commit(&file);
    write_shard("data/ids.bin", SHARD_16, random_ids(200, t.count), 200);
    succeeds(TRAIN_ON "data --out run");
    tokenizer_free(&t);
    tensors_close(&table);
}

#define SAMPLE "train_moe sample --checkpoint run "

static void a_prompt_is_shown_as_typed_and_read_as_the_tokenizer_would(void) {
    train_with(LLAMA2_TOKENS, llama2_json, 0);
    for (int seed = 1; seed <= 5; seed++) {
        const char *typed = succeeds(SAMPLE "--seed %d --temperature 0.05 --prompt 'ab a\n</s> b'", seed).out;
        const char *ids =
            succeeds(SAMPLE "--seed %d --temperature 0.05 --prompt-ids 1,8,6,9,2,3,5", seed).out;
        CHECK(strcmp(typed, until_test_ends(format("ab a\n</s> b%s", ids + strlen("<s> ab a\n</s> b")))) ==
              0);
        const char *empty = succeeds(SAMPLE "--seed %d --temperature 0.05", seed).out;
        ids = succeeds(SAMPLE "--seed %d --temperature 0.05 --prompt-ids 1", seed).out;
        CHECK(strcmp(empty, ids + strlen("<s>")) == 0);
    }
    refuses(1, "--prompt: |UTF-8|0xe9 at byte 2", SAMPLE "--prompt 'ab\xe9 a'");
}

static void a_prompt_that_spells_out_bos_and_eos_gets_one_of_each(void) {
    static const char json[] =
        "{'added_tokens': [{'id': 1, 'content': '<s>'}, {'id': 2, 'content': '</s>'}],"
        " 'post_processor': {'type': 'TemplateProcessing',"
        "     'special_tokens': {'<s>': {'ids': [1]}, '</s>': {'ids': [2]}},"
        "     'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {}}, {'SpecialToken': {'id': "
        "'</s>'}}]},"
        " 'model': {'vocab': {'a': 0}, 'merges': []}}";
    static const char *const cases[][2] = {{"a", "1 0 2"},        {"<s>a", "1 0 2"},
                                           {"<s>a</s>", "1 0 2"}, {"a</s>", "1 0 2"},
                                           {"<s>", "1 2"},        {"a<s></s>a", "1 0 1 2 0 2"}};
    Session s = {.o.vocab_size = 3};
    s.tokenizer = (Tokenizer){TABLE_TOKENIZER, 3, .json = with_quotes(json), .json_size = strlen(json)};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        s.o.prompt = (char *)cases[i][0], s.o.prompt_ids = NULL;
        Tokens typed = prompt_tokens(&s);
        s.o.prompt_ids = (char *)cases[i][1];
        Tokens ids = prompt_tokens(&s);
        CHECK(typed.count == ids.count && memcmp(typed.ids, ids.ids, ids.count * sizeof(int32_t)) == 0);
        free(typed.ids);
        free(ids.ids);
    }
    bpe_free(s.tokenizer.bpe);
}

// The window is 8 tokens.
static void any_cut_of_the_prompt_is_reported(void) {
    const char *err = succeeds(TRAIN_MICRO " --steps 1 --prompt 0123456789 --out run").err;
    CHECK(contains(err, "sees 8 tokens|never saw the first 2 of the prompt's 10"));
    CHECK(contains(succeeds(SAMPLE "--prompt 012345678 --length 1").err, "first 1 of the prompt's 9"));
    CHECK(contains(succeeds(SAMPLE "--prompt 012345 --length 4").err, "prompt's start after 3 new ones"));
    CHECK(!*succeeds(SAMPLE "--prompt 012345 --length 3").err);
    CHECK(!*succeeds(SAMPLE "--prompt 012345678 --length 1 --seq-len 9").err);
    CHECK(!*succeeds(SAMPLE "--length 99").err);
}

// An untrained model draws each of these few tokens often.
static void a_sample_ends_at_a_stop_token(void) {
    train_with("a|b|</s>", NULL, -1);
    const char *text = succeeds(SAMPLE "--length 999 --temperature 0.1").out;
    CHECK(strlen(text) < 500 && !strchr(text, '<'));
    CHECK(strcmp(text, succeeds(SAMPLE "--length 999 --temperature 0.1 --prompt-ids 2").out + 4) == 0);

    train_with("a|b|c|d|e|f|g|h|</s>|<end_of_turn>", NULL, -1);
    for (int seed = 1; seed <= 9; seed++) CHECK(!strchr(succeeds(SAMPLE "--seed %d", seed).out, '<'));

    train_with("a|b|</s>", NULL, 1);
    text = succeeds("for seed in 1 2 3 4 5 6 7 8 9; do " SAMPLE "--length 999 --seed $seed; done").out;
    CHECK(strlen(text) < 999 && contains(text, "</s>") && !strchr(text, 'b'));
    succeeds("train_moe --resume run --steps 4");
    CHECK(same_tensors("data/tokenizer.safetensors", "run" SAVED, "tokenizer."));
    set_tensor("run" SAVED, "tokenizer.stop_ids", 0, 1, 3);
    refuses(1, "run" SAVED "|tokenizer.stop_ids holds 3", SAMPLE);
}

static void a_tuned_model_stops_at_the_separators_of_its_training_data(void) {
    for (int32_t separator = 0; separator < 3; separator++) {
        train_with("a|b|c|d|</s>", NULL, separator);
        succeeds("mv data data%d", separator);
    }
    train_with("a|b|c|d|</s>", NULL, -1);
    succeeds("train_moe --init run --data data0 data1 --val-data data2 --steps 1 --out tuned");
    size_t count = 0;
    const double *stops = read_tensor("tuned" SAVED, "tokenizer.stop_ids", &count);
    CHECK(count == 3 && stops[0] == 1 && stops[1] == 0 && stops[2] == 4);
    const char *text =
        succeeds("for i in 1 2 3 4 5 6 7 8 9; do train_moe sample --checkpoint tuned --seed $i; done").out;
    CHECK(strspn(text, "cd\n") == strlen(text) && strlen(text) < 99);
}

static void an_empty_prompt_starts_as_a_document_does(void) {
    static const struct {
        bool imported;
        int32_t stop_id, start;
    } cases[] = {{false, -1, 2}, {false, 3, 3}, {true, 3, 2}};
    write_tokenizer("table", "a|\n|<eos>|<end_of_turn>");
    TensorFile file = tensors_open("table");
    Tokenizer t = tokenizer_read(&file), edited = t;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t stop_id = cases[i].stop_id;
        edited.stop_ids = &stop_id, edited.stop_count = stop_id >= 0;
        edited.settings = cases[i].imported ? "{}" : NULL;
        CHECK(tokenizer_start(&edited) == cases[i].start);
    }
    tokenizer_free(&t);
    tensors_close(&file);
}

static void a_tokenizer_of_another_kind_is_refused_only_for_text(void) {
    train_with("a|b", "{'model': {'type': 'Unigram', 'vocab': []}}", -1);
    CHECK(strlen(succeeds(SAMPLE "--length 9 --prompt-ids 1").out) == 11);
    refuses(1, "run" SAVED "|Unigram|--prompt-ids|data/prepare.py", SAMPLE "--prompt a");
}

// Anything slower than n log n would take hours.
static void a_megabyte_of_one_character_is_encoded(void) {
    enum { SIZE = 1 << 20 };
    char *text = until_test_ends(allocate(SIZE, 1));
    Bpe *bpe = bpe_load((BpeFile){"test", {with_quotes(byte_level_json), strlen(byte_level_json)}, 11});
    // The tokenizer puts a space before the text, and before each digit.
    static const int cases[][3] = {
        {'a', SIZE / 2 + 1, 7}, {' ', SIZE, 0}, {'\n', SIZE + 1, 4}, {'1', 2 * SIZE, 3}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Tokens tokens = bpe_encode(bpe, (Slice){memset(text, cases[i][0], SIZE), SIZE}, "text");
        CHECK(tokens.count == (size_t)cases[i][1] && tokens.ids[tokens.count - 1] == cases[i][2]);
        free(tokens.ids);
    }
    bpe_free(bpe);
}

// Changes a byte, or copies a few from elsewhere, or cuts the text short. The copy has no room to spare.
static Slice mutated(const char *text, int changes, bool with_nul) {
    static const char bytes[] = "\"\\{}[]:, 0129-'sa<\n\xc3\xff";
    int size = (int)strlen(text);
    char *copy = until_test_ends(format("%s", text));
    for (int i = 0; i < changes; i++) {
        int kind = random_int(0, 19), at = random_int(0, size - 1), from = random_int(0, size - 1);
        int length = random_int(1, 6);
        if (kind < 14) copy[at] = bytes[random_int(0, sizeof bytes - 1)];
        if (kind > 14) memmove(copy + at, copy + from, MIN(length, size - MAX(at, from)));
        if (kind == 14) copy[size = at + 1] = 0;
    }
    return (Slice){memcpy(until_test_ends(allocate(size + with_nul, 1)), copy, size), size};
}

static jmp_buf after_refusal;

static void catch_refusal(int status) {
    longjmp(after_refusal, status);
}

// False if it is refused.
static bool encodes(Slice json, Slice text) {
    if (setjmp(after_refusal)) return false;
    BpeFile file = {"test", json, 11};
    Bpe *bpe = bpe_load(file);
    Tokens tokens = bpe_encode(bpe, text, "text");
    bool in_range = bpe_bos(file) < file.count;
    for (size_t i = 0; i < tokens.count; i++) in_range &= tokens.ids[i] >= 0 && tokens.ids[i] < file.count;
    if (!in_range) abort();
    free(tokens.ids);
    bpe_free(bpe);
    return true;
}

// In a process of its own, because a refusal frees nothing.
static void damaged_tokenizers_and_texts_are_encoded_or_refused(void) {
    enum { TRIES = 4000 };
    const char *jsons[] = {with_quotes(llama2_json), with_quotes(byte_level_json)};
    const char *text = "ab  a's <s> aaab</s> \n 11 e\xcc\x81\xcc\xa3 é 世 😀\r\n'l</s";
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        if (!freopen("log", "w", stderr)) abort();
        on_failure = catch_refusal;
        int encoded = 0;
        for (int i = 0; i < TRIES; i++) {
            fprintf(stderr, "\nmutation %d: ", i);
            fflush(stderr);
            Slice json = mutated(jsons[i % 2], i % 3, true);
            encoded += encodes(json, mutated(text, i % 3 == 0 ? 4 : 0, false));
        }
        _exit(encoded > TRIES / 10 && encoded < TRIES * 2 / 3 ? 0 : 2);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    size_t size = 0;
    const char *log = read_file("log", &size);
    test_context("status %d after %s", status, log + size - MIN(size, 4000));
    CHECK(status == 0);
}

void tokenizer_tests(void) {
    RUN_IN_FOLDER(a_token_model_samples_text_wherever_it_goes);
    RUN_IN_FOLDER(without_a_tokenizer_samples_are_ids);
    RUN_IN_FOLDER(a_prompt_is_shown_as_typed_and_read_as_the_tokenizer_would);
    RUN(a_prompt_that_spells_out_bos_and_eos_gets_one_of_each);
    RUN_IN_FOLDER(any_cut_of_the_prompt_is_reported);
    RUN_IN_FOLDER(a_sample_ends_at_a_stop_token);
    RUN_IN_FOLDER(a_tuned_model_stops_at_the_separators_of_its_training_data);
    RUN_IN_FOLDER(an_empty_prompt_starts_as_a_document_does);
    RUN_IN_FOLDER(a_tokenizer_of_another_kind_is_refused_only_for_text);
    RUN(a_megabyte_of_one_character_is_encoded);
    RUN_IN_FOLDER(damaged_tokenizers_and_texts_are_encoded_or_refused);
}
