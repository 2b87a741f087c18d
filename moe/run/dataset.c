#include "moe/run/dataset.h"

#include "moe/base/set.h"

#define WAY_ROUND "To split it otherwise, rename such files and folders, or leave them out of --data"

// Deals the files at these paths into one list for each split, and closes those whose list is NULL. With no
// lists for the other splits, a folder that has validation files stands for just those.
static void find_files(Dataset *d, const Options *o, const char *paths, Data *rest, Data *val, Data *test) {
    Data found = data_find(paths, is_given(o, "vocab-size") || o->vocab_size != 256, &d->skipped);
    Set seen = set_with_room(found.file_count);
    for (DataFile *f = found.files; f < found.files + found.file_count; f++) {
        Data *list = !test ? rest : f->split == VAL_SPLIT ? val : f->split == TEST_SPLIT ? test : rest;
        if (!test && f->beside_validation && o->command != INSPECT) {
            d->is_narrowed = true;
        } else if (!set_add(&seen, f->identity + (list != rest) + (list == test))) {
            d->repeats++;
        } else {
            data_append(list, *f);
            continue;
        }
        data_file_close(f);
    }
    set_free(&seen);
    free(found.files);
}

// --val-data beats the files that are named for validation, which are then set aside as test files are.
// Returns whether the validation files are those named.
static bool open_files(Dataset *d, Options *o, const DataRecord *record) {
    bool names_count = !o->val_data || (record->split && is_recorded(o, "val-data"));
    if (is_recorded(o, "data")) {
        d->files = data_open(o->data);
        restore_sources(&d->files, record->source_files);
    } else {
        find_files(d, o, o->data, &d->files, names_count ? &d->val_files : &d->test_files, &d->test_files);
    }
    if (!d->files.file_count) {
        fail(
            "nothing is left to train on: each file in --data is named for validation or "
            "testing. " WAY_ROUND);
    }
    for (int i = 0; i < d->files.file_count; i++) d->files.files[i].number = i;
    if (d->val_files.file_count) return true;
    if (is_given(o, "val-data")) find_files(d, o, o->val_data, &d->val_files, NULL, NULL);
    if (is_recorded(o, "val-data")) {
        d->val_files = data_open(o->val_data);
        restore_sources(&d->val_files, record->val_source_files);
    }
    return false;
}

void dataset_open(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record) {
    *d = (Dataset){0};
    bool by_name = takes_gradients(o) && open_files(d, o, record);
    if (!takes_gradients(o)) find_files(d, o, o->data, &d->files, NULL, NULL);
    d->needs_encoding = match_tokenizer(&d->files, &d->val_files, o, tokenizer);
    d->learns_bpe = will_learn_bpe(&d->files, &d->val_files, o);
    d->needs_encoding |= d->learns_bpe;
    if (d->needs_encoding) data_normalize(&d->files);
    if (d->needs_encoding) data_normalize(&d->val_files);
    if (!takes_gradients(o)) {
        d->stream = data_borrow(&d->files);
        return;
    }
    dataset_split(d, o, tokenizer, record, by_name);
    if (o->command != TRAIN) return;
    // The paths become absolute, so that a run resumes from any folder.
    replace_text(&o->data, data_paths(&d->files));
    if (d->val_files.files) replace_text(&o->val_data, data_paths(&d->val_files));
}

static void require_windows(const Dataset *d, const Options *o, const DataRecord *record) {
    size_t window = (size_t)o->seq_len + 1;
    const char *why = record->split || d->test_files.files
                          ? "Names such as train and validation split this "
                            "data, and each part needs --seq-len + 1. " WAY_ROUND
                          : "Training and validation each need --seq-len + 1";
    if (!d->val_files.files) data_require(&d->files, 10 * window, why);
    data_require(d->stream.files ? &d->stream : &d->files, window, why);
    data_require(&d->val_stream, window, why);
}

static Sources scored_sources(const Data *data, const char *paths) {
    Sources sources = {0};
    for (char *rest = are_scored_apart(paths) ? format("%s", paths) : NULL; rest; sources.count++) {
        sources.paths[sources.count] = strsep(&rest, "\n");
        sources.ranges[sources.count] = source_range(data, sources.count);
    }
    return sources;
}

void dataset_encode(Dataset *d, Options *o, Tokenizer *tokenizer, const DataRecord *record) {
    if (d->learns_bpe) learn_bpe(&d->stream, o, tokenizer);
    if (d->needs_encoding) data_encode(&d->stream, tokenizer, true);
    if (d->needs_encoding) data_encode(&d->val_stream, tokenizer, true);
    d->stream.vocab_size = d->val_stream.vocab_size = o->vocab_size;
    d->train = (Range){&d->stream, 0, d->stream.count};
    if (!takes_gradients(o)) {
        data_require(&d->stream, 2, "That is an input and its target");
        d->scored = scored_sources(&d->stream, o->data);
        return;
    }
    require_windows(d, o, record);
    d->val = (Range){&d->val_stream, 0, d->val_stream.count};
    d->mix = mix_open(o, &d->stream, count_items(record->source_files, ','));
    d->scored = scored_sources(&d->val_stream, record->val_sources);
}

double passes_per_step(const Dataset *d, const Options *o) {
    double most = o->mix ? 0 : 1 / (double)d->train.count;
    for (const MixedSource *s = d->mix.sources; s < d->mix.sources + d->mix.count; s++) {
        most = MAX(most, s->share / (double)MAX(1, s->range.count));
    }
    return most * o->micro_batches * o->batch * o->seq_len;
}

// A model can overfit once it has seen its data, so by default a small data set is validated on more often.
int steps_between_validations(const Dataset *d, const Options *o) {
    enum { LEAST = 25, MOST = 200 };
    if (o->eval_every != UNSET) return o->eval_every;
    return (int)fmax(LEAST, fmin(MOST, 1 / passes_per_step(d, o)));
}

void dataset_close(Dataset *d) {
    free(d->mix.sources);
    free(d->scored.paths[0]);
    free(d->skipped.example);
    data_close(&d->stream);
    data_close(&d->val_stream);
    data_close(&d->whole);
    data_close(&d->files);
    data_close(&d->val_files);
    data_close(&d->test_files);
}
