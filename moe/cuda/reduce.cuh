// Reductions across blocks. Blocks could add to one number only with atomics, whose order, and so whose
// rounding, changes from run to run. Instead each block writes a partial sum, and those are added in a fixed
// order: by a second kernel or, if they are few, by whichever block is the last to finish.
#pragma once

#include "moe/cuda/memory.cuh"
#include "moe/cuda/warp.cuh"

// True in just one block of a one-dimensional grid, the last to get here. It may then read whatever the
// others wrote before their calls. *arrivals counts them, and is zero again when the kernel ends.
DEVICE bool is_last_block(int *arrivals) {
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();  // this block's writes come before its arrival
        last = atomicAdd(arrivals, 1) == (int)gridDim.x - 1;
        __threadfence();  // and its reads come after
        if (last) atomicExch(arrivals, 0);
    }
    return __syncthreads_or(last);
}

// A block for going down 32 columns of a table: a warp for every 8 rows, and at least this many threads.
inline unsigned block_for_rows(size_t rows, size_t threads = 1) {
    return block_for(MAX(4 * rows, threads), 1024);
}

// out [columns] = the sum of the rows of partials [rows, columns]. A block takes 32 columns, and its warps
// share the rows.
DEVICE void add_rows(float *out, Mode mode, const float *partials, int rows, int columns) {
    int c = (int)blockIdx.x * 32 + lane_id(), warps = (int)blockDim.x / 32;
    float total = 0;
    if (c < columns) {
#pragma unroll 8
        for (int row = warp_id(); row < rows; row += warps) total += partials[(size_t)row * columns + c];
    }
    total = sum_over_warps<32>(total);
    if (warp_id() == 0 && c < columns) out[c] = total + (mode == ACCUMULATE ? out[c] : 0);
}

static __global__ void __launch_bounds__(1024)
    sum_rows_kernel(float *out, Mode mode, const float *partials, int rows, int columns) {
    add_rows(out, mode, partials, rows, columns);
}

static void sum_rows(float *out, Mode mode, const float *partials, int rows, int columns) {
    ENQUEUE(sum_rows_kernel, ceil_div(columns, 32), block_for_rows(rows), 0, out, mode, partials, rows,
            columns);
}

// The partial sums of several gradients of one shape, kept so that one launch can add them all up.
struct Partials {
    float *tables;       // [count, rows, columns]
    float *const *sums;  // [count] where each table's sum goes
    int count, rows, columns;

    __host__ __device__ float *of(size_t table) const {
        return tables ? tables + table * rows * columns : nullptr;
    }
};

static Partials take_partials(Pool *pool, const std::vector<float *> &sums, int rows, int columns) {
    float *tables = pool_take<float>(pool, sums.size() * rows * columns);
    return {tables, pool_take_copy(pool, sums.data(), sums.size()), (int)sums.size(), rows, columns};
}

static __global__ void __launch_bounds__(1024) sum_partials_kernel(Partials p, Mode mode) {
    add_rows(p.sums[blockIdx.y], mode, p.of(blockIdx.y), p.rows, p.columns);
}

static void sum_partials(Partials p, Mode mode) {
    if (p.count == 0) return;
    ENQUEUE(sum_partials_kernel, dim3(ceil_div(p.columns, 32), p.count), block_for_rows(p.rows), 0, p, mode);
}

// The sum of a list, by one block and in double precision.
DEVICE double list_sum(const float *list, size_t count) {
    double total = 0;
#pragma unroll 8
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) total += list[i];
    return block_sum(total);
}
