// Which text is trained on and which is held out. docs/data.md has the rules.

#include <unistd.h>

#include "moe/base/random.h"
#include "moe/files/overlap.h"
#include "moe/run/dataset.h"

enum { MANY_FILES = 50, LARGE_FILE = 10000 };  // files, and tokens

// One in ten, by a hash of the text without its white space.
static bool is_drawn(const DataFile *f) {
    uint64_t sum = 0;
    for (size_t i = 0; i < f->count; i++) {
        uint32_t token = data_file_token(f, i);
        if (token > ' ') sum = sum * 0x100000001B3 + token;
    }
    data_file_release(f, 0);
    return scramble(sum) % 10 == 0;
}

// A large file gives its last tenth. A small one's would be a scrap, so it goes whole to one side, unless
// there are too few small files for chance to share them out. A file's side depends on that file alone, so
// that no other order, spelling or company of paths moves held-out text into training.
static void hold_out(const DataFile *files, int count, Data *train, Data *val) {
    bool *drawn = allocate(count, sizeof(bool));
    int small = 0, small_drawn = 0;
    for (int i = 0; i < count; i++) {
        if (files[i].count >= LARGE_FILE || files[i].count == 0) continue;
        small++;
        small_drawn += drawn[i] = is_drawn(&files[i]);
    }
    bool go_whole = small >= MANY_FILES && small_drawn > 0 && small_drawn < small;
    for (const DataFile *f = files; f < files + count; f++) {
        size_t cut = !go_whole || f->count >= LARGE_FILE ? f->count * 9 / 10
                     : drawn[f - files]                  ? 0
                                                         : f->count;
        if (cut > 0) data_append_part(train, f, 0, cut);
        if (cut < f->count) data_append_part(val, f, cut, f->count);
    }
    free(drawn);
}

// Without validation files, all the files give text. With them, a source still does if --mix weights it and
// it has none of its own, and all do if those files are too few to measure by, as a checkout's fixtures are.
static void choose_sides(Dataset *d, const Options *o, bool by_name, Data *val_parts) {
    const Data *all = &d->whole, *val = &d->val_files;
    size_t unnamed = 0;
    for (int i = 0; i < all->file_count; i++) unnamed += all->files[i].split ? 0 : all->files[i].count;
    bool too_few = val->count < LARGE_FILE && val->count * 1000 < unnamed;
    for (const DataFile *f = all->files, *end = f; f < all->files + all->file_count; f = end) {
        while (end < all->files + all->file_count && (!o->mix || end->source == f->source)) end++;
        if (!val->files || (by_name && (too_few || (o->mix && !source_range(val, f->source).count)))) {
            hold_out(f, (int)(end - f), &d->stream, val_parts);
        } else {
            for (; f < end; f++) data_append_part(&d->stream, f, 0, f->count);
        }
    }
}

// Cuts out of the training text whatever is also held out, unless next to nothing would be left.
static void cut_training(Dataset *d, const Options *o, const Spellings *spellings, const Data *val_parts) {
    Data held_out = {0};
    const Data *lists[] = {val_parts, &d->val_files, &d->test_files};
    for (size_t k = 0; k < COUNT_OF(lists); k++) {
        for (int i = 0; i < lists[k]->file_count; i++) data_append(&held_out, lists[k]->files[i]);
    }
    Data kept = cut_overlap(spellings, &d->stream, &held_out);
    free(held_out.files);
    d->cannot_cut =
        kept.count < d->stream.count && kept.count <= MAX(d->stream.count / 100, (size_t)o->seq_len);
    data_close(d->cannot_cut ? &kept : &d->stream);
    if (!d->cannot_cut) d->stream = kept;
}

// The validation text is the validation files and these parts, in order of source.
static void join_validation(Dataset *d, const Data *val_files, Data *parts) {
    const DataFile *a = val_files->files, *b = parts->files;
    for (int i = 0, k = 0; i < val_files->file_count || k < parts->file_count;) {
        bool file_first = k == parts->file_count || (i < val_files->file_count && a[i].source <= b[k].source);
        data_append(&d->val_stream, file_first ? a[i++] : b[k++]);
    }
    d->set_aside = d->whole.count - d->stream.count - parts->count;
    free(val_files->files);
    free(parts->files);
}

