// The width follows from the arithmetic, and nearly all else from the width and the number of tokens. The
// constants were fitted to runs of up to a few minutes, as docs/performance.md describes. For longer runs the
// powers lead towards the shape and rates of --preset base, and 10 to 30 tokens for each active parameter.

#include "moe/core/family.h"

#include "moe/core/work.h"

static double clamp(double x, double least, double most) {
    return fmin(fmax(x, least), most);
}

static double nearest_multiple(double x, double of) {
    return of * fmax(1, round(x / of));
}

static double power_of_two_below(double x) {
    return exp2(floor(log2(fmax(1, x))));
}

static double width_for(double flops) {
    return fmin(88 * pow(flops / 1e12, 0.16), 4096);
}

// A larger vocabulary packs more text into a token, but the head's work grows with it, and each token needs
// text to be learnt from.
static void choose_tokenizer(Options *o, Budget b, double width) {
    double count = clamp(fmin(2048 * pow(width / 104, 1.3), b.train / 90), 320, 32768);
    count = nearest_multiple(count, count > 1024 ? 256 : 64);
    option_choose(o, "train-bpe", is_given(o, "vocab-size") ? fmin(count, o->vocab_size) : count);
    if (!is_given(o, "vocab-size")) o->vocab_size = o->train_bpe;
}

// A short run gains most from attention, which copies. So it gets small experts, which grow with the run.
static void choose_shape(Options *o, Budget b, double width) {
    option_choose(o, "layers", clamp(round(width / 64), 2, 48));
    option_choose(o, "dim", nearest_multiple(width, b.is_gpu ? 64 : 32));  // bf16 takes only multiples of 64
    option_choose(o, "heads", round(o->dim / 64.0));
    option_choose(o, "head-size", nearest_multiple((double)o->dim / o->heads, 16));
    double experts = fmax(power_of_two_below(clamp(width / 5, 8, 64)), is_given(o, "top-k") ? o->top_k : 0);
    option_choose(o, "experts", o->expert_parallel * ceil(experts / o->expert_parallel));
    option_choose(o, "top-k", MIN(2, o->experts));
    double hidden = width * clamp(sqrt(width / 160), 0.9, 2.7) / (o->top_k + o->shared_experts);
    option_choose(o, "expert-dim", nearest_multiple(hidden, b.is_gpu ? 64 : 16));
}

static void choose_context(Options *o, Budget b, double width) {
    double room = fmin(b.held_out, b.train / 10) / (b.learns_bpe ? 16 : 2);  // a token may be many bytes
    int length = (int)power_of_two_below(fmin(52 * sqrt(width), room));
    while (is_given(o, "eval-span") && o->eval_span % length != 0) length /= 2;
    option_choose(o, "seq-len", length);
    option_choose(o, "rope-theta", 200000);  // gives the induction head more pairs that hardly turn
}

static Options resolved(Options o) {
    options_resolve(&o, NULL);
    return o;
}

static double tokens_in(const Options *o, double flops) {
    Options model = resolved(*o);
    return flops / flops_per_token(&model);
}

static double tokens_in_text(const Options *o, Budget b) {
    return fmax(1, b.train) / (b.learns_bpe ? 0.28 * log2(o->train_bpe) : 1);  // 3 bytes a token, of 2,048
}

static void choose_rates(Options *o, double steps, double passes) {
    double scale = fmin(1, 96.0 / o->dim);  // a wider model takes smaller steps, and more momentum
    if (resolved(*o).optimizer != MUON) {
        option_choose(o, "lr", 0.004 * scale);
        return;
    }
    option_choose(o, "lr", 0.015 * pow(scale, 1.25));
    option_choose(o, "muon-lr-scale", pow(scale, -0.25));
    option_choose(o, "muon-momentum", fmin(1 - 0.15 * scale, 0.95));
    option_choose(o, "beta1", fmin(1 - 0.2 * scale, 0.9));
    option_choose(o, "beta2", 0.99);
    option_choose(o, "decay-share", 0.6);
    option_choose(o, "in-std", 0.06 * sqrt(scale));
    // Decay shrinks a weight by about e to this power over the run. More of it keeps the model from learning
    // a repeated text by heart.
    double shrinkage = 0.18 * pow(fmax(1, passes), 2);
    option_choose(o, "weight-decay", clamp(shrinkage / (o->lr * steps), fmin(0.02 / scale, 0.1), 2));
    if (o->tie_embeddings) return;
    option_choose(o, "embed-std", 1);
    option_choose(o, "embed-lr-scale", 4.5 * pow(scale, -0.75));
}

Options family_choose(Options *o, Budget b) {
    option_choose(o, "recipe", FAST);
    option_choose(o, "qk-norm", o->recipe == FAST);
    option_choose(o, "induction-init", o->qk_norm);
    // If the text would run out before the time, find the arithmetic that it does last for.
    double flops = b.flops;
    for (;; flops *= 0.9) {
        if (b.learns_bpe) choose_tokenizer(o, b, width_for(flops));
        choose_context(o, b, width_for(flops));
        choose_shape(o, b, width_for(flops));
        if (tokens_in(o, flops) <= MOST_PASSES * tokens_in_text(o, b)) break;
    }
    // The time left over pays for a wider model, which learns a little more from the same text.
    choose_shape(o, b, width_for(flops) * fmin(cbrt(b.flops / flops), 1.6));
    double passes = fmin(MOST_PASSES, tokens_in(o, b.flops) / tokens_in_text(o, b));
    double tokens = passes * tokens_in_text(o, b);

    // int8 buys a quarter more steps, which is of no use if the text runs out. Wider models are untried in
    // it.
    if (b.has_int8) option_choose(o, "precision", flops == b.flops && o->dim <= 256 ? INT8 : INT16);
    if (o->experts > 1) option_choose(o, "aux-weight", 0.015);
    if (o->experts > 1) option_choose(o, "gate-scale", 3);
    double row_tokens = (double)o->seq_len * o->grad_accum * b.ranks;
    double rows = fmin(2100 * sqrt(tokens / sqrt(fmax(1, passes)) / 1e6) / row_tokens, 1024);
    option_choose(o, "batch", nearest_multiple(rows, rows < 16 ? 1 : 8));  // which can be split to fit
    choose_rates(o, tokens / row_tokens / o->batch, passes);
    return resolved(*o);
}
