// Turns buckets into rows of an embedding table, which the row engine then gathers.
#pragma once

#include "common/batch_bucketize.h"

namespace torch_ops {

// The rows of an embedding table that each value uses. A list owns one row per bucket, or per knot if it
// interpolates, and then one for NaN. Reals are in the table's accumulator type.
struct BucketRows {
  Dtype dtype;
  bool interpolate;
  int64_t* ids;       // (rows * count, 1); or (rows * count, 2), the second being -1 where the result is flat
  void* weights;      // (rows * count, 2), if it interpolates
  void* derivatives;  // (rows * count,): the derivative of the second weight, if it interpolates
};

// (a - b) / 2, without overflow, and without losing the low digits of two large integers.
template <class X, class Y>
HOST_DEVICE double half_gap(X a, Y b) {
  if constexpr (std::is_integral_v<X> && std::is_integral_v<Y>) return double(uint64_t(a) - uint64_t(b)) / 2;
  return double(a) / 2 - double(b) / 2;
}

// A real knot is rounded as in the search, but stays finite.
template <class K, class B>
HOST_DEVICE B as_knot(B knot) {
  if constexpr (std::is_same_v<K, float> && std::is_same_v<B, double>) {
    constexpr double kMost = std::numeric_limits<float>::max();
    return float(knot > kMost ? kMost : knot < -kMost ? -kMost : knot);
  }
  return knot;
}

// Fills in `item` of the result: value x fell into `bucket` of list f, which begins at `start`.
template <class A, class B, class K>
HOST_DEVICE void place_value(const BoundaryLists& lists, int64_t f, int64_t start, K x, int32_t bucket,
                             int64_t item, const BucketRows& result) {
  const int64_t length = lists.lengths[f];
  if (!result.interpolate) {
    result.ids[item] = start + 2 * f + bucket + (x != x);
    return;
  }
  const bool is_between = bucket > 0 && bucket < length;
  double upper_weight = 0, derivative = 0;
  if (is_between) {
    const B* upper = static_cast<const B*>(lists.boundaries) + start + bucket;
    const B low = as_knot<K>(upper[-1]);
    const double width = half_gap(as_knot<K>(*upper), low);
    upper_weight = std::fmin(half_gap(x, low) / width, 1.0);
    derivative = 0.5 / width;
  }
  const int64_t row = start + f + bucket - (bucket > 0 && x == x);
  result.ids[2 * item] = row;
  result.ids[2 * item + 1] = is_between ? row + 1 : -1;
  static_cast<A*>(result.weights)[2 * item] = A(1 - upper_weight);
  static_cast<A*>(result.weights)[2 * item + 1] = A(upper_weight);
  static_cast<A*>(result.derivatives)[item] = A(derivative);
}

// `starts` and `buckets` are batch_bucketize's.
void bucket_rows(Features features, BoundaryLists lists, const int64_t* starts, const int32_t* buckets,
                 BucketRows result);

}  // namespace torch_ops
