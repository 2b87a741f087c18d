// A Mixture-of-Experts (MoE) transformer in plain loops. It learns to predict the next byte of a text:
//
//     cc -O3 dev/plain.c -lm && ./a.out my.txt [STEPS]
//
// Each byte is a token, and becomes a vector x. The model is Mixtral's, and this is all of it:
//
//     x = embed[token]
//     each layer:   x += attention(rmsnorm(x))
//                   x += moe(rmsnorm(x))
//     logits = head . rmsnorm(x)          a number for each byte: the higher, the likelier it comes next
//
// An ordinary transformer has one feed-forward network in the place of moe. An MoE has E of them, the
// experts, and a router that picks k for each token. So it has the weights of E, and does the work of k.
//
// Sections 2 to 9 are the ops, and 11 puts them together. An op takes its sizes, its outputs and then its
// inputs. dx is the gradient of x: how fast the loss rises with each number in x. An op's backward pass is
// given its outputs' gradients, and adds to its inputs'. Most need only this case of the chain rule:
//
//     if   y += a * b   then   da += dy * b   and   db += dy * a
//
// Sizes:   N tokens in a batch, in sequences of T   C numbers in a token's vector   V different tokens
//          E experts, and k picks for each token    F hidden units in an expert     H heads of attention
//
// dev/plain.cu is this program on a GPU. train_moe.c is the fast one, with the same sections and names.

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ==========================================================================================================
// 1. Vectors

static float dot(const float *a, const float *b, int count) {
    float total = 0;
    for (int i = 0; i < count; i++) total += a[i] * b[i];
    return total;
}

static void add_scaled(float *y, float scale, const float *x, int count) {
    for (int i = 0; i < count; i++) y[i] += scale * x[i];
}

// Turns any numbers into probabilities: p = exp(logits) / sum(exp(logits)). Returns the log of that sum,
// called lse. Taking the largest logit from them all changes no p, and keeps exp from overflowing.
static float softmax(float *p, const float *logits, int count) {
    float largest = -INFINITY, total = 0;
    for (int i = 0; i < count; i++) largest = fmaxf(largest, logits[i]);
    for (int i = 0; i < count; i++) p[i] = expf(logits[i] - largest);
    for (int i = 0; i < count; i++) total += p[i];
    for (int i = 0; i < count; i++) p[i] /= total;
    return largest + logf(total);
}

// Raising one logit raises its own p at the expense of all the others, so dlogit = p (dp - sum(p dp)).
static void softmax_backward(float *dlogits, const float *dp, const float *p, int count) {
    float mean_dp = dot(p, dp, count);
    for (int i = 0; i < count; i++) dlogits[i] += p[i] * (dp[i] - mean_dp);
}

// ==========================================================================================================
// 2. The embedding gives each token a learnt vector. That starts the residual stream, which layers add to.

static void embed_forward(int C, float x[C], const float embed[][C], int token) {
    for (int c = 0; c < C; c++) x[c] = embed[token][c];
}

static void embed_backward(int C, float dembed[][C], const float dx[C], int token) {
    for (int c = 0; c < C; c++) dembed[token][c] += dx[c];
}

// ==========================================================================================================
// 3. RMSNorm rescales a token's vector, so that a layer's input keeps its size as the stream grows.
//
//     forward:    y = w * x * r,  where r = 1 / sqrt(mean(x^2) + eps)
//     backward:   dx = r * w * dy - x * r^3 * mean(w * dy * x),  whose second term is what x does through r

static float inverse_rms(const float *x, int C) {
    return 1 / sqrtf(dot(x, x, C) / C + 1e-5f);
}

static void rmsnorm_forward(int C, float y[C], const float x[C], const float w[C]) {
    float r = inverse_rms(x, C);
    for (int c = 0; c < C; c++) y[c] = w[c] * x[c] * r;
}

static void rmsnorm_backward(int C, float dx[C], float dw[C], const float dy[C], const float x[C],
                             const float w[C]) {
    float r = inverse_rms(x, C), mean = 0;
    for (int c = 0; c < C; c++) mean += w[c] * dy[c] * x[c] / C;
    for (int c = 0; c < C; c++) {
        dw[c] += dy[c] * x[c] * r;
        dx[c] += r * w[c] * dy[c] - x[c] * r * r * r * mean;
    }
}

