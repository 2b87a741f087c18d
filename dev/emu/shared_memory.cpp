// Shared memory. A block finds all of it poisoned: every byte is 0xFF, so a float is NaN and an int is -1.
#include "internal.h"

extern "C" char emu_static_shared_begin[], emu_static_shared_end[];  // from shared.ld

namespace emu {

constexpr size_t WINDOW_BYTES = (size_t)256 << 10;  // more than any card has

// The dynamic part lies at the end of a window, against a guard, so that an overrun faults.
char *dynamic_shared_memory;
size_t dynamic_shared_bytes;
static char *window_end;

// Not memset, which AddressSanitizer would stop at the red zones between the variables.
__attribute__((no_sanitize("address"))) static void poison_static_part() {
    typedef int32_t Chunk __attribute__((vector_size(32)));
    const Chunk poison = ~Chunk{};
    for (char *at = emu_static_shared_begin; at != emu_static_shared_end; at += sizeof poison) {
        *(volatile Chunk *)at = poison;
    }
}

void shared_memory_prepare_block(size_t dynamic_bytes) {
    if (!window_end) {
        char *window = map_between_guards(WINDOW_BYTES);
        if (!window) fault("the host has no memory for a block's shared memory");
        window_end = window + WINDOW_BYTES;
    }
    dynamic_shared_bytes = round_up(dynamic_bytes, 16);
    dynamic_shared_memory = window_end - dynamic_shared_bytes;
    memset(dynamic_shared_memory, 0xFF, dynamic_shared_bytes);
    poison_static_part();
}

bool is_shared_memory(const void *pointer, size_t bytes) {
    auto within = [&](const char *begin, const char *end) {
        return (uintptr_t)pointer >= (uintptr_t)begin && (uintptr_t)pointer + bytes <= (uintptr_t)end;
    };
    return within(dynamic_shared_memory, window_end) ||
           within(emu_static_shared_begin, emu_static_shared_end);
}

void report_if_beside_shared_memory(const char *address) {
    if (!window_end || (uintptr_t)address - (uintptr_t)window_end >= WINDOW_BYTES) return;
    fault("overrun: byte %td of %td bytes of dynamic shared memory", address - dynamic_shared_memory,
          window_end - dynamic_shared_memory);
}

}  // namespace emu
