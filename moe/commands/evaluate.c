// The loss on held-out data: a sample of it during training, or all of it for `eval`.

#include <math.h>

#include "moe/base/util.h"
#include "moe/commands/commands.h"

// Sums over the target tokens so far.
enum { NATS, BYTES, TOKENS, SUMS };

// Adds windows [first, end) to the sums. The ranks take the batches in turn. One that is left without still
// runs a token, since the others may need its experts.
static void add_windows(double *sums, Session *s, Range range, EvenWindows windows, size_t first,
                        size_t end) {
    size_t batch = s->o.batch;
    int length = (int)windows.length;
    for (; first < end; first += batch * ranks.count) {
        size_t mine = first + batch * ranks.rank;
        if (mine >= end) {
            session_infer(s, 1, 1);
            break;
        }
        int rows = (int)MIN(batch, end - mine);
        for (int row = 0; row < rows; row++) {
            session_fill_row(s, row, length, range, even_window_start(windows, mine + row));
        }
        session_infer(s, rows, length);
        sums[NATS] += s->report.loss;
        sums[BYTES] += tokenizer_count_bytes(&s->tokenizer, (Tokens){s->targets, (size_t)rows * length});
        sums[TOKENS] += rows * length;
    }
}

// Adds one window, of up to --seq-len targets, from this position in the range.
static void add_window(double *sums, Session *s, Range range, size_t position) {
    Range rest = {range.data, range.first + position, range.count - position};
    if (rest.count < 2) return;
    add_windows(sums, s, rest, even_windows(rest.count, MIN((size_t)s->o.seq_len, rest.count - 1), 1, 1), 0,
                1);
}

// Over all the ranks. A longer token is harder to predict, so losses under two tokenizers do not compare.
// Bits per byte do.
static Score score_of(double *sums) {
    ranks_sum(sums, SUMS);
    return (Score){.loss = sums[TOKENS] > 0 ? sums[NATS] / sums[TOKENS] : NAN,
                   .bits_per_byte = sums[BYTES] > 0 ? sums[NATS] / M_LN2 / sums[BYTES] : NAN};
}

// The source that holds all of a window and its last target, or else sources->count.
static int source_of(const Sources *sources, EvenWindows windows, size_t index) {
    size_t start = even_window_start(windows, index);
    for (int i = 0; i < sources->count; i++) {
        Range range = sources->ranges[i];
        if (start >= range.first && start + windows.length < range.first + range.count) return i;
    }
    return sources->count;
}

// Each window is scored once, and counts for the total and for the source that holds it.
Score validation_score(Session *s) {
    const Sources *sources = &s->data.scored;
    EvenWindows windows = validation_windows(&s->o, s->data.val.count);
    double sums[MAX_SCORED_SOURCES + 1][SUMS] = {0}, total[SUMS] = {0};
    for (size_t first = 0, end = 0; first < windows.count; first = end) {
        int source = source_of(sources, windows, first);
        while (end < windows.count && source_of(sources, windows, end) == source) end++;
        add_windows(sums[source], s, s->data.val, windows, first, end);
    }
    for (int i = 0; i <= sources->count; i++) {
        for (int k = 0; k < SUMS; k++) total[k] += sums[i][k];
    }
    Score score = score_of(total);
    score.sources = sources;
    for (int i = 0; i < sources->count; i++) {
        // A source so small that the windows miss it gets one of its own, which the total leaves out.
        if (!ranks_any(sums[i][TOKENS] > 0)) add_window(sums[i], s, sources->ranges[i], 0);
        score.source_loss[i] = score_of(sums[i]).loss;
    }
    return score;
}

// Every token of the range but its first.
static Score score_all(Session *s, Range range) {
    EvenWindows windows = even_windows(MAX(1, range.count), s->o.seq_len, 1, SIZE_MAX);
    double sums[SUMS] = {0};
    add_windows(sums, s, range, windows, 0, windows.count);
    add_window(sums, s, range, windows.count * windows.length);
    return score_of(sums);
}

void evaluate(Session *s) {
    Score score = score_all(s, s->data.train);
    if (!isfinite(score.loss)) fail("%s: its loss is not finite", s->o.checkpoint);
    // A source's windows start at its own first token, so that it has the loss that it would have alone.
    score.sources = &s->data.scored;
    for (int i = 0; i < score.sources->count; i++)
        score.source_loss[i] = score_all(s, score.sources->ranges[i]).loss;
    printf("{\"loss\": %.9g, \"tokens\": %zu", score.loss, s->data.train.count - 1);
    if (!isnan(score.bits_per_byte)) printf(", \"bits_per_byte\": %.9g", score.bits_per_byte);
    write_source_losses(stdout, &score);
    puts("}");
}
