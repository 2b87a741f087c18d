// dev/plain.c on a GPU. Read that first: it explains the model, and this file only what CUDA changes.
//
//     nvcc -O3 dev/plain.cu && ./a.out my.txt [STEPS]
//     make build/dev/plain.sim && build/dev/plain.sim my.txt 3        with no GPU, and far more slowly
//
// Both start from the same weights and see the same batches, so their losses differ only by rounding.
//
// The CPU takes one token at a time through the whole model. A GPU wants thousands of things to do at once,
// so here each op is a kernel that takes all N tokens, with a thread for each number or row of its output.
// Where several threads add to one number they use atomicAdd, since += would lose some of the additions.
// Atomics come in any order, so two runs do not round quite alike.
//
// Arrays are flat: row n of an x that is [N, C] starts at x + n * C. No kernel here is fast. docs/kernels.md
// goes from these to train_moe.cu's, one idea at a time.

#include <ctype.h>
#include <cuda_runtime.h>
#include <errno.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ==========================================================================================================
// 1. Threads and vectors

// Threads are launched in whole blocks. So there may be a few too many, and each kernel first dismisses
// those.
__device__ int thread_number() {
    return blockIdx.x * blockDim.x + threadIdx.x;
}

__host__ __device__ float dot(const float *a, const float *b, int count) {
    float total = 0;
    for (int i = 0; i < count; i++) total += a[i] * b[i];
    return total;
}

__device__ void add_scaled(float *y, float scale, const float *x, int count) {
    for (int i = 0; i < count; i++) atomicAdd(&y[i], scale * x[i]);
}

// p = exp(logits) / sum(exp(logits)), which may be done in place. Returns lse, the log of that sum.
__device__ float softmax(float *p, const float *logits, int count) {
    float largest = -INFINITY, total = 0;
    for (int i = 0; i < count; i++) largest = fmaxf(largest, logits[i]);
    for (int i = 0; i < count; i++) p[i] = expf(logits[i] - largest);
    for (int i = 0; i < count; i++) total += p[i];
    for (int i = 0; i < count; i++) p[i] /= total;
    return largest + logf(total);
}

// ==========================================================================================================
// 2. Embedding, with a thread for each number of x [N, C]

__global__ void embed_forward(int N, int C, float *x, const float *embed, const int *tokens) {
    int n = thread_number() / C, c = thread_number() % C;
    if (n < N) x[n * C + c] = embed[tokens[n] * C + c];
}

// A token may occur many times in a batch.
__global__ void embed_backward(int N, int C, float *dembed, const float *dx, const int *tokens) {
    int n = thread_number() / C, c = thread_number() % C;
    if (n < N) atomicAdd(&dembed[tokens[n] * C + c], dx[n * C + c]);
}

// The backward pass of y += x is dx += dy, so this serves for both.
__global__ void residual(int count, float *y, const float *x) {
    int i = thread_number();
    if (i < count) y[i] += x[i];
}

// ==========================================================================================================
// 3. RMSNorm, with a thread for each token
//
//     forward:    y = w * x * r,  where r = 1 / sqrt(mean(x^2) + eps)
//     backward:   dx = r * w * dy - x * r^3 * mean(w * dy * x)

__device__ float inverse_rms(const float *x, int C) {
    return 1 / sqrtf(dot(x, x, C) / C + 1e-5f);
}

__global__ void rmsnorm_forward(int N, int C, float *y, const float *x, const float *w) {
    int n = thread_number();
    if (n >= N) return;
    float r = inverse_rms(x + n * C, C);
    for (int c = 0; c < C; c++) y[n * C + c] = w[c] * x[n * C + c] * r;
}

__global__ void rmsnorm_backward(int N, int C, float *dx, float *dw, const float *dy, const float *x,
                                 const float *w) {
    int n = thread_number();
    if (n >= N) return;
    float r = inverse_rms(x + n * C, C), mean = 0;
    for (int c = 0; c < C; c++) mean += w[c] * dy[n * C + c] * x[n * C + c] / C;
    for (int c = 0; c < C; c++) {
        atomicAdd(&dw[c], dy[n * C + c] * x[n * C + c] * r);
        dx[n * C + c] += r * w[c] * dy[n * C + c] - x[n * C + c] * r * r * r * mean;
    }
}

