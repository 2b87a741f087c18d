// The start-up lines about the data.

#include "moe/files/overlap.h"
#include "moe/run/dataset.h"

static void print_files(const char *label, const Data *parts) {
    int others = 0;
    for (int i = 1; i < parts->file_count; i++)
        others += parts->files[i].identity != parts->files[i - 1].identity;
    print_escaped(stderr, "%s%s", label, first_path(parts));
    if (others == 1) print_escaped(stderr, " and %s", parts->files[parts->file_count - 1].path);
    if (others > 1) fprintf(stderr, " and %d more files", others);
    fputc('\n', stderr);
}

static void print_sides(const Dataset *d, const Options *o) {
    fprintf(stderr, "data    %zu tokens to train on, %zu %s, vocabulary %d\n", d->train.count, d->val.count,
            d->leaks ? "to score" : "held out", o->vocab_size);
    print_files("        training: ", &d->stream);
    print_files(d->val_files.files ? "        validation: " : "        validation: a tenth of the text, in ",
                &d->val_stream);
    if (!d->is_too_large && !d->cannot_cut) {
        fprintf(stderr,
                "        set aside: %zu %s of the training text, which repeat validation or test text\n",
                d->set_aside, d->files.files->width == 1 ? "bytes" : "tokens");
    }
}

static void print_doubts(const Dataset *d) {
    if (d->is_too_large) {
        note(
            "the data is over %s, so no repeats are cut from it. Of an even sample of the training text, "
            "%.3g%% is in the validation text",
            human_bytes(MOST_CHECKED_BYTES).text, 100 * d->share_seen);
    }
    if (d->past_is_unknown) {
        note("the checkpoint's own data has moved or changed, so it may have held the validation text");
    }
    if (!d->leaks) return;
    fprintf(stderr, "warning: the validation text is not held out, so its loss will be too good: %s\n",
            d->cannot_cut
                ? "the training text repeats it, or the test text, almost throughout"
                : "these weights train on some of it, or have. Give --val-data that they have not seen");
}

// Text that is repeated many times is learnt by heart, as a small source with a large weight soon is.
static void print_passes(const Dataset *d, const Options *o) {
    double tokens = (double)o->steps * o->micro_batches * o->batch * o->seq_len;
    if (!o->mix)
        fprintf(stderr, "        the run makes %.2f passes over the training text\n",
                tokens / (double)d->train.count);
    for (int i = 0; i < d->mix.count; i++) {
        MixedSource s = d->mix.sources[i];
        fprintf(stderr, "%-8spath %d: %.3g%% of the windows, which is %.2f passes over its %zu tokens\n",
                i ? "" : "mix", i + 1, 100 * s.share, s.share * tokens / (double)MAX(1, s.range.count),
                s.range.count);
    }
}

static void note_raw_records(const Data *data) {
    for (int i = 0; i < data->file_count; i++) {
        if (!has_extension(data->files[i].path, "jsonl|ndjson|json|csv|tsv")) continue;
        note("%s is read as raw text, keys and quotes too. data/prepare.py takes just its text field",
             data->files[i].path);
        return;
    }
}

void dataset_describe(const Dataset *d, const Options *o) {
    if (o->command == TRAIN) {
        print_sides(d, o);
        print_passes(d, o);
        print_doubts(d);
        if (d->test_files.files)
            print_files("note    left out, as named for validation or testing: ", &d->test_files);
    }
    if (o->command == EVAL && d->is_narrowed) print_files("data    scoring only ", &d->stream);
    if (d->repeats) note("left out %d file%s given a second time", d->repeats, d->repeats > 1 ? "s" : "");
    const char *kind = d->files.files->width == 1 ? "text" : "token ids", *example = d->skipped.example;
    if (d->skipped.count == 1) note("skipped 1 file that is not %s: %s", kind, example);
    if (d->skipped.count > 1)
        note("skipped %d files that are not %s, such as %s", d->skipped.count, kind, example);
    note_raw_records(&d->files);
    note_raw_records(&d->val_files);
}
