// One MoE layer's experts: out = the sum over each token's picks of gate * down . swiglu(up . x). There is a
// ladder for each pass. The routing is given, and the rate counts only the picked experts' arithmetic.

#include "machine.h"

static size_t N, C, F, E;
static real *x, *out;
static real *dx, *dout, *dgates;             // dgates is [N, E]. The weights' gradients are in `experts`
static real *saved_pre, *saved_h, *saved_y;  // what token_loop leaves of each sorted pick
static real *gathered;                       // [2, N, C]
static Experts experts;
static Dispatch routing;

static real *up_of(size_t e) {
    return experts.up.value + e * 2 * F * C;
}

static real *down_of(size_t e) {
    return experts.down.value + e * C * F;
}

// ----------------------------------------------------------------------------------------------------------
// The reference, in float64

static double exact_swiglu(double a, double b) {
    return a / (1 + exp(-a)) * b;
}

static void exact_out(size_t n, double *row) {
    memset(row, 0, C * sizeof(double));
    for (size_t e = 0; e < E; e++) {
        for (size_t f = 0; f < F && routing.route[n * E + e] == KEPT; f++) {
            double a = exact_dot(up_of(e) + f * C, x + n * C, C);
            double b = exact_dot(up_of(e) + (F + f) * C, x + n * C, C);
            double h = routing.gates[n * E + e] * exact_swiglu(a, b);
            for (size_t c = 0; c < C; c++) row[c] += down_of(e)[c * F + f] * h;
        }
    }
}

static double *expected_at(const real *gradient) {
    return expected + (gradient - output.data);
}

// Adds sorted pick p's part to every expected gradient. The activation's slopes are finite differences.
static void exact_backward(size_t e, size_t p) {
    size_t n = routing.token[p];
    double gate = routing.gates[n * E + e], step = 1e-5;
    for (size_t f = 0; f < F; f++) {
        double a = saved_pre[p * 2 * F + f], b = saved_pre[(p * 2 + 1) * F + f];
        double h = exact_swiglu(a, b), dh = 0;
        for (size_t c = 0; c < C; c++) {
            dh += (double)dout[n * C + c] * down_of(e)[c * F + f];
            *expected_at(experts.down.grad + (e * C + c) * F + f) += gate * h * dout[n * C + c];
        }
        *expected_at(dgates + n * E + e) += dh * h;
        double slopes[] = {(exact_swiglu(a + step, b) - exact_swiglu(a - step, b)) / (2 * step),
                           (exact_swiglu(a, b + step) - exact_swiglu(a, b - step)) / (2 * step)};
        for (size_t half = 0; half < 2; half++) {
            size_t row = ((2 * e + half) * F + f) * C;
            add_exactly(expected_at(dx + n * C), gate * dh * slopes[half], experts.up.value + row, C);
            add_exactly(expected_at(experts.up.grad + row), gate * dh * slopes[half], x + n * C, C);
        }
    }
}

// ----------------------------------------------------------------------------------------------------------
// Forward

// dev/plain.c's: each token in turn goes through its picks.
static void token_loop(void) {
#pragma omp parallel for
    for (size_t n = 0; n < N; n++) {
        clear(out + n * C, C);
        for (size_t e = 0, pick = routing.first[n]; e < E; e++) {
            if (routing.route[n * E + e] != KEPT) continue;
            size_t p = routing.place[pick++];
            plain.expert_forward(C, F, saved_y + p * C, saved_h + p * F, saved_pre + p * 2 * F, x + n * C,
                                 (void *)up_of(e), (void *)down_of(e));
            add_scaled(out + n * C, routing.gates[n * E + e], saved_y + p * C, C);
        }
    }
}

// y = addend + gate * expert e, for `rows` rows of `in` that are these tokens, or all tokens if that is NULL.
static void run_expert(real *y, const real *addend, const real *in, const int *tokens, size_t rows,
                       size_t e) {
    gemm_parallel(matrix(experts.pre, rows, 2 * F), matrix(in, rows, C),
                  transpose(matrix(up_of(e), 2 * F, C)), NULL);
#pragma omp parallel for
    for (size_t i = 0; i < rows; i++) {
        size_t n = tokens ? (size_t)tokens[i] : i;
        activation_forward(&experts, e, i, routing.gates[n * E + e]);
    }
    gemm_parallel(matrix(y, rows, C), matrix(experts.h, rows, F), transpose(matrix(down_of(e), C, F)),
                  addend);
}

// `token_loop` reads an expert's weights afresh for each token: one load for each multiply-add. A matrix
// product uses each load many times, so this runs every expert on every token, and zero gates hide the rest.
static void every_expert(void) {
    for (size_t e = 0; e < E; e++) run_expert(out, e > 0 ? out : NULL, x, NULL, N, e);
}

