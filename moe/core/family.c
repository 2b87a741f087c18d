// The width follows from the arithmetic, and nearly all else from the width and the number of tokens. The
// constants were fitted on one CPU core; docs/performance.md says how, and how far. Beyond that the powers
// lead to about 15 tokens for each active parameter, and to the rates of the larger presets.

#include "moe/core/family.h"

#include <math.h>
#include <stdlib.h>

#include "moe/base/util.h"
#include "moe/core/work.h"

static double clamp(double x, double least, double most) {
    return fmin(fmax(x, least), most);
}

static double nearest_multiple(double x, double of) {
    return of * fmax(1, round(x / of));
}

// A rate needs only two digits.
static void choose(Options *o, const char *name, double value) {
    char text[32];
    snprintf(text, sizeof text, value == floor(value) ? "%.0f" : "%.2g", value);
    option_choose(o, name, text);
}

static Options resolved(Options o) {
    options_resolve(&o, NULL);
    return o;
}

static void choose_shape(Options *o, Budget b) {
    double unit = b.is_gpu ? 64 : 32;  // bf16 takes only multiples of 64
    double width = fmin(80 * pow(b.flops / 1e12, 0.165), 8192), dim = nearest_multiple(width, unit);
    choose(o, "layers", clamp(round(width / 52), 2, 48));
    choose(o, "dim", dim);
    choose(o, "heads", round(dim / 64));
    choose(o, "head-size", nearest_multiple(dim / o->heads, 16));
    double experts = exp2(round(log2(clamp(width / 6, 8, 64))));
    experts = fmax(experts, is_given(o, "top-k") ? o->top_k : 0);
    choose(o, "experts", o->expert_parallel * ceil(experts / o->expert_parallel));
    choose(o, "top-k", MIN(2, o->experts));
    double hidden = 1.3 * width;  // of a token's experts together
    choose(o, "expert-dim", nearest_multiple(hidden / (o->top_k + o->shared_experts), b.is_gpu ? 64 : 16));
    if (!b.learns_bpe) return;
    // A larger vocabulary packs more text into a token, but the head's work grows with it.
    double tokens = fmin(2048 * pow(width / 96, 1.4), b.train / 100);
    tokens = nearest_multiple(clamp(tokens, 320, 32768), tokens > 1024 ? 256 : 64);
    choose(o, "train-bpe", is_given(o, "vocab-size") ? fmin(tokens, o->vocab_size) : tokens);
    if (!is_given(o, "vocab-size")) o->vocab_size = o->train_bpe;
}

static void choose_context(Options *o, Budget b) {
    double room = fmin(b.held_out, b.train / 10) / (b.learns_bpe ? 16 : 2);  // a token may be many bytes
    int length = (int)exp2(floor(log2(clamp(fmin(3.2 * o->dim, room), 1, 2048))));
    while (is_given(o, "eval-span") && o->eval_span % length != 0) length /= 2;
    choose(o, "seq-len", length);
    choose(o, "rope-theta", 200000);  // leaves the induction head more pairs that hardly turn
}

static void choose_rates(Options *o, double steps, double passes) {
    double scale = 96.0 / o->dim;
    Options given = resolved(*o);
    if (given.optimizer != MUON || given.recipe != FAST) {
        choose(o, "lr", 0.004 * fmin(1, scale));
        return;
    }
    choose(o, "lr", 0.015 * pow(fmin(1, scale), 1.5));
    choose(o, "muon-lr-scale", pow(fmin(1, scale), -0.5));
    choose(o, "muon-momentum", clamp(1 - 0.15 * scale, 0.85, 0.95));
    choose(o, "beta1", clamp(1 - 0.2 * scale, 0.8, 0.9));
    choose(o, "beta2", 0.99);
    choose(o, "decay-share", 0.6);
    choose(o, "in-std", 0.06 * sqrt(scale));
    // Over the whole run, decay shrinks a weight by about e to the power of this. Repeated text needs more.
    double shrinkage = 0.25 * pow(fmax(1, passes), 2);
    choose(o, "weight-decay", clamp(shrinkage / (o->lr * steps), 0.01, 2));
    if (o->tie_embeddings) return;
    choose(o, "embed-std", 1);
    choose(o, "embed-lr-scale", 4.5 / fmin(1, scale));
}

Options family_choose(Options *o, Budget b) {
    option_choose(o, "recipe", "fast");
    option_choose(o, "qk-norm", "yes");
    if (o->qk_norm) option_choose(o, "induction-init", "yes");
    // With more time than text, the model is the one for the time that the text will last.
    double tokens = 0, passes = INFINITY;
    for (; passes > MOST_PASSES; b.flops *= 0.9) {
        choose_shape(o, b);
        choose_context(o, b);
        Options model = resolved(*o);
        tokens = b.flops / flops_per_token(&model);
        passes =
            tokens / fmax(1, b.train) * (b.learns_bpe ? 0.28 * log2(o->train_bpe) : 1);  // bytes in a token
    }
    if (o->experts > 1) choose(o, "aux-weight", 0.015);
    if (o->experts > 1) choose(o, "gate-scale", 3);
    double rows = 1800 * pow(tokens / 1e6, 0.5) / o->seq_len / b.ranks / o->grad_accum;
    choose(o, "batch", rows < 16 ? nearest_multiple(rows, 1) : nearest_multiple(fmin(rows, 1024), 8));
    choose_rates(o, tokens / o->batch / o->seq_len / b.ranks / o->grad_accum, passes);
    return resolved(*o);
}
