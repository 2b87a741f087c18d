// CUDA's built-in device functions, for the host. One that is missing here is a compile error, never a guess.
#pragma once

#include <cuda_bf16.h>  // it uses some of the names that are macros below
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "scheduler.h"

constexpr int warpSize = 32;

namespace emu {

// warp.cpp
uint64_t shuffle(unsigned mask, uint64_t value, int source_lane);
unsigned match_any(unsigned mask, uint64_t value);

// The first bytes of `value`, read as a To.
template <typename To, typename From>
To reinterpret_bits(From value) {
    To result = {};
    memcpy((void *)&result, (const void *)&value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

}  // namespace emu

// ---------------------------------------------------------------------------------------------------------
// Barriers and warp collectives

#define __syncthreads() ((void)emu::barrier(__FILE__, __LINE__, false))
#define __syncthreads_count(vote) emu::barrier(__FILE__, __LINE__, vote)
#define __syncthreads_or(vote) (emu::barrier(__FILE__, __LINE__, vote) != 0)
#define __syncthreads_and(vote) (emu::barrier(__FILE__, __LINE__, !(vote)) == 0)

inline void __threadfence() {}

void __syncwarp(unsigned mask = ~0u);
unsigned __ballot_sync(unsigned mask, int vote);
#define __any_sync(mask, vote) (__ballot_sync(mask, vote) != 0)
#define __all_sync(mask, vote) (__ballot_sync(mask, !(vote)) == 0)

// A shuffle works within groups of `width` lanes. A lane whose source is out of reach keeps its own value.
#define EMU_SHUFFLE(name, source)                                                                            \
    template <typename T>                                                                                    \
    T name(unsigned mask, T value, int n, int width = 32) {                                                  \
        static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");                                    \
        int lane = emu::current_lane();                                                                      \
        return emu::reinterpret_bits<T>(emu::shuffle(mask, emu::reinterpret_bits<uint64_t>(value), source)); \
    }

EMU_SHUFFLE(__shfl_sync, (lane & -width) + (n & (width - 1)))
EMU_SHUFFLE(__shfl_up_sync, lane % width >= n ? lane - n : lane)
EMU_SHUFFLE(__shfl_down_sync, lane % width + n < width ? lane + n : lane)
EMU_SHUFFLE(__shfl_xor_sync, (lane ^ n) / width <= lane / width ? lane ^ n : lane)

template <typename T>
unsigned __match_any_sync(unsigned mask, T value) {
    return emu::match_any(mask, emu::reinterpret_bits<uint64_t>(value));
}

// ---------------------------------------------------------------------------------------------------------
// Integers

template <typename A, typename B>
constexpr std::common_type_t<A, B> min(A a, B b) {
    typedef std::common_type_t<A, B> T;
    return (T)b < (T)a || a != a ? (T)b : (T)a;  // like fminf, it passes over a NaN
}

template <typename A, typename B>
constexpr std::common_type_t<A, B> max(A a, B b) {
    typedef std::common_type_t<A, B> T;
    return (T)b > (T)a || a != a ? (T)b : (T)a;
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll

inline int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}

// Only one thread runs at a time, so an atomic is a plain read and write.
#define EMU_ATOMIC(name, updated)                                                                           \
    template <typename T>                                                                                   \
    T name(T *address, std::decay_t<T> value) {                                                             \
        static_assert(std::is_integral_v<T>, "float atomics make a result depend on the order of threads"); \
        T old = *address;                                                                                   \
        *address = (updated);                                                                               \
        return old;                                                                                         \
    }

EMU_ATOMIC(atomicAdd, old + value)
EMU_ATOMIC(atomicMin, min(old, value))
EMU_ATOMIC(atomicMax, max(old, value))
EMU_ATOMIC(atomicOr, old | value)
EMU_ATOMIC(atomicExch, value)

template <typename T>
T atomicCAS(T *address, std::decay_t<T> expected, std::decay_t<T> value) {
    return atomicExch(address, *address == expected ? value : *address);
}

// ---------------------------------------------------------------------------------------------------------
// Floats. The fast forms are exact here. They are macros because the C library reserves some of the names.

#define __float_as_int emu::reinterpret_bits<int, float>
#define __float_as_uint emu::reinterpret_bits<unsigned, float>
#define __int_as_float emu::reinterpret_bits<float, int>
#define __uint_as_float emu::reinterpret_bits<float, unsigned>

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __fdividef(x, y) ((float)(x) / (float)(y))
#define __frcp_rn(x) (1.0f / (float)(x))
#define rsqrtf(x) (1.0f / sqrtf(x))

// ---------------------------------------------------------------------------------------------------------
// Loads and stores with a hint for the cache

template <typename T>
T __ldg(const T *address) {
    return *address;
}

#define __ldcs __ldg

template <typename T>
void __stcs(T *address, std::decay_t<T> value) {
    *address = value;
}

#define __stwb __stcs

#define __trap() emu::fault("trap at %s:%d", __FILE__, __LINE__)
