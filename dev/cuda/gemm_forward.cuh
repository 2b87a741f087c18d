// The grouped GEMM, forward: for each pick, pre = up . x with its own expert's weights and its own token's x,
// and then h = gate swiglu(pre). x is [N, C], up is [E, U, C], pre is [P, U] and h is [P, F], with U = 2F.
//
// The host never learns how many picks an expert has. So every variant cuts them into segments with the
// trainer's find_segment, and a block finds out for itself which expert it serves.
#pragma once

#include "shapes.cuh"

namespace gemm_forward {

static Input<bf16> x, up;
static Experts ex;
static bf16 *gathered;  // [P, C]

static void reference(size_t p, double *pre) {
    size_t U = 2 * F;
    for (size_t u = 0; u < U; u++)
        pre[u] = exact_dot(x, sorted.token[p] * C, up, (sorted.expert[p] * U + u) * C, C);
    for (size_t f = 0; f < F; f++) pre[U + f] = sorted.gate[p] * pre[f] / (1 + exp(-pre[f])) * pre[F + f];
}

static __global__ void swiglu_kernel(Experts ex, Picks picks) {
    size_t p = grid_warp();
    if (p >= (size_t)picks.start[picks.E]) return;
    for (int f = 8 * lane_id(); f < ex.F; f += WARP_COLUMNS) {
        const bf16 *pre = ex.pre + p * ex.U + f;
        store(ex.h + p * ex.F + f, picks.gate[p] * swiglu_forward(load(pre, 8), load(pre + ex.F, 8)), 8);
    }
}

static void swiglu() {
    ENQUEUE(swiglu_kernel, grid_of_warps(P), BLOCK, 0, ex, picks);
}

// A block for each square of pre, with a segment's squares side by side so that they share its rows in L2.
static size_t count_squares(int side) {
    return count_segments(picks, side) * ceil_div(ex.U, side);
}

struct Square {
    Segment segment;
    int column;
    const bf16 *weights;  // the expert's, from that column's row on
};

DEVICE Square find_square(const Experts &ex, const Picks &picks, int side) {
    int across = (ex.U - 1) / side + 1, column = (int)blockIdx.x % across * side;
    Segment segment = find_segment(picks, (int)blockIdx.x / across, side);
    return {segment, column, ex.up.rounded + ((size_t)segment.expert * ex.U + column) * ex.C};
}

// ---------------------------------------------------------------------------------------------------------

static __global__ void gate_kernel(float *h, Picks picks, int F) {
    if (grid_thread() / F < (size_t)picks.max_count) h[grid_thread()] *= picks.gate[grid_thread() / F];
}

// dev/plain.cu's: a thread for each number of the result. Its SwiGLU leaves the gate for later.
static void naive() {
    if (skipped_as_slow()) return;
    sort_for_plain(x);
    float *pre = output_in_fp32(0), *h = output_in_fp32(1);
    ENQUEUE_PLAIN(grouped_gemm, P * ex.U, P, 1, ex.C, ex.U, pre, plain_picks.x, up.in_fp32(),
                  plain_picks.expert);
    ENQUEUE_PLAIN(swiglu_forward, P * F, P, ex.F, h, pre);
    ENQUEUE(gate_kernel, grid_of_threads(P * F), BLOCK, 0, h, picks, ex.F);
}

// A warp takes a row of a 32 x 32 square, and a lane a column.
template <int PADDING>
static __global__ void __launch_bounds__(1024) tiled_kernel(Experts ex, const bf16 *x, Picks picks) {
    __shared__ float a[32][32], b[32][32 + PADDING];
    Square square = find_square(ex, picks, 32);
    if (square.segment.count <= 0) return;
    int row = warp_id(), lane = lane_id();
    bool live = row < square.segment.count;
    size_t p = square.segment.first + row, token = live ? picks.token[p] : 0;
    float total = 0;
    for (int first = 0; first < ex.C; first += 32) {
        a[row][lane] = (float)x[token * ex.C + first + lane];
        b[row][lane] = (float)square.weights[row * ex.C + first + lane];
        __syncthreads();
        UNROLL for (int c = 0; c < 32; c++) total += a[row][c] * b[lane][c];
        __syncthreads();
    }
    if (live) ex.pre[p * ex.U + square.column + lane] = (bf16)total;
}

// `naive` makes two loads from global memory for each multiply-add, and a warp's lanes read 32 different rows
// of the weights. Here a block loads each number once, along the rows, and uses it 32 times from shared
// memory.
static void smem_tiled() {
    ENQUEUE(tiled_kernel<0>, count_squares(32), 1024, 0, ex, x.device, picks);
    swiglu();
}

// In `smem_tiled` a warp reads down a column of b. Those 32 numbers are 32 words apart, so they all lie in
// one of shared memory's 32 banks, and come one at a time: a bank conflict. With rows of 33, b[lane][c] lies
// in bank (lane + c) % 32.
static void padded() {
    ENQUEUE(tiled_kernel<1>, count_squares(32), 1024, 0, ex, x.device, picks);
    swiglu();
}

// 16 x 16 threads share a 64 x 64 square. Each has every 16th row and every 16th column.
static __global__ void __launch_bounds__(256) register_kernel(Experts ex, const bf16 *x, Picks picks) {
    __shared__ float a[64][33], b[64][33];
    Square square = find_square(ex, picks, 64);
    if (square.segment.count <= 0) return;
    int top = (int)threadIdx.x / 16, side = (int)threadIdx.x % 16;
    float total[4][4] = {};
    for (int first = 0; first < ex.C; first += 32) {
        for (int row = warp_id(); row < 64; row += 8) {
            size_t token = row < square.segment.count ? picks.token[square.segment.first + row] : 0;
            a[row][lane_id()] = (float)x[token * ex.C + first + lane_id()];
            b[row][lane_id()] = (float)square.weights[row * ex.C + first + lane_id()];
        }
        __syncthreads();
        UNROLL for (int c = 0; c < 32; c++) {
            UNROLL for (int i = 0; i < 4; i++) {
                UNROLL for (int j = 0; j < 4; j++) total[i][j] += a[top + 16 * i][c] * b[side + 16 * j][c];
            }
        }
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 4; i++) {
        if (top + 16 * i >= square.segment.count) return;
        bf16 *row = ex.pre + (size_t)(square.segment.first + top + 16 * i) * ex.U + square.column;
        UNROLL for (int j = 0; j < 4; j++) row[side + 16 * j] = (bf16)total[i][j];
    }
}

// `padded` reads shared memory twice for each multiply-add. A thread that keeps 4 x 4 sums in its registers
// reads four numbers of a and four of b, and makes 16 multiply-adds of them.
static void register_tiled() {
    ENQUEUE(register_kernel, count_squares(64), 256, 0, ex, x.device, picks);
    swiglu();
}

// ---------------------------------------------------------------------------------------------------------

// Four warps share a 128 x 128 square.
static __global__ void __launch_bounds__(128) mma_kernel(Experts ex, const bf16 *x, Picks picks) {
    __shared__ Tile<128, 64> a_tile, b_tile;
    Square square = find_square(ex, picks, 128);
    if (square.segment.count <= 0) return;
    View<bf16> a_view = rows_of(x, ex.C, square.segment.first, square.segment.count, picks.token);
    View<bf16> b_view = rows_of(square.weights, ex.C, 0, ex.U - square.column);
    int top = warp_id() / 2 * 64, side = warp_id() % 2 * 64;
    Accumulator<64, 64> acc = {};
    for (int first = 0; first < ex.C; first += 64) {
        start_copy<128>(a_tile, a_view.from_column(first), 0);
        start_copy<128>(b_tile, b_view.from_column(first), 0);
        wait_for_copies();
        UNROLL for (int k = 0; k < 64; k += 16) {
            uint32_t a[4][4], b[4];
            UNROLL for (int m = 0; m < 4; m++) load_a<K_ALONG_ROWS>(a[m], a_tile, top + 16 * m, k);
            UNROLL for (int n = 0; n < 64; n += 16) {
                load_b<K_ALONG_ROWS>(b, b_tile, side + n, k);
                acc.mma(a, b, n);
            }
        }
        __syncthreads();
    }
    run_epilogue<64>(StoreRows{ex.pre, ex.U, nullptr}, {square.segment, square.segment.count, ex.U, nullptr},
                     acc, dynamic_shared<EpilogueTile>() + warp_id(), top, square.column + side);
}

// In `register_tiled` an instruction makes 32 multiply-adds. One mma.sync makes 2048 on the tensor cores,
// and a warp with a 64 x 64 accumulator uses each fragment four or eight times.
static void mma_sync() {
    ENQUEUE(mma_kernel, count_squares(128), 128, 4 * sizeof(EpilogueTile), ex, x.device, picks);
    swiglu();
}

// `mma_sync` copies, waits and multiplies in turn, so a block's tensor cores idle while its tiles arrive.
// The trainer's gemm_main_loop keeps later stages in flight while it works on this one.
static void pipelined() {
    grouped_gemm("expert_up", picks, by_token(x.device, ex.C), transposed_weights(up.device, ex.U, ex.C),
                 StoreRows{ex.pre, ex.U, nullptr});
    swiglu();
}

// `pipelined` writes pre only for a second kernel to read it all back. The trainer interleaves the two halves
// of the weights as it loads them, so that a warp ends with both inputs of an activation, and its epilogue
// applies it.
static void fused() {
    expert_up(ex, x.device, picks);
}

// On Hopper, `fused` is held back by mma.sync itself: the warps that multiply must also fetch every fragment
// and start every copy. moe/cuda/hopper_gemm.cuh has the rest.
static void wgmma() {
    on_hopper<fused>();
}

// The baseline: a copy of x in sorted order, and a library call for each expert.
static void cublaslt() {
    gather(gathered, x.device);
    for (size_t e = 0; e < E; e++) {
        size_t first = sorted.start[e], count = sorted.start[e + 1] - first, U = ex.U;
        matmul(ex.pre + first * U, U, as_stored(gathered + first * C, C),
               transposed(up.device + e * U * C, C), count, U, C, nullptr);
    }
    swiglu();
}

// Without fusion, h is the rounded product of two rounded numbers.
static const Variant variants[] = {
    {"naive", naive, FP32_TOLERANCE},          {"smem_tiled", smem_tiled, 3 * BF16_ROUNDING},
    {"padded", padded, 3 * BF16_ROUNDING},     {"register_tiled", register_tiled, 3 * BF16_ROUNDING},
    {"mma_sync", mma_sync, 3 * BF16_ROUNDING}, {"pipelined", pipelined, 3 * BF16_ROUNDING},
    {"fused", fused, BF16_ROUNDING},           {"wgmma", wgmma, BF16_ROUNDING},
    {"cublaslt", cublaslt, 3 * BF16_ROUNDING},
};

static void set_up_and_climb() {
    x = random_input<bf16>(N * C);
    up = random_input<bf16>(E * 2 * F * C, 2 / sqrt(shape.C));
    gathered = tensor_of<bf16>(P * C);
    ex = swiglu_experts();
    ex.up.rounded = up.device;
    climb({4 * P * F * C, 0}, P, {Output(ex.pre, 2 * F), Output(ex.h, F)}, reference, variants);
}

}  // namespace gemm_forward
