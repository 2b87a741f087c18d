// Causal attention: y = softmax(q k^T / sqrt(size)) v for each head, on the trainer's qkv layout. There is a
// ladder for each pass. The rate counts only the half of the products that the mask keeps.

#include "machine.h"

static Heads h;
static real *qkv, *y, *lse;
static real *dqkv, *dy;
static real *saved_p;             // [N, heads, T] the forward pass's softmax, zero for the keys after a query
static real *scores;              // [threads, 2, T, T]
static AttentionScratch scratch;  // the trainer's

static Head ladder_head(int index) {
    return head_at(&(Attention){.heads = h, .qkv = qkv, .y = y, .lse = lse, .dqkv = dqkv, .dy = dy}, index);
}

// A head's part of saved_p, [T, T].
static Matrix saved_softmax(int index) {
    return head_of(saved_p, h.count, (Heads){h.B, h.T, .size = h.T}, index / h.count, index % h.count);
}

// Calls `attend` on `size` queries at a time. Heads that share their keys go to one thread, since they add
// to the same dk and dv.
static void in_blocks_of(int size, void (*attend)(int head, int first, int queries)) {
#pragma omp parallel for schedule(static, h.count / h.kv_count)
    for (int head = 0; head < h.B * h.count; head++) {
        for (int first = 0; first < h.T; first += size) attend(head, first, MIN(size, h.T - first));
    }
}

static real *own_scores(void) {
    return scores + (size_t)omp_get_thread_num() * 2 * h.T * h.T;
}

// ----------------------------------------------------------------------------------------------------------
// The reference, in float64

// Query t's softmax.
static void exact_softmax(double *p, Head a, int t) {
    double total = 0;
    for (int key = 0; key <= t; key++)
        total += p[key] = exp(exact_dot(stored_row(a.q, t), stored_row(a.k, key), h.size) / sqrt(h.size));
    for (int key = 0; key <= t; key++) p[key] /= total;
}

static void exact_y(size_t n, double *row) {
    int b = (int)n / h.T, t = (int)n % h.T;
    double p[h.T];
    memset(row, 0, sizeof(double) * h.count * h.size);
    for (int head = 0; head < h.count; head++, row += h.size) {
        Head a = ladder_head(b * h.count + head);
        exact_softmax(p, a, t);
        for (int key = 0; key <= t; key++) add_exactly(row, p[key], stored_row(a.v, key), h.size);
    }
}

// Adds one query's part to the whole expected dqkv. It also saves that query's p, as a forward pass would.
static void exact_backward(int head, int t) {
    Head a = ladder_head(head);
    const real *q = stored_row(a.q, t), *dout = stored_row(a.dy, t);
    double p[h.T], dp[h.T], mean_dp = 0;
    exact_softmax(p, a, t);
    for (int key = 0; key <= t; key++) {
        dp[key] = exact_dot(dout, stored_row(a.v, key), h.size);
        mean_dp += p[key] * dp[key];
    }
    for (int key = 0; key <= t; key++) {
        const real *k = stored_row(a.k, key), *v = stored_row(a.v, key);
        double ds = p[key] * (dp[key] - mean_dp) / sqrt(h.size);
        add_exactly(expected + (q - qkv), ds, k, h.size);
        add_exactly(expected + (k - qkv), ds, q, h.size);
        add_exactly(expected + (v - qkv), p[key], dout, h.size);
        stored_row(saved_softmax(head), t)[key] = (real)p[key];
    }
}

// ----------------------------------------------------------------------------------------------------------
// Forward

static bool skipped_as_grouped(void) {
    if (h.kv_count < h.count) ladder_skip("the plain model's heads do not share keys");
    return h.kv_count < h.count;
}

// dev/plain.c's: one query at a time.
static void naive(void) {
    if (skipped_as_grouped()) return;
    int C = h.count * h.size;
#pragma omp parallel for schedule(static, 1)
    for (size_t n = 0; n < (size_t)h.B * h.T; n++) {
        size_t t = n % h.T;
        void *p = saved_p + n * h.count * h.T, *sequence = qkv + (n - t) * 3 * C;
        plain.attention_forward(h.T, C, h.count, y + n * C, p, sequence, (int)t);
    }
}

