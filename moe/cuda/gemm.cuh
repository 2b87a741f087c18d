// One block's tile of a matrix product [M, K] x [K, N]: the main loop, which runs along K and sums into each
// warp's accumulator, and the hand-over of that accumulator to an epilogue, which stores the result.
#pragma once

#include "moe/cuda/tile.cuh"
#include "moe/cuda/tuning.cuh"

constexpr int TILE_M = TUNING.gemm_m, TILE_N = TUNING.gemm_n;
constexpr int TILE_K = TUNING.gemm_k, SHORT_TILE_K = TUNING.gemm_short_k;
constexpr int STAGES = TUNING.gemm_stages;
constexpr int GEMM_WARPS = TILE_M / 64 * (TILE_N / 64), GEMM_THREADS = 32 * GEMM_WARPS;
constexpr int FP32_TILE_K = 8;

// Where this warp's 64 x 64 accumulator lies in the block's tile.
DEVICE int warp_row() {
    return warp_id() / (TILE_N / 64) * 64;
}

DEVICE int warp_column() {
    return warp_id() % (TILE_N / 64) * 64;
}

// ---------------------------------------------------------------------------------------------------------
// The main loop in bf16

// Copies one operand into shared memory, STAGE_K at a time. SIZE is its other side: TILE_M or TILE_N.
template <Layout LAYOUT, int SIZE, int STAGE_K>
struct OperandLoader {
    static constexpr int ROWS = LAYOUT == K_ALONG_ROWS ? SIZE : STAGE_K;
    static constexpr int COLUMNS = LAYOUT == K_ALONG_ROWS ? STAGE_K : SIZE;
    typedef Tile<ROWS, COLUMNS> Stage;
    View<bf16> view;
    TileCopy<ROWS, COLUMNS, GEMM_THREADS> copy, next = {};

    // A stage's tokens are asked for before the last stage's copies, so that they do not queue behind them.
    // With K along the rows, the stored rows never change.
    METHOD void look_ahead(int k) {
        if (LAYOUT == K_DOWN_COLUMNS) next.find_rows(view, k);
    }

    METHOD void advance() {
        if (LAYOUT == K_DOWN_COLUMNS) copy = next;
    }

    METHOD void start(Stage &stage, int k, int part, int parts) const {
        copy.start(stage, view.from_column(LAYOUT == K_ALONG_ROWS ? k : 0), part, parts);
    }
};

// acc += a b on the tensor cores, in a software pipeline of two levels. cp.async keeps STAGES - 1 stages on
// their way to shared memory, and ldmatrix loads the next fragments while mma works on the last.
// The sums are taken in the same order for any STAGE_K, so it changes no bit of the result.
template <Layout A, Layout B, int STAGE_K = TILE_K>
DEVICE void gemm_main_loop(Accumulator<64, 64> &acc, View<bf16> a_view, View<bf16> b_view, int K) {
    constexpr int STEPS = STAGE_K / 16;
    struct Stage {
        typename OperandLoader<A, TILE_M, STAGE_K>::Stage a;
        typename OperandLoader<B, TILE_N, STAGE_K>::Stage b;
    };
    Stage *stages = dynamic_shared<Stage>();
    OperandLoader<A, TILE_M, STAGE_K> a_loader = {a_view, {}};
    OperandLoader<B, TILE_N, STAGE_K> b_loader = {b_view, {}};
    uint32_t a[2][4][4], b[2][4];  // double-buffered: one is loaded while the other is used

    // Starts one part of the copies of the stage at k.
    auto fill = [&](Stage &stage, int k, int part, int parts) {
        if (part == 0 && k + STAGE_K < K) {  // without a branch, ptxas sinks the loads below the copies
            a_loader.look_ahead(k + STAGE_K);
            b_loader.look_ahead(k + STAGE_K);
        }
        if (k < K) {
            a_loader.start(stage.a, k, part, parts);
            b_loader.start(stage.b, k, part, parts);
        }
        if (part < parts - 1) return;
        cp_async_commit();
        a_loader.advance();
        b_loader.advance();
    };
    // Loads b for the warp's n-th 16 columns and, with the first of them, the a that all four use.
    auto load_fragments = [&](Stage &stage, int step, int n) {
        load_b<B>(b[n % 2], stage.b, warp_column() + 16 * n, 16 * step);
        if (n > 0) return;
        UNROLL for (int m = 0; m < 4; m++) load_a<A>(a[step % 2][m], stage.a, warp_row() + 16 * m, 16 * step);
    };

    a_loader.copy.find_rows(a_view, 0);
    b_loader.copy.find_rows(b_view, 0);
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) fill(stages[stage], stage * STAGE_K, 0, 1);
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    load_fragments(stages[0], 0, 0);

    int reading = 0, writing = STAGES - 1;
#pragma unroll 1
    for (int k = 0; k < K; k += STAGE_K) {
        UNROLL for (int step = 0; step < STEPS; step++) {
            fill(stages[writing], k + (STAGES - 1) * STAGE_K, step, STEPS);
            UNROLL for (int n = 0; n < 3; n++) {
                load_fragments(stages[reading], step, n + 1);
                acc.mma(a[step % 2], b[n % 2], 16 * n);
            }
            if (step == STEPS - 1) {  // this stage is all in registers, so move on, and let it be refilled
                cp_async_wait<STAGES - 2>();
                __syncthreads();
                writing = reading;
                reading = reading == STAGES - 1 ? 0 : reading + 1;
            }
            load_fragments(stages[reading], (step + 1) % STEPS, 0);
            acc.mma(a[step % 2], b[1], 48);
        }
    }
    __syncthreads();  // shared memory is now free for the epilogue
}

// ---------------------------------------------------------------------------------------------------------
// The main loop in fp32, for any shape

