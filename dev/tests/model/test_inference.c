// What only inference does: the key/value cache, the sampling window, and holding one layer's activations.

#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/sampling.h"
#include "dev/tests/support/suites.h"
#include "moe/base/threads.h"
#include "moe/commands/commands.h"

// ----------------------------------------------------------------------------------------------------------
// The cache

// Each model makes two texts, so the second starts on a cache that is full of the first.
static void cached_text_is_the_uncached_text(const Subject *subject) {
    for (int trial = 0; trial < 60; trial++) {
        char *model = random_variant();
        char *options = format("%s %s%s", model, random_recipe(), trial == 0 ? " --seq-len 700" : "");
        Rig *plain = rig_open(subject, "%s", options);
        Rig *cached = rig_open_for(trial % 4 == 3 ? TRAIN : SAMPLE, subject, options);
        for (int text = 0; text < 2; text++) check_greedy_text(cached, plain, subject->tolerance);
        rig_close(plain);
        rig_close(cached);
        free(options);
        free(model);
    }
}

static void threads_change_no_bit_of_a_sample(void) {
    for (int trial = 0; trial < 15; trial++) {
        char *model = random_variant();
        char *options = format("%s --seq-len 12 --threads %d", model, random_int(2, 7));
        Rig *many = rig_open_for(SAMPLE, &cpu_subject, options);
        Rig *one = rig_open(&cpu_subject, "%s --threads 1", options);
        for (int start = 0; start < 12; start += start ? 1 : 9) {
            int length = start ? 1 : 9;
            CHECK_TENSOR("the logits", run_piece(many, one->inputs, start, length),
                         run_piece(one, one->inputs, start, length), one->o.vocab_size, 0);
        }
        rig_close(one);
        rig_close(many);
        free(options);
        free(model);
    }
}

// ----------------------------------------------------------------------------------------------------------
// One layer's activations

static void inference_gives_the_same_loss_and_routing(void) {
    for (int trial = 0; trial < 30; trial++) {
        char *model = random_variant();
        // The first has more tokens than the head takes at once.
        char *options =
            format("%s %s%s", model, random_recipe(), trial == 0 ? " --batch 3 --seq-len 400" : "");
        Rig *whole = rig_open(&f64_subject, "%s", options);
        Rig *evaluated = rig_open_for(EVAL, &f64_subject, options);
        Rig *inspected = rig_open_for(INSPECT, &f64_subject, options);
        rig_forward(whole, 0, false);
        rig_forward(evaluated, 0, false);
        rig_forward(inspected, 0, false);
        CHECK_NEAR(evaluated->report.loss / whole->report.loss, 1, 1e-14);
        for (int l = first_moe_layer(&whole->o); l < whole->o.layers; l++) {
            CHECK(evaluated->report.layers[l].aux == whole->report.layers[l].aux);
            for (TensorKind kind = ACT_ROUTER; kind <= ACT_GATES; kind++) {
                check_tensor(inspected, whole, (TensorId){kind, l}, 0);
            }
        }
        rig_close(whole);
        rig_close(evaluated);
        rig_close(inspected);
        free(options);
        free(model);
    }
}

// The bytes that a model takes beside its weights.
static double working_memory(Command command, const char *options) {
    Options o = parse_options(options);
    o.command = command;
    Params params = params_list(&o);
    omp_set_num_threads(1);
    double bytes = (double)cpu_backend.measure(&o, false).bytes - (double)(params.total * sizeof(float));
    free(params.list);
    options_free(&o);
    return bytes;
}

static void inference_holds_only_what_it_needs(void) {
    double base = working_memory(EVAL, "--layers 1");
    CHECK_NEAR(working_memory(EVAL, "--layers 20") / base, 1, 0.02);
    CHECK_NEAR(working_memory(EVAL, "--layers 1 --vocab-size 10256") - base, 4.0 * PREFILL_TOKENS * 10000,
               1e3);

    // A position adds its key and value in each layer. Its rotary angles and scores are under 100 floats
    // more.
    double sampling = working_memory(SAMPLE, "--batch 1 --seq-len 1000");
    double per_token = (working_memory(SAMPLE, "--batch 1 --seq-len 9000") - sampling) / 8000 / sizeof(float);
    CHECK(per_token >= 4 * 2 * 128 && per_token < 4 * 2 * 128 + 100);
    CHECK_NEAR(working_memory(SAMPLE, "--batch 1 --seq-len 1000 --vocab-size 10256") - sampling, 4e4, 1e3);
}

// ----------------------------------------------------------------------------------------------------------
// The window

enum { MOST_IDS = 1400 };