// ==========================================================================================================
// 4. A linear layer multiplies a token's vector by a matrix. Most of the arithmetic is here.

static void linear_forward(int in, int out, float y[out], const float x[in], const float w[out][in]) {
    for (int j = 0; j < out; j++) y[j] = dot(x, w[j], in);
}

static void linear_backward(int in, int out, float dx[in], float dw[out][in], const float dy[out],
                            const float x[in], const float w[out][in]) {
    for (int j = 0; j < out; j++) {
        add_scaled(dx, dy[j], w[j], in);
        add_scaled(dw[j], dy[j], x, in);
    }
}

// ==========================================================================================================
// 5. RoPE tells attention where the tokens stand.
//
// A token's qkv is a query, a key and a value, of C numbers each. Each of those is cut into H heads of D.
// RoPE takes the query's and the key's numbers in pairs, and rotates each pair by an angle that grows with
// the token's position, t. The dot product of a query and a key then depends on how far apart they are.

// The backward pass rotates the gradients the other way, so it is this same function with -t.
static void rope(int C, int H, float qkv[3 * C], int t) {
    int D = C / H, half = D / 2;
    for (int i = 0; i < half; i++) {
        float angle = t * powf(10000, -(float)i / half), cosine = cosf(angle), sine = sinf(angle);
        for (int h = 0; h < 2 * H; h++) {  // the query's heads, and then the key's
            float *head = &qkv[h * D], a = head[i], b = head[half + i];
            head[i] = a * cosine - b * sine;
            head[half + i] = b * cosine + a * sine;
        }
    }
}

// ==========================================================================================================
// 6. Attention is the only place where tokens exchange information.
//
// In each head, the token at position t takes a weighted mean of the values at positions 0 to t. It may not
// look further, where the answer is. The weights, p, say how well its query matches each key:
//
//     s[i] = query . key[i] / sqrt(D)        p = softmax(s)        y = the sum over i of p[i] value[i]

static void attention_forward(int T, int C, int H, float y[C], float p[H][T], const float qkv[T][3 * C],
                              int t) {
    int D = C / H;
    memset(y, 0, C * sizeof(float));
    for (int h = 0; h < H; h++) {
        int q = h * D, k = C + q, v = 2 * C + q;  // where this head's query, key and value start
        float s[T];
        for (int i = 0; i <= t; i++) s[i] = dot(&qkv[t][q], &qkv[i][k], D) / sqrtf(D);
        softmax(p[h], s, t + 1);
        for (int i = 0; i <= t; i++) add_scaled(&y[q], p[h][i], &qkv[i][v], D);
    }
}

static void attention_backward(int T, int C, int H, float dqkv[T][3 * C], const float dy[C],
                               const float p[H][T], const float qkv[T][3 * C], int t) {
    int D = C / H;
    for (int h = 0; h < H; h++) {
        int q = h * D, k = C + q, v = 2 * C + q;
        float dp[T], ds[T];
        memset(ds, 0, sizeof ds);
        for (int i = 0; i <= t; i++) {  // back through y += p[i] value[i]
            dp[i] = dot(&dy[q], &qkv[i][v], D);
            add_scaled(&dqkv[i][v], p[h][i], &dy[q], D);
        }
        softmax_backward(ds, dp, p[h], t + 1);
        for (int i = 0; i <= t; i++) {  // back through s[i] = query . key[i] / sqrt(D)
            add_scaled(&dqkv[t][q], ds[i] / sqrtf(D), &qkv[i][k], D);
            add_scaled(&dqkv[i][k], ds[i] / sqrtf(D), &qkv[t][q], D);
        }
    }
}

// ==========================================================================================================
// 7. The router picks a token's experts, and gives each pick a weight, called its gate.
//
// A linear layer has given the token a logit for each expert. With E = 3 and k = 2, say:
//
//     logits    1      0.5    -1
//     scores    0.574  0.348  0.078      their softmax
//     picks     expert 0, expert 1       the k best
//     gates     0.622  0.378  0          the picked scores, made to add up to 1: the picked logits' softmax

