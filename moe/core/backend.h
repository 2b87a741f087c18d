// The seam between a trainer, which holds the model, and everything in moe/, which drives it.
//
// One optimiser step is:    for each micro-batch { forward; backward }  update;  report
// One evaluation batch is:  forward;  report
// One sampled token is:     forward;  read the logits
//
// In training, forward also takes the head's gradient, so that the logits need not be kept.
// forward, backward and update may return before their work is done. report, read and write wait for it.
//
// Among several ranks, all make the same calls, each on its own micro-batches. A step's last backward sums
// the gradients and the report over the ranks. Outside training, a report is of this rank's batch alone.
#pragma once

#include "moe/core/options.h"
#include "moe/core/params.h"
#include "moe/core/work.h"
#include "moe/ranks/ranks.h"

typedef struct Model Model;  // each trainer has its own

enum { UNPICKED, KEPT, DROPPED };  // what became of a (token, expert) pair

enum { PREFILL_TOKENS = 512 };  // enough rows for a GEMM to run at full speed

// A micro-batch. The backend has finished with these arrays when forward returns.
typedef struct {
    const int32_t *inputs, *targets;  // [rows, length]
    int rows, length;                 // --batch and --seq-len in training, and at most those otherwise
    bool training;                    // otherwise routing is causal, and nothing is dropped
    int micro;                        // its place in the step: number 0 restarts the gradients and the report
    const uint8_t *routes;            // NULL, or the routing to force: [layers, rows * length, experts]

    // Sampling runs one row, a piece of at most PREFILL_TOKENS at a time, and the model caches each layer's
    // keys and values. There are no targets and no loss, and ACT_LOGITS holds the last token's alone.
    bool sampling;
    int start;  // the piece's position. The tokens before it are in the cache; start + length <= --seq-len

    // In training under --aux-scope step: each expert's share of the last step's picks, [layers, experts].
    const double *shares;
} Batch;

// Sums over every token since micro-batch 0.
typedef struct {
    double aux;                // each micro-batch's balance loss, times its tokens
    double z;                  // logsumexp(router logits)^2
    double entropy;            // of softmax(router logits), in nats
    double dropped;            // picks
    double unserved;           // tokens left with no expert
    double load[MAX_EXPERTS];  // picks, before dropping
} RouterReport;

static inline double total_picks(const RouterReport *layer, int experts) {
    double picks = 0;
    for (int e = 0; e < experts; e++) picks += layer->load[e];
    return picks;
}

static inline double drop_rate(const RouterReport *layer, int experts) {
    return layer->dropped > 0 ? layer->dropped / total_picks(layer, experts) : 0;
}

// This rank's part in a step of several.
enum {
    EXCHANGED_BYTES,  // that it sent to other ranks on the way to experts and back
    REDUCED_BYTES,    // of gradients that it summed with other ranks'
    BUFFER_BYTES,     // that it now holds for the picks which come to its experts
    HOSTED_PICKS,     // that came to its experts
    BUSIEST_PICKS,    // that came to the busiest rank of its group, taking each exchange by itself
    TRAFFIC_COUNTS
};

// From the ranks' summed traffic: 1 if their experts have equal work, and --expert-parallel at the worst.
static inline double rank_imbalance(const double *traffic) {
    return traffic[HOSTED_PICKS] > 0 ? traffic[BUSIEST_PICKS] / traffic[HOSTED_PICKS] : 1;
}

typedef struct {
    double tokens;
    double loss;           // the cross-entropy, summed over the tokens
    double grad_norm;      // before clipping; set by update
    RouterReport *layers;  // [layers]; the caller's memory
    double traffic[TRAFFIC_COUNTS];
} Report;

