// The N x V logits of a table, described without being held. See torch_ops/ops/logits.py.
#pragma once

#include "common/math.h"
#include "common/product.h"

namespace torch_ops {

// A class whose bias is kOutside is outside the model. Only a logit above kInside counts.
constexpr double kOutside = -1e30, kInside = -1e29;

// Real vectors are contiguous, and have the accumulator's type.
struct Logits {
  Dtype operands;  // what the weight is rounded to
  int64_t examples, classes, features;
  const void* input;  // (examples, features), contiguous, of type product_dtype(operands)
  Operand weight;     // (classes, features)
  const void* bias = nullptr;
  const void* scales = nullptr;  // (examples,), on the products
  double softcap = 0;            // 0 for none
  bool unit_rows = false;
  const int64_t* exclude = nullptr;       // (rows, excluded), each row sorted
  const int64_t* exclude_rows = nullptr;  // (examples,)
  int64_t excluded = 0;

  template <class A>
  HOST_DEVICE A scale_of(int64_t example) const {
    return scales ? static_cast<const A*>(scales)[example] : A(1);
  }
  HOST_DEVICE const int64_t* excluded_by(int64_t example) const {
    return excluded ? exclude + exclude_rows[example] * excluded : nullptr;
  }
};

// X is A or a vector of A, as in common/math.h.
template <class X, class A>
HOST_DEVICE X capped(X logit, X bias, A softcap) {
  return bias > A(kInside) ? softcap * math::tanh(logit * (1 / softcap)) : logit;
}

// The derivative of the cap, from its result.
template <class X, class A>
HOST_DEVICE X cap_slope(X logit, A softcap) {
  const X ratio = logit * (1 / softcap);
  return math::relu(1 - ratio * ratio);
}

// On the CPU: all (examples, classes) logits, with `stride` between the examples, and -inf for the excluded.
void all_logits(const Logits& logits, void* out, int64_t stride);

// On the CPU. `own` gets the targets' logits, 0 for -1, and `counts` the number of other classes, not
// excluded, that are not below `thresholds`, or `own` if that is null. All are (examples,).
void rank_counts(const Logits& logits, const int64_t* target, const void* thresholds, int64_t* counts,
                 void* own);

// On the CPU. `points` and `classes` are (examples, draws), and each row of points ascends in [0, 1).
void quantile_classes(const Logits& logits, const double* points, int64_t draws, int64_t* classes);

}  // namespace torch_ops
