// The one function for large matrix products. It multiplies halves where the device gains from that, always
// sums in float32 or float64, and runs on our kernels or on PyTorch's library, whichever is faster.
#pragma once

#include "common/scalar.h"

namespace torch_ops {

// A matrix of any float type, with any strides.
struct Operand {
  Dtype dtype;
  const void* data;
  int64_t row_stride, column_stride = 1, batch_stride = 0;

  Operand transposed() const { return {dtype, data, column_stride, row_stride, batch_stride}; }
};

// C (m x n) = A (m x k) B (k x n), or C += A B, for each of `batches`. Any size may be 0.
struct Product {
  Dtype operands;  // A and B may be rounded to this. C is float64 if this is, and otherwise float32.
  int64_t m, n, k;
  Operand a, b;
  void* c;
  int64_t c_stride;  // C's rows are contiguous
  bool add = false;
  int64_t batches = 1, c_batch_stride = 0;
};

// On all threads, or on the current stream. Defined in ops/product.cpp.
void compute(const Product& product);

// What the device multiplies in: `operands` if it has instructions for those, and otherwise their
// accumulator's type. An operand of any other type is first converted, which is a copy.
Dtype product_dtype(Dtype operands);

// The two routes of compute(). Each device defines the first, which returns false if the library is faster.
bool try_own_product(const Product& product);
void library_product(const Product& product);

// AMX, through oneDNN, on the calling thread. A is row-major, and B is (k / 2, 64, 2), with n at most 64.
bool has_matrix_unit();
void matrix_unit_product(int64_t m, int64_t n, int64_t k, const BFloat16* a, int64_t a_stride,
                         const BFloat16* b, float* c, int64_t c_stride, bool add);
void release_matrix_unit();

}  // namespace torch_ops
