// Training runs: their schedule and folders, and what is left when one is stopped, killed or out of disk.

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/run/saver.h"

// It never ends by itself. Its warm-up never does either, so its learning rate does not depend on --steps.
#define ENDLESS \
    TRAIN_MICRO \
    " --steps 100000000 --warmup 100000000 --lr 1000 --bias-rate 0.01 --eval-every 7 --eval-batches 1"

static int saved_step(void) {
    return (int)strtol(read_metadata("run" SAVED, "step"), NULL, 10);
}

static const char *log_without_times(const char *folder) {
    return succeeds("sed 's/\"step_ms\": [0-9.]*//' %s" LOG, folder).out;
}

// Takes the run in run/ ten steps on, and compares it with one that was never stopped.
static void check_resumes_as_unbroken(const char *command) {
    int steps = saved_step() + 10;
    succeeds("train_moe --resume run --steps %d --save-every 0 --length 0", steps);
    succeeds("rm -rf whole; %s --steps %d --save-every 0 --length 0 --out whole", command, steps);
    CHECK(same_bytes("run" SAVED, "whole" SAVED));
    CHECK(strcmp(log_without_times("run"), log_without_times("whole")) == 0);
    CHECK(occurrences(read_file("run" LOG, NULL), "\"loss\"") == steps);
    CHECK(strcmp(succeeds("ls run").out, "checkpoint.safetensors\nmetrics.jsonl\n") == 0);
}

static double logged(int step, const char *key) {
    const char *line = strstr(read_file("run" LOG, NULL), until_test_ends(format("{\"step\": %d, ", step)));
    return line ? number_after(line, until_test_ends(format("\"%s\": ", key))) : NAN;
}

static void the_learning_rate_warms_up_then_falls_to_a_tenth(void) {
    succeeds(TRAIN_MICRO " --steps 10 --warmup 4 --lr 0.01 --grad-accum 3 --eval-every 4 --out run");
    static const double rates[][2] = {{1, 0.0025}, {4, 0.01}, {6, 0.00775}, {7, 0.0055}, {10, 0.001}};
    for (size_t i = 0; i < COUNT_OF(rates); i++)
        CHECK_NEAR(logged((int)rates[i][0], "lr"), rates[i][1], 1e-10);
    CHECK(logged(10, "tokens") == 10 * 3 * 2 * 8);
    const char *log = read_file("run" LOG, NULL);
    CHECK(occurrences(log, "val_loss") == 3 && contains(log, "4, \"val_loss|8, \"val_loss|10, \"val_loss"));

    succeeds("cp -r run before; train_moe --resume run");
    CHECK(same_bytes("run" SAVED, "before" SAVED) && same_bytes("run" LOG, "before" LOG));
    refuses(2, "--steps 9|step 10", "train_moe --resume run --steps 9");
    succeeds("train_moe --resume run --steps 22");
    CHECK_NEAR(logged(13, "lr"), 0.0025, 1e-10);  // on the ramp
    CHECK_NEAR(logged(16, "lr"), 0.00325, 1e-10);
    CHECK_NEAR(logged(22, "lr"), 0.001, 1e-10);
}

static void a_seed_gives_the_same_bytes_on_any_thread_count(void) {
    const char *command =
        TRAIN_MICRO " --experts 8 --top-k 4 --batch 5 --seq-len 33 --steps 4 --eval-batches 2";
    succeeds("%s --threads 1 --out one", command);
    for (int threads = 2; threads <= 5; threads += 3) {
        succeeds("rm -rf run; %s --threads %d --out run", command, threads);
        CHECK(same_bytes("one" SAVED, "run" SAVED));
        CHECK(strcmp(log_without_times("one"), log_without_times("run")) == 0);
    }
    succeeds("%s --seed 2 --out other", command);
    CHECK(!same_tensors("one" SAVED, "other" SAVED, "param."));
}