static Matrix copy_rows(real *to, const real *from, const int *tokens, size_t rows) {
#pragma omp parallel for
    for (size_t i = 0; i < rows; i++) memcpy(to + i * C, from + tokens[i] * C, C * sizeof(real));
    return matrix(to, rows, C);
}

static void add_to_rows(real *to, const real *from, const int *tokens, size_t rows) {
#pragma omp parallel for
    for (size_t i = 0; i < rows; i++) add_scaled(to + tokens[i] * C, 1, from + i * C, C);
}

// `every_expert` does E / k times the work. Sorting the picks by expert gives products over just the right
// tokens. This is how PyTorch code usually does it.
static void sorted(void) {
    sort_by_expert(&routing);
    memset(out, 0, N * C * sizeof(real));
    for (size_t e = 0; e < E; e++) {
        const int *tokens = routing.token + routing.start[e];
        size_t rows = routing.start[e + 1] - routing.start[e];
        if (rows == 0) continue;
        copy_rows(gathered, x, tokens, rows);
        run_expert(experts.y, NULL, gathered, tokens, rows, e);
        add_to_rows(out, experts.y, tokens, rows);
    }
}

// `sorted` copies its rows, splits each small product between the threads, and has five barriers for each
// expert. The trainer's products gather their own rows, and each thread takes an equal run of the sorted
// picks from x to y.
static void fused(void) {
    sort_by_expert(&routing);
    experts_forward(&experts, x, &routing);
    combine(out, NULL, experts.y, &routing, C, FORWARD);
}

static const Variant forward[] = {
    {"token_loop", token_loop, FP32_TOLERANCE},
    {"every_expert", every_expert, FP32_TOLERANCE},
    {"sorted", sorted, FP32_TOLERANCE},
    {"fused", fused, FP32_TOLERANCE},
};

// ----------------------------------------------------------------------------------------------------------
// Backward: from dout to dx, dgates and every expert's dup and ddown, which lie end to end in the output

// dev/plain.c's. It has one thread, since any two tokens may add to the same weights.
static void plain_loops(void) {
    clear_output();
    for (size_t n = 0, pick = 0; n < N; n++) {
        for (size_t e = 0; e < E; e++) {
            if (routing.route[n * E + e] != KEPT) continue;
            size_t p = routing.place[pick++];
            void *dup = experts.up.grad + e * 2 * F * C, *ddown = experts.down.grad + e * C * F;
            real dy[C];
            for (size_t c = 0; c < C; c++) dy[c] = routing.gates[n * E + e] * dout[n * C + c];
            dgates[n * E + e] = dot(dout + n * C, saved_y + p * C, C);
            plain.expert_backward(C, F, dx + n * C, dup, ddown, dy, saved_h + p * F, saved_pre + p * 2 * F,
                                  x + n * C, (void *)up_of(e), (void *)down_of(e));
        }
    }
}

// The variants below overwrite pre with dpre, as the trainer does. To run twice, they must pay for this copy.
static void restore_pre(void) {
    memcpy(experts.pre, saved_pre, routing.start[E] * 2 * F * sizeof(real));
}

// `plain_loops` reads and writes an expert's whole gradient for each token. Over an expert's sorted picks,
// each of its four sums is a matrix product, and the gradient is written once.
static void four_gemms(void) {
    restore_pre();
    clear_output();
    for (size_t e = 0; e < E; e++) {
        Span picks = span(routing.start[e], routing.start[e + 1]);
        if (picks.count == 0) continue;
        const int *tokens = routing.token + picks.first;
        Matrix in = copy_rows(gathered, x, tokens, picks.count);
        Matrix dy = copy_rows(gathered + N * C, dout, tokens, picks.count);
        Matrix h = rows_in(experts.h, picks, F), dpre = rows_in(experts.pre, picks, 2 * F);
        gemm_parallel(h, dy, matrix(down_of(e), C, F), NULL);  // dh, until the activation puts h back
#pragma omp parallel for
        for (size_t p = picks.first; p < picks.end; p++) {
            size_t n = routing.token[p];
            dgates[n * E + e] = activation_backward(&experts, e, p, routing.gates[n * E + e], dout + n * C);
        }
        gemm_parallel(matrix(experts.down.grad + e * C * F, C, F), transpose(dy), h, NULL);
        gemm_parallel(matrix(experts.up.grad + e * 2 * F * C, 2 * F, C), transpose(dpre), in, NULL);
        gemm_parallel(matrix(experts.y, picks.count, C), dpre, matrix(up_of(e), 2 * F, C), NULL);
        add_to_rows(dx, experts.y, tokens, picks.count);
    }
}

