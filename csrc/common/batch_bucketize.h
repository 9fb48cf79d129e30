// Per-column bucketing. A value's bucket is the number of its list's boundaries that lie below it.
//
// Features are compared as keys of type K: float, double or int64_t, which hold them exactly. Boundaries are
// of type B, one of the same three, and become keys in a way that keeps every comparison's result.
#pragma once

#include <cmath>
#include <limits>

#include "common/runtime.h"

namespace torch_ops {

enum class Number { float32, float64, int64, bfloat16, float16, int32, int16, int8, uint8 };

struct Features {
  Number type;
  const void* values;  // (rows, columns), with any strides
  int64_t rows, columns, row_stride, column_stride;

  // Returns body(values), with the pointer's true type. K must be the key type.
  template <class K, class Body>
  HOST_DEVICE auto visit(Body body) const {
    if constexpr (std::is_same_v<K, float>) {
      if (type == Number::bfloat16) return body(static_cast<const BFloat16*>(values));
      if (type == Number::float16) return body(static_cast<const Half*>(values));
    } else if constexpr (std::is_same_v<K, int64_t>) {
      if (type == Number::int32) return body(static_cast<const int32_t*>(values));
      if (type == Number::int16) return body(static_cast<const int16_t*>(values));
      if (type == Number::int8) return body(static_cast<const int8_t*>(values));
      if (type == Number::uint8) return body(static_cast<const uint8_t*>(values));
    }
    return body(static_cast<const K*>(values));
  }

  template <class K>
  HOST_DEVICE K at(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return visit<K>([offset](const auto* typed) { return K(typed[offset]); });
  }
};

// A contiguous vector of int32 or int64.
struct Integers {
  const void* values;
  bool is_wide;

  HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(values)[i] : static_cast<const int32_t*>(values)[i];
  }
};

// List f has lengths[f] boundaries, and serves column indices[f].
struct BoundaryLists {
  Number type;             // float32, float64 or int64
  const void* boundaries;  // (total,): the lists, end to end
  Integers indices, lengths;
  int64_t count, total;
};

// Calls `body.template operator()<K, B>()`.
template <class Body>
void dispatch_keys(const Features& features, const BoundaryLists& lists, Body&& body) {
  const auto with_key = [&]<class K>(K) {
    if (lists.type == Number::float32) return body.template operator()<K, float>();
    if (lists.type == Number::float64) return body.template operator()<K, double>();
    body.template operator()<K, int64_t>();
  };
  const Number type = features.type;
  if (type == Number::float64) return with_key(double());
  const bool is_float = type == Number::float32 || type == Number::bfloat16 || type == Number::float16;
  if (is_float) return with_key(float());
  with_key(int64_t());
}

// Between reals, the nearest key. Between a real and an integer, the greatest key that is not above the
// boundary, so that `boundary < x` is decided exactly.
template <class K, class B>
HOST_DEVICE K as_key(B boundary) {
  if constexpr (std::is_integral_v<K> == std::is_integral_v<B>) {
    return K(boundary);
  } else if constexpr (std::is_integral_v<K>) {
    return boundary >= B(0x1p63) ? INT64_MAX : boundary >= B(-0x1p63) ? K(std::floor(boundary)) : INT64_MIN;
  } else {
    const K nearest = K(boundary);
    const bool is_above = nearest >= K(0x1p63) || int64_t(nearest) > boundary;
    return is_above ? std::nextafter(nearest, K(-0x1p64)) : nearest;
  }
}

// Whether the boundary lies below even the least integer, which no key can express.
template <class K, class B>
HOST_DEVICE bool is_below_all_keys(B boundary) {
  if constexpr (std::is_integral_v<K> && !std::is_integral_v<B>) return boundary < B(-0x1p63);
  return false;
}

// A binary search without branches on the data. It is taken step by step, so that several can overlap.
template <class K, class B, int Stride = 1>
struct Bisection {
  K x;
  const B* list;
  int32_t length, low = 0;  // The bucket lies in [low, low + length].

  HOST_DEVICE bool is_open() const { return length > 1; }
  HOST_DEVICE void halve() {
    const int32_t half = length >> 1;
    low += half & -passes(low + half - 1);
    length -= half;
  }
  HOST_DEVICE int32_t finish() {
    while (is_open()) halve();
    return length ? low + passes(low) : 0;
  }
  // NaN passes every boundary.
  HOST_DEVICE int32_t passes(int32_t position) const {
    const B boundary = list[position * Stride];
    return int32_t(!(x <= as_key<K>(boundary))) | int32_t(is_below_all_keys<K>(boundary));
  }
};

// Writes buckets (rows, count) and, unless it is null, starts (count,): where each list begins. Indices and
// lengths are always checked, and with `check_order` the boundaries too.
void batch_bucketize(Features features, BoundaryLists lists, bool check_order, int64_t* starts,
                     int32_t* buckets);

}  // namespace torch_ops
