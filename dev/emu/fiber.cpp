// Fibers: call stacks that take turns on one thread of the host. The switch is written by hand because
// swapcontext makes a system call, and one mma costs 32 switches.
#include <sanitizer/common_interface_defs.h>

#include "internal.h"

// AddressSanitizer must be told of each change of stack. These are null in a program that does not use it.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

// emu_swap_stacks pushes the callee-saved registers, exchanges the stack pointer and pops the other fiber's.
// A new fiber returns from it into emu_fiber_start, which ends a debugger's backtrace and calls
// emu_fiber_main.
extern "C" void emu_swap_stacks(void **save, void *resume);
extern "C" void emu_fiber_start();

#if defined(__x86_64__)
enum { FRAME_WORDS = 7, RETURN_WORD = 6 };
asm(R"(
    .pushsection .text
    .globl emu_swap_stacks, emu_fiber_start
emu_swap_stacks:
    .irp register, rbx, r12, r13, r14, r15, rbp
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, rbp, r15, r14, r13, r12, rbx
    pop %\register
    .endr
    ret
emu_fiber_start:
    .cfi_startproc
    .cfi_undefined rip
    call emu_fiber_main
    .cfi_endproc
    .popsection
)");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
asm(R"(
    .pushsection .text
    .globl emu_swap_stacks, emu_fiber_start
    .macro emu_saved_registers move
    \move x19, x20, [sp, 0]
    \move x21, x22, [sp, 16]
    \move x23, x24, [sp, 32]
    \move x25, x26, [sp, 48]
    \move x27, x28, [sp, 64]
    \move x29, x30, [sp, 80]
    \move d8, d9, [sp, 96]
    \move d10, d11, [sp, 112]
    \move d12, d13, [sp, 128]
    \move d14, d15, [sp, 144]
    .endm
    .balign 4
emu_swap_stacks:
    sub sp, sp, 160
    emu_saved_registers stp
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    emu_saved_registers ldp
    add sp, sp, 160
    ret
emu_fiber_start:
    .cfi_startproc
    .cfi_undefined x30
    bl emu_fiber_main
    .cfi_endproc
    .popsection
)");
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

namespace emu {

constexpr size_t STACK_BYTES = (size_t)512 << 10;  // only the pages that are touched cost memory

static Fiber *departed;  // the fiber that made the latest switch, under AddressSanitizer

static void tell_sanitizer_of_arrival(void *fake_stack) {
    if (!__sanitizer_finish_switch_fiber) return;
    __sanitizer_finish_switch_fiber(fake_stack, &departed->stack, &departed->stack_bytes);
}

extern "C" void emu_fiber_main() {
    tell_sanitizer_of_arrival(nullptr);
    thread_main();
}

Fiber fiber_create() {
    static size_t created;
    char *stack = map_between_guards(STACK_BYTES);
    if (!stack) fault("the host has no memory for a thread's stack");
    size_t stagger = created++ % 32 * 1152;  // or all stacks' tops would compete for the same cache sets
    void **frame = (void **)(stack + STACK_BYTES - stagger) - FRAME_WORDS;
    frame[RETURN_WORD] = (void *)emu_fiber_start;
    return {frame, stack, STACK_BYTES};
}

__attribute__((noinline)) static void switch_under_sanitizer(Fiber *from, Fiber *to) {
    void *fake_stack = nullptr;
    departed = from;
    __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    emu_swap_stacks(&from->stack_pointer, to->stack_pointer);
    tell_sanitizer_of_arrival(fake_stack);
}

void fiber_switch(Fiber *from, Fiber *to) {
    if (__sanitizer_start_switch_fiber) return switch_under_sanitizer(from, to);
    emu_swap_stacks(&from->stack_pointer, to->stack_pointer);
}

}  // namespace emu
