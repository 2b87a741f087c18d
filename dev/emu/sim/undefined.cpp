// A shuffle from a lane that takes no part in it gives an undefined value. That alone is no fault: in a sum
// over half a warp the upper lanes gather rubbish, and nobody asks for it. So the warp computes whatever
// follows from that value twice, from different bits. It is a fault to store, or branch on, a result that
// differs.
#include "dev/emu/sim/machine.h"

namespace sim {

constexpr uint32_t OTHER_BITS = ABSENT_BITS & 0x7F7F7F7F;  // far above 0, so that min and max both notice

// A lane that holds something else by now has been overwritten, as by a load, and is defined again.
static Undefined state_of(const Warp &warp, int index) {
    Undefined now = {warp.r[index], warp.r[index], {}};
    auto found = warp.undefined.find(index);
    FOR_LANES(lane, found == warp.undefined.end() ? 0 : ALL_LANES) {
        const Undefined &then = found->second;
        if (then.value[lane] != now.value[lane]) continue;
        now.otherwise[lane] = then.otherwise[lane], now.shuffles[lane] = then.shuffles[lane];
    }
    return now;
}

static void record(Warp &warp, int index, const Undefined &state) {
    warp.undefined[index] = state;
    if (memcmp(&state.value, &state.otherwise, sizeof(Row)) == 0) warp.undefined.erase(index);
}

void follow_shuffle(Warp &warp, unsigned lanes, int d, int a, const int sources[32]) {
    Undefined from = state_of(warp, a), to = state_of(warp, d);
    FOR_LANES(lane, lanes) {
        int source = sources[lane];
        bool absent = !(lanes >> source & 1);
        to.value[lane] = absent ? ABSENT_BITS : (uint32_t)from.value[source];
        to.otherwise[lane] = absent ? OTHER_BITS : (uint32_t)from.otherwise[source];
        to.shuffles[lane] = absent ? current_op->source : from.shuffles[source];
    }
    record(warp, d, to);
}

void follow_computation(Warp &warp, unsigned lanes, const Op &op) {
    auto followed = [&](int index) { return warp.undefined.count(index) > 0; };
    if (!followed(op.a) && !followed(op.b) && !followed(op.c) && !followed(op.d)) return;
    Undefined a = state_of(warp, op.a), b = state_of(warp, op.b), c = state_of(warp, op.c),
              d = state_of(warp, op.d);
    Row value = op.compute(a.value, b.value, c.value),
        otherwise = op.compute(a.otherwise, b.otherwise, c.otherwise);
    FOR_LANES(lane, lanes) {
        d.value[lane] = value[lane], d.otherwise[lane] = otherwise[lane];
        for (const Undefined *from : {&c, &b, &a}) {
            if (from->value[lane] != from->otherwise[lane]) d.shuffles[lane] = from->shuffles[lane];
        }
    }
    record(warp, op.d, d);
}

void require_defined(const Warp &warp, unsigned lanes, int value, int bits, const char *use) {
    if (!warp.undefined.count(value)) return;
    Undefined state = state_of(warp, value);
    FOR_LANES(lane, lanes) {
        if (!((state.value[lane] ^ state.otherwise[lane]) << (64 - bits))) continue;
        become(warp, lane);
        fault(
            "this thread %s a value that depends on a shuffle from an absent lane, at %s: the block lacks "
            "that lane, or it has returned, or the mask leaves it out",
            use, source_text(state.shuffles[lane]).c_str());
    }
}

}  // namespace sim
