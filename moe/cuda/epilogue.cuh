// Hands a warp's part of a product to an epilogue, dealt out to its lanes in the Columns that suit the tensor
// where it is going. An epilogue is a struct with these members:
//
//     At                             its kind of Spot
//     fetch(at)                      returns whatever finish needs from global memory
//     finish(at, result, fetched)    does the arithmetic and the stores. All 32 lanes call it together
//     warm_cache(pick, column)       optional: asks for what fetch will read for the 64 columns from here on
#pragma once

#include "moe/cuda/gemm.cuh"
#include "moe/cuda/picks.cuh"

// In a paired product, a warp has 32 columns of w_gate . x, and this far on the same 32 of w_up . x.
constexpr bool PAIRED = true;
constexpr int PAIR_OFFSET = 32;

// Where a lane's Vec8 lies in a segment's product. With RUN 1, a row always gets 8 lanes, since it takes 8
// floats to fill a sector.
template <int RUN, bool IS_PAIRED = false>
struct Spot {
    static constexpr int LANES = IS_PAIRED && RUN > 1 ? 4 : 8;
    // Rows that are fetched before any is finished. In fp32 the main loop leaves registers for only two.
    static constexpr int AHEAD = RUN == 1 ? 2 : LANES / 2;
    const float *gates;
    Segment segment;
    int row;
    Columns<RUN, LANES> columns;

    // Where the picks are M.
    METHOD size_t pick() const { return (size_t)segment.first + row; }
    METHOD float gate() const { return gates && columns.any() ? gates[pick()] : 1; }
};

// The lane's numbers in one row of the product.
template <int RUN, int LANES>
DEVICE Vec8 load(Result result, Columns<RUN, LANES> c, int offset = 0) {
    constexpr int COUNT = MIN(RUN, 4);
    Vec8 x;
    UNROLL for (int i = 0; i < 8; i += COUNT) {
        int column = (lane_id() % LANES * RUN + c.step(i) + offset) % 64;
        Run<float, COUNT> run = *(Run<float, COUNT> *)result.tile->at(result.row, column);
        UNROLL for (int j = 0; j < COUNT; j++) x[i + j] = run.values[j];
    }
    return x;
}

// The edges of a segment's product, and the gates of its picks.
struct Product {
    Segment segment;
    int rows, columns;
    const float *gates;
};

// For a warp's part of a product, whose corner is at this row and column. `staging` is the warp's own.
template <int WIDTH, int ROWS, typename Epilogue>
DEVICE void run_epilogue(const Epilogue &epilogue, const Product &product, Accumulator<ROWS, 64> &acc,
                         EpilogueTile *staging, int first_row, int first_column) {
    typedef typename Epilogue::At At;
    constexpr int STRIDE = 32 / At::LANES;
    if (first_column >= product.columns) return;
    decltype(At::columns) columns(min(product.columns, first_column + WIDTH), first_column);
    auto spot = [&](int row) {
        row += first_row + lane_id() / At::LANES;
        return At{product.gates, product.segment, row, columns.only_if(row < product.rows)};
    };
    UNROLL for (int top = 0; top < ROWS; top += At::AHEAD * STRIDE) {
        if (top % 16 == 0 && first_row + top >= product.rows) break;
        decltype(epilogue.fetch(spot(0))) fetched[At::AHEAD];
        UNROLL for (int i = 0; i < At::AHEAD; i++) fetched[i] = epilogue.fetch(spot(top + i * STRIDE));
        if (top % 16 == 0) staging->fill(acc, top);
        UNROLL for (int i = 0; i < At::AHEAD; i++) {
            Result result = {staging, top % 16 + i * STRIDE + lane_id() / At::LANES};
            epilogue.finish(spot(top + i * STRIDE), result, fetched[i]);
        }
    }
}

// Calls warm_cache, if the epilogue has one.
template <typename Epilogue>
DEVICE auto warm_cache(const Epilogue &epilogue, const Product &product, int row, int column)
    -> decltype(epilogue.warm_cache(0, 0)) {
    if (row < product.rows && column < product.columns)
        epilogue.warm_cache(product.segment.first + row, column);
}

template <typename... Anything>
DEVICE void warm_cache(const Anything &...) {}
