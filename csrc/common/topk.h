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

// A float32 table as bytes, for a bound on its logits. See torch_ops/ops/topk_index.py.
constexpr int64_t kCodePanel = 64;
struct TableCodes {
  const int32_t* codes;    // (panels, words, kCodePanel): four neighbouring features of one row each
  int64_t words;           // ceil(features / 4)
  const BFloat16* bounds;  // (3, panels * kCodePanel)
  const float *centre, *column_scales;
};
// Without wide vectors, bytes are multiplied more slowly than floats, and gain only where memory is the
// limit.
bool codes_are_faster(int64_t examples);

// `log_sums` (examples,), if not null, gets the log-sum-exp of all logits, the excluded ones included. Or
// `codes` may be given, for float32 logits without scales, a cap or unit rows.
void topk_logits(const Logits& logits, int64_t k, void* values, int64_t* classes, void* log_sums,
                 const TableCodes* codes = nullptr);

}  // namespace torch_ops
