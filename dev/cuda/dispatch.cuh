// The two ends of an MoE layer. Dispatch turns the table of picks [N, E] into a list sorted by expert, with
// each expert's tokens in order. Combine adds each pick's result to its token.
//
// Atomics would make both short: one to take a place in the list, one to add a float. But the order of the
// list, and of each sum, would then change from run to run, and the rounding with it. No variant uses them.
#pragma once

#include "shapes.cuh"

// ---------------------------------------------------------------------------------------------------------
// Dispatch. It moves no activations: the products gather their own rows. The rate is of bytes: the table
// read once, and each pick's gate read and its three entries written.

namespace dispatch {

static int *counts;  // [chunks, E]

static void reference(size_t p, double *row) {
    row[0] = sorted.token[p];
    row[1] = sorted.gate[p];
    row[2] = sorted.place[p];
}

DEVICE bool is_pick(const Dispatch &d, int n, int e) {
    return n < d.N && d.route[(size_t)n * d.E + e] == KEPT;
}

DEVICE void put_pick(const Dispatch &d, int place, int n, int e) {
    int slot = 0;
    for (int earlier = 0; earlier < e; earlier++) slot += is_pick(d, n, earlier);
    d.token[place] = n;
    d.gate[place] = d.gates[(size_t)n * d.E + e];
    d.place[(size_t)n * d.slots + slot] = place;
}

// One block. An expert's picks start after those of the experts before it.
static __global__ void thread_kernel(Dispatch d) {
    int e = (int)threadIdx.x, count = 0;
    for (int n = 0; n < d.N && e < d.E; n++) count += is_pick(d, n, e);
    int place = block_prefix(count);
    if (e < d.E) d.start[e] = place;
    if (e == d.E - 1) d.start[d.E] = place + count;
    for (int n = 0; n < d.N && e < d.E; n++) {
        if (is_pick(d, n, e)) put_pick(d, place++, n, e);
    }
}

// The CPU's counting sort, with a thread for each expert: count its picks, then place them.
static void thread_per_expert() {
    ENQUEUE(thread_kernel, 1, round_up(E, 32), 0, routing);
}

// A block takes an expert. It counts its picks or, once `start` holds the offsets, places them.
static __global__ void block_kernel(int *counts, Dispatch d, bool placing) {
    int e = (int)blockIdx.x, done = 0;
    for (int first = 0; first < d.N; first += BLOCK) {
        int n = first + (int)threadIdx.x;
        bool picked = is_pick(d, n, e);
        int before = placing ? block_prefix(picked) : 0;
        if (picked && placing) put_pick(d, d.start[e] + done + before, n, e);
        done += __syncthreads_count(picked);
    }
    if (!placing && threadIdx.x == 0) counts[e] = done;
}

// Turns counts [chunks, E] into offsets within each expert's picks, and fills `start`.
static __global__ void __launch_bounds__(1024)
    scan_kernel(int *counts, int *start, int E, int chunks, int *arrivals) {
    scan_columns(counts, start, E, chunks);
    if (is_last_block(arrivals)) scan_totals(start, E);
}

static void counts_to_offsets(int chunks) {
    ENQUEUE(scan_kernel, ceil_div(E, 32), block_for_rows(chunks, shape.E), 0, counts, routing.start, shape.E,
            chunks, arrivals);
}

// `thread_per_expert` uses one SM, and goes through the tokens one by one because a place depends on the
// picks before it. A prefix sum finds the places of a whole block of tokens at once.
static void block_per_expert() {
    ENQUEUE(block_kernel, E, BLOCK, 0, counts, routing, false);
    counts_to_offsets(1);
    ENQUEUE(block_kernel, E, BLOCK, 0, counts, routing, true);
}

// In the trainer, this is the end of the router's kernel.
static __global__ void count_picks_kernel(int *counts, Dispatch d) {
    for (int e = (int)threadIdx.x; e < d.E; e += (int)blockDim.x) {
        counts[(size_t)blockIdx.x * d.E + e] = __popc(kept_tokens(d, block_chunk(d), e));
    }
}

// `block_per_expert` has only E blocks, each of which walks the whole batch down a column of the table, using
// one byte of each line that it fetches. The trainer divides the tokens instead, into chunks of 32. Each
// chunk counts its picks for every expert, a prefix sum over the chunks tells it where they go, and a lane
// for each expert puts them there.
static void chunks_of_tokens() {
    int chunks = (int)ceil_div(N, CHUNK);
    ENQUEUE(count_picks_kernel, chunks, block_for(shape.E), 0, counts, routing);
    counts_to_offsets(chunks);
    ENQUEUE(place_picks_kernel, chunks, 32, 0, routing, counts);
}

static const Variant variants[] = {
    {"thread_per_expert", thread_per_expert, 0},
    {"block_per_expert", block_per_expert, 0},
    {"chunks_of_tokens", chunks_of_tokens, 0},
};

static void set_up_and_climb() {
    counts = tensor_of<int>(E * ceil_div(N, CHUNK));
    climb({0, N * E + 4 * P * sizeof(int)}, P,
          {Output(routing.token, 1), Output(routing.gate, 1), Output(routing.place, 1)}, reference, variants,
          [] { poison(routing.start, E + 1); });
}

}  // namespace dispatch

