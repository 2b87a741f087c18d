// Which expert takes which tokens: as coloured text and tables, or as JSON. run/census.c does the counting.

#include <unistd.h>

#include "moe/base/text.h"
#include "moe/commands/commands.h"
#include "moe/files/json.h"

enum { NO_EXPERT = -1 };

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
static void mark_expert(int expert, bool color) {
    static const int grounds[] = {217, 157, 153, 229, 183, 159, 223, 252,
                                  210, 114, 111, 220, 176, 80,  215, 144};
    if (!color) {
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

static void show_text(Session *s, const DataFile *file, int layer, bool color) {
    float *gates = allocate((size_t)s->o.seq_len * s->o.experts, sizeof(float));
    TokenPrinter printer = {.tokenizer = &s->tokenizer, .out = stdout};
    size_t shown = MIN(file->count, (size_t)s->o.length);
    int marked = NO_EXPERT;
    print_escaped(stdout, "%s: the first %zu tokens, by the expert with the largest gate in layer %d\n\n",
                  file->path, shown, layer);
    for (size_t done = 0; done < shown; done += s->o.seq_len) {
        size_t length = MIN((size_t)s->o.seq_len, shown - done);
        data_read(&s->data.stream, file->first + done, length, s->inputs);
        session_infer(s, 1, (int)length);
        s->backend->read(s->model, (TensorId){ACT_GATES, layer}, 0, length * s->o.experts, gates);
        for (size_t t = 0; t < length; t++) {
            int expert = first_expert(gates + t * s->o.experts, s->o.experts);
            if (color && ends_line(&s->tokenizer, s->inputs[t]))
                expert = NO_EXPERT;  // or it fills the next line
            if (expert != marked) mark_expert(expert, color);
            marked = expert;
            print_token(&printer, s->inputs[t]);
        }
    }
    finish_tokens(&printer);
    if (color) mark_expert(NO_EXPERT, color);
    fputs("\n\n", stdout);
    free(gates);
}

// ----------------------------------------------------------------------------------------------------------
// The tables

static const char *comma(int index) {
    return index > 0 ? ", " : "";
}

static void print_typical(const Session *s, const Census *c, int l, int expert) {
    int32_t ids[TYPICAL_TOKENS];
    int count = census_typical(c, l, expert, ids);
    for (int i = 0; i < count; i++) {
        char *name = token_name(&s->tokenizer, ids[i]);
        if (s->o.json) {
            printf("%s{\"id\": %d, \"text\": ", comma(i), ids[i]);
            json_write_string(stdout, name);
        } else {
            fputs(" '", stdout);
            for (const char *p = name; *p; p++) printf(*p == '\n' ? "\\n" : *p == '\t' ? "\\t" : "%c", *p);
        }
        putchar(s->o.json ? '}' : '\'');
        free(name);
    }
}

// The expert that most often fires with this one, and on what share of this one's tokens.
static void print_partner(const uint32_t *together, int expert, int experts) {
    int best = expert == 0 ? 1 : 0;
    for (int e = 0; e < experts; e++) best = e != expert && together[e] > together[best] ? e : best;
    if (together[best] > 0) {
        printf("  %4d %4.0f%%", best, 100.0 * together[best] / together[expert]);
    } else {
        printf("%12s", "");
    }
}

static void print_layer(const Session *s, const Census *c, int l, int columns, bool color) {
    const Options *o = &s->o;
    printf("\nLayer %d\nexpert    load", c->first_layer + l);
    for (int f = 0; f < columns; f++) printf("  file %-2d", f + 1);
    puts(o->top_k > 1 ? "  fires with   typical tokens" : "   typical tokens");
    for (int e = 0; e < o->experts; e++) {
        if (color) mark_expert(e, color);
        printf("%6d", e);
        if (color) mark_expert(NO_EXPERT, color);
        printf("  %5.1f%%", 100 * census_share(c, l, e, ALL_FILES));
        for (int f = 0; f < columns; f++) printf("  %5.1f%% ", 100 * census_share(c, l, e, f));
        if (o->top_k > 1) print_partner(census_together(c, l, e), e, o->experts);
        fputs("  ", stdout);
        print_typical(s, c, l, e);
        putchar('\n');
    }
}

static void print_tables(const Session *s, const Census *c, bool color) {
    const Data *data = c->data;
    int columns = data->file_count > 1 ? data->file_count : 0;
    printf("Each expert's share of the picks, over %zu tokens\n", c->tokens);
    for (int f = 0; f < columns; f++) print_escaped(stdout, "  file %d is %s\n", f + 1, data->files[f].path);
    for (int l = 0; l < c->layers; l++) print_layer(s, c, l, columns, color);
}

// ----------------------------------------------------------------------------------------------------------
// JSON

static void print_expert_json(const Session *s, const Census *c, int l, int expert) {
    printf("{\"share\": %.6g, \"by_file\": [", census_share(c, l, expert, ALL_FILES));
    for (int f = 0; f < c->data->file_count; f++) {
        printf("%s%.6g", comma(f), census_share(c, l, expert, f));
    }
    fputs("], \"together\": [", stdout);
    for (int e = 0; e < c->experts; e++) printf("%s%u", comma(e), census_together(c, l, expert)[e]);
    fputs("], \"typical\": [", stdout);
    print_typical(s, c, l, expert);
    fputs("]}", stdout);
}

static void print_json(const Session *s, const Census *c) {
    printf("{\"tokens\": %zu, \"files\": [", c->tokens);
    for (int f = 0; f < c->data->file_count; f++) {
        printf("%s{\"path\": ", comma(f));
        json_write_escaped(stdout, c->data->files[f].path);
        printf(", \"tokens\": %zu}", c->file_tokens[f]);
    }
    fputs("], \"layers\": [", stdout);
    for (int l = 0; l < c->layers; l++) {
        printf("%s{\"layer\": %d, \"experts\": [", comma(l), c->first_layer + l);
        for (int e = 0; e < c->experts; e++) {
            fputs(comma(e), stdout);
            print_expert_json(s, c, l, e);
        }
        fputs("]}", stdout);
    }
    puts("]}");
}

void inspect(Session *s) {
    const Data *data = &s->data.stream;
    Census c = census_start(&s->o, data);
    bool color = isatty(STDOUT_FILENO) && !getenv("NO_COLOR");
    if (s->o.against) {
        report_agreement(s, &c);
    } else if (s->o.json) {
        census_take(&c, s, false);
        print_json(s, &c);
    } else {
        for (int f = 0; f < data->file_count && s->o.length > 0; f++)
            show_text(s, &data->files[f], c.first_layer + c.layers / 2, color);
        census_take(&c, s, false);
        print_tables(s, &c, color);
    }
    census_free(&c);
}