// What read and write can reach. N is the tokens of the last forward pass. A model that was not created for
// training need keep no activations, except for sampling's logits and, for `inspect`, every layer's routing.
typedef enum {
    // One for each entry of the parameter table, in its shape.
    PARAM,
    GRAD,
    ADAM_M,  // or Muon's momentum
    ADAM_V,  // absent under Muon
    // One for each layer, in the order of computation. Read them between forward and backward.
    ACT_ATTN_NORM,  // [N, C]
    ACT_QKV,        // [N, qkv_width], after RoPE
    ACT_ATTENTION,  // [N, attention_width]
    ACT_ATTN_OUT,   // [N, C], the residual stream after attention
    ACT_FFN_NORM,   // [N, C]
    ACT_ROUTER,     // [N, E], its logits. A dense layer has none, and E is 1 in its next two
    ACT_ROUTE,      // [N, E], UNPICKED, KEPT or DROPPED
    ACT_GATES,      // [N, E], zero unless KEPT
    ACT_MOE,        // [N, C], the residual stream after the experts
    // One each, with index 0.
    ACT_EMBED,   // [N, C]
    ACT_NORM,    // [N, C]
    ACT_LOGITS,  // [N, V]
} TensorKind;

typedef struct {
    TensorKind kind;
    int index;  // in the parameter table, or the layer
} TensorId;

// The sizes that a model is built for. They follow from the command, and both trainers allocate by them.
typedef struct {
    bool trains;         // otherwise there are no gradients or moments, and only one layer's activations
    bool keeps_routing;  // each layer has its own, and does not write over that of the layer below
    bool only_samples;   // every forward pass goes through the key/value cache
    int cache_tokens;    // the positions in that cache; 0 if the command never samples

    // The most that one forward pass has
    size_t N, P;         // tokens, and picks in a layer
    size_t logit_rows;   // tokens whose logits are wanted. A trainer may take fewer at a time
    size_t lone_hidden;  // hidden activations of an expert that every token picks: a shared or a dense one
} Plan;

Plan plan_sizes(const Options *o, bool training);

typedef struct {
    char device[128];        // "CPU, 2 threads, AVX2 (8 x fp32)"
    size_t bytes;            // of its memory that the model takes
    size_t parameter_bytes;  // the part of those that no smaller batch would save
    size_t spare_bytes;      // what it may come to take besides, for which a chosen batch leaves room
    bool is_gpu;
    size_t free_bytes;  // on a GPU, before the model takes any
    double peak_flops;  // its ceiling at this precision, or 0 if unknown
    bool show_flops;    // false where a rate would mislead
} DeviceInfo;

typedef struct {
    bool several_ranks;    // whether it can be one of them
    bool int16_is_faster;  // than fp32, on the processor that it was built for. New runs then train in it
    bool has_int8;         // which --minutes may choose

    // Refuses options that it cannot take. It allocates no tensor, and says nothing to other ranks.
    DeviceInfo (*measure)(const Options *o, bool training);
    // `o` has been measured, and outlives the model. Without `training` there are no gradients or moments.
    // Moments start at zero.
    Model *(*create)(const Options *o, bool training);
    void (*destroy)(Model *model);

    void (*forward)(Model *model, const Batch *batch);
    void (*backward)(Model *model);
    // Clips the gradients, takes optimiser step number `step` (from 1) and moves the router biases.
    // Changes nothing if the gradient's norm is not finite.
    void (*update)(Model *model, int step, double lr);
    void (*report)(Model *model, Report *report);

    // Elements [offset, offset + count) of a tensor, in the layout of the files.
    // A rank writes only within its param_shard. Reading a parameter reaches all of it, if all ranks do so.
    void (*read)(Model *model, TensorId id, size_t offset, size_t count, float *values);
    void (*write)(Model *model, TensorId id, size_t offset, size_t count, const float *values);
    // The same without rounding, for dumps and gradient checks. Not for ACT_ROUTE. NULL unless it is float64.
    void (*read_f64)(Model *model, TensorId id, size_t offset, size_t count, double *values);
    void (*write_f64)(Model *model, TensorId id, size_t offset, size_t count, const double *values);
} Backend;

// Gives a new model the first values of one parameter, or of this rank's part of it.
void model_initialize(const Backend *backend, Model *model, const Params *params, int index,
                      const Options *o);

extern const Backend cpu_backend, cpu_f64_backend, cuda_backend;

// The whole command line. Returns the exit status.
int moe_main(const Backend *backend, int argc, char **argv);
