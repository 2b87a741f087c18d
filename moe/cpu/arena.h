// All of a CPU model's memory, in one block. Lay the tensors out twice: first to count, then to place.
#pragma once

#include <sys/mman.h>

#include "moe/base/util.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
#endif

typedef struct {
    char *base;  // NULL while counting
    size_t used, size;
} Arena;

// A gap after each tensor keeps equal-sized ones out of each other's cache sets, and shows ASan overruns.
enum { CACHE_LINE = 64, GAP = 5 * CACHE_LINE };

// Zeroed, and aligned to a cache line. NULL while counting.
static void *arena_take(Arena *arena, size_t count, size_t size) {
    size_t offset = arena->used, bytes = count * size;
    arena->used += ceil_div(bytes, CACHE_LINE) * CACHE_LINE + GAP;
    if (!arena->base) return NULL;
    ASAN_POISON_MEMORY_REGION(arena->base + offset + bytes, arena->used - offset - bytes);
    return arena->base + offset;
}

// Ends the counting. The caller has already checked that this process may have that much memory.
static void arena_allocate(Arena *arena) {
    size_t size = arena->used;
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) {
        fail("this run needs %s of memory, and the system refuses it: lower --batch, or the model's size",
             human_bytes(size).text);
    }
#ifdef __linux__
    madvise(base, size, MADV_HUGEPAGE);  // for fewer TLB misses
#endif
    *arena = (Arena){.base = base, .size = size};
}

static void arena_free(Arena *arena) {
    ASAN_UNPOISON_MEMORY_REGION(arena->base, arena->size);
    if (arena->base) munmap(arena->base, arena->size);
}
