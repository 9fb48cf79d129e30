// Passes over a whole table. All but all_logits never hold N x V values. CPU only.
#pragma once

#include "common/tree.h"

namespace torch_ops {

struct TopRequest {
  int64_t examples, k;
  const int64_t* exclude;  // (examples, excluded) with this row stride; each row sorted, and -1 for none
  int64_t excluded, exclude_stride;
  void* values;      // (examples, k), best first. -inf where the classes ran out, and NaN for a NaN input.
  int64_t* classes;  // (examples, k), -1 in both those cases
};

// The values are log-probabilities.
void tree_topk(Table table, TreeDescent tree, const void* input, TopRequest request);

// The values are logits, with `shifts` (classes,) in place of the table's bias if not null. `log_sums`
// (examples,), if not null, gets the log-sum-exp of each example's logits, of which that of class skipped[n]
// is left out if `skipped` is not null.
void scan_logits(Table table, const void* shifts, const void* input, TopRequest request,
                 const int64_t* skipped, void* log_sums);

// All (examples, rows) logits, with `stride` between the examples, and `shifts` as above.
void all_logits(Table table, const void* shifts, const void* input, int64_t examples, void* out,
                int64_t stride);

struct LogSumGradients {
  int64_t examples;
  const int64_t* skipped;       // (examples,)
  const void *log_sums, *grad;  // (examples,): scan_logits' results, and the gradient in them
  void* input;                  // (examples, features)
  void *weight, *bias;          // (classes, features) and (classes,). A null `bias` means neither is needed.
};

// The backward pass of scan_logits' log-sum-exps, which makes the logits again.
void log_sum_backward(Table table, const void* shifts, const void* input, LogSumGradients gradients);

}  // namespace torch_ops