static void router_forward(int E, int k, int picks[k], float gates[E], float scores[E], float *lse,
                           const float logits[E]) {
    *lse = softmax(scores, logits, E);
    float picked_logits[E];
    for (int e = 0; e < E; e++) {
        int ahead = 0;  // how many experts beat this one. A tie goes to the lower number
        for (int i = 0; i < E; i++) ahead += logits[i] > logits[e] || (logits[i] == logits[e] && i < e);
        if (ahead < k) picks[ahead] = e;
        picked_logits[e] = ahead < k ? logits[e] : -INFINITY;
    }
    softmax(gates, picked_logits, E);
}

// An expert that gets more tokens learns faster, and so earns still more, until the others lie idle. Two more
// losses, taken over the whole batch, keep a router healthy. The auxiliary loss rises with an uneven load,
// from 1 for an even one. The z-loss keeps the logits small.
//
//     aux = E mean(share . scores)        where an expert's share is its fraction of all the picks
//     z   = mean(lse^2)
//
// Training lowers the cross-entropy of section 9, plus each layer's AUX_WEIGHT aux + Z_WEIGHT z.
static const float AUX_WEIGHT = 0.01f, Z_WEIGHT = 0.001f;

static void router_losses(int N, int E, int k, float *aux, float *z, float share[E], const int picks[N][k],
                          const float scores[N][E], const float lse[N]) {
    memset(share, 0, E * sizeof(float));
    for (int n = 0; n < N; n++) {
        for (int i = 0; i < k; i++) share[picks[n][i]] += 1.0f / (N * k);
    }
    *aux = 0;
    for (int n = 0; n < N; n++) *aux += E * dot(share, scores[n], E) / N;
    *z = dot(lse, lse, N) / N;
}

// Picking has no gradient, and neither has a share, which only counts picks. The logits learn in three ways.
static void router_backward(int N, int E, float dlogits[E], const float dgates[E], const float gates[E],
                            const float scores[E], float lse, const float share[E]) {
    // 1. Through the gates. If more of an expert's output would have lowered the loss, its logit goes up.
    softmax_backward(dlogits, dgates, gates, E);
    // 2. From the aux loss, which moves score away from the busy experts.
    float dscores[E];
    for (int e = 0; e < E; e++) dscores[e] = AUX_WEIGHT * E * share[e] / N;
    softmax_backward(dlogits, dscores, scores, E);
    // 3. From the z-loss. The slope of lse in each logit is that logit's score.
    add_scaled(dlogits, Z_WEIGHT * 2 * lse / N, scores, E);
}

// ==========================================================================================================
// 8. An expert is a small feed-forward network: y = down . swiglu(up . x). The experts hold most weights.

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

// h = silu(a) * b, where silu(a) = a * sigmoid(a), and a and b are the halves of pre, the pre-activation.
static void swiglu_forward(int F, float h[F], const float pre[2 * F]) {
    for (int f = 0; f < F; f++) h[f] = pre[f] * sigmoid(pre[f]) * pre[F + f];
}

static void swiglu_backward(int F, float dpre[2 * F], const float dh[F], const float pre[2 * F]) {
    for (int f = 0; f < F; f++) {
        float a = pre[f], b = pre[F + f], s = sigmoid(a), silu_slope = s + a * s * (1 - s);
        dpre[f] += dh[f] * silu_slope * b;
        dpre[F + f] += dh[f] * a * s;
    }
}

static void expert_forward(int C, int F, float y[C], float h[F], float pre[2 * F], const float x[C],
                           const float up[2 * F][C], const float down[C][F]) {
    linear_forward(C, 2 * F, pre, x, up);
    swiglu_forward(F, h, pre);
    linear_forward(F, C, y, h, down);
}

