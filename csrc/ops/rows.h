// The row engine for bindings: tensors to its structs, and the table's gradient as tensors.
#pragma once

#include "common/rows.h"
#include "ops/binding.h"

namespace torch_ops {

// `weight` is (rows, features) and `bias` (rows,) or (rows, 1). Nothing is copied.
Table checked_table(const Tensor& weight, const OptionalTensor& bias, const Tensor& on_device_of);

// `input` (examples, features), contiguous, in the type in which `weight` is summed.
Tensor checked_input(const Tensor& input, const Tensor& weight);

// Either buffer of the tree whose inner nodes are the table's rows.
inline Tensor checked_edges(const OptionalTensor& edges, const Table& table, const Tensor& on_device_of) {
  return checked_contiguous("tree", edges, at::kLong, {2 * table.rows + 1}, on_device_of);
}

struct GradientLayout {
  int64_t table_rows;
  at::ScalarType type;
  int64_t bias_dim;  // 1 for (rows,), 2 for (rows, 1), and 0 for no bias gradient: it is then empty
  bool sparse;
};

// The gradients of weight and bias. On CUDA, sparse ones wait for the device once, to
// learn their size.
std::tuple<Tensor, Tensor> table_gradient(const GradientTerms& terms, const Tensor& on_device_of,
                                          GradientLayout layout);

}  // namespace torch_ops
