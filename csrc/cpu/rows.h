// The row engine's inner loops on the CPU.
#pragma once

#include "vectors/transpose.h"

#include <vector>

#include "common/rows.h"
#include "cpu/parallel.h"

namespace torch_ops {

template <class A>
SIMD_INLINE A sum_of(const A* values, int64_t count) {
  simd::Vec<A> sum{};
  simd::for_each_vector<A>(count,
                           [&](int64_t i, int lanes) SIMD_LAMBDA { sum += simd::load(values + i, lanes); });
  return simd::sum(sum);
}

template <class A>
SIMD_INLINE void add_to(A* total, const A* values, int64_t count) {
  simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
    simd::store(total + j, simd::load(total + j, lanes) + simd::load(values + j, lanes), lanes);
  });
}

// Copies values[begin, end) to the place that follows them.
template <class U>
SIMD_INLINE void repeat(U* values, int64_t begin, int64_t end) {
  std::memcpy(values + end, values + begin, (end - begin) * sizeof(U));
}

// out[j] = x . rows[j], for Count rows that share each load of x.
template <int Count, class T>
SIMD_INLINE void dot_block(const Acc<T>* x, const T* const* rows, int64_t features, Acc<T>* out) {
  simd::Vec<Acc<T>> sums[Count] = {};
  simd::for_each_vector<T>(features, [&](int64_t d, int lanes) SIMD_LAMBDA {
    const auto values = simd::load(x + d, lanes);
#pragma GCC unroll 8
    for (int j = 0; j < Count; ++j) sums[j] += values * simd::load(rows[j] + d, lanes);
  });
  const auto totals = simd::sum_each(sums);
#pragma GCC unroll 8
  for (int j = 0; j < Count; ++j) out[j] = totals[j * simd::kLanes<Acc<T>> / Count];
}

template <class T>
void dot_rows(const Acc<T>* x, const T* const* rows, int64_t count, int64_t features, Acc<T>* out) {
  constexpr int kTogether = std::min(4, simd::kLanes<Acc<T>>);
  int64_t j = 0;
  for (; j + kTogether <= count; j += kTogether) dot_block<kTogether>(x, rows + j, features, out + j);
  if (j + 2 <= count) dot_block<2>(x, rows + j, features, out + j);
  if (count & 1) dot_block<1>(x, rows + count - 1, features, out + count - 1);
}

// Calls body<Vectors>(offset, lanes) on blocks of columns that fit in registers. A block's last vector has
// `lanes` in use.
template <class A, class Body>
SIMD_INLINE void for_each_column_block(int64_t features, Body&& body) {
  constexpr int kLanes = simd::kLanes<A>;
  int64_t d = 0;
  for (; d + 8 * kLanes <= features; d += 8 * kLanes) body.template operator()<8>(d, kLanes);
  if (d + 4 * kLanes < features) {
    body.template operator()<4>(d, kLanes);
    d += 4 * kLanes;
  }
  const int lanes = (features - d - 1) % kLanes + 1;
  switch (ceil_div(features - d, kLanes)) {
    case 1:
      return body.template operator()<1>(d, lanes);
    case 2:
      return body.template operator()<2>(d, lanes);
    case 3:
      return body.template operator()<3>(d, lanes);
    case 4:
      return body.template operator()<4>(d, lanes);
  }
}

// out = sum_j weights[j] * rows[j]
template <class T, class Out>
void combine_rows(const T* const* rows, const Acc<T>* weights, int64_t count, int64_t features, Out* out) {
  constexpr int kLanes = simd::kLanes<Acc<T>>;
  for_each_column_block<Acc<T>>(features, [&]<int Vectors>(int64_t offset, int lanes) SIMD_LAMBDA {
    simd::Vec<Acc<T>> sums[Vectors] = {};
    for (int64_t j = 0; j < count; ++j) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        sums[v] += weights[j] * simd::load(rows[j] + offset + v * kLanes, v + 1 < Vectors ? kLanes : lanes);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v)
      simd::store(out + offset + v * kLanes, sums[v], v + 1 < Vectors ? kLanes : lanes);
  });
}

// One example's rows of a table, with a value for each. A thread reuses one from example to example.
template <class T>
class RowList {
 public:
  using A = Acc<T>;

  RowList(const Table& table, int64_t capacity) : table_(table) { reserve(capacity); }

  // Call this on an empty list.
  void reserve(int64_t capacity) {
    if (capacity + simd::kLanes<A> <= int64_t(values_.size())) return;
    rows_.resize(capacity);
    biases_.resize(capacity);
    values_.resize(capacity + simd::kLanes<A>);
    if (is_strided()) copies_.resize(capacity * table_.features);
  }

  int64_t size() const { return size_; }
  // (size,), with room for whole vectors at the end.
  A* values() { return values_.data(); }
  void clear() { size_ = 0; }

  // The id must be in range. `shift` is added to the row's bias.
  SIMD_INLINE void push(int64_t id, A shift = 0) {
    const T* row = table_.row<T>(id);
    if (is_strided()) [[unlikely]] {
      T* copy = copies_.data() + size_ * table_.features;
      for (int64_t d = 0; d < table_.features; ++d) copy[d] = row[d * table_.column_stride];
      row = copy;
    }
    biases_[size_] = table_.bias_of<T>(id) + shift;
    rows_[size_++] = row;
  }

  // Pushes the rows from `begin` on once more.
  void repeat_from(int64_t begin) {
    repeat(rows_.data(), begin, size_);
    repeat(biases_.data(), begin, size_);
    size_ += size_ - begin;
  }

  // Starts to fetch a row that a later example needs. Any id will do.
  SIMD_INLINE void prefetch(int64_t id) const {
    if (uint64_t(id) >= uint64_t(table_.rows)) return;
    const char* row = reinterpret_cast<const char*>(table_.row<T>(id));
    __builtin_prefetch(row);
    __builtin_prefetch(row + 64);
    if (table_.bias) __builtin_prefetch(static_cast<const T*>(table_.bias) + id * table_.bias_stride);
  }

  // values[j] = x . row j + bias j
  void score(const A* x) {
    dot(x, 0, size_);
    add_biases();
  }
  void dot(const A* x, int64_t begin, int64_t end) {
    dot_rows(x, rows_.data() + begin, end - begin, table_.features, values() + begin);
  }
  void add_biases() {
    simd::for_each_vector<A>(size_, [&](int64_t j, int lanes) SIMD_LAMBDA {
      simd::store(values() + j, simd::load(values() + j, lanes) + simd::load(biases_.data() + j, lanes));
    });
  }

  // out = sum_j values[j] * row j
  void combine(A* out) const { combine(out, 0, size_); }
  void combine(A* out, int64_t begin, int64_t end) const {
    combine_rows(rows_.data() + begin, values_.data() + begin, end - begin, table_.features, out);
  }

 private:
  bool is_strided() const { return table_.column_stride != 1; }

  const Table table_;
  std::vector<const T*> rows_;
  std::vector<A> biases_, values_;
  std::vector<T> copies_;
  int64_t size_ = 0;
};

// The grain for a loop over examples that each visit `width` rows.
inline int64_t row_grain(const Table& table, int64_t width) {
  return grain_for((table.features + 32) * width);
}

}  // namespace torch_ops