// ----------------------------------------------------------------------------------------------------------
// The sides that a checkpoint had

// Checkpoints that list no parts held out the last tenth of each source's files, joined.
static void hold_out_source_ends(const Data *data, Data *train, Data *val) {
    for (const DataFile *f = data->files, *end = f; f < data->files + data->file_count;) {
        size_t count = 0;
        while (end < data->files + data->file_count && end->source == f->source) count += end++->count;
        for (size_t to_keep = count * 9 / 10; f < end; f++) {
            size_t cut = MIN(to_keep, f->count);
            data_append_part(train, f, 0, cut);
            data_append_part(val, f, cut, f->count);
            to_keep -= cut;
        }
    }
}

static void require_unchanged(const Data *files, bool same, const char *option) {
    if (same) return;
    fail("%s%s: the data has changed since the checkpoint. To go on with it anyway, name it with --%s",
         first_path(files), files->file_count > 1 ? " and the rest" : "", option);
}

// Whether these are the files of the record. One that lists no parts has the fingerprint of their encoding.
static bool are_recorded(Data *files, uint64_t fingerprint, const DataRecord *record, Tokenizer *encoder) {
    if (encoder && !record->train_parts) data_encode(files, encoder, false);
    return !fingerprint || fingerprint == data_fingerprint(files);
}

static void restore_training(Dataset *d, const DataRecord *record, Data *val_parts) {
    restore_sources(&d->whole, record->source_files);
    if (record->train_parts) {
        d->stream = restore_parts(&d->whole, record->train_parts);
        *val_parts = restore_parts(&d->whole, record->val_parts);
    } else if (record->val_data) {
        d->stream = data_borrow(&d->whole);
    } else {
        hold_out_source_ends(&d->whole, &d->stream, val_parts);
    }
}

// A resumed run keeps its parts and its sources while its files are the same, however they are named now.
static bool restore_sides(Dataset *d, const Options *o, Tokenizer *encoder, const DataRecord *record,
                          bool by_name) {
    Data val_files = data_borrow(&d->val_files), val_parts = {0};
    bool same = are_recorded(&d->whole, record->fingerprint, record, encoder);
    bool same_val = are_recorded(&val_files, record->val_fingerprint, record, encoder);
    if (is_recorded(o, "data")) require_unchanged(&d->files, same, "data");
    if (is_recorded(o, "val-data") && !by_name) require_unchanged(&d->val_files, same_val, "val-data");
    same &= !record->train_parts || d->files.file_count == count_items(record->data, '\n');
    if (!same || !same_val || !record->val_data != !val_files.file_count) {
        data_close(&val_files);
        data_close(&d->whole);
        d->whole = data_borrow(&d->files);
        return false;
    }
    restore_training(d, record, &val_parts);
    restore_sources(&val_files, record->val_source_files);
    join_validation(d, &val_files, &val_parts);
    d->needs_encoding &= record->train_parts != NULL;
    return true;
}

// ----------------------------------------------------------------------------------------------------------
// The record

// The files that are still where a checkpoint says. Empty if any is not.
static Data open_if_present(const char *paths) {
    char *lines = format("%s", paths);
    bool present = true;
    for (char *rest = lines; rest;) present &= access(strsep(&rest, "\n"), R_OK) == 0;
    free(lines);
    return present ? data_open(paths) : (Data){0};
}

// A checkpoint with no sample of its training text has only the paths to that.
static void recall_past(Dataset *d, Tokenizer *tokenizer, const Spellings *spellings, DataRecord *record) {
    Dataset past = {.files = open_if_present(record->data)};
    Data val_parts = {0};
    bool was_encoded = past.files.files && past.files.files->width == 1 && tokenizer->kind == TABLE_TOKENIZER;
    if (was_encoded) data_normalize(&past.files);
    past.whole = data_borrow(&past.files);
    d->past_is_unknown = !past.files.files || !are_recorded(&past.whole, record->fingerprint, record,
                                                            was_encoded ? tokenizer : NULL);
    if (!d->past_is_unknown) restore_training(&past, record, &val_parts);
    sample_add(&record->trained_on, spellings, &past.stream);
    data_close(&val_parts);
    dataset_close(&past);
}

