// What the simulator makes of the instructions that ordinary kernels use. Most are functions that run on both
// sides, on seeded and awkward inputs. Built for a card, it checks that the expectations themselves are
// right.
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <fenv.h>
#include <math.h>
#include <mma.h>

#include "buffer.h"

typedef unsigned long long u64;
typedef long long s64;

#define T ((int)threadIdx.x)
#define BOTH __host__ __device__
#ifdef __CUDA_ARCH__
#define EITHER(device, host) (device)
#pragma nv_diag_suppress declared_but_not_referenced  // what only the host's side uses
#else
#define EITHER(device, host) (host)
#endif

constexpr int CASES = 512, MOST_RESULTS = 64;

template <typename Result>
struct Results {
    Result values[MOST_RESULTS];
    int count;
    BOTH void operator<<(Result value) { values[count++] = value; }
};

template <typename Result, void (*FUNCTION)(Results<Result> &, u64, u64, u64)>
__global__ static void evaluate(Results<Result> *results, const u64 *inputs) {
    int i = blockIdx.x * blockDim.x + T;
    results[i].count = 0;
    FUNCTION(results[i], inputs[3 * i], inputs[3 * i + 1], inputs[3 * i + 2]);
}

template <typename Result, void (*FUNCTION)(Results<Result> &, u64, u64, u64)>
static bool agrees(double tolerance = 0) {
    const u64 awkward[] = {0, 1, ~0ull, 31, 32, 1ull << 31, 1ull << 63, 0xFFFFFFFF};
    Buffer<u64> inputs(3 * CASES);
    for (size_t i = 0; i < 3 * CASES; i++)
        inputs.host[i] = hash(1, i) % 4 ? hash(2, i) : awkward[hash(3, i) % 8];
    inputs.upload();
    Buffer<char> bytes(CASES * sizeof(Results<Result>));
    evaluate<Result, FUNCTION><<<CASES / 64, 64>>>((Results<Result> *)bytes.device, inputs.device);
    const Results<Result> *got = (const Results<Result> *)bytes.download().data();
    for (int i = 0; i < CASES; i++) {
        Results<Result> want = {};
        const u64 *in = &inputs.host[3 * i];
        FUNCTION(want, in[0], in[1], in[2]);
        for (int n = 0; n < want.count; n++) {
            Result a = got[i].values[n], b = want.values[n];
            if (a == b || (a != a && b != b) || fabs((double)(a - b)) < tolerance * fabs((double)b)) continue;
            printf("result %d of (%#llx, %#llx, %#llx) is %.17Lg, not %.17Lg\n", n, in[0], in[1], in[2],
                   (long double)a, (long double)b);
            return false;
        }
    }
    return true;
}

// ---------------------------------------------------------------------------------------------------------
// Integers

template <typename I>
BOTH static void integers(Results<u64> &r, u64 x, u64 y, u64 z) {
    typedef std::make_unsigned_t<I> U;
    I a = (I)x, b = (I)y, divisor = b == 0 || b == (I)-1 ? 7 : b;
    int shift = z % (8 * sizeof(I));
    r << (I)((U)a + (U)b), r << (I)((U)a - (U)b), r << (I)((u64)a * (u64)b + z),
        r << (s64)a * (s64)(int)(z >> 40);
    r << a / divisor, r << a % divisor, r << a / 10, r << a % 7;
    r << (a < b ? a : b), r << (a > b ? a : b), r << (a <= b), r << (a >= b && b != (I)z);
    r << (a & b), r << (a | ~b), r << (a ^ b), r << (I)((U)a << shift), r << (a >> shift),
        r << (a >> 3 & 0x3F);
    r << (U)((U)a << shift | (U)a >> (-shift & (8 * sizeof(I) - 1))), r << (signed char)a,
        r << (short)(a >> 4);
}

BOTH static u64 reversed(u64 x, int bits) {
    u64 result = 0;
    for (int i = 0; i < bits; i++) result |= (x >> i & 1) << (bits - 1 - i);
    return result;
}