// Has the program extend ids [first, end) greedily, and stores the new ones after them.
static void extend(int32_t *ids, int first, int end, int length, int seq_len) {
    char *prompt = until_test_ends(allocate(MOST_IDS, 8)), *at = prompt;
    for (int i = first; i < end; i++) at += sprintf(at, "%d,", ids[i]);
    char *text = (char *)succeeds(
                     "train_moe sample --checkpoint run --temperature 0 --seq-len %d --length %d "
                     "--prompt-ids %s",
                     seq_len, length, prompt)
                     .out;
    for (int i = first; i < end + length; i++) ids[i] = (int32_t)strtol(text, &text, 10);
}

// One long sample must equal a fresh start at each token, from the window that the manual describes.
static void check_window(int seq_len, int prompt, int length) {
    int32_t whole[MOST_IDS] = {0}, stepped[MOST_IDS] = {0};
    for (int i = 0; i < prompt; i++) whole[i] = stepped[i] = random_int(0, 49);
    extend(whole, 0, prompt, length, seq_len);
    for (int end = prompt, first = MAX(0, prompt - seq_len); end < prompt + length; end++) {
        extend(stepped, first, end, 1, seq_len);
        if (end - first == seq_len) first = end - seq_len / 2;
    }
    CHECK(memcmp(whole, stepped, sizeof whole) == 0);
}

static void a_full_window_drops_its_older_half(void) {
    write_shard("ids.bin", BARE_IDS, random_ids(2000, 50), 2000);
    // Large weights, so that every token of the window bears on the next.
    succeeds("train_moe --data ids.bin --vocab-size 50 " MICRO
             " --in-std 0.5 --out-std 0.5 --steps 1 --out run");
    check_window(8, 3, 20);
    check_window(7, 11, 12);
    check_window(1, 2, 3);
    check_window(1200, 1197, 6);  // several pieces
}

// ----------------------------------------------------------------------------------------------------------
// Threads

static void threads_give_up_the_cores_that_others_take(void) {
    CHECK(threads_that_fit(8, 7.8, 500) == 8);
    CHECK(threads_that_fit(8, 5.5, 3) == 8);  // they are idle, and nobody else wants the cores
    CHECK(threads_that_fit(8, 5.5, 500) == 5);
    CHECK(threads_that_fit(2, 1.5, 500) == 1);
    CHECK(threads_that_fit(2, 0.3, 500) == 1);
}

#if HAS_OPENMP

static int threads_for(int asked, double layer_bytes) {
    omp_set_num_threads(8);
    threads_fit_bytes(asked, layer_bytes);
    return omp_get_max_threads();
}

static void sampling_threads_follow_the_weights(void) {
    unsetenv("OMP_NUM_THREADS");
    unsetenv("GOMP_SPINCOUNT");
    CHECK(threads_for(0, 14e6) == 2);
    setenv("GOMP_SPINCOUNT", "3000", true);
    CHECK(threads_for(0, 1.1e6) == 1 && threads_for(0, 3e6) == 3 && threads_for(0, 14e6) == 8);
    CHECK(threads_for(8, 1e3) == 8);
    unsetenv("GOMP_SPINCOUNT");
}

// So small a model samples on one thread, and --profile measures the machine's peak after a run's sample.
static void a_sample_gives_its_threads_back(void) {
    succeeds(TRAIN_MICRO " --steps 1 --out run");
    unsetenv("OMP_NUM_THREADS");
    omp_set_num_threads(2);
    char *words[] = {"train_moe", "sample", "--checkpoint", "run", NULL};
    Session s = {.backend = cpu_subject.backend, .o = options_parse(COUNT_OF(words) - 1, words)};
    session_open(&s);
    session_load(&s);
    print_sample(&s, (Tokens){0}, 0);
    CHECK(omp_get_max_threads() == 2);
    session_close(&s);
}

#endif

void inference_tests(void) {
    RUN_AS("cached_text_is_the_uncached_text", "cpu", cached_text_is_the_uncached_text(&cpu_subject));
    RUN_AS("cached_text_is_the_uncached_text", "float64", cached_text_is_the_uncached_text(&f64_subject));
    RUN(threads_change_no_bit_of_a_sample);
    RUN(inference_gives_the_same_loss_and_routing);
    RUN(inference_holds_only_what_it_needs);
    RUN_IN_FOLDER(a_full_window_drops_its_older_half);
    RUN(threads_give_up_the_cores_that_others_take);
#if HAS_OPENMP
    RUN(sampling_threads_follow_the_weights);
    RUN_IN_FOLDER(a_sample_gives_its_threads_back);
#endif
}
