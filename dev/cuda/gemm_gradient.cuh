// The grouped GEMM of a weight's gradient: dw[e] = dy^T x, summed over expert e's picks.
// dy is [P, U], x is [N, C] and is gathered by token, and dw is [E, U, C] in fp32.
//
// In the forward product the routing decides how many tiles there are. Here the picks are K, so it decides
// how long each tile's main loop is. Both operands are stored with K running down their columns.
#pragma once

#include "shapes.cuh"

namespace gemm_gradient {

struct Product {
    float *dw;
    const bf16 *dy, *x;
    Picks picks;
    int U, C;
};

static Input<bf16> x, dy;
static Product product;
static SplitK split;
static bf16 *gathered;  // [P, C]

static void reference(size_t row, double *dw) {
    size_t U = 2 * F, e = row / U;
    std::fill_n(dw, C, 0);
    for (int p = sorted.start[e]; p < sorted.start[e + 1]; p++) {
        double weight = dy[p * U + row % U];
        for (size_t c = 0; c < C; c++) dw[c] += weight * x[sorted.token[p] * C + c];
    }
}

// blockIdx.x counts squares across dw, y counts them down, and z is the expert.
static dim3 grid_of_squares(int side) {
    return {(unsigned)ceil_div(C, side), (unsigned)ceil_div(product.U, side), (unsigned)E};
}

DEVICE float *gradient_at(const Product &g, int u, int c) {
    return g.dw + ((size_t)blockIdx.z * g.U + u) * g.C + c;
}

// ---------------------------------------------------------------------------------------------------------

// dev/plain.cu's: every pick adds its own part to its expert's gradient.
static void naive() {
    if (skipped_as_slow()) return;
    sort_for_plain(x);
    clear(product.dw, E * product.U * C);
    ENQUEUE_PLAIN(grouped_gemm_dw, P * C, P, 1, product.C, product.U, product.dw, dy.in_fp32(), plain_picks.x,
                  plain_picks.expert);
}

static __global__ void __launch_bounds__(1024) tiled_kernel(Product g) {
    __shared__ float a[32][32], b[32][32];  // a row for each pick
    int top = 32 * (int)blockIdx.y, side = 32 * (int)blockIdx.x, row = warp_id(), lane = lane_id();
    size_t end = g.picks.start[blockIdx.z + 1];
    float total = 0;
    for (size_t first = g.picks.start[blockIdx.z]; first < end; first += 32) {
        size_t p = first + row;
        a[row][lane] = p < end ? (float)g.dy[p * g.U + top + lane] : 0;
        b[row][lane] = p < end ? (float)g.x[(size_t)g.picks.token[p] * g.C + side + lane] : 0;
        __syncthreads();
        UNROLL for (int i = 0; i < 32; i++) total += a[i][row] * b[i][lane];
        __syncthreads();
    }
    *gradient_at(g, top + row, side + lane) = total;
}

// `naive` makes an atomic addition in global memory for each multiplication. Here a thread owns one number of
// dw, and sums it in a register. Its block loads 32 picks at a time into shared memory, and uses each 32
// times.
static void smem_tiled() {
    ENQUEUE(tiled_kernel, grid_of_squares(32), 1024, 0, product);
}

// ---------------------------------------------------------------------------------------------------------

struct Operands {
    View<bf16> a, b;  // each has a row for each of the expert's picks
};

DEVICE Operands operands_from(const Product &g, int u, int c) {
    int first = g.picks.start[blockIdx.z], count = g.picks.start[blockIdx.z + 1] - first;
    return {rows_of(g.dy, g.U, first, count).from_column(u),
            rows_of(g.x, g.C, first, count, g.picks.token).from_column(c)};
}

// The epilogue: stores a warp's accumulator, whose corner is at this row and column of the gradient.
DEVICE void store_accumulator(const Product &g, Accumulator<64, 64> &acc, int top, int side) {
    SplitK whole = {gradient_at(g, 0, 0), nullptr, OVERWRITE, 0, 0};
    run_epilogue<64>(StoreGradient{whole, g.C}, {{}, g.U, g.C, nullptr}, warp_results(acc, top, side));
}

// Four warps share a 128 x 128 square.
static __global__ void __launch_bounds__(128) mma_kernel(Product g) {
    __shared__ Tile<64, 128> a_tile, b_tile;
    int u = 128 * (int)blockIdx.y, c = 128 * (int)blockIdx.x;
    int top = warp_id() / 2 * 64, side = warp_id() % 2 * 64;
    Operands operands = operands_from(g, u, c);
    Accumulator<64, 64> acc = {};
    for (int first = 0; first < operands.a.rows; first += 64) {
        start_copy<128>(a_tile, operands.a, first);
        start_copy<128>(b_tile, operands.b, first);
        wait_for_copies();
        UNROLL for (int k = 0; k < 64; k += 16) {
            uint32_t a[4][4], b[4];
            UNROLL for (int m = 0; m < 4; m++) load_a<K_DOWN_COLUMNS>(a[m], a_tile, top + 16 * m, k);
            UNROLL for (int n = 0; n < 64; n += 16) {
                load_b<K_DOWN_COLUMNS>(b, b_tile, side + n, k);
                acc.mma(a, b, n);
            }
        }
        __syncthreads();
    }
    store_accumulator(g, acc, u + top, c + side);
}

// `smem_tiled` reads shared memory twice for each multiply-add, and leaves the tensor cores unused. They want
// K along each register, which here it is not; ldmatrix can transpose the fragments as it loads them.
static void mma_sync() {
    ENQUEUE(mma_kernel, grid_of_squares(128), 128, 4 * sizeof(EpilogueTile), product);
}

GEMM_KERNEL pipelined_kernel(Product g) {
    int u = TILE_M * (int)blockIdx.y, c = TILE_N * (int)blockIdx.x;
    Operands operands = operands_from(g, u, c);
    Accumulator<64, 64> acc = {};
    gemm_main_loop<K_DOWN_COLUMNS, K_DOWN_COLUMNS>(acc, operands.a, operands.b, operands.a.rows);
    store_accumulator(g, acc, u + warp_row(), c + warp_column());
}

// `mma_sync` waits twice at each step: for the picks' tokens, and then for their rows. The trainer's
// gemm_main_loop has later stages in flight, and looks up the tokens a stage earlier still.
static void pipelined() {
    dim3 grid(ceil_div(C, TILE_N), ceil_div(product.U, TILE_M), E);
    ENQUEUE(pipelined_kernel, grid, GEMM_THREADS, GEMM_SHARED_BYTES<bf16>, product);
}

// With skewed routing, `pipelined` ends with the most popular expert's few blocks running alone. The trainer
// uses split-K: it cuts a long sum into segments for separate blocks, and adds their results afterwards.
static void with_split_k() {
    grouped_gemm("expert_dup", picks, transposed(by_pick(product.dy, product.U)),
                 by_token(product.x, product.C), StoreGradient{split, product.C});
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
        size_t first = sorted.start[e], count = sorted.start[e + 1] - first, U = product.U;
        if (count == 0) {
            clear(product.dw + e * U * C, U * C);
        } else {
            matmul(product.dw + e * U * C, C, transposed(dy.device + first * U, U),
                   as_stored(gathered + first * C, C), U, C, count, nullptr);
        }
    }
}

