// `inspect --against`: the share of picks on which two checkpoints agree, layer by layer.
//
// Only one model is in memory at a time. The first leaves its picks behind, as a bit for each token, layer
// and expert, and each of the others is then run on the same windows.

#include "moe/commands/commands.h"
#include "moe/core/option_table.h"
#include "moe/files/json.h"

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

// Agreement is the picks that both made, over the mean of their counts, which differ with top-k or under
// expert choice. Chance is what it would be if each model's picks were shuffled among the tokens.
static void print_layer(const Census *a, const Census *b, int l, bool json) {
    double shared = 0, expected = 0, mean_picks = 0;
    size_t row = ceil_div(a->experts, 8);
    for (size_t t = 0; t < a->tokens; t++) {
        size_t first = (t * a->layers + l) * row;
        for (size_t i = first; i < first + row; i++)
            shared += __builtin_popcount(a->picked[i] & b->picked[i]);
    }
    for (int e = 0; e < a->experts; e++) {
        double a_load = census_together(a, l, e)[e], b_load = census_together(b, l, e)[e];
        mean_picks += (a_load + b_load) / 2;
        expected += a_load * b_load / (double)a->tokens;
    }
    double agreement = mean_picks > 0 ? shared / mean_picks : 1,
           chance = mean_picks > 0 ? expected / mean_picks : 1;
    if (json) {
        printf("%s{\"layer\": %d, \"agreement\": %.6g, \"chance\": %.6g}", l ? ", " : "", a->first_layer + l,
               agreement, chance);
    } else {
        printf("%5d  %5.1f%%  %8.1f%%\n", a->first_layer + l, 100 * agreement, 100 * chance);
    }
}

static void compare(const char *path, const Session *s, const Census *ours) {
    Session other = {.backend = s->backend, .o = options_for(path, &s->o)};
    session_open(&other);
    int step = checkpoint_step(&other.checkpoint);
    session_load(&other);
    Census theirs = census_start(&other.o, ours->data);
    census_take(&theirs, &other, true);
    if (s->o.json) {
        fputs("{\"checkpoint\": ", stdout);
        json_write_escaped(stdout, path);
        printf(", \"step\": %d, \"layers\": [", step);
    } else {
        print_escaped(stdout, "\n%s, at step %d\nlayer   agree  by chance\n", path, step);
    }
    for (int l = 0; l < ours->layers; l++) print_layer(ours, &theirs, l, s->o.json);
    if (s->o.json) fputs("]}", stdout);
    census_free(&theirs);
    session_close(&other);
}

void report_agreement(Session *s, Census *ours) {
    int count = count_items(s->o.against, '\n');
    char **paths = allocate(count, sizeof(char *)), *rest = format("%s", s->o.against);
    for (int i = 0; i < count; i++) require_comparable(paths[i] = strsep(&rest, "\n"), s);
    census_take(ours, s, true);
    session_unload(s);
    if (s->o.json) {
        printf("{\"tokens\": %zu, \"against\": [", ours->tokens);
    } else {
        print_escaped(stdout, "The share of picks that agree with those of %s, over %zu tokens\n",
                      s->o.checkpoint, ours->tokens);
    }
    for (int i = 0; i < count; i++) {
        if (s->o.json && i > 0) fputs(", ", stdout);
        compare(paths[i], s, ours);
    }
    if (s->o.json) puts("]}");
    free(paths[0]);  // which holds them all
    free(paths);
}
