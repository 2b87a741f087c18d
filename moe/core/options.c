#include "moe/core/options.h"

#include <ctype.h>

#include "moe/core/option_table.h"

enum { MAX_ATTENTION_WIDTH = 1 << 17, MAX_BATCH_TOKENS = 1 << 24, MAX_BATCH_PICKS = 1 << 30 };

static const char commands[] = "train|eval|sample|dump|inspect|describe";

// ----------------------------------------------------------------------------------------------------------
// One option

static const OptionSpec *look_up(const char *name) {
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (spec->name && strcmp(spec->name, name) == 0) return spec;
    }
    return NULL;
}

static const OptionSpec *find(const char *name) {
    const OptionSpec *spec = look_up(name);
    if (!spec) usage_error("unknown option --%s; --help lists the options", name);
    return spec;
}

static void *field(const Options *o, const OptionSpec *spec) {
    return (char *)o + spec->offset;
}

static bool is_string(const OptionSpec *spec) {
    return spec->type == TEXT || spec->type == PATH || spec->type == PATHS;
}

// The place of `word` in "a|b|c", or -1.
static int choice_index(const char *choices, const char *word) {
    for (int index = 0;; index++) {
        size_t length = strcspn(choices, "|");
        if (strlen(word) == length && strncmp(choices, word, length) == 0) return index;
        if (!choices[length]) return -1;
        choices += length + 1;
    }
}

static char *choice_text(const char *choices, int index) {
    for (; index > 0; index--) choices += strcspn(choices, "|") + 1;
    return format("%.*s", (int)strcspn(choices, "|"), choices);
}

// A bad value is the command line's fault, or else the checkpoint's.
static __attribute__((noreturn)) void refuse(const char *file, const char *message) {
    if (file) fail("%s: its metadata is not valid: %s", file, message);
    usage_error("%s", message);
}

static void parse_number(Options *o, const OptionSpec *spec, const char *text, const char *file) {
    char *end = NULL;
    errno = 0;
    long long whole = spec->type == NUMBER ? 0 : strtoll(text, &end, 10);
    double value = spec->type == NUMBER ? strtod(text, &end) : (double)whole;
    bool is_number = end != text && !*end && !errno && !isspace((unsigned char)*text);
    if (!is_number || !(value >= spec->min && value <= spec->max)) {
        refuse(file, format("--%s must be a %snumber from %.10g to %.10g, not '%s'", spec->name,
                            spec->type == NUMBER ? "" : "whole ", spec->min, spec->max, text));
    }
    if (spec->type == NUMBER) *(double *)field(o, spec) = value;
    if (spec->type == INTEGER) *(int *)field(o, spec) = (int)whole;
    if (spec->type == INTEGER64) *(int64_t *)field(o, spec) = whole;
}

static void parse_value(Options *o, const OptionSpec *spec, const char *text, const char *file) {
    if (is_string(spec)) {
        if (spec->type != TEXT && !*text) refuse(file, format("--%s needs a path, not ''", spec->name));
        char **string = field(o, spec);
        char *old = *string;
        *string = old && spec->type == PATHS ? format("%s\n%s", old, text) : format("%s", text);
        free(old);
    } else if (spec->type == CHOICE || spec->type == FLAG) {
        int index = choice_index(spec->values, text);
        if (index < 0) {
            refuse(file, format("--%s must be one of %s, not '%s'", spec->name, spec->values, text));
        }
        *(int *)field(o, spec) = index;
    } else {
        parse_number(o, spec, text, file);
    }
}

void option_set(Options *o, const char *name, const char *value, const char *file) {
    const OptionSpec *spec = find(name);
    parse_value(o, spec, value, file);
    o->source[spec - option_table] = file ? FROM_CHECKPOINT : FROM_USER;
}

void option_choose(Options *o, const char *name, double value) {
    const OptionSpec *spec = find(name);
    if (is_given(o, name)) return;
    if (spec->type == INTEGER || spec->type == NUMBER) value = fmin(fmax(value, spec->min), spec->max);
    char digits[32];
    snprintf(digits, sizeof digits, "%.2g", value);
    if (spec->type == NUMBER) *(double *)field(o, spec) = strtod(digits, NULL);
    if (spec->type != NUMBER) *(int *)field(o, spec) = (int)value;
    o->source[spec - option_table] = FROM_CLOCK;
}

