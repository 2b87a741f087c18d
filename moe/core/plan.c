#include "moe/core/backend.h"

Plan plan_sizes(const Options *o, bool training) {
    bool only_samples = o->command == SAMPLE;
    size_t N = only_samples ? MIN(o->seq_len, PREFILL_TOKENS) : o->batch * o->seq_len;
    return (Plan){
        .trains = training,
        .keeps_routing = training || o->command == INSPECT,
        .only_samples = only_samples,
        .cache_tokens = only_samples || o->command == TRAIN ? o->seq_len : 0,  // train ends with a sample
        .N = N,
        .P = training ? max_picks(o) : N * picks_per_token(o),
        .logit_rows = only_samples ? 1 : N,  // only the last token's logits say what comes next
        .lone_hidden = N * MAX(o->dense_dim, o->shared_experts * o->expert_dim),
    };
}