static void a_finished_run_extends_as_if_unbroken(void) {
    static const char *const routers[] = {"", "--routing expert", "--experts 1 --top-k 1 --grad-accum 2"};
    for (size_t i = 0; i < COUNT_OF(routers); i++) {
        char *command = until_test_ends(format(TRAIN_MICRO " --warmup 20 --eval-every 5 %s", routers[i]));
        succeeds("rm -rf run; %s --steps 10 --out run", command);
        check_resumes_as_unbroken(command);
    }
    succeeds("mkdir elsewhere; cd elsewhere; train_moe --resume ../run" SAVED " --steps 21");
    CHECK(saved_step() == 21);
}

static void ctrl_c_sigterm_and_sighup_save_and_exit(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        succeeds("rm -rf run");
        pid_t job = job_start("env --default-signal=HUP " ENDLESS " --save-every 0 --out run");
        CHECK(job_await_file(job, "run" LOG, 2000));
        kill(job, signals[i]);
        Outcome got = job_finish(job);
        CHECK(got.status == 0 && contains(got.out, "--resume run"));
        CHECK(number_after(got.out, "saved at step ") == saved_step());
        CHECK(occurrences(read_file("run" LOG, NULL), "\"loss\"") == saved_step());
        check_resumes_as_unbroken(ENDLESS);
    }
}

static void kill_9_at_any_moment_loses_nothing(void) {
    for (int round = 0; round < 24; round++) {
        size_t size = 0;
        read_file("run" LOG, &size);
        pid_t job = job_start(round ? "train_moe --resume run" : ENDLESS " --save-every 2 --out run");
        // Most kills fall among steps and saves, and every fourth while the program starts.
        CHECK(job_await_file(job, "run" LOG, round % 4 == 3 ? 0 : size + random_int(1, 1500)));
        usleep(random_int(0, 3000));
        kill(job, SIGKILL);
        CHECK(job_finish(job).status == 128 + SIGKILL);
    }
    CHECK(saved_step() > 0);
    check_resumes_as_unbroken(ENDLESS);
}

// The shell counts a file size limit in blocks of 512 bytes.
static void a_full_disk_leaves_the_last_checkpoint_whole(void) {
    succeeds(ENDLESS " --steps 7 --save-every 0 --out run; cp -r run before");
    refuses(1, "run" SAVED ": cannot write", "ulimit -f 100; train_moe --resume run --steps 14");
    CHECK(same_bytes("run" SAVED, "before" SAVED));
    CHECK(occurrences(succeeds("ls run").out, "\n") == 2);
    refuses(1, "run" LOG ": cannot write", "ulimit -f 400; train_moe --resume run --steps 9999");
    CHECK(same_bytes("run" SAVED, "before" SAVED));
    succeeds("rm run/best.safetensors");  // from a later step than the checkpoint
    check_resumes_as_unbroken(ENDLESS);

    refuses(1, "new" SAVED ": cannot write", "ulimit -f 10; " TRAIN_MICRO " --steps 1 --out new");
    refuses(1, "new" SAVED "|first command", "train_moe --resume new");
    succeeds(TRAIN_MICRO " --steps 1 --out new");
}

static void a_folder_belongs_to_one_run(void) {
    succeeds("for i in 1 2 3; do " TRAIN_MICRO " --steps 1 || exit; done");
    CHECK(occurrences(succeeds("ls runs/*/").out, "checkpoint.safetensors") == 3);
    succeeds(TRAIN_MICRO " --steps 1 --out a/b/c; cp -r a/b/c before");
    refuses(1, "a/b/c: already holds a run|--resume", TRAIN_MICRO " --steps 2 --out a/b/c/");
    CHECK(same_bytes("a/b/c" SAVED, "before" SAVED) && same_bytes("a/b/c" LOG, "before" LOG));
    refuses(1, "text.txt: cannot make the folder", TRAIN_MICRO " --out text.txt");

    pid_t job = job_start(ENDLESS " --out run");
    CHECK(job_await_file(job, "run" LOG, 5000));
    kill(job, SIGSTOP);
    refuses(1, "run: another run is writing", "train_moe --resume run");
    refuses(1, "run: already holds a run", TRAIN_MICRO " --out run");
    succeeds("train_moe sample --checkpoint run --length 1");
    kill(job, SIGKILL);
    CHECK(job_finish(job).status == 128 + SIGKILL);
}

