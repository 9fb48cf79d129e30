// What the losses on the row engine share: their outputs, the reduction, and the start of the backward pass.
//
// The forward pass already forms each example's gradient, up to a factor, while its rows are in cache. So
// the backward pass does not read the table at all.
#pragma once

#include "common/math.h"
#include "common/rows.h"

namespace torch_ops {

// The gradients are those of each example's own loss.
struct LossOutputs {
  void* losses;       // (N,)
  void* grad_losses;  // (N,): 1, or 0 for an ignored example
  void* grad_input;   // (N, D), or null if it is not needed
  int64_t* rows;      // (N, width): the rows that each loss uses, and -1
  void* grad_logits;  // (N, width)
  int64_t width;

  template <class A>
  HOST_DEVICE void set_loss(int64_t n, A loss, bool is_counted) const {
    static_cast<A*>(losses)[n] = loss;
    static_cast<A*>(grad_losses)[n] = is_counted;
  }
};

enum class Reduction { none, mean, sum };

// Multiplies the losses by `sample_weight` (may be null), writes their mean or sum to `total`, and turns
// `grad_losses` into the result's gradient in the unweighted losses.
void reduce_losses(Dtype dtype, int64_t examples, Reduction reduction, const void* sample_weight,
                   void* losses, void* grad_losses, void* total);

struct Upstream {
  const void* grad;  // (N,) with this stride, which is 0 for a reduced loss; or null for ones
  int64_t stride;
  const void* grad_losses;  // (N,)
  int64_t examples;

  template <class A>
  HOST_DEVICE A scale(int64_t n) const {
    const A grad_loss = static_cast<const A*>(grad_losses)[n];
    return grad_loss == 0 || !grad ? grad_loss : grad_loss * static_cast<const A*>(grad)[n * stride];
  }
};

// scales[n] = upstream.scale(n), and scaled[n] = scales[n] * rows[n]. A scale of 0 gives 0, even for NaN.
// `scaled` holds `dtype`, and the others its accumulator. `scales` may be null.
void scale_rows(Dtype dtype, Upstream upstream, int64_t features, const void* rows, void* scaled,
                void* scales);

// A term of a loss, and its derivative in the logit.
template <class X>
struct LossTerm {
  X value, grad_logit;
};

// The loss of a yes-or-no decision. `sign` is -1 for yes and 1 for no.
template <class X>
HOST_DEVICE LossTerm<X> logistic_loss(X logit, X sign) {
  const auto [value, derivative] = math::softplus(sign * logit);
  return {value, sign * derivative};
}

}  // namespace torch_ops