// Some queries against the keys up to the last one's: a product, a masked softmax of each row, a product.
static void attend_rows(int head, int first, int queries) {
    Head a = ladder_head(head);
    int keys = first + queries;
    Matrix p = matrix(own_scores(), queries, keys);
    real scale = 1 / sqrtf((float)h.size);
    gemm(p, rows_of(a.q, first, queries), transpose(rows_of(a.k, 0, keys)), NULL);
    for (int i = 0; i < queries; i++) {
        real *row = stored_row(p, i);
        int seen = first + i + 1;
        for (int key = 0; key < seen; key++) row[key] *= scale;
        softmax(row, row, seen);
        memset(row + seen, 0, (keys - seen) * sizeof(real));
    }
    gemm(rows_of(a.y, first, queries), p, rows_of(a.v, 0, keys), NULL);
}

// `naive` is dot products of 32 or 64 numbers, and a call to libm for each score.
// Here a head is two matrix products, around a softmax with a vectorised exp.
static void two_gemms(void) {
    in_blocks_of(h.T, attend_rows);
}

// `two_gemms` computes the masked half only to throw it away, and its T x T scores outgrow the cache.
// A block of queries needs only the keys up to its end.
static void causal_blocks(void) {
    in_blocks_of(QUERY_BLOCK, attend_rows);
}

// `causal_blocks` transposes all of the keys again for each block, and each row's softmax ends in a ragged
// tail and two sums across a vector. The trainer stores the scores [key, query] instead. Then only the
// block's queries are transposed, each has a lane to itself, and neither product needs packing.
// The products have a micro-kernel of their own, which also fetches the next head a few lines at a time.
static void query_lanes(void) {
    attention_forward(y, lse, scratch, qkv, h);
}

static const Variant forward[] = {
    {"naive", naive, FP32_TOLERANCE},
    {"two_gemms", two_gemms, FP32_TOLERANCE},
    {"causal_blocks", causal_blocks, FP32_TOLERANCE},
    {"query_lanes", query_lanes, FP32_TOLERANCE},
};

// ----------------------------------------------------------------------------------------------------------
// Backward: from dy to dq, dk and dv

// dev/plain.c's. A thread takes a whole sequence, since its queries all add to the same dk and dv.
static void plain_loops(void) {
    if (skipped_as_grouped()) return;
    int C = h.count * h.size;
    clear_output();
#pragma omp parallel for schedule(static, h.T)
    for (size_t n = 0; n < (size_t)h.B * h.T; n++) {
        size_t t = n % h.T, first = (n - t) * 3 * C;
        void *p = saved_p + n * h.count * h.T;
        plain.attention_backward(h.T, C, h.count, (void *)(dqkv + first), dy + n * C, p,
                                 (void *)(qkv + first), (int)t);
    }
}

// The queries from `first` on, whose softmax is p, [queries, keys]. `buffer` is as large.
static void rows_backward(Head a, Matrix p, int first, real *buffer) {
    Matrix ds = matrix(buffer, p.rows, p.cols), dout = rows_of(a.dy, first, p.rows);
    Matrix dk = rows_of(a.dk, 0, p.cols), dv = rows_of(a.dv, 0, p.cols);
    real scale = 1 / sqrtf((float)h.size);
    gemm(dv, transpose(p), dout, dv.data);
    gemm(ds, dout, transpose(rows_of(a.v, 0, p.cols)), NULL);  // dp, so far
    for (int i = 0; i < p.rows; i++) {
        real *row = stored_row(p, i), *drow = stored_row(ds, i);
        real mean_dp = dot(stored_row(dout, i), stored_row(a.y, first + i), h.size);  // as y = p v
        for (int key = 0; key < p.cols; key++) drow[key] = row[key] * (drow[key] - mean_dp) * scale;
    }
    gemm(rows_of(a.dq, first, p.rows), ds, rows_of(a.k, 0, p.cols), NULL);
    gemm(dk, transpose(ds), rows_of(a.q, first, p.rows), dk.data);
}

static void from_saved_softmax(int head, int first, int queries) {
    rows_backward(ladder_head(head), rows_of(saved_softmax(head), first, queries), first, own_scores());
}

// `plain_loops` loads and stores a number for each multiply-add. Over all of a head's queries, each of its
// four sums is a matrix product.
static void four_gemms(void) {
    clear_output();
    in_blocks_of(h.T, from_saved_softmax);
}

