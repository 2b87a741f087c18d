// The loss on held-out data: a sample of it during training, or all of it for `eval`.

#include "moe/commands/commands.h"

// Sums over the target tokens so far.
enum { NATS, BYTES, SUMS };

static void add_batch(Session *s, int rows, int length, double *sums) {
    session_infer(s, rows, length);
    sums[NATS] += s->report.loss;
    sums[BYTES] += tokenizer_count_bytes(&s->tokenizer, (Tokens){s->targets, (size_t)rows * length});
}

// The ranks take the batches in turn. One that is left without still runs a token, since the others may need
// its experts.
static void sum_windows(Session *s, Range range, EvenWindows windows, double *sums) {
    size_t length = windows.length, count = windows.count;
    for (size_t done = 0; done < count; done += (size_t)s->o.batch * ranks.count) {
        size_t first = done + (size_t)s->o.batch * ranks.rank;
        if (first >= count) {
            session_infer(s, 1, 1);
            break;
        }
        int rows = (int)MIN((size_t)s->o.batch, count - first);
        for (int row = 0; row < rows; row++) {
            session_fill_row(s, row, (int)length, range, even_window_start(windows, first + row));
        }
        add_batch(s, rows, (int)length, sums);
    }
    ranks_sum(sums, SUMS);
}

// A longer token is harder to predict, so losses under two tokenizers do not compare. Bits per byte do.
static Score score_of(const double *sums, size_t tokens) {
    return (Score){.loss = sums[NATS] / (double)tokens,
                   .bits_per_byte = sums[BYTES] > 0 ? sums[NATS] / M_LN2 / sums[BYTES] : NAN};
}

// A sample of the range, which is one of this many that share a validation.
static Score score_sample(Session *s, Range range, int parts) {
    EvenWindows windows = validation_windows(&s->o, range.count, parts);
    if (windows.count == 0) {  // a short source
        windows = even_windows(range.count, MIN(windows.length, range.count - 1), 1, windows.group);
    }
    double sums[SUMS] = {0};
    sum_windows(s, range, windows, sums);
    return score_of(sums, windows.count * windows.length);
}

// Every token of the range but its first.
static Score score_all(Session *s, Range range) {
    size_t tokens = range.count - 1, rest = tokens % s->o.seq_len;
    double sums[SUMS] = {0};
    sum_windows(s, range, even_windows(range.count, s->o.seq_len, 1, SIZE_MAX), sums);
    if (rest > 0) {
        session_fill_row(s, 0, (int)rest, range, tokens - rest);
        add_batch(s, 1, (int)rest, sums);
    }
    return score_of(sums, tokens);
}

// Each source is scored again by itself, so that its loss owes nothing to its neighbours or to its size. One
// that is the `whole` text has its loss already.
static Score with_sources(Session *s, Score score, Range whole) {
    const Sources *sources = score.sources = &s->data.scored;
    for (int i = 0; i < sources->count; i++) {
        Range range = sources->ranges[i];
        score.source_loss[i] = range.count < 2              ? NAN
                               : range.count == whole.count ? score.loss
                               : s->o.command == EVAL       ? score_all(s, range).loss
                                                            : score_sample(s, range, sources->count).loss;
    }
    return score;
}

Score validation_score(Session *s) {
    Score score = with_sources(s, score_sample(s, s->data.val, 1), s->data.val);
    score.trained_on = s->data.leaks;
    return score;
}

void evaluate(Session *s) {
    Score score = with_sources(s, score_all(s, s->data.train), s->data.train);
    if (!isfinite(score.loss)) fail("%s: its loss is not finite", s->o.checkpoint);
    printf("{\"loss\": %.9g, \"tokens\": %zu", score.loss, s->data.train.count - 1);
    if (!isnan(score.bits_per_byte)) printf(", \"bits_per_byte\": %.9g", score.bits_per_byte);
    write_source_losses(stdout, &score);
    puts("}");
}
