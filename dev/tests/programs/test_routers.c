// Studying a trained router: inspect, the agreement of two checkpoints, and the weights that a run keeps.

#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"

#define INSPECT "train_moe inspect --checkpoint sorter --data a.txt"
#define KEEPING TRAIN_MICRO " --warmup 99 --length 0 --eval-batches 1"
#define KEPT(step) "/weights-step-00000" #step ".safetensors"

enum { C = 16 };  // MICRO's width

static void set_router(const char *path, int expert, double weight) {
    set_tensor(path, "param.layers.0.router", (size_t)expert * C, C, weight);
}

// In layer 0, attention adds nothing, 'z' picks experts 5 and then 6, and any other byte 2 and then 3.
// In layer 1 every token ties, and picks 0 and 1. a.txt has 8 tokens and z.txt has 24.
static void make_sorter(void) {
    succeeds(TRAIN_MICRO " --experts 8 --steps 1 --out sorter");
    succeeds("printf 'aaaa\\033aaa' >a.txt; printf zzzzzzzzzzzzzzzzzzzzzzzz >z.txt");
    set_tensor("sorter" SAVED, "param.layers.1.router", 0, (size_t)8 * C, 0);
    set_tensor("sorter" SAVED, "param.layers.0.attn_out", 0, (size_t)C * C, 0);
    set_tensor("sorter" SAVED, "param.embed", 0, (size_t)256 * C, 1);
    set_tensor("sorter" SAVED, "param.embed", (size_t)'z' * C, C, -1);
    static const double weights[] = {0, 0, 1, 0.5, 0, -1, -0.5, 0};
    for (int e = 0; e < 8; e++) set_router("sorter" SAVED, e, weights[e]);
}

static void inspect_shows_which_expert_takes_what(void) {
    make_sorter();
    const char *out = succeeds(INSPECT).out;
    CHECK(contains(out, "in layer 1\n\n[0]aaaa\\x1baaa\n|over 8 tokens"));
    CHECK(contains(out, "Layer 0\nexpert    load  fires with   typical tokens\n     0    0.0%"));
    CHECK(contains(out, "\n     3   50.0%     2  100%"));
    CHECK(contains(strstr(out, "Layer 1"), "\n     0   50.0%     1  100%|\n     1   50.0%|\n     7    0.0%"));

    out = succeeds(INSPECT " z.txt --layer 0 --top-k 1 --length 0").out;
    CHECK(contains(out, "Layer 0|file 1 is a.txt|file 2 is z.txt") && !contains(out, "aaaa"));
    CHECK(!contains(out, "Layer 1") && !contains(out, "fires with"));
    CHECK(contains(out, "\n     2   25.0%  100.0%     0.0%    'a' '\\x1b'\n"));
    CHECK(contains(out, "\n     5   75.0%    0.0%   100.0%    'z'\n"));
    CHECK(contains(succeeds(INSPECT " --layer 0").out, "in layer 0\n\n[2]aaaa"));

    Outcome got = on_terminal(INSPECT);
    CHECK(got.status == 0 && contains(got.out, "48;5;217maaaa\\x1baaa\033[0m") && !contains(got.out, "[0]"));
    CHECK(!strchr(on_terminal("NO_COLOR=1 " INSPECT).out, '\033'));
    refuses(2, "--layer|0 to 1", INSPECT " --layer 2");
    succeeds(TRAIN_MICRO " --steps 1 --experts 1 --top-k 1 --out dense");
    refuses(1, "dense: |no router", "train_moe inspect --checkpoint dense --data a.txt");
}

static void inspect_writes_json(void) {
    make_sorter();
    const char *out = succeeds(INSPECT " z.txt --json").out;
    CHECK(out ==
          strstr(out,
                 "{\"tokens\": 32, \"files\": [{\"path\": \"a.txt\", \"tokens\": 8}, "
                 "{\"path\": \"z.txt\", \"tokens\": 24}], \"layers\": [{\"layer\": 0, \"experts\": ["));
    CHECK(contains(out,
                   "{\"share\": 0.125, \"by_file\": [0.5, 0], \"together\": [0, 0, 8, 8, 0, 0, 0, 0], "
                   "\"typical\": [{\"id\": 97, \"text\": \"a\"}, {\"id\": 27, \"text\": \"\\\\x1b\"}]}"));
    CHECK(
        contains(out, "{\"share\": 0.375, \"by_file\": [0, 0.5], \"together\": [0, 0, 0, 0, 0, 24, 24, 0]"));
    CHECK(contains(out, "{\"layer\": 1, \"experts\": [{\"share\": 0.5, ") && occurrences(out, "\n") == 1);
}

