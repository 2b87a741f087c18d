// The one stream. Every launch and copy goes on it, so each starts when the one before it has ended.
#pragma once

#include "moe/cuda.cuh"

inline cudaStream_t stream;

// Until then it is CUDA's default stream, which a graph cannot capture.
inline void stream_open() {
    if (!stream) CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

// ENQUEUE(kernel, grid, block, shared_bytes, arguments...) is a LAUNCH on that stream.
#define ENQUEUE(...) enqueue_kernel(#__VA_ARGS__, __FILE__, __LINE__, __VA_ARGS__)

template <typename... Parameters>
void enqueue_kernel(const char *call, const char *file, int line, void (*kernel)(Parameters...), dim3 grid,
                    dim3 block, size_t shared_bytes, std::decay_t<Parameters>... arguments) {
    launch_kernel(call, file, line, kernel, grid, block, shared_bytes, stream, arguments...);
}
