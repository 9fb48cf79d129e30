// The GRU's matrix products, by the device's own kernel or by ATen.
#pragma once

#include <ATen/ops/mm.h>

#include "common/gru.h"
#include "ops/binding.h"

namespace torch_ops::gru {

// A matrix inside a contiguous tensor. Unlike a tensor's views, it costs nothing to make.
struct View {
  const Tensor& owner;
  int64_t rows, columns;
  Layout layout;

  static View of(const Tensor& tensor, int64_t rows) {
    return {tensor, rows, tensor.size(-1), {0, tensor.size(-1), 1}};
  }
  View transposed() const {
    return {owner, columns, rows, {layout.offset, layout.column_stride, layout.row_stride}};
  }
  View slice(int64_t first, int64_t count) const {  // of the columns
    return {owner,
            rows,
            count,
            {layout.offset + first * layout.column_stride, layout.row_stride, layout.column_stride}};
  }
  Tensor tensor() const {
    return owner.as_strided({rows, columns}, {layout.row_stride, layout.column_stride},
                            owner.storage_offset() + layout.offset);
  }
};

// `count` consecutive gate blocks of a tensor that is laid out as the recurrent weight: (H, count * H).
inline View weight_blocks(const Cell& cell, const Tensor& weight, int first, int count) {
  return {weight, cell.size, count * cell.size, cell.weight_block(first)};
}

// c = a b, or c += a b, in the dtype of b.
inline void multiply_on_aten(Tensor c, const Tensor& a, const Tensor& b, bool add = false) {
  const Tensor left = a.scalar_type() == b.scalar_type() ? a : a.to(b.scalar_type());
  if (c.scalar_type() != b.scalar_type()) {
    add ? c.add_(at::mm(left, b)) : c.copy_(at::mm(left, b));
  } else if (add) {
    c.addmm_(left, b);
  } else {
    at::mm_out(c, left, b);
  }
}

// c = a b. If b has type T, so have the others.
template <class T>
void multiply(const View& c, const View& a, const View& b) {
  if (c.layout.column_stride != 1) return multiply<T>(c.transposed(), b.transposed(), a.transposed());
  if (a.columns == 0) return void(c.tensor().zero_());
  if (c.rows == 0 || c.columns == 0) return;
  if (b.owner.element_size() != sizeof(T) ||
      !try_product(c.rows, c.columns, a.columns, read_pointer<T>(a.owner) + a.layout.offset, a.layout,
                   read_pointer<T>(b.owner) + b.layout.offset, b.layout,
                   write_pointer<T>(c.owner) + c.layout.offset, c.layout.row_stride)) {
    multiply_on_aten(c.tensor(), a.tensor(), b.tensor());
  }
}

// `sums` is one row. A host kernel reads a row of ones from one value, with strides of zero.
template <class T>
void sum_rows(const View& sums, const View& matrix) {
  static constexpr T kOne = 1;
  if (matrix.rows == 0 || !try_product(1, matrix.columns, matrix.rows, &kOne, {},
                                       read_pointer<T>(matrix.owner) + matrix.layout.offset, matrix.layout,
                                       write_pointer<T>(sums.owner) + sums.layout.offset, 0)) {
    sums.tensor().copy_(matrix.tensor().sum(0));
  }
}

}  // namespace torch_ops::gru
