// The options. One table, in option_table.c, drives parsing, --help, validation and checkpoint metadata.
#pragma once

#include "moe/base/constants.h"
#include "moe/base/util.h"

typedef enum { TRAIN, EVAL, SAMPLE, DUMP, INSPECT, DESCRIBE } Command;

enum { SWIGLU, GELU };                             // expert_type
enum { DROP_BY_GATE, DROP_BY_POSITION };           // drop_order
enum { TOKEN_CHOICE, EXPERT_CHOICE };              // routing
enum { SOFTMAX, SIGMOID };                         // gate
enum { PER_MICRO_BATCH, PER_SEQUENCE, PER_STEP };  // aux_scope, which may be UNSET for the first
enum { CLASSIC, FAST };                            // recipe
enum { ADAMW, MUON };                              // optimizer
enum { COSINE, WSD };                              // schedule
enum { RANDOM_WINDOWS, SHUFFLED_WINDOWS };         // windows
enum { BF16, FP32, INT16, INT8 };                  // precision
enum { PORTABLE, HOPPER, FASTEST };                // kernels
enum { UNSET = -1 };                               // an option with no value, which a checkpoint leaves out

// Where a value came from. A later source beats an earlier one. The clock is --minutes.
typedef enum { FROM_DEFAULT, FROM_CHECKPOINT, FROM_CLOCK, FROM_USER } Source;

enum { MAX_OPTIONS = 96, MAX_MICRO_BATCHES = 65536, MAX_EVAL_WINDOWS = 1000000000, MAX_DENSE_DIM = 1 << 23 };

typedef struct {
    Command command;

    int preset, layers, dim, heads, kv_heads, head_size;
    int experts, top_k, expert_dim, expert_type, shared_experts;
    int dense_layers, dense_dim;
    int train_bpe, vocab_size, tie_embeddings, qk_norm;
    double rope_theta, norm_eps;

    double aux_weight, z_weight, capacity_factor, bias_rate, gate_scale;
    int aux_scope, drop_order, routing, gate, renormalize;
    bool router_bias;  // whether the model has that tensor: not an option, but follows from them

    double minutes;  // 0 if not given
    int steps, batch, seq_len, warmup;
    int full_warmup;    // not an option: what `warmup` was before it shrank to fit, or 0
    int grad_accum;     // micro-batches in a step, on each rank
    int micro_batches;  // not an option: those of all the ranks
    double lr, weight_decay, clip;
    int64_t seed;
    int eval_every, eval_windows, eval_span, save_every, keep_every;
    int eval_batches;  // another way to give eval_windows, and UNSET once the options are resolved

    int recipe, optimizer, muon_experts, muon_iterations, schedule, windows;
    double muon_momentum, beta1, beta2, muon_lr_scale, embed_lr_scale, final_lr, decay_share;
    double embed_std, in_std, out_std;
    int induction_init;
    bool has_weights;  // not an option: whether the model comes from a checkpoint

    int threads, precision, kernels, expert_parallel, profile, save;

    // NULL when not given. `data`, `val_data` and `against` are lists, one path a line.
    char *data, *val_data, *out, *init, *resume, *checkpoint, *against, *routes;

    char *mix;  // NULL, or weights with commas between

    char *prompt, *prompt_ids;
    int length, layer, json;
    double temperature, top_p;

    Source source[MAX_OPTIONS];
} Options;

// Answers --help and --version itself, and exits.
Options options_parse(int argc, char **argv);
Options options_defaults(void);
void options_free(Options *o);

// `file` is the checkpoint that the values came from, to blame for a bad one, or NULL for the command line.
void option_set(Options *o, const char *name, const char *value, const char *file);
// For --minutes: sets an option, unless the user has. A real number is rounded to two digits, and a whole one
// down, each within the option's range.
void option_choose(Options *o, const char *name, double value);
// Fills in the preset, the recipe and the values that follow from others, and refuses an impossible
// combination.
void options_resolve(Options *o, const char *file);
void options_fit_warmup(Options *o);  // the part of that which follows from --steps
// Says, on standard error, which of the user's options the others leave with no effect.
void options_note_idle(const Options *o);
// Takes from a checkpoint's options whatever the user has not given.
void options_inherit(Options *o, const Options *stored, const char *file);

Source option_source(const Options *o, const char *name);
char *option_text(const Options *o, const char *name);  // to free; NULL if it has no value

bool option_changes_output(const char *name);  // false if there is no such option

static inline bool is_given(const Options *o, const char *name) {
    return option_source(o, name) == FROM_USER;
}

static inline bool is_recorded(const Options *o, const char *name) {
    return option_source(o, name) == FROM_CHECKPOINT;
}

static inline bool is_default(const Options *o, const char *name) {
    return option_source(o, name) == FROM_DEFAULT;
}

// ---- What follows from the options

// A preset's rates are for its own size. An imported model has no preset, nor has a run that started from
// one.
static inline bool has_preset(const Options *o) {
    return !o->has_weights || !is_default(o, "preset");
}

// If the user has a model in mind, --minutes chooses only the steps.
bool minutes_choose_the_model(const Options *o);

static inline bool takes_gradients(const Options *o) {
    return o->command == TRAIN || o->command == DUMP;
}

// Of all the query heads' outputs, side by side.
static inline int attention_width(const Options *o) {
    return o->heads * o->head_size;
}

// The layers from this one on have a router. For a dense model that is none.
static inline int first_moe_layer(const Options *o) {
    return o->experts > 1 ? o->dense_layers : o->layers;
}

static inline int qkv_width(const Options *o) {
    return (o->heads + 2 * o->kv_heads) * o->head_size;
}

// A layer's feed-forward part. A dense one is a lone expert that every token picks.
typedef struct {
    int experts, expert_dim;
    int shared_dim;  // the shared experts, taken as one wide expert; 0 if there are none
} Ffn;

static inline Ffn layer_ffn(const Options *o, int layer) {
    if (layer < o->dense_layers) return (Ffn){1, o->dense_dim, 0};
    return (Ffn){o->experts, o->expert_dim, o->shared_experts * o->expert_dim};
}

// The rows of `up` for an expert with this many hidden units.
static inline int up_width(const Options *o, int hidden) {
    return o->expert_type == SWIGLU ? 2 * hidden : hidden;
}

// The picks that one expert keeps out of a training micro-batch of this many tokens.
int expert_capacity(const Options *o, int tokens);
// The most experts that a token picks for itself.
int picks_per_token(const Options *o);
// The most picks that a micro-batch can keep, in training or evaluation.
size_t max_picks(const Options *o);