Source option_source(const Options *o, const char *name) {
    return o->source[find(name) - option_table];
}

char *option_text(const Options *o, const char *name) {
    const OptionSpec *spec = find(name);
    const void *value = field(o, spec);
    if (is_string(spec)) return *(char *const *)value ? format("%s", *(char *const *)value) : NULL;
    if ((spec->type == INTEGER || spec->type == CHOICE) && *(const int *)value == UNSET) return NULL;
    if (spec->type == INTEGER) return format("%d", *(const int *)value);
    if (spec->type == INTEGER64) return format("%" PRId64, *(const int64_t *)value);
    if (spec->type != NUMBER) return choice_text(spec->values, *(const int *)value);
    char *text = format("%.15g", *(const double *)value);  // as it was typed, unless that loses bits
    if (strtod(text, NULL) == *(const double *)value) return text;
    free(text);
    return format("%.17g", *(const double *)value);
}

bool option_changes_output(const char *name) {
    const OptionSpec *spec = look_up(name);
    return spec && spec->storage >= OUTPUT && strcmp(name, "preset") != 0;
}

// ----------------------------------------------------------------------------------------------------------
// The command line

Options options_defaults(void) {
    Options o = {.precision = UNSET,
                 .aux_scope = UNSET,
                 .eval_every = UNSET,
                 .save_every = UNSET,
                 .keep_every = UNSET,
                 .eval_batches = UNSET,
                 .eval_span = UNSET,
                 .train_bpe = UNSET,
                 .vocab_size = 256};
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (spec->fallback) parse_value(&o, spec, spec->fallback, NULL);
    }
    return o;
}

void options_free(Options *o) {
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (is_string(spec)) free(*(char **)field(o, spec));
    }
}

static bool is_value(const char *argument) {
    return argument && strncmp(argument, "--", 2) != 0;
}

// Joins the paths first: adding 30,000 to the option one by one would copy the list as many times.
static char **parse_paths(Options *o, const char *name, const char *path, char **arguments) {
    char *list = NULL;
    size_t size = 0;
    FILE *out = open_string(&list, &size);
    for (; *path && is_value(*arguments); path = *arguments++) fprintf(out, "%s\n", path);
    fputs(path, out);
    close_string(out);
    option_set(o, name, *path ? list : "", NULL);  // which refuses an empty one
    free(list);
    return arguments;
}

// Takes "--name value", "--name=value", a bare flag or "--name path path". Returns the arguments after it.
static char **parse_option(Options *o, char **arguments) {
    const char *argument = *arguments++;
    if (is_value(argument)) usage_error("unexpected argument '%s'; --help lists the options", argument);
    char *name = format("%.*s", (int)strcspn(argument + 2, "="), argument + 2);
    const OptionSpec *spec = find(name);
    free(name);
    bool is_trains = o->command == DESCRIBE && spec->commands >> TRAIN & 1;
    if (!is_trains && !(spec->commands >> o->command & 1)) {
        usage_error("--%s is not an option of %s; see --help", spec->name, choice_text(commands, o->command));
    }
    const char *value = strchr(argument, '=');
    if (value) {
        value++;
    } else if (is_value(*arguments) || (spec->type == TEXT && *arguments)) {
        value = *arguments++;
    } else if (spec->type == FLAG) {
        value = "yes";
    } else {
        usage_error("--%s needs a value: --%s %s", spec->name, spec->name, spec->values);
    }
    if (spec->type == PATHS) return parse_paths(o, spec->name, value, arguments);
    option_set(o, spec->name, value, NULL);
    return arguments;
}

