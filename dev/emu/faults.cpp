// Reports of faults: the emulator's own, and those that the processor and the sanitizers find.
#include <signal.h>
#include <stdarg.h>

#include "internal.h"

namespace emu {

const char *current_work;

constexpr int LONGEST_TEMPLATE_ARGUMENTS = 80;  // a report leaves out longer ones: CuTe's would fill a screen

// The length of "kernel<a, b>" in "kernel<a, b>, grid, block, ...".
static int name_length(const char *call) {
    int length = 0;
    for (int depth = 0; call[length] && (call[length] != ',' || depth > 0); length++) {
        depth += (call[length] == '<' || call[length] == '(') - (call[length] == '>' || call[length] == ')');
    }
    return length;
}

std::string xyz_text(uint3 index) {
    return "(" + std::to_string(index.x) + ", " + std::to_string(index.y) + ", " + std::to_string(index.z) +
           ")";
}

void print_place() {
    fflush(stdout);
    fputs(current_source ? "simulator: " : "emulator: ", stderr);
    if (!current_work) return;
    int length = name_length(current_work), stem = (int)strcspn(current_work, "<");
    bool shortened = length - stem > LONGEST_TEMPLATE_ARGUMENTS;
    fprintf(stderr, "%.*s%s", shortened ? stem : length, current_work, shortened ? "<...>" : "");
    if (current_thread >= 0)
        fprintf(stderr, ", block %s, thread %s", xyz_text(blockIdx).c_str(), xyz_text(threadIdx).c_str());
    std::string source = current_source ? current_source() : "";
    fprintf(stderr, "%s%s: ", source.empty() ? "" : ", at ", source.c_str());
}

void fault(const char *format, ...) {
    print_place();
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _Exit(1);
}

static struct sigaction previous_handler;

static void on_segmentation_fault(int, siginfo_t *info, void *) {
    const char *address = (const char *)info->si_addr;
    report_if_beside_shared_memory(address);
    report_if_near_allocation(address);
    if (current_work)
        fault("address %p is in no allocation: a wild pointer, a full stack or freed memory", info->si_addr);
    sigaction(SIGSEGV, &previous_handler, nullptr);  // not ours: the access repeats, and faults as usual
}

void install_fault_handler() {
    static bool installed;
    if (std::exchange(installed, true)) return;

    static char spare[64 << 10];  // a stack for when a fiber has overflowed its own
    stack_t present, ours = {spare, 0, sizeof spare};
    if (sigaltstack(nullptr, &present) == 0 && (present.ss_flags & SS_DISABLE)) sigaltstack(&ours, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = on_segmentation_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    if (sigaction(SIGSEGV, &action, &previous_handler) != 0) fault("cannot install a handler for SIGSEGV");
}

}  // namespace emu

// dev.mk compiles kernels with -fsanitize=alignment,bounds, and a failed check calls one of these.
extern "C" {

struct SourceLine {
    const char *file;
    uint32_t line;
};

__attribute__((weak)) void __ubsan_handle_out_of_bounds_abort(const SourceLine *source, uintptr_t index) {
    emu::fault("overrun: index %td is outside its array at %s:%u", (ptrdiff_t)index, source->file,
               source->line);
}

__attribute__((weak)) void __ubsan_handle_type_mismatch_v1_abort(const SourceLine *source, void *address) {
    emu::fault("misaligned or invalid access to %p at %s:%u", address, source->file, source->line);
}

// AddressSanitizer calls this before its own report.
void __asan_on_error() {
    if (!emu::current_work) return;
    emu::print_place();
    fputs("AddressSanitizer found a fault\n", stderr);
}
}
