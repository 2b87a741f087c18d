#include "moe/run/dataset.h"

#include <stdlib.h>

#include "moe/base/text.h"
#include "moe/base/util.h"
#include "moe/run/vocabulary.h"

#define WAY_ROUND "To split it otherwise, rename such files and folders, or leave them out of --data"

enum { LEAST_COPY = 100 };  // tokens. A shorter text recurs by chance

// ----------------------------------------------------------------------------------------------------------
// Choosing the files

// Closes the marked files, frees the marks, and returns how many there were.
static int leave_out(Data *data, bool *marked) {
    Data taken = data_take(data, marked);
    int count = taken.file_count;
    data_close(&taken);
    free(marked);
    return count;
}

static int leave_out_repeats(Data *data) {
    bool *repeat = allocate(data->file_count, sizeof(bool));
    size_t slots = 2 * (size_t)data->file_count;
    uint64_t *seen = allocate(slots, sizeof(uint64_t));  // a hash set, with linear probing
    for (int i = 0; i < data->file_count; i++) {
        uint64_t identity = data->files[i].identity;
        size_t slot = identity % slots;
        while (seen[slot] && seen[slot] != identity) slot = (slot + 1) % slots;
        repeat[i] = seen[slot] == identity;
        seen[slot] = identity;
    }
    free(seen);
    return leave_out(data, repeat);
}

static Data take_split(Data *data, Split split) {
    bool *marked = allocate(data->file_count, sizeof(bool));
    for (int i = 0; i < data->file_count; i++) marked[i] = data->files[i].name.split == split;
    Data taken = data_take(data, marked);
    free(marked);
    return taken;
}

// For `eval` and --val-data, a folder with validation files stands for just those.
static int keep_validation_files(Data *data) {
    bool *other = allocate(data->file_count, sizeof(bool));
    for (int i = 0; i < data->file_count; i++) other[i] = data->files[i].name.beside_validation;
    return leave_out(data, other);
}

static int by_tokens(const void *a, const void *b) {
    return compare_tokens(*(const DataFile *const *)a, *(const DataFile *const *)b);
}

// Marks the files of `data` that have the tokens of a file in `held`. If the two are one, as when last tenths
// are held out, any file might be: then the last of each set of copies stays.
static bool *mark_copies(const Data *data, const Data *held) {
    bool *copy = allocate(data->file_count, sizeof(bool));
    const DataFile **sorted = (const DataFile **)allocate(held->file_count, sizeof(DataFile *));
    for (int i = 0; i < held->file_count; i++) sorted[i] = &held->files[i];
    qsort((void *)sorted, held->file_count, sizeof(DataFile *), by_tokens);
    bool *seen = allocate(held->file_count, sizeof(bool));
    for (int i = data->file_count - 1; i >= 0; i--) {
        const DataFile *f = &data->files[i];
        if (f->count < (data == held ? LEAST_COPY : 1)) continue;
        // Equal keys take the same way through a binary search, so copies all find the same one.
        const DataFile **same = (const DataFile **)bsearch((const void *)&f, (const void *)sorted,
                                                           held->file_count, sizeof(DataFile *), by_tokens);
        if (!same) continue;
        copy[i] = data != held || seen[same - sorted];
        seen[same - sorted] = true;
    }
    free(seen);
    free((void *)sorted);
    return copy;
}

// Neither these files nor their copies are trained on.
static void set_aside(Dataset *d, Data unused) {
    d->copies += leave_out(&d->stream, mark_copies(&d->stream, &unused));
    d->other_splits += unused.file_count;
    data_close(&unused);
}

// The held-out data is new, and comes from these paths.
static void record_val_sources(DataRecord *record, const char *paths) {
    free(record->val_sources);
    record->val_sources = are_scored_apart(paths) ? format("%s", paths) : NULL;
}

// --val-data beats the files that are named for validation, but those are never trained on.
static void choose_files(Dataset *d, Options *o, DataRecord *record) {
    if (!is_recorded(o, "data")) {
        Data val = take_split(&d->stream, VAL_SPLIT);
        set_aside(d, take_split(&d->stream, TEST_SPLIT));
        if (val.file_count && (!o->val_data || (record->split_by_name && is_recorded(o, "val-data")))) {
            d->val_stream = val;
            record->split_by_name = true;
            record_val_sources(record, o->data);
            record->val_fingerprint = 0;  // naming the data again names these too
        } else {
            set_aside(d, val);
        }
        if (!d->stream.file_count) {
            fail(
                "nothing is left to train on: each file in --data is named for validation or testing, or is "
                "a copy of one. " WAY_ROUND);
        }
        d->repeats = leave_out_repeats(&d->stream) + leave_out_repeats(&d->val_stream);
    }
    if (!o->val_data || d->val_stream.files) return;
    d->val_stream = data_open(o->val_data);
    if (is_recorded(o, "val-data")) {
        restore_sources(&d->val_stream, record->val_source_files);
        return;
    }
    record_val_sources(record, o->val_data);
    keep_validation_files(&d->val_stream);
    d->repeats += leave_out_repeats(&d->val_stream);
    record->split_by_name = false;
}

