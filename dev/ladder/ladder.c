#include "ladder.h"

#include "moe/base/random.h"
#include "moe/base/util.h"

enum { SAMPLED_ROWS = 48, MOST_TIMINGS = 101 };
#define TIMING_SECONDS 0.25

static struct {
    const char *program, *file, *variant, *shape;
    const char *title;       // until it has been printed
    const char *skipped_as;  // the reason given by the variant that ran last
    Machine machine;
    double peak_flops, peak_bytes;
    int right, wrong, skipped;
} ladder;

void ladder_start(const char *title, Machine machine, int argc, char **argv) {
    ladder.program = ladder.title = title;
    ladder.file = ladder.variant = ladder.shape = "";
    ladder.machine = machine;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--check") == 0) {
            ladder.machine.seconds = NULL;
        } else if (strcmp(argv[i], "--ladder") == 0 && i + 1 < argc) {
            ladder.file = argv[++i];
        } else if (strcmp(argv[i], "--variant") == 0 && i + 1 < argc) {
            ladder.variant = argv[++i];
        } else if (strcmp(argv[i], "--shape") == 0 && i + 1 < argc) {
            ladder.shape = argv[++i];
        } else {
            usage_error("usage: %s [--check] [--ladder WORD] [--variant WORD] [--shape WORD]", argv[0]);
        }
    }
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
}

bool ladder_chosen(const char *file) {
    return strstr(file, ladder.file);
}

void ladder_title(const char *title) {
    ladder.title = title;
}

void ladder_skip(const char *reason) {
    ladder.skipped_as = reason;
}

bool ladder_wants(const char *shape, bool timed) {
    return strstr(shape, ladder.shape) && (!timed || ladder.machine.seconds);
}

// One row from each equal stretch, and the very last. Even steps would meet the same rows of every tile.
static size_t sampled_row(size_t sample, size_t samples, size_t rows) {
    return spread(sample + 1, samples, rows) - 1 - 41 * (samples - 1 - sample) % (rows / samples);
}

static char *describe_element(const Problem *p, size_t row, size_t column, double got) {
    double *want = allocate(p->cols, sizeof(double));
    p->reference(row, want);
    char *text = format("row %zu, column %zu: got %g, expected %g", row, column, got, want[column]);
    free(want);
    return text;
}