BOTH static unsigned picked_bytes(unsigned a, unsigned b, unsigned digits) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(((u64)b << 32 | a) >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

#ifdef __CUDA_ARCH__
#define PTX(instruction)                                          \
    [&] {                                                         \
        unsigned d;                                               \
        asm(instruction : "=r"(d) : "r"(a), "r"(b), "r"(c & 31)); \
        return d;                                                 \
    }()
#endif

BOTH static void bits(Results<u64> &r, u64 x, u64 y, u64 z) {
    unsigned a = x, b = y, c = z, n = c & 31;
    u64 both = (u64)b << 32 | a;
    r << EITHER(__popc(a), __builtin_popcount(a)), r << EITHER(__popcll(x), __builtin_popcountll(x));
    r << EITHER(__clz(a), a ? __builtin_clz(a) : 32), r << EITHER(__clzll(x), x ? __builtin_clzll(x) : 64);
    r << EITHER(__ffs(a), __builtin_ffs(a)), r << EITHER(__ffsll(x), __builtin_ffsll(x));
    r << EITHER(__brev(a), reversed(a, 32)), r << EITHER(__brevll(x), reversed(x, 64));
    r << EITHER(__byte_perm(a, b, c), picked_bytes(a, b, c)), r << (unsigned)abs((int)a | 1);
    r << EITHER(__umulhi(a, b), (u64)a * b >> 32), r << EITHER(__mulhi(a, b), (s64)(int)a * (int)b >> 32);
    r << EITHER(__umul64hi(x, y), (u64)((unsigned __int128)x * y >> 64));
    r << EITHER(__mul64hi(x, y), (s64)((__int128)(s64)x * (s64)y >> 64));
    r << EITHER(__funnelshift_l(a, b, c), both << n >> 32),
        r << EITHER(__funnelshift_rc(a, b, c), (unsigned)(both >> MIN(c, 32u)));
    r << (u64)((((unsigned __int128)x << 64 | y) + ((unsigned __int128)z << 64 | x) - z) >> 64);
    r << EITHER(PTX("lop3.b32 %0, %1, %2, %3, 0xE2;"), (a & b) | (~b & n));
    r << EITHER(PTX("bfe.s32 %0, %1, %3, 5;"), (unsigned)((int)((unsigned)((int)a >> n) << 27) >> 27));
    r << EITHER(PTX("bfi.b32 %0, %1, %2, %3, 5;"), (b & ~(31u << n)) | (a & 31) << n);
    r << EITHER(PTX("shr.s32 %0, %1, %2;"), (unsigned)((int)a >> MIN(b, 31u)));
    r << EITHER(PTX("bmsk.clamp.b32 %0, %3, %2;"), (unsigned)(((1ull << MIN(b, 32u)) - 1) << n));
    r << EITHER(__umul24(a, b), (a & 0xFFFFFF) * (b & 0xFFFFFF));
    r << EITHER(PTX("shl.b32 %0, %1, %2;"), b > 31 ? 0 : a << b);
    r << EITHER(PTX("xor.b32 %0, %1, 30+2;"), a ^ 32);
    r << EITHER(PTX("cvt.sat.u8.s32 %0, %1;"), (unsigned)MIN(MAX((int)a, 0), 255));
}

// ---------------------------------------------------------------------------------------------------------
// Floats

// Within +-16, or now and then a half, a zero, an infinity or NaN.
BOTH static double real(u64 x) {
    if (x == 31 || x == 32) return x == 31 ? 2.5 : -INFINITY;
    return x == 1 ? NAN : x == 0 ? 0 : (double)(s64)x * 0x1p-59;
}

static float with_rounding(int mode, volatile float a, volatile float b, volatile float c) {
    fesetround(mode);
    volatile float result = fmaf(a, b, c);
    fesetround(FE_TONEAREST);
    return result;
}

BOTH static double saturated(double x, double least, double most) {
    return x != x ? 0 : fmin(fmax(x, least), most);
}

template <typename F>
BOTH static void exact(Results<double> &r, u64 x, u64 y, u64 z) {
    F a = (F)real(x), b = (F)real(y), c = (F)real(z);
    r << a + b, r << a - b, r << a * b, r << a / b, r << fma(a, b, c), r << sqrt(a), r << 1 / a,
        r << -fabs(a);
    r << fmin(a, b), r << fmax(a, b), r << copysign(b, (F)(s64)x), r << floor(a), r << ceil(a), r << rint(a),
        r << trunc(a);
    r << (a < b), r << !(a <= b), r << (a != b), r << (a == b), r << (bool)isnan(a), r << (bool)isfinite(b),
        r << fmod(a, b);
    r << (F)(s64)x, r << (F)x, r << (F)(int)x, r << (F)(unsigned)x, r << (float)real(x);
}

BOTH static void rounded(Results<double> &r, u64 x, u64 y, u64 z) {
    float a = (float)real(x), b = (float)real(y), c = (float)real(z), large = a * 0x1p29f;
    r << EITHER(__fmaf_rd(a, b, c), with_rounding(FE_DOWNWARD, a, b, c));
    r << EITHER(__fadd_ru(a, c), with_rounding(FE_UPWARD, a, 1, c));
    r << EITHER(__fmul_rz(a, b), with_rounding(FE_TOWARDZERO, a, b, 0));
    r << EITHER(__saturatef(a), saturated(a, 0, 1));
    r << EITHER(__float2int_rn(a), saturated(rintf(a), INT_MIN, INT_MAX));
    r << EITHER(__float2int_rd(large), saturated(floorf(large), INT_MIN, INT_MAX));
    r << EITHER(__float2uint_rz(large), saturated(truncf(large), 0, UINT_MAX));
    __half2 p = __floats2half2_rn(a, b), q = __floats2half2_rn(c, a);
    __nv_bfloat162 s = __floats2bfloat162_rn(a, b);
    r << __low2float(p), r << __high2float(p), r << __low2float(s), r << __high2float(s);
    r << __low2float(__hadd2(p, q)), r << __high2float(__hmul2(p, q)), r << __hlt(p.x, q.x);
    r << __low2float(__hgt2(p, q)), r << __high2float(__hgt2(p, q)), r << __hle2_mask(p, q);
    r << __bfloat162float(__hmul(s.x, s.y)), r << __bfloat162float(__float2bfloat16(c));
}

// Corners that the PTX manual spells out. The NaN has all its bits set, as unwritten memory has here.
__global__ static void corners(int *wrong) {
    __shared__ float in_shared;
    static __device__ float in_global;
    float zero = __int_as_float(T), tiny = zero + 0x1p-140f, huge = zero + 0x1p127f, thousandth, thousand;
    unsigned not_a_number, tie;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(not_a_number) : "f"(__int_as_float(~T)));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(tie) : "f"(zero + 0x1.002p0f));
    asm("add.f32 %0, %2, 1e-3; add.f32 %1, %2, 1e3;" : "=f"(thousandth), "=f"(thousand) : "f"(zero));
    in_shared = 0;
    atomicAdd(&in_shared, tiny), atomicAdd(&in_global, tiny);
    *wrong = !isnan(__uint_as_float(not_a_number)) + (__uint_as_float(tie) != 0x1.004p0f) +
             (thousandth != 1e-3f) + (thousand != 1e3f) + (in_shared != tiny) + (in_global != 0) +
             (__fdividef(zero + 0x1p100f, huge) != 0) + !isnan(__fdividef(huge * 4, huge));
}

