// The sampled losses on one thread, for sampled_loss.cpp and shared_negatives.cpp.
#pragma once

#include "vectors/gemm.h"

#include "common/sampled_loss.h"

namespace torch_ops {

// Some examples' products with their shared negatives. The loss overwrites them as SharedNegatives says.
struct SharedLogitRows {
  Dtype operand_dtype;
  void* logits;
  int64_t first, stride;  // example n's begin at logits[(n - first) * stride]
  const void* biases;
  int64_t bias_stride;  // from group to group
};

// sampled_loss for examples [begin, end).
void sampled_loss_of_range(const Table& table, const SampledBatch& batch, Objective objective,
                           const void* input, SharedLogitRows shared, LossOutputs out, int64_t begin,
                           int64_t end);

}  // namespace torch_ops
