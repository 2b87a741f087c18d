// The rounded formats of --precision. Every tensor stays fp32, and gemm rounds its operands as it packs them.
// x86 can multiply two 16-bit numbers, or four bytes, by as many others, and add the products to one lane.
//
// A bf16 is the top half of a float. For int16, each row of A and each column of B is scaled, within a block
// of K, so that no element passes INT16_LARGEST and its length does not pass INT16_LONGEST. No dot product is
// larger than the product of two lengths (Cauchy-Schwarz), so every sum fits in 32 bits, whatever K is. A
// typical element keeps 11 bits, as in TF32. dev/cpu/gemm.c has the idea in plain loops.
//
// int8's sums cannot overflow, so the largest element of each row and column simply becomes 127.
#pragma once

#include "moe/cpu/matrix.h"

// 2^15 and the root of 2^31, less some room for rounding.
enum { INT16_LARGEST = 32760, INT16_LONGEST = 46300 };

INLINE bool is_built(Rounding rounding) {
    if (rounding >= TO_INT8) return HAS_VNNI;
    if (rounding >= TO_INT16) return HAS_INT16;
    return !rounding || HAS_BF16;
}

// The numbers that go in the room of one float.
INLINE int group_size(Rounding rounding) {
    return rounding >= TO_INT8 ? 4 : rounding ? 2 : 1;
}

// The same format with ordinary rounding, or with stochastic rounding: see to_integers.
INLINE Rounding to_nearest(Rounding rounding) {
    return rounding >= TO_INT8 ? TO_INT8 : rounding >= TO_INT16 ? TO_INT16 : rounding;
}

INLINE Rounding unbiased(Rounding rounding) {
    return rounding >= TO_INT8 ? TO_INT8_UNBIASED : rounding >= TO_INT16 ? TO_INT16_UNBIASED : rounding;
}

#if HAS_INT16

#if VECTOR_BYTES == 64
typedef __m512i Integers;
#define X86(name) _mm512_##name
#define VNNI_PREFIX ""
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define PERMUTE(x, order) _mm512_permutexvar_ps((Integers)(order), x)
#else
typedef __m256i Integers;
#define X86(name) _mm256_##name
#define VNNI_PREFIX "%{vex%} "  // or the assembler would take AVX-512's encoding
#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#define PERMUTE(x, order) _mm256_permutevar8x32_ps(x, (Integers)(order))
#endif
#define INT8_OFFSETS ((ivec){0} + (int32_t)0x80808080)  // 128 in every byte

INLINE vec load_all(const real *x) {
    return *(const vec *)x;
}

// A vector from the first `count` numbers of x, and then zeros.
INLINE vec load_some(const real *x, int count) {
    if (count >= LANES) return load_all(x);
#if VECTOR_BYTES == 64
    return _mm512_maskz_loadu_ps((1 << MAX(count, 0)) - 1, x);
#else
    return _mm256_maskload_ps(x, (__m256i)(LANE_NUMBERS < count));
#endif
}

// Positive floats are in the same order as their bits. Compared so, a NaN is the largest, and is never lost.
INLINE vec larger(vec x, vec y) {
    return (vec)X86(max_epi32)((Integers)x, (Integers)y);
}

// Adds x to each lane's size: its largest magnitude for int8, and its sum of squares for int16. Left to
// itself, the compiler may fuse that sum in one loop and not in another, and threads would then differ.
INLINE vec measure(vec size, vec x, Rounding rounding) {
    if (rounding >= TO_INT8) return larger(size, (vec)((ivec)x & INT32_MAX));
    return X86(fmadd_ps)(x, x, size);
}

// What the integer 1 stands for in a vector, given the total and the largest of its lanes' sizes. The small
// terms cover what underflowed. A NaN, an infinity or, in int16, a length over 1e19 leaves no finite unit,
// and so no finite product.
INLINE real unit_of(real total, real largest, Rounding rounding) {
    if (rounding >= TO_INT8) return (largest + 1e-30f) * (1.0f / INT8_MAX);
    const real ratio = (real)INT16_LARGEST / INT16_LONGEST;
    real bound = largest > total * (ratio * ratio) ? largest : total * (ratio * ratio);
    return real_sqrt(bound + 1e-35f) * (1.0f / INT16_LARGEST);
}

INLINE real unit_of_lanes(vec sizes, Rounding rounding) {
    vec total = sizes, largest = sizes;
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        total += PERMUTE(total, LANE_NUMBERS ^ half);
        largest = larger(largest, PERMUTE(largest, LANE_NUMBERS ^ half));
    }
    return unit_of(total[0], largest[0], rounding);
}

