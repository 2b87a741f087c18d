#include "moe/core/profile.h"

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

// The least arithmetic that orthogonalises this rank's matrices, in which a symmetric product counts half. A
// run of k iterations makes the Gram matrix, takes 4k - 3 symmetric products of its size, and applies one.
static double muon_flops(const Params *params, const Options *o) {
    int count = 0;
    MuonMatrix *matrices = muon_matrices(params, &count);
    double flops = 0;
    for (const MuonMatrix *m = matrices; m < matrices + count; m++) {
        double n = MIN(m->rows, m->cols), longer = MAX(m->rows, m->cols);
        int holders = params->list[m->param].per_expert ? o->expert_parallel : 1;
        for (int first = 0, end = 0; first < o->muon_iterations; first = end) {
            end = gram_run_end(first, o->muon_iterations);
            flops += n * n * (longer + (4 * (end - first) - 3) * n + 2 * longer) / holders;
        }
    }
    free(matrices);
    return flops;
}

// Each op's work in one step of this rank.
static void count_work(double flops[OPS], double bytes[OPS], const Profile *profile, const Options *o) {
    Params params = params_list(o);
    double held[OPS] = {[OP_GRAD_NORM] = -(double)profile->presummed};
    double tokens = (double)o->batch * o->seq_len * o->grad_accum;
    for (const Param *p = params.list; p < params.list + params.count; p++) {
        double size = (double)param_shard(p, o, ranks.rank).size;
        held[OP_GRAD_NORM] += size;
        held[p->muon ? OP_MUON : OP_ADAMW] += size;
    }
    for (Op op = 0; op < OPS; op++) {
        Work w = work_of(op, o);
        flops[op] = op == OP_MUON ? muon_flops(&params, o) : tokens * w.flops;
        bytes[op] = tokens * w.activations * profile->activation_bytes +
                    w.passes * held[op] * profile->parameter_bytes;
    }
    // On a GPU the norms do the combines, and attention does RoPE's backward pass.
    if (profile->seconds[OP_COMBINE][FORWARD] == 0) bytes[OP_RMSNORM] += bytes[OP_COMBINE];
    if (profile->seconds[OP_ROPE][BACKWARD] == 0) bytes[OP_ROPE] /= 2;
    free(params.list);
}

static void print_row(const char *name, double flops, double bytes, const double seconds[PASSES],
                      double total, const Profile *profile) {
    double both = seconds[FORWARD] + seconds[BACKWARD], ms = 1e3 / profile->steps;
    if (both == 0) return;
    fprintf(stderr, "%-14s %10.2f %11.2f %7.1f%%", name, seconds[FORWARD] * ms, seconds[BACKWARD] * ms,
            100 * both / total);
    bool arithmetic = flops > 0;
    double rate = (arithmetic ? flops : bytes) * profile->steps / both;
    double ceiling = arithmetic ? profile->peak_flops : profile->peak_bytes;
    if (ceiling > 0 && rate > 0)
        fprintf(stderr, " %10.1f %-7s %9.0f%%", rate / 1e9, arithmetic ? "GFLOP/s" : "GB/s",
                100 * rate / ceiling);
    fputc('\n', stderr);
}

void profile_print(const Profile *profile, const Options *o) {
    double flops[OPS], bytes[OPS], all_flops = 0, seconds[PASSES] = {0};
    count_work(flops, bytes, profile, o);
    for (Op op = 0; op < OPS; op++) {
        all_flops += flops[op];
        for (Pass pass = 0; pass < PASSES; pass++) seconds[pass] += profile->seconds[op][pass];
    }
    double total = seconds[FORWARD] + seconds[BACKWARD];
    fprintf(stderr, "\n%-14s %10s %11s %8s %18s %10s\n", "op", "forward ms", "backward ms", "of step", "rate",
            "of ceiling");
    for (Op op = 0; op < OPS; op++)
        print_row(work_of(op, o).name, flops[op], bytes[op], profile->seconds[op], total, profile);
    print_row("whole step", all_flops, 0, seconds, total, profile);
    if (profile->peak_flops > 0) {
        fprintf(stderr,
                "The mean of %d steps. Ceilings: %.0f GFLOP/s, and %.1f GB/s from memory, which work in "
                "cache can pass.\n",
                profile->steps, profile->peak_flops / 1e9, profile->peak_bytes / 1e9);
    }
}
