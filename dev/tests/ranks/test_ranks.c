// Several ranks give one rank's results: train_moe_emu as separate processes, on the stand-in for NCCL.

#include <math.h>
#include <string.h>

#include "dev/tests/support/suites.h"
#include "dev/tests/support/world.h"

static const struct { int ranks, parallel; } layouts[] = {{2, 1}, {2, 2}, {4, 1}, {4, 2}, {4, 4}};

#define DUMP "train_moe_emu dump --data text.txt --precision fp32 " MICRO " --aux-weight 0.3 --z-weight 0.1 "

static double logged(const char *folder, const char *key) {
    return number_after(read_file(until_test_ends(format("%s" LOG, folder)), NULL),
                        until_test_ends(format("\"%s\": ", key)));
}

// AdamW would hide gradients that are scaled by the rank count; a dump does not.
static void raw_gradients_equal_one_ranks(void) {
    succeeds(DUMP "--grad-accum 4 --out one");
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        int R = layouts[i].ranks;
        world_succeeds(R, DUMP "--grad-accum %d --expert-parallel %d --out many", 4 / R, layouts[i].parallel);
        check_tensors_near("many", "one", 1e-4);
        CHECK(same_tensors("many", "one", "param.") && same_tensors("many", "one", "inputs"));
    }
}

static void a_dump_takes_forced_routes(void) {
    succeeds(DUMP "--seed 2 --capacity-factor 0.8 --out other && " DUMP
                  "--routes other --grad-accum 2 --out one");
    world_succeeds(2, DUMP "--routes other --expert-parallel 2 --out many");
    check_tensors_near("many", "one", 1e-4);
    CHECK(same_tensors("many", "other", "route."));
}

static void bf16_rows_travel_whole(void) {
    const char *dump = DUMP "--precision bf16 --layers 1 --dim 64 --expert-dim 64 --expert-type gelu";
    succeeds("%s --grad-accum 2 --out one", dump);
    world_succeeds(2, "%s --expert-parallel 2 --out many", dump);
    check_tensors_near("many", "one", 1e-4);
    world_succeeds(2, "%s --expert-parallel 2 --kernels hopper --out wgmma", dump);
    check_tensors_near("wgmma", "one", 1e-4);
}

// Three steps, since the second captures the graphs and the third replays them. Validation has three batches,
// so a rank is left without one.
static void check_training(int R, int P, const char *options) {
    succeeds("rm -rf one many; " RANK_TRAINER "--steps 3 --clip 0.1 %s --grad-accum 4 --out one", options);
    world_succeeds(R, RANK_TRAINER "--steps 3 --clip 0.1 %s --grad-accum %d --expert-parallel %d --out many",
                   options, 4 / R, P);
    check_same_run("many", "one");
    CHECK(logged("many", "grad_norm") > 0.1);
}

static void every_routing_option_trains_alike(void) {
    check_training(2, 1, "--routing expert --capacity-factor 1.5 --tie-embeddings");
    check_training(2, 2, "--layers 2 --expert-type gelu --shared-experts 1 --capacity-factor 0.8");
    check_training(4, 1, "--experts 1 --top-k 1");
    check_training(4, 2, "--gate sigmoid --bias-rate 0.01 --capacity-factor 0.7 --drop-order position");
    check_training(4, 4, "--routing expert --experts 8");
    check_training(4, 2, "--aux-scope step --aux-weight 1");
    succeeds("tr a-z A-Z < text.txt > upper.txt");
    check_training(2, 1, "--aux-scope sequence --aux-weight 1 --data upper.txt --mix 1,2 --windows shuffled");
    check_training(4, 2, "--top-k 1 --experts 6 --batch 1 --seq-len 3");
}

// Each rank orthogonalises its own experts, in the same batches as the matrices that all of them hold.
static void todays_models_train_alike(void) {
    const char *model = "--layers 2 --dense-layers 1 --dense-dim 20 --head-size 6 --gate-scale 2 --qk-norm";
    check_training(2, 1, until_test_ends(format("%s --optimizer muon --muon-experts no --beta1 0.8", model)));
    check_training(
        4, 2, until_test_ends(format("%s --optimizer muon --muon-iterations 3 --shared-experts 1", model)));
}

// With a router of zeros, every token picks expert 0.
static void one_rank_may_get_every_token(void) {
    succeeds("train_moe --data text.txt " MICRO " --layers 1 --steps 1 --out start");
    set_tensor("start" SAVED, "param.layers.0.router", 0, 4 * 16, 0);
    const char *train = RANK_TRAINER "--init start --top-k 1 --batch 20 --steps 1";
    succeeds("%s --grad-accum 4 --out one", train);
    world_succeeds(4, "%s --expert-parallel 4 --out many", train);
    check_same_run("many", "one");
    CHECK(contains(read_file("many" LOG, NULL), "\"load\": [640, 0, 0, 0]"));
    CHECK(logged("many", "imbalance") == 4);
}

