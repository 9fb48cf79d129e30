#pragma once

#include "common/bag_sums.h"
#include "cpu/parallel.h"

namespace torch_ops {

// sum_bags for the bags from `begin` to `end`, on this thread. It reads no other bag's rows.
void sum_bag_range(const BagSums& sums, int64_t begin, int64_t end);

inline int64_t bag_grain(const BagSums& sums) {
  return grain_for((sums.table.features + 16) *
                   (1 + sums.bags.terms / std::max<int64_t>(sums.bags.count, 1)));
}

}  // namespace torch_ops
