#include "scheduler.h"

#include "internal.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emu {

int current_thread = -1;

struct Thread {
    Fiber fiber;  // made once, and used for this thread of every block
    uint3 index;
    const char *parked_at;
};

// Each of the first three holds a bit for each lane.
struct Warp {
    unsigned live;
    unsigned runnable;
    unsigned in_collective;
    unsigned masks[32];
    WarpOperation operations[32];
    void *operands[32];
};

static Fiber host;
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static int warp_count, live_threads;
static unsigned runnable_warps;

static const std::function<void()> *running;  // what each thread runs
static bool reversed;                         // the order of the blocks, and of their threads

static struct {
    int arrived, votes;
    int result;  // the votes at the barrier that opened last
    const char *file;
    int line;
} gate;

// ---------------------------------------------------------------------------------------------------------
// Taking turns

static int first_of(unsigned set) {
    return reversed ? 31 - __builtin_clz(set) : __builtin_ctz(set);
}

static void become(int thread) {
    current_thread = thread;
    threadIdx = threads[thread].index;
}

static Fiber *choose_next() {
    int warp = first_of(runnable_warps);
    become(32 * warp + first_of(warps[warp].runnable));
    return &threads[current_thread].fiber;
}

[[noreturn]] static void report_deadlock() {
    int warp = 0;
    while (!warps[warp].live) warp++;
    int stuck = 32 * warp + __builtin_ctz(warps[warp].live);
    become(stuck);
    fault("deadlock: this thread waits at %s for others that wait elsewhere", threads[stuck].parked_at);
}

static void switch_to_first_runnable(Fiber *from) {
    if (!runnable_warps && live_threads) report_deadlock();
    Fiber *to = runnable_warps ? choose_next() : &host;
    if (to != from) fiber_switch(from, to);
}

// Takes the current thread off the runnable ones, calls on_stop(), which returns true if it may have woken
// some, and passes the turn on. This is the emulator's hottest code: most turns go straight to the next lane.
template <typename Function>
static inline void stop(const char *what, Function on_stop) {
    int self = current_thread, warp = self >> 5;
    unsigned others = warps[warp].runnable & ~(1u << (self & 31));
    warps[warp].runnable = others;
    threads[self].parked_at = what;
    if (!others) runnable_warps &= ~(1u << warp);
    if (on_stop() || !others) return switch_to_first_runnable(&threads[self].fiber);
    int next = 32 * warp + first_of(others);
    become(next);
    fiber_switch(&threads[self].fiber, &threads[next].fiber);
}

void park(const char *what) {
    stop(what, [] { return true; });
}

void wake(int warp, unsigned lanes) {
    warps[warp].runnable |= lanes & warps[warp].live;
    if (warps[warp].runnable) runnable_warps |= 1u << warp;
}

// ---------------------------------------------------------------------------------------------------------
// Barriers and warp collectives. As on hardware, neither waits for a thread that has ended.

static bool open_gate_if_complete() {
    if (gate.arrived == 0 || gate.arrived != live_threads) return false;
    gate.result = gate.votes;
    gate.arrived = gate.votes = 0;
    for (int warp = 0; warp < warp_count; warp++) wake(warp, ~0u);
    return true;
}

int barrier(const char *file, int line, bool vote) {
    if (gate.arrived && line != gate.line) {
        fault("divergent barrier: this thread is at %s:%d and others are at %s:%d", file, line, gate.file,
              gate.line);
    }
    gate.file = file;
    gate.line = line;
    gate.arrived++;
    gate.votes += vote;
    stop("__syncthreads", open_gate_if_complete);
    return gate.result;
}

// Runs the collective that `lane` has joined, if all the live lanes of its mask have joined the same one.
static bool run_collective(Warp &warp, int lane) {
    unsigned lanes = warp.masks[lane] & warp.live;
    unsigned agreeing = 0;
    for (int other = 0; other < 32; other++) {
        bool same =
            (warp.masks[other] == warp.masks[lane]) & (warp.operations[other] == warp.operations[lane]);
        agreeing |= (unsigned)same << other;
    }
    if (lanes & ~(agreeing & warp.in_collective)) return false;
    warp.in_collective &= ~lanes;
    warp.operations[lane](warp.operands, lanes);
    wake((int)(&warp - warps), lanes);
    return true;
}

void warp_collective(const char *name, unsigned mask, WarpOperation operation, void *operands) {
    Warp &warp = warps[current_thread >> 5];
    int lane = current_lane();
    if (!(mask >> lane & 1)) fault("%s: the mask %#x leaves out the calling lane", name, mask);
    warp.masks[lane] = mask;
    warp.operations[lane] = operation;
    warp.operands[lane] = operands;
    warp.in_collective |= 1u << lane;
    stop(name, [&] { return !(mask & warp.live & ~warp.in_collective) && run_collective(warp, lane); });
}

// ---------------------------------------------------------------------------------------------------------
// Threads, blocks and the grid

static void end_thread() {
    Warp &warp = warps[current_thread >> 5];
    warp.live &= ~(1u << current_lane());
    live_threads--;
    drop_pending_copies();
    stop("its end", [&] {
        bool woke = open_gate_if_complete();
        FOR_LANES(lane, warp.in_collective) {
            if (warp.in_collective >> lane & 1) woke |= run_collective(warp, (int)lane);
        }
        return woke;
    });
}

void thread_main() {
    for (;;) {
        (*running)();
        end_thread();  // returns when a later block needs this thread
    }
}

static void run_block(int thread_count) {
    live_threads = thread_count;
    for (int warp = 0; warp < warp_count; warp++) {
        int missing_lanes = warp == warp_count - 1 ? -thread_count & 31 : 0;
        warps[warp].live = ~0u >> missing_lanes;
        wake(warp, ~0u);
    }
    fiber_switch(&host, choose_next());
    current_thread = -1;
}

uint3 unflatten(size_t position, dim3 shape) {
    return {(unsigned)(position % shape.x), (unsigned)(position / shape.x % shape.y),
            (unsigned)(position / shape.x / shape.y)};
}

void for_each_block(size_t shared_bytes, const std::function<void()> &run) {
    reversed = choice_from_environment("EMU_ORDER", {"forward", "reverse"});  // a test may change it
    size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
    for (size_t turn = 0; turn < blocks; turn++) {
        blockIdx = unflatten(reversed ? blocks - 1 - turn : turn, gridDim);
        shared_memory_prepare_block(shared_bytes);
        reset_hopper_state();
        run();
    }
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread_body) {
    running = &thread_body;
    gridDim = grid;
    blockDim = block;
    int thread_count = (int)(blockDim.x * blockDim.y * blockDim.z);
    warp_count = (thread_count + 31) / 32;
    for (int thread = 0; thread < thread_count; thread++) {
        if (!threads[thread].fiber.stack) threads[thread].fiber = fiber_create();
        threads[thread].index = unflatten(thread, blockDim);
    }
    for_each_block(shared_bytes, [&] { run_block(thread_count); });
}

}  // namespace emu
