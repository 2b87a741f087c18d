#include "moe/run/checkpoint.h"

#include <float.h>

#include "moe/base/portions.h"
#include "moe/base/random.h"
#include "moe/base/text.h"
#include "moe/core/option_table.h"

// Format 2 is laid out as 1 is, with more options. One more needs no new format: see require_known_options.
enum { FORMAT_VERSION = 2 };

#define SHARES_NAME "last_shares"
#define MAY_BE_ABSENT "preset|qk-norm|head-size|dense-layers|dense-dim"  // of the options that fix shapes

static const TensorKind parts[] = {PARAM, ADAM_M, ADAM_V};

// How many of those a parameter has in a file.
static int parts_of(const Param *param, Contents contents) {
    return contents == WEIGHTS_ONLY ? 1 : param->muon ? 2 : 3;
}

// At step 0 the moments are all zero, as a new model's are, so they are neither written nor needed.
static int parts_kept(const Session *s, const Param *param, Contents contents) {
    return s->position.step > 0 ? parts_of(param, contents) : 1;
}

typedef struct {
    char text[sizeof(Param){0}.name + 8];
} Name;

static Name name_of(int part, const Param *param) {
    const char *const prefixes[] = {"param", param->muon ? "muon_m" : "adam_m", "adam_v"};
    Name name;
    snprintf(name.text, sizeof name.text, "%s.%s", prefixes[part], param->name);
    return name;
}

static bool has_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

// Several times quicker than hash_bytes, since it takes eight bytes at a time.
static uint64_t add_to_fingerprint(uint64_t fingerprint, const uint8_t *bytes, size_t size) {
    for (uint64_t word = 0; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        fingerprint = (fingerprint ^ fingerprint >> 32) * 0x100000001B3 + word;
    }
    return hash_bytes(fingerprint, bytes, size);
}

// Counts the values that are not finite, or that are negative second moments.
static size_t count_bad(const float *values, size_t count, TensorKind kind) {
    float least = kind == ADAM_V ? 0 : -FLT_MAX;
    unsigned bad = 0;
    for (size_t i = 0; i < count; i++) bad += !((values[i] >= least) & (values[i] <= FLT_MAX));
    return bad;
}

// ----------------------------------------------------------------------------------------------------------
// Reading

// A whole number in the metadata, or 0 if the key is absent.
static uint64_t metadata_number(const TensorFile *file, const char *key, uint64_t most) {
    const char *text = tensors_metadata(file, key);
    if (!text) return 0;
    size_t digits = strspn(text, "0123456789");
    uint64_t number = strtoull(text, NULL, 10);
    if (digits == 0 || text[digits] || number > most) {
        fail("%s: its metadata is not valid: %s must be a whole number up to %" PRIu64 ", not '%s'",
             file->path, key, most, text);
    }
    return number;
}

int checkpoint_step(const TensorFile *file) {
    return tensors_metadata(file, "step") ? (int)metadata_number(file, "step", INT32_MAX - 1) : -1;
}

static void require_metadata(const TensorFile *file, const char *key) {
    if (tensors_metadata(file, key)) return;
    fail(
        "%s: is not a train_moe checkpoint: expected '%s' in its metadata, found none. "
        "When saving one from Python, pass its metadata on; dev/hf.py imports Hugging Face models",
        file->path, key);
}

// A build with one more option writes models that this one would take for others. So a checkpoint names those
// of its options that change the model's output.
static void require_known_options(const TensorFile *file) {
    const char *listed = tensors_metadata(file, "output_options");
    char *names = format("%s", listed ? listed : ""), *rest = NULL;
    for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (option_changes_output(name)) continue;
        fail("%s: its model's output depends on --%s, which this build lacks. Use the one that wrote it",
             file->path, name);
    }
    free(names);
}

