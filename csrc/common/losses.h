// What the losses on the row engine share: their outputs, the reduction, and the start of the backward pass.
//
// The forward pass already forms each example's gradient, up to a factor, while its rows are in cache. So
// the backward pass does not read the table at all.
#pragma once

#include "common/math.h"
#include "common/rows.h"

namespace torch_ops {

struct LossOutputs {
  void* losses;     // (N,)
  void* shares;     // (N,): 1, or 0 for an ignored example
  void* direction;  // (N, D): d losses[n] / d input[n]. Null if not needed.
  int64_t* rows;    // (N, width): the rows that each loss uses, and -1
  void* slopes;     // (N, width): d losses[n] / d logit
  int64_t width;
};

enum class Reduction { none, mean, sum };

// Multiplies the losses by `sample_weight` (may be null), writes their mean or sum to `total`, and turns
// the shares into d result / d losses[n].
void reduce_losses(Dtype dtype, int64_t examples, Reduction reduction, const void* sample_weight,
                   void* losses, void* shares, void* total);

struct Upstream {
  const void* grad;  // (N,) with this stride, which is 0 for a reduced loss
  int64_t stride;
  const void* shares;  // (N,)
  int64_t examples;

  template <class A>
  HOST_DEVICE A scale(int64_t n) const {
    const A share = static_cast<const A*>(shares)[n];
    return share == 0 ? A(0) : share * static_cast<const A*>(grad)[n * stride];
  }
};

// scales[n] = upstream.scale(n), and scaled[n] = scales[n] * rows[n]. A scale of 0 gives 0, even for NaN.
void scale_rows(Dtype dtype, Upstream upstream, int64_t features, const void* rows, void* scaled,
                void* scales);

// The loss of a yes-or-no decision and its derivative in the logit. `sign` is -1 for yes and 1 for no.
template <class X>
HOST_DEVICE math::ValueAndSlope<X> logistic_loss(X logit, X sign) {
  const auto term = math::softplus(sign * logit);
  return {term.value, sign * term.slope};
}

}  // namespace torch_ops
