// What a run tells its user, on standard error: redrawn in place on a terminal, and plain lines otherwise.

#include <sys/ioctl.h>
#include <unistd.h>

#include "moe/base/machine.h"
#include "moe/base/text.h"
#include "moe/base/threads.h"
#include "moe/run/report.h"

#define TERMINAL_SECONDS 0.1  // between updates
#define PIPE_SECONDS 2.0

static struct {
    bool terminal;
    int drawn;            // lines on the screen, to draw over
    double shown_at;      // when
    double step_seconds;  // a running mean
    int steps;            // in this process
} display;

void progress_start(const Session *s, const char *folder) {
    const Options *o = &s->o;
    fprintf(stderr, "model   %d layers, dim %d, ", o->layers, o->dim);
    if (o->experts > 1) fprintf(stderr, "top %d of %d experts", o->top_k, o->experts);
    if (o->experts > 1 && o->dense_layers > 0) fprintf(stderr, " from layer %d", o->dense_layers);
    if (o->experts == 1) fputs("dense", stderr);
    fprintf(stderr, "; parameters: %s total, %s active\n", human_count(s->params.total).text,
            human_count(s->params.active).text);
    fprintf(stderr, "device  %s, memory: %s\n", s->device.device, human_bytes(s->device.bytes).text);
    print_limits(stderr, "");
    if (ranks.count > 1) {
        fprintf(stderr, "ranks   %d, each with %d of the experts and %d of a step's %d micro-batches\n",
                ranks.count, o->experts / o->expert_parallel, o->grad_accum, o->micro_batches);
    }
    if (!HAS_OPENMP) {
        note("built without OpenMP, so it uses one core. For threads, install libomp-dev or use gcc");
    }
    dataset_describe(&s->data, o);
    print_escaped(stderr, "run     %s, from step %d to %d\n", folder, s->position.step, o->steps);
    const char *term = getenv("TERM");
    display.terminal = isatty(STDERR_FILENO) && !(term && strcmp(term, "dumb") == 0);
}

static void print_status(const Session *s) {
    const Options *o = &s->o;
    const Report *report = &s->report;
    double rate = report->tokens / display.step_seconds, dropped = 0;
    long left = lround(display.step_seconds * (o->steps - s->position.step));
    fprintf(stderr, "step %d/%d  loss %.4f  %.0f tokens/s  ", s->position.step, o->steps,
            report->loss / report->tokens, rate);
    double flops = rate * flops_per_token(o);
    if (s->device.show_flops) fprintf(stderr, "%.1f TFLOP/s  ", flops / 1e12);
    if (s->device.show_flops && s->device.peak_flops > 0) {
        fprintf(stderr, "%.0f%% of peak  ", 100 * flops / ranks.count / s->device.peak_flops);
    }
    fprintf(stderr, "%ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
    int first = first_moe_layer(o);
    for (int l = first; l < o->layers; l++) dropped += drop_rate(&report->layers[l], o->experts);
    if (first < o->layers) fprintf(stderr, "  dropped %.1f%%", 100 * dropped / (o->layers - first));
    if (o->expert_parallel > 1) fprintf(stderr, "  imbalance %.2f", rank_imbalance(report->traffic));
}

// One bar an expert: half height at an even share, full height at twice that, and a dot for no picks at all.
static void print_load(const RouterReport *layer, int experts, int shown) {
    static const char *const bars[] = {"·", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    double even = MAX(1, total_picks(layer, experts)) / experts;
    for (int e = 0; e < shown; e++) {
        fputs(bars[layer->load[e] == 0 ? 0 : MAX(1, MIN(8, lround(4 * layer->load[e] / even)))], stderr);
    }
}

void progress_clear(void) {
    if (display.drawn > 0) fprintf(stderr, "\033[%dA\033[J", display.drawn);
    display.drawn = 0;
}

// Wrapping is off while it draws, and the layers are cut to the window, so the lines drawn can be counted.
static void draw(const Session *s) {
    enum { LABEL_WIDTH = 35 };  // ahead of a layer's bars
    const Options *o = &s->o;
    struct winsize window = {0};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row <= 2 || window.ws_col == 0) {
        window = (struct winsize){.ws_row = 24, .ws_col = 80};
    }
    int first = first_moe_layer(o), routed = o->layers - first;
    int experts = MIN(o->experts, MAX(0, window.ws_col - LABEL_WIDTH));
    // The status and the cursor take a line each, and so does the note that something is hidden.
    bool hides = routed > 0 && (experts < o->experts || routed > window.ws_row - 2);
    int layers = MIN(routed, window.ws_row - 2 - hides);
    progress_clear();
    fputs("\033[?7l", stderr);
    print_status(s);
    for (int l = first; l < first + layers; l++) {
        const RouterReport *layer = &s->report.layers[l];
        fprintf(stderr, "\n  layer %-3d aux %5.2f  max %5.1fx  ", l, layer->aux / s->report.tokens,
                max_over_even(layer, o->experts));
        print_load(layer, o->experts, experts);
    }
    if (hides) {
        fputs("\n  the window hides", stderr);
        if (layers < routed) fprintf(stderr, " %d of %d layers", routed - layers, routed);
        if (layers < routed && experts < o->experts) fputs(" and", stderr);
        if (experts < o->experts) fprintf(stderr, " %d of %d experts", o->experts - experts, o->experts);
    }
    fputs("\033[?7h\n", stderr);
    display.drawn = 1 + layers + hides;
}

void progress_step(const Session *s, double seconds) {
    const Options *o = &s->o;
    // The first step is slow, since it touches every page, so the second starts the mean afresh.
    display.step_seconds += (seconds - display.step_seconds) / MIN(50, MAX(1, display.steps));
    double now = seconds_now();
    bool due = now - display.shown_at >= (display.terminal ? TERMINAL_SECONDS : PIPE_SECONDS);
    if (display.steps++ > 0 && !due && s->position.step < o->steps) return;
    display.shown_at = now;
    if (display.terminal) {
        draw(s);
    } else {
        print_status(s);
        for (int first = first_moe_layer(o), l = first; l < o->layers; l++) {
            fputs(l == first ? "  load " : " ", stderr);
            print_load(&s->report.layers[l], o->experts, o->experts);
            fprintf(stderr, " %.1fx", max_over_even(&s->report.layers[l], o->experts));
        }
        fputc('\n', stderr);
    }
    fflush(stderr);
}

void print_score(FILE *out, Score score) {
    fprintf(out, "%sloss %.4f", score.trained_on ? "" : "validation ", score.loss);
    if (!isnan(score.bits_per_byte)) fprintf(out, " (%.4f bits per byte)", score.bits_per_byte);
    fputs(score.trained_on ? ", NOT held out: on text that was trained on\n" : "\n", out);
    for (int i = 0; i < score.sources->count; i++) {
        if (isnan(score.source_loss[i])) continue;
        print_escaped(out, "    %.4f on %s\n", score.source_loss[i], score.sources->paths[i]);
    }
}
