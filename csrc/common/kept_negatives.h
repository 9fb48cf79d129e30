// Which negatives each example keeps. Dropping them by id ends here, so the losses see only a mask.
#pragma once

#include "common/broadcast.h"
#include "common/runtime.h"

namespace torch_ops {

struct DropRules {
  int64_t examples, targets, classes;      // N, T, V
  const int64_t* target_ids;               // (N, T)
  BroadcastRows negatives, mask, exclude;  // K, K and E wide; the last two may be absent
  int64_t ignore_index;
  bool removes_hits;

  // False for padding.
  HOST_DEVICE bool is_class(int64_t excluded_id) const {
    if (excluded_id == -1) return false;
    check_id("exclude", excluded_id, classes);
    return true;
  }
};

// kept (N, K) is the mask, less the negatives in `exclude`. One that equals a target of its example is never
// excluded, but is dropped if `removes_hits`.
void kept_negatives(DropRules rules, uint8_t* kept);

}  // namespace torch_ops