// ---------------------------------------------------------------------------------------------------------
// Combine: out = residual + the sum of each token's rows of y [P, C]. The rate is of bytes: each of the three
// moved once.

namespace combining {

static Input<bf16> residual, y;
static bf16 *out;

static void reference(size_t n, double *row) {
    for (size_t c = 0; c < C; c++) {
        row[c] = residual[n * C + c];
        for (int i = 0; i < shape.k; i++) row[c] += y[sorted.place[n * shape.k + i] * C + c];
    }
}

static __global__ void scatter_kernel(bf16 *out, const bf16 *y, Dispatch d, int e, int C) {
    for (size_t p = d.start[e] + blockIdx.x; p < (size_t)d.start[e + 1]; p += gridDim.x) {
        bf16 *row = out + (size_t)d.token[p] * C;
        for (int c = (int)threadIdx.x; c < C; c += BLOCK)
            row[c] = (bf16)((float)row[c] + (float)y[p * C + c]);
    }
}

// Each pick adds itself to its token. No token picks an expert twice, so one expert at a time cannot collide.
static void scatter_by_expert() {
    CUDA_CHECK(cudaMemcpyAsync(out, residual.device, N * C * sizeof(bf16), cudaMemcpyDefault, stream));
    for (int e = 0; e < shape.E; e++) {
        ENQUEUE(scatter_kernel, 8 * card.multiProcessorCount, BLOCK, 0, out, y.device, routing, e, shape.C);
    }
}

static __global__ void token_kernel(bf16 *out, const bf16 *residual, const bf16 *y, Dispatch d, int C) {
    size_t n = blockIdx.x;
    for (int c = (int)threadIdx.x; c < C; c += BLOCK) {
        float total = (float)residual[n * C + c];
        for (int i = 0; i < d.kept[n]; i++) total += (float)y[(size_t)d.place[n * d.slots + i] * C + c];
        out[n * C + c] = (bf16)total;
    }
}

// `scatter_by_expert` is E launches, which read and write each row of `out` k times over. As a gather, each
// token looks up where its picks stand and sums them in a register. That is what dispatch keeps `place` for.
static void gather_by_token() {
    ENQUEUE(token_kernel, N, BLOCK, 0, out, residual.device, y.device, routing, shape.C);
}

// `gather_by_token` looks up a place for every 2 bytes that it reads. In the trainer a warp takes a token,
// and a lane reads eight numbers from each of several picks before it needs the first.
static void vectorized() {
    combine_alone(out, residual.device, y.device);
}

static const Variant variants[] = {
    {"scatter_by_expert", scatter_by_expert, 4 * BF16_ROUNDING},  // it rounds after each pick
    {"gather_by_token", gather_by_token, BF16_ROUNDING},
    {"vectorized", vectorized, BF16_ROUNDING},
};

static void set_up_and_climb() {
    residual = random_input<bf16>(N * C);
    y = random_input<bf16>(P * C);
    out = tensor_of<bf16>(N * C);
    climb({0, (P + 2 * N) * C * sizeof(bf16)}, N, {Output(out, C)}, reference, variants);
}

}  // namespace combining
