// Dense row-major matrix products, through cuBLASLt.
//
//   y = x . w^T       matmul(y, OUT, as_stored(x, IN), transposed(w, IN), N, OUT, IN, nullptr)
//   dx = dy . w       matmul(dx, IN, as_stored(dy, OUT), as_stored(w, IN), N, IN, OUT, nullptr)
//   dw += dy^T . x    matmul(dw, IN, transposed(dy, OUT), as_stored(x, IN), OUT, IN, N, dw)
#pragma once

#include <cublasLt.h>
#include <stdint.h>

#include <map>
#include <string>
#include <tuple>

#include "moe/cuda/warp.cuh"

#define CUBLAS_CHECK(call) cublas_check(call, #call, __FILE__, __LINE__)

inline void cublas_check(cublasStatus_t status, const char *call, const char *file, int line) {
    if (status != CUBLAS_STATUS_SUCCESS)
        fail("%s:%d: %s: %s", file, line, call, cublasLtGetStatusString(status));
}

constexpr size_t BLAS_WORKSPACE_BYTES = (size_t)32 << 20;  // what NVIDIA advises for Hopper
constexpr int MAX_MATMUL_BATCH = 65535;                    // what a grid's y or z can count

// All products share one workspace, which is safe because they share one stream.
inline struct {
    cublasLtHandle_t handle;
    void *workspace;
} blas;

inline void blas_open() {
    if (blas.handle) return;
    CUBLAS_CHECK(cublasLtCreate(&blas.handle));
    CUDA_CHECK(cudaMalloc(&blas.workspace, BLAS_WORKSPACE_BYTES));
}

// An operand of a product: a matrix whose stored rows lie `ld` elements apart, or its transpose.
template <typename T>
struct Operand {
    const T *data;
    int64_t ld;
    bool transposed;

    // The largest power of two, up to 256, that divides the address of every row.
    uint32_t alignment() const {
        uintptr_t bits = (uintptr_t)data | (uintptr_t)ld * sizeof(T) | 256;
        return (uint32_t)(bits & -bits);
    }
};

template <typename T>
Operand<T> as_stored(const T *data, int64_t ld) {
    return {data, ld, false};
}

template <typename T>
Operand<T> transposed(const T *data, int64_t ld) {
    return {data, ld, true};
}

template <typename T>
constexpr cudaDataType CUDA_TYPE = IS_BF16<T>                ? CUDA_R_16BF
                                   : std::is_same_v<T, fp16> ? CUDA_R_16F
                                                             : CUDA_R_32F;

// A product as cuBLASLt describes it, and the algorithm chosen for it. There is nothing in it to free.
struct MatmulPlan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, d;
    cublasLtMatmulAlgo_t algorithm;
    std::string name;  // for errors and --profile: "cuBLASLt bf16 [40960 768] [2304 768]^T"
};

// Calls one of cuBLASLt's setters, which all take a value's address and size.
template <typename Setter, typename Object, typename Attribute, typename T>
void set_attribute(Setter setter, Object *object, Attribute attribute, T value) {
    CUBLAS_CHECK(setter(object, attribute, &value, sizeof value));
}

// Describes a batch of `count` operands [rows, columns], each of which starts where the one before it ends.
// Returns their part of the plan's name.
template <typename T>
std::string matmul_layout(cublasLtMatrixLayout_t layout, int32_t count, Operand<T> x, int64_t rows,
                          int64_t columns) {
    if (x.transposed) std::swap(rows, columns);
    CUBLAS_CHECK(cublasLtMatrixLayoutInit(layout, CUDA_TYPE<T>, columns, rows, x.ld));
    if (count > 1) {
        auto setter = cublasLtMatrixLayoutSetAttribute;
        set_attribute(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count);
        set_attribute(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * x.ld);
    }
    return " [" + std::to_string(rows) + " " + std::to_string(columns) + (x.transposed ? "]^T" : "]");
}