// The last argument of sin is large enough for its slow path, which is a call with local memory.
template <typename F>
BOTH static void functions(Results<double> &r, u64 x, u64 y, u64) {
    F a = (F)real(x), b = (F)real(y);
    r << exp(a), r << log(a), r << pow(fabs(a), b), r << tanh(a), r << erf(a), r << atan2(a, b),
        r << log1p(a);
    r << cbrt(a), r << cos(a), r << sin(a), r << sin(a * (F)0x1p40), r << EITHER(rsqrt(a), 1 / sqrt(a));
}

// ---------------------------------------------------------------------------------------------------------
// Calls, branches, and the kinds of memory

struct Pair {
    double numbers[2];
    char tag;
};

BOTH __noinline__ static Pair swapped(Pair pair, int *calls) {
    ++*calls;
    return {{pair.numbers[pair.tag & 1], pair.numbers[~pair.tag & 1]}, (char)(pair.tag + 1)};
}

BOTH static void control(Results<u64> &r, u64 x, u64 y, u64 z) {
    int calls = 0, table[16] = {};
    Pair pair = {{(double)(x % 100), (double)(y % 100)}, (char)(z % 9)};
    for (u64 i = 0; i < x % 5; i++) pair = swapped(pair, &calls);
    for (; z; z >>= 4) table[z & 15]++;
    r << (u64)pair.numbers[0], r << pair.tag, r << calls, r << table[y % 16];
    // clang-format off
    switch (y % 9) {
    case 0: r << x / 3; break;
    case 1: r << swapped(pair, &calls).tag; break;
    case 2: r << 1, r << 2; break;
    case 3: return;
    case 4: r << x % 11; break;
    case 5: r << table[x % 16]; break;
    case 6: r << x * y, r << 3, r << 4; break;
    case 7: r << calls * 5; break;
    }
    // clang-format on
    r << 99;
}

