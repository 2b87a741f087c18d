// Checks a matrix product, and computes it.
#include "products.h"

namespace emu {

// ---------------------------------------------------------------------------------------------------------
// The product, a tile at a time

constexpr int TILE = 8;
typedef float Column __attribute__((vector_size(TILE * sizeof(float))));

// Copies a matrix as floats, in panels of TILE rows: [panel][column]. Rows past the last are zero.
static std::vector<Column> pack(const Matrix &matrix) {
    int64_t columns = matrix.columns();
    std::vector<Column> panels((matrix.rows() + TILE - 1) / TILE * columns);
    for (int64_t row = 0; row < matrix.rows(); row++) {
        Column *panel = &panels[row / TILE * columns];
        for (int64_t column = 0; column < columns; column++)
            panel[column][row % TILE] = matrix.at(row, column);
    }
    return panels;
}

static void multiply_tile(const Product &p, const Column *a, const Column *b, int64_t row, int64_t column) {
    Column sums[TILE] = {};
    for (int64_t k = 0; k < p.a.columns(); k++) {
#pragma GCC unroll 8
        for (int j = 0; j < TILE; j++) sums[j] += a[k] * b[k][j];
    }
    float tile[TILE][TILE];
    memcpy(tile, sums, sizeof tile);
    for (int j = 0; j < TILE && column + j < p.d.columns(); j++) {
        for (int i = 0; i < TILE && row + i < p.d.rows(); i++) {
            float added = p.beta != 0 ? p.beta * p.c.at(row + i, column + j) : 0;
            if (p.bias) added += Matrix{p.bias, p.d.layout, false}.at(row + i, 0);
            p.d.store(row + i, column + j, p.alpha * tile[j][i] + added);
        }
    }
}

static void multiply(const Product &p) {
    std::vector<Column> a = pack(p.a), b = pack({p.b.data, p.b.layout, !p.b.transposed});
    int64_t depth = p.a.columns();
    for (int64_t column = 0; column < p.d.columns(); column += TILE) {
        for (int64_t row = 0; row < p.d.rows(); row += TILE) {
            multiply_tile(p, &a[row / TILE * depth], &b[column / TILE * depth], row, column);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------
// Contracts

static void check_matrix(const char *call, char letter, const Matrix &matrix) {
    const Layout &layout = matrix.layout;
    std::string text = std::string(call) + "'s " + letter;
    const char *name = text.c_str();
    if (layout.rows <= 0 || layout.columns <= 0) fault("%s is empty", name);
    if (layout.ld < layout.rows) fault("%s has a leading dimension shorter than a column", name);
    if (layout.count < 1 || (strict_blas && layout.count > 65535))
        fault("%s is a batch of %d matrices", name, layout.count);
    if (layout.count > 1 && layout.stride < matrix.extent() &&
        (strict_blas || (letter == 'D' && !layout.stride)))
        fault("%s is a batch whose matrices overlap", name);
    if (strict_blas && layout.element_bytes() == 2 && (layout.ld % 8 || matrix.starts() % 16)) {
        fault("%s is %s, so it must be aligned to 16 with a leading dimension that is a multiple of 8", name,
              layout.type == CUDA_R_16BF ? "bf16" : "fp16");
    }
    require_device_range(name, matrix.data, matrix.span());
}

static bool overlap(const Matrix &a, const Matrix &b) {
    uintptr_t first = (uintptr_t)a.data, second = (uintptr_t)b.data;
    return first < second + b.span() && second < first + a.span();
}

bool has_product(cudaDataType a, cudaDataType b, cudaDataType d) {
    bool known = a == CUDA_R_32F || a == CUDA_R_16F || (a == CUDA_R_16BF && settings().capability >= 80);
    return known && b == a && (d == a || d == CUDA_R_32F);
}

float read_scale(const void *scale, cublasComputeType_t compute) {
    return compute == CUBLAS_COMPUTE_16F ? __half2float(*(const __half *)scale) : *(const float *)scale;
}

void enqueue_product(const char *name, const Product &p, cudaStream_t stream) {
    char letter = 'A';
    for (const Matrix &matrix : {p.a, p.b, p.c, p.d}) {
        check_matrix(name, letter++, matrix);
        if (matrix.layout.count != p.d.layout.count) fault("%s: the batches differ in length", name);
    }
    if (p.a.columns() != p.b.rows() || p.a.rows() != p.d.rows() || p.b.columns() != p.d.columns() ||
        p.c.rows() != p.d.rows() || p.c.columns() != p.d.columns()) {
        fault("%s: the shapes do not fit together", name);
    }
    if (overlap(p.d, p.a) || overlap(p.d, p.b)) fault("%s: D is also a factor", name);
    if (p.bias) require_device_range("the bias", p.bias, p.d.rows() * p.d.layout.element_bytes());
    enqueue(name, stream, [=] {
        size_t read = p.a.bytes() + p.b.bytes() + (p.beta != 0 ? p.c.bytes() : 0);
        if (on_library_call) on_library_call(name, read, p.d.bytes());
        for (int i = 0; i < p.d.layout.count; i++)
            multiply({p.a.number(i), p.b.number(i), p.c.number(i), p.d.number(i), p.alpha, p.beta, p.bias});
    });
}

}  // namespace emu