// Each rank's experts have a good part of this model's gradient, so a norm that missed them would be far off.
static void the_clipping_norm_spans_the_ranks(void) {
    world_succeeds(2, RANK_TRAINER "--expert-type gelu --expert-parallel 2 --steps 1 --out run");
    succeeds(DUMP "--layers 1 --expert-type gelu --grad-accum 2 --out dump");
    Options o = parse_options(MICRO " --layers 1 --expert-type gelu");
    Params params = params_list(&o);
    double shared = 0, halves[2] = {0};
    for (const Param *p = until_test_ends(params.list); p < params.list + params.count; p++) {
        const double *grad = read_tensor("dump", until_test_ends(format("grad.%s", p->name)), NULL);
        for (size_t i = 0; i < p->size; i++)
            *(p->per_expert ? &halves[2 * i / p->size] : &shared) += grad[i] * grad[i];
    }
    CHECK(halves[0] > 0.01 * shared && halves[1] > 0.01 * shared);
    CHECK_NEAR(logged("run", "grad_norm") / sqrt(shared + halves[0] + halves[1]), 1, 1e-5);
    options_free(&o);
}

static void a_run_keeps_its_batch_on_other_ranks(void) {
    const char *resume = "train_moe_emu --precision fp32 --length 0 --resume moved --steps";
    succeeds(RANK_TRAINER "--bias-rate 0.01 --grad-accum 4 --steps 4 --eval-every 1 --out one");
    world_succeeds(4,
                   RANK_TRAINER "--bias-rate 0.01 --expert-parallel 4 --steps 1 --eval-every 1 --out moved");
    world_succeeds(2, "%s 2 --expert-parallel 2", resume);
    succeeds("train_moe --length 0 --resume moved --steps 3");
    world_succeeds(4, "%s 4 --expert-parallel 2", resume);
    check_same_run("moved", "one");

    CHECK(contains(world_succeeds(3, "%s 5", resume).err, "from 4 micro-batches to 6"));
    world_succeeds(2, "%s 6 --grad-accum 1", resume);
    CHECK(strcmp(read_metadata("moved" SAVED, "grad-accum"), "2") == 0);
}

// The second step has 6 windows on three ranks and the third 2 on two, where the lone rank is told as much.
static void shuffled_windows_keep_their_order_on_other_ranks(void) {
    const char *start = RANK_TRAINER "--windows shuffled --grad-accum 2 --steps 1 --out";
    const char *resume = "train_moe_emu --length 0 --resume";
    succeeds("%s one && cp -r one many", start);
    succeeds("%s one --steps 2 --grad-accum 3 && %s one --steps 3 --batch 1 --grad-accum 2", resume, resume);
    world_succeeds(3, "%s many --steps 2", resume);
    world_succeeds(2, "%s many --steps 3 --batch 1 --grad-accum 1", resume);
    check_same_run("many", "one");
    CHECK(strcmp(read_metadata("many" SAVED, "windows_drawn"), "12") == 0);
}

// One expert's `up` is one and a half of the pieces in which files are written, so a piece straddles the
// ranks.
static void large_experts_stream_through_the_lead(void) {
    const char *shape = "--layers 1 --dim 100 --expert-dim 500 --experts 2 --batch 1 --seq-len 2";
    succeeds("train_moe --data text.txt " MICRO " %s --steps 1 --length 0 --out start", shape);
    world_succeeds(2,
                   "train_moe_emu dump --data text.txt --precision fp32 --checkpoint start --expert-parallel "
                   "2 --out many");
    CHECK(same_tensors("start" SAVED, "many", "param."));
}

static void every_command_prints_once_what_one_rank_would(void) {
    const char *closing = RANK_TRAINER "--layers 3 --dense-layers 1 --steps 1 --length 5 --keep-every 1";
    const char *sample = strstr(succeeds("%s --grad-accum 2 --out run", closing).out, "sample:");
    succeeds("rm -r run; head -c 60 text.txt > short.txt");
    CHECK(sample && contains(world_succeeds(2, "%s --expert-parallel 2 --out run", closing).out, sample));

    static const char *const commands[] = {
        "eval --data short.txt --batch 2", "sample --length 4", "inspect --data short.txt --length 8",
        "inspect --data short.txt --against run/weights-step-000001.safetensors"};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        char *command =
            until_test_ends(format("train_moe_emu %s --checkpoint run --precision fp32", commands[i]));
        const char *want = succeeds("%s", command).out;
        CHECK(*want && strcmp(world_succeeds(2, "%s --expert-parallel 2", command).out, want) == 0);
    }
}

