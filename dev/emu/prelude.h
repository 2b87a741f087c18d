// What nvcc gives a .cu file and a C++ compiler lacks. dev.mk puts it in front of the file with -include.
#pragma once

#define CUDA_EMULATOR 1

// Blocks run one at a time, so a static variable is private to its block. The tag lets shared.ld find it, and
// `used` keeps the compiler from assuming that a variable which is never written holds zero.
#define __shared__ static __attribute__((used, abi_tag("emu_shared")))
#define __launch_bounds__(...)

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "intrinsics.h"
#include "twins.h"

namespace emu {

template <typename T>
const void *pointer_or_null(const T &argument) {
    static_assert(std::is_trivially_destructible_v<T>, "a kernel's arguments are copied byte by byte");
    if constexpr (std::is_convertible_v<T, const void *>) return argument;
    return nullptr;
}

// kernel<<<grid, block, shared_bytes, stream>>>(arguments...), for LAUNCH in moe/cuda.cuh.
template <typename... Parameters>
void launch(const char *call, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            cudaStream_t stream, std::decay_t<Parameters>... arguments) {
    enqueue_kernel(call, (const void *)kernel, grid, block, shared_bytes, stream,
                   {pointer_or_null(arguments)...},
                   [=] { kernel(arguments...); });  // NOLINT(*.Padding): the kernel chose their order
}

}  // namespace emu
