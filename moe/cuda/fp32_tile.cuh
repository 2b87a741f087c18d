// One block's 64 x 64 products in fp32, through shared memory, for attention without the tensor cores. They
// take 32 KB of it and no cp.async, so a T4 has room for two blocks on an SM.
//
// A head may have any even size, so it is cut into slices of 64 columns: 32 from its first half, and the 32
// that match them in its second. That keeps each of RoPE's pairs in one thread.
#pragma once

#include "moe/cuda/warp.cuh"

constexpr int FP32_TILE = 64, FP32_THREADS = 256;

#define FP32_KERNEL(blocks_on_an_sm) static __global__ void __launch_bounds__(FP32_THREADS, blocks_on_an_sm)

// A 64 x 64 result in the block's registers, 4 x 4 to a thread. Half a warp shares each row: thread 18 has
// rows 4 to 7, and columns 2, 18, 34 and 50.
struct Fp32Accumulator {
    float mine[4][4];

    DEVICE int row(int i) { return (int)threadIdx.x / 16 * 4 + i; }
    DEVICE int column(int j) { return (int)threadIdx.x % 16 + 16 * j; }
};

// One head's rows in global memory. Those past `rows` read as zero.
struct HeadRows {
    const float *data;
    int ld, rows, half;  // half of the head's size

    METHOD HeadRows from(int row) const { return {data + (size_t)row * ld, ld, rows - row, half}; }
};

// The head's column for one of a slice's, or -1 if there is none. With heads of size 80, slice 1 has columns
// 32-39 as its 0-7, and 72-79 as its 32-39.
DEVICE int head_column(int half, int slice, int column) {
    int pair = 32 * slice + column % 32;
    return pair < half ? pair + column / 32 * half : -1;
}

// Swizzled as a Tile is, so that the same 16 bytes of 8 rows lie in different banks.
struct alignas(16) Fp32Tile {
    float data[FP32_TILE][FP32_TILE];

    METHOD float &at(int row, int column) { return data[row][column ^ (row & 7) << 2]; }
    METHOD Run<float, 4> run(int row, int column) { return *(Run<float, 4> *)&at(row, column); }

    // A tile that is only read along its rows needs no swizzle, and its addresses then take fewer registers.
    METHOD void fill(HeadRows from, int slice, bool swizzled = true) {
        unsigned thread = opaque((int)threadIdx.x);  // or the compiler keeps each address, and spills
        int column = (int)(thread % FP32_TILE), source = head_column(from.half, slice, column);
#pragma unroll 8
        for (int done = 0; done < FP32_TILE; done += FP32_THREADS / FP32_TILE) {
            int row = done + (int)(thread / FP32_TILE);
            float &target = swizzled ? at(row, column) : data[row][column];
            target = row < from.rows && source >= 0 ? from.data[row * from.ld + source] : 0;
        }
    }
};

struct Fp32Tiles {
    Fp32Tile a, b;
};

// Returns a b^T, for the first 64 rows of each.
DEVICE Fp32Accumulator block_gemm_nt(Fp32Tiles &tiles, HeadRows a, HeadRows b) {
    Fp32Accumulator out = {};
    for (int slice = 0; 32 * slice < a.half; slice++) {
        __syncthreads();  // the last product may still be reading
        tiles.a.fill(a, slice);
        tiles.b.fill(b, slice);
        __syncthreads();
#pragma unroll 1
        for (int k = 0; k < FP32_TILE; k += 4) {
            if (head_column(a.half, slice, k) < 0) continue;
            Run<float, 4> a_runs[4];
            UNROLL for (int i = 0; i < 4; i++) a_runs[i] = tiles.a.run(out.row(i), k);
            UNROLL for (int j = 0; j < 4; j++) {
                Run<float, 4> b_run = tiles.b.run(out.column(j), k);
                UNROLL for (int i = 0; i < 4; i++) {
                    UNROLL for (int d = 0; d < 4; d++) out.mine[i][j] +=
                        a_runs[i].values[d] * b_run.values[d];
                }
            }
        }
    }
    return out;
}

// out += a b, for one slice of the first 64 rows of b
DEVICE void block_gemm_nn(Fp32Accumulator &out, Fp32Tiles &tiles, const Fp32Accumulator &a, HeadRows b,
                          int slice) {
    __syncthreads();
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int j = 0; j < 4; j++) tiles.a.at(a.row(i), a.column(j)) = a.mine[i][j];
    }
    tiles.b.fill(b, slice, false);
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < min(FP32_TILE, b.rows); k += 4) {
        Run<float, 4> a_runs[4];
        UNROLL for (int i = 0; i < 4; i++) a_runs[i] = tiles.a.run(out.row(i), k);
        UNROLL for (int d = 0; d < 4; d++) {
            UNROLL for (int j = 0; j < 4; j++) {
                float b_value = tiles.b.data[k + d][out.column(j)];
                UNROLL for (int i = 0; i < 4; i++) out.mine[i][j] += a_runs[i].values[d] * b_value;
            }
        }
    }
}

// Writes the first `count` rows of one slice of a head.
DEVICE void store_slice(float *out, size_t ld, int count, const Fp32Accumulator &acc, int half, int slice) {
    UNROLL for (int j = 0; j < 4; j++) {
        int column = head_column(half, slice, acc.column(j));
        UNROLL for (int i = 0; i < 4; i++) {
            if (acc.row(i) < count && column >= 0) out[acc.row(i) * ld + column] = acc.mine[i][j];
        }
    }
}