// Rounds x / unit to whole numbers.
//
// A row of the loss's gradient is a spike or two among many tiny probabilities. To the nearest, those would
// all round down to zero, and their sum is not tiny. Stochastic rounding has no such bias: 0.1 becomes 1 a
// tenth of the time. The noise is x's own last 16 bits, so the result still depends on x alone.
INLINE Integers to_integers(vec x, vec per_unit, Rounding rounding) {
    vec scaled = x * per_unit;
    if (rounding == unbiased(rounding))
        scaled = X86(fmadd_ps)(__builtin_convertvector((ivec)x << 16, vec), (vec){0} + 0x1p-32f, scaled);
    return X86(cvtps_epi32)(scaled);
}

// Rounds two or four vectors into one. Each 16 bytes of it have four numbers of x[0], four of x[1], and so
// on. The instruction for int8 wants one operand unsigned, so its numbers come out 128 too large.
INLINE Integers narrow(const vec *x, vec per_unit, Rounding rounding) {
    Integers whole[4];
    UNROLL for (int g = 0; g < group_size(rounding); g++) whole[g] = to_integers(x[g], per_unit, rounding);
    Integers halves = X86(packs_epi32)(whole[0], whole[1]);
    if (rounding < TO_INT8) return halves;
    return X86(packs_epi16)(halves, X86(packs_epi32)(whole[2], whole[3])) ^ (Integers)INT8_OFFSETS;
}

// Groups each number with its neighbours: x[0][0] with x[0][1], and so on to the end of the last vector.
INLINE vec group_along(const vec *x, real per_unit, Rounding rounding) {
#if HAS_BF16
    if (rounding == TO_BF16) return (vec)_mm512_cvtne2ps_pbh(x[1], x[0]);
#endif
    // Four neighbours fill `run` lanes, and each vector gave LANES / 4 such runs.
    int run = 4 / group_size(rounding), runs = LANES / 4;
    ivec order = LANE_NUMBERS / run % runs * 4 + LANE_NUMBERS / (run * runs) * run + LANE_NUMBERS % run;
    return PERMUTE((vec)narrow(x, X86(set1_ps)(per_unit), rounding), order);
}

// Groups x[0][i] with x[1][i], and so on.
INLINE vec group_across(const vec *x, vec per_unit, Rounding rounding) {
#if HAS_BF16
    const __v32hi zip = {ZIP_16(0), ZIP_16(8)};
    if (rounding == TO_BF16)
        return (vec)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)_mm512_cvtne2ps_pbh(x[1], x[0]));
#endif
    // Within its 16 bytes, lane 0 takes bytes 0, 4, 8 and 12, or for int16 bytes 0, 1, 8 and 9.
    ivec lane = LANE_NUMBERS % 4;
    ivec bytes = rounding >= TO_INT8 ? 0x0c080400 + lane * 0x01010101 : 0x09080100 + lane * 0x02020202;
    return (vec)X86(shuffle_epi8)(narrow(x, per_unit, rounding), (Integers)bytes);
}

// acc[j] += the dot product of a group with b[j]'s, in each lane. Given intrinsics, gcc spills acc.
INLINE void add_group_products(vec *acc, real group, const vec *b, int vectors, Rounding rounding) {
    vec a = X86(set1_ps)(group), product;
    if (rounding == TO_INT16 && !HAS_VNNI && vectors == 2) {  // both products before both sums is faster
        __asm__("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                : "+v"(acc[0]), "+v"(acc[1]), "+&v"(a), "=&v"(product)
                : "v"(b[0]), "v"(b[1]));
        return;
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        if (HAS_BF16 && rounding == TO_BF16) {
            __asm__("vdpbf16ps %2, %1, %0" : "+v"(acc[j]) : "v"(a), "v"(b[j]));
        } else if (HAS_VNNI && rounding == TO_INT8) {
            __asm__(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(acc[j]) : "v"(a), "v"(b[j]));
        } else if (HAS_VNNI) {
            __asm__(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(acc[j]) : "v"(a), "v"(b[j]));
        } else {
            __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                    : "+v"(acc[j]), "=&v"(product)
                    : "v"(a), "v"(b[j]));
        }
    }
}

// The value of a vector of integer sums. It must not fuse with an addition that follows: split-K's cannot.
INLINE vec from_int32(vec sums, real a_unit, vec b_units) {
    vec value = __builtin_convertvector((ivec)sums, vec) * a_unit * b_units;
    __asm__("" : "+v"(value));
    return value;
}

#else  // never reached, since the trainer refuses these formats
#define add_group_products(...) __builtin_trap()
#define from_int32(sums, ...) (sums)
#endif
