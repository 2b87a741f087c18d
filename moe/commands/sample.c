// Generating text, a token at a time, with the trainer's own forward pass.

#include "moe/base/random.h"
#include "moe/base/threads.h"
#include "moe/commands/commands.h"

typedef struct {
    double weight;
    int32_t id;
} Choice;

static int likeliest_first(const void *left, const void *right) {
    const Choice *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1) : a->id - b->id;
}

// Finite weights can still overflow. At the end of training there is no `checkpoint` to blame.
static __attribute__((noreturn)) void refuse_logits(const char *checkpoint) {
    if (!checkpoint) fail("the model's logits are not finite");
    fail("%s%s: its logits are not finite", checkpoint, is_folder(checkpoint) ? "/" CHECKPOINT_NAME : "");
}

// `random` is uniform in [0, 1), and `choices` is scratch.
static int32_t draw(Choice *choices, const float *logits, int count, double random, const Options *o) {
    int best = 0;
    for (int i = 0; i < count; i++) {
        if (!isfinite(logits[i])) refuse_logits(o->checkpoint);
        if (logits[i] > logits[best]) best = i;
    }
    if (o->temperature == 0) return best;
    double total = 0;
    for (int i = 0; i < count; i++) {
        choices[i] = (Choice){exp(((double)logits[i] - logits[best]) / o->temperature), i};
        total += choices[i].weight;
    }
    if (o->top_p < 1) {
        // Sorting a whole vocabulary would take a good part of a token's time. All the weights under `least`
        // add up to less than what top-p leaves out, so none of them can be kept.
        double least = (1 - o->top_p) * total / count, wanted = o->top_p * total;
        int likely = 0;
        for (int i = 0; i < count; i++) {
            if (choices[i].weight >= least) choices[likely++] = choices[i];
        }
        qsort(choices, likely, sizeof(Choice), likeliest_first);
        for (total = 0, count = 0; count < likely && total < wanted; count++) total += choices[count].weight;
    }
    double left = random * total;
    for (int i = 0; i < count; i++) {
        left -= choices[i].weight;
        if (left < 0) return choices[i].id;
    }
    return best;
}

// The tokens that the model sees, which are the first `count` of the session's inputs.
typedef struct {
    int count;
    int cached;  // those that it has been run on
} Context;

// The prompt is echoed whole, so the user must hear of any part that the model did not see.
static void report_cut(const Session *s, size_t prompt, int drawn) {
    size_t window = s->o.seq_len;
    if (prompt == 0 || drawn == 0 || prompt + drawn - 1 <= window) return;
    bool has_more = s->o.command == TRAIN && tokenizer_context(&s->tokenizer, "the checkpoint") > window;
    char *loss = prompt > window
                     ? format("never saw the first %zu of the prompt's %zu", prompt - window, prompt)
                     : format("lost sight of the prompt's start after %zu new ones", window - prompt + 1);
    fflush(stdout);
    note("the model sees %zu tokens at a time, so it %s%s", window, loss,
         has_more ? ". The sample command uses its whole context" : "");
    free(loss);
}

static Context open_context(Session *s, Tokens prompt, int32_t if_empty) {
    if (prompt.count == 0) prompt = (Tokens){.ids = &if_empty, .count = 1};
    size_t count = MIN(prompt.count, (size_t)s->o.seq_len);
    memcpy(s->inputs, prompt.ids + prompt.count - count, count * sizeof(int32_t));
    return (Context){.count = (int)count};
}

// Every cached key and value depends on the tokens before it, so dropping the oldest token spoils them all.
// A full window therefore drops half at once, and the cost of running the rest again is spread over as many
// new tokens.
static void push(Session *s, Context *context, int32_t id) {
    if (context->count == s->o.seq_len) {
        size_t kept = context->count / 2;
        memmove(s->inputs, s->inputs + context->count - kept, kept * sizeof(int32_t));
        *context = (Context){.count = (int)kept};
    }
    s->inputs[context->count++] = id;
}

// Runs the tokens that the model has not seen yet, and reads the first `count` logits of the next one.
static void predict(float *logits, int count, Session *s, Context *context) {
    for (int start = context->cached; start < context->count; start += PREFILL_TOKENS) {
        int length = MIN(PREFILL_TOKENS, context->count - start);
        Batch piece = {s->inputs + start, .rows = 1, .length = length, .sampling = true, .start = start};
        s->backend->forward(s->model, &piece);
    }
    context->cached = context->count;
    s->backend->read(s->model, (TensorId){ACT_LOGITS, 0}, 0, count, logits);
}

// The weights that one token reads in an average layer. It reads one row of the embedding, and all of the
// head.
static double layer_bytes(const Session *s) {
    size_t embedding = s->o.tie_embeddings ? 0 : (size_t)s->o.vocab_size * s->o.dim;
    return (double)((s->params.active - embedding) * sizeof(float)) / s->o.layers;
}

void print_sample(Session *s, Tokens prompt, int length) {
    const Options *o = &s->o;
    // Ids past the tokenizer's last are padding, and are never drawn.
    int count = s->tokenizer.count ? MIN(s->tokenizer.count, o->vocab_size) : o->vocab_size;
    float *logits = allocate(count, sizeof(float));
    Choice *choices = allocate(count, sizeof(Choice));
    TokenPrinter printer = {.tokenizer = &s->tokenizer, .out = stdout};
    Context context = open_context(s, prompt, MIN(tokenizer_start(&s->tokenizer), count - 1));
    // Text is shown as it was typed, without what the tokenizer adds to it.
    if (o->prompt) print_text(&printer, (Slice){o->prompt, strlen(o->prompt)});
    for (size_t i = 0; i < prompt.count && !o->prompt; i++) print_token(&printer, prompt.ids[i]);
    int threads = omp_get_max_threads();
    threads_fit_bytes(o->threads, layer_bytes(s));
    threads_start_pace(o->threads);
    Tokens stops = tokenizer_stops(&s->tokenizer);
    bool ended = false;
    int drawn = 0;
    for (; drawn < length && !ranks_any(ended || fflush(stdout) != 0); drawn++) {
        predict(logits, count, s, &context);
        int32_t id = draw(choices, logits, count, uniform(hash(~o->seed, drawn)), o);
        for (size_t k = 0; k < stops.count; k++) ended |= id == stops.ids[k];
        if (!ended) print_token(&printer, id);
        push(s, &context, id);
        threads_keep_pace();
    }
    omp_set_num_threads(threads);  // --profile goes on to measure the peak of the threads that trained
    finish_tokens(&printer);
    putchar('\n');
    report_cut(s, prompt.count, drawn);
    free(stops.ids);
    free(choices);
    free(logits);
}

void sample(Session *s) {
    if (is_given(&s->o, "top-k")) {
        note(
            "--top-k %d changes the routing: it is the experts that a token picks. To draw from only the "
            "likeliest tokens, give --top-p",
            s->o.top_k);
    }
    Tokens prompt = prompt_tokens(s);
    print_sample(s, prompt, s->o.length);
    free(prompt.ids);
}
