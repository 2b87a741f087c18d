// Device memory: allocating a model's tensors, and moving numbers between them and the host.
#pragma once

#include <stdlib.h>

#include <set>
#include <type_traits>
#include <vector>

#include "moe/cuda/stream.cuh"

// ---------------------------------------------------------------------------------------------------------
// Allocation

// A model takes its tensors twice: once to count the bytes, and once it is open to get them. Each tensor is
// an allocation of its own, so that the emulator and compute-sanitizer can see an overrun.
struct Pool {
    bool open;
    size_t bytes;
    std::set<void *> tensors;
    // For the message when memory runs out
    const char *use = "that the model needs", *remedy = "lower --batch and raise --grad-accum";
};

// Null while counting, and for no elements.
template <typename T>
T *pool_take(Pool *pool, size_t count) {
    if (!pool->open) pool->bytes += count * sizeof(T);
    if (!pool->open || count == 0) return nullptr;
    void *tensor;
    cudaError_t error = cudaMalloc(&tensor, count * sizeof(T));
    if (error == cudaErrorMemoryAllocation) {
        fail("the GPU ran out of memory short of the %s %s; %s", human_bytes(pool->bytes).text, pool->use,
             pool->remedy);
    }
    CUDA_CHECK(error);
    pool->tensors.insert(tensor);
    return (T *)tensor;
}

template <typename T>
void clear(T *tensor, size_t count) {
    if (tensor) CUDA_CHECK(cudaMemsetAsync(tensor, 0, count * sizeof(T), stream));
}

template <typename T>
T *pool_take_zeros(Pool *pool, size_t count) {
    T *tensor = pool_take<T>(pool, count);
    clear(tensor, count);
    return tensor;
}

inline void pool_free(Pool *pool) {
    for (void *tensor : pool->tensors) CUDA_CHECK(cudaFree(tensor));
}

// ---------------------------------------------------------------------------------------------------------
// Synchronous copies. Between two types, they convert on the host.

inline void copy_and_wait(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, kind, stream));
    CUDA_CHECK(cudaStreamSynchronize(stream));
}

template <typename Host, typename T>
void download(Host *values, const T *tensor, size_t count) {
    if constexpr (std::is_same_v<Host, T>) {
        copy_and_wait(values, tensor, count * sizeof(T), cudaMemcpyDeviceToHost);
    } else {
        std::vector<T> staged(count);
        download(staged.data(), tensor, count);
        for (size_t i = 0; i < count; i++) values[i] = (Host)staged[i];
    }
}

template <typename T, typename Host>
void upload(T *tensor, const Host *values, size_t count) {
    if constexpr (std::is_same_v<Host, T>) {
        copy_and_wait(tensor, values, count * sizeof(T), cudaMemcpyHostToDevice);
    } else {
        upload(tensor, std::vector<T>(values, values + count).data(), count);
    }
}

// `values` is not read while counting.
template <typename T>
T *pool_take_copy(Pool *pool, const T *values, size_t count) {
    T *tensor = pool_take<T>(pool, count);
    if (tensor) upload(tensor, values, count);
    return tensor;
}

// ---------------------------------------------------------------------------------------------------------
// Asynchronous copies

// A device array that the host refills for each step, by way of pinned memory. A graph reads what changes
// between its replays from one of these.
template <typename T>
struct PinnedUpload {
    T *device, *pinned;
    cudaEvent_t copied;

    ~PinnedUpload() {
        if (pinned) CUDA_CHECK(cudaFreeHost(pinned));
        if (copied) CUDA_CHECK(cudaEventDestroy(copied));
    }
};

template <typename T>
void pinned_create(PinnedUpload<T> *array, Pool *pool, size_t count) {
    array->device = pool_take<T>(pool, count);
    if (!pool->open) return;
    CUDA_CHECK(cudaMallocHost(&array->pinned, count * sizeof(T)));
    CUDA_CHECK(cudaEventCreateWithFlags(&array->copied, cudaEventDisableTiming));
}

// Waits only for the array's previous upload, so the host can stay a micro-batch ahead of the GPU.
template <typename T>
void pinned_upload(PinnedUpload<T> *array, const T *values, size_t count) {
    CUDA_CHECK(cudaEventSynchronize(array->copied));
    memcpy(array->pinned, values, count * sizeof(T));
    CUDA_CHECK(
        cudaMemcpyAsync(array->device, array->pinned, count * sizeof(T), cudaMemcpyHostToDevice, stream));
    CUDA_CHECK(cudaEventRecord(array->copied, stream));
}
