// Coalesced loads and stores. A Vec8 is eight numbers of a row, which one thread holds in fp32 registers, and
// Columns says which eight.
#pragma once

#include "moe/cuda/ptx.cuh"
#include "moe/cuda/stream.cuh"

#define METHOD __device__ __forceinline__
#define DEVICE static METHOD

// A loop that the compiler unrolls, so that the arrays which it indexes stay in registers.
#define UNROLL _Pragma("unroll")

template <typename Real>
constexpr bool IS_BF16 = std::is_same_v<Real, bf16>;

struct Vec8 {
    float values[8];

    METHOD float &operator[](int i) { return values[i]; }
    METHOD float operator[](int i) const { return values[i]; }
};

// ---------------------------------------------------------------------------------------------------------
// Which columns a thread has

// LANES threads share 8 LANES columns of a row. Memory moves in sectors of 32 bytes, and an access fills them
// only if neighbouring threads take neighbouring bytes. So the columns are dealt out in runs, each of which a
// thread moves in one access of at most 16 bytes. With 32 lanes:
//
//     RUN   lane 0            lane 1            for
//     8     0-7               8-15              bf16
//     4     0-3, 128-131      4-7, 132-135      fp32
//     1     0, 32, ... 224    1, 33, ... 225    fp32 rows that may have any start and length
//
// A row's start and length are multiples of RUN, so no access has to look at its alignment. To go along one:
//
//     for (Columns<4> c(width); c.any(); c.next()) store(y, 2 * load(x, c), c);
template <int RUN, int LANES = 32>
struct Columns {
    int first, end;  // this thread's first column, and the row's end. Nothing past the end is touched

    METHOD explicit Columns(int end, int start = 0)
        : first(start + (int)(threadIdx.x % LANES) * RUN), end(end) {}

    // The column of the Vec8's number i, and how far that is from the first.
    METHOD int of(int i) const { return first + step(i); }
    DEVICE int step(int i) { return i / RUN * RUN * LANES + i % RUN; }

    METHOD bool any() const { return first < end; }
    METHOD void next(int threads = LANES) { first += 8 * threads; }

    // The same columns if the row exists, and otherwise none.
    METHOD Columns only_if(bool exists) const {
        Columns some = *this;
        some.end = exists ? end : 0;
        return some;
    }
};

// ---------------------------------------------------------------------------------------------------------
// Loads and stores

// COUNT values that move together.
template <typename T, int COUNT>
struct alignas(MIN(COUNT * sizeof(T), 16)) Run {
    T values[COUNT];
};

// Numbers past the end read as zero. T is float or fp16, and bf16 has quicker versions of its own.
template <typename T, int RUN, int LANES>
DEVICE Vec8 load(const T *row, Columns<RUN, LANES> c) {
    Vec8 x;
    UNROLL for (int i = 0; i < 8; i += RUN) {
        Run<T, RUN> run = {};
        if (c.of(i) < c.end) run = *(const Run<T, RUN> *)(row + c.first + c.step(i));
        UNROLL for (int j = 0; j < RUN; j++) x[i + j] = run.values[j];
    }
    return x;
}

template <int RUN, int LANES>
DEVICE Vec8 load(const bf16 *row, Columns<RUN, LANES> c) {
    Vec8 x;
    UNROLL for (int i = 0; i < 8; i += RUN) {
        Run<uint32_t, RUN / 2> pairs = {};
        if (c.of(i) < c.end) pairs = *(const Run<uint32_t, RUN / 2> *)(row + c.first + c.step(i));
        UNROLL for (int j = 0; j < RUN; j += 2) {  // a bf16 is the high half of a float
            x[i + j] = __uint_as_float(pairs.values[j / 2] << 16);
            x[i + j + 1] = __uint_as_float(pairs.values[j / 2] & 0xFFFF0000);
        }
    }
    return x;
}

template <typename T, int RUN, int LANES>
DEVICE void store(T *row, const Vec8 &x, Columns<RUN, LANES> c) {
    UNROLL for (int i = 0; i < 8; i += RUN) {
        Run<T, RUN> run;
        UNROLL for (int j = 0; j < RUN; j++) run.values[j] = x[i + j];
        if (c.of(i) < c.end) *(Run<T, RUN> *)(row + c.first + c.step(i)) = run;
    }
}

// __stwb is an ordinary store to global memory, but one that nvcc may not split into 4-byte pieces.
template <int RUN, int LANES>
DEVICE void store(bf16 *row, const Vec8 &x, Columns<RUN, LANES> c) {
    static_assert(RUN == 4 || RUN == 8);
    auto pair = [&](int i) { return pack_bf16x2(x[i], x[i + 1]); };
    UNROLL for (int i = 0; i < 8; i += RUN) {
        bf16 *at = row + c.first + c.step(i);
        if (c.of(i) >= c.end) continue;
        if (RUN == 4) __stwb((uint2 *)at, make_uint2(pair(i), pair(i + 2)));
        if (RUN == 8) __stwb((uint4 *)at, make_uint4(pair(0), pair(2), pair(4), pair(6)));
    }
}

// Eight neighbouring numbers that a thread moves on its own, unless `count`, what the row has left, is 0 or
// less.
DEVICE Vec8 load(const bf16 *at, int count) {
    return load(at, Columns<8, 1>(count));
}

DEVICE void store(bf16 *at, const Vec8 &x, int count) {
    store(at, x, Columns<8, 1>(count));
}

// Whether a result replaces what its destination holds, or is added to it.
enum Mode { OVERWRITE, ACCUMULATE, MODES };

// What to add to a result before storing it in `row`, so that the store follows the mode.
template <typename T, int RUN, int LANES>
DEVICE Vec8 addend_of(const T *row, Mode mode, Columns<RUN, LANES> c) {
    return load(row, c.only_if(mode == ACCUMULATE));
}

// ---------------------------------------------------------------------------------------------------------
// Elementwise arithmetic

DEVICE Vec8 operator+(Vec8 a, const Vec8 &b) {
    UNROLL for (int i = 0; i < 8; i++) a[i] += b[i];
    return a;
}

DEVICE Vec8 operator-(Vec8 a, const Vec8 &b) {
    UNROLL for (int i = 0; i < 8; i++) a[i] -= b[i];
    return a;
}

DEVICE Vec8 operator*(Vec8 a, const Vec8 &b) {
    UNROLL for (int i = 0; i < 8; i++) a[i] *= b[i];
    return a;
}

DEVICE Vec8 operator*(float scale, Vec8 a) {
    UNROLL for (int i = 0; i < 8; i++) a[i] *= scale;
    return a;
}

DEVICE void operator+=(Vec8 &a, const Vec8 &b) {
    a = a + b;
}

DEVICE float sum(const Vec8 &a) {
    return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
}

DEVICE float dot(const Vec8 &a, const Vec8 &b) {
    return sum(a * b);
}
