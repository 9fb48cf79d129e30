// A table's products with many examples, a tile at a time, for the passes that visit every row.
#pragma once

#include "cpu/rows.h"

#include "cpu/gemm.h"

namespace torch_ops {

constexpr int64_t kTileClasses = 256, kTileExamples = 48;
// With fewer examples, laying a tile out for the matrix product costs more than the product saves.
constexpr int64_t kFewExamples = 6;

// The bias is left out.
template <class T>
class TileLogits {
  using A = Acc<T>;

 public:
  TileLogits(const Table& table, int64_t examples)
      : table_(table), is_product_(examples >= kFewExamples), list_(table, kTileClasses) {}

  void load_classes(int64_t first, int64_t count) {
    count_ = count;
    list_.clear();
    if (!is_product_) {
      for (int64_t j = 0; j < count; ++j) list_.push(first + j);
      return;
    }
    gemm::Matrix<A> rows{reinterpret_cast<const A*>(table_.row<T>(first)), table_.row_stride,
                         table_.column_stride};
    if (simd::kIsHalf<T>) {
      widened_.resize(count * table_.features);
      list_.values()[0] = 1;
      for (int64_t j = 0; j < count; ++j)
        list_.clear(), list_.push(first + j), list_.combine(widened_.data() + j * table_.features);
      rows = {widened_.data(), table_.features};
    }
    packed_.pack(rows.transposed(), table_.features, count);
  }

  // Writes (examples, count) values, with `stride` between the rows.
  void multiply(const A* input, int64_t examples, A* out, int64_t stride) {
    if (is_product_) packed_.multiply(examples, {input, table_.features}, out, stride);
    for (int64_t n = 0; !is_product_ && n < examples; ++n) {
      list_.dot(input + n * table_.features, 0, count_);
      std::copy_n(list_.values(), count_, out + n * stride);
    }
  }

 private:
  const Table table_;
  const bool is_product_;
  int64_t count_ = 0;
  RowList<T> list_;
  std::vector<A> widened_;
  gemm::Packed<A> packed_;
};

}  // namespace torch_ops
