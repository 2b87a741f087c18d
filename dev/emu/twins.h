// The host twins of the wrappers in moe/cuda/ptx.cuh and hopper_ptx.cuh, which document them.
#pragma once

#include <cuda_bf16.h>
#include <math.h>
#include <stdint.h>

#include <functional>

namespace emu {
struct Wgmma {
    uint64_t a, b;  // descriptors
    int columns;
    bool a_transposed, b_transposed, accumulate;
    std::function<float *(int lane, int i)> accumulator = nullptr;
    const uint32_t (*a_registers)[32] = nullptr;  // if set, a is there, as in MmaRegisters
};
void wait_for_copies(int pending_groups);
void start_wgmma(float *d, const uint32_t *a_registers_or_null, Wgmma product);
void wait_for_wgmma(int pending_groups);
}  // namespace emu

void mma_m16n8k16(float d[4], const uint32_t a[4], const uint32_t b[2]);
void ldmatrix_x4(uint32_t r[4], const void *row);
void ldmatrix_x4_trans(uint32_t r[4], const void *row);
void cp_async_16(void *shared, const void *global, bool valid = true);
void cp_async_commit();

template <int PENDING>
void cp_async_wait() {
    emu::wait_for_copies(PENDING);
}

inline void prefetch_to_l2(const void *) {}

inline int opaque(int x) {
    return x;
}

inline float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

inline uint32_t pack_bf16x2(float low, float high) {
    return (uint32_t)__bfloat16_as_ushort(__float2bfloat16_rn(high)) << 16 |
           __bfloat16_as_ushort(__float2bfloat16_rn(low));
}

constexpr bool HAS_WGMMA = true;

uint32_t shared_address(const void *pointer);  // in dynamic shared memory only
void barrier_init(uint64_t *barrier, int arrivals);
void barrier_arrive(uint64_t *barrier);
void barrier_arrive_after_copies(uint64_t *barrier);
void barrier_wait(uint64_t *barrier, int parity);
void tma_copy(void *panel, const void *map, int3 corner, uint64_t *barrier);
void fence_async_proxy();
void wgmma_fence();
void wgmma_commit();

template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED, bool ADD = true>
void wgmma_m64k16(float d[N / 2], uint64_t a, uint64_t b) {
    emu::start_wgmma(d, nullptr, {a, b, N, A_TRANSPOSED, B_TRANSPOSED, ADD});
}

inline void wgmma_m64n64k16(float d[32], const uint32_t a[4], uint64_t b) {
    emu::start_wgmma(d, a, {0, b, 64, false, true, true});
}

template <int PENDING>
void wgmma_wait() {
    emu::wait_for_wgmma(PENDING);
}

// The host has no registers to manage.
template <int COUNT>
void pin_registers(void *) {}

template <int COUNT>
void lower_registers_to() {}

template <int COUNT>
void raise_registers_to() {}
