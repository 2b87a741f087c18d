// Kernel launches, and their limits.
#include "launch.h"

#include "internal.h"

namespace emu {

static std::map<const void *, int> allowances;  // of the kernels that have asked for one

// The dynamic shared memory that a kernel may have.
static size_t shared_allowance(const void *kernel, size_t static_bytes) {
    size_t allowed = allowances.count(kernel) ? allowances[kernel] : DEFAULT_SHARED_BYTES - static_bytes;
    return std::min(allowed, shared_memory_limit() - static_bytes);
}

void check_pointer_argument(const char *call, int position, const void *pointer) {
    if (!pointer || space_of(pointer) != Space::PAGEABLE) return;
    current_work = call;
    fault("argument %d, %p, is not in device memory", position, pointer);
}

void check_launch(const char *call, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                  size_t static_bytes) {
    current_work = call;
    if (!grid.x || !grid.y || !grid.z || grid.x > 0x7FFFFFFF || grid.y > 65535 || grid.z > 65535) {
        fault("a grid of %s blocks is empty or too large", xyz_text(grid).c_str());
    }
    double threads = (double)block.x * block.y * block.z;
    if (threads == 0 || threads > MAX_THREADS || block.z > 64) {
        fault("a block of %s threads is empty or too large", xyz_text(block).c_str());
    }
    if (shared_bytes > shared_allowance(kernel, static_bytes)) {
        fault("%zu bytes of dynamic shared memory are more than the kernel may have", shared_bytes);
    }
    current_work = nullptr;
}

void enqueue_kernel(const char *call, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                    cudaStream_t stream, const std::function<void()> &thread_body) {
    check_launch(call, kernel, grid, block, shared_bytes, 0);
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
    if (card.device == EMU_OLD_CODE) attr->ptxVersion = 75;
    attr->maxThreadsPerBlock = emu::MAX_THREADS;
    if (emu::on_attributes) emu::on_attributes(func, attr);
    attr->maxDynamicSharedSizeBytes = (int)emu::shared_allowance(func, attr->sharedSizeBytes);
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
