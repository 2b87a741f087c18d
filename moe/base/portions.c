#include "moe/base/portions.h"

// 4 MB of floats repays a system call or a copy from a GPU, and still stays in the cache.
enum { PORTION_ELEMENTS = 1 << 20 };

Portion portions_of(size_t first, size_t size) {
    static void *buffer;
    if (!buffer) buffer = allocate(PORTION_ELEMENTS, sizeof(double));
    return (Portion){.offset = first, .end = first + size, .memory = buffer};
}

bool next_portion(Portion *portion) {
    portion->offset += portion->count;
    portion->count = MIN(PORTION_ELEMENTS, portion->end - portion->offset);
    return portion->count > 0;
}
