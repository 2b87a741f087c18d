// Dense row-major matrix products, through cuBLASLt.
//
//   y = x . w^T       matmul(y, OUT, as_stored(x, IN), transposed(w, IN), N, OUT, IN, nullptr)
//   dx = dy . w       matmul(dx, IN, as_stored(dy, OUT), as_stored(w, IN), N, IN, OUT, nullptr)
//   dw += dy^T . x    matmul(dw, IN, transposed(dy, OUT), as_stored(x, IN), OUT, IN, N, dw)
#pragma once

#include <cublasLt.h>
#include <stdint.h>

#include "moe/cuda/warp.cuh"

#define CUBLAS_CHECK(call) cublas_check(call, #call, __FILE__, __LINE__)

inline void cublas_check(cublasStatus_t status, const char *call, const char *file, int line) {
    if (status != CUBLAS_STATUS_SUCCESS)
        fail("%s:%d: %s: %s", file, line, call, cublasLtGetStatusString(status));
}

constexpr size_t BLAS_WORKSPACE_BYTES = (size_t)32 << 20;  // what NVIDIA advises for Hopper
constexpr int BLAS_PLANS = 128;
constexpr int MAX_MATMUL_BATCH = 65535;  // what a grid's y or z can count

// Everything that the choice of an algorithm depends on. It has no padding, so memcmp compares two.
struct MatmulProblem {
    int64_t count, m, n, k;
    int64_t lda, ldb, ldd;
    int32_t a_transposed, b_transposed;
    cudaDataType input_type, output_type;
    uint32_t a_alignment, b_alignment, c_alignment, d_alignment;
};

// A problem as cuBLASLt describes it, and the algorithm chosen for it. There is nothing in it to free.
struct MatmulPlan {
    MatmulProblem problem;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, d;
    cublasLtMatmulAlgo_t algorithm;
    char name[96];  // for errors and --profile: "cuBLASLt bf16 [40960 768] [2304 768]^T"
};

// All products share one workspace, which is safe because they share one stream.
inline struct {
    cublasLtHandle_t handle;
    void *workspace;
    MatmulPlan plans[BLAS_PLANS];  // when all are taken, a new plan replaces the oldest
    int next_plan;
} blas;

inline void blas_open() {
    if (blas.handle) return;
    CUBLAS_CHECK(cublasLtCreate(&blas.handle));
    CUDA_CHECK(cudaMalloc(&blas.workspace, BLAS_WORKSPACE_BYTES));
}

// A strided batch of `count` row-major matrices, each of which starts where the one before it ends.
inline void matmul_layout(cublasLtMatrixLayout_t layout, cudaDataType type, int32_t count, int64_t rows,
                          int64_t columns, int64_t ld) {
    CUBLAS_CHECK(cublasLtMatrixLayoutInit(layout, type, columns, rows, ld));
    if (count == 1) return;
    int64_t stride = rows * ld;  // in elements
    CUBLAS_CHECK(
        cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
    CUBLAS_CHECK(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                  &stride, sizeof stride));
}

// cuBLASLt is column-major, so it sees each of our matrices transposed. We ask it for d^T = b^T . a^T: our b
// is its A and our a is its B, here and in every call below.
inline void matmul_describe(MatmulPlan *plan) {
    const MatmulProblem &p = plan->problem;
    int32_t first = p.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    int32_t second = p.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    cublasLtMatmulDesc_t operation = &plan->operation;
    CUBLAS_CHECK(cublasLtMatmulDescInit(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));  // never TF32
    CUBLAS_CHECK(
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &first, sizeof first));
    CUBLAS_CHECK(
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &second, sizeof second));
    int32_t count = (int32_t)p.count;
    long a_rows = p.a_transposed ? p.k : p.m, a_columns = p.a_transposed ? p.m : p.k;
    long b_rows = p.b_transposed ? p.n : p.k, b_columns = p.b_transposed ? p.k : p.n;
    matmul_layout(&plan->a, p.input_type, count, a_rows, a_columns, p.lda);
    matmul_layout(&plan->b, p.input_type, count, b_rows, b_columns, p.ldb);
    matmul_layout(&plan->d, p.output_type, count, p.m, p.n, p.ldd);
    const char *type = p.input_type == CUDA_R_16BF ? "bf16" : p.input_type == CUDA_R_16F ? "fp16" : "fp32";
    snprintf(plan->name, sizeof plan->name, "cuBLASLt %s [%ld %ld]%s [%ld %ld]%s", type, a_rows, a_columns,
             p.a_transposed ? "^T" : "", b_rows, b_columns, p.b_transposed ? "^T" : "");
}

inline void matmul_choose_algorithm(MatmulPlan *plan) {
    const MatmulProblem &p = plan->problem;
    cublasLtMatmulPreferenceOpaque_t preference;
    CUBLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        CUBLAS_CHECK(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)BLAS_WORKSPACE_BYTES);
    // An algorithm that splits k must add its parts afterwards in fp32, not in the output as they arrive.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, p.b_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, p.a_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, p.c_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, p.d_alignment);

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(blas.handle, &plan->operation, &plan->b, &plan->a,
                                                           &plan->d, &plan->d, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
        fail("%s has no algorithm, with leading dimensions %lld, %lld and %lld (%s)", plan->name,
             (long long)p.lda, (long long)p.ldb, (long long)p.ldd, cublasLtGetStatusString(status));
    }
    plan->algorithm = best.algo;
}

inline MatmulPlan *matmul_plan(const MatmulProblem &problem) {
    for (MatmulPlan &plan : blas.plans) {
        if (memcmp(&plan.problem, &problem, sizeof problem) == 0) return &plan;
    }
    MatmulPlan *plan = &blas.plans[blas.next_plan];
    blas.next_plan = (blas.next_plan + 1) % BLAS_PLANS;
    plan->problem = problem;
    matmul_describe(plan);
    matmul_choose_algorithm(plan);
    return plan;
}

// The largest power of two, up to 256, that divides the address of every row.
template <typename T>
uint32_t row_alignment(const T *matrix, int64_t ld) {
    uintptr_t bits = (uintptr_t)matrix | (uintptr_t)ld * sizeof(T) | 256;
    return (uint32_t)(bits & -bits);
}

// An operand of a product: a matrix whose stored rows lie `ld` elements apart, or its transpose.
template <typename T>
struct Operand {
    const T *data;
    int64_t ld;
    bool transposed;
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
    const Out *c = blend.c ? blend.c : d;
    MatmulProblem problem = {count,
                             m,
                             n,
                             k,
                             a.ld,
                             b.ld,
                             ldd,
                             a.transposed,
                             b.transposed,
                             CUDA_TYPE<In>,
                             CUDA_TYPE<Out>,
                             row_alignment(a.data, a.ld),
                             row_alignment(b.data, b.ld),
                             row_alignment(c, ldd),
                             row_alignment(d, ldd)};
    MatmulPlan *plan = matmul_plan(problem);
    CUBLAS_CHECK(cublasLtMatmul(blas.handle, &plan->operation, &blend.alpha, b.data, &plan->b, a.data,
                                &plan->a, &blend.beta, c, &plan->d, d, &plan->d, &plan->algorithm,
                                blas.workspace, BLAS_WORKSPACE_BYTES, stream));
    if (after_launch) after_launch(plan->name, stream);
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