static void a_run_that_diverges_keeps_its_last_good_checkpoint(void) {
    succeeds(ENDLESS " --steps 7 --out run; cp -r run before");
    static const char *const rates[] = {"1e10", "1e20", "1e30"};
    for (size_t i = 0; i < COUNT_OF(rates); i++) {
        refuses(1, "not finite|run" SAVED "|--lr",
                "train_moe --resume run --steps 99 --warmup 0 --lr %s --save-every 1", rates[i]);
        CHECK(same_bytes("run" SAVED, "before" SAVED));
        const char *log = read_file("run" LOG, NULL);
        CHECK(contains(read_file("run/diverged.json", NULL), "{\"step\": |\"what\": "));
        CHECK(!strstr(log, "nan") && !strstr(log, "inf"));
    }
    refuses(1, "step 8: the gradient is not finite", "train_moe --resume run --steps 99 --z-weight 1e30");
    check_resumes_as_unbroken(ENDLESS);
}

static double loss_of(const char *checkpoint) {
    return number_after(succeeds("train_moe eval --checkpoint %s --data text.txt", checkpoint).out, ": ");
}

static void a_far_worse_checkpoint_does_not_replace_the_only_good_one(void) {
    succeeds(TRAIN_MICRO " --steps 150 --lr 0.02 --length 0 --out 'my run'; cp -r 'my run' before");
    succeeds("train_moe --resume 'my run' --steps 170 --save-every 5 --length 0");
    CHECK(occurrences(succeeds("ls 'my run'").out, "\n") == 2);

    // In the first, only the last update does the harm, and no logged training loss shows it.
    static const char *const mistakes[] = {"--steps 151 --lr 30", "--steps 170 --lr 3 --save-every 4"};
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        succeeds("rm -r 'my run'; cp -r before 'my run'");
        const char *err = succeeds("train_moe --resume 'my run' --length 0 %s", mistakes[i]).err;
        CHECK(loss_of("'my run'") > loss_of("before") + 1);
        shell(MAY_LEAK "train_moe --resume 'my run' --steps 180 --lr 300 --length 0");  // worse again
        CHECK(same_bytes("my run/good-step-150.safetensors", "before" SAVED));

        const char *way_back = strstr(err, "    mv ");
        if (!CHECK(way_back && contains(err, "has diverged|--resume 'my run'"))) continue;
        succeeds("%.*s && train_moe --resume 'my run' --length 0", (int)strcspn(way_back, "\n"), way_back);
        CHECK(same_bytes("my run" SAVED, "before" SAVED) && same_bytes("my run" LOG, "before" LOG));
    }
}

static void a_fine_tune_that_ruins_its_model_says_so(void) {
    succeeds(TRAIN_MICRO " --steps 90 --lr 0.02 --length 0 --out trained");
    const char *init = "train_moe --init trained --data text.txt --steps 9 --length 0";
    CHECK(contains(succeeds("%s --lr 3 --out ruined", init).err, "has diverged|at step 0|--resume ruined"));
    CHECK(same_tensors("ruined/good-step-0.safetensors", "trained" SAVED, "param."));
    CHECK(!contains(succeeds("%s --lr 0.001 --out tuned", init).err, "diverged"));
    CHECK(!exists("tuned/good-step-0.safetensors"));
}