// Copies stay if nothing else would, as in `--data a.txt --val-data a.txt`, or if the run began with them.
static void leave_out_copies(Dataset *d, const Options *o) {
    bool *copy = mark_copies(&d->stream, &d->val_stream), others = false;
    for (int i = 0; i < d->stream.file_count; i++) {
        if (copy[i]) d->leak = d->stream.files[i].name.path;
        others |= !copy[i] && d->stream.files[i].count > 0;
    }
    if (others && files_are_new(o)) {
        d->copies += leave_out(&d->stream, copy);
        d->leak = NULL;
    } else {
        free(copy);
    }
}

// ----------------------------------------------------------------------------------------------------------
// Sources

// A resumed run keeps its sources while its files are the same, however they are named now. Were the cuts to
// move, it would validate on what it has trained on.
static bool keep_sources(Data *data, const Options *o, const DataRecord *record) {
    bool same = is_recorded(o, "data") || (o->resume && record->fingerprint == data_fingerprint(data));
    if (same) restore_sources(data, record->source_files);
    return same;
}

static void open_sources(Dataset *d, const Options *o, DataRecord *record, bool goes_on) {
    if (!goes_on) {
        free(record->source_files);
        record->source_files = count_source_files(&d->stream, count_items(o->data, '\n'));
        if (!d->val_stream.files) record_val_sources(record, o->data);
    }
    d->mix = mix_open(o, d->train.data, count_items(record->source_files, ','));
    d->scored = scored_sources(d->val.data, record->val_sources);
    free(record->val_source_files);
    bool has_files = d->scored.count && d->val_stream.files;
    record->val_source_files = has_files ? count_source_files(&d->val_stream, d->scored.count) : NULL;
}

void data_record_free(DataRecord *record) {
    free(record->source_files);
    free(record->val_sources);
    free(record->val_source_files);
}

// ----------------------------------------------------------------------------------------------------------
// Opening

static void require_unchanged(const Data *data, const Options *o, const char *option, uint64_t fingerprint) {
    if (!is_recorded(o, option) || !fingerprint || fingerprint == data_fingerprint(data)) return;
    fail("%s%s: the data has changed since the checkpoint. To go on with it anyway, name it with --%s",
         first_path(data), data->file_count > 1 ? " and the rest" : "", option);
}

// The paths become absolute, so that a run resumes from any folder.
static void record_stream(const Data *data, char **paths, uint64_t *fingerprint) {
    if (!data->files) return;
    *fingerprint = data_fingerprint(data);
    free(*paths);
    *paths = data_paths(data);
}

static Range whole(const Data *data) {
    return (Range){data, 0, data->count};
}

static void hold_out_files(Dataset *d, const Options *o, const DataRecord *record) {
    leave_out_copies(d, o);
    const char *why = record->split_by_name ? "Names such as train and validation split this data, and each "
                                              "part needs --seq-len + 1. " WAY_ROUND
                                            : "A window takes --seq-len + 1";
    data_require(&d->stream, (size_t)o->seq_len + 1, why);
    data_require(&d->val_stream, (size_t)o->seq_len + 1, why);
    d->train = whole(&d->stream);
    d->val = whole(&d->val_stream);
}

static void hold_out_tenths(Dataset *d, const Options *o) {
    const char *why = d->other_splits || d->copies
                          ? "That is without copies, and without files named for testing. " WAY_ROUND
                          : "The held-out tenth needs --seq-len + 1";
    data_require(&d->stream, 10 * ((size_t)o->seq_len + 1), why);
    data_cut_tenths(&d->stream, &d->kept, &d->tenths);
    if (d->kept.count <= (size_t)o->seq_len) fail("--data's sources are too short to lose a tenth each");
    d->train = whole(&d->kept);
    d->val = whole(&d->tenths);
}

void dataset_open(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record) {
    *d = (Dataset){.stream = data_open(o->data)};
    if (!takes_gradients(o)) {
        if (o->command == EVAL) d->other_splits = keep_validation_files(&d->stream);
        d->repeats = leave_out_repeats(&d->stream);
        match_tokenizer(d, o, tokenizer);
        data_require(&d->stream, 2, "That is an input and its target");
        d->train = whole(&d->stream);
        d->scored = scored_sources(&d->stream, o->data);
        return;
    }
    choose_files(d, o, record);
    match_tokenizer(d, o, tokenizer);
    require_unchanged(&d->stream, o, "data", record->fingerprint);
    require_unchanged(&d->val_stream, o, "val-data", record->val_fingerprint);
    bool goes_on = keep_sources(&d->stream, o, record);
    if (d->val_stream.files) {
        hold_out_files(d, o, record);
    } else {
        if (!goes_on) d->copies += leave_out(&d->stream, mark_copies(&d->stream, &d->stream));
        goes_on = goes_on || keep_sources(&d->stream, o, record);  // its copies were left out then too
        hold_out_tenths(d, o);
    }
    bool is_older = is_recorded(o, "data") && !record->source_files;  // which later versions always record
    for (int i = 0; is_older && i < d->stream.file_count; i++) {
        Split split = d->stream.files[i].name.split;
        d->older_rule |= split == VAL_SPLIT || split == TEST_SPLIT;
    }
    open_sources(d, o, record, goes_on);
    if (o->command != TRAIN) return;
    record_stream(&d->stream, &o->data, &record->fingerprint);
    record_stream(&d->val_stream, &o->val_data, &record->val_fingerprint);
}

