// The picks that a grouped GEMM works on, and how its blocks share them.
#pragma once

#include "moe/cuda/warp.cuh"

// A list of picks sorted by expert. It is all that the experts know of the routing.
struct Picks {
    int E;
    int max_count;      // a bound on start[E], which the host never learns
    int max_load;       // and one on any one expert's picks
    const int *start;   // [E + 1] expert e has picks start[e] up to start[e + 1]
    const int *token;   // [P] each pick's token; null if pick p is token p
    const float *gate;  // [P]; null if all are 1
};

// ---------------------------------------------------------------------------------------------------------
// Scheduling. Each expert's picks are cut into segments of some size, and a block works on one segment.
//
// The host does not know the loads, so it launches the worst case. Expert e's segments get the indices from
// start[e] / size + e on, which leaves room for all of them and for at least one, so a block can find its own
// without a table. With size 128 and loads 300, 0, 50: indices 0-2 are expert 0's, index 3 is expert 1's and
// is empty, and index 4 is expert 2's.

struct Segment {
    int expert, number;  // number 0 is the expert's first
    int first, count;    // of its picks; the count is 0 or less at an unused index
};

static size_t count_segments(const Picks &picks, int size) {
    return picks.max_count / size + picks.E;
}

// The whole warp calls it, and each lane looks at every 32nd expert.
DEVICE Segment find_segment(const Picks &picks, int index, int size) {
    int begun = 0;
#pragma unroll 2
    for (int e = lane_id(); e < picks.E; e += 32) begun += picks.start[e] / size + e <= index;
    int e = warp_sum(begun) - 1, number = index - (picks.start[e] / size + e);
    int first = picks.start[e] + number * size;
    return {e, number, first, min(size, picks.start[e + 1] - first)};
}