static void expert_backward(int C, int F, float dx[C], float dup[2 * F][C], float ddown[C][F],
                            const float dy[C], const float h[F], const float pre[2 * F], const float x[C],
                            const float up[2 * F][C], const float down[C][F]) {
    float dh[F], dpre[2 * F];
    memset(dh, 0, sizeof dh);
    memset(dpre, 0, sizeof dpre);
    linear_backward(F, C, dh, ddown, dy, h, down);
    swiglu_backward(F, dpre, dh, pre);
    linear_backward(C, 2 * F, dx, dup, dpre, x, up);
}

// ==========================================================================================================
// 9. The loss is the mean cross-entropy: minus the log of the probability given to the real next token.

static float cross_entropy_forward(int N, int V, float p[V], const float logits[V], int target) {
    return (softmax(p, logits, V) - logits[target]) / N;  // -log(p[target]) = lse - logits[target]
}

static void cross_entropy_backward(int N, int V, float dlogits[V], const float p[V], int target) {
    for (int v = 0; v < V; v++) dlogits[v] += (p[v] - (v == target ? 1 : 0)) / N;
}

// ==========================================================================================================
// 10. The model. Its gradients go in a second copy of each struct: dw for the weights w, and d for a.

enum { L = 2, C = 32, H = 2, E = 8, K = 2, F = 32, V = 256 };  // L layers, and K is k
enum { B = 4, T = 64, N = B * T };                             // a batch is B sequences

typedef struct {
    float embed[V][C], head[V][C];
    float qkv[L][3 * C][C], attn_out[L][C][C];
    float router[L][E][C], up[L][E][2 * F][C], down[L][E][C][F];
    float attn_norm[L][C], ffn_norm[L][C], norm[C];
} Weights;

// The weights also serve as one long array, in which the matrices come before the norms.
enum { WEIGHTS = sizeof(Weights) / sizeof(float), FIRST_NORM = offsetof(Weights, attn_norm) / sizeof(float) };

// What the forward pass computes, in order. The backward pass reads it again.
typedef struct {
    int tokens[N], targets[N];
    float x[L + 1][N][C];  // the residual stream, before each layer and after the last
    float attn_in[L][N][C], qkv[L][N][3 * C], p[L][N][H][T], attention[L][N][C];
    float middle[L][N][C];  // the residual stream, between a layer's attention and its MoE
    float ffn_in[L][N][C], router_logits[L][N][E], scores[L][N][E], lse[L][N], gates[L][N][E];
    int picks[L][N][K];
    float pre[L][N][K][2 * F], h[L][N][K][F], y[L][N][K][C];
    float normed[N][C], logits[N][V], next[N][V];  // `next` is each byte's probability of coming next
    float loss, share[L][E], aux[L], z[L];
} Activations;

// ==========================================================================================================
// 11. Forward. Token n stands at position n % T of its sequence.

// middle = x + attention(rmsnorm(x))
static void self_attention_forward(Activations *a, const Weights *w, int l, int n) {
    int t = n % T;
    rmsnorm_forward(C, a->attn_in[l][n], a->x[l][n], w->attn_norm[l]);
    linear_forward(C, 3 * C, a->qkv[l][n], a->attn_in[l][n], w->qkv[l]);
    rope(C, H, a->qkv[l][n], t);
    attention_forward(T, C, H, a->attention[l][n], a->p[l][n], &a->qkv[l][n - t], t);
    linear_forward(C, C, a->middle[l][n], a->attention[l][n], w->attn_out[l]);
    add_scaled(a->middle[l][n], 1, a->x[l][n], C);
}

// the next layer's x = middle + the sum over the picks of gate * expert(rmsnorm(middle))
static void moe_forward(Activations *a, const Weights *w, int l, int n) {
    float *in = a->ffn_in[l][n], *out = a->x[l + 1][n], *logits = a->router_logits[l][n];
    rmsnorm_forward(C, in, a->middle[l][n], w->ffn_norm[l]);
    linear_forward(C, E, logits, in, w->router[l]);
    router_forward(E, K, a->picks[l][n], a->gates[l][n], a->scores[l][n], &a->lse[l][n], logits);
    memcpy(out, a->middle[l][n], C * sizeof(float));
    for (int i = 0; i < K; i++) {
        int e = a->picks[l][n][i];
        expert_forward(C, F, a->y[l][n][i], a->h[l][n][i], a->pre[l][n][i], in, w->up[l][e], w->down[l][e]);
        add_scaled(out, a->gates[l][n][e], a->y[l][n][i], C);  // this sum is called the combine
    }
}

