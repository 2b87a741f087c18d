// Top-k selection. It does not move the candidates, but finds a threshold: the sort key of the k-th largest.
#pragma once

#include "moe/cuda/memory.cuh"
#include "moe/cuda/warp.cuh"

typedef unsigned long long SortKey;

// An integer that orders `count` candidates by value, with ties to the lowest index. No two keys are equal,
// even among NaNs, so the k largest are exactly those at or above the threshold.
DEVICE SortKey sort_key(float value, int index, int count) {
    unsigned bits = __float_as_uint(value);
    bits ^= bits >> 31 ? ~0u : 1u << 31;  // now negative floats order as integers too
    return (SortKey)bits << 32 | (unsigned)(count - 1 - index);
}

// ---------------------------------------------------------------------------------------------------------
// Radix selection, for a large k, in every column of a table at once. It finds the threshold a byte at a
// time, from the top: take the candidates that match the bytes found so far, count them by their next byte,
// and see in which of the 256 counts k runs out. With k = 5 and counts 2, 1, 4 for the bytes 255, 254, 253,
// the byte is 253, and the next round looks for the 2 largest of those 4.

constexpr int SELECT_DIGITS = 256;
constexpr int SELECT_ROWS = 512;  // to one block

struct Selection {
    const float *values;  // [rows, columns], or null if all are equal, so that the first rows win
    const uint8_t *mask;  // [rows, columns] nonzero for a candidate, or null if all are candidates
    int rows, columns, k;
};

struct SelectWorkspace {
    int *histogram;      // [SELECT_DIGITS, columns]; zero between uses
    SortKey *threshold;  // [columns] the result
    int *wanted;         // [columns] what is left of k
};

DEVICE bool is_candidate(const Selection &s, int row, int column) {
    return !s.mask || s.mask[(size_t)row * s.columns + column];
}

DEVICE SortKey key_at(const Selection &s, int row, int column) {
    return sort_key(s.values ? s.values[(size_t)row * s.columns + column] : 0, row, s.rows);
}

// A block takes 32 columns, one a lane, for some of the rows. Integer atomics give the same in any order.
static __global__ void count_digits_kernel(SelectWorkspace w, Selection s, int shift) {
    __shared__ int counts[SELECT_DIGITS][32];
    int lane = lane_id(), column = (int)blockIdx.y * 32 + lane, first = (int)blockIdx.x * SELECT_ROWS;
    for (int digit = warp_id(); digit < SELECT_DIGITS; digit += BLOCK_WARPS) counts[digit][lane] = 0;
    __syncthreads();
    SortKey found = column < s.columns ? w.threshold[column] : 0;
    int end = min(s.rows, first + SELECT_ROWS);
    for (int row = first + warp_id(); row < end && column < s.columns; row += BLOCK_WARPS) {
        if (!is_candidate(s, row, column)) continue;
        // Just the next byte, if the higher ones match.
        SortKey rest = (key_at(s, row, column) ^ found) >> shift;
        if (rest < SELECT_DIGITS) atomicAdd(&counts[rest][lane], 1);
    }
    __syncthreads();
    for (int digit = warp_id(); digit < SELECT_DIGITS; digit += BLOCK_WARPS) {
        if (counts[digit][lane] > 0) atomicAdd(&w.histogram[digit * s.columns + column], counts[digit][lane]);
    }
}

// A block takes a column, and a thread a digit, highest first. In a column with fewer than k candidates no
// digit is found, so its threshold stays 0 and all of them pass.
static __global__ void choose_digit_kernel(SelectWorkspace w, int columns, int k, int shift) {
    int column = (int)blockIdx.x, digit = SELECT_DIGITS - 1 - (int)threadIdx.x;
    int wanted = shift == 56 ? k : w.wanted[column], count = w.histogram[digit * columns + column];
    w.histogram[digit * columns + column] = 0;
    int above = block_prefix(count);
    bool runs_out = above < wanted && wanted <= above + count;
    if (runs_out) w.threshold[column] |= (SortKey)digit << shift;
    if (runs_out || (digit == 0 && above + count < wanted))
        w.wanted[column] = wanted - (runs_out ? above : 0);
}

static void find_thresholds(SelectWorkspace w, Selection s) {
    dim3 grid(ceil_div(s.rows, SELECT_ROWS), ceil_div(s.columns, 32));
    clear(w.threshold, s.columns);
    for (int shift = 56; shift >= 0; shift -= 8) {
        if (shift < 32 && (s.rows - 1) >> shift == 0) continue;  // that byte of the index is 0 in every key
        ENQUEUE(count_digits_kernel, grid, BLOCK, 0, w, s, shift);
        ENQUEUE(choose_digit_kernel, s.columns, SELECT_DIGITS, 0, w, s.columns, s.k, shift);
    }
}
