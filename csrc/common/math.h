// Elementwise arithmetic, written once for scalars (host and device) and for the CPU's vectors.
//
// X is float, double or a simd::Vec of either. All of them take + - * /, comparisons and `?:`, and mix with
// integer literals. Other constants go through constant<X>(). Every function passes NaN on.
#pragma once

#include <cmath>

#include "common/scalar.h"

#ifdef TORCH_OPS_SIMD  // Defined by vectors/simd.h, which a CPU kernel includes first.
#include "vectors/simd_math.h"
#endif

namespace torch_ops::math {

template <class X>
concept Scalar = std::is_floating_point_v<X>;

template <Scalar X>
HOST_DEVICE X constant(double value) {
  return X(value);
}
template <Scalar X>
HOST_DEVICE X abs(X x) {
  return std::fabs(x);
}
template <Scalar X>
HOST_DEVICE X sqrt(X x) {
  return std::sqrt(x);
}
template <Scalar X>
HOST_DEVICE X exp(X x) {
  return std::exp(x);
}
template <Scalar X>
HOST_DEVICE X tanh(X x) {
  return std::tanh(x);
}
// log(1 + x) for x in [0, 1].
template <Scalar X>
HOST_DEVICE X log1p_unit(X x) {
  return std::log1p(x);
}

template <class X>
HOST_DEVICE X relu(X x) {
  return x < 0 ? X{} : x;
}

template <class X>
HOST_DEVICE X sigmoid(X x) {
  return 1 / (1 + math::exp(-x));
}

template <class X>
struct ValueAndSlope {
  X value, slope;
};

// log(1 + exp(x)) and its derivative sigmoid(x), each to full relative accuracy in both tails.
template <class X>
HOST_DEVICE ValueAndSlope<X> softplus(X x) {
  const X tail = math::exp(-math::abs(x));
  return {relu(x) + log1p_unit(tail), (x < 0 ? tail : constant<X>(1)) / (1 + tail)};
}

}  // namespace torch_ops::math
