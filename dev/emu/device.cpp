// The emulated card: its switches, its properties, and the names of errors.
#include "internal.h"

namespace emu {

constexpr int DEVICE_COUNT = 128;  // all the same device, so that any rank finds one; CUB allows no more
constexpr int SM_COUNT = 4;        // few, so that a persistent kernel loops even on a small problem
constexpr int CLOCK_KHZ = 1000;    // slow, so that a kernel that spins for some milliseconds soon ends

// The position of the variable's value among `names`; 0 if it is not set.
int choice_from_environment(const char *variable, std::initializer_list<const char *> names) {
    const char *text = getenv(variable);
    if (!text) return 0;
    for (const char *const &name : names) {
        if (strcmp(text, name) == 0) return (int)(&name - names.begin());
    }
    fault("%s cannot be '%s'; docs/emulator.md lists its values", variable, text);
}

static size_t number_from_environment(const char *variable, size_t otherwise) {
    const char *text = getenv(variable);
    if (!text) return otherwise;
    if (!*text || text[strspn(text, "0123456789")])
        fault("%s must be a whole number, not '%s'", variable, text);
    return strtoull(text, nullptr, 10);
}

Settings &settings() {
    static Settings current = {
        (int)number_from_environment("EMU_CAPABILITY", 90),
        number_from_environment("EMU_MEMORY", (size_t)8 << 30),
        0,
        (Device)choice_from_environment("EMU_DEVICE", {"present", "no-device", "no-driver", "old-code"}),
        number_from_environment("CUDA_LAUNCH_BLOCKING", 0) != 0,
    };
    return current;
}

size_t shared_memory_limit() {
    int capability = settings().capability;
    if (capability < 80) return (size_t)64 << 10;
    if (capability == 80 || capability == 87) return (size_t)163 << 10;
    if (capability >= 90 && capability < 120) return (size_t)227 << 10;
    return (size_t)99 << 10;
}

static cudaError_t device_status() {
    if (settings().device == Device::NO_DRIVER) return cudaErrorInsufficientDriver;
    return settings().device == Device::NO_DEVICE ? cudaErrorNoDevice : cudaSuccess;
}

static int current_device;

}  // namespace emu

cudaError_t cudaGetDeviceCount(int *count) {
    *count = emu::device_status() == cudaSuccess ? emu::DEVICE_COUNT : 0;
    return emu::device_status();
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0) return cudaErrorInvalidDevice;
    emu::current_device = device;
    return emu::device_status();
}

cudaError_t cudaGetDevice(int *device) {
    *device = emu::current_device;
    return emu::device_status();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int) {
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "CUDA emulator on the CPU");
    prop->major = emu::settings().capability / 10;
    prop->minor = emu::settings().capability % 10;
    prop->multiProcessorCount = emu::SM_COUNT;
    prop->warpSize = 32;
    prop->maxThreadsPerBlock = emu::MAX_THREADS;
    prop->sharedMemPerBlock = emu::DEFAULT_SHARED_BYTES;
    prop->sharedMemPerBlockOptin = emu::shared_memory_limit();
    prop->totalGlobalMem = emu::settings().memory;
    prop->totalConstMem = 64 << 10;
    prop->l2CacheSize = 1 << 20;
    prop->maxThreadsDim[0] = prop->maxThreadsDim[1] = emu::MAX_THREADS, prop->maxThreadsDim[2] = 64;
    prop->maxGridSize[0] = INT32_MAX, prop->maxGridSize[1] = prop->maxGridSize[2] = 65535;
    prop->maxThreadsPerMultiProcessor = 2048;
    prop->maxBlocksPerMultiProcessor = 32;
    prop->regsPerBlock = prop->regsPerMultiprocessor = 64 << 10;
    prop->sharedMemPerMultiprocessor = emu::shared_memory_limit();
    prop->unifiedAddressing = prop->managedMemory = prop->canMapHostMemory = 1;
    return emu::device_status();
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device) {
    cudaDeviceProp card;
    cudaError_t status = cudaGetDeviceProperties(&card, device);
    const std::map<cudaDeviceAttr, int> known = {
        {cudaDevAttrComputeCapabilityMajor, card.major},
        {cudaDevAttrComputeCapabilityMinor, card.minor},
        {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
        {cudaDevAttrWarpSize, card.warpSize},
        {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
        {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor},
        {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
        {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
        {cudaDevAttrL2CacheSize, card.l2CacheSize},
        {cudaDevAttrCooperativeLaunch, card.cooperativeLaunch},
        {cudaDevAttrGpuOverlap, card.asyncEngineCount},
        {cudaDevAttrComputeMode, cudaComputeModeDefault},
        {cudaDevAttrClockRate, emu::CLOCK_KHZ},
    };
    if (!known.count(attr)) emu::fault("cudaDeviceGetAttribute: attribute %d is not emulated", attr);
    *value = known.at(attr);
    return status;
}

cudaError_t cudaDeviceReset() {
    return cudaDeviceSynchronize();
}

#define DOES_NOTHING(call)        \
    extern "C" cudaError_t call { \
        return cudaSuccess;       \
    }

// No flag changes a result, and there is no profiler to start.
DOES_NOTHING(cudaSetDeviceFlags(unsigned))
DOES_NOTHING(cudaProfilerStart())
DOES_NOTHING(cudaProfilerStop())

// A call returns its own error, and a fault ends the program, so none is ever left over.
DOES_NOTHING(cudaGetLastError())
DOES_NOTHING(cudaPeekAtLastError())

static const struct ErrorText {
    cudaError_t error;
    const char *name, *meaning;
} ERRORS[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver", "no driver"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no device"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorUnknown, "cudaErrorUnknown", "unknown error"},  // and any that is not above
};

static const ErrorText &text_of(cudaError_t error) {
    return *std::find_if(ERRORS, std::end(ERRORS) - 1, [=](auto &text) { return text.error == error; });
}

const char *cudaGetErrorName(cudaError_t error) {
    return text_of(error).name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return text_of(error).meaning;
}