static void record_sides(const Dataset *d, const Options *o, DataRecord *r, bool by_name,
                         const Data *val_parts) {
    const char *val_paths = by_name || !o->val_data ? o->data : o->val_data;
    if (!is_recorded(o, "data")) {
        replace_text(&r->source_files, count_source_files(&d->files, count_items(o->data, '\n')));
    }
    if (by_name || !is_recorded(o, "val-data")) {
        replace_text(&r->split, by_name ? format("names") : NULL);
        replace_text(&r->val_sources, are_scored_apart(val_paths) ? format("%s", val_paths) : NULL);
        replace_text(
            &r->val_source_files,
            d->val_files.files ? count_source_files(&d->val_files, count_items(val_paths, '\n')) : NULL);
    }
    replace_text(&r->train_parts, list_parts(&d->stream));
    replace_text(&r->val_parts, list_parts(val_parts));
    replace_text(&r->held_out, d->cannot_cut ? format("false") : NULL);
    r->fingerprint = data_fingerprint(&d->files);
    r->val_fingerprint = d->val_files.files ? data_fingerprint(&d->val_files) : 0;
}

// Adds the training text to the sample of all that these weights have seen, and looks for that in the
// validation text. This finds what no cut can undo: text that an earlier run trained on.
static void check_held_out(Dataset *d, const Options *o, const Spellings *spellings, DataRecord *record,
                           bool is_new) {
    enum { MOST_READ = 250000000 };  // bytes of validation text, where the data is too large for the cut
    Mix mix = read_weights(o->mix);
    Data trained = {0};
    for (const DataFile *f = d->stream.files; f < d->stream.files + d->stream.file_count; f++) {
        if (f->source >= mix.count || mix.sources[f->source].share > 0) data_append(&trained, *f);
    }
    bool was_cut = record->train_parts && !d->is_too_large;  // and so is known not to repeat it
    if (!was_cut) sample_add(&record->trained_on, spellings, &trained);
    if (!was_cut || (is_new && record->trained_on)) {
        size_t thinning = d->is_too_large ? 1 + data_bytes(&d->val_stream) / MOST_READ : 1;
        d->share_seen = sample_share_in(record->trained_on, spellings, &d->val_stream, thinning);
    }
    if (was_cut) sample_add(&record->trained_on, spellings, &trained);
    if (d->share_seen > 0) replace_text(&record->held_out, format("false"));
    d->leaks = record->held_out;
    free(trained.files);
    free(mix.sources);
}

static void split_anew(Dataset *d, Options *o, const Spellings *spellings, DataRecord *record, bool by_name) {
    Data val_files = data_borrow(&d->val_files), val_parts = {0};
    if (is_recorded(o, "mix") && !is_recorded(o, "data") && record->data) {
        Data before = open_if_present(record->data);
        restore_sources(&before, record->source_files);
        replace_text(&o->mix, mix_follow_paths(o->mix, &before, &d->files));
        data_close(&before);
    }
    if (is_recorded(o, "data") && record->train_parts) {  // only --val-data is new, and the old cuts stay
        d->stream = restore_parts(&d->whole, record->train_parts);
    } else {
        choose_sides(d, o, by_name, &val_parts);
    }
    if (!d->is_too_large) cut_training(d, o, spellings, &val_parts);
    record_sides(d, o, record, by_name, &val_parts);
    join_validation(d, &val_files, &val_parts);
}

void dataset_split(Dataset *d, Options *o, Tokenizer *tokenizer, DataRecord *record, bool by_name) {
    d->whole = data_borrow(&d->files);
    d->is_too_large =
        data_bytes(&d->files) + data_bytes(&d->val_files) + data_bytes(&d->test_files) > MOST_CHECKED_BYTES;
    Spellings spellings = spellings_of(tokenizer, o->vocab_size);
    bool is_new = !o->resume || !record->data ||
                  !restore_sides(d, o, d->needs_encoding ? tokenizer : NULL, record, by_name);
    if (is_new) {
        if (record->data && !record->trained_on) recall_past(d, tokenizer, &spellings, record);
        split_anew(d, o, &spellings, record, by_name);
    }
    check_held_out(d, o, &spellings, record, is_new);
    free(spellings.ids);
}
