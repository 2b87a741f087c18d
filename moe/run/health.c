// Watching the routers, and saying in plain words when one has gone wrong and what helps.

#include "moe/run/report.h"

#define HEALTH_WINDOW 50  // steps that are judged together, on their totals
#define DROP_LIMIT 0.05
#define DEAD_SHARE 0.1      // of an even share
#define COLLAPSE_POINT 0.7  // of the way from an even share to the largest possible one

// Every router is lopsided early on, so it has this many steps after the warm-up to recover. A bias moves by
// small steps, and is slower than the balance loss. With neither, there is no recovery to wait for.
static int grace_steps(const Options *o) {
    if (o->bias_rate > 0) return 500;
    return o->aux_weight >= 1e-3 ? 200 : 0;
}

static void print_cure(FILE *out, Ailment ailment, const Options *o) {
    if (ailment == DROPPING) {
        fprintf(out, "Raise --capacity-factor (now %g; 0 drops nothing).", o->capacity_factor);
        if (o->capacity_factor <= 1) return;  // no balance would be good enough
    }
    fputs(ailment == DROPPING ? " Or raise" : "Raise", out);
    fprintf(out, " --aux-weight (now %g) to %g, or %s.", o->aux_weight, MAX(0.01, 10 * o->aux_weight),
            o->bias_rate > 0 ? "raise --bias-rate" : "add --bias-rate 0.001");
}

static void judge(FILE *out, Health *health, int l, int step, const Options *o) {
    const RouterReport *layer = &health->totals;
    double picks = total_picks(layer, o->experts), dropped = drop_rate(layer, o->experts);
    double even = 1.0 / o->experts;
    int busiest = busiest_expert(layer, o->experts), dead = 0;
    for (int e = 0; e < o->experts; e++) dead += layer->load[e] < DEAD_SHARE * even * picks;
    double share = layer->load[busiest] / picks;
    bool collapsed = dead > 0 && share > even + COLLAPSE_POINT * (1.0 / o->top_k - even);
    Ailment ailment = collapsed              ? COLLAPSED
                      : dead > 0             ? DEAD_EXPERTS
                      : dropped > DROP_LIMIT ? DROPPING
                                             : HEALTHY;
    if (ailment <= health->said) return;
    health->said = ailment;

    progress_clear();
    fprintf(out, "warning: step %d: layer %d", step, l);
    if (collapsed) {
        fprintf(out, " has collapsed: expert %d takes %.0f%% of the picks (even is %.1f%%). It", busiest,
                100 * share, 100 * even);
    }
    if (dead > 0) fprintf(out, " has %d dead expert%s of %d", dead, dead > 1 ? "s" : "", o->experts);
    if (dropped > DROP_LIMIT) {
        fprintf(out, "%s keeps dropping %.0f%% of its picks", dead > 0 ? " and" : "", 100 * dropped);
    }
    fputs(". ", out);
    print_cure(out, ailment, o);
    fputc('\n', out);
}

void health_check(FILE *out, Health *health, const Report *report, int step, const Options *o) {
    if (step <= o->warmup + grace_steps(o)) return;
    for (int l = first_moe_layer(o); l < o->layers; l++) {
        RouterReport *totals = &health[l].totals;
        totals->dropped += report->layers[l].dropped;
        for (int e = 0; e < o->experts; e++) totals->load[e] += report->layers[l].load[e];
        if (++health[l].steps < HEALTH_WINDOW) continue;
        judge(out, &health[l], l, step, o);
        health[l] = (Health){.said = health[l].said};
    }
}
