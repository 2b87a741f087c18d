// A new model's weights.
//
// Each normal number is the Box-Muller transform of one hash. libm's log and cos take a number at a time, and
// would cost a large model half a minute, so series that the compiler can vectorise stand in for them.

#include "moe/base/portions.h"
#include "moe/base/random.h"
#include "moe/core/backend.h"

#define SERIES_ERROR 1e-13  // a bound on the series' relative error, with a hundredfold margin
enum { BLOCK = 1024 };

// For x in (0, 1]. With x = m 2^e and s = (m - 1) / (m + 1), log m = 2 (s + s^3 / 3 + s^5 / 5 + ...).
static inline double series_log(double x) {
    const uint64_t root_half = 0x3FE6A09E667F3BCD;  // counting from sqrt(1/2) keeps |s| under 0.172
    uint64_t bits = 0;
    memcpy(&bits, &x, sizeof bits);
    int32_t e = (int32_t)((bits - root_half) >> 32) >> 20;
    bits -= (uint64_t)e << 52;
    memcpy(&x, &bits, sizeof x);
    double s = (x - 1) / (x + 1), sum = 0;
#pragma GCC unroll 10
    for (int n = 19; n > 0; n -= 2) sum = sum * (s * s) + 1.0 / n;
    return e * M_LN2 + 2 * s * sum;
}

// For an angle in [0, 2 pi), as plus or minus the sine of its distance from the nearer zero of the cosine.
static inline double series_cos(double angle) {
    // pi / 2 in two parts. The first has few enough bits that three times it is exact.
    const double high = 0x1.921FB544p0, low = 0x1.0B4611A626331p-34;
    double quarters = angle < M_PI ? 1 : 3, x = (angle - quarters * high) - quarters * low, sum = 1;
#pragma GCC unroll 10
    for (int n = 21; n > 1; n -= 2) sum = 1 - sum * (x * x * (1.0 / (n * (n - 1))));
    return (quarters - 2) * x * sum;
}

static void fill_normal(float *values, double std, uint64_t key, size_t offset, size_t count) {
    double u[BLOCK], angle[BLOCK];
    float upper[BLOCK];
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = hash(key, offset + i);
        u[i] = 1 - uniform(bits);
        angle[i] = 2 * M_PI * uniform(bits << 32);
    }
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        double x = std * sqrt(-2 * series_log(u[i])) * series_cos(angle[i]);
        values[i] = (float)(x * (1 - SERIES_ERROR));
        upper[i] = (float)(x * (1 + SERIES_ERROR));
    }
    // Where the error could change the rounding, libm decides, so every build starts from the same weights.
    for (size_t i = 0; i < count; i++) {
        if (values[i] != upper[i]) values[i] = (float)(std * sqrt(-2 * log(u[i])) * cos(angle[i]));
    }
}

void param_initialize(float *values, const Param *param, size_t offset, size_t count, int64_t seed) {
    if (param->initializer != INIT_NORMAL || param->std == 0) {
        for (size_t i = 0; i < count; i++) values[i] = param->initializer == INIT_ONES;
        return;
    }
    uint64_t key = hash_bytes(seed, param->name, strlen(param->name));
#pragma omp parallel for if (count > 16 * BLOCK)
    for (size_t first = 0; first < count; first += BLOCK) {
        fill_normal(values + first, param->std, key, offset + first, MIN(BLOCK, count - first));
    }
}

void model_initialize(const Backend *backend, Model *model, const Params *params, int index,
                      const Options *o) {
    const Param *param = &params->list[index];
    Shard shard = param_shard(param, o, ranks.rank);
    for (Portion c = portions_of(shard.first, shard.size); next_portion(&c);) {
        param_initialize(c.floats, param, c.offset, c.count, o->seed);
        if (o->induction_init) induction_wire(c.floats, param, c.offset, c.count, o);
        backend->write(model, (TensorId){PARAM, index}, c.offset, c.count, c.floats);
    }
}