static void check_files(const Options *o) {
    bool needs_model = !takes_gradients(o) && o->command != DESCRIBE;
    if (needs_model && !o->checkpoint) usage_error("this command needs --checkpoint PATH");
    if (o->checkpoint && (o->init || o->resume)) usage_error("give one of --checkpoint, --init and --resume");
    bool needs_data = o->command != SAMPLE && !o->resume && !(o->command == DESCRIBE && o->checkpoint);
    if (needs_data && !o->data) usage_error("--data PATH is needed; see --help");
    if (o->command == DUMP && !o->out) usage_error("dump needs --out FILE");
    if (o->resume && o->init) usage_error("--resume carries a run on and --init starts a new one: give one");
    if (o->resume && o->out) usage_error("--resume writes to its own folder: leave --out out, or use --init");
    if (o->minutes > 0 && (o->resume || o->checkpoint)) {
        usage_error(
            "--minutes plans a new run. To finish one, give --resume alone; to train it further, give "
            "--init");
    }
    if (o->train_bpe > 0 && (o->init || o->checkpoint))
        usage_error("--train-bpe is for a new model: a checkpoint has its tokenizer already");
    if (o->train_bpe > 0 && o->train_bpe <= 256)
        usage_error("--train-bpe must be over 256: the bytes and <|endoftext|> come first");
    if (is_given(o, "vocab-size") && o->vocab_size < o->train_bpe)
        usage_error("--vocab-size must be at least --train-bpe");
    if (o->prompt && o->prompt_ids) usage_error("give --prompt or --prompt-ids, not both");
}

Options options_parse(int argc, char **argv) {
    Options o = options_defaults();
    char **arguments = argv + MIN(argc, 1);
    if (is_value(*arguments) && **arguments != '-') {
        int command = choice_index(commands, *arguments);
        if (command < 0) usage_error("unknown command '%s'; the commands are %s", *arguments, commands);
        o.command = command;
        arguments++;
    }
    while (*arguments) {
        bool help = choice_index("--help|-h", *arguments) >= 0;
        bool version = strcmp(*arguments, "--version") == 0;
        if (help) print_help();
        if (version) puts("train_moe " MOE_VERSION);
        if (help || version) exit(0);
        arguments = parse_option(&o, arguments);
    }
    check_files(&o);
    return o;
}

// ----------------------------------------------------------------------------------------------------------
// Options together

int expert_capacity(const Options *o, int tokens) {
    double factor = o->capacity_factor;
    if (factor == 0 && o->routing == TOKEN_CHOICE) return tokens;
    if (factor == 0) factor = 1;
    // 1.1 * 10 is a shade over 11 in binary, and must not round up to 12.
    double picks = factor * tokens * o->top_k / o->experts * (1 - 1e-14);
    return (int)fmin(tokens, fmax(1, ceil(picks)));
}

// Expert choice gives a token any number of experts. Outside training, room for twice the mean number loses
// almost none of them. Room for only k would make a larger capacity seem to hurt.
int picks_per_token(const Options *o) {
    if (o->routing == TOKEN_CHOICE) return o->top_k;
    return (int)fmin(o->experts, ceil(2 * o->top_k * fmax(1, o->capacity_factor)));
}

bool minutes_choose_the_model(const Options *o) {
    static const char *const shape[] = {"init",  "preset",   "layers",    "dim",
                                        "heads", "kv-heads", "head-size", "dense-layers"};
    for (size_t i = 0; i < COUNT_OF(shape); i++) {
        if (is_given(o, shape[i])) return false;
    }
    return o->minutes > 0;
}

size_t max_picks(const Options *o) {
    int tokens = o->batch * o->seq_len;
    size_t by_token = (size_t)tokens * picks_per_token(o);
    size_t by_expert = (size_t)o->experts * expert_capacity(o, tokens);
    return o->routing == EXPERT_CHOICE ? MAX(by_token, by_expert) : by_token;
}

// A run that starts from a checkpoint under the other --recipe takes the method and the rates from the
// recipe.
static bool goes_with_recipe(const char *name, const Options *stored) {
    for (const RecipeRow *row = fast_recipe; row < fast_recipe + fast_recipe_rows; row++) {
        if (strcmp(row->name, name) == 0)
            return row->suits & RATE ? has_preset(stored) : row->suits == ANY_MODEL;
    }
    return false;
}

// The checkpoint has the moments of one optimiser only.
static void check_resumes_alike(const Options *o, const Options *stored, const char *file) {
    const char *name = o->recipe != stored->recipe                                       ? "recipe"
                       : o->optimizer != stored->optimizer                               ? "optimizer"
                       : o->optimizer == MUON && o->muon_experts != stored->muon_experts ? "muon-experts"
                                                                                         : NULL;
    if (!name) return;
    usage_error("--%s %s contradicts %s, whose run has --%s %s. To change it, start a new run with --init",
                name, option_text(o, name), file, name, option_text(stored, name));
}