// Prints the worst error in the sampled rows, relative to the largest value there, or NaN if any row has one.
static bool check_output(const Problem *p, const double *want, size_t samples, const Variant *variant) {
    char *first_wrong = NULL;
    double *got = allocate(p->cols, sizeof(double)), worst = 0, largest = 0;
    for (size_t i = 0; i < samples * p->cols; i++) largest = fmax(largest, fabs(want[i]));
    bool finite = true, searched = p->all_finite && p->all_finite();
    for (size_t row = 0, sample = 0; row < p->rows; row++) {
        bool compared = sample < samples && row == sampled_row(sample, samples, p->rows);
        if (!compared && (searched || !finite)) continue;
        p->read(row, got);
        for (size_t j = 0; j < p->cols; j++) {
            double error = compared ? fabs(got[j] - want[sample * p->cols + j]) : isfinite(got[j]) ? 0 : NAN;
            if (!first_wrong && !(error <= variant->tolerance * largest))
                first_wrong = describe_element(p, row, j, got[j]);
            finite &= isfinite(error) != 0;
            worst = fmax(worst, error);
        }
        sample += compared;
    }
    bool right = !first_wrong;
    double error = !finite ? NAN : worst > 0 ? worst / largest : 0;
    printf("    %-20s %s error %7.1e", variant->name, right ? "ok   " : "WRONG", error);
    if (!right) printf(", first at %s", first_wrong);
    free(first_wrong);
    free(got);
    return right;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_timing(const Problem *p, const Variant *variant) {
    const Machine *machine = &ladder.machine;
    bool arithmetic = p->flops > 0;
    double *peak = arithmetic ? &ladder.peak_flops : &ladder.peak_bytes;
    if (*peak == 0) *peak = arithmetic ? machine->peak_flops() : machine->peak_bytes();

    double seconds[MOST_TIMINGS], total = 0;
    int count = 0;
    for (; count < 3 || (count < MOST_TIMINGS && total < TIMING_SECONDS); count++) {
        total += seconds[count] = machine->seconds(variant->run);
    }
    qsort(seconds, count, sizeof(double), ascending);
    double median = seconds[count / 2], rate = (arithmetic ? p->flops : p->bytes) / median;
    printf("  %9.3f ms  %9.1f %-7s %5.1f%% of %.0f", 1e3 * median, rate / 1e9,
           arithmetic ? "GFLOP/s" : "GB/s", 100 * rate / *peak, *peak / 1e9);
}

static SimCounts take_counts(void) {
    return ladder.machine.take_counts ? ladder.machine.take_counts() : (SimCounts){0};
}

static void print_count_heading(void) {
    printf("%44s %8s %8s %9s %7s %10s %9s %8s %7s %12s\n", "", "launches", "requests", "sectors", "/ ideal",
           "wavefronts", "conflicts", "barriers", "mma", "instructions");
}

static void print_counts(SimCounts c) {
    double waste = c.sectors ? (double)c.sectors / (double)c.ideal_sectors : 1;
    printf(" %8llu %8llu %9llu %7.2f %10llu %9llu %8llu %7llu %12llu", c.launches, c.requests, c.sectors,
           waste, c.wavefronts, c.bank_conflicts, c.barriers, c.mma, c.instructions);
}

void ladder_climb(const Problem *p, const Variant *variants, size_t count) {
    bool any = false;
    for (size_t v = 0; v < count; v++) any |= strstr(variants[v].name, ladder.variant) != NULL;
    if (!any) return;
    if (ladder.title) {
        printf("\n%s, on %s%s\n", ladder.title, ladder.machine.name,
               ladder.machine.seconds ? "" : " (checked, not timed)");
        if (ladder.machine.take_counts) print_count_heading();
        ladder.title = NULL;
    }
    size_t samples = p->timed ? MIN(p->rows, SAMPLED_ROWS) : p->rows;
    double *want = allocate(samples * p->cols, sizeof(double));
    for (size_t s = 0; s < samples; s++) p->reference(sampled_row(s, samples, p->rows), want + s * p->cols);
    printf("  %s\n", p->name);
    for (const Variant *variant = variants; variant < variants + count; variant++) {
        if (!strstr(variant->name, ladder.variant)) continue;
        p->poison();
        ladder.skipped_as = NULL;
        take_counts();  // those of the setting up
        variant->run();
        SimCounts counts = take_counts();
        if (ladder.skipped_as) {
            printf("    %-20s skipped: %s\n", variant->name, ladder.skipped_as);
            ladder.skipped++;
            continue;
        }
        bool right = check_output(p, want, samples, variant);
        ladder.right += right;
        ladder.wrong += !right;
        if (right && ladder.machine.take_counts) print_counts(counts);
        if (right && p->timed) print_timing(p, variant);
        putchar('\n');
    }
    free(want);
}

int ladder_finish(void) {
    if (ladder.wrong > 0)
        fail("%s: %d of %d results are wrong", ladder.program, ladder.wrong, ladder.right + ladder.wrong);
    return ladder.right + ladder.skipped > 0 ? 0 : 2;
}

double ladder_random(int key, size_t index) {
    return 2 * uniform(hash(key, index)) - 1;
}

void ladder_picks(int *picks, size_t n, int k, int experts, bool skewed) {
    for (int i = 0; i < k; i++) {
        double u = uniform(hash(n, i));
        int e = skewed ? (int)(1 / (1 - u * experts / (experts + 1))) - 1 : (int)(u * experts);
        for (int j = 0; j < i; j++) {
            if (picks[j] != e) continue;
            e = (e + 1) % experts;  // taken: try the next, against all of the earlier picks
            j = -1;
        }
        picks[i] = e;
    }
}
