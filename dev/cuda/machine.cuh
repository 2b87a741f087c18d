// What the CUDA ladders share: the trainer itself, for its kernels, and the harness's view of the card.
#pragma once

#include <ctype.h>
#include <errno.h>

#define MOE_NO_MAIN
#include "moe/base/random.h"
#include "train_moe.cu"  // NOLINT(bugprone-suspicious-include): the last variants are static in it

extern "C" {
#include "dev/ladder/ladder.h"
}

#ifdef CUDA_EMULATOR  // which has no float atomics, to keep them out of the trainer
static void atomicAdd(float *total, float value) {
    *total += value;
}
#endif

// The first variants are dev/plain.cu's kernels.
namespace plain {
#define KERNELS_ONLY
#include "dev/plain.cu"  // NOLINT(bugprone-suspicious-include)
}  // namespace plain

#define ENQUEUE_PLAIN(kernel, threads, ...) \
    ENQUEUE(plain::kernel, grid_of_threads(threads), BLOCK, 0, __VA_ARGS__)

constexpr double FP32_TOLERANCE = 1e-5;
constexpr double BF16_ROUNDING = 1.0 / 256;  // the most that one rounding to bf16 can lose

static Card card;

// ---------------------------------------------------------------------------------------------------------
// The shape under way, and its tensors

static const char *shape_name;
static bool shape_is_timed;
static Pool tensors = {true, 0, {}};

// Frees the last shape's tensors, and says whether to set this one up.
static bool begin_shape(const char *name, bool timed) {
    pool_free(&tensors);
    tensors.tensors.clear();
    shape_name = name;
    shape_is_timed = timed;
    return ladder_wants(name, timed);
}

template <typename T>
static T *tensor_of(size_t count) {
    return pool_take<T>(&tensors, count);
}

template <typename T>
static T *on_device(const std::vector<T> &values) {
    return pool_take_copy(&tensors, values.data(), values.size());
}

// A tensor for the variants, and the same numbers for the reference.
template <typename T>
struct Input {
    T *device;
    std::vector<T> host;
    float *widened = nullptr;

    double operator[](size_t i) const { return (float)host[i]; }

    // For the variants in fp32. The copy is made in a variant's first run, which is not timed.
    float *in_fp32() {
        return widened ? widened : widened = on_device(std::vector<float>(host.begin(), host.end()));
    }
};

template <typename T>
static __global__ void random_kernel(T *tensor, size_t count, uint64_t key, float scale) {
    uint64_t bits = key + grid_thread();
    for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15;
    if (grid_thread() < count) tensor[grid_thread()] = (T)(scale * 0x1p-31f * (float)(int32_t)(bits >> 32));
}

template <typename T>
static Input<T> downloaded(T *tensor, size_t count) {
    Input<T> input = {tensor, std::vector<T>(count)};
    download(input.host.data(), tensor, count);
    return input;
}

// Numbers within +-scale. The card draws them, since the host would take seconds over a large shape.
template <typename T>
static Input<T> random_input(size_t count, double scale = 1) {
    T *tensor = tensor_of<T>(count);
    ENQUEUE(random_kernel<T>, grid_of_threads(count), BLOCK, 0, tensor, count,
            hash(tensors.tensors.size(), count), (float)scale);
    return downloaded(tensor, count);
}

template <typename T>
static double exact_dot(const Input<T> &a, size_t a_first, const Input<T> &b, size_t b_first, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++) total += a[a_first + i] * b[b_first + i];
    return total;
}

// ---------------------------------------------------------------------------------------------------------
// Timing

static void (*before_each_run)();    // if set; it is not timed
static cudaGraphExec_t timed_graph;  // of the variant whose output was poisoned last

// A variant is replayed as a graph, as the trainer's steps are, so the host's share of a launch is left out.
// Its inputs are first pushed out of the L2 cache, where a step would not find them either. That is done by
// reading, since lines that had been written would go back to memory during the timed run.
static double graph_seconds(void (*run)()) {
    constexpr size_t FLUSH_FLOATS = (size_t)64 << 20, FLUSH_COLUMNS = 1 << 16;
    static float *flush;
    static cudaEvent_t start, end;
    if (!flush) {
        CUDA_CHECK(cudaMalloc(&flush, (FLUSH_FLOATS + FLUSH_COLUMNS) * sizeof(float)));
        clear(flush, FLUSH_FLOATS);
        CUDA_CHECK(cudaEventCreate(&start));
        CUDA_CHECK(cudaEventCreate(&end));
    }
    if (!timed_graph) graph_run(&timed_graph, stream, run);
    if (before_each_run) before_each_run();
    sum_rows(flush + FLUSH_FLOATS, OVERWRITE, flush, FLUSH_FLOATS / FLUSH_COLUMNS, FLUSH_COLUMNS);
    CUDA_CHECK(cudaEventRecord(start, stream));
    graph_run(&timed_graph, stream, run);
    CUDA_CHECK(cudaEventRecord(end, stream));
    return seconds_between(start, end);
}

