// `inspect --against`: the share of picks on which two checkpoints agree, layer by layer.
//
// Only one model is in memory at a time. The first leaves its picks behind, as a bit for each token, layer
// and expert, and each of the others is then run on the same windows.

#include "moe/base/util.h"
#include "moe/commands/commands.h"
#include "moe/core/option_table.h"
#include "moe/files/json.h"

typedef struct {
    double agreement;
    double chance;  // what it would be if each model's picks were shuffled among the tokens
} Match;

// The picks that both made, over the mean of their counts, which differ with top-k or under expert choice.
static Match match_layer(const LayerCensus *a, const LayerCensus *b, size_t tokens, size_t E) {
    double shared = 0, expected = 0, mean_picks = 0;
    for (size_t i = 0; i < ceil_div(tokens * E, 8); i++)
        shared += __builtin_popcount(a->picked[i] & b->picked[i]);
    for (size_t e = 0; e < E; e++) {
        double a_load = a->together[e * E + e], b_load = b->together[e * E + e];
        mean_picks += (a_load + b_load) / 2;
        expected += a_load * b_load / (double)tokens;
    }
    return mean_picks > 0 ? (Match){shared / mean_picks, expected / mean_picks} : (Match){1, 1};
}

// The command line's options for another checkpoint. It reads the first one's data, in the same windows.
static Options options_for(const char *path, const Options *first) {
    Options o = options_defaults();
    o.command = first->command;
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (!spec->name || spec->type == PATHS) continue;
        if (!is_given(first, spec->name) && strcmp(spec->name, "seq-len") != 0) continue;
        char *text = option_text(first, spec->name);
        option_set(&o, spec->name, text, NULL);
        free(text);
    }
    option_set(&o, "checkpoint", path, NULL);
    return o;
}

static void require_equal(const char *path, const Options *first, const char *what, int theirs, int ours) {
    if (theirs == ours) return;
    fail("%s: cannot be compared with %s: it has %d %s, not %d", path, first->checkpoint, theirs, what, ours);
}

// Reads only the header, so that a wrong file is refused before any model has run.
static void require_comparable(const char *path, const Session *s) {
    Session other = {.o = options_for(path, &s->o)};
    checkpoint_open(&other, path);
    require_equal(path, &s->o, "layers", other.o.layers, s->o.layers);
    require_equal(path, &s->o, "experts", other.o.experts, s->o.experts);
    require_equal(path, &s->o, "dense layers", first_moe_layer(&other.o), first_moe_layer(&s->o));
    require_equal(path, &s->o, "token ids", other.o.vocab_size, s->o.vocab_size);
    if (!tokenizers_agree(&other.tokenizer, &s->tokenizer)) {
        fail("%s: cannot be compared with %s: it has another tokenizer", path, s->o.checkpoint);
    }
    session_close(&other);
}

// Runs another checkpoint, and fills in a match for each layer. Returns its step.
static long compare(const char *path, const Session *s, const Survey *survey, const Census *ours,
                    Match *matches) {
    Session other = {.backend = s->backend, .o = options_for(path, &s->o)};
    session_open(&other);
    long step = checkpoint_step(&other.checkpoint);
    session_load(&other);
    Census theirs = census_take(&other, survey);
    for (int l = 0; l < survey->layers; l++)
        matches[l] = match_layer(&ours->layers[l], &theirs.layers[l], survey->tokens, s->o.experts);
    census_free(&theirs);
    session_close(&other);
    return step;
}

static void print_table(const char *path, long step, const Match *matches, const Survey *survey) {
    print_escaped(stdout, "\n%s, at step %ld\nlayer   agree  by chance\n", path, step);
    for (int l = 0; l < survey->layers; l++) {
        printf("%5d  %5.1f%%  %8.1f%%\n", survey->first_layer + l, 100 * matches[l].agreement,
               100 * matches[l].chance);
    }
}

static void print_json(const char *path, long step, const Match *matches, const Survey *survey) {
    fputs("{\"checkpoint\": ", stdout);
    json_write_escaped(stdout, path);
    printf(", \"step\": %ld, \"layers\": [", step);
    for (int l = 0; l < survey->layers; l++) {
        printf("%s{\"layer\": %d, \"agreement\": %.6g, \"chance\": %.6g}", l ? ", " : "",
               survey->first_layer + l, matches[l].agreement, matches[l].chance);
    }
    fputs("]}", stdout);
}

void report_agreement(Session *s, const Survey *survey) {
    char *list = format("%s", s->o.against), *rest = NULL;
    const char **paths = allocate(strlen(list), sizeof(char *));
    int count = 0;
    for (char *path = strtok_r(list, "\n", &rest); path; path = strtok_r(NULL, "\n", &rest)) {
        require_comparable(path, s);
        paths[count++] = path;
    }
    Census ours = census_take(s, survey);
    session_unload(s);

    if (s->o.json) {
        printf("{\"tokens\": %zu, \"against\": [", survey->tokens);
    } else {
        print_escaped(stdout, "The share of picks that agree with those of %s, over %zu tokens\n",
                      s->o.checkpoint, survey->tokens);
    }
    Match *matches = allocate(survey->layers, sizeof(Match));
    for (int i = 0; i < count; i++) {
        long step = compare(paths[i], s, survey, &ours, matches);
        if (s->o.json && i > 0) fputs(", ", stdout);
        (s->o.json ? print_json : print_table)(paths[i], step, matches, survey);
    }
    if (s->o.json) puts("]}");
    free(matches);
    census_free(&ours);
    free((void *)paths);
    free(list);
}
