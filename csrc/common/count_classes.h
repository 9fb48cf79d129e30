// Counts of classes that decay as steps pass. torch_ops/ops/count_classes.py describes them.
#pragma once

#include <cmath>

#include "common/runtime.h"

namespace torch_ops {

struct ClassCounts {
  static constexpr uint64_t kOne = 1 << 20;

  // Unsigned, so that whatever the tensors hold, no sum is undefined.
  uint64_t *counts, *last_steps;  // (classes,)
  uint64_t *total, *steps;        // one value each
  int64_t classes;
  float rate;

  HOST_DEVICE uint64_t decayed(uint64_t count, uint64_t gap) const {
    count &= (uint64_t(1) << 62) - 1;
    const uint64_t lost = uint64_t(float(count) * -std::expm1(float(gap) * -rate));
    return lost < count ? count - lost : count > 0;
  }
  HOST_DEVICE uint64_t count_at(int64_t id, uint64_t step) const {
    return decayed(counts[id], step - last_steps[id]);
  }
  HOST_DEVICE float log_frequency(int64_t id) const { return std::log(float(counts[id]) / float(*total)); }
};

struct CountedBatch {
  const int64_t* target;
  int64_t size, ignore_index;
  uint64_t* scratch;  // (size,)
  float* log_frequencies;

  HOST_DEVICE bool is_counted(int64_t i) const { return target[i] != ignore_index; }
};

// Changes nothing if a target is out of range.
void count_classes(ClassCounts counts, CountedBatch batch);

}  // namespace torch_ops
