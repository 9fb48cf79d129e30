// A few examples of a loss on the row engine, taken through each stage together.
//
// One example's stages form a chain in which each waits for the last. Side by side they overlap, and the
// elementwise stage runs on full vectors, however short each example's list is.
#pragma once

#include "cpu/rows.h"

#include "common/losses.h"

namespace torch_ops {

template <class T>
class LossBlock {
  using A = Acc<T>;

 public:
  static constexpr int kMostExamples = 16;

  // How many examples of about `width` rows stay in cache between their dot products and their row sums.
  static int examples_for(const Table& table, int64_t width) {
    return std::clamp<int64_t>((32 << 10) / (table.features * sizeof(T) * width + 1), 1, kMostExamples);
  }

  LossBlock(const Table& table, const A* input, LossOutputs out)
      : list(table, 0), features_(table.features), input_(input), out_(out) {}

  // Begins with example `first`, and makes room for `rows` rows in all.
  void start(int64_t first, int64_t rows) {
    first_ = first;
    count_ = 0;
    list.clear();
    list.reserve(rows);
    if (rows < int64_t(ids_.size())) return;
    ids_.resize(2 * rows + 1);
    signs_.resize(ids_.size());
    terms_.resize(ids_.size());
  }

  // `sign` is that of logistic_loss.
  SIMD_INLINE void push(int64_t id, A sign) {
    ids_[list.size()] = id;
    signs_[list.size()] = sign;
    list.push(id);
  }
  void end_example() { starts_[++count_] = list.size(); }
  // Adds an example that has the rows and signs of the last one.
  void repeat_example() {
    const int64_t begin = starts_[count_ - 1], end = starts_[count_];
    repeat(ids_.data(), begin, end);
    repeat(signs_.data(), begin, end);
    list.repeat_from(begin);
    end_example();
  }
  // Where the i-th example's rows begin in the list.
  int64_t start_of(int i) const { return starts_[i]; }

  // Puts the logits in the list's values, where the loss replaces them by their gradients.
  void score() {
    for (int i = 0; i < count_; ++i) list.dot(input_ + (first_ + i) * features_, starts_[i], starts_[i + 1]);
    list.add_biases();
  }

  // Does that for all examples with term(logits, signs, position, lanes), which gives a vector's LossTerm.
  template <class Term>
  SIMD_INLINE void apply(const Term& term) {
    simd::for_each_vector<A>(list.size(), [&](int64_t j, int lanes) SIMD_LAMBDA {
      const auto result = term(simd::load(list.values() + j), simd::load(signs_.data() + j, lanes), j, lanes);
      simd::store(terms_.data() + j, result.value, lanes);
      simd::store(list.values() + j, result.grad_logit);
    });
  }

  A sum_of_terms(int i) const { return sum_of(terms_.data() + starts_[i], starts_[i + 1] - starts_[i]); }

  // Writes all the i-th example's outputs.
  void record(int i, A loss, bool is_counted) {
    const int64_t n = first_ + i, begin = starts_[i], end = starts_[i + 1];
    out_.set_loss(n, loss, is_counted);
    if (out_.grad_input) list.combine(static_cast<A*>(out_.grad_input) + n * features_, begin, end);
    copy_padded(ids_.data() + begin, end - begin, out_.rows + n * out_.width, int64_t(-1));
    copy_padded(list.values() + begin, end - begin, static_cast<A*>(out_.grad_logits) + n * out_.width, A(0));
  }

  RowList<T> list;

 private:
  template <class U>
  SIMD_INLINE void copy_padded(const U* source, int64_t count, U* target, U fill) const {
    simd::for_each_vector<U>(out_.width, [&](int64_t j, int lanes) SIMD_LAMBDA {
      const int present = std::clamp<int64_t>(count - j, 0, lanes);
      simd::store(target + j,
                  simd::keep_first(simd::load(source + std::min(j, count), present), present, fill), lanes);
    });
  }

  const int64_t features_;
  const A* const input_;
  const LossOutputs out_;
  int64_t first_ = 0, starts_[kMostExamples + 1] = {};
  int count_ = 0;
  std::vector<int64_t> ids_;
  std::vector<A> signs_, terms_;
};

}  // namespace torch_ops