__constant__ float weights[4] = {1, 2, 3, 4};
__device__ struct {
    float sum;
    double wide_sum;
    int least, most;
    unsigned ring;
    u64 bits;
} totals;

__managed__ int tally = 1;

__global__ static void gather_totals() {
    atomicAdd(&tally, 2);
    int i = (blockIdx.y * blockDim.y + threadIdx.y) * blockDim.x + T;
    atomicAdd(&totals.sum, weights[i % 4]), atomicAdd(&totals.wide_sum, 0x1p-40 + i);
    atomicMin(&totals.least, -i), atomicMax(&totals.most, i), atomicInc(&totals.ring, 6),
        atomicOr(&totals.bits, 1ull << i);
}

static bool check_variables_and_atomics() {
    const float ten = 10;
    CUDA_CHECK(cudaMemcpyToSymbol(weights, &ten, sizeof ten, 3 * sizeof ten));
    tally += 4;
    gather_totals<<<dim3(1, 2), dim3(5, 6)>>>();
    decltype(totals) got;
    CUDA_CHECK(cudaMemcpyFromSymbol(&got, totals, sizeof got));
    return got.sum == 15 * 16 && got.wide_sum == 59 * 30 + 60 * 0x1p-40 && got.least == -59 &&
           got.most == 59 && got.ring == 60 % 7 && got.bits == (1ull << 60) - 1 && tally == 125;
}

// ---------------------------------------------------------------------------------------------------------
// Warps and blocks. Each thread counts the results that are not what it expects.

__global__ static void collectives(int *wrong) {
    int lane = T % 32, same;
    unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
    int n = __reduce_add_sync(half, lane) != (lane < 16 ? 120 : 376);
    n += __reduce_min_sync(~0u, -lane) != -31 || __reduce_max_sync(~0u, (unsigned)-lane) != ~0u;
    n += __match_all_sync(half, lane / 16, &same) != half || !same || __uni_sync(~0u, lane == 3);
    n += __syncthreads_count(T % 3 == 0) != 22 || __syncthreads_and(T > 0) || !__syncthreads_or(T == 63);
    if (lane % 4 == 1) n += __shfl_down_sync(0x22222222, lane, 4, 16) != (lane % 16 < 12 ? lane + 4 : lane);
    atomicAdd(wrong, n);
}

