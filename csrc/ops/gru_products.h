// The GRU's products over all steps, on parts of tensors.
#pragma once

#include <ATen/ops/mm.h>

#include "common/gru_time_loop.h"
#include "ops/product.h"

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
  Operand operand() const {
    const char* data = read_pointer<char>(owner) + layout.offset * owner.element_size();
    return {operand_dtype(owner.scalar_type()), data, layout.row_stride, layout.column_stride};
  }
  void* target() const { return write_pointer<char>(owner) + layout.offset * owner.element_size(); }
  Tensor tensor() const {
    return owner.as_strided({rows, columns}, {layout.row_stride, layout.column_stride},
                            owner.storage_offset() + layout.offset);
  }
};

// Gate blocks of a tensor that is laid out as the recurrent weight: (H, blocks * H).
inline View weight_blocks(const Cell& cell, const Tensor& weight, Range blocks) {
  return {weight, cell.size, blocks.size() * cell.size, cell.weight_block(blocks.begin)};
}

// Up to this depth, a result that is wanted as halves is written so. A float32 copy would cost too much.
constexpr int64_t kShallow = 256;

// c = a b, in the type of b. If c is a half, so are the others.
inline void multiply(const View& c, const View& a, const View& b) {
  if (c.layout.column_stride != 1) return multiply(c.transposed(), b.transposed(), a.transposed());
  if (a.columns == 0) {
    c.tensor().zero_();
  } else if (c.owner.element_size() == 2) {
    Tensor halves = c.tensor();
    at::mm_out(halves, a.tensor(), b.tensor());
  } else if (c.rows > 0 && c.columns > 0) {
    compute({.operands = b.operand().dtype,
             .m = c.rows,
             .n = c.columns,
             .k = a.columns,
             .a = a.operand(),
             .b = b.operand(),
             .c = c.target(),
             .c_stride = c.layout.row_stride});
  }
}

// `sums` is one row.
inline void sum_rows(const View& sums, const View& matrix) {
  if (matrix.rows == 0 || !try_sum_rows(matrix.operand(), matrix.rows, matrix.columns, sums.target())) {
    sums.tensor().copy_(matrix.tensor().sum(0));
  }
}

}  // namespace torch_ops::gru
