// The host twins of the wrappers in moe/cuda/ptx.cuh and hopper_ptx.cuh, which document them.
#pragma once

#include <cuda_bf16.h>
#include <math.h>
#include <stdint.h>

namespace emu {
void wait_for_copies(int pending_groups);
void start_wgmma(float *d, uint64_t a, uint64_t b, int columns, bool a_transposed, bool b_transposed);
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
void fence_async_proxy();
void wgmma_fence();
void wgmma_commit();

template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED>
void wgmma_m64k16(float d[N / 2], uint64_t a, uint64_t b) {
    emu::start_wgmma(d, a, b, N, A_TRANSPOSED, B_TRANSPOSED);
}

template <int PENDING>
void wgmma_wait() {
    emu::wait_for_wgmma(PENDING);
}

// The host has no registers to manage.
inline void pin_registers(float *) {}

template <int COUNT>
void lower_registers_to() {}

template <int COUNT>
void raise_registers_to() {}