// Whole numbers, so the sums are exact: a[m][k] = m + k and b[k][n] = k - n, laid out as the PTX manual says.
__global__ static void other_products(int *wrong) {
    int g = T / 4, t = T % 4;
    auto pair = [](int low, int high) {
        __half2 both = __floats2half2_rn((float)low, (float)high);
        return *(unsigned *)&both;
    };
    auto whole = [](int value) { return __float_as_uint((float)value); };
    float h[4] = {}, f[4] = {};
    int k = 2 * t;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(h[0]), "+f"(h[1]), "+f"(h[2]), "+f"(h[3])
        : "r"(pair(g + k, g + k + 1)), "r"(pair(g + k + 8, g + k + 9)), "r"(pair(g + k + 8, g + k + 9)),
          "r"(pair(g + k + 16, g + k + 17)), "r"(pair(k - g, k + 1 - g)), "r"(pair(k + 8 - g, k + 9 - g)));
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(f[0]), "+f"(f[1]), "+f"(f[2]), "+f"(f[3])
        : "r"(whole(g + t)), "r"(whole(g + 8 + t)), "r"(whole(g + t + 4)), "r"(whole(g + 8 + t + 4)),
          "r"(whole(t - g)), "r"(whole(t + 4 - g)));
    for (int i = 0; i < 4; i++) {
        int m = g + i / 2 * 8, n = 2 * t + i % 2, sum = 0;
        for (k = 0; k < 16; k++) {
            sum += (m + k) * (k - n);
            if (k == 7 || k == 15) atomicAdd(wrong, (k == 7 ? f[i] : h[i]) != (float)sum);
        }
    }
}

namespace wmma = nvcuda::wmma;

// c + a . b, from tiles with padded rows. Each matrix lies by rows, or each by columns.
template <typename Element, typename Stored, typename Sum, int K, bool BY_ROWS>
__global__ static void warp_product(int *wrong) {
    constexpr int LD = 24;
    __shared__ __align__(32) Stored a[16 * LD], b[16 * LD];
    __shared__ __align__(32) Sum c[16 * LD];
    auto at = [](int row, int column) { return BY_ROWS ? row * LD + column : column * LD + row; };
    auto value = [](int row, int column, int modulus) { return (float)((row * 16 + column) % modulus - 4); };
    for (int i = T; i < 256; i += 32) {
        int m = i / 16, n = i % 16;
        a[at(m, n)] = value(m, n, 11), b[at(m, n)] = value(m, n, 13), c[at(m, n)] = value(m, n, 251);
    }
    __syncwarp();
    typedef std::conditional_t<BY_ROWS, wmma::row_major, wmma::col_major> Order;
    wmma::fragment<wmma::matrix_a, 16, 16, K, Element, Order> left;
    wmma::fragment<wmma::matrix_b, 16, 16, K, Element, Order> right;
    wmma::fragment<wmma::accumulator, 16, 16, K, Sum> sums;
    wmma::load_matrix_sync(left, a, LD), wmma::load_matrix_sync(right, b, LD);
    wmma::load_matrix_sync(sums, c, LD, BY_ROWS ? wmma::mem_row_major : wmma::mem_col_major);
    wmma::mma_sync(sums, left, right, sums);
    __syncwarp();
    wmma::store_matrix_sync(c, sums, LD, BY_ROWS ? wmma::mem_col_major : wmma::mem_row_major);
    __syncwarp();
    for (int i = T; i < 256; i += 32) {
        float sum = value(i / 16, i % 16, 251);
        for (int k = 0; k < K; k++) sum += value(i / 16, k, 11) * value(k, i % 16, 13);
        atomicAdd(wrong, (float)c[at(i % 16, i / 16)] != sum);
    }
}

__global__ static void clock_advances(int *wrong) {
    long long start = clock64();
    for (int i = 0; i < 100; i++) atomicAdd(wrong, 0);
    atomicAdd(wrong, clock64() - start < 100);
}

