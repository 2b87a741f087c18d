// The simulator's counts, against cases that are worked by hand. Each kernel is one warp unless it says
// otherwise.
#include "buffer.h"
#include "moe/cuda/cublaslt.cuh"
#include "moe/cuda/ptx.cuh"

#define T ((int)threadIdx.x)

static float *memory;  // far more than any case needs

template <typename... Parameters>
static SimCounts count(void (*kernel)(float *, Parameters...), dim3 grid, dim3 block,
                       Parameters... arguments) {
    sim_take_counts();
    kernel<<<grid, block>>>(memory, arguments...);
    return sim_take_counts();
}

// The value is used, so the load stays, but it is never that large.
__device__ static void use(float *out, float value) {
    if (value > 1e30f) *out = value;
}

// ---------------------------------------------------------------------------------------------------------
// Global memory

template <typename Element>
__global__ static void read_global(float *x, int first, int stride) {
    Element element = ((Element *)x)[first + T * stride];
    float total = 0;
    for (size_t i = 0; i < sizeof element / sizeof(float); i++) total += ((float *)&element)[i];
    use(x, total);
}

static bool reads(SimCounts c, unsigned sectors, unsigned ideal_sectors, unsigned bytes) {
    return c.launches == 1 && c.sectors == sectors && c.ideal_sectors == ideal_sectors &&
           c.bytes_read == bytes && c.bytes_written == 0 && c.wavefronts == 0;
}

// Lane t makes t % 4 turns of a loop. The store after it is one request only if the lanes have met again.
__global__ static void part_and_meet(float *x) {
    float value = 2;
#pragma unroll 1
    for (int i = 0; i < T % 4; i++) value = T & 8 ? sqrtf(value) : sinf(value * 1e9f);
    x[T] = value;
}

// Every block reads the same 32 floats twice, and writes its own 32.
__global__ static void read_again(float *x) {
    x[32 + 32 * blockIdx.x + T] = x[T] + x[31 - T];
}

static void check_global() {
    report("consecutive floats", reads(count(read_global<float>, 1, 32, 0, 1), 4, 4, 128));
    report("one float off: a fifth sector", reads(count(read_global<float>, 1, 32, 1, 1), 5, 4, 128));
    report("stride 2: half of each sector", reads(count(read_global<float>, 1, 32, 0, 2), 8, 4, 128));
    report("stride 8: a sector a lane", reads(count(read_global<float>, 1, 32, 0, 8), 32, 4, 128));
    report("backwards", reads(count(read_global<float>, 1, 32, 31, -1), 4, 4, 128));
    report("broadcast", reads(count(read_global<float>, 1, 32, 5, 0), 1, 1, 4));
    report("nine lanes", reads(count(read_global<float>, 1, 9, 0, 1), 2, 2, 36));
    report("two warps", reads(count(read_global<float>, 1, 64, 1, 1), 10, 8, 256));
    report("float4", reads(count(read_global<float4>, 1, 32, 0, 1), 16, 16, 512));
    report("float4, stride 2", reads(count(read_global<float4>, 1, 32, 0, 2), 32, 16, 512));
    report("a request is a warp's, however wide", count(read_global<float>, 1, 64, 0, 8).requests == 2 &&
                                                      count(read_global<float4>, 1, 32, 0, 1).requests == 1);
    SimCounts c = count(read_again, 3, 32);
    report("bytes count once, and sectors each time",
           c.bytes_read == 128 && c.bytes_written == 384 && c.sectors == 36 && c.requests == 9);
}

// ---------------------------------------------------------------------------------------------------------
// Shared memory

// Lane t reads element t * stride ^ t * swizzle.
template <typename Element>
__global__ static void read_shared(float *x, int stride, int swizzle) {
    __shared__ __align__(16) float tile[33 * 32 * 4];
    uint32_t address = shared_address((Element *)tile + (T * stride ^ T * swizzle));
    float4 v = {};
    if (sizeof(Element) == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(*(int *)&v.x) : "r"(address));
    if (sizeof(Element) == 4) asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v.x) : "r"(address));
    if (sizeof(Element) == 8)
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
    if (sizeof(Element) == 16) {
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                     : "r"(address));
    }
}