static void two_checkpoints_agree_on_a_share_of_the_picks(void) {
    make_sorter();
    succeeds("cp -r sorter moved");
    set_router("moved" SAVED, 7, -0.75);  // 'z' now picks 5 and 7, so 24 of layer 0's 64 picks differ
    // By chance: 8 tokens of 32 pick 2 and 3, and 24 pick 5, so (2 * 8 * 8 + 24 * 24) / 32 of the 64.
    const char *out = succeeds(INSPECT " z.txt --against moved sorter --json").out;
    CHECK(
        contains(out,
                 "{\"tokens\": 32, \"against\": [{\"checkpoint\": \"moved\", \"step\": 1, \"layers\": ["
                 "{\"layer\": 0, \"agreement\": 0.625, \"chance\": 0.34375}, "
                 "{\"layer\": 1, \"agreement\": 1, \"chance\": 1}]}, "
                 "{\"checkpoint\": \"sorter\", \"step\": 1, \"layers\": [{\"layer\": 0, \"agreement\": 1, "));
    out = succeeds(INSPECT " z.txt --against moved --layer 0").out;
    CHECK(contains(out, "moved, at step 1|\n    0   62.5%      34.4%\n") && !contains(out, "\n    1 "));
    // An option applies to both, and otherwise each has its own top-k: 1 pick is shared, of 1.5.
    CHECK(contains(succeeds(INSPECT " z.txt --against moved --top-k 1").out, "\n    0  100.0%"));
    edit_header("sorter" SAVED, "moved" SAVED, "\"top-k\":\"2\"", "\"top-k\":\"1\"");
    CHECK(contains(succeeds(INSPECT " --against moved").out, "\n    0   66.7%"));

    succeeds(KEEPING " --steps 1 --experts 8 --dim 8 --seq-len 4 --out narrow; " INSPECT " --against narrow");
    static const char *const others[][2] = {{"--experts 4", "4 experts, not 8"},
                                            {"--layers 1", "1 layers, not 2"},
                                            {"--vocab-size 300", "300 token ids, not 256"}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        succeeds("rm -rf other; " KEEPING " --steps 1 --experts 8 %s --out other", others[i][0]);
        refuses(1, others[i][1], INSPECT " --against moved other");
    }
    succeeds("mkdir ids");
    write_shard("ids/ids.bin", SHARD_16, random_ids(200, 2), 200);
    write_tokenizer("ids/tokenizer.safetensors", "a|b");
    succeeds("train_moe --data ids " MICRO " --experts 8 --vocab-size 256 --steps 1 --length 0 --out tokens");
    refuses(1, "tokens: cannot be compared with sorter|another tokenizer", INSPECT " --against tokens");
}

static void kept_weights_are_those_of_their_step(void) {
    succeeds(KEEPING " --steps 7 --keep-every 3 --save-every 1 --out run");
    CHECK(occurrences(succeeds("ls run").out, "\n") == 4 && exists("run" KEPT(3)));
    succeeds(KEEPING " --steps 6 --out six; " KEEPING " --steps 7 --out seven");
    CHECK(same_tensors("run" KEPT(6), "six" SAVED, "param.") && same_tensors("run" SAVED, "seven" SAVED, ""));
    CHECK(!strstr(read_file("run" KEPT(6), NULL) + 8, "adam_"));
    CHECK(strcmp(read_metadata("run" KEPT(6), "step"), "6") == 0);

    succeeds("head -c 99 text.txt >short.txt");
    static const char *const commands[] = {"eval --data short.txt", "sample --length 9", "describe",
                                           "inspect --data short.txt", "dump --data text.txt --out dump"};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        succeeds("train_moe %s --checkpoint run" KEPT(6), commands[i]);
    }
    succeeds("train_moe --data text.txt --init run" KEPT(6) " --steps 3 --out tuned");
    CHECK(!exists("tuned" KEPT(3)));
    refuses(1, "use --init", "train_moe --resume run" KEPT(6));
}

static void resuming_drops_only_the_runs_own_later_weights(void) {
    succeeds(KEEPING " --steps 3 --keep-every 2 --out run; cp run" SAVED " third");
    succeeds("train_moe --resume run --steps 8; cp -r run whole");
    // As if it had been killed while it kept step 8, with step 3 as its last checkpoint.
    succeeds("cp third run" SAVED "; mv run" KEPT(8) " run" KEPT(8) ".unfinished");
    CHECK(contains(succeeds("train_moe --resume run --steps 5").err, "weights kept after step 3|2 files"));
    CHECK(strcmp(succeeds("ls run | grep -c weights").out, "2\n") == 0 && exists("run" KEPT(2)));
    CHECK(same_tensors("run" KEPT(4), "whole" KEPT(4), ""));

    // Another run's weights, from a step that this one never reached, and then a user's copy of a checkpoint.
    succeeds("cp whole" KEPT(8) " run");
    refuses(1, "000008.safetensors: is not from this run", "train_moe --resume run --steps 8");
    CHECK(same_bytes("run" KEPT(8), "whole" KEPT(8)));
    succeeds("rm run" KEPT(8) "; cp run" SAVED " run" KEPT(5) "; cp third run" SAVED);
    refuses(1, "000005.safetensors: is not from this run", "train_moe --resume run --steps 8");
    CHECK(exists("run" KEPT(5)));
    succeeds("rm whole" SAVED " whole" LOG);
    refuses(1, "is not from this run", KEEPING " --steps 1 --out whole");
    CHECK(occurrences(succeeds("ls whole").out, "weights") == 4);
}

