// The grouped GEMM of a weight's gradient: dw[e] = dy^T x, summed over expert e's picks.
// dy is [P, U], x is [N, C] and is gathered by token, and dw is [E, U, C] in fp32.
//
// In the forward product the routing decides how many tiles there are. Here the picks are K, so it decides
// how long each tile's main loop is. Both operands are stored with K running down their columns.
#pragma once

#include "shapes.cuh"

namespace gemm_gradient {

static Input<bf16> x, dy;
static int U;
static float *dw, *workspace;
static bf16 *gathered;  // [P, C]

static void reference(size_t row, double *values) {
    size_t e = row / U;
    std::fill_n(values, C, 0);
    for (size_t p = sorted.start[e]; p < (size_t)sorted.start[e + 1]; p++) {
        double weight = dy[p * U + row % U];
        for (size_t c = 0; c < C; c++) values[c] += weight * x[sorted.token[p] * C + c];
    }
}

// dev/plain.cu's: every pick adds its own part to its expert's gradient.
static void naive() {
    if (skipped_as_slow()) return;
    sort_for_plain(x);
    clear(dw, E * U * C);
    ENQUEUE_PLAIN(grouped_gemm_dw, P * C, P, 1, shape.C, U, dw, dy.in_fp32(), plain_picks.x,
                  plain_picks.expert);
}

// blockIdx.x counts squares of 32 x 32 across dw, y counts them down, and z is the expert.
static __global__ void __launch_bounds__(1024)
    tiled_kernel(float *dw, const bf16 *dy, const bf16 *x, Picks picks, int U, int C) {
    __shared__ float a[32][32], b[32][32];  // a row for each pick
    int top = 32 * (int)blockIdx.y, side = 32 * (int)blockIdx.x, row = warp_id(), lane = lane_id();
    size_t e = blockIdx.z, end = picks.start[e + 1];
    float total = 0;
    for (size_t first = picks.start[e]; first < end; first += 32) {
        size_t p = first + row;
        a[row][lane] = p < end ? (float)dy[p * U + top + lane] : 0;
        b[row][lane] = p < end ? (float)x[(size_t)picks.token[p] * C + side + lane] : 0;
        __syncthreads();
        UNROLL for (int i = 0; i < 32; i++) total += a[i][row] * b[i][lane];
        __syncthreads();
    }
    dw[(e * U + top + row) * C + side + lane] = total;
}

// `naive` makes an atomic addition in global memory for each multiplication. Here a thread owns one number of
// dw, and sums it in a register. Its block loads 32 picks at a time into shared memory, and uses each 32
// times.
static void smem_tiled() {
    ENQUEUE(tiled_kernel, dim3(C / 32, U / 32, E), 1024, 0, dw, dy.device, x.device, picks, U, shape.C);
}

// The trainer's product, whose blocks each sum so many of an expert's picks.
static void in_segments_of(int size) {
    SplitK segments = {dw, workspace, OVERWRITE, U * C, size};
    grouped_gemm("expert_dup", picks, transposed(by_pick(dy.device, U)), by_token(x.device, shape.C),
                 StoreGradient{segments, shape.C});
}

// `smem_tiled` reads shared memory twice for each multiply-add, and leaves the tensor cores unused. They want
// K along each register, which here it is not. But ldmatrix can transpose the fragments as it loads them, so
// the forward product's pipelined main loop serves. It looks up the picks' tokens a stage before their rows.
static void pipelined() {
    in_segments_of(picks.max_load);
}

// With skewed routing, `pipelined` ends with the most popular expert's few blocks running alone. The trainer
// uses split-K: it cuts a long sum into segments for separate blocks, and adds their results afterwards.
static void with_split_k() {
    in_segments_of(split_k_size(picks.max_count, gemm_tiles(U, shape.C)));
}

// On Hopper, `split_k` is held back by mma.sync, as the forward product is. wgmma can read transposed
// operands from shared memory, so the same kernel serves: see moe/cuda/hopper_gemm.cuh.
static void wgmma() {
    on_hopper<with_split_k>();
}

// The baseline: a copy of x in sorted order, and a library call for each expert that has picks.
static void cublaslt() {
    gather(gathered, x.device);
    for (size_t e = 0; e < E; e++) {
        size_t first = sorted.start[e], count = sorted.start[e + 1] - first;
        if (count == 0) {
            clear(dw + e * U * C, U * C);
        } else {
            matmul(dw + e * U * C, C, transposed(dy.device + first * U, U),
                   as_stored(gathered + first * C, C), U, C, count, nullptr);
        }
    }
}

// A sum has up to 40,960 terms, and the tensor cores truncate as they add, so the errors do not cancel.
constexpr double TOLERANCE = 5e-4;

static const Variant variants[] = {
    {"naive", naive, TOLERANCE},         {"smem_tiled", smem_tiled, TOLERANCE},
    {"pipelined", pipelined, TOLERANCE}, {"split_k", with_split_k, TOLERANCE},
    {"wgmma", wgmma, TOLERANCE},         {"cublaslt", cublaslt, TOLERANCE},
};

static void set_up_and_climb() {
    U = 2 * shape.F;
    x = random_input<bf16>(N * C);
    dy = random_input<bf16>(P * U);
    gathered = tensor_of<bf16>(P * C);
    dw = tensor_of<float>(E * U * C);
    workspace = tensor_of<float>(split_k_workspace_size(U * C, gemm_tiles(U, shape.C), picks.max_count));
    climb({2 * P * U * C, 0}, E * U, {Output(dw, C)}, reference, variants);
}

}  // namespace gemm_gradient
