#include "moe/run/session.h"

#include "moe/base/random.h"
#include "moe/base/threads.h"
#include "moe/core/option_table.h"
#include "moe/run/checkpoint.h"

// Outside training, a batch has about this many tokens. With fewer, each expert's weights are fetched for a
// handful of rows. More only take memory.
enum { LEAST_INFERENCE_TOKENS = 2048, MOST_INFERENCE_TOKENS = 8192 };

static void require_same(uint64_t mine, const char *prefix, const char *what) {
    if (!ranks_agree(mine)) usage_error("the ranks were not all started with the same %s%s", prefix, what);
}

// Machines may differ in their threads, and in where they keep the data.
static void compare_options_with_other_ranks(const Session *s) {
    require_same(s->o.command, "", "command");
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (!spec->name || spec->type == PATHS || strcmp(spec->name, "threads") == 0) continue;
        char *text = option_text(&s->o, spec->name);
        uint64_t fingerprint = text ? hash_bytes(1, text, strlen(text)) : 0;
        free(text);
        require_same(fingerprint, "--", spec->name);
    }
}

static void compare_with_other_ranks(const Session *s) {
    compare_options_with_other_ranks(s);
    require_same(s->data.train.data ? data_fingerprint(s->data.train.data) : 0, "--", "data");
    require_same(s->data.val.data ? data_fingerprint(s->data.val.data) : 0, "--", "val-data");
    uint64_t cuts = 0;
    for (int i = 0; i < s->data.mix.count; i++) cuts = hash(cuts, s->data.mix.sources[i].range.count);
    for (int i = 0; i < s->data.scored.count; i++) cuts = hash(cuts, s->data.scored.ranges[i].count);
    require_same(cuts, "", "division of the data into paths");
    const Position *p = &s->position;
    uint64_t position = hash(hash(p->step, p->tokens), hash(p->drawn.batches, p->drawn.windows));
    require_same(hash(position, checkpoint_fingerprint(s)), "", "checkpoint");
}

// --grad-accum is each rank's, but a checkpoint holds the sum, so that a run keeps its batch on other ranks.
static void count_micro_batches(Options *o) {
    if (is_recorded(o, "grad-accum")) {
        o->grad_accum = (int)ceil_div(o->micro_batches, ranks.count);
        if (o->micro_batches % ranks.count != 0) {
            note("a step grows from %d micro-batches to %d, so that %d ranks can share it", o->micro_batches,
                 o->grad_accum * ranks.count, ranks.count);
        }
        if (o->grad_accum > 1 && is_given(o, "batch")) {
            note("--batch %d goes with the checkpoint's --grad-accum %d", o->batch, o->grad_accum);
        }
    }
    o->micro_batches = o->grad_accum * ranks.count;
    if (o->micro_batches > MAX_MICRO_BATCHES) {
        usage_error("--grad-accum %d on %d ranks is over %d micro-batches", o->grad_accum, ranks.count,
                    MAX_MICRO_BATCHES);
    }
}

static void check_expert_parallel(const Options *o) {
    if (ranks.count % o->expert_parallel == 0 && o->experts % o->expert_parallel == 0) return;
    usage_error("--expert-parallel %d must divide both the number of ranks, %d, and --experts %d",
                o->expert_parallel, ranks.count, o->experts);
}

// Part of the way through another order, some windows would come twice before others had come at all.
static void fit_windows_to_data(Session *s) {
    const Options *o = &s->o;
    Position *p = &s->position;
    char *weights = p->data.mix, *offsets = NULL;
    p->data.mix = option_text(o, "mix");
    if (p->order != window_order(o, training_hash(&p->data))) {
        finish_epoch(o, s->data.train.count, &p->drawn);
    } else {
        offsets = mix_continue(&s->data.mix, weights, p->data.mix_offsets, p->drawn.windows % MIX_ROUND);
    }
    replace_text(&p->data.mix_offsets, offsets);
    free(weights);
    if (validation_windows(o, s->data.val.count, 1).count == 0) {
        usage_error("--eval-span %d needs more than the %zu held-out tokens", o->eval_span,
                    s->data.val.count);
    }
}

// --aux-scope step has no last step to count at first. Against an even load, the aux loss has no gradient.
static double *even_shares(const Options *o) {
    double *shares = allocate((size_t)o->layers * o->experts, sizeof(double));
    for (int i = 0; i < o->layers * o->experts; i++) shares[i] = 1.0 / o->experts;
    return shares;
}