// The letters' frequencies are learnt at once. After that there is nothing to learn but the text itself.
static void a_run_that_overfits_keeps_and_names_its_best_weights(void) {
    write_text("few.txt", random_letters(400));
    write_text("val.txt", random_letters(400));
    const char *train =
        "train_moe " MICRO
        " --batch 8 --data few.txt --val-data val.txt --lr 0.02 --warmup 0 --final-lr 1 --length 0";
    Outcome got = succeeds("%s --steps 200 --out run", train);
    CHECK(contains(got.err, "makes 32.00 passes") &&
          contains(got.out, "use the best|best        run/best.safetensors"));
    double lowest = INFINITY;
    for (int step = 25; step <= 200; step += 25) {
        lowest = fmin(lowest, number_after(read_file("run" LOG, NULL),
                                           until_test_ends(format("{\"step\": %d, \"val_loss\": ", step))));
    }
    CHECK(occurrences(read_file("run" LOG, NULL), "val_loss") == 8 &&
          number_after(got.out, "validation loss ") > lowest + 0.1);
    const char *again =
        "train_moe --init run/best.safetensors --data few.txt --val-data val.txt --lr 0 --steps 1";
    CHECK_NEAR(number_after(succeeds("%s", again).out, "validation loss "), lowest, 0.01);

    // The best may be the weights that a run resumes from, or those from before that.
    int best = (int)strtol(read_metadata("run/best.safetensors", "step"), NULL, 10);
    CHECK(!contains(succeeds("%s --steps %d --out parts", train, best).out, "best") &&
          !exists("parts/best.safetensors"));
    succeeds("train_moe --resume parts --steps 150 && train_moe --resume parts --steps 200");
    CHECK(same_tensors("run/best.safetensors", "parts/best.safetensors", "param."));
    CHECK(contains(succeeds("train_moe --resume parts --steps 201 --val-data text.txt").err,
                   "is now good-step-"));
    CHECK(same_tensors("run/best.safetensors",
                       until_test_ends(format("parts/good-step-%d.safetensors", best)), "param."));
}

static double validation_loss(const char *command, const char *options) {
    succeeds("rm -rf run; %s --steps 1 --lr 0 --length 0 --out run %s", command, options);
    return logged(1, "val_loss");
}

// The held-out tenth has 499 windows of four tokens, so the choice among them shows.
static void validation_is_on_the_same_text_at_any_batch(void) {
    succeeds(TRAIN_MICRO " --seq-len 4 --steps 60 --lr 0.02 --length 0 --out trained");
    const char *init = "train_moe --init trained --data text.txt", *fresh = TRAIN_MICRO " --seq-len 4";
    CHECK_NEAR(validation_loss(fresh, "--batch 1 --grad-accum 8"), validation_loss(fresh, "--batch 8"), 1e-6);
    double usual = validation_loss(init, "");
    CHECK_NEAR(validation_loss(init, "--batch 7"), usual, 1e-6);
    CHECK_NEAR(validation_loss(init, "--batch 16 --eval-batches 20"), usual, 1e-6);

    double few = validation_loss(init, "--batch 3 --eval-batches 2");
    CHECK(fabs(few - usual) > 1e-3);
    CHECK_NEAR(number_after(succeeds("train_moe --resume run --batch 5").out, "loss "), few, 1e-4);
    CHECK_NEAR(validation_loss(init, "--batch 1 --eval-windows 6"), few, 1e-6);
    refuses(2, "--eval-batches or --eval-windows", "%s --eval-batches 1 --eval-windows 1", init);
    refuses(2, "--eval-span 6|multiple of --seq-len 4", "%s --eval-span 6", init);
    refuses(2, "--eval-span 4000|2000 held-out", "%s --eval-span 4000", init);
}

static void resuming_an_imported_model_does_not_lose_it(void) {
    succeeds(TRAIN_MICRO " --steps 90 --lr 0.02 --length 0 --out trained; mkdir run");
    edit_header("trained" SAVED, "run" SAVED, "\"step\":\"90\"", "\"step\":\"0\" ");
    succeeds("cp -r run before; train_moe --resume run --steps 2 --warmup 0 --lr 3 --length 0");
    CHECK(same_bytes("run/good-step-0.safetensors", "before" SAVED));
}

static void a_run_that_fails_at_once_leaves_its_folder_free(void) {
    succeeds(TRAIN_MICRO " --steps 3 --out wanted");
    static const char *const mistakes[] = {"--z-weight 1e30", "--lr 1e30", "--vocab-size 50"};
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        refuses(1, "", "rm -rf run; " TRAIN_MICRO " --steps 9 --out run %s", mistakes[i]);
        succeeds(TRAIN_MICRO " --steps 3 --out run");
        CHECK(same_bytes("run" SAVED, "wanted" SAVED) && !exists("run/diverged.json"));
        CHECK(strcmp(log_without_times("run"), log_without_times("wanted")) == 0);
    }
    // A model that was put there is no false start, though it is at step 0.
    refuses(1, "", "rm -rf run; " TRAIN_MICRO " --z-weight 1e30 --out run");
    edit_header("run" SAVED, "run" SAVED, "\"data\":", "\"note\":");
    refuses(1, "already holds a run", TRAIN_MICRO " --out run");
}

