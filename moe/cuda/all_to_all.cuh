// Expert parallelism's all-to-all. The dispatch moves each pick's row from its source, the rank that has its
// token, to the rank that has its expert. The combine moves a row back.
//
// A source sorts its picks by expert, and the receiver by expert and then by source. So each (source, expert)
// pair is one run of rows on both sides, and one message. With two ranks, A and B, and two experts on each:
//
//     A sends      A0 A1 A2 A3           A receives   A0 B0 A1 B1
//     B sends      B0 B1 B2 B3           B receives   A2 B2 A3 B3
#pragma once

#include <limits.h>

#include <initializer_list>

#include "moe/cuda/memory.cuh"
#include "moe/cuda/nccl.cuh"

// ---------------------------------------------------------------------------------------------------------
// Buffers that grow with the load

template <typename T>
struct Growing {
    T *data;
    size_t capacity;
};

// Makes room for `count` elements, and may lose the contents. It takes an eighth more than it is asked for,
// so that a slowly rising load seldom needs another allocation.
template <typename T>
void grow(Pool *pool, Growing<T> *buffer, size_t count) {
    if (buffer->data && count <= buffer->capacity) return;
    pool->tensors.erase(buffer->data);
    CUDA_CHECK(cudaFree(buffer->data));
    size_t capacity = count + count / 8 + 1;
    pool->bytes += (capacity - buffer->capacity) * sizeof(T);
    *buffer = {pool_take<T>(pool, capacity), capacity};
}

// ---------------------------------------------------------------------------------------------------------
// The all-to-all

// Where one layer's picks go, in one micro-batch.
struct AllToAllPlan {
    int E, local_experts;     // experts in all, and on one rank
    std::vector<int> starts;  // [group, E + 1] each rank's Dispatch.start
    int *gathered;            // the same, on the device
    int *received_start;  // [local_experts + 1] on the device: where each local expert's received picks begin
    int sent, received;   // picks from this rank, and to it; both include its own
    int most_received;    // of any rank in the group

    int start(int source, int expert) const { return starts[(size_t)source * (E + 1) + expert]; }
    int count(int source, int expert) const { return start(source, expert + 1) - start(source, expert); }
};

// All-gathers each rank's counts of picks by expert. The host waits, as it must tell NCCL the sizes.
inline void plan_all_to_all(AllToAllPlan *plan, Communicator group, const int *start) {
    size_t row = (plan->E + 1) * sizeof(int);
    plan->starts.resize((size_t)group.size * (plan->E + 1));
    nccl_group("counts", [&] { all_gather(group, plan->gathered, start, row); });
    download(plan->starts.data(), plan->gathered, plan->starts.size());

    std::vector<size_t> before(plan->E + 1);  // the whole group's picks of experts 0 to e - 1
    for (int e = 0; e <= plan->E; e++) {
        for (int source = 0; source < group.size; source++) before[e] += plan->start(source, e);
    }
    size_t most = 0;
    for (int e = 0; e < plan->E; e += plan->local_experts)
        most = MAX(most, before[e + plan->local_experts] - before[e]);
    if (most > INT_MAX / 2) fail("%zu picks go to one rank; lower --batch and raise --grad-accum", most);

    const size_t *ours = &before[group.rank * plan->local_experts];
    std::vector<int> received_start(plan->local_experts + 1);
    for (int e = 0; e <= plan->local_experts; e++) received_start[e] = (int)(ours[e] - ours[0]);
    upload(plan->received_start, received_start.data(), received_start.size());
    plan->sent = plan->start(group.rank, plan->E);
    plan->received = received_start.back();
    plan->most_received = (int)most;
}

// A rank's memory for the R picks that the group sends to its experts.
template <typename Real>
struct ExpertParallel {
    // What one layer has received, kept for the backward pass.
    struct Received {
        AllToAllPlan plan;
        Growing<Real> x, pre;  // [R, C] and [R, U]
        Growing<float> gate;   // [R]
    };
    std::vector<Received> layers;  // with no backward pass to come, one serves them all

    // Scratch
    Growing<Real> h, y, dout;         // [R, F], [R, C] and [R, C]
    Growing<float> dgate, workspace;  // experts_backward's
    float *staging;                   // for download_shards
    Pool buffers = {true,
                    0,
                    {},
                    "for the tokens sent to its experts",
                    "set --capacity-factor, or lower --batch and raise --grad-accum"};

    Received &of_layer(int l) { return layers[l % layers.size()]; }
};

// A tensor with a row for each pick, as the source holds it and as the experts' rank does.
struct Payload {
    char *at_source, *at_experts;
    size_t row_bytes;

    template <typename T>
    Payload(T *sent, const Growing<T> &received, int width)
        : at_source((char *)sent), at_experts((char *)received.data), row_bytes(width * sizeof(T)) {}
};

enum Direction { DISPATCH, COMBINE };  // to the experts, and back to the sources

// Returns the bytes sent to other ranks. Both sides know which runs are empty, and leave them out.
// It goes in rounds, one for each of a rank's experts, so that an NCCL group has one message for each peer.
// NCCL 2.28 may split a longer group differently on each rank, and uneven messages can then deadlock.
inline size_t all_to_all(Direction direction, std::initializer_list<Payload> payloads,
                         const AllToAllPlan &plan, Communicator group) {
    size_t sent = 0;
    auto move = [&](bool sending, char *rows, size_t bytes, int peer) {
        if (bytes > 0) send_or_receive(group, sending, rows, bytes, peer);
        if (sending && peer != group.rank) sent += bytes;
    };
    for (const Payload &payload : payloads) {
        char *received = payload.at_experts;
        for (int local = 0; local < plan.local_experts; local++) {
            nccl_group("exchange", [&] {
                for (int peer = 0; peer < group.size; peer++) {
                    int theirs = peer * plan.local_experts + local;
                    int ours = group.rank * plan.local_experts + local;
                    char *own = payload.at_source + plan.start(group.rank, theirs) * payload.row_bytes;
                    move(direction == DISPATCH, own, plan.count(group.rank, theirs) * payload.row_bytes,
                         peer);
                    size_t bytes = plan.count(peer, ours) * payload.row_bytes;
                    move(direction == COMBINE, received, bytes, peer);
                    received += bytes;
                }
            });
        }
    }
    return sent;
}

// ---------------------------------------------------------------------------------------------------------
// Reading a tensor that is sharded over the group

constexpr size_t STAGED_FLOATS = 1 << 20;

// Each rank holds `size` of its elements, in `shard`. All of the group call this, and all get the values.
inline void download_shards(float *values, const float *shard, size_t size, size_t offset, size_t count,
                            float *staging, Communicator group) {
    for (size_t done = 0, part = 0; done < count; done += part) {
        size_t owner = (offset + done) / size, first = (offset + done) % size;
        part = MIN(MIN(count - done, size - first), STAGED_FLOATS);
        nccl_group("shards",
                   [&] { broadcast(group, staging, shard + first, part * sizeof(float), (int)owner); });
        download(values + done, staging, part);
    }
}