static Options read_options(const TensorFile *file) {
    require_metadata(file, "format_version");
    uint64_t version = metadata_number(file, "format_version", UINT64_MAX);
    if (version < 1 || version > FORMAT_VERSION) {
        fail("%s: has format version %" PRIu64 ", and this program reads versions 1 to %d%s", file->path,
             version, FORMAT_VERSION, version > FORMAT_VERSION ? "; it needs a newer train_moe" : "");
    }
    require_metadata(file, "step");
    require_known_options(file);
    Options o = options_defaults();
    for (int i = 0; i < option_count; i++) {
        if (option_table[i].storage == UNSTORED) continue;
        const char *name = option_table[i].name;
        bool is_needed = option_table[i].storage == FIXED || strcmp(name, "top-k") == 0;
        if (is_needed && !is_one_of(name, strlen(name), MAY_BE_ABSENT)) require_metadata(file, name);
        if (tensors_metadata(file, name)) option_set(&o, name, tensors_metadata(file, name), file->path);
    }
    o.full_warmup = (int)metadata_number(file, "full_warmup", INT32_MAX);
    o.has_weights = true;
    char *first_bias = format("param.layers.%d.router_bias", o.dense_layers);
    o.router_bias = tensors_find(file, first_bias);
    free(first_bias);
    options_resolve(&o, file->path);
    return o;
}

// The file must hold the parameters that its options call for, and nothing unknown. Moments are optional.
static void check_tensors(const TensorFile *file, const Options *o, bool needs_moments) {
    Params params = params_list(o);
    bool *known = allocate(file->tensor_count, sizeof(bool));
    for (int i = 0; i < params.count; i++) {
        for (int part = 0; part < parts_of(&params.list[i], WITH_OPTIMIZER); part++) {
            Name name = name_of(part, &params.list[i]);
            if (parts[part] != PARAM && !needs_moments && !tensors_find(file, name.text)) continue;
            known[tensors_require(file, name.text, F32, params.list[i].shape) - file->tensors] = true;
        }
    }
    for (int i = 0; i < file->tensor_count; i++) {
        const char *name = file->tensors[i].name;
        if (known[i] || strcmp(name, SHARES_NAME) == 0 || has_prefix(name, "tokenizer.")) continue;
        fail("%s: has tensor %s, which the model in its metadata has not", file->path, name);
    }
    free(known);
    free(params.list);
}

static Tokenizer read_tokenizer(const TensorFile *file, const Options *o) {
    const char *kind = tensors_metadata(file, "tokenizer");
    if (tensors_find(file, "tokenizer.offsets") || (kind && strcmp(kind, "table") == 0)) {
        Tokenizer t = tokenizer_read(file);
        if (t.count > o->vocab_size) {
            fail("%s: its tokenizer has %d tokens, and its model only %d", file->path, t.count,
                 o->vocab_size);
        }
        return t;
    }
    bool bytes = kind ? strcmp(kind, "bytes") == 0 : o->vocab_size == 256;
    Tokenizer t = bytes ? tokenizer_of_bytes() : (Tokenizer){0};
    tokenizer_read_settings(&t, file);
    return t;
}

static Ramp read_ramp(const TensorFile *file, int step) {
    Ramp ramp = {.step = (int)metadata_number(file, "ramp_step", INT32_MAX)};
    if (!ramp.step) return ramp;
    require_metadata(file, "ramp_share");
    const char *text = tensors_metadata(file, "ramp_share");
    char *end = NULL;
    ramp.share = strtod(text, &end);
    if (end == text || *end || !(ramp.share >= 0 && ramp.share <= 1) || ramp.step > step) {
        fail("%s: its metadata is not valid: ramp_share must be from 0 to 1, and ramp_step at most step",
             file->path);
    }
    return ramp;
}

static Shape shares_shape(const Options *o) {
    return (Shape){2, {o->layers, o->experts}};
}

static double *read_shares(const TensorFile *file, const Options *o) {
    if (o->aux_scope != PER_STEP || !tensors_find(file, SHARES_NAME)) return NULL;
    double *shares = tensor_load(file, tensors_require(file, SHARES_NAME, F64, shares_shape(o)));
    for (int i = 0; i < o->layers * o->experts; i++) {
        if (shares[i] >= 0 && shares[i] <= 1) continue;
        fail("%s: element %d of " SHARES_NAME " is %g; expected a number from 0 to 1", file->path, i,
             shares[i]);
    }
    return shares;
}

