#include "moe/run/mix.h"

#include <math.h>
#include <stdlib.h>

#include "moe/base/random.h"
#include "moe/base/util.h"
#include "moe/run/sources.h"

#define CERTAIN ((uint64_t)1 << 62)

static Mix read_weights(const char *text) {
    Mix mix = {.count = text ? count_items(text, ',') : 0};
    if (!text) return mix;
    mix.sources = allocate(mix.count, sizeof(MixedSource));
    const char *next = text;
    for (int i = 0; i < mix.count; i++) {
        char *end = NULL;
        double weight = mix.sources[i].share = strtod(next, &end);
        if (end == next || (*end && *end != ',') || !(weight >= 0 && weight <= 1e30)) {
            usage_error("--mix must be numbers from 0 to 1e30 with commas between, as in 6,3,1, not '%s'",
                        text);
        }
        next = end + 1;
    }
    double total = 0;
    for (MixedSource *s = mix.sources + mix.count; s-- > mix.sources;) {
        total += s->share;
        s->odds = s->share > 0 ? (uint64_t)(s->share / total * (double)CERTAIN) : 0;
    }
    if (total == 0) usage_error("--mix %s needs a weight above 0", text);
    for (int i = 0; i < mix.count; i++) mix.sources[i].share /= total;
    return mix;
}

Mix mix_open(const Options *o, const Data *train, int sources) {
    Mix mix = read_weights(o->mix);
    if (o->mix && mix.count != sources) {
        usage_error(
            "%s--mix %s has %d weight%s, and the data came from %d path%s: give --mix one for each. "
            "A folder or a quoted glob is one path",
            is_recorded(o, "mix") ? "the checkpoint's " : "", o->mix, mix.count, mix.count > 1 ? "s" : "",
            sources, sources > 1 ? "s" : "");
    }
    for (int i = 0; i < mix.count; i++) {
        Range range = mix.sources[i].range = source_range(train, i);
        if (mix.sources[i].share == 0 || range.count > (size_t)o->seq_len) continue;
        fail(
            "--mix %s: path %d of --data has %zu tokens to train on, and a window takes --seq-len + 1. What "
            "is held out or given twice does not count. Give it more data, or the weight 0",
            o->mix, i + 1, range.count);
    }
    return mix;
}

uint64_t mix_hash(uint64_t key, const Options *o) {
    Mix mix = read_weights(o->mix);
    for (int i = 0; i < mix.count; i++) key = hash(key, llround(mix.sources[i].share * 1e9));
    free(mix.sources);
    return key;
}

// Of the first `count` windows that are offered to a source, it takes this many: the nearest to its odds.
static uint64_t taken(const MixedSource *source, uint64_t count) {
    return (uint64_t)(((__uint128_t)count * source->odds + CERTAIN / 2) / CERTAIN);
}

// Each window is offered to the sources in turn. Under 6,3,1 the first takes 6 in 10, the second 3 in 4 of
// the rest, and the last all that is left. Nothing is drawn, so even one step has close to the right shares.
int mix_source(const Mix *mix, uint64_t *index) {
    for (int i = 0;; i++) {
        uint64_t before = taken(&mix->sources[i], *index);
        bool takes = taken(&mix->sources[i], *index + 1) > before;
        *index = takes ? before : *index - before;
        if (takes) return i;
    }
}
