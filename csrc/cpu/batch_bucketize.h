#pragma once

#include "vectors/simd.h"

#include "common/batch_bucketize.h"

namespace torch_ops {

// Calls body(item, f, x) for the items in [begin, end): each row's value in the column of each list f.
// The arguments are copies, which stay in registers while the body writes.
template <class K, class Body>
SIMD_INLINE void for_each_value(Features features, BoundaryLists lists, int64_t begin, int64_t end,
                                Body body) {
  for (int64_t item = begin, row = begin / lists.count, f = begin % lists.count; item < end; ++item) {
    body(item, f, features.at<K>(row, lists.indices[f]));
    if (++f < lists.count) continue;
    f = 0;
    ++row;
  }
}

}  // namespace torch_ops