// ==========================================================================================================
// 4. Linear: y [N, out] = x [N, in] times the transpose of w [out, in]

// A thread for each number of y.
__global__ void linear_forward(int N, int in, int out, float *y, const float *x, const float *w) {
    int n = thread_number() / out, j = thread_number() % out;
    if (n < N) y[n * out + j] = dot(x + n * in, w + j * in, in);
}

// A thread for each number of dx. Every token adds to all of dw.
__global__ void linear_backward(int N, int in, int out, float *dx, float *dw, const float *dy, const float *x,
                                const float *w) {
    int n = thread_number() / in, i = thread_number() % in;
    if (n >= N) return;
    for (int j = 0; j < out; j++) {
        dx[n * in + i] += dy[n * out + j] * w[j * in + i];
        atomicAdd(&dw[j * in + i], dy[n * out + j] * x[n * in + i]);
    }
}

// ==========================================================================================================
// 5. RoPE, with a thread for each pair. A token's query and key have C pairs between them.

// `direction` is 1 in the forward pass, and -1 in the backward pass.
__global__ void rope(int N, int T, int C, int H, float *qkv, int direction) {
    int n = thread_number() / C, pair = thread_number() % C, D = C / H, half = D / 2, i = pair % half;
    if (n >= N) return;
    float angle = direction * (n % T) * powf(10000, -(float)i / half);
    float *head = qkv + n * 3 * C + pair / half * D, a = head[i], b = head[half + i];
    head[i] = a * cosf(angle) - b * sinf(angle);
    head[half + i] = b * cosf(angle) + a * sinf(angle);
}

// ==========================================================================================================
// 6. Attention, with a thread for each head of each token. qkv is [N, 3 C], and the weights are [N, H, T].
//
//     s[i] = query . key[i] / sqrt(D)        p = softmax(s)        y = the sum over i of p[i] value[i]

__global__ void attention_forward(int N, int T, int C, int H, float *y, float *weights, const float *qkv) {
    int n = thread_number() / H, h = thread_number() % H, t = n % T, D = C / H, row = 3 * C;
    if (n >= N) return;
    int q = n * row + h * D, k = q - t * row + C, v = k + C;  // its query; its sequence's first key and value
    float *p = weights + (n * H + h) * T;
    for (int i = 0; i <= t; i++) p[i] = dot(qkv + q, qkv + k + i * row, D) / sqrtf(D);
    softmax(p, p, t + 1);
    for (int c = 0; c < D; c++) {
        float total = 0;
        for (int i = 0; i <= t; i++) total += p[i] * qkv[v + i * row + c];
        y[n * C + h * D + c] = total;
    }
}

// Every later token adds to the gradients of a key and a value, which is why add_scaled is atomic.
__global__ void attention_backward(int N, int T, int C, int H, float *dqkv, float *dweights, const float *dy,
                                   const float *weights, const float *qkv) {
    int n = thread_number() / H, h = thread_number() % H, t = n % T, D = C / H, row = 3 * C;
    if (n >= N) return;
    int q = n * row + h * D, k = q - t * row + C, v = k + C;
    const float *p = weights + (n * H + h) * T;
    float *dp = dweights + (n * H + h) * T;
    for (int i = 0; i <= t; i++) {
        dp[i] = dot(dy + n * C + h * D, qkv + v + i * row, D);
        add_scaled(dqkv + v + i * row, p[i], dy + n * C + h * D, D);
    }
    float mean_dp = dot(p, dp, t + 1);
    for (int i = 0; i <= t; i++) {
        float ds = p[i] * (dp[i] - mean_dp);  // the softmax's backward pass
        add_scaled(dqkv + q, ds / sqrtf(D), qkv + k + i * row, D);
        add_scaled(dqkv + k + i * row, ds / sqrtf(D), qkv + q, D);
    }
}

// ==========================================================================================================
// 7. The router, with a thread for each token. picks is [N, k], and logits, scores and gates are [N, E].
//
//     scores = softmax(logits)        gates = the softmax of the k largest logits, and 0 for the others
//     aux = E share . importance      where an expert's importance is its mean score
//     z   = mean(lse^2)

