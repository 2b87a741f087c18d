// Checks each PTX wrapper, the warp intrinsics, matmul and graphs against plain computations on the host.
// It runs under the emulator and, built with nvcc, on a card: there it checks the inline assembly itself.
#include <math.h>

#include <utility>

#include "buffer.h"
#include "moe/cuda/cublaslt.cuh"
#include "moe/cuda/ptx.cuh"

// ---------------------------------------------------------------------------------------------------------
// mma and ldmatrix

// d [16, 8] += a [16, 16] . b [16, 8], with the fragments picked out as moe/cuda/ptx.cuh draws them.
__global__ static void multiply_fragments(float *d, const float *a, const float *b) {
    int g = (int)threadIdx.x / 4, t = (int)threadIdx.x % 4;
    uint32_t a_fragment[4], b_fragment[2];
    float d_fragment[4];
    for (int i = 0; i < 4; i++) {
        const float *pair = &a[(g + i % 2 * 8) * 16 + 2 * t + i / 2 * 8];
        a_fragment[i] = pack_bf16x2(pair[0], pair[1]);
        d_fragment[i] = d[(g + i / 2 * 8) * 8 + 2 * t + i % 2];
    }
    for (int i = 0; i < 2; i++)
        b_fragment[i] = pack_bf16x2(b[(2 * t + 8 * i) * 8 + g], b[(2 * t + 8 * i + 1) * 8 + g]);
    mma_m16n8k16(d_fragment, a_fragment, b_fragment);
    for (int i = 0; i < 4; i++) d[(g + i / 2 * 8) * 8 + 2 * t + i % 2] = d_fragment[i];
}

static bool check_mma() {
    Buffer<float> a(256, 100), b(128, 100), d(128, 100);
    std::vector<float> expected = d.host;
    for (int i = 0; i < 128; i++) {
        for (int k = 0; k < 16; k++) expected[i] += a.host[i / 8 * 16 + k] * b.host[k * 8 + i % 8];
    }
    LAUNCH(multiply_fragments, 1, 32, 0, nullptr, d.device, a.device, b.device);
    return d.download() == expected;
}

// Row j of matrix i holds the numbers from 64 i + 8 j on. The rows lie scattered in shared memory.
__global__ static void load_matrices(uint32_t *out, bool transpose) {
    __shared__ __align__(16) uint16_t rows[32][8];
    uint16_t *row = rows[threadIdx.x * 5 % 32];
    for (int i = 0; i < 8; i++) row[i] = (uint16_t)(8 * threadIdx.x + i);
    __syncwarp();
    uint32_t r[4];
    transpose ? ldmatrix_x4_trans(r, row) : ldmatrix_x4(r, row);
    for (int i = 0; i < 4; i++) out[32 * i + threadIdx.x] = r[i];
}

static bool check_ldmatrix(bool transpose) {
    Buffer<uint32_t> out(128);
    std::vector<uint32_t> expected;
    for (uint32_t at = 0; at < 128; at++) {
        uint32_t matrix = at / 32, g = at % 32 / 4, t = at % 4;
        uint32_t low = 64 * matrix + (transpose ? 16 * t + g : 8 * g + 2 * t);
        expected.push_back((low + (transpose ? 8 : 1)) << 16 | low);
    }
    LAUNCH(load_matrices, 1, 32, 0, nullptr, out.device, transpose);
    return out.download() == expected;
}

