// What every command works with: the options, the data and a model, from a checkpoint or new.
#pragma once

#include "moe/core/backend.h"
#include "moe/run/dataset.h"
#include "moe/run/schedule.h"
#include "moe/run/windows.h"

// How far training has come, and on what.
typedef struct {
    int step;
    uint64_t tokens;
    Drawn drawn;
    uint64_t order;  // the window_order that those were drawn in. It follows from the rest, and is not stored
    Ramp ramp;
    DataRecord data;
    double *shares;  // to free: Batch.shares for the next step. NULL except under --aux-scope step
} Position;

typedef struct {
    const Backend *backend;
    Options o;
    Params params;
    Tokenizer tokenizer;
    Position position;
    Dataset data;
    TensorFile checkpoint;  // open until session_load; empty for a new model

    Model *model;
    DeviceInfo device;
    double step_seconds;  // as --minutes timed it, or 0
    double load_seconds;  // that the weights took
    Report report;
    int32_t *inputs, *targets;  // [batch, seq-len]
} Session;

// Reads the checkpoint's header and the data, and settles the options. Every refusal that does not need the
// weights comes here.
void session_open(Session *s);
void session_load(Session *s);    // creates the model, and gives it its weights
void session_unload(Session *s);  // gives the model's memory back
void session_close(Session *s);

// Fills a row of inputs and targets from the `length` + 1 tokens at this position in the range.
void session_fill_row(Session *s, int row, int length, Range range, size_t position);
// A micro-batch of the next step. They are dealt to the ranks in turn, and `index` counts those of all ranks.
Batch session_training_batch(Session *s, int index);
// Runs the first `rows` rows through the model, causally, and updates the report.
void session_infer(Session *s, int rows, int length);

// ---- Parts of session_open, in prompt.c, memory.c and minutes.c

Tokens prompt_tokens(Session *s);  // from --prompt or --prompt-ids, to free
// An imported model is tuned on a --seq-len far below its own context. Unless the user chose one, this raises
// it towards that context, but only as far as the prompt and --length need, since the cache grows with it.
void fit_window_to_prompt(Session *s);

// Measures the model, and refuses one that does not fit. If the user gave no --batch, it first tries the
// same step in more and smaller micro-batches. All ranks call it, and come to the same batch.
DeviceInfo fit_to_memory(const Backend *backend, Options *o);
// Whether the part that no smaller batch would save fits in this share of the memory.
bool parameters_fit(const Backend *backend, const Options *o, double share);

// Before the text is encoded and the options are resolved, if minutes_choose_the_model.
void minutes_choose_model(Session *s, double start);
void minutes_choose_steps(Session *s, double start);  // once all else is settled. It prints every choice
