// Which expert takes which tokens: as coloured text and tables, or as JSON. run/census.c does the counting.

#include <unistd.h>

#include "moe/base/text.h"
#include "moe/base/util.h"
#include "moe/commands/commands.h"
#include "moe/files/json.h"

enum { NO_EXPERT = -1 };

typedef struct {
    Session *s;
    Survey survey;
    Census census;
    bool color;
} Inspection;

// A token as `sample` would print it, to free.
static char *token_name(const Tokenizer *tokenizer, int32_t id) {
    char *text = NULL;
    size_t size = 0;
    TokenPrinter printer = {.tokenizer = tokenizer, .out = open_string(&text, &size)};
    print_token(&printer, id);
    finish_tokens(&printer);
    close_string(printer.out);
    if (id >= tokenizer->count) text[size - 1] = 0;  // the space after a bare id
    return text;
}

// ----------------------------------------------------------------------------------------------------------
// The text, in the middle one of the layers

// Starts an expert's colour, as dark text on a pale ground. Without colour it prints the expert's number.
static void mark_expert(const Inspection *in, int expert) {
    static const int grounds[] = {217, 157, 153, 229, 183, 159, 223, 252,
                                  210, 114, 111, 220, 176, 80,  215, 144};
    if (!in->color) {
        printf(expert == NO_EXPERT ? "[-]" : "[%d]", expert);
    } else if (expert == NO_EXPERT) {
        fputs("\033[0m", stdout);
    } else {  // past 16 experts, underlining and dark blue text tell them apart
        printf("\033[0;%d;38;5;%d;48;5;%dm", expert & 16 ? 4 : 24, expert & 32 ? 19 : 16,
               grounds[expert % 16]);
    }
}

static int first_expert(const float *gates, int experts) {
    int best = 0;
    for (int e = 1; e < experts; e++) best = gates[e] > gates[best] ? e : best;
    return gates[best] > 0 ? best : NO_EXPERT;
}

static bool ends_line(const Tokenizer *t, int32_t id) {
    return id < t->count && memchr(token_text(t, id).at, '\n', token_text(t, id).size);
}

static void show_text(const Inspection *in, int f) {
    Session *s = in->s;
    const DataFile *file = &in->survey.data->files[f];
    int layer = in->survey.first_layer + in->survey.layers / 2;
    float *gates = allocate((size_t)s->o.seq_len * s->o.experts, sizeof(float));
    TokenPrinter printer = {.tokenizer = &s->tokenizer, .out = stdout};
    size_t shown = MIN(file->count, (size_t)s->o.length);
    int marked = NO_EXPERT;
    print_escaped(stdout, "%s: the first %zu tokens, by the expert with the largest gate in layer %d\n\n",
                  file->path, shown, layer);
    for (size_t done = 0; done < shown; done += s->o.seq_len) {
        Window window = {f, (int)MIN((size_t)s->o.seq_len, shown - done), file->first + done};
        route_window(s, in->survey.data, window);
        read_routing(s, ACT_GATES, layer, window, gates);
        for (int t = 0; t < window.length; t++) {
            int expert = first_expert(gates + (size_t)t * s->o.experts, s->o.experts);
            if (in->color && ends_line(&s->tokenizer, s->inputs[t])) {
                expert = NO_EXPERT;  // or it fills the next line
            }
            if (expert != marked) mark_expert(in, expert);
            marked = expert;
            print_token(&printer, s->inputs[t]);
        }
    }
    finish_tokens(&printer);
    if (in->color) mark_expert(in, NO_EXPERT);
    fputs("\n\n", stdout);
    free(gates);
}

// ----------------------------------------------------------------------------------------------------------
// The tables

static void print_typical(const Inspection *in, const LayerCensus *layer, int expert) {
    int32_t ids[TYPICAL_TOKENS];
    int count = census_typical(&in->census, layer, expert, ids);
    for (int i = 0; i < count; i++) {
        char *name = token_name(&in->s->tokenizer, ids[i]);
        fputs(" '", stdout);
        for (const char *c = name; *c; c++) printf(*c == '\n' ? "\\n" : *c == '\t' ? "\\t" : "%c", *c);
        putchar('\'');
        free(name);
    }
}

// The expert that most often fires with this one, and on what share of this one's tokens.
static void print_partner(const LayerCensus *layer, int expert, int experts) {
    const uint32_t *together = layer->together + (size_t)expert * experts;
    int best = expert == 0 ? 1 : 0;
    for (int e = 0; e < experts; e++) best = e != expert && together[e] > together[best] ? e : best;
    if (together[best] > 0) {
        printf("  %4d %4.0f%%", best, 100.0 * together[best] / together[expert]);
    } else {
        printf("%12s", "");
    }
}

