// Shuffles, votes and matches. Each lane offers its operands, and one function serves the whole warp.
#include "internal.h"
#include "intrinsics.h"

using namespace emu;

struct Offer {
    uint64_t value;
    int source_lane = 0;
    uint64_t result = 0;
};

static Offer &at(void *const offers[32], unsigned lane) {
    return *(Offer *)offers[lane];
}

static uint64_t join(const char *name, unsigned mask, Offer mine, WarpOperation operation) {
    warp_collective(name, mask, operation, &mine);
    return mine.result;
}

// Reading from a lane that takes no part is undefined, so it gives poison.
uint64_t emu::shuffle(unsigned mask, uint64_t value, int source_lane) {
    return join("a shuffle", mask, {value, source_lane & 31}, [](void *const *all, unsigned lanes) {
        FOR_LANES(lane, lanes) {
            int source = at(all, lane).source_lane;
            at(all, lane).result = lanes >> source & 1 ? at(all, source).value : ~(uint64_t)0;
        }
    });
}

unsigned emu::match_any(unsigned mask, uint64_t value) {
    return (unsigned)join("__match_any_sync", mask, {value}, [](void *const *all, unsigned lanes) {
        FOR_LANES(lane, lanes) {
            Offer &mine = at(all, lane);
            FOR_LANES(other, lanes) mine.result |= (uint64_t)(at(all, other).value == mine.value) << other;
        }
    });
}

unsigned __ballot_sync(unsigned mask, int vote) {
    return (unsigned)join("a vote", mask, {vote != 0}, [](void *const *all, unsigned lanes) {
        uint64_t votes = 0;
        FOR_LANES(lane, lanes) votes |= at(all, lane).value << lane;
        FOR_LANES(lane, lanes) at(all, lane).result = votes;
    });
}

void __syncwarp(unsigned mask) {
    join("__syncwarp", mask, {}, [](void *const *, unsigned) {});
}
