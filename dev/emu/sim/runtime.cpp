// The part of the CUDA runtime that nvcc's own host code calls. Before main, that code registers its PTX, and
// the host address that stands for each kernel and variable. The rest of the runtime is the emulator's.
#include <errno.h>

#include "dev/emu/sim/decode.h"

namespace sim {

struct Variable {
    Module *module;
    string_view symbol;
    char *address() const { return indexed(*module).variables[symbol]; }
};

struct Registry {
    std::map<const void *, Kernel> kernels;
    std::map<const void *, Variable> variables;
    std::map<void **, Variable> managed;  // by the pointer through which the host reaches each
    vector<std::tuple<dim3, dim3, size_t, cudaStream_t>> configurations;  // from <<<...>>> to its launch
};

// It is filled before this file's constructors have run.
static Registry &registry() {
    static Registry &only = *new Registry;
    return only;
}

// Work that the program never waited for still runs, unless the program has failed.
static void finish(int status, void *) {
    if (status == 0) emu::run_queue();
    const char *path = getenv("SIM_COUNTS");
    if (path && *path) {
        FILE *file = fopen(path, "w");
        if (file) write_counts(file);
        if (!file || fclose(file) != 0) fault("SIM_COUNTS: cannot write %s: %s", path, strerror(errno));
    }
    if (listed_races.empty()) return;
    fflush(nullptr);  // the program's own files, since a fault exits without doing so
    fault("distinct races: %zu", listed_races.size());
}

// Called from the first work, once all that finish() needs has been constructed, and so will outlast it.
static void finish_at_exit() {
    [[maybe_unused]] static int once = on_exit(finish, nullptr);
}

static void count_library_call(const char *name, size_t bytes_read, size_t bytes_written) {
    finish_at_exit();
    counts.bytes_read = bytes_read, counts.bytes_written = bytes_written;
    count_launch(name);
}

// Makes this the current kernel, and decodes it if that has not been done.
static Kernel &open_kernel(const void *func) {
    if (!registry().kernels.count(func)) fault("%p is not a kernel", func);
    kernel = &registry().kernels.at(func);
    if (kernel->code.empty()) kernel->name = demangled(kernel->symbol);
    emu::current_work = kernel->name.c_str();
    if (kernel->code.empty()) decode_kernel();
    return *kernel;
}

static void add_attributes(const void *func, cudaFuncAttributes *known) {
    known->maxThreadsPerBlock = (int)open_kernel(func).most_threads;
    known->sharedSizeBytes = kernel->static_shared_bytes;
    emu::current_work = nullptr;
}

// The card is the one that the PTX was made for, unless the user names another.
static Module *open_ptx(string_view ptx) {
    emu::current_source = [] { return current_op ? source_text(current_op->source) : ""; };
    emu::on_wgmma_read = check_wgmma_read;
    emu::on_library_call = count_library_call;
    emu::on_attributes = add_attributes;
    emu::strict_blas = false;
    lists_races = emu::choice_from_environment("SIM_RACES", {"stop", "list"});
    size_t first = ptx.find(".version"), target = ptx.find(".target sm_", first);
    if (target == ptx.npos) fault("this program holds no plain PTX; build it with `make build/PATH.sim`");
    emu::settings().code_capability = atoi(&ptx[target + strlen(".target sm_")]);
    if (!getenv("EMU_CAPABILITY")) emu::settings().capability = emu::settings().code_capability;
    return new Module{{&ptx[first], std::find(&ptx[first], ptx.end(), '\0')}};
}

static char *variable_address(const void *symbol) {
    auto found = registry().variables.find(symbol);
    if (found == registry().variables.end()) fault("%p is not a __device__ or __constant__ variable", symbol);
    return found->second.address();
}

}  // namespace sim

using namespace sim;

cudaError_t cudaLaunchKernel(const void *func, dim3 grid, dim3 block, void **args, size_t sharedMem,
                             cudaStream_t stream) {
    Kernel &launched = open_kernel(func);
    finish_at_exit();
    emu::check_launch(launched.name.c_str(), func, grid, block, sharedMem);
    vector<char> arguments(launched.arguments.size());
    for (auto [offset, bytes] : launched.parameters) memcpy(&arguments[offset], *args++, bytes);
    emu::enqueue(launched.name.c_str(), stream, [=, &launched] {
        kernel = &launched;
        std::copy(arguments.begin(), arguments.end(), launched.arguments.begin());
        gridDim = grid, blockDim = block;
        run_grid(sharedMem);
        count_launch(launched.name);
    });
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args) {
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const cudaLaunchAttribute &attribute = config->attrs[i];
        auto [x, y, z] = attribute.val.clusterDim;
        if (attribute.id == cudaLaunchAttributeClusterDimension && x * y * z > 1)
            fault("clusters are not simulated");
    }
    return cudaLaunchKernel(func, config->gridDim, config->blockDim, args, config->dynamicSmemBytes,
                            config->stream);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned) {
    if (emu::space_of((char *)ptr + 1) != emu::Space::PAGEABLE) return cudaErrorInvalidValue;
    emu::register_host_memory((char *)ptr, size);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr) {
    emu::synchronize("cudaHostUnregister");
    if (emu::space_of(ptr) != emu::Space::PINNED) return cudaErrorInvalidValue;
    emu::register_host_memory((char *)ptr, 0);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned) {
    *pDevice = pHost;
    return emu::space_of(pHost) == emu::Space::PINNED ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGetSymbolAddress(void **devPtr, const void *symbol) {
    *devPtr = variable_address(symbol);
    return cudaSuccess;
}

cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *src, size_t count, size_t offset,
                               cudaMemcpyKind kind) {
    return cudaMemcpy(variable_address(symbol) + offset, src, count, kind);
}

cudaError_t cudaMemcpyFromSymbol(void *dst, const void *symbol, size_t count, size_t offset,
                                 cudaMemcpyKind kind) {
    return cudaMemcpy(dst, variable_address(symbol) + offset, count, kind);
}

extern "C" {

// A wrapper points to a "fat binary", whose header ends with the size of what follows.
void **__cudaRegisterFatBinary(void *wrapper) {
    const uint64_t *header = ((const uint64_t **)wrapper)[1];
    return (void **)open_ptx({(const char *)(header + 2), header[1]});
}

void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}

// The host calls this before it first uses a __managed__ variable.
char __cudaInitModule(void **) {
    for (auto &[pointer, variable] : registry().managed) *pointer = variable.address();
    return 1;
}

void __cudaRegisterFunction(void **module, const char *host, char *, const char *symbol, int, uint3 *,
                            uint3 *, dim3 *, dim3 *, int *) {
    registry().kernels.emplace(host, Kernel{(Module *)module, symbol});
}

void __cudaRegisterVar(void **module, char *host, char *, const char *symbol, int, size_t, int, int) {
    registry().variables[host] = {(Module *)module, symbol};
}

void __cudaRegisterManagedVar(void **module, void **pointer, char *, const char *symbol, int, size_t, int,
                              int) {
    registry().managed[pointer] = {(Module *)module, symbol};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    registry().configurations.emplace_back(grid, block, shared_bytes, stream);
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    if (registry().configurations.empty())
        fault("a kernel was called without <<<...>>>, as through a pointer");
    std::tie(*grid, *block, *shared_bytes, *stream) = registry().configurations.back();
    registry().configurations.pop_back();
    return cudaSuccess;
}

// CUDA 13 launches through these two, and CUDA 12 through cudaLaunchKernel.
cudaError_t __cudaGetKernel(const void **handle, const void *host) {
    *handle = host;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *handle, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}
}