void session_open(Session *s) {
    Options *o = &s->o;
    double start = seconds_now();
    const char *path = o->resume ? o->resume : o->init ? o->init : o->checkpoint;
    if (path) checkpoint_open(s, path);
    if (!path && !minutes_choose_the_model(o)) options_resolve(o, NULL);
    // The checkpoint keeps this, so a run resumes as it began. One that names no precision was in fp32.
    if (o->command == TRAIN && !o->resume && o->precision == UNSET && s->backend->int16_is_faster)
        o->precision = INT16;
    if (o->data) dataset_open(&s->data, o, &s->tokenizer, &s->position.data);
    if (minutes_choose_the_model(o)) {
        compare_options_with_other_ranks(s);
        minutes_choose_model(s, start);
        options_resolve(o, NULL);
    }
    if (o->command == TRAIN) options_note_idle(o);
    if (o->data) dataset_encode(&s->data, o, &s->tokenizer, &s->position.data);
    if (o->data && o->command != TRAIN && is_lead()) dataset_describe(&s->data, o);

    bool training = takes_gradients(o);
    if (training && o->data) fit_windows_to_data(s);
    if (!training && !is_given(o, "batch")) {
        int least = (int)MIN((size_t)LEAST_INFERENCE_TOKENS, s->data.train.count);
        o->batch = MAX(o->batch, least / o->seq_len);
        o->batch = MAX(1, MIN(o->batch, MOST_INFERENCE_TOKENS / o->seq_len));
    }
    if (o->command == SAMPLE || o->command == INSPECT) o->batch = 1;
    if (o->command == SAMPLE) fit_window_to_prompt(s);
    if (training) count_micro_batches(o);
    if (ranks.count > 1) compare_with_other_ranks(s);
    check_expert_parallel(o);
    if (!is_lead()) o->profile = false;
    s->params = params_list(o);
    if (o->command != SAMPLE) threads_fit_work(o->threads, layer_flops(o));  // which has a rule of its own
    s->device = fit_to_memory(s->backend, o);
    if (o->minutes > 0) minutes_choose_steps(s, start);
}

void session_load(Session *s) {
    const Options *o = &s->o;
    bool training = takes_gradients(o);
    if (training && o->aux_scope == PER_STEP && !s->position.shares) s->position.shares = even_shares(o);
    s->model = s->backend->create(o, training);
    threads_start_pace(o->threads);
    s->report.layers = allocate(o->layers, sizeof(RouterReport));
    s->inputs = allocate((size_t)o->batch * o->seq_len, sizeof(int32_t));
    s->targets = allocate((size_t)o->batch * o->seq_len, sizeof(int32_t));
    double start = seconds_now();
    for (int i = 0; i < s->params.count; i++) {
        if (!s->checkpoint.path || !checkpoint_load(s, i))
            model_initialize(s->backend, s->model, &s->params, i, o);
    }
    tensors_close(&s->checkpoint);
    s->load_seconds = seconds_now() - start;
}

void session_unload(Session *s) {
    if (!s->model) return;
    s->backend->destroy(s->model);
    s->model = NULL;
    free(s->report.layers);
    free(s->inputs);
    free(s->targets);
}

void session_close(Session *s) {
    session_unload(s);
    tensors_close(&s->checkpoint);
    dataset_close(&s->data);
    tokenizer_free(&s->tokenizer);
    options_free(&s->o);
    data_record_free(&s->position.data);
    free(s->position.shares);
    free(s->params.list);
}

void session_fill_row(Session *s, int row, int length, Range range, size_t position) {
    data_read(range.data, range.first + position, length, s->inputs + (size_t)row * length);
    data_read(range.data, range.first + position + 1, length, s->targets + (size_t)row * length);
}

Batch session_training_batch(Session *s, int index) {
    const Options *o = &s->o;
    for (int row = 0; row < o->batch; row++) {
        uint64_t place = (uint64_t)index * o->batch + row;
        size_t position = window_start(o, s->data.train.count, &s->data.mix, s->position.drawn, place);
        session_fill_row(s, row, o->seq_len, s->data.train, position);
    }
    Batch batch = {s->inputs, s->targets, o->batch, o->seq_len, .training = true};
    batch.micro = index / ranks.count;
    batch.shares = s->position.shares;
    return batch;
}

void session_infer(Session *s, int rows, int length) {
    threads_keep_pace();
    s->backend->forward(s->model, &(Batch){s->inputs, s->targets, rows, length, .training = false});
    s->backend->report(s->model, &s->report);
}