// cuBLASLt is column-major, so it sees each of our matrices transposed. We ask it for d^T = b^T . a^T: our b
// is its A and our a is its B, here and in batched_matmul.
template <typename Out, typename In>
void matmul_plan(MatmulPlan *plan, int count, Operand<Out> d, Operand<In> a, Operand<In> b, Operand<Out> c,
                 int64_t m, int64_t n, int64_t k) {
    cublasLtMatmulDesc_t operation = &plan->operation;
    CUBLAS_CHECK(cublasLtMatmulDescInit(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));  // never TF32
    auto op = [](Operand<In> x) -> int32_t { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    set_attribute(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA, op(b));
    set_attribute(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSB, op(a));
    plan->name = IS_BF16<In> ? "cuBLASLt bf16" : sizeof(In) == 2 ? "cuBLASLt fp16" : "cuBLASLt fp32";
    plan->name += matmul_layout(&plan->a, count, a, m, k);
    plan->name += matmul_layout(&plan->b, count, b, k, n);
    matmul_layout(&plan->d, count, d, m, n);

    cublasLtMatmulPreferenceOpaque_t preference;
    CUBLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        set_attribute(cublasLtMatmulPreferenceSetAttribute, &preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)BLAS_WORKSPACE_BYTES);
    // An algorithm that splits k must add its parts afterwards in fp32, not in the output as they arrive.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment());

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(blas.handle, operation, &plan->b, &plan->a,
                                                           &plan->d, &plan->d, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
        fail("%s has no algorithm, with leading dimensions %ld, %ld and %ld (%s)", plan->name.c_str(),
             (long)a.ld, (long)b.ld, (long)d.ld, cublasLtGetStatusString(status));
    }
    plan->algorithm = best.algo;
}

// What becomes of a product: alpha times it, plus beta c. c is d itself, or another matrix with d's type and
// ldd.
template <typename T>
struct Blend {
    float alpha = 1, beta = 0;
    const T *c = nullptr;
};

// d [m, n] = alpha a [m, k] . b [k, n] + beta c, for each of `count` matrices that lie one after another in
// every operand. It is summed in fp32, with the same bits on every run. The operands have one type, and d has
// that type or is fp32. Keep the leading dimension of a 16-bit matrix a multiple of 8. k is at least 1. The
// call may be captured in a graph.
template <typename Out, typename In>
void batched_matmul(int count, Out *d, int64_t ldd, Operand<In> a, Operand<In> b, int64_t m, int64_t n,
                    int64_t k, Blend<std::decay_t<Out>> blend) {
    static_assert(CUDA_TYPE<In> != CUDA_R_32F || std::is_same_v<In, float>);
    static_assert(std::is_same_v<Out, In> || std::is_same_v<Out, float>);
    if (m == 0 || n == 0) return;
    if (k == 0) fail("matmul needs an inner dimension of at least 1");
    Operand<Out> C = as_stored<Out>(blend.c ? blend.c : d, ldd), D = as_stored<Out>(d, ldd);
    // Besides the types, this is everything that the choice of an algorithm depends on.
    auto problem = std::make_tuple(count, m, n, k, a.ld, b.ld, ldd, a.transposed, b.transposed, a.alignment(),
                                   b.alignment(), C.alignment(), D.alignment());
    static std::map<decltype(problem), MatmulPlan> plans;
    MatmulPlan &plan = plans[problem];
    if (plan.name.empty()) matmul_plan(&plan, count, D, a, b, C, m, n, k);
    CUBLAS_CHECK(cublasLtMatmul(blas.handle, &plan.operation, &blend.alpha, b.data, &plan.b, a.data, &plan.a,
                                &blend.beta, C.data, &plan.d, d, &plan.d, &plan.algorithm, blas.workspace,
                                BLAS_WORKSPACE_BYTES, stream));
    if (after_launch) after_launch(plan.name.c_str(), stream);
}

// One product, d = a . b + c, where c may be null.
template <typename Out, typename In>
void matmul(Out *d, int64_t ldd, Operand<In> a, Operand<In> b, int64_t m, int64_t n, int64_t k,
            const std::decay_t<Out> *c) {
    batched_matmul(1, d, ldd, a, b, m, n, k, {1, c ? 1.0f : 0.0f, c});
}

template <typename T>
static __global__ void diagonals_kernel(T *matrices, float amount, size_t rows, int n) {
    size_t row = grid_thread(), at = row * n + row % n;
    if (row < rows) matrices[at] = (float)matrices[at] + amount;
}

// Adds a multiple of the identity to each of a batch of n x n matrices.
template <typename T>
void add_to_diagonals(T *matrices, float amount, int count, int n) {
    size_t rows = (size_t)count * n;
    ENQUEUE(diagonals_kernel<T>, grid_of_threads(rows), BLOCK, 0, matrices, amount, rows, n);
}