constexpr float AUX_WEIGHT = 0.01f, Z_WEIGHT = 0.001f;

__global__ void router_forward(int N, int E, int k, int *picks, float *gates, float *scores, float *lse,
                               const float *logits) {
    int n = thread_number();
    if (n >= N) return;
    const float *mine = logits + n * E;
    lse[n] = softmax(scores + n * E, mine, E);
    for (int e = 0; e < E; e++) {
        int ahead = 0;  // how many experts beat this one. A tie goes to the lower number
        for (int i = 0; i < E; i++) ahead += mine[i] > mine[e] || (mine[i] == mine[e] && i < e);
        if (ahead < k) picks[n * k + ahead] = e;
        gates[n * E + e] = ahead < k ? mine[e] : -INFINITY;
    }
    softmax(gates + n * E, gates + n * E, E);
}

// No thread can finish the aux loss, since none knows when the others have added their parts. Only the end of
// a kernel says that.
__global__ void router_losses(int N, int E, int k, float *z, float *share, float *importance,
                              const int *picks, const float *scores, const float *lse) {
    int n = thread_number();
    if (n >= N) return;
    for (int i = 0; i < k; i++) atomicAdd(&share[picks[n * k + i]], 1.0f / (N * k));
    add_scaled(importance, 1.0f / N, scores + n * E, E);
    atomicAdd(z, lse[n] * lse[n] / N);
}

// The three terms are from the gates, the aux loss and the z-loss. The first two come through a softmax.
__global__ void router_backward(int N, int E, float *dlogits, const float *dgates, const float *gates,
                                const float *scores, const float *lse, const float *share) {
    int n = thread_number();
    if (n >= N) return;
    float mean_dgate = dot(gates + n * E, dgates + n * E, E), mean_share = dot(scores + n * E, share, E);
    for (int e = 0; e < E; e++) {
        dlogits[n * E + e] = gates[n * E + e] * (dgates[n * E + e] - mean_dgate) +
                             AUX_WEIGHT * E / N * scores[n * E + e] * (share[e] - mean_share) +
                             Z_WEIGHT * 2 * lse[n] / N * scores[n * E + e];
    }
}

// ==========================================================================================================
// 8. The experts, for all P = N k picks at once. Pick p is token p / k's, and goes to expert picks[p].
//
//     pre = up . x        h = swiglu(pre)        y = down . h        moe(x) = the sum over the picks of gate
//     y
//
// Both products are a linear layer in which each row has its own expert's matrix, from w [E, out, in]. That
// is called a grouped GEMM. `k` picks share each row of its x: a token's picks for up, but only 1 for down.

// A thread for each number of y.
__global__ void grouped_gemm(int P, int k, int in, int out, float *y, const float *x, const float *w,
                             const int *picks) {
    int p = thread_number() / out, j = thread_number() % out;
    if (p < P) y[p * out + j] = dot(x + p / k * in, w + (picks[p] * out + j) * in, in);
}

// In these two, a thread takes one number of one pick's x.
__global__ void grouped_gemm_dx(int P, int k, int in, int out, float *dx, const float *dy, const float *w,
                                const int *picks) {
    int p = thread_number() / in, i = thread_number() % in;
    if (p >= P) return;
    float total = 0;
    for (int j = 0; j < out; j++) total += dy[p * out + j] * w[(picks[p] * out + j) * in + i];
    atomicAdd(&dx[p / k * in + i], total);
}

__global__ void grouped_gemm_dw(int P, int k, int in, int out, float *dw, const float *dy, const float *x,
                                const int *picks) {
    int p = thread_number() / in, i = thread_number() % in;
    if (p >= P) return;
    for (int j = 0; j < out; j++)
        atomicAdd(&dw[(picks[p] * out + j) * in + i], dy[p * out + j] * x[p / k * in + i]);
}

__device__ float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

// h = a sigmoid(a) b, where a and b are the two halves of pre [P, 2 F]. A thread for each number of h.
__global__ void swiglu_forward(int P, int F, float *h, const float *pre) {
    int p = thread_number() / F, f = thread_number() % F;
    if (p >= P) return;
    float a = pre[p * 2 * F + f], b = pre[p * 2 * F + F + f];
    h[p * F + f] = a * sigmoid(a) * b;
}

