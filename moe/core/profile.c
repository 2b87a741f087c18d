#include "moe/core/profile.h"

#include "moe/base/util.h"
#include "moe/core/muon.h"
#include "moe/ranks/ranks.h"

static Profile *running;
static double lap_start;

void stopwatch_start(Profile *profile) {
    running = profile;
    lap_start = seconds_now();
}

void stopwatch_lap(Op op, Pass pass) {
    if (!running) return;
    double now = seconds_now();
    running->seconds[op][pass] += now - lap_start;
    lap_start = now;
}

// An op's work in one step of this rank.
typedef struct {
    const char *name;
    double flops, bytes;
} StepWork;

// On the matrices that this rank holds.
static double muon_flops(const Params *params, const Options *o) {
    int count = 0;
    MuonMatrix *matrices = muon_matrices(params, &count);
    double flops = 0;
    for (const MuonMatrix *m = matrices; m < matrices + count; m++) {
        int holders = params->list[m->param].per_expert ? o->expert_parallel : 1;
        flops += newton_schulz_flops(*m, o->muon_iterations) / holders;
    }
    free(matrices);
    return flops;
}

static void count_work(StepWork work[OPS], const Profile *profile, const Options *o) {
    Params params = params_list(o);
    double held[OPS] = {0}, tokens = (double)o->batch * o->seq_len * o->grad_accum;
    for (const Param *p = params.list; p < params.list + params.count; p++) {
        double size = (double)param_shard(p, o, ranks.rank).size;
        held[OP_GRAD_NORM] += size;
        held[p->muon ? OP_MUON : OP_ADAMW] += size;
    }
    held[OP_GRAD_NORM] -= (double)profile->presummed;
    for (Op op = 0; op < OPS; op++) {
        Work w = work_of(op, o);
        double bytes = tokens * w.activations * profile->activation_bytes +
                       w.passes * held[op] * profile->parameter_bytes;
        work[op] = (StepWork){w.name, tokens * w.flops, bytes};
    }
    // On a GPU the norms do the combines, and attention does RoPE's backward pass.
    if (profile->seconds[OP_COMBINE][FORWARD] == 0) work[OP_RMSNORM].bytes += work[OP_COMBINE].bytes;
    if (profile->seconds[OP_ROPE][BACKWARD] == 0) work[OP_ROPE].bytes /= 2;
    work[OP_MUON].flops = muon_flops(&params, o);
    free(params.list);
}

static void print_row(StepWork work, const double seconds[PASSES], double total, const Profile *profile) {
    double both = seconds[FORWARD] + seconds[BACKWARD], ms = 1e3 / profile->steps;
    if (both == 0) return;
    fprintf(stderr, "%-14s %10.2f %11.2f %7.1f%%", work.name, seconds[FORWARD] * ms, seconds[BACKWARD] * ms,
            100 * both / total);
    bool arithmetic = work.flops > 0;
    double rate = (arithmetic ? work.flops : work.bytes) * profile->steps / both;
    double ceiling = arithmetic ? profile->peak_flops : profile->peak_bytes;
    if (ceiling > 0 && rate > 0)
        fprintf(stderr, " %10.1f %-7s %9.0f%%", rate / 1e9, arithmetic ? "GFLOP/s" : "GB/s",
                100 * rate / ceiling);
    fputc('\n', stderr);
}

void profile_print(const Profile *profile, const Options *o) {
    StepWork work[OPS], step = {"whole step", 0, 0};
    count_work(work, profile, o);
    double seconds[PASSES] = {0};
    for (Op op = 0; op < OPS; op++) {
        step.flops += work[op].flops;
        for (Pass pass = 0; pass < PASSES; pass++) seconds[pass] += profile->seconds[op][pass];
    }
    double total = seconds[FORWARD] + seconds[BACKWARD];
    fprintf(stderr, "\n%-14s %10s %11s %8s %18s %10s\n", "op", "forward ms", "backward ms", "of step", "rate",
            "of ceiling");
    for (Op op = 0; op < OPS; op++) print_row(work[op], profile->seconds[op], total, profile);
    print_row(step, seconds, total, profile);
    if (profile->peak_flops > 0) {
        fprintf(stderr,
                "The mean of %d steps. Ceilings: %.0f GFLOP/s, and %.1f GB/s from memory, which work in "
                "cache can pass.\n",
                profile->steps, profile->peak_flops / 1e9, profile->peak_bytes / 1e9);
    }
}