double passes_per_step(const Dataset *d, const Options *o) {
    double most = o->mix ? 0 : 1 / (double)d->train.count;
    for (const MixedSource *s = d->mix.sources; s < d->mix.sources + d->mix.count; s++) {
        most = MAX(most, s->share / (double)MAX(1, s->range.count));
    }
    return most * o->micro_batches * o->batch * o->seq_len;
}

void dataset_close(Dataset *d) {
    free(d->mix.sources);
    free(d->scored.paths[0]);
    free(d->kept.files);
    free(d->tenths.files);
    data_close(&d->stream);
    data_close(&d->val_stream);
}

// ----------------------------------------------------------------------------------------------------------
// The start-up lines

static void print_line(const char *before, const char *path, const char *after) {
    fputs(before, stderr);
    print_escaped(stderr, path);
    fputs(after, stderr);
}

static void print_files(const char *label, const Data *data, const char *end) {
    print_line(label, first_path(data), "");
    if (data->file_count == 2) print_line(" and ", data->files[1].name.path, "");
    if (data->file_count > 2) fprintf(stderr, " and %d more files", data->file_count - 1);
    fputs(end, stderr);
}

static void print_left_out(int count, const char *reason) {
    if (count) fprintf(stderr, "note    left out %d file%s %s\n", count, count > 1 ? "s" : "", reason);
}

static void print_split(const Dataset *d, const Options *o) {
    fprintf(stderr, "data    %zu tokens to train on, %zu %s, vocabulary %d\n", d->train.count, d->val.count,
            d->leak ? "to validate on" : "held out", o->vocab_size);
    const Data *all = &d->stream;
    if (d->val_stream.files) {
        print_files("        training: ", all, "\n");
        print_files("        validation: ", &d->val_stream, "\n");
    } else if (all->file_count == 1) {
        print_files("        training: ", all,
                    ", less the last tenth\n        validation: that last tenth\n");
    } else {
        bool several = all->files[0].name.source != all->files[all->file_count - 1].name.source;
        print_files(
            "        training: ", &d->kept,
            several ? ", up to the last tenth of each source\n" : ", up to the last tenth of the whole\n");
        print_files("        validation: that last tenth, in ", &d->tenths, "\n");
    }
    if (d->leak)
        print_line("note    nothing is held out of ", d->leak, ": it is both trained and validated on\n");
    if (d->older_rule) {
        fputs(
            "note    this run trains on files that are named for validation or testing, as it began. Give "
            "--data to hold them out\n",
            stderr);
    }
}

// A small source with a large weight is repeated, and soon learnt by heart.
static void print_mix(const Mix *mix, const Options *o) {
    double tokens = (double)o->steps * o->micro_batches * o->batch * o->seq_len;
    for (int i = 0; i < mix->count; i++) {
        MixedSource s = mix->sources[i];
        fprintf(stderr, "%-8spath %d: %.3g%% of the windows, which is %.2f passes over its %zu tokens\n",
                i ? "" : "mix", i + 1, 100 * s.share, s.share * tokens / (double)MAX(1, s.range.count),
                s.range.count);
    }
}

static void note_raw_records(const Data *data) {
    for (int i = 0; i < data->file_count; i++) {
        if (!has_extension(data->files[i].name.path, "jsonl|ndjson|json|csv|tsv")) continue;
        print_line("note    ", data->files[i].name.path,
                   " is read as raw text, keys and quotes too. data/prepare.py takes just its text field\n");
        return;
    }
}

void dataset_describe(const Dataset *d, const Options *o) {
    if (o->command == TRAIN) print_split(d, o);
    if (o->command == TRAIN) print_mix(&d->mix, o);
    if (o->command == EVAL && d->other_splits) print_files("data    scoring only ", &d->stream, "\n");
    if (o->command == TRAIN) print_left_out(d->other_splits, "named for validation or testing");
    print_left_out(d->repeats, "given a second time");
    print_left_out(d->copies, "with the same tokens as another, which is or may be held out");
    note_raw_records(&d->stream);
    note_raw_records(&d->val_stream);
}
