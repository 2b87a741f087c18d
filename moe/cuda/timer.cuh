// --profile on a GPU. An event follows each launch, and a lap charges the launches since the last to one op.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "moe/cuda/stream.cuh"

extern "C" {
#include "moe/core/profile.h"
}

struct TimerMark {
    cudaEvent_t event;
    const char *call;  // the launch that ends here, or null where timing starts
    Op op;
    Pass pass;
};

inline struct {
    std::vector<TimerMark> marks;
    size_t charged;  // the marks that have their op
    std::map<std::string, double> kernel_seconds;
} timer;

inline void timer_mark(const char *call, cudaStream_t stream) {
    TimerMark mark = {nullptr, call, OP_EMBED, FORWARD};
    CUDA_CHECK(cudaEventCreate(&mark.event));
    CUDA_CHECK(cudaEventRecord(mark.event, stream));
    timer.marks.push_back(mark);
}

// Times the launches that follow, or stops doing so. They may not be captured in a graph.
inline void timer_run(bool running) {
    after_launch = running ? timer_mark : nullptr;
    if (running) timer_mark(nullptr, stream);
#ifdef CUDA_SIMULATOR
    sim_profile(running);
#endif
}

inline void timer_lap(Op op, Pass pass) {
    for (; timer.charged < timer.marks.size(); timer.charged++) {
        timer.marks[timer.charged].op = op;
        timer.marks[timer.charged].pass = pass;
    }
}

inline double seconds_between(cudaEvent_t start, cudaEvent_t end) {
    float milliseconds;
    CUDA_CHECK(cudaEventSynchronize(end));
    CUDA_CHECK(cudaEventElapsedTime(&milliseconds, start, end));
    return milliseconds / 1e3;
}

// A launch's text up to the comma after the kernel and its template arguments.
inline std::string kernel_name(const char *call) {
    size_t length = strcspn(call, "<,");
    return {call, call[length] == '<' ? strcspn(call, ">") + 1 : length};
}

// Waits for the marks so far, and adds up their times.
inline void timer_collect(Profile *profile) {
    for (size_t i = 1; i < timer.marks.size(); i++) {
        const TimerMark &mark = timer.marks[i];
        if (!mark.call) continue;
        double seconds = seconds_between(timer.marks[i - 1].event, mark.event);
        profile->seconds[mark.op][mark.pass] += seconds;
        timer.kernel_seconds[kernel_name(mark.call)] += seconds;
    }
    for (const TimerMark &mark : timer.marks) CUDA_CHECK(cudaEventDestroy(mark.event));
    timer.marks.clear();
    timer.charged = 0;
}

// Bytes read and written in a second, by the best of a few copies that are far larger than the L2 cache.
inline double measure_bandwidth() {
    const size_t bytes = (size_t)512 << 20;
    char *memory;
    CUDA_CHECK(cudaMalloc(&memory, 2 * bytes));
    double best = 0;
    for (int trial = 0; trial < 5; trial++) {
        Profile copy = {};
        timer_mark(nullptr, stream);
        CUDA_CHECK(cudaMemcpyAsync(memory, memory + bytes, bytes, cudaMemcpyDeviceToDevice, stream));
        timer_mark("copy", stream);
        timer_collect(&copy);
        best = MAX(best, 2 * (double)bytes / copy.seconds[OP_EMBED][FORWARD]);
    }
    CUDA_CHECK(cudaFree(memory));
    return best;
}

// Prints the time by op and by kernel. Call it once the model's memory is free.
inline void timer_print(Profile *profile, double peak_flops, const Options *o) {
    std::multimap<double, std::string, std::greater<>> kernels;  // the slowest first
    for (const auto &[name, seconds] : timer.kernel_seconds) kernels.emplace(seconds, name);
    if (!EMULATED) {
        profile->peak_flops = peak_flops;
        profile->peak_bytes = measure_bandwidth();
    }
    timer.kernel_seconds.clear();
    profile_print(profile, o);
    fprintf(stderr, "\n%-48s %10s\n", "kernel", "ms a step");
    for (const auto &[seconds, name] : kernels) {
        fprintf(stderr, "%-48s %10.3f\n", name.c_str(), 1e3 * seconds / profile->steps);
    }
    if (EMULATED) fputs("These are the emulator's times on the CPU, and not a GPU's.\n", stderr);
#ifdef CUDA_SIMULATOR
    sim_print_profile(profile->steps);
#endif
}
