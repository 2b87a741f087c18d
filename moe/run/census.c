#include "moe/run/census.h"

Census census_start(const Options *o, const Data *data) {
    int first = first_moe_layer(o);
    if (first == o->layers) fail("%s: is a dense model, with no router to inspect", o->checkpoint);
    if (!is_given(o, "layer")) return (Census){data, first, o->layers - first, .experts = o->experts};
    if (o->layer < first) {
        usage_error("--layer %d is dense: the routers are in layers %d to %d", o->layer, first,
                    o->layers - 1);
    }
    return (Census){data, o->layer, 1, .experts = o->experts};
}

// `token` is its number among those counted.
static void count_token(Census *c, const float *route, size_t layer, int file, int32_t id, size_t token) {
    size_t E = c->experts;
    int picks[MAX_EXPERTS], count = 0;
    for (size_t e = 0; e < E; e++) {
        if (route[e] != UNPICKED) picks[count++] = (int)e;
    }
    if (!c->by_token[id]) c->by_token[id] = allocate(c->layers * E, sizeof(uint32_t));
    for (int i = 0; i < count; i++) {
        c->by_file[(layer * c->data->file_count + file) * E + picks[i]]++;
        c->by_token[id][layer * E + picks[i]]++;
        if (c->picked)
            c->picked[(token * c->layers + layer) * ceil_div(E, 8) + picks[i] / 8] |= 1 << picks[i] % 8;
        for (int j = 0; j < count; j++) census_together(c, layer, picks[i])[picks[j]]++;
    }
}

static void count_file(Census *c, Session *s, int f) {
    const DataFile *file = &c->data->files[f];
    size_t E = c->experts, T = s->o.seq_len;
    size_t windows = ceil_div(file->count, T), counted = MIN(windows, ceil_div(TOKENS_COUNTED, T));
    float *routes = allocate(T * E, sizeof(float));
    for (size_t w = 0; w < counted; w++) {
        size_t position = spread(w, counted, windows) * T, length = MIN(T, file->count - position);
        data_read(c->data, file->first + position, length, s->inputs);
        session_infer(s, 1, (int)length);
        for (int l = 0; l < c->layers; l++) {
            s->backend->read(s->model, (TensorId){ACT_ROUTE, c->first_layer + l}, 0, length * E, routes);
            for (size_t t = 0; t < length; t++)
                count_token(c, routes + t * E, l, f, s->inputs[t], c->tokens + t);
        }
        c->file_tokens[f] += length;
        c->tokens += length;
    }
    free(routes);
}

void census_take(Census *c, Session *s, bool keeps_picks) {
    size_t E = c->experts, files = c->data->file_count, most_tokens = 0;
    for (size_t f = 0; f < files; f++)
        most_tokens += MIN(c->data->files[f].count, (size_t)TOKENS_COUNTED + s->o.seq_len);
    c->file_tokens = allocate(files, sizeof(size_t));
    c->ids = allocate(s->o.vocab_size, sizeof(int32_t));
    c->by_token = allocate(s->o.vocab_size, sizeof(uint32_t *));
    c->by_file = allocate(c->layers * files * E, sizeof(uint32_t));
    c->together = allocate(c->layers * E * E, sizeof(uint32_t));
    if (keeps_picks) c->picked = allocate(most_tokens * c->layers, ceil_div(E, 8));
    for (size_t f = 0; f < files; f++) count_file(c, s, (int)f);
    for (int32_t id = 0; id < s->o.vocab_size; id++) {
        if (c->by_token[id]) c->ids[c->id_count++] = id;
    }
}

void census_free(Census *c) {
    for (int i = 0; i < c->id_count; i++) free(c->by_token[c->ids[i]]);
    void *arrays[] = {c->file_tokens, c->ids, c->by_token, c->by_file, c->together, c->picked};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) free(arrays[i]);
}

// Element `index`, over the sum of `count` elements that lie `stride` apart.
static double share_of(const uint32_t *picks, size_t index, size_t count, size_t stride) {
    if (picks[index * stride] == 0) return 0;
    double total = 0;
    for (size_t i = 0; i < count; i++) total += picks[i * stride];
    return picks[index * stride] / total;
}

double census_share(const Census *c, int layer, int expert, int file) {
    size_t E = c->experts;
    if (file == ALL_FILES) return share_of(census_together(c, layer, 0), expert, E, E + 1);
    return share_of(c->by_file + (layer * c->data->file_count + file) * E, expert, E, 1);
}

// A token is typical of an expert if it goes there often, and more often than other tokens do: it scores its
// picks times the log of that ratio.
int census_typical(const Census *c, int layer, int expert, int32_t ids[TYPICAL_TOKENS]) {
    size_t E = c->experts;
    double share = census_share(c, layer, expert, ALL_FILES);
    double *scores = allocate(c->id_count, sizeof(double));
    for (int i = 0; i < c->id_count; i++) {
        const uint32_t *picks = c->by_token[c->ids[i]] + layer * E;
        if (picks[expert] > 0) scores[i] = picks[expert] * log(share_of(picks, expert, E, 1) / share);
    }
    int count = 0;
    for (; count < TYPICAL_TOKENS; count++) {
        int best = 0;
        for (int i = 1; i < c->id_count; i++) best = scores[i] > scores[best] ? i : best;
        if (scores[best] <= 0) break;
        ids[count] = c->ids[best];
        scores[best] = 0;
    }
    free(scores);
    return count;
}