// From a token to its logits. The tokens before it must have gone first, and left their keys and values.
static void token_forward(Activations *a, const Weights *w, int n) {
    embed_forward(C, a->x[0][n], w->embed, a->tokens[n]);
    for (int l = 0; l < L; l++) {
        self_attention_forward(a, w, l, n);
        moe_forward(a, w, l, n);
    }
    rmsnorm_forward(C, a->normed[n], a->x[L][n], w->norm);
    linear_forward(C, V, a->logits[n], a->normed[n], w->head);
}

static void model_forward(Activations *a, const Weights *w) {
    a->loss = 0;
    for (int n = 0; n < N; n++) {
        token_forward(a, w, n);
        a->loss += cross_entropy_forward(N, V, a->next[n], a->logits[n], a->targets[n]);
    }
    for (int l = 0; l < L; l++)
        router_losses(N, E, K, &a->aux[l], &a->z[l], a->share[l], a->picks[l], a->scores[l], a->lse[l]);
}

// ==========================================================================================================
// 12. Backward is the same calls, from the last to the first.

static void moe_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w, int l, int n) {
    float *din = d->ffn_in[l][n], *dout = d->x[l + 1][n], *dlogits = d->router_logits[l][n];
    for (int i = 0; i < K; i++) {
        int e = a->picks[l][n][i];  // so an expert learns only from the tokens that picked it
        d->gates[l][n][e] += dot(dout, a->y[l][n][i], C);
        add_scaled(d->y[l][n][i], a->gates[l][n][e], dout, C);
        expert_backward(C, F, din, dw->up[l][e], dw->down[l][e], d->y[l][n][i], a->h[l][n][i],
                        a->pre[l][n][i], a->ffn_in[l][n], w->up[l][e], w->down[l][e]);
    }
    add_scaled(d->middle[l][n], 1, dout, C);
    router_backward(N, E, dlogits, d->gates[l][n], a->gates[l][n], a->scores[l][n], a->lse[l][n],
                    a->share[l]);
    linear_backward(C, E, din, dw->router[l], dlogits, a->ffn_in[l][n], w->router[l]);
    rmsnorm_backward(C, d->middle[l][n], dw->ffn_norm[l], din, a->middle[l][n], w->ffn_norm[l]);
}

static void self_attention_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w,
                                    int l, int n) {
    int t = n % T;
    add_scaled(d->x[l][n], 1, d->middle[l][n], C);
    linear_backward(C, C, d->attention[l][n], dw->attn_out[l], d->middle[l][n], a->attention[l][n],
                    w->attn_out[l]);
    attention_backward(T, C, H, &d->qkv[l][n - t], d->attention[l][n], a->p[l][n], &a->qkv[l][n - t], t);
    rope(C, H, d->qkv[l][n], -t);
    linear_backward(C, 3 * C, d->attn_in[l][n], dw->qkv[l], d->qkv[l][n], a->attn_in[l][n], w->qkv[l]);
    rmsnorm_backward(C, d->x[l][n], dw->attn_norm[l], d->attn_in[l][n], a->x[l][n], w->attn_norm[l]);
}

// The tokens too go in reverse, since later ones add to the gradients of earlier ones' keys and values.
static void model_backward(Activations *d, Weights *dw, const Activations *a, const Weights *w) {
    memset(d, 0, sizeof *d);
    memset(dw, 0, sizeof *dw);
    for (int n = N - 1; n >= 0; n--) {
        cross_entropy_backward(N, V, d->logits[n], a->next[n], a->targets[n]);
        linear_backward(C, V, d->normed[n], dw->head, d->logits[n], a->normed[n], w->head);
        rmsnorm_backward(C, d->x[L][n], dw->norm, d->normed[n], a->x[L][n], w->norm);
        for (int l = L - 1; l >= 0; l--) {
            moe_backward(d, dw, a, w, l, n);
            self_attention_backward(d, dw, a, w, l, n);
        }
        embed_backward(C, dw->embed, d->x[0][n], a->tokens[n]);
    }
}

