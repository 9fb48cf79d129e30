// Optimizer steps on chosen rows of a parameter, each row as a parameter of its own.
#pragma once

#include "common/math.h"

namespace torch_ops {

enum class Rule { sgd, momentum, adagrad, rowwise_adagrad, adamw };

struct RowUpdate {
  Rule rule;
  Dtype dtype;
  void* weight;  // (rows, features), with any strides
  int64_t rows, features, row_stride, column_stride;

  const int64_t*
      ids;  // (count,), as the row engine sums them. Null for a dense gradient, which has every row.
  int64_t count;
  const void* gradient;   // (count, features)
  bool gradient_is_wide;  // whether it holds Acc<T> rather than T

  // State is contiguous, and null where the rule has none.
  void *mean, *squares;  // (rows, features) of Acc<T>; row-wise squares are (rows,)
  float* remainder;      // (rows, features): what rounding to a half took from the weight
  float* row_step;       // (rows,): sparse steps that touched the row
  const float* step;     // dense steps, this one included

  double lr, weight_decay, beta1, beta2, eps;  // beta1 is also the momentum
  const void* lr_pointer;                      // one Acc<T> that stands for `lr`, or null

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

// Reads and writes one element. The CPU has a twin for vectors, and CUDA one for packs.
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
  template <class T>
  HOST_DEVICE A rounded(A value) const {
    return A(T(value));
  }
};

// What all elements of a row share: they move by rate * mean / (sqrt(squares) * root_scale + eps).
template <class X>
struct RowFactors {
  X rate, root_scale;
};

// What a step reads at one place in a row. All are loaded first, so that the loads are in flight together.
template <class X>
struct Elements {
  X weight, remainder, gradient, mean, squares;
};

// The arithmetic of one rule. `slot` numbers the gradient's rows, `id` the parameter's, and `d` the columns.
template <class T, Rule kRule>
class RowStepper {
 public:
  using A = Acc<T>;
  static constexpr bool kIsRounded = !std::is_same_v<T, A>;
  static constexpr bool kHasMean = kRule == Rule::momentum || kRule == Rule::adamw;
  static constexpr bool kHasSquares = kRule == Rule::adagrad || kRule == Rule::adamw;  // for each element

  // Differences from 1 are taken in double precision, before rounding.
  explicit RowStepper(const RowUpdate& update)
      : update(update),
        lr_(update.lr),
        kept_(1 - update.lr * update.weight_decay),
        decay_(update.weight_decay),
        beta1_(update.beta1),
        beta2_(update.beta2),
        rest1_(1 - update.beta1),
        rest2_(1 - update.beta2),
        log_beta1_(std::log(update.beta1)),
        log_beta2_(std::log(update.beta2)),
        eps_(update.eps) {}

  const RowUpdate update;

  // A kernel calls this first, on its own copy.
  HOST_DEVICE void read_lr() {
    if (!update.lr_pointer) return;
    lr_ = *static_cast<const A*>(update.lr_pointer);
    kept_ = 1 - lr_ * decay_;
  }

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
  HOST_DEVICE A* mean() const { return static_cast<A*>(update.mean); }
  HOST_DEVICE A* squares() const { return static_cast<A*>(update.squares); }

  template <class Access>
  HOST_DEVICE auto load(Access access, int64_t slot, int64_t id, int64_t d) const {
    const int64_t at = id * update.features + d, in_gradient = slot * update.features + d;
    Elements<decltype(access.load(weight_at(id, d)))> loaded{access.load(weight_at(id, d))};
    if constexpr (kIsRounded) loaded.remainder = access.load(update.remainder + at);
    if constexpr (kHasMean) loaded.mean = access.load(mean() + at);
    if constexpr (kHasSquares) loaded.squares = access.load(squares() + at);
    loaded.gradient = kIsRounded && !update.gradient_is_wide
                          ? access.load(static_cast<const T*>(update.gradient) + in_gradient)
                          : access.load(static_cast<const A*>(update.gradient) + in_gradient);
    return loaded;
  }

  template <class Access, class X>
  HOST_DEVICE void store(Access access, int64_t id, int64_t d, const Elements<X>& stepped) const {
    const int64_t at = id * update.features + d;
    access.store(weight_at(id, d), stepped.weight);
    if constexpr (kIsRounded) access.store(update.remainder + at, stepped.remainder);
    if constexpr (kHasMean) access.store(mean() + at, stepped.mean);
    if constexpr (kHasSquares) access.store(squares() + at, stepped.squares);
  }

  // A remainder that no longer rounds to the weight belongs to a value that has been overwritten.
  template <class Access, class X>
  HOST_DEVICE X precise_weight(Access access, const Elements<X>& old) const {
    if constexpr (!kIsRounded) return old.weight;
    const X precise = old.weight + old.remainder;
    return access.template rounded<T>(precise) == old.weight ? precise : old.weight;
  }

  // Includes the weight decay, except for AdamW.
  template <class Access, class X>
  HOST_DEVICE X gradient(Access access, const Elements<X>& old) const {
    if (kRule == Rule::adamw || decay_ == 0) return old.gradient;
    return old.gradient + decay_ * precise_weight(access, old);
  }

  template <class Access, class X>
  HOST_DEVICE Elements<X> step(Access access, const Elements<X>& old, RowFactors<A> row) const {
    const X g = gradient(access, old);
    Elements<X> next{precise_weight(access, old)};
    X change = g;
    if constexpr (kRule == Rule::momentum) {
      next.mean = g + beta1_ * old.mean;
      change = next.mean;
    } else if constexpr (kRule == Rule::adagrad) {
      next.squares = old.squares + g * g;
      change = g / (math::sqrt(next.squares) + eps_);
    } else if constexpr (kRule == Rule::adamw) {
      next.mean = beta1_ * old.mean + rest1_ * g;
      next.squares = beta2_ * old.squares + rest2_ * g * g;
      next.weight *= kept_;
      change = next.mean / (math::sqrt(next.squares) * row.root_scale + eps_);
    }
    next.weight -= row.rate * change;
    if constexpr (kIsRounded) {
      const X lost = next.weight - access.template rounded<T>(next.weight);
      next.remainder = lost * 0 == 0 ? lost : X{};  // An infinity stays one.
    }
    return next;
  }

  HOST_DEVICE T* weight_at(int64_t id, int64_t d) const {
    return static_cast<T*>(update.weight) + id * update.row_stride + d * update.column_stride;
  }

 private:
  // For x <= 0, without the cancellation that would cost 1 - 0.999^t three digits.
  template <class X>
  static HOST_DEVICE X one_minus_exp(X x) {
    const X half = math::tanh(-x / 2);
    return 2 * half / (1 + half);
  }

  A lr_, kept_;
  const A decay_, beta1_, beta2_, rest1_, rest2_, log_beta1_, log_beta2_, eps_;
};

}  // namespace torch_ops
