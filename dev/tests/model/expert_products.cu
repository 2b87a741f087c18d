// The experts' six products, on each main loop that this card has, against the portable one with full stages.
// test_cuda.c holds that one to the CPU. A loss hardly moves for a wrong tile, so every number is compared,
// and so are those that no product should touch.
#define MOE_NO_MAIN
#include <string>

#include "dev/emu/tests/buffer.h"
#include "train_moe.cu"  // NOLINT(bugprone-suspicious-include): the products are its static functions

struct Case {
    const char *name;
    int type, C, F;
    std::vector<int> loads;
    Mode mode;
    bool routed;  // or else it is a shared expert, with no tokens to gather and no gates
};

// 448 is more stages than any ring has slots, and neither it nor 192 or 320 fills its last tile.
static const Case CASES[] = {
    {"ragged", SWIGLU, 448, 192, {129, 0, 1}, OVERWRITE, true},
    {"ragged, with biases", GELU, 192, 448, {0, 67, 0}, OVERWRITE, true},
    {"crowded, so split along K", SWIGLU, 64, 64, {3, 777, 0, 256}, ACCUMULATE, true},
    {"crowded, so split and rounded", SWIGLU, 64, 64, {300, 1}, OVERWRITE, true},
    {"crowded, in wide tiles", SWIGLU, 192, 192, {300}, ACCUMULATE, true},
    {"crowded, with biases", GELU, 64, 128, {0, 513, 0}, ACCUMULATE, true},
    {"shared", SWIGLU, 128, 320, {128}, ACCUMULATE, false},
    {"mostly empty",
     SWIGLU,
     64,
     64,
     {0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9, 1},
     OVERWRITE,
     true},
    {"no picks at all", GELU, 64, 64, {0, 0}, OVERWRITE, true},
};

constexpr int TOKEN_COUNT = 200, DROPPED_PICKS = 131;  // the host's bound on the picks is too high by this

// Small multiples of 1 / 32, so that the products of inputs are exact in whatever order they are summed.
template <typename T>
struct Numbers : Buffer<T> {
    explicit Numbers(size_t count) : Buffer<T>(count, 16) {
        for (T &x : this->host) x = (T)((float)x / 32);
        this->upload();
    }
};

struct Output {
    const char *name;
    double rounding;  // of its type
    std::vector<float> values;
};

template <typename T>
static Output output_of(const char *name, const Numbers<T> &tensor) {
    std::vector<T> now(tensor.host.size());
    CUDA_CHECK(cudaMemcpy(now.data(), tensor.device, now.size() * sizeof(T), cudaMemcpyDeviceToHost));
    return {name, IS_BF16<T> ? 0x1p-7 : 0, {now.begin(), now.end()}};
}

// Tensor cores of two kinds may sum in two orders. That moves a sum a little, and may tip its rounding.
static bool agree(const std::vector<Output> &got, const std::vector<Output> &want, bool exactly) {
    for (size_t t = 0; t < want.size(); t++) {
        double largest = 0;
        for (float x : want[t].values) largest = fmax(largest, fabs(x));
        for (size_t i = 0; i < want[t].values.size(); i++) {
            double a = got[t].values[i], b = want[t].values[i];
            if (fabs(a - b) <= (exactly ? 0 : want[t].rounding * fabs(b) + 1e-4 * largest)) continue;
            printf("%s[%zu] is %g, and should be %g\n", want[t].name, i, a, b);
            return false;
        }
    }
    return true;
}

