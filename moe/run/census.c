#include "moe/run/census.h"

#include "moe/base/util.h"

Survey survey_plan(const Session *s) {
    const Options *o = &s->o;
    int first = first_moe_layer(o);
    if (first == o->layers) fail("%s: is a dense model, with no router to inspect", o->checkpoint);
    Survey survey = {.data = &s->data.stream,
                     .first_layer = first,
                     .layers = o->layers - first,
                     .keeps_picks = o->against};
    if (is_given(o, "layer")) {
        if (o->layer < first) {
            usage_error("--layer %d is dense: the routers are in layers %d to %d", o->layer, first,
                        o->layers - 1);
        }
        survey.first_layer = o->layer;
        survey.layers = 1;
    }
    size_t T = o->seq_len;
    for (int f = 0; f < survey.data->file_count; f++) {
        const DataFile *file = &survey.data->files[f];
        size_t windows = ceil_div(file->count, T), counted = MIN(windows, ceil_div(TOKENS_COUNTED, T));
        if (counted == 0) continue;
        survey.windows = reallocate(survey.windows, survey.window_count + counted, sizeof(Window));
        for (size_t w = 0; w < counted; w++) {
            size_t position = spread(w, counted, windows) * T, length = MIN(T, file->count - position);
            survey.windows[survey.window_count++] = (Window){f, (int)length, file->first + position};
            survey.tokens += length;
        }
    }
    return survey;
}

void route_window(Session *s, const Data *data, Window window) {
    data_read(data, window.position, window.length, s->inputs);
    session_infer(s, 1, window.length);
}

void read_routing(const Session *s, TensorKind kind, int layer, Window window, float *values) {
    s->backend->read(s->model, (TensorId){kind, layer}, 0, (size_t)window.length * s->o.experts, values);
}

// Lists the survey's distinct tokens in the census. Returns each id's place in that list, to free.
static int32_t *list_tokens(Census *census, Session *s, const Survey *survey) {
    int32_t *places = allocate(s->o.vocab_size, sizeof(int32_t));
    for (const Window *w = survey->windows; w < survey->windows + survey->window_count; w++) {
        data_read(survey->data, w->position, w->length, s->inputs);
        for (int t = 0; t < w->length; t++) places[s->inputs[t]] = 1;
    }
    census->ids = allocate(s->o.vocab_size, sizeof(int32_t));
    for (int32_t id = 0; id < s->o.vocab_size; id++) {
        if (!places[id]) continue;
        places[id] = census->id_count;
        census->ids[census->id_count++] = id;
    }
    return places;
}

static void count_token(LayerCensus *layer, const float *route, size_t E, int file, int place, size_t token) {
    int picks[MAX_EXPERTS], count = 0;
    for (size_t e = 0; e < E; e++) {
        if (route[e] != UNPICKED) picks[count++] = (int)e;
    }
    for (int i = 0; i < count; i++) {
        layer->by_file[file * E + picks[i]]++;
        layer->by_token[place * E + picks[i]]++;
        size_t bit = token * E + picks[i];
        if (layer->picked) layer->picked[bit / 8] |= 1 << bit % 8;
        for (int j = 0; j < count; j++) layer->together[picks[i] * E + picks[j]]++;
    }
}

Census census_take(Session *s, const Survey *survey) {
    size_t E = s->o.experts, done = 0;
    Census census = {.experts = s->o.experts, .layer_count = survey->layers};
    int32_t *places = list_tokens(&census, s, survey);
    census.layers = allocate(survey->layers, sizeof(LayerCensus));
    for (int l = 0; l < survey->layers; l++) {
        census.layers[l].by_file = allocate(survey->data->file_count * E, sizeof(uint32_t));
        census.layers[l].by_token = allocate(census.id_count * E, sizeof(uint32_t));
        census.layers[l].together = allocate(E * E, sizeof(uint32_t));
        if (survey->keeps_picks) census.layers[l].picked = allocate(ceil_div(survey->tokens * E, 8), 1);
    }
    float *routes = allocate(s->o.seq_len * E, sizeof(float));
    for (const Window *w = survey->windows; w < survey->windows + survey->window_count; w++) {
        route_window(s, survey->data, *w);
        for (int l = 0; l < survey->layers; l++) {
            read_routing(s, ACT_ROUTE, survey->first_layer + l, *w, routes);
            for (int t = 0; t < w->length; t++) {
                count_token(&census.layers[l], routes + t * E, E, w->file, places[s->inputs[t]], done + t);
            }
        }
        done += w->length;
    }
    free(routes);
    free(places);
    return census;
}

void census_free(Census *census) {
    for (int l = 0; l < census->layer_count; l++) {
        free(census->layers[l].by_file);
        free(census->layers[l].by_token);
        free(census->layers[l].together);
        free(census->layers[l].picked);
    }
    free(census->layers);
    free(census->ids);
}

// Element `index`, over the sum of `count` elements that lie `stride` apart.
static double share_of(const uint32_t *picks, size_t index, size_t count, size_t stride) {
    if (picks[index * stride] == 0) return 0;
    double total = 0;
    for (size_t i = 0; i < count; i++) total += picks[i * stride];
    return picks[index * stride] / total;
}

double census_share(const Census *census, const LayerCensus *layer, int expert, int file) {
    size_t E = census->experts;
    if (file == ALL_FILES) return share_of(layer->together, expert, E, E + 1);
    return share_of(layer->by_file + file * E, expert, E, 1);
}

// A token is typical of an expert if it goes there often, and more often than other tokens do: it scores its
// picks times the log of that ratio.
int census_typical(const Census *census, const LayerCensus *layer, int expert, int32_t ids[TYPICAL_TOKENS]) {
    size_t E = census->experts;
    double share = census_share(census, layer, expert, ALL_FILES);
    double *scores = allocate(census->id_count, sizeof(double));
    for (int i = 0; i < census->id_count; i++) {
        const uint32_t *picks = layer->by_token + i * E;
        if (picks[expert] > 0) scores[i] = picks[expert] * log(share_of(picks, expert, E, 1) / share);
    }
    int count = 0;
    for (; count < TYPICAL_TOKENS; count++) {
        int best = 0;
        for (int i = 1; i < census->id_count; i++) best = scores[i] > scores[best] ? i : best;
        if (scores[best] <= 0) break;
        ids[count] = census->ids[best];
        scores[best] = 0;
    }
    free(scores);
    return count;
}
