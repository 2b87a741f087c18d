// cudaMemcpy and cudaMemset, in their plain, asynchronous and two-dimensional forms.
#include "internal.h"

using emu::Space;

// Checks one end of a copy against the direction that the caller gave, and returns where it lies.
static Space check_end(const char *end, const void *pointer, size_t bytes, cudaMemcpyKind kind,
                       bool on_device) {
    Space space = emu::space_of(pointer);
    if (kind != cudaMemcpyDefault && space != Space::MANAGED && on_device != (space == Space::DEVICE)) {
        emu::fault("%s is %sin device memory, against the direction given", end, on_device ? "not " : "");
    }
    if (space != Space::PAGEABLE) emu::require_device_range(end, pointer, bytes);
    return space;
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
    if (width == 0 || height == 0) return cudaSuccess;
    if (width > dpitch || width > spitch) return cudaErrorInvalidValue;
    size_t source_bytes = (height - 1) * spitch + width;
    Space from = check_end("cudaMemcpy's source", src, source_bytes, kind,
                           kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
    Space to = check_end("cudaMemcpy's destination", dst, (height - 1) * dpitch + width, kind,
                         kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);

    // The host may reuse pageable memory as soon as the call returns. Pinned memory is read later.
    std::vector<char> staged;
    if (from == Space::PAGEABLE || to == Space::PAGEABLE)
        emu::refuse_during_capture("a copy of pageable memory");
    if (from == Space::PAGEABLE) staged.assign((const char *)src, (const char *)src + source_bytes);
    auto copy = [=, staged = std::move(staged)] {
        emu::open_allocation(src), emu::open_allocation(dst);
        const char *source = staged.empty() ? (const char *)src : staged.data();
        for (size_t row = 0; row < height; row++)
            memcpy((char *)dst + row * dpitch, source + row * spitch, width);
    };
    emu::enqueue("cudaMemcpy", stream, std::move(copy), false);
    if (to == Space::PAGEABLE) emu::synchronize("cudaMemcpy");
    return cudaSuccess;
}

cudaError_t cudaMemcpy2D(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                         size_t height, cudaMemcpyKind kind) {
    emu::refuse_during_capture("cudaMemcpy");
    cudaError_t error = cudaMemcpy2DAsync(dst, dpitch, src, spitch, width, height, kind, nullptr);
    emu::synchronize("cudaMemcpy");
    return error;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, cudaMemcpyKind kind) {
    return cudaMemcpy2D(dst, count, src, count, count, 1, kind);
}

cudaError_t cudaMemset2DAsync(void *devPtr, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
    if (width == 0 || height == 0) return cudaSuccess;
    if (width > pitch) return cudaErrorInvalidValue;
    emu::require_device_range("cudaMemset", devPtr, (height - 1) * pitch + width);
    emu::enqueue("cudaMemset", stream, [=] {
        for (size_t row = 0; row < height; row++) memset((char *)devPtr + row * pitch, value, width);
    });
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    return cudaMemset2DAsync(devPtr, count, value, count, 1, stream);
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    return cudaMemsetAsync(devPtr, value, count, nullptr);
}
