// Runs a grid: one block at a time, with each of the block's threads on a fiber of its own.
//
// A thread runs until it ends or parks. The first runnable thread always goes next (the last, in reverse), so
// one warp gets as far ahead of the others as the barriers allow. A missing barrier then sees stale data.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emu {

constexpr int MAX_THREADS = 1024;

extern int current_thread;  // counted through the block; -1 outside a kernel
extern char *dynamic_shared_memory;
extern size_t dynamic_shared_bytes;

inline int current_lane() {
    return current_thread & 31;
}

// launch.cpp. `call` is the text of the launch, which starts with the kernel's name.
void enqueue_kernel(const char *call, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                    cudaStream_t stream, std::initializer_list<const void *> pointers,
                    const std::function<void()> &thread_body);

// Stops the current thread until another wakes it. If none ever does, the report says that it waits at
// `what`.
void park(const char *what);
void wake(int warp, unsigned lanes);

// __syncthreads. Returns the number of threads whose `vote` was true.
int barrier(const char *file, int line, bool vote);

// Parks until the live lanes of `mask` have all arrived, each with its own `operands`. The last of them runs
// operation(operands by lane, lanes present) for the whole warp.
typedef void (*WarpOperation)(void *const operands[32], unsigned lanes);
void warp_collective(const char *name, unsigned mask, WarpOperation operation, void *operands);

// Reports a fault, with the kernel, block and thread that are running, and exits with status 1.
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace emu