void options_inherit(Options *o, const Options *stored, const char *file) {
    bool other_recipe = is_given(o, "recipe") && o->recipe != stored->recipe;
    for (int i = 0; i < option_count; i++) {
        const OptionSpec *spec = &option_table[i];
        // The tensors have one shape, even if their file is older than an option and so leaves it out.
        bool shapes_tensors = spec->storage == FIXED && strcmp(spec->name, "preset") != 0;
        if (stored->source[i] != FROM_CHECKPOINT && !shapes_tensors) continue;
        if (spec->storage == RESUMED && !o->resume) continue;
        if (other_recipe && goes_with_recipe(spec->name, stored)) continue;
        char *theirs = option_text(stored, spec->name), *ours = option_text(o, spec->name);
        if (theirs && o->source[i] != FROM_USER) {
            option_set(o, spec->name, theirs, file);
        } else if (theirs && spec->storage == FIXED && strcmp(ours, theirs) != 0) {
            usage_error("--%s %s contradicts %s, whose tensors are for --%s %s", spec->name, ours, file,
                        spec->name, theirs);
        }
        free(theirs);
        free(ours);
    }
    if (o->resume) check_resumes_alike(o, stored, file);
    o->has_weights = true;
    if (is_recorded(o, "warmup")) o->full_warmup = stored->full_warmup;
    o->router_bias = stored->router_bias;
    if (o->router_bias && o->routing != stored->routing) {
        usage_error("--routing contradicts %s, whose router_bias was learnt under the other routing", file);
    }
}

// What is wrong with the model's shape, or NULL.
static const char *shape_fault(const Options *o) {
    if (is_default(o, "head-size") && o->dim % (2 * o->heads) != 0) {
        return format(
            "--dim %d must be a multiple of twice --heads %d, so that heads have an even size. "
            "Or give --head-size",
            o->dim, o->heads);
    }
    if (o->head_size % 2 != 0) {
        return format("--head-size %d must be even, since RoPE turns pairs of numbers", o->head_size);
    }
    if (attention_width(o) > MAX_ATTENTION_WIDTH) {
        return format("--heads %d x --head-size %d must be at most %d", o->heads, o->head_size,
                      MAX_ATTENTION_WIDTH);
    }
    if (o->dense_layers >= o->layers) {
        return format("--dense-layers %d must be under --layers %d. For a dense model, give --experts 1",
                      o->dense_layers, o->layers);
    }
    if (o->heads % o->kv_heads != 0) {
        return format("--kv-heads %d must divide --heads %d", o->kv_heads, o->heads);
    }
    if (o->top_k > o->experts) return format("--top-k %d must be at most --experts %d", o->top_k, o->experts);
    if ((int64_t)o->batch * o->seq_len > MAX_BATCH_TOKENS || max_picks(o) > MAX_BATCH_PICKS) {
        return format(
            "--batch %d x --seq-len %d is too large: a micro-batch has at most %d tokens and %d "
            "picks. Lower --batch and raise --grad-accum",
            o->batch, o->seq_len, MAX_BATCH_TOKENS, MAX_BATCH_PICKS);
    }
    if (o->induction_init && !o->has_weights && (o->layers < 2 || !o->qk_norm)) {
        return "--induction-init needs --qk-norm, and --layers 2 or more";
    }
    if (o->layer >= o->layers) return format("--layer must be from 0 to %d", o->layers - 1);
    return NULL;
}

static void resolve_routing(Options *o, const char *file) {
    const char *need = NULL;  // of renormalising, that this model does not meet
    if (o->top_k == 1 && (takes_gradients(o) || o->experts == 1)) {
        need =
            "--top-k 2 or more in training: a lone gate is always 1, so the loss gives the router no "
            "gradient";
    }
    if (o->routing == EXPERT_CHOICE) need = "--routing token: expert choice uses the raw score";
    if (is_default(o, "renormalize")) o->renormalize = o->top_k > 1 && !need;
    if (o->renormalize && need) {
        if (is_given(o, "renormalize")) usage_error("--renormalize yes needs %s", need);
        if (!file) note("--renormalize is now off. It needs %s", need);
        o->renormalize = false;
    }
    if (o->routing == EXPERT_CHOICE && o->bias_rate > 0) {
        refuse(file, "--bias-rate needs --routing token: expert choice is balanced already");
    }
    o->router_bias = o->experts > 1 && (o->router_bias || o->bias_rate > 0 || o->routing == EXPERT_CHOICE);
}