// The first 16 bytes of each of 32 rows of bf16, with each row's groups of 8 perhaps permuted by its number.
__global__ static void read_matrices(float *, int columns, bool swizzled) {
    __shared__ __align__(16) bf16 tile[32 * 72];
    uint32_t r[4];
    ldmatrix_x4(r, tile + T * columns + (swizzled ? T % 8 * 8 : 0));
}

static bool takes(SimCounts c, unsigned wavefronts, unsigned conflicts) {
    return c.wavefronts == wavefronts && c.bank_conflicts == conflicts && c.sectors == 0;
}

static void check_shared() {
    report("a row of a tile", takes(count(read_shared<float>, 1, 32, 1, 0), 1, 0));
    report("stride 2: two words in each even bank", takes(count(read_shared<float>, 1, 32, 2, 0), 2, 1));
    report("a column: all in one bank", takes(count(read_shared<float>, 1, 32, 32, 0), 32, 31));
    report("a padded column", takes(count(read_shared<float>, 1, 32, 33, 0), 1, 0));
    report("a swizzled column", takes(count(read_shared<float>, 1, 32, 32, 1), 1, 0));
    report("a broadcast", takes(count(read_shared<float>, 1, 32, 0, 0), 1, 0));
    report("halves of a word share it", takes(count(read_shared<short>, 1, 32, 1, 0), 1, 0));
    report("float2: half a warp at a time", takes(count(read_shared<float2>, 1, 32, 1, 0), 2, 0));
    report("float4: a quarter at a time", takes(count(read_shared<float4>, 1, 32, 1, 0), 4, 0));
    report("float4, stride 2", takes(count(read_shared<float4>, 1, 32, 2, 0), 8, 4));
    report("ldmatrix on rows of 128 bytes", takes(count(read_matrices, 1, 32, 64, false), 32, 28));
    report("ldmatrix, padded", takes(count(read_matrices, 1, 32, 72, false), 4, 0));
    report("ldmatrix, swizzled", takes(count(read_matrices, 1, 32, 64, true), 4, 0));
}

// ---------------------------------------------------------------------------------------------------------
// The rest

// Half of the lanes copy 16 bytes, and the others fill theirs with zeros.
__global__ static void copy_half(float *x) {
    __shared__ float4 staged[32];
    cp_async_16(&staged[T], (float4 *)x + T, T < 16);
}

__global__ static void multiply_and_wait(float *x, int turns) {
    float d[4] = {};
    uint32_t a[4] = {};
    for (int i = 0; i < turns; i++) {
        mma_m16n8k16(d, a, a);
        __syncthreads();
    }
    use(x, d[0]);
}

// One turn is three instructions, however many lanes make it.
__global__ static void spin(float *, int turns) {
    asm volatile("{ .reg .pred p; again: sub.s32 %0, %0, 1; setp.gt.s32 p, %0, 0; @p bra again; }"
                 : "+r"(turns));
}

static SimCounts count_product() {
    blas_open();
    sim_take_counts();
    matmul(memory, 8, as_stored(memory + 1024, 16), as_stored(memory + 2048, 8), 4, 8, 16, nullptr);
    return sim_take_counts();
}

int main() {
    Buffer<float> buffer(4100);  // which the emulator places 16 bytes into a sector
    memory = buffer.device;
    check_global();
    check_shared();
    SimCounts c = count(copy_half, 1, 32);
    report("cp.async", c.sectors == 8 && c.bytes_read == 256 && c.wavefronts == 4 && c.bank_conflicts == 0);
    c = count(multiply_and_wait, 2, 96, 5);
    report("an mma for each warp, and a barrier for each block", c.mma == 2 * 3 * 5 && c.barriers == 2 * 5);
    report("instructions",
           count(spin, 1, 40, 11).instructions - count(spin, 1, 40, 1).instructions == 2 * 3 * 10);
    c = count(part_and_meet, 1, 32);
    report("lanes meet again",
           c.bytes_written == 128 && c.sectors == c.ideal_sectors && c.local_requests > 0);
    c = count_product();
    report("cuBLASLt",
           c.launches == 1 && c.bytes_read == 4 * (4 * 16 + 16 * 8) && c.bytes_written == 4 * 4 * 8);
    return failed_tests ? 1 : 0;
}