// The ceiling for arithmetic is cuBLASLt at its best: one large product of random bf16 matrices.
static double measure_peak_flops() {
    constexpr size_t SIZE = 8192;
    static bf16 *a, *b, *d;
    a = random_input<bf16>(SIZE * SIZE).device;
    b = random_input<bf16>(SIZE * SIZE).device;
    d = tensor_of<bf16>(SIZE * SIZE);
    auto product = [] {
        matmul(d, SIZE, as_stored(a, SIZE), transposed(b, SIZE), SIZE, SIZE, SIZE, nullptr);
    };
    product();
    double best = INFINITY;
    for (int trial = 0; trial < 20; trial++) best = fmin(best, graph_seconds(product));
    graph_reset(&timed_graph);
    return 2.0 * SIZE * SIZE * SIZE / best;
}

static Machine this_card() {
    card = card_open(0);
    choose_gemm_kernels(card, true, PORTABLE);
    stream_open();
    blas_open();
#ifdef CUDA_SIMULATOR
    return {card.name, nullptr, nullptr, nullptr, sim_take_counts};
#else
    if (EMULATED) return {card.name, nullptr, nullptr, nullptr, nullptr};
    return {card.name, measure_peak_flops, [] { return measure_bandwidth(); }, graph_seconds, nullptr};
#endif
}

// One of the trainer's variants, as `--kernels hopper` runs it.
template <void (*VARIANT)()>
static void on_hopper() {
    if (card.capability != 90) return ladder_skip("wgmma needs a Hopper card, sm_90");
    gemm_kernels.hopper = true;
    VARIANT();
    gemm_kernels.hopper = false;
}

// ---------------------------------------------------------------------------------------------------------
// Outputs

// Poison is 0xFF in every byte: NaN, or -1 as an int.
template <typename T>
static __global__ void find_poison_kernel(int *found, const T *tensor, size_t count) {
    if (grid_thread() >= count) return;
    float value = (float)tensor[grid_thread()];
    if (std::is_integral_v<T> ? value < 0 : !isfinite(value)) atomicOr(found, 1);
}

// A matrix that the variants write. The harness sees the rows of several side by side.
struct Output {
    void *data;
    size_t columns, element_bytes;
    bool one_row;  // which the harness sees beside every row of the others
    void (*read)(double *values, const Output &out, size_t row);
    void (*find_poison)(int *found, const void *data, size_t count);

    template <typename T>
    Output(T *matrix, size_t width, bool one_row = false)
        : data(matrix), columns(width), element_bytes(sizeof(T)), one_row(one_row) {
        read = [](double *values, const Output &out, size_t row) {
            download(values, (const T *)out.data + row * out.columns, out.columns);
        };
        find_poison = [](int *found, const void *data, size_t count) {
            ENQUEUE(find_poison_kernel<T>, grid_of_threads(count), BLOCK, 0, found, (const T *)data, count);
        };
    }
};

static size_t output_rows;
static std::vector<Output> ladder_outputs, outputs;  // the second are this variant's

static size_t size_of(const Output &out) {
    return (out.one_row ? 1 : output_rows) * out.columns;
}

template <typename T>
static void poison(T *tensor, size_t count) {
    CUDA_CHECK(cudaMemsetAsync(tensor, 0xFF, count * sizeof(T), stream));
}

static void poison_outputs() {
    graph_reset(&timed_graph);
    outputs = ladder_outputs;
    if (before_each_run) before_each_run();
    for (const Output &out : outputs) poison((char *)out.data, size_of(out) * out.element_bytes);
}

// Where a variant in fp32 writes, in place of a ladder's bf16 output.
static float *output_in_fp32(size_t index = 0) {
    Output &out = outputs[index];
    if (out.element_bytes != sizeof(float)) {
        out = Output(tensor_of<float>(size_of(out)), out.columns);
        poison((float *)out.data, size_of(out));
    }
    return (float *)out.data;
}

static void read_outputs(size_t row, double *values) {
    for (const Output &out : outputs) {
        out.read(values, out, out.one_row ? 0 : row);
        values += out.columns;
    }
}

static bool outputs_are_finite() {
    int *found = pool_take_zeros<int>(&tensors, 1), any;
    for (const Output &out : outputs) out.find_poison(found, out.data, size_of(out));
    download(&any, found, 1);
    return !any;
}

struct UsefulWork {
    size_t flops, bytes;  // the rate shown is of flops, unless that is 0
};

template <size_t COUNT>
static void climb(UsefulWork work, size_t rows, std::initializer_list<Output> written,
                  void (*reference)(size_t row, double *values), const Variant (&variants)[COUNT],
                  void (*prepare)() = nullptr) {
    before_each_run = prepare;
    outputs = ladder_outputs = written;
    output_rows = rows;
    size_t columns = 0;
    for (const Output &out : outputs) columns += out.columns;
    Problem problem = {shape_name, shape_is_timed, (double)work.flops, (double)work.bytes, rows, columns,
                       reference,  poison_outputs, read_outputs,       outputs_are_finite};
    ladder_climb(&problem, variants, COUNT);
}