// Its parameters take 3.3 MB, beside 33.6 MB for cuBLASLt.
static void experts_may_outgrow_one_card(void) {
    const char *train =
        "EMU_MEMORY=36000000 " RANK_TRAINER "--experts 16 --expert-dim 256 --steps 1 --out run";
    refuses(1, "GPU memory", "%s", train);
    world_succeeds(4, "%s --expert-parallel 4 --eval-batches 1", train);
}

// It leaves --batch to the preset, which says 16.
#define UNBATCHED_MODEL                                                                          \
    "--data text.txt --precision fp32 --layers 1 --dim 16 --heads 2 --experts 4 --expert-dim 8 " \
    "--seq-len 4 --warmup 4 "
#define UNBATCHED "train_moe_emu --length 0 " UNBATCHED_MODEL

// A command on a card in which this batch just fits.
static const char *on_card_for(int batch, const char *command) {
    double bytes = number_after(succeeds("train_moe_emu describe " UNBATCHED_MODEL "--batch %d", batch).out,
                                "\"device_bytes\":");
    return until_test_ends(format("EMU_MEMORY=%.0f %s", bytes + 100, command));
}

static void the_smallest_card_decides_the_micro_batch(void) {
    World world = {.count = 2};
    world_start_rank(&world, 0, UNBATCHED "--steps 1 --eval-every 1 --eval-batches 1 --out split");
    world_start_rank(&world, 1,
                     on_card_for(8, UNBATCHED "--steps 1 --eval-every 1 --eval-batches 1 --out split"));
    world_finish(&world);
    check_ended_well(&world);
    CHECK(contains(world.ends[0].err, "--batch 8 --grad-accum 2"));
    // It keeps that batch on a larger card, and splits it again on a smaller one.
    CHECK(!contains(succeeds("train_moe_emu --resume split --steps 2 --length 0").err, "note"));
    succeeds(UNBATCHED "--batch 8 --grad-accum 4 --steps 2 --eval-every 1 --eval-batches 2 --out asked");
    check_same_run("split", "asked");
    CHECK(contains(succeeds("%s", on_card_for(4, "train_moe_emu --resume split --steps 3 --length 0")).err,
                   "--batch 4 --grad-accum 8"));
    CHECK(contains(succeeds("train_moe --resume split --steps 4 --batch 2").err,
                   "checkpoint's --grad-accum 8"));
}

static void a_lone_rank_may_exchange_with_itself(void) {
    const char *train = RANK_TRAINER "--expert-type gelu --grad-accum 2 --steps 3";
    succeeds("%s --out plain", train);
    CHECK(contains(succeeds("MOE_SELF_EXCHANGE=1 %s --profile --out looped", train).err, "\nexchange"));
    CHECK(same_bytes("plain" SAVED, "looped" SAVED));
}

static void the_stand_in_catches_planted_faults(void) {
    const char *out =
        succeeds("\"$(dirname \"$(command -v train_moe_emu)\")/dev/tests/ranks/nccl_faults.emu\" >&2").err;
    CHECK(contains(out, "ok   counts differ"));
}

// ----------------------------------------------------------------------------------------------------------
// The cost model of docs/gpu.md

typedef struct {
    double parameters, buffers, exchanged, reduced;
} Cost;

static Cost calculate_cost(const char *options, int R, int P, double b) {
    Options o = parse_options(options);
    Params params = params_list(&o);
    double L = o.layers, C = o.dim, F = o.expert_dim, U = up_width(&o, o.expert_dim), A = o.grad_accum;
    double picks = (double)o.batch * o.seq_len * o.top_k, D = 0, X = 0;
    for (const Param *p = until_test_ends(params.list); p < params.list + params.count; p++) {
        if (p->role != ROUTER_BIAS) *(p->per_expert ? &X : &D) += (double)p->size;  // it has no gradient
    }
    options_free(&o);
    return (Cost){
        .parameters = (b == 2 ? 18 : 16) * (D + X / P),
        .buffers = P > 1 ? 1.125 * picks * b * (L * (C + U) + F + 2 * C) : 0,
        .exchanged = A * L * picks * (P - 1) / P * (4 * C * b + 4 + 4 * ceil(F / 64)),
        .reduced = 4 * (D + (R > P ? X / P : 0)),
    };
}