__global__ void swiglu_backward(int P, int F, float *dpre, const float *dh, const float *pre) {
    int p = thread_number() / F, f = thread_number() % F;
    if (p >= P) return;
    float a = pre[p * 2 * F + f], b = pre[p * 2 * F + F + f], s = sigmoid(a);
    dpre[p * 2 * F + f] = dh[p * F + f] * (s + a * s * (1 - s)) * b;
    dpre[p * 2 * F + F + f] = dh[p * F + f] * a * s;
}

// A thread for each number of out [N, C].
__global__ void combine_forward(int N, int E, int k, int C, float *out, const float *y, const float *gates,
                                const int *picks) {
    int n = thread_number() / C, c = thread_number() % C;
    if (n >= N) return;
    float total = 0;
    for (int p = n * k; p < (n + 1) * k; p++) total += gates[n * E + picks[p]] * y[p * C + c];
    out[n * C + c] = total;
}

__global__ void combine_backward(int N, int E, int k, int C, float *dy, float *dgates, const float *dout,
                                 const float *y, const float *gates, const int *picks) {
    int n = thread_number() / C, c = thread_number() % C;
    if (n >= N) return;
    for (int p = n * k; p < (n + 1) * k; p++) {
        dy[p * C + c] = dout[n * C + c] * gates[n * E + picks[p]];
        atomicAdd(&dgates[n * E + picks[p]], dout[n * C + c] * y[p * C + c]);
    }
}

// ==========================================================================================================
// 9. Cross-entropy: p = softmax(logits), and loss = the mean of -log(p[target])

// A thread for each token.
__global__ void cross_entropy_forward(int N, int V, float *loss, float *p, const float *logits,
                                      const int *targets) {
    int n = thread_number();
    if (n < N) atomicAdd(loss, (softmax(p + n * V, logits + n * V, V) - logits[n * V + targets[n]]) / N);
}

// A thread for each logit.
__global__ void cross_entropy_backward(int N, int V, float *dlogits, const float *p, const int *targets) {
    int n = thread_number() / V, v = thread_number() % V;
    if (n < N) dlogits[n * V + v] = (p[n * V + v] - (v == targets[n] ? 1 : 0)) / N;
}

#ifndef KERNELS_ONLY  // which is how the ladders in dev/cuda/ include this file

// ==========================================================================================================
// 10. The model. Its gradients go in a second copy of each struct: dw for the weights w, and d for a.

enum { L = 2, C = 32, H = 2, E = 8, K = 2, F = 32, V = 256 };  // L layers, and K is k
enum { B = 4, T = 64, N = B * T };                             // a batch is B sequences

typedef struct {
    float embed[V * C], head[V * C];
    float qkv[L][3 * C * C], attn_out[L][C * C];
    float router[L][E * C], up[L][E * 2 * F * C], down[L][E * C * F];
    float attn_norm[L][C], ffn_norm[L][C], norm[C];
} Weights;

// The weights also serve as one long array, in which the matrices come before the norms.
enum { WEIGHTS = sizeof(Weights) / sizeof(float), FIRST_NORM = offsetof(Weights, attn_norm) / sizeof(float) };

typedef struct {
    int tokens[N], targets[N];
    float x[L + 1][N * C];  // the residual stream, before each layer and after the last
    float attn_in[L][N * C], qkv[L][N * 3 * C], p[L][N * H * T], attention[L][N * C];
    float middle[L][N * C];  // the residual stream, between a layer's attention and its MoE
    float ffn_in[L][N * C], router_logits[L][N * E], scores[L][N * E], lse[L][N], gates[L][N * E];
    int picks[L][N * K];
    float pre[L][N * K * 2 * F], h[L][N * K * F], y[L][N * K * C];
    float normed[N * C], logits[N * V], next[N * V];  // `next` is each byte's probability of coming next
    struct {
        float loss, share[L][E], importance[L][E], z[L], gradient_squares;
    } sums;  // which threads add to, from zero
} Activations;

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void check(cudaError_t error) {
    if (error != cudaSuccess) fail("CUDA", cudaGetErrorString(error));
}

