// The matrix products behind the stand-ins for cuBLAS and cuBLASLt. Matrices are column-major, and every sum
// is in fp32, which each compute type allows.
#pragma once

#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "internal.h"

namespace emu {

struct Layout {
    cudaDataType type;
    int64_t rows, columns, ld;
    int32_t count = 1;   // matrices in a batch
    int64_t stride = 0;  // elements from one of them to the next

    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
};

// One matrix of a product, or a batch of them, as the product sees it.
struct Matrix {
    const void *data;
    Layout layout;
    bool transposed;

    int64_t rows() const { return transposed ? layout.columns : layout.rows; }
    int64_t columns() const { return transposed ? layout.rows : layout.columns; }
    size_t bytes() const { return layout.count * layout.rows * layout.columns * layout.element_bytes(); }
    int64_t extent() const { return (layout.columns - 1) * layout.ld + layout.rows; }  // of one, in elements
    size_t span() const { return ((layout.count - 1) * layout.stride + extent()) * layout.element_bytes(); }
    uintptr_t starts() const { return (uintptr_t)data | layout.stride * layout.element_bytes(); }  // ORed
    Matrix number(int i) const {
        return {(const char *)data + i * layout.stride * layout.element_bytes(), layout, transposed};
    }
    float at(int64_t row, int64_t column) const {
        int64_t index = transposed ? column + row * layout.ld : row + column * layout.ld;
        if (layout.type == CUDA_R_32F) return ((const float *)data)[index];
        if (layout.type == CUDA_R_16F) return __half2float(((const __half *)data)[index]);
        return __bfloat162float(((const __nv_bfloat16 *)data)[index]);
    }
    void store(int64_t row, int64_t column, float value) const {
        int64_t index = row + column * layout.ld;
        if (layout.type == CUDA_R_32F) {
            ((float *)data)[index] = value;
        } else if (layout.type == CUDA_R_16F) {
            ((__half *)data)[index] = __float2half_rn(value);
        } else {
            ((__nv_bfloat16 *)data)[index] = __float2bfloat16_rn(value);
        }
    }
};

struct Product {
    Matrix a, b, c, d;
    float alpha, beta;
    const void *bias = nullptr;  // one for each row of d, in its type
};

bool has_product(cudaDataType a, cudaDataType b, cudaDataType d);  // whether the library has these types
float read_scale(const void *scale, cublasComputeType_t compute);  // alpha or beta
void enqueue_product(const char *name, const Product &product, cudaStream_t stream);

}  // namespace emu
