// The row engine. A tree path and a list of negatives are both a few table rows per example, so all losses
// share three passes: dot each example with its rows, sum rows with weights (the input's gradient), and sum
// weighted examples by row (the table's gradient).
//
// Real buffers other than the table and its gradient are contiguous and hold Acc<T>. Row -1 means no row.
#pragma once

#include <memory>
#include <vector>

#include "common/scalar.h"

namespace torch_ops {

struct Table {
  Dtype dtype;
  const void* weight;  // (rows, features), with any strides
  const void* bias;    // (rows,), or null
  int64_t rows, features, row_stride, column_stride, bias_stride;

  template <class T>
  HOST_DEVICE const T* row(int64_t id) const {
    return static_cast<const T*>(weight) + id * row_stride;
  }
  template <class T>
  HOST_DEVICE Acc<T> bias_of(int64_t id) const {
    return bias ? Acc<T>(static_cast<const T*>(bias)[id * bias_stride]) : Acc<T>(0);
  }
};

struct RowIds {
  const int64_t* ids;  // (examples, width)
  int64_t examples, width;
};

// logits[n, j] = input[n] . weight[ids[n, j]] + bias[ids[n, j]], or 0 for no row.
void row_logits(Table table, RowIds rows, bool may_be_absent, const void* input, void* logits);

// sums[n] = sum_j weights[n, j] * weight[ids[n, j]]
void weighted_row_sums(Table table, RowIds rows, const void* weights, void* sums);

// The terms of a table's gradient. Term (n, j) adds c * sources[n] to row ids[n, j] of the weight, and c to
// that of the bias, where c = weights[n, j] * scales[n]. Whole term k adds ready-made rows instead.
struct GradientTerms {
  RowIds rows;
  const void* weights;  // (examples, width), or null for ones
  const void* scales;   // (examples,), or null for ones
  const void* sources;  // (examples, features)
  int64_t features;
  int64_t whole_count = 0;
  const int64_t* whole_ids = nullptr;  // (whole_count,)
  const void* whole_weight = nullptr;  // (whole_count, features)
  const void* whole_bias = nullptr;    // (whole_count,)
  const void* whole_scale = nullptr;   // one factor for all of whole_weight, or null for 1

  template <class A>
  struct Term {
    const A* source;
    A weight, bias;
  };
  // Whole term k goes by the name (examples + k, 0).
  template <class A>
  HOST_DEVICE Term<A> term(int64_t n, int64_t j) const {
    if (const int64_t k = n - rows.examples; k >= 0) {
      const A scale = whole_scale ? *static_cast<const A*>(whole_scale) : A(1);
      return {static_cast<const A*>(whole_weight) + k * features, scale,
              static_cast<const A*>(whole_bias)[k]};
    }
    A weight = weights ? static_cast<const A*>(weights)[n * rows.width + j] : A(1);
    if (scales) weight *= static_cast<const A*>(scales)[n];
    return {static_cast<const A*>(sources) + n * features, weight, weight};
  }
};

// Where the sums go. With `ids`, the i-th touched row goes to slot i; without, each row to its own slot.
struct GradientRows {
  Dtype dtype;
  int64_t table_rows;
  void* weight;                 // (slots, features)
  void* bias;                   // (slots,), or null
  int64_t* ids;                 // (slots,), or null
  int64_t* bias_ids = nullptr;  // a second copy of them, or null

  HOST_DEVICE void name_slot(int64_t slot, int64_t row) const {
    ids[slot] = row;
    if (bias_ids) bias_ids[slot] = row;
  }
};

// On the CPU: the terms in order of row, each as the bits (row, n, j).
struct SortedTerms {
  std::unique_ptr<uint64_t[]> keys;
  std::vector<int64_t> starts;  // where each touched row begins in `keys`, and where the last one ends
  int column_bits, term_bits;
};
SortedTerms sort_terms(const GradientTerms& terms, int64_t table_rows);
// A dense result is zeroed too.
void sum_terms(const GradientTerms& terms, const SortedTerms& sorted, GradientRows result);

// On CUDA, where ATen sorts. Terms are numbered n * width + j, with the whole terms after them.
constexpr int kTermsPerWarp = 32;
struct DeviceSortedTerms {
  const int64_t *ids, *terms;  // (count,)
  const int64_t* ranks;        // (count,): touched rows up to and including this one. Null if dense.
  int64_t count;
  void* scratch;  // (ceil(count / kTermsPerWarp), 2, features + 1)
};
// A dense result must be zero beforehand.
void sum_terms(const GradientTerms& terms, DeviceSortedTerms sorted, GradientRows result);

}  // namespace torch_ops
