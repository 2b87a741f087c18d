// Counting a model's picks on a sample of the data, for `inspect`.
#pragma once

#include "moe/run/session.h"

enum { TOKENS_COUNTED = 1 << 16, TYPICAL_TOKENS = 8 };  // the most of a file, and of an expert

typedef struct {
    int file, length;
    size_t position;  // in the stream
} Window;

// What is looked at: windows spread evenly over each file, or all of a short one, in a range of layers.
typedef struct {
    const Data *data;
    Window *windows;  // to free
    size_t window_count, tokens;
    int first_layer, layers;  // every layer that has a router, or the one that --layer names
    bool keeps_picks;         // of every token, for --against
} Survey;

Survey survey_plan(const Session *s);
// Runs a window through the model. Its tokens are then in s->inputs.
void route_window(Session *s, const Data *data, Window window);
// Fills [length, E] with a layer's ACT_ROUTE or ACT_GATES for that window.
void read_routing(const Session *s, TensorKind kind, int layer, Window window, float *values);

// One layer's picks.
typedef struct {
    uint32_t *by_file;   // [files, E]
    uint32_t *by_token;  // [distinct tokens, E]
    uint32_t *together;  // [E, E] tokens that picked both experts, so the diagonal is each one's picks
    uint8_t *picked;     // [tokens, E] as bits, if the survey keeps its picks
} LayerCensus;

typedef struct {
    int experts, layer_count;
    int32_t *ids;  // the distinct tokens that were met, in order. They are often few beside the vocabulary
    int id_count;
    LayerCensus *layers;  // from the survey's first layer
} Census;

Census census_take(Session *s, const Survey *survey);
void census_free(Census *census);

// An expert's share of a layer's picks: in one file, or with ALL_FILES in all of them.
enum { ALL_FILES = -1 };
double census_share(const Census *census, const LayerCensus *layer, int expert, int file);
// Fills `ids` with the tokens most typical of an expert, best first, and returns how many there are.
int census_typical(const Census *census, const LayerCensus *layer, int expert, int32_t ids[TYPICAL_TOKENS]);
