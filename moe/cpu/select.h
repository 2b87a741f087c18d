// Top-k selection. Every routing decision on the CPU is keep_largest or mark_top_k.
#pragma once

#include "moe/base/constants.h"
#include "moe/cpu/matrix.h"

typedef struct {
    real key;
    int index;
} Candidate;

INLINE bool beats(Candidate a, Candidate b) {
    return (a.key > b.key) | ((a.key == b.key) & (a.index < b.index));
}

// Moves the `keep` largest of `count` candidates to the front, in no order. Ties go to the lowest index.
// This is quickselect, with a partition that does not branch.
static void keep_largest(Candidate *list, int count, int keep) {
    int low = 0, high = count;
    while (low < keep && keep < high) {
        int middle = low + (high - low) / 2;
        Candidate pivot = list[middle];
        list[middle] = list[high - 1];
        int split = low;
        for (int i = low; i < high - 1; i++) {
            Candidate next = list[i];
            list[i] = list[split];
            list[split] = next;
            split += beats(next, pivot);
        }
        list[high - 1] = list[split];
        list[split] = pivot;
        low = split < keep ? split + 1 : low;
        high = split < keep ? high : split;
    }
}

// `marks` has the shape of `scores`. Each row gets a 1 at its k largest score + bias, and 0 elsewhere. Ties
// go to the lowest index, and the bias may be NULL. Rows are short, so each takes a SIMD lane.
static void mark_top_k(uint8_t *marks, Matrix scores, const real *bias, int k) {
    int E = scores.cols;
    memset(marks, 0, (size_t)scores.rows * E);
    for (int first = 0; first < scores.rows; first += LANES) {
        int rows = MIN(LANES, scores.rows - first);
        vec keys[MAX_EXPERTS];
        if (rows < LANES) memset(keys, 0, E * sizeof(vec));
        copy_transposed(matrix((real *)keys, E, LANES), rows_of(scores, first, rows));
        for (int e = 0; e < E && bias; e++) keys[e] += bias[e];
        for (int i = 0; i < k; i++) {  // each round takes out every lane's largest key
            vec best = keys[0];
            ivec where = {0}, index = {0};
            for (int e = 1; e < E; e++) {
                ivec better = keys[e] > best;
                index += 1;
                best = (vec)((better & (ivec)keys[e]) | (~better & (ivec)best));
                where = (better & index) | (~better & where);
            }
            for (int row = 0; row < rows; row++) {
                marks[(size_t)(first + row) * E + where[row]] = 1;
                ((real *)keys)[where[row] * LANES + row] = -INFINITY;
            }
        }
    }
}

// Lists where `mark` stands among `count` marks, and returns how often. memchr skips the rest quickly.
static inline int find_all(int *indices, const uint8_t *marks, size_t count, uint8_t mark) {
    int found = 0;
    for (const uint8_t *at = marks; (at = memchr(at, mark, marks + count - at)); at++)
        indices[found++] = (int)(at - marks);
    return found;
}
