// A row of values for each example, read from a tensor whose leading dimensions broadcast to the examples'.
#pragma once

#include "common/scalar.h"

namespace torch_ops {

struct BroadcastRows {
  static constexpr int kMostDims = 4;

  const void* data = nullptr;  // null for an absent tensor
  int64_t width = 0;
  // The examples' dimensions, innermost first. Neighbours that one stride can serve are merged, so a row
  // for each example and one row for all need no division.
  int dims = 1;
  int64_t sizes[kMostDims] = {1}, strides[kMostDims] = {};

  // Example n's `width` adjacent values, or null.
  template <class T>
  HOST_DEVICE const T* row(int64_t n) const {
    const T* start = static_cast<const T*>(data);
    for (int dim = 0; dim < kMostDims; ++dim) {
      if (dim + 1 == dims) return start + n * strides[dim];
      start += n % sizes[dim] * strides[dim];
      n /= sizes[dim];
    }
    return start;
  }
};

}  // namespace torch_ops
