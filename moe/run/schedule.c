#include "moe/run/schedule.h"

enum { SHORTEST_RAMP = 20 };  // steps from nothing to the peak

// After the warm-up. Both schedules end at --final-lr.
static double share_of_peak(const Options *o, int step) {
    double progress = (double)(step - o->warmup) / (o->steps - o->warmup), fall = 1 - o->final_lr;
    if (o->schedule == WSD) return 1 - fall * fmax(0, 1 - (1 - progress) / o->decay_share);
    return o->final_lr + fall / 2 * (1 + cos(M_PI * progress));
}

// A ramp that starts above the schedule stretches the rest of the decay to meet it. One that starts below is
// a ceiling, which rises as the warm-up did.
static double ramped_share(const Options *o, Ramp ramp, int step) {
    double share = step <= o->warmup ? (double)step / MAX(1, o->warmup) : share_of_peak(o, step);
    if (!ramp.step) return share;
    if (ramp.step <= o->warmup || ramp.share <= share_of_peak(o, ramp.step)) {
        return fmin(share, ramp.share + (double)(step - ramp.step) / MAX(o->warmup, SHORTEST_RAMP));
    }
    double stretch = (ramp.share - o->final_lr) / (share_of_peak(o, ramp.step) - o->final_lr);
    return o->final_lr + stretch * (share - o->final_lr);
}

double learning_rate(const Options *o, Ramp ramp, int step) {
    if (step <= o->warmup && !ramp.step) return o->lr * step / o->warmup;
    return o->lr * ramped_share(o, ramp, step);
}

Ramp ramp_between(const Options *before, const Options *after, Ramp ramp, int step) {
    if (step > before->steps || step >= after->steps) return ramp;
    Ramp from_here = {step, fmin(1, ramped_share(before, ramp, step))};
    bool would_drop = step > after->warmup && share_of_peak(after, step) < from_here.share;
    bool had_begun_to_fall = step > before->warmup && share_of_peak(before, step) < 1;
    return would_drop || had_begun_to_fall ? from_here : ramp;
}
