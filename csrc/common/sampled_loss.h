// NCE and sampled softmax. Negative sampling is NCE without the log counts.
#pragma once

#include "common/losses.h"
#include "common/runtime.h"

namespace torch_ops {

struct SampledBatch {
  int64_t examples, targets, negatives;               // N, T, K
  const int64_t *target_ids, *negative_ids;           // (N, T); (K,) if shared, else (N, K)
  const void *target_log_count, *negative_log_count;  // shaped like their ids, or null
  const uint8_t* mask;                                // (N, K), or null
  int64_t ignore_index;
  bool is_shared, is_softmax, removes_hits;

  HOST_DEVICE bool is_ignored(int64_t n) const {
    for (int64_t t = 0; t < targets; ++t) {
      if (target_ids[n * targets + t] != ignore_index) return false;
    }
    return true;
  }

  HOST_DEVICE int64_t negative_position(int64_t n, int64_t k) const {
    return is_shared ? k : n * negatives + k;
  }

  HOST_DEVICE bool keeps(int64_t n, int64_t k) const {
    if (mask && !mask[n * negatives + k]) return false;
    const int64_t id = negative_ids[negative_position(n, k)];
    for (int64_t t = 0; removes_hits && t < targets; ++t) {
      if (id == target_ids[n * targets + t] && id != ignore_index) return false;
    }
    return true;
  }

  // An example's own rows are its targets and then its unshared negatives.
  HOST_DEVICE int64_t own_width() const { return targets + (is_shared ? 0 : negatives); }

  // The j-th of them, or -1 if the loss does not use it. Ids that are not used are not checked.
  HOST_DEVICE int64_t own_row(int64_t n, int64_t j, int64_t table_rows) const {
    const bool is_target = j < targets;
    const int64_t id = is_target ? target_ids[n * targets + j] : negative_ids[n * negatives + j - targets];
    if (is_target ? id == ignore_index : !keeps(n, j - targets)) return -1;
    check_id(is_target ? "target" : "negatives", id, table_rows);
    return id;
  }

  template <class A>
  HOST_DEVICE A own_correction(int64_t n, int64_t j) const {
    return j < targets ? correction<A>(target_log_count, n * targets + j)
                       : correction<A>(negative_log_count, n * negatives + j - targets);
  }

  template <class A>
  HOST_DEVICE static A correction(const void* log_counts, int64_t position) {
    const A log_count = log_counts ? static_cast<const A*>(log_counts)[position] : A(0);
    return log_count == -INFINITY ? A(0) : log_count;
  }
};

// Sampled softmax from peak = the largest corrected logit, and rest = sum(exp(logit - peak)) - 1. Keeping
// that 1 apart preserves the relative accuracy of a tiny loss and of its gradient.
template <class A>
struct SoftmaxSums {
  A rest, targets;

  // `gap` is the sum over the targets of peak - logit, and `power` is exp(logit - peak).
  HOST_DEVICE A loss(A gap) const { return std::log1p(rest) + gap / targets; }
  HOST_DEVICE A negative_factor() const { return 1 / (1 + rest); }
  HOST_DEVICE A target_slope(A power) const {
    return ((power - 1 / targets) - rest / targets) * negative_factor();
  }
};

// The shared negatives as a small matrix, for the products that the binding runs.
struct SharedNegatives {
  int64_t* ids;  // (K,), and -1 for one that no example uses
  void* rows;    // (K, D), zero for those
  void* shifts;  // (K,): bias - log count
  void* logits;  // (N, K): input . rows going into sampled_loss, and slopes coming out
};

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared);

// `out` covers each example's own rows: the part of the direction that is due to shared ones is left out.
void sampled_loss(Table table, SampledBatch batch, const void* input, SharedNegatives shared,
                  LossOutputs out);

}  // namespace torch_ops
