// The engine of the sampled losses, which scores each example's targets and negatives. Negatives that a run
// of examples shares are scored by matrix products. The losses themselves are in objectives.h.
#pragma once

#include "common/broadcast.h"
#include "common/objectives.h"
#include "common/runtime.h"

namespace torch_ops {

struct SampledBatch {
  int64_t examples, targets, negatives;                  // N, T, K
  const int64_t* target_ids;                             // (N, T)
  const void* target_log_count;                          // (N, T), or null
  BroadcastRows negative_ids, negative_log_count, mask;  // K wide; the last two may be absent
  int64_t ignore_index;
  bool counts_unlabelled;  // whether an example counts even if it has no target
  int64_t groups;          // G equal runs of examples that share their negatives, or 0 if each has its own

  HOST_DEVICE int64_t group_size() const { return examples / groups; }
  // An example's own rows are its targets and then its unshared negatives.
  HOST_DEVICE int64_t own_width() const { return targets + (groups ? 0 : negatives); }

  HOST_DEVICE bool is_counted(int64_t n) const {
    for (int64_t t = 0; t < targets; ++t) {
      if (target_ids[n * targets + t] != ignore_index) return true;
    }
    return counts_unlabelled;
  }

  // -1 for padding.
  HOST_DEVICE int64_t target_row(int64_t n, int64_t t, int64_t table_rows) const {
    const int64_t id = target_ids[n * targets + t];
    if (id == ignore_index) return -1;
    check_id("target", id, table_rows);
    return id;
  }

  template <class A>
  HOST_DEVICE const A* target_log_counts(int64_t n) const {
    return target_log_count ? static_cast<const A*>(target_log_count) + n * targets : nullptr;
  }
};

// The shared negatives as small matrices, for the products that the binding runs. Ids that no example uses
// are not checked.
struct SharedNegatives {
  Dtype operand_dtype;  // of the products: a half type, or the accumulator
  int64_t* ids;         // (G, K), and -1 for one that no example uses
  void* rows;           // (G, K, D) operands, zero for those
  void* biases;         // (G, K)
  // (N, K): input . rows. The loss leaves their gradients as operands, each example's where its logits began.
  void* logits;

  HOST_DEVICE bool are_halves() const {
    return operand_dtype == Dtype::bfloat16 || operand_dtype == Dtype::float16;
  }
};

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared);

// `out` covers each example's own rows: what shared ones add to the input's gradient is left out.
void sampled_loss(Table table, SampledBatch batch, Objective objective, const void* input,
                  SharedNegatives shared, LossOutputs out);

// sums[g, k] = the sum of scales[n] * grad_logits[n, k] over group g, for those that sampled_loss has left.
void sum_bias_gradients(Dtype operand_dtype, int64_t groups, int64_t group_size, int64_t negatives,
                        const void* grad_logits, const void* scales, void* sums);

// The gradients of the reduced loss in the shared negatives' rows and biases. Null if they are not needed.
struct SharedGradients {
  void* rows;    // (G, K, D)
  void* biases;  // (G, K); not null if `rows` is not
};

struct FusedCall {
  Dtype operand_dtype;
  Reduction reduction;
  const void* sample_weight;  // (N,), or null
  int64_t* shared_ids;        // as in SharedNegatives
  SharedGradients gradients;
};

// The functions above and all three products at once, by blocks of examples whose logits stay in cache. `out`
// then covers the shared negatives too. Does nothing, and returns false, if the separate steps are faster.
bool try_fused_sampled_loss(Table table, SampledBatch batch, Objective objective, const void* input,
                            FusedCall call, LossOutputs out);

}  // namespace torch_ops
