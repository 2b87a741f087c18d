// A stand-in for cuBLASLt's products, with no epilogue but a bias.
#include <cublasLt.h>

#include <new>

#include "products.h"

using namespace emu;

namespace {

// What the library's opaque structures hold here.
struct Operation {
    cublasComputeType_t compute;
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr;
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignment[4] = {256, 256, 256, 256};  // of A, B, C and D
};

template <typename T>
cublasStatus_t set(T *field, const void *value, size_t bytes) {
    if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

struct cublasLtContext {};

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
    refuse_during_capture("cublasLtCreate");
    *lightHandle = new cublasLtContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    synchronize("cublasLtDestroy");
    delete lightHandle;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return "success";
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t, cudaDataType type,
                                                 uint64_t rows, uint64_t cols, int64_t ld) {
    if (type != CUDA_R_16BF && type != CUDA_R_16F && type != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
    new (matLayout) Layout{type, (int64_t)rows, (int64_t)cols, ld};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr, const void *buf,
                                                size_t bytes) {
    Layout *layout = (Layout *)matLayout;
    if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(&layout->count, buf, bytes);
    if (attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return set(&layout->stride, buf, bytes);
    return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t,
                                               cublasComputeType_t computeType, cudaDataType_t scaleType) {
    if (scaleType != (computeType == CUBLAS_COMPUTE_16F ? CUDA_R_16F : CUDA_R_32F) ||
        (strict_blas && computeType != CUBLAS_COMPUTE_32F)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    new (matmulDesc) Operation{computeType};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t bytes) {
    Operation *operation = (Operation *)matmulDesc;
    if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return set(&operation->transpose_a, buf, bytes);
    if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return set(&operation->transpose_b, buf, bytes);
    if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(&operation->epilogue, buf, bytes);
    if (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set(&operation->bias, buf, bytes);
    return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t) {
    new (pref) Preference;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t bytes) {
    Preference *promised = (Preference *)pref;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(&promised->workspace_bytes, buf, bytes);
    if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(&promised->reductions, buf, bytes);
    unsigned matrix = attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;  // those of B, C and D follow
    return matrix < 4 ? set(&promised->alignment[matrix], buf, bytes) : CUBLAS_STATUS_NOT_SUPPORTED;
}

// The one algorithm takes all that the caller promised, and holds the product to it.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *returnAlgoCount) {
    const Preference &promised = *(Preference *)preference;
    if (strict_blas && promised.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
        fault("cublasLtMatmulAlgoGetHeuristic: the preference lets a split k be summed in the output's type");
    }
    auto type = [](cublasLtMatrixLayout_t layout) { return ((Layout *)layout)->type; };
    *returnAlgoCount = 0;
    if (!has_product(type(Adesc), type(Bdesc), type(Ddesc)) || type(Cdesc) != type(Ddesc)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    results[0] = {};
    results[0].workspaceSize = promised.workspace_bytes;
    new (&results[0].algo) Preference(promised);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    if (!algo && strict_blas) fault("cublasLtMatmul: no algorithm was given");
    const Operation &operation = *(Operation *)computeDesc;
    const Preference promised = algo ? *(const Preference *)algo : Preference();
    bool biased = operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
    if (!biased && operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT)
        fault("cublasLtMatmul: epilogue %u is not emulated", operation.epilogue);
    Product product = {{A, *(Layout *)Adesc, operation.transpose_a != CUBLAS_OP_N},
                       {B, *(Layout *)Bdesc, operation.transpose_b != CUBLAS_OP_N},
                       {C, *(Layout *)Cdesc, false},
                       {D, *(Layout *)Ddesc, false},
                       read_scale(alpha, operation.compute),
                       read_scale(beta, operation.compute),
                       biased ? operation.bias : nullptr};
    if (workspace_bytes < promised.workspace_bytes || (strict_blas && (uintptr_t)workspace % 256)) {
        fault("cublasLtMatmul: the workspace is smaller than promised, or not aligned to 256");
    }
    if (workspace_bytes) require_device_range("cublasLtMatmul's workspace", workspace, workspace_bytes);
    enqueue_product("cublasLtMatmul", product, stream);
    int i = 0;
    for (const Matrix &matrix : {product.a, product.b, product.c, product.d}) {
        if (strict_blas && matrix.starts() % promised.alignment[i])
            fault("cublasLtMatmul's %c is less aligned than the heuristic was told", 'A' + i);
        i++;
    }
    return CUBLAS_STATUS_SUCCESS;
}

// ---------------------------------------------------------------------------------------------------------
// The same descriptors, on the heap

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
    return cublasLtMatrixLayoutInit(*matLayout = new cublasLtMatrixLayoutOpaque_t, type, rows, cols, ld);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
    return cublasLtMatmulDescInit(*matmulDesc = new cublasLtMatmulDescOpaque_t, computeType, scaleType);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    return cublasLtMatmulPreferenceInit(*pref = new cublasLtMatmulPreferenceOpaque_t);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    delete matLayout;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    delete matmulDesc;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    delete pref;
    return CUBLAS_STATUS_SUCCESS;
}