// Step 0's moments are left out of its checkpoint, which still resumes to the same bytes.
static void a_run_resumes_from_step_0(void) {
    refuses(1, "step 1: the gradient", ENDLESS " --z-weight 1e30 --out run");
    CHECK(saved_step() == 0 && !strstr(read_file("run" SAVED, NULL) + 8, "adam_m"));
    succeeds("train_moe --resume run --z-weight 0.001 --steps 7");
    check_resumes_as_unbroken(ENDLESS);
}

// Mounting a small disk needs user namespaces or root.
static void a_disk_with_room_for_one_checkpoint_is_refused_at_the_start(void) {
    const char *on_disk =
        "mkdir -p disk; unshare -rm sh -c 'mount -t tmpfs -o size=%dk none disk && " TRAIN_MICRO
        " --steps 3 --save-every 1 --out disk/run'";
    Outcome got = shell(until_test_ends(format(MAY_LEAK "%s", on_disk)), 240);
    CHECK(got.status == 1 && contains(got.err, "the disk has room for|the run needs") &&
          !strstr(got.err, "step 1"));
    succeeds(on_disk, 400);
}

static void nohup_outlives_sighup_and_a_second_ctrl_c_quits(void) {
    pid_t job = job_start("nohup " ENDLESS " --out run");
    CHECK(job_await_file(job, "run" LOG, 1));
    kill(job, SIGHUP);
    size_t size = 0;
    read_file("run" LOG, &size);
    CHECK(job_await_file(job, "run" LOG, size + 5000));
    kill(job, SIGTERM);
    CHECK(job_finish(job).status == 0);

    job =
        job_start(TRAIN_MICRO " --batch 256 --seq-len 256 --grad-accum 65536 --out long");  // a step of hours
    CHECK(job_await_file(job, "long" SAVED, 1));
    kill(job, SIGINT);
    while (!contains(read_file(".job.err", NULL), "Ctrl-C again")) usleep(1000);
    usleep(200000);
    kill(job, SIGINT);
    CHECK(job_finish(job).status == 128 + SIGINT);
}

static void the_resume_hint_can_be_pasted(void) {
    pid_t job = job_start(ENDLESS " --out \"it's \\$my run\"");
    CHECK(job_await_file(job, "it's $my run" LOG, 1));
    kill(job, SIGTERM);
    Outcome got = job_finish(job);
    const char *hint = strstr(got.out, "--resume ");
    if (CHECK(hint)) succeeds("train_moe --steps %.0f %s", number_after(got.out, "at step ") + 1, hint);
}

static void a_warm_up_that_was_not_given_shrinks_to_fit(void) {
    succeeds(TRAIN_MICRO " --steps 20 --lr 0.01 --out run");
    CHECK_NEAR(logged(10, "lr"), 0.01, 1e-10);
    CHECK_NEAR(logged(20, "lr"), 0.001, 1e-10);
    succeeds("mv run first; train_moe --init first --data text.txt --steps 4 --out run");
    CHECK_NEAR(logged(2, "lr"), 0.01, 1e-10);
    succeeds("train_moe --resume run --steps 60");
    CHECK_NEAR(logged(50, "lr"), 0.01, 1e-10);
    succeeds("rm -r run; " TRAIN_MICRO " --steps 20 --lr 0.01 --warmup 50 --out run");
    CHECK_NEAR(logged(20, "lr"), 0.004, 1e-10);
}

static void saves_are_spaced_by_their_cost(void) {
    Session s = {.o = options_defaults()};
    static const double cases[][2] = {{0.001, 10}, {1, 200}, {5, 600}, {30, 1500}};  // a save, and the gap
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Saver saver = {.last_cost = cases[i][0]};
        CHECK_NEAR(saver_interval(cases[i][0]), cases[i][1], 1e-9);
        saver.last_end = seconds_now() - cases[i][1];
        CHECK(saver_is_due(&saver, &s));
        saver.last_end += 1e6;
        CHECK(!saver_is_due(&saver, &s));
    }
    const char *err = succeeds(TRAIN_MICRO " --steps 20 --save-every 1 --eval-every 1").err;
    const char *line = strstr(err, "wall time");
    if (!CHECK(line && contains(line, "% steps|% validation|% saving|% the rest"))) return;
    CHECK(number_after(line, "validation, ") > 0 && number_after(line, "saving, ") >= 0);
}

