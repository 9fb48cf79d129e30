// A table's products with many examples, a tile at a time, for the passes that visit every row.
#pragma once

#include "cpu/rows.h"

#include "vectors/gemm.h"

namespace torch_ops {

constexpr int64_t kTileClasses = 256, kTileExamples = 48;
// With fewer examples, laying a tile out for the matrix product costs more than the product saves.
constexpr int64_t kFewExamples = 6;

// How many tiles are worth a thread.
inline int64_t tile_grain(const Table& table, int64_t examples) {
  return grain_for(kTileClasses * (table.features + 16) * ceil_div(examples, 4));
}

// The bias is left out.
template <class T>
class TileLogits {
  using A = Acc<T>;

 public:
  TileLogits(const Table& table, int64_t examples)
      : table_(table), is_product_(examples >= kFewExamples), list_(table, kTileClasses) {}

  // Returns those classes' rows, if the product or the caller needs them as a matrix.
  gemm::Matrix<A> load_classes(int64_t first, int64_t count, bool needs_matrix = false) {
    count_ = count;
    const gemm::Matrix<A> rows = is_product_ || needs_matrix ? as_matrix(first) : gemm::Matrix<A>{};
    if (is_product_) packed_.pack(rows.transposed(), table_.features, count);
    list_.clear();
    for (int64_t j = 0; !is_product_ && j < count; ++j) list_.push(first + j);
    return rows;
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
  gemm::Matrix<A> as_matrix(int64_t first) {
    if (!simd::kIsHalf<T>)
      return {reinterpret_cast<const A*>(table_.row<T>(first)), table_.row_stride, table_.column_stride};
    widened_.resize(count_ * table_.features);
    list_.values()[0] = 1;
    for (int64_t j = 0; j < count_; ++j)
      list_.clear(), list_.push(first + j), list_.combine(widened_.data() + j * table_.features);
    return {widened_.data(), table_.features};
  }

  const Table table_;
  const bool is_product_;
  int64_t count_ = 0;
  RowList<T> list_;
  std::vector<A> widened_;
  gemm::Packed<A> packed_;
};

}  // namespace torch_ops
