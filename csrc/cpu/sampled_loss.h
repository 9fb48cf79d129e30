// The sampled losses on one thread, for sampled_loss.cpp and shared_negatives.cpp.
#pragma once

#include "vectors/gemm.h"

#include "common/sampled_loss.h"

namespace torch_ops {

inline const char* row_bytes(const Table& table, int64_t id) {
  return static_cast<const char*>(table.weight) + id * table.row_stride * gemm::size_of(table.dtype);
}

// The start of a row is enough, since the hardware follows a long one.
SIMD_INLINE void prefetch_row(const Table& table, int64_t id) {
  const int64_t size = gemm::size_of(table.dtype), bytes = std::min<int64_t>(table.features * size, 512);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row_bytes(table, id) + at);
  if (table.bias) __builtin_prefetch(static_cast<const char*>(table.bias) + id * table.bias_stride * size);
}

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
