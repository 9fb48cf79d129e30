// Joins a batch's targets, and any extra draws, into its negatives. torch_ops/ops/in_batch_candidates.py has
// the equations. The negatives are `lists` rows of `width()` entries: all the targets, then `draws` draws.
#pragma once

#include <cmath>

#include "common/sampler.h"

namespace torch_ops {

struct InBatch {
  const int64_t* target;   // (examples, slots)
  const float* frequency;  // (examples, slots): log
  int64_t examples, slots, ignore_index;
  // Of the extra sampler, or null: (lists, draws) three times, then (examples, slots).
  const int64_t* drawn;
  const float *drawn_frequency, *drawn_log_count, *extra_log_count;
  int64_t lists, draws;
  float shift;
  bool must_be_drawable;
  // Results:
  float* log_others;  // one value
  int64_t* negatives;
  float *negative_log_count, *target_log_count;
  bool* mask;  // (examples, width)

  HOST_DEVICE int64_t targets() const { return examples * slots; }
  HOST_DEVICE int64_t width() const { return targets() + draws; }

  HOST_DEVICE int64_t counted_targets(int64_t example) const {
    int64_t count = 0;
    for (int64_t j = 0; j < slots; ++j) count += target[example * slots + j] != ignore_index;
    return count;
  }
  HOST_DEVICE void set_log_others(int64_t counted_targets, int64_t counted_examples) const {
    *log_others = std::log(float(counted_targets) * (1 - 1 / float(counted_examples ? counted_examples : 1)));
  }

  // Whether entry j is a negative of the examples whose own target it is not.
  HOST_DEVICE bool is_negative(int64_t j) const {
    return j >= targets() || (target[j] != ignore_index && frequency[j] > -INFINITY);
  }

  HOST_DEVICE void fill(int64_t list, int64_t j) const {
    const int64_t entry = list * width() + j;
    if (j >= targets()) {
      const int64_t draw = list * draws + j - targets();
      negatives[entry] = drawn[draw];
      negative_log_count[entry] = log_add(drawn_frequency[draw] + *log_others, drawn_log_count[draw]) + shift;
      return;
    }
    const float from_extra = extra_log_count ? extra_log_count[j] : -INFINITY;
    if (must_be_drawable && frequency[j] == -INFINITY && from_extra == -INFINITY)
      LogProbRequest::refuse_target(target[j]);
    negatives[entry] = target[j] == ignore_index ? 0 : target[j];
    negative_log_count[entry] = log_add(frequency[j] + *log_others, from_extra) + shift;
    if (list == 0) target_log_count[j] = negative_log_count[entry];
  }

  HOST_DEVICE static float log_add(float a, float b) {
    const float high = a > b ? a : b, low = a > b ? b : a;
    return low == -INFINITY ? high : high + std::log1p(std::exp(low - high));
  }
};

void in_batch_candidates(const InBatch& batch);

}  // namespace torch_ops
