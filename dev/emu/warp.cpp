// Shuffles, votes and matches. Each lane offers its operands, and one function serves the whole warp.
#include "internal.h"
#include "intrinsics.h"

using namespace emu;

namespace {

struct Operands {
    uint64_t value;
    int source_lane = 0;
    uint64_t result = 0;
};

uint64_t join(const char *name, unsigned mask, WarpOperation operation, Operands mine) {
    warp_collective(name, mask, operation, &mine);
    return mine.result;
}

// Reading from a lane that takes no part is undefined, so it gives poison.
void run_shuffle(void *const operands[32], unsigned lanes) {
    auto *all = (Operands *const *)operands;
    FOR_LANES(lane, lanes) {
        int source = all[lane]->source_lane;
        all[lane]->result = lanes >> source & 1 ? all[source]->value : ~(uint64_t)0;
    }
}

void run_ballot(void *const operands[32], unsigned lanes) {
    auto *all = (Operands *const *)operands;
    uint64_t votes = 0;
    FOR_LANES(lane, lanes) votes |= all[lane]->value << lane;
    FOR_LANES(lane, lanes) all[lane]->result = votes;
}

void run_match_any(void *const operands[32], unsigned lanes) {
    auto *all = (Operands *const *)operands;
    FOR_LANES(lane, lanes) {
        FOR_LANES(other, lanes)
        all[lane]->result |= (uint64_t)(all[other]->value == all[lane]->value) << other;
    }
}

}  // namespace

uint64_t emu::shuffle(unsigned mask, uint64_t value, int source_lane) {
    return join("a shuffle", mask, run_shuffle, {value, source_lane & 31});
}

unsigned emu::match_any(unsigned mask, uint64_t value) {
    return (unsigned)join("__match_any_sync", mask, run_match_any, {value});
}

unsigned __ballot_sync(unsigned mask, int vote) {
    return (unsigned)join("a vote", mask, run_ballot, {vote != 0});
}

void __syncwarp(unsigned mask) {
    join("__syncwarp", mask, [](void *const *, unsigned) {}, {});
}