// A checkpoint takes 170 kB and the weights 57 kB. Mounting a small disk needs user namespaces or root.
#define SMALL_DISK "mkdir -p disk; unshare -rm sh -c 'mount -t tmpfs -o size=600k none disk && "

static void a_disk_too_small_for_the_kept_weights_is_refused(void) {
    refuses(1, "the kept weights need|Raise --keep-every",
            SMALL_DISK KEEPING " --steps 9 --keep-every 1 --out disk/run'");
    succeeds(SMALL_DISK KEEPING " --steps 9 --keep-every 3 --out disk/run && test -f disk/run" KEPT(9) "'");
}

// The pipe is full from the start, so the run waits at its first line, having saved step 0, until the shell
// has made its change.
#define MEDDLED(out, change)                                               \
    "(dd if=/dev/zero of=/dev/stdout oflag=nonblock 2>/dev/null; " KEEPING \
    " --steps 2 --keep-every 2 --out " out                                 \
    " 2>&1) | "                                                            \
    "(for i in $(seq 6000); do test -e " out SAVED " && break; sleep 0.01; done; " change "; tr -d \"\\0\")"

static void kept_weights_give_way_and_the_run_goes_on(void) {
    const char *out = succeeds(MEDDLED("run", "echo mine >run" KEPT(2))).out;
    CHECK(contains(out, "is not kept: another file has that name|wall time"));
    CHECK(strcmp(read_file("run" KEPT(2), NULL), "mine\n") == 0);

    out = succeeds(SMALL_DISK MEDDLED("disk", "head -c 350000 /dev/zero >disk/filler") "'")
              .out;  // 200 kB are left
    CHECK(contains(out, "is not kept: the disk would have no room for the next checkpoint|wall time"));
}

static void dense_layers_are_passed_over(void) {
    Outcome got = on_terminal(KEEPING " --layers 4 --dense-layers 2 --steps 2 --keep-every 1 --out run");
    CHECK(got.status == 0 && contains(got.out, "experts from layer 2;|  layer 2 |  layer 3 ") &&
          !contains(got.out, "  layer 1 "));
    const char *log = read_file("run" LOG, NULL);
    CHECK(contains(log, "\"layers\": [{\"layer\": 2, ") && occurrences(log, "\"layer\":") == 2 * 2);

    succeeds("head -c 99 text.txt >short.txt");
    const char *inspect = "train_moe inspect --checkpoint run --data short.txt";
    const char *out = succeeds("%s", inspect).out;
    CHECK(contains(out, "in layer 3\n|Layer 2\n|Layer 3\n") && occurrences(out, "\nLayer ") == 2);
    out = succeeds("%s --against run" KEPT(2), inspect).out;
    CHECK(contains(out, "chance\n    2  100.0%|\n    3  100.0%"));
    refuses(2, "--layer 1 is dense|2 to 3", "%s --layer 1", inspect);
    succeeds(KEEPING " --layers 4 --steps 1 --out routed");
    refuses(1, "0 dense layers, not 2", "%s --against routed", inspect);
}

// Every expert takes every token, so training and evaluation route alike, given room for more than k picks.
static void eval_of_expert_choice_has_room_for_its_capacity(void) {
    succeeds(TRAIN_MICRO
             " --routing expert --top-k 1 --capacity-factor 4 --steps 60 --lr 0.02 --length 0 --out run");
    const char *eval = "train_moe eval --checkpoint run --data text.txt %s";
    const char *usual = succeeds(eval, "").out;
    CHECK(strcmp(usual, succeeds(eval, "--top-k 4").out) == 0);
    CHECK(number_after(succeeds(eval, "--capacity-factor 1").out, ": ") > number_after(usual, ": "));
}

void router_tests(void) {
    RUN_IN_FOLDER(eval_of_expert_choice_has_room_for_its_capacity);
    RUN_IN_FOLDER(inspect_shows_which_expert_takes_what);
    RUN_IN_FOLDER(inspect_writes_json);
    RUN_IN_FOLDER(two_checkpoints_agree_on_a_share_of_the_picks);
    RUN_IN_FOLDER(kept_weights_are_those_of_their_step);
    RUN_IN_FOLDER(resuming_drops_only_the_runs_own_later_weights);
    RUN_IN_FOLDER(a_disk_too_small_for_the_kept_weights_is_refused);
    RUN_IN_FOLDER(kept_weights_give_way_and_the_run_goes_on);
    RUN_IN_FOLDER(dense_layers_are_passed_over);
}