// `four_gemms` copies its rows, and has eight barriers for each expert. The trainer has two passes over all
// the experts. For dx its threads share the picks, as in `fused`, and for the weights they share the rows.
static void two_passes(void) {
    restore_pre();
    clear(dgates, ceil_div(N * E, C) * C);  // the trainer writes only the picks' dgates
    experts_backward(dgates, &experts, OVERWRITE, dout, x, &routing);
    combine(dx, NULL, experts.y, &routing, C, BACKWARD);
}

static const Variant backward[] = {
    {"plain_loops", plain_loops, FP32_TOLERANCE},
    {"four_gemms", four_gemms, FP32_TOLERANCE},
    {"two_passes", two_passes, FP32_TOLERANCE},
};

// ----------------------------------------------------------------------------------------------------------

typedef struct {
    const char *name;
    bool timed, skewed;
    int N, C, F, E, k;
} LayerShape;

static const LayerShape shapes[] = {
    {"ragged, one token", false, false, 1, 5, 3, 4, 2},
    {"ragged, balanced", false, false, 77, 38, 21, 5, 2},
    {"ragged, skewed, with empty experts", false, true, 45, 70, 33, 40, 3},
    {"tiny, balanced", true, false, 2048, 128, 256, 8, 2},
    {"tiny, skewed", true, true, 2048, 128, 256, 8, 2},
    {"small, balanced", true, false, 2048, 384, 512, 16, 2},
    {"small, skewed", true, true, 2048, 384, 512, 16, 2},
    {"fine, balanced", true, false, 2048, 256, 64, 64, 8},
    {"fine, skewed", true, true, 2048, 256, 64, 64, 8},
};

static void set_up(LayerShape shape) {
    N = shape.N;
    C = shape.C;
    F = shape.F;
    E = shape.E;
    size_t P = N * shape.k;
    x = random_tensor(N * C, 1);
    out = zeros(N * C, sizeof(real));
    gathered = zeros(2 * N * C, sizeof(real));
    output = matrix(out, N, C);

    experts = (Experts){.type = SWIGLU, .C = C, .F = F, .U = 2 * F};
    experts.up.value = random_tensor(E * 2 * F * C, 2 / sqrt(C));
    experts.down.value = random_tensor(E * C * F, 2 / sqrt(F));
    experts.pre = zeros(P * 2 * F, sizeof(real));
    experts.h = zeros(P * F, sizeof(real));
    experts.y = zeros(P * C, sizeof(real));
    saved_pre = zeros(P * 2 * F, sizeof(real));
    saved_h = zeros(P * F, sizeof(real));
    saved_y = zeros(P * C, sizeof(real));

    routing = (Dispatch){.N = N, .E = E, .room = P};
    routing.route = zeros(N * E, sizeof(uint8_t));
    routing.gates = zeros(N * E, sizeof(real));
    routing.start = zeros(E + 1, sizeof(int));
    routing.token = zeros(P, sizeof(int));
    routing.first = zeros(N + 1, sizeof(int));
    routing.place = zeros(P, sizeof(int));
    routing.next = zeros(count_chunks(N) * E, sizeof(int));
    for (size_t n = 0; n < N; n++) {
        int picks[MAX_EXPERTS];
        ladder_picks(picks, n, shape.k, E, shape.skewed);
        for (int i = 0; i < shape.k; i++) {
            routing.route[n * E + picks[i]] = KEPT;
            routing.gates[n * E + picks[i]] = (real)(0.6 + 0.4 * ladder_random(-1, n * E + i));
        }
    }
    sort_by_expert(&routing);
}

static void set_up_backward(void) {
    token_loop();
    dout = random_tensor(N * C, 1);
    dx = expect_whole_output(N + 3 * E * F + ceil_div(N * E, C), C);
    experts.up.grad = dx + N * C;
    experts.down.grad = experts.up.grad + E * 2 * F * C;
    dgates = experts.down.grad + E * C * F;
    for (size_t e = 0; e < E; e++) {
        for (int p = routing.start[e]; p < routing.start[e + 1]; p++) exact_backward(e, p);
    }
}

int main(int argc, char **argv) {
    ladder_start("MoE layer", this_cpu(), argc, argv);
    for (Pass pass = FORWARD; pass <= BACKWARD; pass++) {
        ladder_title(pass == FORWARD ? "MoE layer, forward" : "MoE layer, backward");
        for (const LayerShape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
            if (!ladder_wants(shape->name, shape->timed)) continue;
            set_up(*shape);
            double flops = 6.0 * N * shape->k * F * C;
            if (pass == FORWARD) {
                climb(shape->name, shape->timed, flops, exact_out, forward, COUNT_OF(forward));
            } else {
                set_up_backward();
                climb(shape->name, shape->timed, 2 * flops, expected_row, backward, COUNT_OF(backward));
            }
            free_tensors();
        }
    }
    return ladder_finish();
}