// Element [g][2t + j] of matrix i is 64 i + 8 g + 2 t + j, and goes to [2t + j][g].
__global__ static void store_transposed(int *wrong) {
#if __CUDA_ARCH__ >= 900
    __shared__ __align__(16) uint16_t rows[16][8];
    unsigned first = 2 * T * 0x10001 + 0x10000, address = (unsigned)__cvta_generic_to_shared(rows[T % 16]);
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first),
                 "r"(first + 64 * 0x10001)
                 : "memory");
    __syncwarp();
    for (int i = T; i < 128; i += 32)
        atomicAdd(wrong, rows[i / 8][i % 8] != i / 64 * 64 + i % 8 * 8 + i / 8 % 8);
#endif
}

// Of each lane's 8 bytes, it reads only the first lane % 9.
__global__ static void copy_partly(int *wrong) {
    __shared__ u64 staged[32];
    static __device__ u64 ones = ~0ull;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2; cp.async.wait_all;" ::"r"(
                     (unsigned)__cvta_generic_to_shared(&staged[T])),
                 "l"(&ones), "r"(T % 9)
                 : "memory");
    atomicAdd(wrong, __popcll(staged[T]) != 8 * (T % 9) || (staged[T] & (staged[T] + 1)));
}

static bool none_wrong(void (*kernel)(int *), int threads) {
    Buffer<int> wrong(1);
    kernel<<<1, threads>>>(wrong.device);
    return wrong.download()[0] == 0;
}

// Each call on a group of no particular kind has a branch for clusters.
__device__ __noinline__ static int group_sum(cooperative_groups::thread_group group, int *slots) {
    int rank = (int)group.thread_rank(), total = 0;
    slots[rank] = T;
    group.sync();
    for (int i = 0; i < (int)group.size(); i++) total += slots[i];
    group.sync();
    return total;
}

__global__ static void generic_groups(int *wrong) {
    __shared__ int slots[64];
    auto block = cooperative_groups::this_thread_block();
    if (group_sum(block, slots) != 63 * 64 / 2) atomicAdd(wrong, 1);
    int first = T / 8 * 8;
    if (group_sum(cooperative_groups::tiled_partition(block, 8), slots + first) != 8 * first + 28)
        atomicAdd(wrong, 1);
}

int main() {
    report("short", agrees<u64, integers<short>>());
    report("int", agrees<u64, integers<int>>());
    report("unsigned", agrees<u64, integers<unsigned>>());
    report("long long", agrees<u64, integers<s64>>());
    report("unsigned long long", agrees<u64, integers<u64>>());
    report("bits", agrees<u64, bits>());
    report("float", agrees<double, exact<float>>());
    report("double", agrees<double, exact<double>>());
    report("roundings, half and bf16", agrees<double, rounded>());
    report("subnormals, NaN and literals", none_wrong(corners, 1));
    report("functions of a float", agrees<double, functions<float>>(1e-6));
    report("functions of a double", agrees<double, functions<double>>(1e-15));
    report("calls, switches and local arrays", agrees<u64, control>());
    report("variables and atomics", check_variables_and_atomics());
    report("reductions and votes", none_wrong(collectives, 64));
    report("generic cooperative groups", none_wrong(generic_groups, 64));
    report("mma in f16 and tf32", none_wrong(other_products, 32));
    report("wmma in f16", none_wrong(warp_product<half, half, float, 16, true>, 32));
    report("wmma with sums in f16", none_wrong(warp_product<half, half, half, 16, false>, 32));
    report("wmma in bf16", none_wrong(warp_product<bf16, bf16, float, 16, false>, 32));
    report("wmma in tf32", none_wrong(warp_product<wmma::precision::tf32, float, float, 8, true>, 32));
    report("clock", none_wrong(clock_advances, 1));
    report("names of errors", strcmp(cudaGetErrorName(cudaErrorNotReady), "cudaErrorNotReady") == 0);
    report("stmatrix, from sm_90 on", none_wrong(store_transposed, 32));
    report("cp.async of part of its size", none_wrong(copy_partly, 32));
    return failed_tests ? 1 : 0;
}
