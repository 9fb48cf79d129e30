// The best classes of a table or a tree, on the CPU.
#pragma once

#include "common/logits.h"
#include "common/tree.h"

namespace torch_ops {

struct TopRequest {
  int64_t examples, k;
  const int64_t* exclude;  // (rows, excluded) with this row stride; each row sorted, and -1 for none
  int64_t excluded, exclude_stride;
  void* values;      // (examples, k), best first. -inf where the classes ran out, and NaN for a NaN input.
  int64_t* classes;  // (examples, k), -1 in both those cases
  const int64_t* exclude_rows = nullptr;  // (examples,): each one's row. Null if that is its own number.
};

// The values are log-probabilities. A node's bounds those of all classes below it, so the search is exact
// although it skips each subtree that lies under the k-th best class so far. Where too little can be skipped,
// it sets gave_up[n], and leaves that example's results undefined.
void tree_topk(Table table, TreeDescent tree, const void* input, TopRequest request, bool* gave_up);

// `log_sums` (examples,), if not null, gets the log-sum-exp of all logits, the excluded ones included.
void topk_logits(const Logits& logits, int64_t k, void* values, int64_t* classes, void* log_sums);

}  // namespace torch_ops
