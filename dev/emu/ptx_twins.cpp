// mma, ldmatrix and cp.async on the host. As in moe/cuda/ptx.cuh, a lane is 4 g + t.
#include <cuda_fp16.h>

#include "internal.h"
#include "twins.h"

namespace emu {

// What the destination of a cp.async holds until the wait: NaN, as bf16 or as fp32, but not the usual poison.
static const uint32_t IN_FLIGHT[4] = {0xFFC1FFC2, 0xFFC3FFC4, 0xFFC5FFC6, 0xFFC7FFC8};

static void require_shared_row(const char *instruction, const void *row) {
    if ((uintptr_t)row % 16) fault("%s: misaligned shared address %p", instruction, row);
    if (!is_shared_memory(row, 16)) fault("%s: overrun: %p is outside shared memory", instruction, row);
}

// ---------------------------------------------------------------------------------------------------------
// mma

typedef uint32_t Pairs __attribute__((vector_size(32)));  // 8 registers of two bf16 each
typedef float Floats __attribute__((vector_size(32)));

// The low and the high value of each register. A bf16 is the high half of a float, and a tf32 is a float
// without its last 13 bits, alone in its register.
static inline void unpack(Floats &low, Floats &high, Pairs pairs, MmaType type) {
    low = type == MmaType::TF32 ? Floats{} : (Floats)(pairs << 16);
    high = (Floats)(pairs & (type == MmaType::TF32 ? 0xFFFFE000 : 0xFFFF0000));
    for (int i = 0; type == MmaType::F16 && i < 8; i++) {
        low[i] = __half2float(__ushort_as_half((uint16_t)pairs[i]));
        high[i] = __half2float(__ushort_as_half((uint16_t)(pairs[i] >> 16)));
    }
}

void warp_mma(MmaRegisters &r, MmaType type) {
    require_sm_80("mma");
    Floats b_low[8], b_high[8];  // [k / 2][n]
    for (int pair = 0; pair < 8; pair++) {
        Pairs b;
        for (int g = 0; g < 8; g++) b[g] = r.b[pair / 4][4 * g + pair % 4];
        unpack(b_low[pair], b_high[pair], b, type);
    }
    for (int m = 0; m < 16; m++) {
        int g = m % 8, lower = m / 8;
        Pairs a;  // [k / 2]
        for (int pair = 0; pair < 8; pair++) a[pair] = r.a[lower + pair / 4 * 2][4 * g + pair % 4];
        Floats a_low, a_high, sum = {};
        unpack(a_low, a_high, a, type);
#pragma GCC unroll 8
        for (int pair = 0; pair < 8; pair++) sum += a_low[pair] * b_low[pair] + a_high[pair] * b_high[pair];
        for (int t = 0; t < 4; t++) {
            r.d[2 * lower][4 * g + t] += sum[2 * t];
            r.d[2 * lower + 1][4 * g + t] += sum[2 * t + 1];
        }
    }
}

// ---------------------------------------------------------------------------------------------------------
// ldmatrix

Matrix8x8 transpose(const Matrix8x8 &matrix) {
    Matrix8x8 result;
    for (int i = 0; i < 8; i++) {
        for (int j = 0; j < 8; j++) result.rows[i][j] = matrix.rows[j][i];
    }
    return result;
}

// Each lane reads its row as it arrives: ldmatrix is no barrier for the writes of the other lanes.
template <bool TRANSPOSE>
static void load_matrices(uint32_t r[4], const void *row) {
    require_shared_row("ldmatrix", row);
    if (memcmp(row, IN_FLIGHT, 16) == 0) {
        fault("ldmatrix reads bytes that cp.async has yet to deliver: a missing async wait or barrier");
    }
    as_whole_warp("ldmatrix", std::pair(r, *(const uint4 *)row), [](auto lanes) {
        for (int i = 0; i < 4; i++) {
            Matrix8x8 matrix;
            for (int j = 0; j < 8; j++) memcpy(matrix.rows[j], &lanes[8 * i + j]->second, 16);
            if (TRANSPOSE) matrix = transpose(matrix);
            for (int lane = 0; lane < 32; lane++) lanes[lane]->first[i] = matrix.pairs[lane];
        }
    });
}

// ---------------------------------------------------------------------------------------------------------
// cp.async

struct Copy {
    void *destination;
    uint32_t bytes[4];
    int group;
};

static struct {
    std::vector<Copy> pending;  // oldest first
    int open_group;
} copies[MAX_THREADS];

void drop_pending_copies() {
    copies[current_thread].pending.clear();
    copies[current_thread].open_group = 0;
}

void wait_for_copies(int pending_groups) {
    require_sm_80("cp.async");
    auto &[pending, open_group] = copies[current_thread];
    auto copy = pending.begin();
    for (; copy != pending.end() && copy->group < open_group - pending_groups; ++copy) {
        memcpy(copy->destination, copy->bytes, 16);
    }
    pending.erase(pending.begin(), copy);
}

}  // namespace emu

using namespace emu;

void mma_m16n8k16(float d[4], const uint32_t a[4], const uint32_t b[2]) {
    as_whole_warp("mma", std::tuple(d, a, b), [](auto lanes) {
        MmaRegisters r;
        for (int lane = 0; lane < 32; lane++) {
            auto [d, a, b] = *lanes[lane];
            for (int i = 0; i < 4; i++) r.a[i][lane] = a[i], r.d[i][lane] = d[i];
            for (int i = 0; i < 2; i++) r.b[i][lane] = b[i];
        }
        warp_mma(r, MmaType::BF16);
        for (int lane = 0; lane < 32; lane++) {
            auto [d, a, b] = *lanes[lane];
            for (int i = 0; i < 4; i++) d[i] = r.d[i][lane];
        }
    });
}

void ldmatrix_x4(uint32_t r[4], const void *row) {
    load_matrices<false>(r, row);
}

void ldmatrix_x4_trans(uint32_t r[4], const void *row) {
    load_matrices<true>(r, row);
}

void cp_async_16(void *shared, const void *global, bool valid) {
    require_sm_80("cp.async");
    require_shared_row("cp.async", shared);
    if ((uintptr_t)global % 16) fault("cp.async: misaligned global address %p", global);
    Copy copy = {shared, {}, copies[current_thread].open_group};
    if (valid) memcpy(copy.bytes, global, 16);
    memcpy(shared, IN_FLIGHT, 16);
    copies[current_thread].pending.push_back(copy);
}

void cp_async_commit() {
    require_sm_80("cp.async");
    copies[current_thread].open_group++;
}