// A launch only queues a kernel. The CPU must wait for the queue to empty before it touches the memory.
static void wait_for_gpu() {
    check(cudaGetLastError());
    check(cudaDeviceSynchronize());
}

// Zeroed memory that both processors can use. CUDA moves its pages to whichever one touches them.
static void *allocate_managed(size_t bytes) {
    void *memory;
    check(cudaMallocManaged(&memory, bytes));
    memset(memory, 0, bytes);
    return memory;
}

// kernel<<<blocks, threads>>>(...) launches that many blocks of that many threads. This asks for enough.
#define THREADS(count) ((count) + 127) / 128, 128

// ==========================================================================================================
// 11. Forward, for the first n tokens: all N in training, and fewer in sampling.

// middle = x + attention(rmsnorm(x))
static void self_attention_forward(Activations *a, const Weights *w, int l, int n) {
    rmsnorm_forward<<<THREADS(n)>>>(n, C, a->attn_in[l], a->x[l], w->attn_norm[l]);
    linear_forward<<<THREADS(n * 3 * C)>>>(n, C, 3 * C, a->qkv[l], a->attn_in[l], w->qkv[l]);
    rope<<<THREADS(n * C)>>>(n, T, C, H, a->qkv[l], 1);
    attention_forward<<<THREADS(n * H)>>>(n, T, C, H, a->attention[l], a->p[l], a->qkv[l]);
    linear_forward<<<THREADS(n * C)>>>(n, C, C, a->middle[l], a->attention[l], w->attn_out[l]);
    residual<<<THREADS(n * C)>>>(n * C, a->middle[l], a->x[l]);
}

// the next layer's x = middle + moe(rmsnorm(middle))
static void moe_forward(Activations *a, const Weights *w, int l, int n) {
    int P = n * K, *picks = a->picks[l];
    rmsnorm_forward<<<THREADS(n)>>>(n, C, a->ffn_in[l], a->middle[l], w->ffn_norm[l]);
    linear_forward<<<THREADS(n * E)>>>(n, C, E, a->router_logits[l], a->ffn_in[l], w->router[l]);
    router_forward<<<THREADS(n)>>>(n, E, K, picks, a->gates[l], a->scores[l], a->lse[l], a->router_logits[l]);
    router_losses<<<THREADS(n)>>>(n, E, K, &a->sums.z[l], a->sums.share[l], a->sums.importance[l], picks,
                                  a->scores[l], a->lse[l]);
    grouped_gemm<<<THREADS(P * 2 * F)>>>(P, K, C, 2 * F, a->pre[l], a->ffn_in[l], w->up[l], picks);
    swiglu_forward<<<THREADS(P * F)>>>(P, F, a->h[l], a->pre[l]);
    grouped_gemm<<<THREADS(P * C)>>>(P, 1, F, C, a->y[l], a->h[l], w->down[l], picks);
    combine_forward<<<THREADS(n * C)>>>(n, E, K, C, a->x[l + 1], a->y[l], a->gates[l], picks);
    residual<<<THREADS(n * C)>>>(n * C, a->x[l + 1], a->middle[l]);
}

static void model_forward(Activations *a, const Weights *w, int n = N) {
    check(cudaMemset(&a->sums, 0, sizeof a->sums));
    embed_forward<<<THREADS(n * C)>>>(n, C, a->x[0], w->embed, a->tokens);
    for (int l = 0; l < L; l++) {
        self_attention_forward(a, w, l, n);
        moe_forward(a, w, l, n);
    }
    rmsnorm_forward<<<THREADS(n)>>>(n, C, a->normed, a->x[L], w->norm);
    linear_forward<<<THREADS(n * V)>>>(n, C, V, a->logits, a->normed, w->head);
    cross_entropy_forward<<<THREADS(n)>>>(n, V, &a->sums.loss, a->next, a->logits, a->targets);
}

// ==========================================================================================================
// 12. Backward is the same calls, from the last to the first.