// ==========================================================================================================
// 13. AdamW moves each weight against m, a running mean of its gradient. Dividing by the root of v, a running
// mean of the gradient's square, makes all weights move about equally far.

static void adamw(float *w, float *m, float *v, const float *dw, int step, float lr) {
    const float beta1 = 0.9f, beta2 = 0.95f, weight_decay = 0.1f;
    // The gradient is clipped to a length of 1, so that one odd batch cannot undo the training.
    float clip_scale = fminf(1, 1 / sqrtf(dot(dw, dw, WEIGHTS)));
    // m and v start at zero, so at first they are too small, by these factors.
    float m_filled = 1 - powf(beta1, step), v_filled = 1 - powf(beta2, step);
    for (int i = 0; i < WEIGHTS; i++) {
        float g = dw[i] * clip_scale;
        m[i] = beta1 * m[i] + (1 - beta1) * g;
        v[i] = beta2 * v[i] + (1 - beta2) * g * g;
        float m_hat = m[i] / m_filled, v_hat = v[i] / v_filled;
        if (i < FIRST_NORM) w[i] -= lr * weight_decay * w[i];
        w[i] -= lr * m_hat / (sqrtf(v_hat) + 1e-8f);
    }
}

// ==========================================================================================================
// 14. Training and sampling

// In [0, 1). Unlike rand(), this gives the same numbers on every system.
static double random_uniform(void) {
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
        for (int e = 0; e < E; e++) printf(" %3.0f%%", 100 * a->share[l][e]);
        printf("   aux %.2f  z %.2f\n", a->aux[l], a->z[l]);
    }
}

// Draws each byte by the model's probabilities, and feeds it back in. That fills a batch, of B sequences.
static void print_sample(Activations *a, const Weights *w, const uint8_t *text, size_t size) {
    printf("\nA sample:\n");
    for (int n = 0, byte = '\n'; n < N; n++) {
        a->tokens[n] = byte;
        token_forward(a, w, n);
        softmax(a->next[n], a->logits[n], V);
        double left = random_uniform();
        for (byte = 0; byte < V - 1 && left >= a->next[n][byte]; byte++) left -= a->next[n][byte];
        int garbled = !memchr(text, byte, size) || (byte < ' ' && !isspace(byte));
        putchar(garbled ? '?' : byte);
    }
    putchar('\n');
}

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

int main(int argc, char **argv) {
    char *rest = "";
    long steps = argc == 3 ? strtol(argv[2], &rest, 10) : 2000;
    if (argc < 2 || argc > 3 || *rest || steps < 1 || steps > 1e9) fail("usage", "plain TEXT [STEPS]");
    static uint8_t text[64 << 20];  // of a longer text, only the first 64 MiB are read
    FILE *file = fopen(argv[1], "rb");
    size_t size = file ? fread(text, 1, sizeof text, file) : 0;
    if (!file || ferror(file) || fclose(file)) fail(argv[1], strerror(errno));
    if (size <= T) fail(argv[1], "the text is too short for one sequence");
    printf("%d weights learn from %zu bytes\n", WEIGHTS, size);

    static Weights w, dw, m, v;
    static Activations a, d;
    for (int i = 0; i < WEIGHTS; i++) ((float *)&w)[i] = i < FIRST_NORM ? 0.3 * (random_uniform() - 0.5) : 1;
    for (int step = 1; step <= steps; step++) {
        float lr = 0.006f * fminf(1, step / 20.0f) * (steps - step + 1) / steps;  // a warm-up, then a decay
        draw_batch(&a, text, size);
        model_forward(&a, &w);
        model_backward(&d, &dw, &a, &w);
        adamw((float *)&w, (float *)&m, (float *)&v, (float *)&dw, step, lr);
        if (step == 1 || 20L * step % steps < 20) printf("step %d loss %.4f\n", step, a.loss);  // 20 times
    }
    print_loads(&a);
    print_sample(&a, &w, text, size);
    return 0;
}