static void check_case(const Case &c, const Card &card) {
    size_t E = c.loads.size(), C = c.C, F = c.F, U = c.type == SWIGLU ? 2 * F : F;
    Buffer<int> start(E + 1);
    for (size_t e = 0; e < E; e++) start.host[e + 1] = start.host[e] + c.loads[e];
    size_t P = start.host[E] + (c.routed ? DROPPED_PICKS : 0);
    Buffer<int> token(P);
    for (size_t p = 0; p < P; p++) token.host[p] = (int)(hash(P, p) % TOKEN_COUNT);
    start.upload();
    token.upload();

    Numbers<bf16> x(TOKEN_COUNT * C), dout(TOKEN_COUNT * C), up(E * U * C), down(E * C * F), pre(P * U),
        h(P * F), y(P * C);
    Numbers<float> gate(P), dgate(P * dgate_parts(c.F)), up_bias(E * F), down_bias(E * C);
    Numbers<float> dup(E * U * C), ddown(E * C * F), dup_bias(E * F), ddown_bias(E * C);
    Numbers<float> workspace(experts_workspace_size((int)P, c.C, c.F, (int)U));
    Picks picks = {(int)E,
                   (int)P,
                   (int)P,
                   start.device,
                   c.routed ? token.device : nullptr,
                   c.routed ? gate.device : nullptr};
    Experts ex = {c.type, c.C, c.F, (int)U, {}, {}, {}, {}, pre.device, h.device, y.device};
    ex.up.rounded = up.device, ex.up.grad = dup.device;
    ex.down.rounded = down.device, ex.down.grad = ddown.device;
    Numbers<bf16> rounded_dup(E * U * C);
    if (c.mode == OVERWRITE) ex.up.rounded_grad = rounded_dup.device;
    if (c.type == GELU) {
        ex.up_bias.value = up_bias.device, ex.up_bias.grad = dup_bias.device;
        ex.down_bias.value = down_bias.device, ex.down_bias.grad = ddown_bias.device;
    }

    // With two SMs even these shapes give each persistent block several tiles.
    auto run_with = [&](bool hopper, bool short_stages) -> std::vector<Output> {
        gemm_kernels = {hopper, short_stages, 2, 0};
        for (auto *tensor : {&pre, &h, &y, &rounded_dup}) tensor->upload();
        for (auto *tensor : {&dgate, &dup, &ddown, &dup_bias, &ddown_bias, &workspace}) tensor->upload();
        experts_forward(ex, x.device, picks);
        Output forward[] = {output_of("pre", pre), output_of("h", h), output_of("y", y)};
        h.upload();
        experts_backward(dgate.device, ex, c.mode, workspace.device, dout.device, x.device, picks);
        return {forward[0],
                forward[1],
                forward[2],
                output_of("dpre", pre),
                output_of("h again", h),
                output_of("dgate", dgate),
                output_of("ddown", ddown),
                output_of("dup", dup),
                output_of("dup in bf16", rounded_dup),
                output_of("dx", y),
                output_of("dup_bias", dup_bias),
                output_of("ddown_bias", ddown_bias)};
    };
    std::vector<Output> want = run_with(false, false);
    report((std::string("short stages: ") + c.name).c_str(), agree(run_with(false, true), want, true));
    if (card.capability != 90) return;
    report((std::string("wgmma: ") + c.name).c_str(), agree(run_with(true, false), want, false));
}

// The limits are from the CUDA programming guide's table of compute capabilities. An SM has 65,536 registers
// and a thread takes at most 256 of them, so this holds whatever ptxas makes of the kernel.
static void check_two_blocks_fit_an_sm() {
    const size_t cards[][3] = {
        {75, 64, 0},  {80, 164, 1},  {86, 100, 1}, {89, 100, 1},
        {90, 228, 1}, {100, 228, 1}, {120, 100, 1}};  // sm, its KB, KB reserved a block
    for (auto [capability, total, reserved] : cards) {
        Card card = {};
        card.capability = (int)capability;
        card.sharedMemPerBlockOptin = 1024 * (total - reserved);
        choose_gemm_kernels(card, capability >= 80, PORTABLE);
        size_t bytes = MAX(gemm_shared_bytes<float>(), capability >= 80 ? gemm_shared_bytes<bf16>() : 0);
        bool fit = 2 * (bytes + 1024 * reserved) <= 1024 * total && 2 * GEMM_THREADS * 256 <= 65536;
        report(("two blocks on an SM of sm_" + std::to_string(capability)).c_str(),
               fit && gemm_kernels.short_stages == (total < 228));
    }
}

int main() {
    check_two_blocks_fit_an_sm();
    Card card = card_open(0);
    for (const Case &c : CASES) check_case(c, card);
    return failed_tests ? 1 : 0;
}