static void moe_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w, int l) {
    const int P = N * K, *picks = a->picks[l];
    residual<<<THREADS(N * C)>>>(N * C, d->middle[l], d->x[l + 1]);
    combine_backward<<<THREADS(N * C)>>>(N, E, K, C, d->y[l], d->gates[l], d->x[l + 1], a->y[l], a->gates[l],
                                         picks);
    grouped_gemm_dx<<<THREADS(P * F)>>>(P, 1, F, C, d->h[l], d->y[l], w->down[l], picks);
    grouped_gemm_dw<<<THREADS(P * F)>>>(P, 1, F, C, dw->down[l], d->y[l], a->h[l], picks);
    swiglu_backward<<<THREADS(P * F)>>>(P, F, d->pre[l], d->h[l], a->pre[l]);
    grouped_gemm_dx<<<THREADS(P * C)>>>(P, K, C, 2 * F, d->ffn_in[l], d->pre[l], w->up[l], picks);
    grouped_gemm_dw<<<THREADS(P * C)>>>(P, K, C, 2 * F, dw->up[l], d->pre[l], a->ffn_in[l], picks);
    router_backward<<<THREADS(N)>>>(N, E, d->router_logits[l], d->gates[l], a->gates[l], a->scores[l],
                                    a->lse[l], a->sums.share[l]);
    linear_backward<<<THREADS(N * C)>>>(N, C, E, d->ffn_in[l], dw->router[l], d->router_logits[l],
                                        a->ffn_in[l], w->router[l]);
    rmsnorm_backward<<<THREADS(N)>>>(N, C, d->middle[l], dw->ffn_norm[l], d->ffn_in[l], a->middle[l],
                                     w->ffn_norm[l]);
}

static void self_attention_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w,
                                    int l) {
    residual<<<THREADS(N * C)>>>(N * C, d->x[l], d->middle[l]);
    linear_backward<<<THREADS(N * C)>>>(N, C, C, d->attention[l], dw->attn_out[l], d->middle[l],
                                        a->attention[l], w->attn_out[l]);
    attention_backward<<<THREADS(N * H)>>>(N, T, C, H, d->qkv[l], d->p[l], d->attention[l], a->p[l],
                                           a->qkv[l]);
    rope<<<THREADS(N * C)>>>(N, T, C, H, d->qkv[l], -1);
    linear_backward<<<THREADS(N * C)>>>(N, C, 3 * C, d->attn_in[l], dw->qkv[l], d->qkv[l], a->attn_in[l],
                                        w->qkv[l]);
    rmsnorm_backward<<<THREADS(N)>>>(N, C, d->x[l], dw->attn_norm[l], d->attn_in[l], a->x[l],
                                     w->attn_norm[l]);
}

static void model_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w) {
    check(cudaMemset(d, 0, sizeof *d));
    check(cudaMemset(dw, 0, sizeof *dw));
    cross_entropy_backward<<<THREADS(N * V)>>>(N, V, d->logits, a->next, a->targets);
    linear_backward<<<THREADS(N * C)>>>(N, C, V, d->normed, dw->head, d->logits, a->normed, w->head);
    rmsnorm_backward<<<THREADS(N)>>>(N, C, d->x[L], dw->norm, d->normed, a->x[L], w->norm);
    for (int l = L - 1; l >= 0; l--) {
        moe_backward(d, dw, a, w, l);
        self_attention_backward(d, dw, a, w, l);
    }
    embed_backward<<<THREADS(N * C)>>>(N, C, dw->embed, d->x[0], a->tokens);
}

// ==========================================================================================================
// 13. AdamW, with a thread for each weight. Clipping needs the whole gradient's length first.

__global__ void sum_squares(float *total, const float *dw) {
    int i = thread_number();
    if (i < WEIGHTS) atomicAdd(total, dw[i] * dw[i]);
}

__global__ void adamw(float *w, float *m, float *v, const float *dw, const float *squares, int step,
                      float lr) {
    const float beta1 = 0.9f, beta2 = 0.95f, weight_decay = 0.1f;
    int i = thread_number();
    if (i >= WEIGHTS) return;
    float g = dw[i] * fminf(1, 1 / sqrtf(*squares));
    m[i] = beta1 * m[i] + (1 - beta1) * g;
    v[i] = beta2 * v[i] + (1 - beta2) * g * g;
    float m_hat = m[i] / (1 - powf(beta1, step)), v_hat = v[i] / (1 - powf(beta2, step));
    if (i < FIRST_NORM) w[i] -= lr * weight_decay * w[i];
    w[i] -= lr * m_hat / (sqrtf(v_hat) + 1e-8f);
}

