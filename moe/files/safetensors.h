// The safetensors format: eight bytes that give the header's length, a JSON header, then the tensors' bytes.
#pragma once

#include "moe/base/shape.h"
#include "moe/base/util.h"

#define UNFINISHED_SUFFIX ".unfinished"  // of a file's name while it is written

typedef enum { F64, F32, I32, U8, OTHER_DTYPE } Dtype;

size_t dtype_size(Dtype dtype);

typedef struct {
    char *name;
    Dtype dtype;
    char dtype_name[16];
    Shape shape;
    size_t begin, end;   // bytes, from the start of the data
    const void *values;  // for tensors_begin to write, or NULL if tensor_write will
} Tensor;

typedef struct {
    char *key, *value;
} Metadata;

typedef struct {
    char *path;
    int fd;
    size_t data_start;
    Tensor *tensors;
    Metadata *metadata;
    int tensor_count, metadata_count;
    size_t room;  // for tensors
} TensorFile;

// Reading trusts nothing: the tensors must fill the file exactly, and each must be as large as its shape.
TensorFile tensors_open(const char *path);
const char *tensors_metadata(const TensorFile *file, const char *key);  // or NULL
const Tensor *tensors_find(const TensorFile *file, const char *name);   // or NULL
const Tensor *tensors_require(const TensorFile *file, const char *name, Dtype dtype, Shape shape);
// Elements [offset, offset + count), in the tensor's own type.
void tensor_read(const TensorFile *file, const Tensor *tensor, size_t offset, size_t count, void *values);
void *tensor_load(const TensorFile *file, const Tensor *tensor);  // its bytes and a NUL, to free
void tensors_close(TensorFile *file);
// For knowing our own files before replacing them. Empty if it is absent, or in another format.
TensorFile tensors_peek(const char *path);

// Writing: add metadata and tensors to an empty TensorFile, begin, write the tensors in any order, commit.
// Only the commit puts the file at its path, whole. Exiting before that leaves what was there.
void tensors_add_metadata(TensorFile *file, const char *key, char *value);  // takes the value over
void tensors_print_metadata(FILE *out, const TensorFile *file);             // as a JSON object
void tensors_add(TensorFile *file, const char *name, Dtype dtype, Shape shape, const void *values);
void tensors_begin(TensorFile *file, const char *path);
void tensor_write(const TensorFile *file, int index, size_t offset, size_t count, const void *values);
void tensors_commit(TensorFile *file);  // and closes it