// Copies one operand into shared memory, FP32_TILE_K at a time. sm_75 has no cp.async, so a stage passes
// through registers: `fetch` asks for it, and only `put`, a whole stage of arithmetic later, has to wait.
// Neighbouring threads take neighbouring numbers of a stored row.
template <Layout LAYOUT, int SIZE>
struct Fp32Loader {
    static constexpr bool ALONG = LAYOUT == K_ALONG_ROWS;
    static constexpr int STRIDE = GEMM_THREADS / FP32_TILE_K, COUNT = SIZE / STRIDE;
    typedef float Stage[FP32_TILE_K][SIZE + (ALONG ? 4 : 16)];  // padded against bank conflicts in `put`
    View<float> view;
    int stored[ALONG ? COUNT : 1];
    float fetched[COUNT];

    // Where this thread's i-th number lies in a stage.
    DEVICE int my_k() { return (int)(ALONG ? threadIdx.x % FP32_TILE_K : threadIdx.x / STRIDE); }
    DEVICE int my_place(int i) {
        return (int)(ALONG ? threadIdx.x / FP32_TILE_K : threadIdx.x % STRIDE) + i * STRIDE;
    }

    METHOD void find_rows(int k) {
        UNROLL for (int i = 0; i < (ALONG ? COUNT : 1); i++) {
            stored[i] = view.stored_row(ALONG ? my_place(i) : k + my_k());
        }
    }

    METHOD void fetch(int k) {
        int ld = opaque(view.ld);  // or the compiler keeps a pointer for each row
        UNROLL for (int i = 0; i < COUNT; i++) {
            int row = stored[ALONG ? i : 0], column = ALONG ? k + my_k() : my_place(i);
            fetched[i] = row >= 0 && column < view.columns ? view.data[(int64_t)row * ld + column] : 0;
        }
        if (!ALONG) find_rows(k + FP32_TILE_K);
    }

    METHOD void put(Stage &stage) const {
        UNROLL for (int i = 0; i < COUNT; i++) stage[my_k()][my_place(i)] = fetched[i];
    }
};

template <Layout A, Layout B>
struct alignas(16) Fp32Stage {
    typename Fp32Loader<A, TILE_M>::Stage a;
    typename Fp32Loader<B, TILE_N>::Stage b;
};

// Double-buffered: a quick warp fills one stage while a slow one still reads the other, so one barrier
// serves. Each lane computes the elements that the tensor cores would have left it, so the same epilogues
// serve too.
template <Layout A, Layout B>
DEVICE void gemm_main_loop(Accumulator<64, 64> &acc, View<float> a_view, View<float> b_view, int K) {
    Fp32Loader<A, TILE_M> a_loader = {a_view, {}, {}};
    Fp32Loader<B, TILE_N> b_loader = {b_view, {}, {}};
    bool has_rows = warp_row() < (A == K_ALONG_ROWS ? a_view.rows : a_view.columns);
    a_loader.find_rows(0);
    b_loader.find_rows(0);
    a_loader.fetch(0);
    b_loader.fetch(0);
#pragma unroll 1
    for (int k = 0; k < K; k += FP32_TILE_K) {
        auto &stage = dynamic_shared<Fp32Stage<A, B>>()[k / FP32_TILE_K % 2];
        a_loader.put(stage.a);
        b_loader.put(stage.b);
        __syncthreads();
        a_loader.fetch(k + FP32_TILE_K);  // past K, this reads nothing
        b_loader.fetch(k + FP32_TILE_K);
#pragma unroll 1
        for (int d = 0; d < FP32_TILE_K && has_rows; d++) {
            float b[16];
            UNROLL for (int j = 0; j < 16; j++) b[j] = stage.b[d][warp_column() + acc.column(j)];
            UNROLL for (int i = 0; i < 8; i++) {
                float a = stage.a[d][warp_row() + acc.row(i)];
                UNROLL for (int j = 0; j < 16; j++) acc.mine(i, j) += a * b[j];
            }
        }
    }
    __syncthreads();  // shared memory is now free for the epilogue
}

// ---------------------------------------------------------------------------------------------------------
// From the accumulator to the epilogue. A lane's elements are scattered in pairs, so they pass through shared
// memory, and come back as Vec8s that can be stored whole.

// 16 rows of a warp's accumulator, with two swizzles against bank conflicts. Four rows are written at once,
// so each has its Vec8s in another order. Eight Vec8s are read at once, a half at a time, so some have their
// halves swapped. Padding would do for the first, but Hopper's stages leave no room for it.
struct alignas(16) EpilogueTile {
    float data[16][64];

    METHOD float *at(int row, int column) {
        return &data[row][column ^ (row & 3) << 3 ^ ((row ^ column >> 5) & 1) << 2];
    }

    template <int ROWS>
    METHOD void fill(Accumulator<ROWS, 64> &acc, int first_row) {
        __syncwarp();
        UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (int j = 0; j < 16; j += 2) {
                float2 pair = {acc.mine(first_row / 8 + i, j), acc.mine(first_row / 8 + i, j + 1)};
                *(float2 *)at(acc.row(i), acc.column(j)) = pair;
            }
        }
        __syncwarp();
    }
};

// One row of a product, while it is staged.
struct Result {
    EpilogueTile *tile;
    int row;
};

template <typename Real, int STAGE_K = TILE_K>
constexpr size_t GEMM_SHARED_BYTES = MAX(IS_BF16<Real>
                                             ? sizeof(bf16[STAGES][TILE_M + TILE_N][STAGE_K])
                                             : 2 * sizeof(Fp32Stage<K_DOWN_COLUMNS, K_DOWN_COLUMNS>),
                                         GEMM_WARPS * sizeof(EpilogueTile));