// Expert choice gives every expert the same load, which is the case that the model describes.
static void check_cost(int R, int P, double b) {
    const char *model =
        "--layers 2 --dim 64 --heads 2 --experts 4 --top-k 2 --expert-dim 64 --batch 1 "
        "--seq-len 16 --routing expert --grad-accum 2";
    char *train =
        until_test_ends(format("train_moe_emu --data text.txt %s --precision %s --expert-parallel %d "
                               "--steps 1 --eval-batches 1 --length 0 --out run",
                               model, b == 2 ? "bf16" : "fp32", P));
    Cost cost = calculate_cost(model, R, P, b);
    succeeds("rm -rf run");
    world_succeeds(R, "%s", train);
    CHECK(logged("run", "ranks") == R && logged("run", "imbalance") == 1);
    CHECK(logged("run", "exchanged_bytes") == cost.exchanged);
    CHECK(logged("run", "reduced_bytes") == cost.reduced);
    CHECK_NEAR(logged("run", "buffer_bytes"), cost.buffers, 0.03 * cost.buffers);

    World world = world_start(R, until_test_ends(format("EMU_MEMORY=1 %s", train)));
    world_finish(&world);
    double megabytes = NAN;  // as the first rank to find that it does not fit gives them
    for (int rank = 0; rank < R && isnan(megabytes); rank++) {
        megabytes = number_after(world.ends[rank].err, "GPU memory, ");
    }
    CHECK_NEAR(1e6 * megabytes, cost.parameters, 0.03 * cost.parameters);
}

static void the_cost_model_gives_the_counted_bytes(void) {
    check_cost(2, 1, 4);
    check_cost(4, 2, 2);
    check_cost(4, 4, 4);
}

// The whole batch would fit if the load were even, with a tenth of the card to spare.
static void a_chosen_batch_leaves_room_for_an_uneven_load(void) {
    const char *base = "train_moe_emu describe --data text.txt --preset base --expert-parallel 2";
    World world = world_start(2, until_test_ends(format("EMU_MEMORY=200000000000 %s", base)));
    world_finish(&world);
    CHECK(contains(world.ends[0].out, "\"batch\":\"40\""));
    double bytes = number_after(world.ends[0].out, "\"device_bytes\":");
    world = world_start(2, until_test_ends(format("EMU_MEMORY=%.0f %s", bytes / 0.9, base)));
    world_finish(&world);
    CHECK(contains(world.ends[0].out, "\"batch\":\"20\""));
}

static void the_documented_costs_follow_the_model(void) {
    static const int rows[][2] = {{8, 1}, {8, 8}, {64, 8}, {64, 64}};
    const char *page = succeeds("cat \"$PROJECT/docs/gpu.md\"").out;
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        Cost c = calculate_cost("--preset base --vocab-size 50304", rows[i][0], rows[i][1], 2);
        char *row =
            until_test_ends(format("| %d | %d | %.1f | %.1f | %.1f | %.2f |", rows[i][0], rows[i][1],
                                   c.parameters / 1e9, c.buffers / 1e9, c.exchanged / 1e9, c.reduced / 1e9));
        check(strstr(page, row), __FILE__, __LINE__, "docs/gpu.md lacks %s", row);
    }
}

static void minutes_makes_one_choice_for_all_ranks(void) {
    const char *train =
        "train_moe_emu --data text.txt --experts 2 --batch 1 --seq-len 8 --expert-parallel 2 --length 0 "
        "--optimizer adamw --train-bpe 0";
    const char *lines = world_succeeds(2, "%s --minutes 0.001 --out timed", train).err;
    const char *chosen = strstr(lines, "chose ");
    if (!CHECK(chosen && contains(lines, "bf16"))) return;
    world_succeeds(2, "%s %.*s --out again", train, (int)strcspn(chosen + 6, "\n"), chosen + 6);
    CHECK(same_bytes("timed" SAVED, "again" SAVED));
}

void rank_tests(void) {
    RUN_IN_FOLDER(the_documented_costs_follow_the_model);
    if (!HAS_RANKS) return;
    RUN_ON_RANKS(raw_gradients_equal_one_ranks);
    RUN_ON_RANKS(a_dump_takes_forced_routes);
    RUN_ON_RANKS(minutes_makes_one_choice_for_all_ranks);
    RUN_ON_RANKS(bf16_rows_travel_whole);
    RUN_ON_RANKS(every_routing_option_trains_alike);
    RUN_ON_RANKS(todays_models_train_alike);
    RUN_ON_RANKS(one_rank_may_get_every_token);
    RUN_ON_RANKS(the_clipping_norm_spans_the_ranks);
    RUN_ON_RANKS(a_run_keeps_its_batch_on_other_ranks);
    RUN_ON_RANKS(shuffled_windows_keep_their_order_on_other_ranks);
    RUN_ON_RANKS(large_experts_stream_through_the_lead);
    RUN_ON_RANKS(every_command_prints_once_what_one_rank_would);
    RUN_ON_RANKS(experts_may_outgrow_one_card);
    RUN_ON_RANKS(the_smallest_card_decides_the_micro_batch);
    RUN_ON_RANKS(a_lone_rank_may_exchange_with_itself);
    RUN_ON_RANKS(the_stand_in_catches_planted_faults);
    RUN_ON_RANKS(the_cost_model_gives_the_counted_bytes);
    RUN_ON_RANKS(a_chosen_batch_leaves_room_for_an_uneven_load);
}
