// Optimizer steps on chosen rows of a parameter, each row as a parameter of its own.
#pragma once

#include "common/math.h"

namespace torch_ops {

// In the order of torch_ops/optim/rules.py.
enum class Rule { sgd, momentum, adagrad, rowwise_adagrad, adamw };

struct RowUpdate {
  Rule rule;
  Dtype dtype;
  void* weight;  // (rows, features), with any strides
  int64_t rows, features, row_stride, column_stride;

  const int64_t* ids;  // (count,), distinct, -1 for none. Null for a dense gradient, which has every row.
  int64_t count;
  const void* gradient;   // (count, features)
  bool gradient_is_wide;  // whether it holds Acc<T> rather than T

  // State is contiguous, and null where the rule has none.
  void *mean, *squares;  // (rows, features) of Acc<T>; row-wise squares are (rows,)
  float* remainder;      // (rows, features): what rounding to a half took from the weight
  float* row_step;       // (rows,): sparse steps that touched the row
  const float* step;     // dense steps, this one included

  double lr, weight_decay, beta1, beta2, eps;  // beta1 is also the momentum

  HOST_DEVICE int64_t id(int64_t slot) const { return ids ? ids[slot] : slot; }
};

void update_rows(const RowUpdate& update);

// Calls `body.template operator()<T, rule>()`.
template <class Body>
void dispatch(const RowUpdate& update, Body&& body) {
  dispatch(update.dtype, [&]<class T>() {
    switch (update.rule) {
      case Rule::sgd:
        return body.template operator()<T, Rule::sgd>();
      case Rule::momentum:
        return body.template operator()<T, Rule::momentum>();
      case Rule::adagrad:
        return body.template operator()<T, Rule::adagrad>();
      case Rule::rowwise_adagrad:
        return body.template operator()<T, Rule::rowwise_adagrad>();
      case Rule::adamw:
        return body.template operator()<T, Rule::adamw>();
    }
  });
}

// Reads and writes one element. The CPU has a twin for vectors.
template <class A>
struct ScalarAccess {
  template <class T>
  HOST_DEVICE A load(const T* source) const {
    return A(*source);
  }
  template <class T>
  HOST_DEVICE void store(T* target, A value) const {
    *target = T(value);
  }
};

// What all elements of a row share: they move by rate * direction / (sqrt(squares) * root_scale + eps).
template <class X>
struct RowFactors {
  X rate, root_scale;
};

// The arithmetic of one rule. `slot` numbers the gradient's rows, `id` the parameter's, and `d` the columns.
template <class T, Rule kRule>
class RowStepper {
 public:
  using A = Acc<T>;

  // Differences from 1 are taken in double precision, before rounding.
  explicit RowStepper(const RowUpdate& update)
      : update(update),
        lr_(update.lr),
        decay_(update.weight_decay),
        kept_(1 - update.lr * update.weight_decay),
        beta1_(update.beta1),
        beta2_(update.beta2),
        rest1_(1 - update.beta1),
        rest2_(1 - update.beta2),
        log_beta1_(std::log(update.beta1)),
        log_beta2_(std::log(update.beta2)),
        eps_(update.eps) {}

  const RowUpdate update;

  HOST_DEVICE RowFactors<A> plain_factors() const { return {lr_, 1}; }

  // The row's step count, this step included.
  HOST_DEVICE float steps_of(int64_t id) const { return *update.step + update.row_step[id] + !!update.ids; }
  HOST_DEVICE void count_step(int64_t id) const {
    if (update.ids) update.row_step[id] += 1;
  }

  template <class X>
  HOST_DEVICE RowFactors<X> adam_factors(X steps) const {
    return {lr_ / one_minus_exp(steps * log_beta1_), 1 / math::sqrt(one_minus_exp(steps * log_beta2_))};
  }

  // The row-wise accumulator after a step whose squared gradient sums to `sum`.
  HOST_DEVICE A accumulated(int64_t id, A sum) const { return squares()[id] + sum / A(update.features); }
  HOST_DEVICE RowFactors<A> rowwise_factors(A total) const { return {lr_ / (math::sqrt(total) + eps_), 1}; }
  HOST_DEVICE A* squares() const { return static_cast<A*>(update.squares); }

  template <class Access>
  HOST_DEVICE auto weight(Access access, int64_t id, int64_t d) const {
    const auto rounded = access.load(weight_at(id, d));
    if constexpr (kIsRounded) return rounded + access.load(update.remainder + id * update.features + d);
    return rounded;
  }

  // Includes the weight decay, except for AdamW.
  template <class Access>
  HOST_DEVICE auto gradient(Access access, int64_t slot, int64_t id, int64_t d) const {
    const int64_t at = slot * update.features + d;
    const auto g = kIsRounded && !update.gradient_is_wide
                       ? access.load(static_cast<const T*>(update.gradient) + at)
                       : access.load(static_cast<const A*>(update.gradient) + at);
    return kRule != Rule::adamw && decay_ != 0 ? g + decay_ * weight(access, id, d) : g;
  }

  template <class Access>
  HOST_DEVICE void step(Access access, int64_t slot, int64_t id, int64_t d, RowFactors<A> row) const {
    const int64_t at = id * update.features + d;
    A* const mean = static_cast<A*>(update.mean);
    auto w = weight(access, id, d), direction = gradient(access, slot, id, d);
    if constexpr (kRule == Rule::momentum) {
      direction += beta1_ * access.load(mean + at);
      access.store(mean + at, direction);
    } else if constexpr (kRule == Rule::adagrad) {
      const auto sum = access.load(squares() + at) + direction * direction;
      access.store(squares() + at, sum);
      direction /= math::sqrt(sum) + eps_;
    } else if constexpr (kRule == Rule::adamw) {
      const auto m = beta1_ * access.load(mean + at) + rest1_ * direction;
      const auto v = beta2_ * access.load(squares() + at) + rest2_ * direction * direction;
      access.store(mean + at, m), access.store(squares() + at, v);
      direction = m / (math::sqrt(v) * row.root_scale + eps_);
      w *= kept_;
    }
    w -= row.rate * direction;
    access.store(weight_at(id, d), w);
    if constexpr (kIsRounded) {
      const auto lost = w - access.load(weight_at(id, d));
      access.store(update.remainder + at, lost * 0 == 0 ? lost : decltype(w){});  // An infinity stays one.
    }
  }

  HOST_DEVICE T* weight_at(int64_t id, int64_t d) const {
    return static_cast<T*>(update.weight) + id * update.row_stride + d * update.column_stride;
  }

 private:
  static constexpr bool kIsRounded = !std::is_same_v<T, A>;

  // For x <= 0, without the cancellation that would cost 1 - 0.999^t three digits.
  template <class X>
  static HOST_DEVICE X one_minus_exp(X x) {
    const X half = math::tanh(-x / 2);
    return 2 * half / (1 + half);
  }

  const A lr_, decay_, kept_, beta1_, beta2_, rest1_, rest2_, log_beta1_, log_beta2_, eps_;
};

}  // namespace torch_ops
