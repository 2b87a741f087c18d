// One training step without its update, written out whole: the batch, activations, routing and gradients.

#include <sys/stat.h>

#include "moe/base/portions.h"
#include "moe/commands/commands.h"

// The file's first tensors. The rest come from the model.
enum { INPUTS, TARGETS, LOSS };

typedef struct {
    TensorFile file;
    TensorId *ids;  // for each tensor in the file
    Dtype floats;
} Dump;

// Takes over `name`.
static void add(Dump *d, char *name, TensorKind kind, int index, Shape shape) {
    d->ids[d->file.tensor_count] = (TensorId){kind, index};
    tensors_add(&d->file, name, kind == ACT_ROUTE ? U8 : d->floats, shape, NULL);
    free(name);
}

// In the order of computation, which the file keeps.
static void add_activations(Dump *d, const Options *o) {
    size_t N = (size_t)o->batch * o->seq_len;
    Shape stream = {2, {N, o->dim}}, table = {2, {N, o->experts}};
    add(d, format("act.embed"), ACT_EMBED, 0, stream);
    for (int l = 0; l < o->layers; l++) {
        add(d, format("act.%d.attn_norm", l), ACT_ATTN_NORM, l, stream);
        add(d, format("act.%d.qkv", l), ACT_QKV, l, (Shape){2, {N, qkv_width(o)}});
        add(d, format("act.%d.attention", l), ACT_ATTENTION, l, (Shape){2, {N, attention_width(o)}});
        add(d, format("act.%d.attn_out", l), ACT_ATTN_OUT, l, stream);
        add(d, format("act.%d.ffn_norm", l), ACT_FFN_NORM, l, stream);
        if (l >= first_moe_layer(o)) {
            add(d, format("act.%d.router", l), ACT_ROUTER, l, table);
            add(d, format("route.%d", l), ACT_ROUTE, l, table);
            add(d, format("act.%d.gates", l), ACT_GATES, l, table);
        }
        add(d, format("act.%d.moe", l), ACT_MOE, l, stream);
    }
    add(d, format("act.norm"), ACT_NORM, 0, stream);
    add(d, format("logits"), ACT_LOGITS, 0, (Shape){2, {N, o->vocab_size}});
}

static void copy_tensors(Session *s, const Dump *d, int first, int end) {
    for (int t = first; t < end; t++) {
        const Tensor *tensor = &d->file.tensors[t];
        for (Portion c = portions_of(0, shape_size(tensor->shape)); next_portion(&c);) {
            if (tensor->dtype == F64) {
                s->backend->read_f64(s->model, d->ids[t], c.offset, c.count, c.doubles);
            } else {
                s->backend->read(s->model, d->ids[t], c.offset, c.count, c.floats);
            }
            for (size_t i = 0; tensor->dtype == U8 && i < c.count; i++) c.bytes[i] = (uint8_t)c.floats[i];
            if (is_lead()) tensor_write(&d->file, t, c.offset, c.count, c.memory);
        }
    }
}

static void finish(Session *s, Dump *d) {
    size_t N = (size_t)s->o.batch * s->o.seq_len;
    for (int index = 0; index < s->o.micro_batches; index++) {
        Batch batch = session_training_batch(s, index);
        tensor_write(&d->file, INPUTS, index * N, N, batch.inputs);
        tensor_write(&d->file, TARGETS, index * N, N, batch.targets);
    }
    double loss = s->report.loss / s->report.tokens;
    tensor_write(&d->file, LOSS, 0, 1, d->floats == F64 ? (void *)&loss : &(float){(float)loss});
    tensors_commit(&d->file);
}

// The model's buffers are sized for its own routing, so a forced one must have the same number of picks.
static void check_route(const uint8_t *route, const char *path, const char *name, const Options *o) {
    size_t N = (size_t)o->batch * o->seq_len, E = o->experts;
    bool by_token = o->routing == TOKEN_CHOICE;
    int expected = by_token ? o->top_k : expert_capacity(o, (int)N);
    for (size_t chooser = 0; chooser < (by_token ? N : E); chooser++) {
        int picks = 0;
        for (size_t other = 0; other < (by_token ? E : N); other++) {
            uint8_t state = by_token ? route[chooser * E + other] : route[other * E + chooser];
            if (state > DROPPED) fail("%s: %s holds %d; expected 0, 1 or 2", path, name, state);
            picks += state != UNPICKED;
        }
        if (picks != expected) {
            fail("%s: %s gives %s %zu %d picks; expected %d", path, name, by_token ? "token" : "expert",
                 chooser, picks, expected);
        }
    }
}

static uint8_t *read_routes(const Options *o) {
    Shape shape = {2, {(size_t)o->batch * o->seq_len, o->experts}};
    size_t size = shape_size(shape);
    TensorFile file = tensors_open(o->routes);
    uint8_t *routes = allocate(o->layers, size);
    for (int l = first_moe_layer(o); l < o->layers; l++) {
        char *name = format("route.%d", l);
        tensor_read(&file, tensors_require(&file, name, U8, shape), 0, size, routes + l * size);
        check_route(routes + l * size, o->routes, name, o);
        free(name);
    }
    tensors_close(&file);
    return routes;
}

// A slip of --out must not cost the user a file, or put a dump where a run will look for its own.
static void check_destination(const char *out) {
    struct stat old;
    bool has_content = stat(out, &old) == 0 && S_ISREG(old.st_mode) && old.st_size > 0;
    TensorFile file = tensors_peek(out);
    bool is_dump = tensors_find(&file, "act.embed") && tensors_find(&file, "targets");
    tensors_close(&file);
    const char *name = file_name(out);
    if ((has_content && !is_dump) || strcmp(name, CHECKPOINT_NAME) == 0 || strcmp(name, METRICS_NAME) == 0) {
        usage_error("--out %s would replace a file that is not an earlier dump", out);
    }
}

void dump(Session *s) {
    const Options *o = &s->o;
    if (is_lead()) check_destination(o->out);
    uint8_t *routes = o->routes && is_lead() ? read_routes(o) : NULL;
    Shape tokens = {2, {(size_t)o->batch * o->micro_batches, o->seq_len}};

    Dump d = {.floats = s->backend->read_f64 ? F64 : F32};
    d.ids = allocate(2 * s->params.count + (o->layers + 1) * ACT_LOGITS, sizeof(TensorId));
    add_options_metadata(&d.file, o);
    tensors_add(&d.file, "inputs", I32, tokens, NULL);
    tensors_add(&d.file, "targets", I32, tokens, NULL);
    tensors_add(&d.file, "loss", d.floats, (Shape){0}, NULL);
    add_activations(&d, o);
    int weights = d.file.tensor_count;
    for (int i = 0; i < s->params.count; i++) {
        const Param *param = &s->params.list[i];
        add(&d, format("param.%s", param->name), PARAM, i, param->shape);
        add(&d, format("grad.%s", param->name), GRAD, i, param->shape);
    }
    if (is_lead()) tensors_begin(&d.file, o->out);

    for (int index = ranks.rank; index < o->micro_batches; index += ranks.count) {
        Batch batch = session_training_batch(s, index);
        batch.routes = index == 0 ? routes : NULL;
        s->backend->forward(s->model, &batch);
        if (index == 0) copy_tensors(s, &d, LOSS + 1, weights);
        s->backend->backward(s->model);
    }
    s->backend->report(s->model, &s->report);
    copy_tensors(s, &d, weights, d.file.tensor_count);
    if (is_lead()) {
        finish(s, &d);
    } else {
        tensors_close(&d.file);
    }
    free(d.ids);
    free(routes);
}