static void from_lse(int head, int first, int queries) {
    Head a = ladder_head(head);
    int keys = first + queries;
    Matrix p = matrix(own_scores(), queries, keys);
    real scale = 1 / sqrtf((float)h.size);
    gemm(p, rows_of(a.q, first, queries), transpose(rows_of(a.k, 0, keys)), NULL);
    for (int t = first; t < keys; t++) {
        real *row = stored_row(p, t - first), query_lse = a.lse[t];
        for (int key = 0; key < keys; key++) row[key] = key <= t ? real_exp(row[key] * scale - query_lse) : 0;
    }
    rows_backward(a, p, first, stored_row(p, queries));
}

// `four_gemms` needs T x T numbers saved for every head of every layer, and half of them are zeros. A fifth
// product gives a block's scores again, and p = exp(s - lse). This is FlashAttention's backward pass.
static void recomputed(void) {
    clear_output();
    in_blocks_of(QUERY_BLOCK, from_lse);
}

// `recomputed` packs the keys and values again for each block. The trainer's scores are [key, query], as in
// `query_lanes`, and it takes 64 keys at a time through all five products, while they are in the L1 cache.
static void key_blocks(void) {
    attention_backward(dqkv, scratch, dy, y, lse, qkv, h);
}

static const Variant backward[] = {
    {"plain_loops", plain_loops, FP32_TOLERANCE},
    {"four_gemms", four_gemms, FP32_TOLERANCE},
    {"recomputed", recomputed, FP32_TOLERANCE},
    {"key_blocks", key_blocks, FP32_TOLERANCE},
};

// ----------------------------------------------------------------------------------------------------------

static const struct {
    const char *name;
    bool timed;
    Heads heads;
} shapes[] = {
    {"ragged, one token", false, {1, 1, 1, 1, 2}},
    {"ragged, grouped heads", false, {2, 45, 6, 2, 10}},
    {"ragged, several blocks", false, {1, 131, 2, 2, 64}},
    {"tiny: 16 x 128 tokens, 4 heads of 32", true, {16, 128, 4, 4, 32}},
    {"small: 8 x 256 tokens, 6 heads of 64", true, {8, 256, 6, 6, 64}},
    {"long: 1 x 2048 tokens, 4 heads of 64", true, {1, 2048, 4, 4, 64}},
};

static void climb_shape(const char *name, bool timed, Pass pass) {
    size_t N = (size_t)h.B * h.T, A = (size_t)h.count * h.size, width = A + 2 * h.kv_count * h.size;
    size_t threads = omp_get_max_threads();
    qkv = random_tensor(N * width, 2);
    y = zeros(N * A, sizeof(real));
    lse = zeros(N * h.count, sizeof(real));
    dy = random_tensor(N * A, 1);
    dqkv = expect_whole_output(N, width);
    saved_p = zeros(N * h.count * h.T, sizeof(real));
    scores = zeros(threads * 2 * h.T * h.T, sizeof(real));
    scratch.blocks = zeros(threads * query_scratch_size(h.T, h.size, false), sizeof(real));
    scratch.kv_sums = zeros(kv_sums_size(h), sizeof(real));
    if (pass == FORWARD) {
        output = matrix(y, N, A);
        climb(name, timed, 2.0 * N * A * h.T, exact_y, forward, COUNT_OF(forward));
    } else {
        query_lanes();  // for y and lse
        for (int i = 0; i < (int)N * h.count; i++) exact_backward(i / h.T, i % h.T);
        climb(name, timed, 4.0 * N * A * h.T, expected_row, backward, COUNT_OF(backward));
    }
    free_tensors();
}

int main(int argc, char **argv) {
    ladder_start("Attention", this_cpu(), argc, argv);
    for (Pass pass = FORWARD; pass <= BACKWARD; pass++) {
        ladder_title(pass == FORWARD ? "Attention, forward" : "Attention, backward");
        for (size_t s = 0; s < COUNT_OF(shapes); s++) {
            h = shapes[s].heads;
            if (ladder_wants(shapes[s].name, shapes[s].timed))
                climb_shape(shapes[s].name, shapes[s].timed, pass);
        }
    }
    return ladder_finish();
}
