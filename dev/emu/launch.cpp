// Kernel launches, and their limits.
#include "internal.h"

namespace emu {

static std::map<const void *, int> allowances;  // of the kernels that have asked for one

void check_launch(const char *call, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes) {
    cudaFuncAttributes limits;
    cudaFuncGetAttributes(&limits, kernel);
    current_work = call;
    if (!grid.x || !grid.y || !grid.z || grid.x > 0x7FFFFFFF || grid.y > 65535 || grid.z > 65535) {
        fault("a grid of %s blocks is empty or too large", xyz_text(grid).c_str());
    }
    double threads = (double)block.x * block.y * block.z;
    if (threads == 0 || threads > MAX_THREADS || block.z > 64) {
        fault("a block of %s threads is empty or too large", xyz_text(block).c_str());
    }
    if (threads > limits.maxThreadsPerBlock) {
        fault("a block has more threads than the %d that the kernel may have", limits.maxThreadsPerBlock);
    }
    if (shared_bytes > (size_t)limits.maxDynamicSharedSizeBytes) {
        fault("%zu bytes of dynamic shared memory are more than the kernel may have", shared_bytes);
    }
    current_work = nullptr;
}

void enqueue_kernel(const char *call, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                    cudaStream_t stream, std::initializer_list<const void *> pointers,
                    const std::function<void()> &thread_body) {
    for (const void *const &pointer : pointers) {
        if (!pointer || space_of(pointer) != Space::PAGEABLE) continue;
        current_work = call;
        fault("argument %td, %p, is not in device memory", &pointer - pointers.begin() + 1, pointer);
    }
    check_launch(call, kernel, grid, block, shared_bytes);
    enqueue(call, stream, [=] {
        run_grid(grid, block, shared_bytes, thread_body);
        check_allocation_edges();
    });
}

}  // namespace emu

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attr, const void *func) {
    *attr = {};
    const emu::Settings &card = emu::settings();
    attr->ptxVersion = card.code_capability ? card.code_capability : card.capability;
    if (card.device == emu::Device::OLD_CODE) attr->ptxVersion = 75;
    attr->maxThreadsPerBlock = emu::MAX_THREADS;
    if (emu::on_attributes) emu::on_attributes(func, attr);
    int fixed = (int)attr->sharedSizeBytes;
    int allowed = emu::allowances.count(func) ? emu::allowances[func] : emu::DEFAULT_SHARED_BYTES - fixed;
    attr->maxDynamicSharedSizeBytes = std::min(allowed, (int)emu::shared_memory_limit() - fixed);
    return cudaSuccess;
}

// By threads and shared memory alone: only ptxas knows the registers.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks, const void *func,
                                                                   int blockSize, size_t dynamicSMemSize,
                                                                   unsigned) {
    if (blockSize < 1) return cudaErrorInvalidValue;
    cudaDeviceProp card;
    cudaFuncAttributes kernel;
    cudaGetDeviceProperties(&card, 0);
    cudaFuncGetAttributes(&kernel, func);
    size_t shared = std::max<size_t>(kernel.sharedSizeBytes + dynamicSMemSize, 1);
    *numBlocks = std::min({card.maxBlocksPerMultiProcessor,
                           card.maxThreadsPerMultiProcessor / 32 / ((blockSize + 31) / 32),
                           (int)(card.sharedMemPerMultiprocessor / shared)});
    if (blockSize > kernel.maxThreadsPerBlock) *numBlocks = 0;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value) {
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if ((size_t)value > emu::shared_memory_limit()) return cudaErrorInvalidValue;
    emu::allowances[func] = value;
    return cudaSuccess;
}
