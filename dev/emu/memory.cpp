// Device and pinned memory. Each allocation has pages of its own, poisoned with 0xFF, between two guards:
//
//   | guard | padding | the allocation, aligned to 16 | under 16 bytes of padding | guard |
//
// Device pages can be touched only while the queue of work runs, so the host faults on them.
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

namespace emu {

// By first byte. Never destroyed, because the program's own destructors may still free memory.
static auto &allocations = *new std::map<const char *, Allocation>;
static size_t device_bytes_in_use;
static bool device_open;

// ---------------------------------------------------------------------------------------------------------
// Pages

// The first of the pages that hold what map_between_guards(bytes) gave at `begin`, and their size.
static std::pair<char *, size_t> pages_of(const Allocation &allocation) {
    size_t bytes = round_up(allocation.bytes, getpagesize());
    return {allocation.begin + round_up(allocation.bytes, 16) - bytes, bytes};
}

char *map_between_guards(size_t bytes) {
    install_fault_handler();
    size_t usable = round_up(bytes, getpagesize());
    size_t total = usable + 2 * GUARD_BYTES;
    void *mapping = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char *pages = (char *)mapping + GUARD_BYTES;
    if (mprotect(pages, usable, PROT_READ | PROT_WRITE) != 0) {
        munmap(mapping, total);
        return nullptr;
    }
    return pages + usable - round_up(bytes, 16);
}

static void set_open(Allocation &allocation, bool open) {
    if (allocation.space != Space::DEVICE || allocation.open == open) return;
    auto [pages, size] = pages_of(allocation);
    int access = open ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (mprotect(pages, size, access) != 0) fault("cannot change the protection of device memory");
    allocation.open = open;
}

void open_device_memory(bool open) {
    if (open && device_open) return;
    device_open = open;
    for (auto &[begin, allocation] : allocations) set_open(allocation, open);
}

void open_allocation(const void *pointer) {
    if (Allocation *allocation = find_allocation(pointer, 0)) set_open(*allocation, true);
}

// ---------------------------------------------------------------------------------------------------------
// Checks

// Registered host memory has no guards, so a pointer into it may be within the margin of another allocation.
Allocation *find_allocation(const void *pointer, size_t margin) {
    for (size_t reach : {(size_t)0, margin}) {
        auto next = allocations.upper_bound((const char *)pointer + reach);
        if (next == allocations.begin()) continue;
        Allocation &allocation = (--next)->second;
        if ((const char *)pointer <= allocation.begin + allocation.bytes + reach) return &allocation;
    }
    return nullptr;
}

Space space_of(const void *pointer) {
    const Allocation *allocation = find_allocation(pointer, 0);
    return allocation ? allocation->space : Space::PAGEABLE;
}

void require_device_range(const char *what, const void *pointer, size_t bytes) {
    const Allocation *allocation = find_allocation(pointer, 0);
    if (!allocation) fault("%s: %p is not in device memory", what, pointer);
    size_t offset = (const char *)pointer - allocation->begin;
    if (bytes > allocation->bytes - offset) {
        fault("%s: overrun: %zu bytes from byte %zu of an allocation of %zu", what, bytes, offset,
              allocation->bytes);
    }
}

static void check_padding(const Allocation &allocation, const char *from, const char *to) {
    const char *written = std::find_if(from, to, [](uint8_t byte) { return byte != 0xFF; });
    if (written == to) return;
    fault("overrun: byte %td of an allocation of %zu was written", written - allocation.begin,
          allocation.bytes);
}

// A stray write beside an allocation lands in its padding, where no guard can catch it.
void check_allocation_edges() {
    for (auto &[begin, allocation] : allocations) {
        auto [pages, size] = pages_of(allocation);
        check_padding(allocation, std::max<const char *>(begin - 16, pages), begin);
        check_padding(allocation, begin + allocation.bytes, pages + size);
    }
}

void report_if_near_allocation(const char *address) {
    Allocation *allocation = find_allocation(address, GUARD_BYTES);
    if (!allocation) return;
    ptrdiff_t offset = address - allocation->begin;
    if ((size_t)offset >= allocation->bytes) {
        fault("overrun: byte %td of an allocation of %zu", offset, allocation->bytes);
    }
    if (!device_open) {
        fault("the host touched device memory: byte %td of an allocation of %zu", offset, allocation->bytes);
    }
}

// ---------------------------------------------------------------------------------------------------------
// Allocation

static size_t free_device_bytes() {
    return settings().memory > device_bytes_in_use ? settings().memory - device_bytes_in_use : 0;
}

char *map_allocation(size_t bytes, Space space) {
    Allocation allocation = {map_between_guards(bytes), bytes, space};
    if (!allocation.begin) return nullptr;
    auto [pages, size] = pages_of(allocation);
    madvise(pages, size, MADV_HUGEPAGE);  // a hint: large pages are quicker to fill and protect
    memset(pages, 0xFF, size);
    set_open(allocation, false);
    if (space == Space::DEVICE) device_bytes_in_use += bytes;
    allocations.emplace(allocation.begin, allocation);
    return allocation.begin;
}

void register_host_memory(char *begin, size_t bytes) {
    allocations.erase(begin);
    if (bytes) allocations.emplace(begin, Allocation{begin, bytes, Space::PINNED});
}

static cudaError_t allocate(const char *caller, void **pointer, size_t bytes, Space space) {
    refuse_during_capture(caller);
    *pointer = nullptr;
    if (bytes == 0) return cudaSuccess;
    if (space != Space::DEVICE || bytes <= free_device_bytes()) *pointer = map_allocation(bytes, space);
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

// The pages are given back but their addresses stay reserved, so a use after the free faults.
static cudaError_t release(const char *caller, void *pointer, Space space) {
    synchronize(caller);
    if (!pointer) return cudaSuccess;
    const Allocation *allocation = find_allocation(pointer, 0);
    if (!allocation || allocation->begin != pointer || allocation->space != space) {
        fault("%s: %p is not the start of a live allocation of that kind", caller, pointer);
    }
    auto [pages, size] = pages_of(*allocation);
    if (mmap(pages, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        fault("%s: cannot give the pages back", caller);
    }
    if (space == Space::DEVICE) device_bytes_in_use -= allocation->bytes;
    allocations.erase((const char *)pointer);
    return cudaSuccess;
}

}  // namespace emu

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    return emu::allocate("cudaMalloc", devPtr, size, emu::Space::DEVICE);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return emu::allocate("cudaMallocHost", ptr, size, emu::Space::PINNED);
}

cudaError_t cudaMallocManaged(void **devPtr, size_t size, unsigned) {
    return emu::allocate("cudaMallocManaged", devPtr, size, emu::Space::MANAGED);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned) {
    return cudaMallocHost(pHost, size);
}

cudaError_t cudaFree(void *devPtr) {
    bool managed = emu::space_of(devPtr) == emu::Space::MANAGED;
    return emu::release("cudaFree", devPtr, managed ? emu::Space::MANAGED : emu::Space::DEVICE);
}

cudaError_t cudaFreeHost(void *ptr) {
    return emu::release("cudaFreeHost", ptr, emu::Space::PINNED);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = emu::free_device_bytes();
    *total = emu::settings().memory;
    return cudaSuccess;
}
