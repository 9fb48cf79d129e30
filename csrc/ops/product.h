// common/product.h on tensors.
#pragma once

#include "common/product.h"
#include "ops/binding.h"

namespace torch_ops {

// out = a b and out += a b, for matrices or batches of them, of any float types and strides. `out` costs a
// temporary unless it has the accumulator's type, and contiguous rows or columns.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, at::ScalarType operands);
void multiply_add(const Tensor& out, const Tensor& a, const Tensor& b, at::ScalarType operands);

// TypeError unless `operands` is one of the four float types.
Dtype operand_dtype(at::ScalarType operands);

// See product_dtype.
at::ScalarType product_type(at::ScalarType operands);

}  // namespace torch_ops