// A sum has up to 40,960 terms, and the tensor cores truncate as they add, so the errors do not cancel.
constexpr double TOLERANCE = 5e-4;

static const Variant variants[] = {
    {"naive", naive, TOLERANCE},          {"smem_tiled", smem_tiled, TOLERANCE},
    {"mma_sync", mma_sync, TOLERANCE},    {"pipelined", pipelined, TOLERANCE},
    {"split_k", with_split_k, TOLERANCE}, {"wgmma", wgmma, TOLERANCE},
    {"cublaslt", cublaslt, TOLERANCE},
};

static void set_up_and_climb() {
    int U = 2 * shape.F, segment_size = split_k_size(picks.max_count, gemm_tiles(U, shape.C));
    x = random_input<bf16>(N * C);
    dy = random_input<bf16>(P * U);
    gathered = tensor_of<bf16>(P * C);
    product = {tensor_of<float>(E * U * C), dy.device, x.device, picks, U, shape.C};
    split = {product.dw, tensor_of<float>(P / segment_size * U * C), OVERWRITE, U * C, segment_size};
    UsefulWork work = {2.0 * (double)(P * U * C), 0};
    climb(shape.name, shape.timed, work, E * U, {Output(product.dw, C)}, reference, variants);
}

}  // namespace gemm_gradient
