// The parameter table, which drives allocation, the optimisers and files.
#pragma once

#include "moe/base/shape.h"
#include "moe/core/options.h"

// A parameter's place in the model. The four of a shared expert are in the order of the routed experts'.
typedef enum {
    EMBED,
    ATTN_NORM,
    QKV,
    Q_NORM,
    K_NORM,
    ATTN_OUT,
    FFN_NORM,
    ROUTER,
    ROUTER_BIAS,
    UP,
    DOWN,
    UP_BIAS,
    DOWN_BIAS,
    SHARED_UP,
    SHARED_DOWN,
    SHARED_UP_BIAS,
    SHARED_DOWN_BIAS,
    NORM,
    HEAD,
    ROLES
} Role;

typedef enum { INIT_NORMAL, INIT_ONES, INIT_ZEROS } Initializer;

// The hidden matrices that a tensor holds, one on top of another: q, k and v, say. For the routed experts it
// describes one expert. Muon orthogonalises each by itself.
typedef struct {
    int count;  // 0 for the embedding, the routers, the head and every vector
    int rows[3];
} Stack;

typedef struct {
    char name[40];
    Role role;
    int layer;  // -1 outside the layers
    Shape shape;
    size_t size;
    Initializer initializer;
    double std;       // of INIT_NORMAL
    double lr_scale;  // multiplies the rate of its updates, and not of its decay
    Stack stack;
    bool muon;        // it has Muon's one moment, and not AdamW's two
    bool decayed;     // weight decay applies
    bool per_expert;  // the first dimension is the expert, and there are several
} Param;

// State that has no gradient, like the routers' bias, is saved like any parameter, but no optimiser moves it.
static inline bool has_gradient(const Param *p) {
    return p->role != ROUTER_BIAS;
}

typedef struct {
    Param *list;  // to free
    int count;
    size_t total, active;  // numbers in the model, and those that one token uses
} Params;

Params params_list(const Options *o);
int params_find(const Params *params, Role role, int layer);  // its index, or -1

// Elements [offset, offset + count) of a parameter's first value: a function of the seed and the name alone.
void param_initialize(float *values, const Param *param, size_t offset, size_t count, int64_t seed);
// --induction-init: wires a circuit that copies from the context into those same elements.
void induction_wire(float *values, const Param *param, size_t offset, size_t count, const Options *o);

// The elements of a parameter that a rank holds: under --expert-parallel, only those of its own experts.
typedef struct {
    size_t first, size;
} Shard;
Shard param_shard(const Param *param, const Options *o, int rank);