static Position read_position(const TensorFile *file, const Options *stored) {
    Position p = {
        .step = checkpoint_step(file),
        .tokens = metadata_number(file, "tokens", INT64_MAX),
        .data = data_record_read(file),
    };
    p.data.fingerprint = metadata_number(file, "data_fingerprint", UINT64_MAX);
    p.data.val_fingerprint = metadata_number(file, "val_data_fingerprint", UINT64_MAX);
    p.ramp = read_ramp(file, p.step);
    p.drawn.batches = metadata_number(file, "data_offset", INT64_MAX) + p.step;
    p.drawn.windows = tensors_metadata(file, "windows_drawn")
                          ? metadata_number(file, "windows_drawn", INT64_MAX)
                          : p.drawn.batches * stored->micro_batches * stored->batch;
    p.order = window_order(stored, training_hash(&p.data));
    return p;
}

void checkpoint_open(Session *s, const char *path) {
    Options *o = &s->o;
    const TensorFile *file = &s->checkpoint;
    char *file_path = format("%s%s", path, is_folder(path) ? "/" CHECKPOINT_NAME : "");
    s->checkpoint = tensors_open(file_path);
    free(file_path);
    Options stored = read_options(file);
    Position saved = read_position(file, &stored);
    check_tensors(file, &stored, o->resume && saved.step > 0);
    s->tokenizer = read_tokenizer(file, &stored);
    options_inherit(o, &stored, file->path);
    options_resolve(o, NULL);
    // One optimiser's rate can wreck a model under the other, so the user hears which rate that is to have.
    if (o->command == TRAIN && o->optimizer != stored.optimizer && !is_given(o, "lr")) {
        note("the optimiser changes, and takes the %s --lr %g",
             is_recorded(o, "lr") ? "checkpoint's" : "recipe's", o->lr);
    }
    if (o->steps != stored.steps) saved.ramp = ramp_between(&stored, o, saved.ramp, saved.step);
    options_free(&stored);
    // A new run takes only what its weights have seen of the data.
    s->position =
        o->resume ? saved : (Position){.drawn = saved.drawn, .order = saved.order, .data = saved.data};
    if (o->resume || o->command == DUMP) s->position.shares = read_shares(file, o);
    if (!o->resume) return;
    if (!o->data) fail("%s: does not name its data; give --data", file->path);
    if (o->steps < saved.step)
        usage_error("--steps %d is the total, and this run is at step %d already", o->steps, saved.step);
}

uint64_t checkpoint_fingerprint(const Session *s) {
    const TensorFile *file = &s->checkpoint;
    uint64_t fingerprint = 0;
    for (const Tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
        bool is_moment = has_prefix(t->name, "adam_") || has_prefix(t->name, "muon_");
        if (t->dtype == OTHER_DTYPE || (is_moment && !s->o.resume)) continue;
        for (Portion c = portions_of(0, shape_size(t->shape)); next_portion(&c);) {
            tensor_read(file, t, c.offset, c.count, c.memory);
            fingerprint = add_to_fingerprint(fingerprint, c.bytes, c.count * dtype_size(t->dtype));
        }
    }
    return fingerprint;
}

bool checkpoint_load(Session *s, int index) {
    const TensorFile *file = &s->checkpoint;
    const Param *param = &s->params.list[index];
    Shard shard = param_shard(param, &s->o, ranks.rank);
    for (int part = 0; part < parts_kept(s, param, WITH_OPTIMIZER); part++) {
        const Tensor *tensor = tensors_find(file, name_of(part, param).text);
        if (!tensor) return false;
        TensorId id = {parts[part], index};
        for (Portion c = portions_of(shard.first, shard.size); next_portion(&c);) {
            tensor_read(file, tensor, c.offset, c.count, c.floats);
            if (count_bad(c.floats, c.count, id.kind)) {
                size_t i = 0;
                while (!count_bad(c.floats + i, 1, id.kind)) i++;
                fail("%s: element %zu of %s is %g; expected a finite%s number", file->path, c.offset + i,
                     tensor->name, c.floats[i], id.kind == ADAM_V ? ", non-negative" : "");
            }
            s->backend->write(s->model, id, c.offset, c.count, c.floats);
        }
    }
    return true;
}

// ----------------------------------------------------------------------------------------------------------
// Writing

void add_options_metadata(TensorFile *file, const Options *o) {
    Options stored = *o;
    stored.grad_accum = o->micro_batches;  // so that a run keeps its batch on another number of ranks
    if (!has_preset(o)) stored.preset = UNSET;
    char *names = NULL;
    FILE *output_options = open_string(&names, NULL);
    for (const OptionSpec *spec = option_table; spec < option_table + option_count; spec++) {
        if (spec->storage == UNSTORED) continue;
        char *text = option_text(&stored, spec->name);
        if (text && is_utf8(text)) tensors_add_metadata(file, spec->name, format("%s", text));
        if (text && option_changes_output(spec->name)) fprintf(output_options, ",%s", spec->name);
        free(text);
    }
    close_string(output_options);
    tensors_add_metadata(file, "output_options", format("%s", names + 1));
    free(names);
}