// A warm-up that outlasts the run would never reach --lr, so it shrinks unless the user asked for it. A run
// that follows this one, or extends it, starts again from the full length.
void options_fit_warmup(Options *o) {
    bool asked_for = option_source(o, "warmup") >= FROM_CLOCK || (o->resume && !o->full_warmup);
    if (!asked_for && o->full_warmup) o->warmup = o->full_warmup;
    o->full_warmup = !asked_for && o->warmup >= o->steps ? o->warmup : 0;
    if (o->full_warmup) o->warmup = (o->steps + 1) / 2;
}

static void set_defaults(Options *o, const RecipeRow *rows, int count) {
    for (const RecipeRow *row = rows; row < rows + count; row++) {
        if (row->suits & NEW_MODEL && o->has_weights) continue;
        if (row->suits & UNTIED && o->tie_embeddings) continue;
        if (row->suits & RATE && !has_preset(o)) continue;
        if (is_default(o, row->name)) parse_value(o, find(row->name), recipe_value(row, o->preset), NULL);
    }
}

// Validation is counted in windows, so that a run is scored on the same text after a change of batch.
static void resolve_validation(Options *o, const char *file) {
    Source *batches = &o->source[find("eval-batches") - option_table];
    Source *windows = &o->source[find("eval-windows") - option_table];
    if (*batches == FROM_USER && *windows == FROM_USER)
        usage_error("give --eval-batches or --eval-windows, not both");
    if (*batches > *windows) {
        o->eval_windows = (int)MIN((int64_t)o->eval_batches * o->batch, MAX_EVAL_WINDOWS);
        *windows = *batches;
    }
    o->eval_batches = UNSET;
    *batches = FROM_DEFAULT;
    if (o->eval_span != UNSET && o->eval_span % o->seq_len != 0) {
        refuse(file, format("--eval-span %d must be a multiple of --seq-len %d", o->eval_span, o->seq_len));
    }
}

// A script may give one set of options to several runs, so one that does nothing here is not refused.
void options_note_idle(const Options *o) {
    const struct {
        const char *names, *reason;
        bool idle;
    } rules[] = {
        {"muon-experts|muon-iterations|muon-momentum|muon-lr-scale", "without --optimizer muon",
         o->optimizer != MUON},
        {"decay-share", "without --schedule wsd", o->schedule != WSD},
        {"aux-scope", "without experts and an --aux-weight", o->experts == 1 || o->aux_weight == 0},
        {"dense-dim", "without --dense-layers", o->dense_layers == 0},
        {"drop-order", "unless tokens pick experts that have a --capacity-factor",
         o->capacity_factor == 0 || o->routing != TOKEN_CHOICE},
        {"embed-std|in-std|out-std|induction-init|train-bpe", "on a checkpoint's weights", o->has_weights},
    };
    for (int i = 0; i < option_count; i++) {
        for (size_t r = 0; r < COUNT_OF(rules) && o->source[i] == FROM_USER; r++) {
            if (!rules[r].idle || choice_index(rules[r].names, option_table[i].name) < 0) continue;
            note("--%s has no effect %s", option_table[i].name, rules[r].reason);
        }
    }
}

void options_resolve(Options *o, const char *file) {
    set_defaults(o, presets, preset_rows);
    if (o->recipe == FAST) set_defaults(o, fast_recipe, fast_recipe_rows);
    if (is_default(o, "kv-heads")) o->kv_heads = o->heads;
    if (is_default(o, "head-size")) o->head_size = o->dim / o->heads;
    if (is_default(o, "top-k") && o->experts == 1) o->top_k = 1;
    if (is_default(o, "dense-dim")) {  // so that a token does the same work in every layer
        o->dense_dim = MIN((o->top_k + o->shared_experts) * o->expert_dim, MAX_DENSE_DIM);
    }
    if (o->dense_layers == 0) o->dense_dim = UNSET;
    o->micro_batches = o->grad_accum;  // until a session finds other ranks
    if (!file) options_fit_warmup(o);
    const char *fault = shape_fault(o);
    if (fault) refuse(file, fault);
    resolve_routing(o, file);
    resolve_validation(o, file);
}