static void print_layer(const Inspection *in, int l, int columns) {
    const Options *o = &in->s->o;
    const LayerCensus *layer = &in->census.layers[l];
    printf("\nLayer %d\nexpert    load", in->survey.first_layer + l);
    for (int f = 0; f < columns; f++) printf("  file %-2d", f + 1);
    puts(o->top_k > 1 ? "  fires with   typical tokens" : "   typical tokens");
    for (int e = 0; e < o->experts; e++) {
        if (in->color) mark_expert(in, e);
        printf("%6d", e);
        if (in->color) mark_expert(in, NO_EXPERT);
        printf("  %5.1f%%", 100 * census_share(&in->census, layer, e, ALL_FILES));
        for (int f = 0; f < columns; f++) printf("  %5.1f%% ", 100 * census_share(&in->census, layer, e, f));
        if (o->top_k > 1) print_partner(layer, e, o->experts);
        fputs("  ", stdout);
        print_typical(in, layer, e);
        putchar('\n');
    }
}

static void print_tables(const Inspection *in) {
    const Data *data = in->survey.data;
    int columns = data->file_count > 1 ? data->file_count : 0;
    printf("Each expert's share of the picks, over %zu tokens\n", in->survey.tokens);
    for (int f = 0; f < columns; f++) print_escaped(stdout, "  file %d is %s\n", f + 1, data->files[f].path);
    for (int l = 0; l < in->survey.layers; l++) print_layer(in, l, columns);
}

// ----------------------------------------------------------------------------------------------------------
// JSON

static const char *comma(int index) {
    return index > 0 ? ", " : "";
}

static void print_expert_json(const Inspection *in, const LayerCensus *layer, int expert) {
    const Census *census = &in->census;
    printf("{\"share\": %.6g, \"by_file\": [", census_share(census, layer, expert, ALL_FILES));
    for (int f = 0; f < in->survey.data->file_count; f++) {
        printf("%s%.6g", comma(f), census_share(census, layer, expert, f));
    }
    fputs("], \"together\": [", stdout);
    for (int e = 0; e < census->experts; e++) {
        printf("%s%u", comma(e), layer->together[expert * census->experts + e]);
    }
    fputs("], \"typical\": [", stdout);
    int32_t ids[TYPICAL_TOKENS];
    int count = census_typical(census, layer, expert, ids);
    for (int i = 0; i < count; i++) {
        char *name = token_name(&in->s->tokenizer, ids[i]);
        printf("%s{\"id\": %d, \"text\": ", comma(i), ids[i]);
        json_write_string(stdout, name);
        putchar('}');
        free(name);
    }
    fputs("]}", stdout);
}

static void print_json(const Inspection *in) {
    const Survey *survey = &in->survey;
    const Window *window = survey->windows, *end = window + survey->window_count;
    printf("{\"tokens\": %zu, \"files\": [", survey->tokens);
    for (int f = 0; f < survey->data->file_count; f++) {
        size_t tokens = 0;
        for (; window < end && window->file == f; window++) tokens += window->length;
        printf("%s{\"path\": ", comma(f));
        json_write_escaped(stdout, survey->data->files[f].path);
        printf(", \"tokens\": %zu}", tokens);
    }
    fputs("], \"layers\": [", stdout);
    for (int l = 0; l < survey->layers; l++) {
        printf("%s{\"layer\": %d, \"experts\": [", comma(l), survey->first_layer + l);
        for (int e = 0; e < in->census.experts; e++) {
            fputs(comma(e), stdout);
            print_expert_json(in, &in->census.layers[l], e);
        }
        fputs("]}", stdout);
    }
    puts("]}");
}

void inspect(Session *s) {
    Inspection in = {.s = s, .survey = survey_plan(s), .color = isatty(STDOUT_FILENO) && !getenv("NO_COLOR")};
    if (s->o.against) {
        report_agreement(s, &in.survey);
    } else {
        for (int f = 0; f < in.survey.data->file_count && s->o.length > 0 && !s->o.json; f++)
            show_text(&in, f);
        in.census = census_take(s, &in.survey);
        (s->o.json ? print_json : print_tables)(&in);
        census_free(&in.census);
    }
    free(in.survey.windows);
}
