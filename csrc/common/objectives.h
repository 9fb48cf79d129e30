// The sampled losses, as functors that both devices run. torch_ops/ops/objectives.py has their ATen twins.
//
// Each has `coefficient`, which turns a log count into what the loss needs of it, and one of
//   term(logit, sign, coefficient)   if it is a sum over candidates; `sign` is -1 for a target, else 1
//   operator()(targets, negatives)   otherwise; it replaces the logits by their gradients, and gives the loss
// X is a scalar or a CPU's vector. A dropped negative comes as a logit of -inf with a coefficient of 0.
//
// `targets` and `negatives` are a device's view of one example's logits. They have `size()`, and `sum(f)`
// and `max(f)` over f(X& logit, X coefficient). The maximum is never below the lowest finite value.
#pragma once

#include "common/losses.h"

namespace torch_ops {

struct NceLoss {
  template <class X>
  HOST_DEVICE X coefficient(X log_count) const {
    return log_count;
  }
  template <class X>
  HOST_DEVICE LossTerm<X> term(X logit, X sign, X log_count) const {
    return logistic_loss(logit - log_count, sign);
  }
};

struct NegativeSamplingLoss : NceLoss {
  template <class X>
  HOST_DEVICE X coefficient(X) const {
    return X{};
  }
};

struct SigmoidLoss {
  double calibration;

  // A negative's weight.
  template <class X>
  HOST_DEVICE X coefficient(X log_count) const {
    return 1 / (math::constant<X>(1 - calibration) + math::constant<X>(calibration) * math::exp(log_count));
  }
  template <class X>
  HOST_DEVICE LossTerm<X> term(X logit, X sign, X negative_weight) const {
    const LossTerm<X> plain = logistic_loss(logit, sign);
    const X weight = sign > 0 ? negative_weight : math::constant<X>(1);
    return {weight * plain.value, weight * plain.grad_logit};
  }
};

// With l = logit - log count, each target's loss is softplus(logsumexp(l over the negatives) - l). That form
// keeps the relative accuracy of a tiny loss and of its gradient.
struct SoftmaxLoss {
  template <class X>
  HOST_DEVICE X coefficient(X log_count) const {
    return log_count;
  }
  template <class Logits, class A = typename Logits::Real>
  HOST_DEVICE A operator()(const Logits& targets, const Logits& negatives) const {
    const A peak = negatives.max([](auto& logit, auto log_count) {
      logit -= log_count;
      return logit;
    });
    const A powers = negatives.sum([&](auto& logit, auto) {
      logit = math::exp(logit - peak);
      return logit;
    });
    const A total = powers == 0 ? A(1) : powers;  // It is 0 only if every negative is at -inf.
    const A log_total = std::log(total), share = A(1) / targets.size();
    const A loss = targets.sum([&]<class X>(X& logit, X log_count) {
      const auto term = logistic_loss(((logit - log_count) - peak) - log_total, math::constant<X>(-1));
      logit = share * term.grad_logit;
      return share * term.value;
    });
    const A factor = -targets.sum([](auto& grad_logit, auto) { return grad_logit; }) / total;
    negatives.sum([&](auto& power, auto) {
      power *= factor;
      return power;
    });
    return loss;
  }
};

// One of the above, chosen at run time.
struct Objective {
  enum Kind { nce, negative_sampling, sigmoid, softmax } kind;
  double calibration;

  template <class Body>
  HOST_DEVICE auto visit(const Body& body) const {
    if (kind == nce) return body(NceLoss{});
    if (kind == negative_sampling) return body(NegativeSamplingLoss{});
    if (kind == sigmoid) return body(SigmoidLoss{calibration});
    return body(SoftmaxLoss{});
  }
};

template <class Loss>
concept SumOfTerms = requires(Loss loss, float value) { loss.term(value, value, value); };

// A log count of -inf means 0.
template <class Loss, class X>
HOST_DEVICE X coefficient_of(const Loss& loss, X log_count) {
  return loss.coefficient(log_count == math::constant<X>(-INFINITY) ? X{} : log_count);
}

// Replaces the logits by their gradients, and returns the sum of their terms.
template <class Loss, class Logits>
HOST_DEVICE auto sum_of_terms(const Loss& loss, const Logits& logits, int sign) {
  return logits.sum([&]<class X>(X& logit, X coefficient) {
    const LossTerm<X> term = loss.term(logit, math::constant<X>(sign), coefficient);
    logit = term.grad_logit;
    return term.value;
  });
}

}  // namespace torch_ops