static void a_timing_run_writes_no_checkpoint(void) {
    const char *out = succeeds(TRAIN_MICRO " --steps 12 --save-every 1 --save no --out timed").out;
    CHECK(contains(out, "validation loss|metrics") && !contains(out, "checkpoint"));
    succeeds("! ls timed | grep safetensors && test $(grep -c step_ms timed/metrics.jsonl) = 12");
    refuses(1, "checkpoint", "train_moe --resume timed");
    CHECK(!contains(shell(TRAIN_MICRO " --steps 9 --lr 1e30 --save no --out lost").err, "good checkpoint"));
    refuses(1, "timed: already holds|no checkpoint", TRAIN_MICRO " --out timed");
    succeeds(TRAIN_MICRO " --steps 1 --save no --out lost");
    // The checkpoint of a false start would pass for that of the run which took its folder.
    refuses(1, "not finite", TRAIN_MICRO " --steps 9 --lr 1e30 --out reused");
    succeeds(TRAIN_MICRO " --steps 2 --keep-every 2 --save no --out reused");
    CHECK(!exists("reused" SAVED));
    refuses(1, "found a file|--init", "train_moe --resume reused/weights-step-000002.safetensors");
    // Only the next run that asks for it goes without.
    succeeds(TRAIN_MICRO
             " --steps 1 --out run && cp -r run before && train_moe --resume run --steps 2 --save no");
    succeeds(
        "cmp run/checkpoint.safetensors before/checkpoint.safetensors && train_moe --resume run --steps 2");
    succeeds("! cmp run/checkpoint.safetensors before/checkpoint.safetensors");
}

void run_tests(void) {
    RUN_IN_FOLDER(a_run_that_overfits_keeps_and_names_its_best_weights);
    RUN_IN_FOLDER(a_timing_run_writes_no_checkpoint);
    RUN_IN_FOLDER(a_far_worse_checkpoint_does_not_replace_the_only_good_one);
    RUN_IN_FOLDER(a_fine_tune_that_ruins_its_model_says_so);
    RUN_IN_FOLDER(validation_is_on_the_same_text_at_any_batch);
    RUN_IN_FOLDER(resuming_an_imported_model_does_not_lose_it);
    RUN_IN_FOLDER(a_run_that_fails_at_once_leaves_its_folder_free);
    RUN_IN_FOLDER(a_run_resumes_from_step_0);
    if (system("unshare -rm true 2>/dev/null") == 0) {
        RUN_IN_FOLDER(a_disk_with_room_for_one_checkpoint_is_refused_at_the_start);
    }
    RUN_IN_FOLDER(nohup_outlives_sighup_and_a_second_ctrl_c_quits);
    RUN_IN_FOLDER(the_resume_hint_can_be_pasted);
    RUN_IN_FOLDER(a_warm_up_that_was_not_given_shrinks_to_fit);
    RUN_IN_FOLDER(saves_are_spaced_by_their_cost);
    RUN_IN_FOLDER(the_learning_rate_warms_up_then_falls_to_a_tenth);
    RUN_IN_FOLDER(a_seed_gives_the_same_bytes_on_any_thread_count);
    RUN_IN_FOLDER(a_finished_run_extends_as_if_unbroken);
    RUN_IN_FOLDER(ctrl_c_sigterm_and_sighup_save_and_exit);
    RUN_IN_FOLDER(kill_9_at_any_moment_loses_nothing);
    RUN_IN_FOLDER(a_full_disk_leaves_the_last_checkpoint_whole);
    RUN_IN_FOLDER(a_folder_belongs_to_one_run);
    RUN_IN_FOLDER(a_run_that_diverges_keeps_its_last_good_checkpoint);
}