// d [16, 16] = a . b, by the recipes in moe/cuda/ptx.cuh: from tiles stored [m][k] and [n][k], or [k][m] and
// [k][n].
__global__ static void multiply_tiles(float *d, const bf16 *a, const bf16 *b, bool k_first) {
    __shared__ __align__(16) bf16 a_tile[16][16], b_tile[16][16];
    int lane = (int)threadIdx.x;
    cp_async_16(&a_tile[lane / 2][lane % 2 * 8], a + 8 * lane);
    cp_async_16(&b_tile[lane / 2][lane % 2 * 8], b + 8 * lane);
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
    uint32_t a_fragment[4], b_fragments[4];
    if (k_first) {
        ldmatrix_x4_trans(a_fragment, &a_tile[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
        ldmatrix_x4_trans(b_fragments, &b_tile[lane % 16][lane / 16 * 8]);
    } else {
        ldmatrix_x4(a_fragment, &a_tile[lane % 16][lane / 16 * 8]);
        ldmatrix_x4(b_fragments, &b_tile[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
    }
    for (int half = 0; half < 2; half++) {
        float sums[4] = {};
        mma_m16n8k16(sums, a_fragment, &b_fragments[2 * half]);
        for (int i = 0; i < 4; i++)
            d[(lane / 4 + i / 2 * 8) * 16 + 8 * half + lane % 4 * 2 + i % 2] = sums[i];
    }
}

static bool check_tile_recipes(bool k_first) {
    Buffer<bf16> a(256, 100), b(256, 100);
    Buffer<float> d(256);
    std::vector<float> expected(256);
    auto at = [&](const Buffer<bf16> &tile, int outer, int k) {
        return (float)tile.host[k_first ? 16 * k + outer : 16 * outer + k];
    };
    for (int i = 0; i < 256; i++) {
        for (int k = 0; k < 16; k++) expected[i] += at(a, i / 16, k) * at(b, i % 16, k);
    }
    LAUNCH(multiply_tiles, 1, 32, 0, nullptr, d.device, a.device, b.device, k_first);
    return d.download() == expected;
}

// ---------------------------------------------------------------------------------------------------------
// cp.async, and the scalar instructions

constexpr int LARGE_SHARED_BYTES = 60 << 10;  // more than a kernel has without asking

// Copies two groups through the far end of a large shared memory. Every third piece is filled with zeros.
__global__ static void copy_in_groups(float4 *out, const float4 *in) {
    float4 *staged = dynamic_shared<float4>() + LARGE_SHARED_BYTES / 16 - 128;
    for (unsigned i = threadIdx.x; i < 128; i += 64) {
        cp_async_16(&staged[i], &in[i], i % 3 != 0);
        cp_async_commit();
    }
    unsigned other = 63 - threadIdx.x;
    cp_async_wait<1>();
    __syncthreads();
    out[other] = staged[other];
    cp_async_wait<0>();
    __syncthreads();
    out[64 + other] = staged[64 + other];
}

static bool check_cp_async() {
    Buffer<float> in(512, 1000), out(512, 1000);
    LAUNCH(copy_in_groups, 1, 64, LARGE_SHARED_BYTES, nullptr, (float4 *)out.device, (float4 *)in.device);
    for (int i = 0; i < 512; i++) {
        if (i / 4 % 3 == 0) in.host[i] = 0;
    }
    return out.download() == in.host;
}

__global__ static void raise_two(float *x) {
    x[threadIdx.x] = fast_exp2(x[threadIdx.x]);
}

static bool check_fast_exp2() {
    Buffer<float> x(256);
    for (int i = 0; i < 256; i++) x.host[i] = i == 0 ? -INFINITY : 0.97f * (float)(i - 140);
    x.upload();
    std::vector<float> exponents = x.host;
    LAUNCH(raise_two, 1, 256, 0, nullptr, x.device);
    x.download();
    for (int i = 0; i < 256; i++) {
        double expected = exponents[i] < -126 ? 0 : exp2((double)exponents[i]);
        if (!(fabs(x.host[i] - expected) <= 2.5 * 0x1p-23 * expected))
            return false;  // 2 units, after rounding
    }
    return true;
}

__global__ static void pack(uint32_t *out, float low, float high) {
    *out = pack_bf16x2(low, high);
}

static bool check_pack() {
    Buffer<uint32_t> out(2);
    LAUNCH(pack, 1, 1, 0, nullptr, out.device, 1.0f, -2.0f);
    LAUNCH(pack, 1, 1, 0, nullptr, out.device + 1, 1 + 0x1p-8f, 1 + 0x3p-8f);  // ties, which go to even
    return out.download() == std::vector<uint32_t>{0xC0003F80, 0x3F823F80};
}

// ---------------------------------------------------------------------------------------------------------
// Warp intrinsics

__global__ static void use_warp_intrinsics(uint32_t *out) {
    unsigned lane = threadIdx.x % 32;
    out += 8 * threadIdx.x;
    out[0] = __shfl_sync(~0u, lane, 11, 8);
    out[1] = __shfl_up_sync(~0u, lane, 3, 16);
    out[2] = __shfl_down_sync(~0u, lane, 3, 16);
    out[3] = (uint32_t)(__shfl_xor_sync(~0u, (unsigned long long)lane << 40, 5) >> 40);
    out[4] = __ballot_sync(lane < 8 ? 0xFFu : ~0xFFu, lane % 2);
    out[5] = __match_any_sync(~0u, lane / 4);
    out[6] = __any_sync(~0u, lane == 9) + 2 * __all_sync(~0u, lane != 9) + 4 * __all_sync(~0u, 1);
    out[7] = __syncthreads_count(lane < 5);
}

static bool check_warp_intrinsics() {
    Buffer<uint32_t> out(512);
    std::vector<uint32_t> expected;
    for (uint32_t thread = 0; thread < 64; thread++) {
        uint32_t lane = thread % 32;
        expected.insert(expected.end(),
                        {lane / 8 * 8 + 3, lane % 16 < 3 ? lane : lane - 3, lane % 16 > 12 ? lane : lane + 3,
                         lane ^ 5, lane < 8 ? 0xAAu : 0xAAAAAA00u, 0xFu << lane / 4 * 4, 5, 10});
    }
    LAUNCH(use_warp_intrinsics, 1, 64, 0, nullptr, out.device);
    return out.download() == expected;
}

// ---------------------------------------------------------------------------------------------------------
// matmul and graphs

enum Addend { NOTHING, ITSELF, ANOTHER };

// The matrices are ragged, and start 16 bytes into their buffers. The padding of d must stay as it was.
template <typename Out, typename In>
static bool check_one_matmul(int m, bool transpose_a, bool transpose_b, Addend addend) {
    const int n = 19, k = 13, lda = 40, ldb = 24, ldd = 32, in_skip = 16 / sizeof(In),
              out_skip = 16 / sizeof(Out);
    Buffer<In> a(lda * lda + in_skip, 4), b(ldb * ldb + in_skip, 4);
    Buffer<Out> c(m * ldd + out_skip, 4), d(m * ldd + out_skip, 4);
    std::vector<Out> expected = d.host;
    for (int at = 0; at < m * n; at++) {
        int i = at / n, j = at % n, index = out_skip + i * ldd + j;
        float sum = addend == NOTHING ? 0 : (float)(addend == ITSELF ? d : c).host[index];
        for (int l = 0; l < k; l++) {
            sum += (float)a.host[in_skip + (transpose_a ? l * lda + i : i * lda + l)] *
                   (float)b.host[in_skip + (transpose_b ? j * ldb + l : l * ldb + j)];
        }
        expected[index] = sum;
    }
    matmul(d.device + out_skip, ldd, Operand<In>{a.device + in_skip, lda, transpose_a},
           Operand<In>{b.device + in_skip, ldb, transpose_b}, m, n, k,
           addend == NOTHING ? nullptr : (addend == ITSELF ? d : c).device + out_skip);
    return d.download() == expected;
}

// Every combination at every m up to 20, each of which needs a plan of its own.
template <typename Out, typename In>
static bool check_matmul() {
    bool right = true;
    for (int m = 0; m <= 20; m++) {
        for (int form = 0; form < 12; form++) {
            right &= check_one_matmul<Out, In>(m, form & 1, form & 2, (Addend)(form / 4));
        }
    }
    return right;
}

// Each d = 2 a^T b - c, as Muon multiplies. Every sum is small enough for fp16 to hold exactly.
template <typename T>
static bool check_batched_matmul() {
    const int count = 3, m = 8, n = 16, k = 5;
    Buffer<T> a(count * k * m, 4), b(count * k * n, 4), c(count * m * n, 4), d(count * m * n);
    batched_matmul(count, d.device, n, transposed(a.device, m), as_stored(b.device, n), m, n, k,
                   {2, -1, c.device});
    d.download();
    bool right = true;
    for (int at = 0; at < count * m * n; at++) {
        int first = at / (m * n) * k, i = at / n % m, j = at % n;
        float sum = 0;
        for (int l = first; l < first + k; l++) sum += (float)a.host[l * m + i] * (float)b.host[l * n + j];
        right &= (float)d.host[at] == 2 * sum - (float)c.host[at];
    }
    return right;
}

__global__ static void add_to(float *x, float amount) {
    *x += amount;
}

// A replay sees the memory of its own time, and the arguments of the time of capture. The factor needs more
// bits than TF32 has.
static bool check_graph() {
    Buffer<float> x(1), factor(1), sum(1);
    factor.host[0] = 4097;
    factor.upload();
    float *pinned;
    CUDA_CHECK(cudaMallocHost(&pinned, sizeof *pinned));
    stream_open();
    cudaGraphExec_t graph = nullptr;
    for (int step = 1; step <= 3; step++) {
        *pinned = 10.0f * (float)step;
        graph_run(&graph, stream, [&] {
            CUDA_CHECK(cudaMemcpyAsync(x.device, pinned, sizeof *pinned, cudaMemcpyHostToDevice, stream));
            LAUNCH(add_to, 1, 1, LARGE_SHARED_BYTES, stream, x.device, (float)step);
            matmul(sum.device, 1, as_stored(x.device, 1), as_stored(factor.device, 1), 1, 1, 1, sum.device);
        });
        CUDA_CHECK(cudaStreamSynchronize(stream));
    }
    graph_reset(&graph);
    CUDA_CHECK(cudaStreamDestroy(std::exchange(stream, nullptr)));
    CUDA_CHECK(cudaFreeHost(pinned));
    return sum.download()[0] == (11 + 21 + 31) * 4097;
}

int main() {
    Card card = card_open(0);
    printf("%s, sm_%d\n", card.name, card.capability);
    blas_open();
    report("ldmatrix_x4", check_ldmatrix(false));
    report("ldmatrix_x4_trans", check_ldmatrix(true));
    report("fast_exp2", check_fast_exp2());
    report("pack_bf16x2", check_pack());
    report("warp intrinsics", check_warp_intrinsics());
    report("matmul, fp32", check_matmul<float, float>());
    report("batched matmul, fp32", check_batched_matmul<float>());
    report("batched matmul, fp16", check_batched_matmul<fp16>());
    report("graph replay", check_graph());
    if (card.capability >= 80) {
        report("mma_m16n8k16", check_mma());
        report("cp_async_16, commit and wait", check_cp_async());
        report("tiles stored [m][k] and [n][k]", check_tile_recipes(false));
        report("tiles stored [k][m] and [k][n]", check_tile_recipes(true));
        report("matmul, bf16", check_matmul<bf16, bf16>());
        report("matmul, bf16 to fp32", check_matmul<float, bf16>());
    } else {
        puts("skipped mma, cp.async and bf16 matmul, which need sm_80");
    }
    return failed_tests ? 1 : 0;
}
