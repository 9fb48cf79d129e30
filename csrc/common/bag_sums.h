// The row engine's gather: weighted sums of a few rows of a table, in the table's own type. It serves the
// embeddings of bags and of buckets. The table's rows must be contiguous, and its bias is not read.
#pragma once

#include "common/rows.h"

namespace torch_ops {

// Bag b has the terms from begin(b) to end(b).
struct Bags {
  int64_t count, terms;
  const int64_t* ends;  // (count,), or null if each has `width` terms
  int64_t width;

  HOST_DEVICE int64_t end(int64_t bag) const { return ends ? ends[bag] : (bag + 1) * width; }
  HOST_DEVICE int64_t begin(int64_t bag) const { return bag ? end(bag - 1) : 0; }
};

// output[b] = scales[b] * the sum over its terms of weights[m] * table[rows[m]]. Factors are Acc<T>.
struct BagSums {
  Table table;
  Bags bags;
  const int64_t* rows;  // (terms,): in range, or -1 for none
  const void* weights;  // (terms,), or null for ones
  const void* scales;   // (count,), or null for ones
  void* output;         // (count, features)
};

void sum_bags(const BagSums& sums);

}  // namespace torch_ops
