#include "moe/run/mix.h"

#define CERTAIN ((uint64_t)1 << 62)

Mix read_weights(const char *text) {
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

char *mix_follow_paths(const char *weights, const Data *before, const Data *now) {
    int count = count_items(weights, ',');
    int *place = allocate(count, sizeof(int)), *takers = allocate(count, sizeof(int));
    for (int i = 0; i < count; i++) place[i] = i;
    for (const DataFile *f = now->files; f < now->files + now->file_count; f++) {
        if (f->source >= count || (f > now->files && f[-1].source == f->source)) continue;
        for (const DataFile *old = before->files; old < before->files + before->file_count; old++) {
            if (old->identity == f->identity) place[f->source] = MIN(old->source, count - 1);
        }
    }
    char *ordered = NULL;
    FILE *out = open_string(&ordered, NULL);
    for (int i = 0; i < count; i++) {
        if (takers[place[i]]++)
            usage_error("the checkpoint's --mix %s is for other paths: give --mix too", weights);
        const char *weight = weights;
        for (int skipped = 0; skipped < place[i]; skipped++) weight += strcspn(weight, ",") + 1;
        fprintf(out, "%s%.*s", i ? "," : "", (int)strcspn(weight, ","), weight);
    }
    close_string(out);
    free(place);
    free(takers);
    return ordered;
}

// Of the first `count` windows that are offered to a source, it takes this many: the nearest to its odds.
static uint64_t taken(const MixedSource *source, uint64_t count) {
    return (uint64_t)(((__uint128_t)count * source->odds + CERTAIN / 2) / CERTAIN);
}

char *mix_continue(Mix *mix, const char *weights, const char *offsets, uint64_t windows) {
    Mix old = read_weights(weights);
    char *list = NULL, *next = (char *)(offsets ? offsets : "");
    FILE *out = open_string(&list, NULL);
    uint64_t offered_then = windows, offered_now = windows, any = 0;
    for (int i = 0; i < MIN(mix->count, old.count); i++, next += *next == ',') {
        uint64_t then = taken(&old.sources[i], offered_then), now = taken(&mix->sources[i], offered_now);
        any |= mix->sources[i].offset = strtoll(next, &next, 10) + then - now;
        fprintf(out, "%s%lld", i ? "," : "", (long long)mix->sources[i].offset);
        offered_then -= then;
        offered_now -= now;
    }
    close_string(out);
    free(old.sources);
    if (any) return list;
    free(list);
    return NULL;
}

// Each window is offered to the sources in turn. Under 6,3,1 the first takes 6 in 10, the second 3 in 4 of
// the rest, and the last all that is left. Nothing is drawn, so even one step has close to the right shares.
int mix_source(const Mix *mix, uint64_t *index) {
    for (int i = 0;; i++) {
        uint64_t before = taken(&mix->sources[i], *index);
        bool takes = taken(&mix->sources[i], *index + 1) > before;
        *index = takes ? before + mix->sources[i].offset : *index - before;
        if (takes) return i;
    }
}