static void model_update(Weights *w, Weights *m, Weights *v, const Weights *dw, float *squares, int step,
                         float lr) {
    sum_squares<<<THREADS(WEIGHTS)>>>(squares, (float *)dw);
    adamw<<<THREADS(WEIGHTS)>>>((float *)w, (float *)m, (float *)v, (float *)dw, squares, step, lr);
}

// ==========================================================================================================
// 14. Training and sampling, which the CPU drives

// In [0, 1). Unlike rand(), this gives the same numbers on every system.
static double random_uniform() {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (double)(state >> 11) * 0x1p-53;
}

// B stretches of the text, from random places. A token's target is the byte after it.
static void draw_batch(Activations *a, const uint8_t *text, size_t size) {
    for (int n = 0, place = 0; n < N; n++, place++) {
        if (n % T == 0) place = (int)(random_uniform() * (size - T));
        a->tokens[n] = text[place];
        a->targets[n] = text[place + 1];
    }
}

static void print_loads(const Activations *a) {
    printf("\nThe experts' loads in the last batch:\n");
    for (int l = 0; l < L; l++) {
        printf("layer %d ", l);
        for (int e = 0; e < E; e++) printf(" %3.0f%%", 100 * a->sums.share[l][e]);
        printf("   aux %.2f  z %.2f\n", E * dot(a->sums.share[l], a->sums.importance[l], E), a->sums.z[l]);
    }
}

// Draws one sequence, a byte at a time. For each byte, the model runs again on all of those before it.
static void print_sample(Activations *a, const Weights *w, const uint8_t *text, size_t size) {
    printf("\nA sample:\n");
    for (int n = 0, byte = '\n'; n < T; n++) {
        a->tokens[n] = byte;
        model_forward(a, w, n + 1);
        wait_for_gpu();
        double left = random_uniform();
        for (byte = 0; byte < V - 1 && left >= a->next[n * V + byte]; byte++) left -= a->next[n * V + byte];
        int garbled = !memchr(text, byte, size) || (byte < ' ' && !isspace(byte));
        putchar(garbled ? '?' : byte);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    char *rest = (char *)"";
    long steps = argc == 3 ? strtol(argv[2], &rest, 10) : 2000;
    if (argc < 2 || argc > 3 || *rest || steps < 1 || steps > 1e9) fail("usage", "plain TEXT [STEPS]");
    static uint8_t text[64 << 20];  // of a longer text, only the first 64 MiB are read
    FILE *file = fopen(argv[1], "rb");
    size_t size = file ? fread(text, 1, sizeof text, file) : 0;
    if (!file || ferror(file) || fclose(file)) fail(argv[1], strerror(errno));
    if (size <= T) fail(argv[1], "the text is too short for one sequence");
    printf("%d weights learn from %zu bytes\n", WEIGHTS, size);

    Weights *w = (Weights *)allocate_managed(4 * sizeof(Weights)), *dw = w + 1, *m = w + 2, *v = w + 3;
    Activations *a = (Activations *)allocate_managed(2 * sizeof(Activations)), *d = a + 1;
    for (int i = 0; i < WEIGHTS; i++) ((float *)w)[i] = i < FIRST_NORM ? 0.3 * (random_uniform() - 0.5) : 1;
    for (int step = 1; step <= steps; step++) {
        float lr = 0.006f * fminf(1, step / 20.0f) * (steps - step + 1) / steps;  // a warm-up, then a decay
        draw_batch(a, text, size);
        model_forward(a, w);
        model_backward(d, dw, a, w);
        model_update(w, m, v, dw, &a->sums.gradient_squares, step, lr);
        wait_for_gpu();
        if (step == 1 || 20L * step % steps < 20) printf("step %d loss %.4f\n", step, a->sums.loss);
    }
    print_loads(a);
    print_sample(a, w, text, size);
    return 0;
}

#endif