static void add_number(TensorFile *file, const char *key, uint64_t number) {
    tensors_add_metadata(file, key, format("%" PRIu64, number));
}

// Writes all but the parameters and their moments, which come first among its tensors.
static TensorFile begin_checkpoint(const Session *s, Contents contents, const char *path,
                                   const Metadata *more) {
    static const char *const tokenizer_kinds[] = {"none", "bytes", "table"};
    const Position *position = &s->position;
    TensorFile file = {0};
    add_number(&file, "format_version", FORMAT_VERSION);
    add_number(&file, "step", position->step);
    add_number(&file, "tokens", position->tokens);
    uint64_t earlier_steps = position->drawn.batches - position->step;
    if (earlier_steps) add_number(&file, "data_offset", earlier_steps);
    add_number(&file, "windows_drawn", position->drawn.windows);
    add_number(&file, "data_fingerprint", position->data.fingerprint);
    if (s->o.val_data) add_number(&file, "val_data_fingerprint", position->data.val_fingerprint);
    data_record_write(&file, position->data);
    tensors_add_metadata(&file, "tokenizer", format("%s", tokenizer_kinds[s->tokenizer.kind]));
    if (s->o.full_warmup) add_number(&file, "full_warmup", s->o.full_warmup);
    if (position->ramp.step) {
        add_number(&file, "ramp_step", position->ramp.step);
        tensors_add_metadata(&file, "ramp_share", format("%.17g", position->ramp.share));
    }
    add_options_metadata(&file, &s->o);
    for (; more && more->key; more++) tensors_add_metadata(&file, more->key, format("%s", more->value));

    for (int part = 0; part < (int)COUNT_OF(parts); part++) {
        for (const Param *p = s->params.list; p < s->params.list + s->params.count; p++) {
            if (part < parts_kept(s, p, contents))
                tensors_add(&file, name_of(part, p).text, F32, p->shape, NULL);
        }
    }
    if (position->shares && contents == WITH_OPTIMIZER) {
        tensors_add(&file, SHARES_NAME, F64, shares_shape(&s->o), position->shares);
    }
    tokenizer_add(&s->tokenizer, &file);
    tensors_begin(&file, path);
    return file;
}

TensorFile checkpoint_write(const Session *s, Contents contents, const char *path, const Metadata *more,
                            bool *finite) {
    TensorFile file = is_lead() ? begin_checkpoint(s, contents, path, more) : (TensorFile){0};
    uint64_t fingerprint = 0;  // to compare with the other ranks'
    for (int part = 0, written = 0; part < (int)COUNT_OF(parts); part++) {
        for (int i = 0; i < s->params.count; i++) {
            if (part >= parts_kept(s, &s->params.list[i], contents)) continue;
            for (Portion c = portions_of(0, s->params.list[i].size); next_portion(&c);) {
                s->backend->read(s->model, (TensorId){parts[part], i}, c.offset, c.count, c.floats);
                if (ranks.count > 1)
                    fingerprint = add_to_fingerprint(fingerprint, c.bytes, c.count * sizeof(float));
                if (!is_lead()) continue;
                *finite &= !count_bad(c.floats, c.count, parts[part]);
                tensor_write(&file, written, c.offset, c.count, c.floats);
            }
            written++;
        }
    }
    if (!ranks_agree(fingerprint) && is_lead()) {
        fprintf(stderr, "warning: step %d: the ranks' copies of the model differ. Rank 0's is saved\n",
                s->position.step);
    }
    return file;
}

size_t checkpoint_bytes(const Session *s, Contents contents) {
    enum { HEADER_BYTES_EACH = 100 };           // about one tensor's entry
    size_t bytes = 2 * s->tokenizer.json_size;  // its table is smaller than its JSON
    for (const Param *p = s->params.list; p < s->params.list + s->params.count; p++) {
        bytes += parts_of(p, contents) * (p->size * sizeof(float) + HEADER_BYTES_EACH);
    }
    return bytes;
}
