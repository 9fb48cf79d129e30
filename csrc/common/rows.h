// The row engine. A tree path and a list of negatives are both a few table rows per example, so all losses
// share three passes: dot each example with its rows, sum rows with weights (the input's gradient), and sum
// weighted examples by row (the table's gradient).
//
// Real buffers other than the table and its gradient are contiguous and hold Acc<T>. Row -1 means no row.
#pragma once

#include "common/runtime.h"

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
  const void* whole_scale = nullptr;   // one factor for both, or null for 1
  // Examples that share their sources, as the ids of one bag do: n reads sources[source_rows[n]].
  const int64_t* source_rows = nullptr;  // (examples,), or null. Sorting checks them.
  int64_t source_count = 0;
  bool ids_may_be_absent = true;
  // Neighbours with equal keys have equal ids, as examples with one target have one path. The CPU then sorts
  // only the terms of each run's first example.
  const int64_t* run_keys = nullptr;  // (examples,), or null

  static constexpr int kLongestRun = 32;
  bool continues_run(int64_t n) const {
    return run_keys && n < rows.examples && n % kLongestRun && run_keys[n] == run_keys[n - 1];
  }

  HOST_DEVICE int64_t count() const { return rows.examples * rows.width + whole_count; }
  HOST_DEVICE void check(int64_t id, int64_t table_rows) const {
    if (id != -1 || !ids_may_be_absent) check_id("ids", id, table_rows);
  }

  template <class A>
  struct Term {
    const A* source;
    A weight, bias;
  };
  // A term without a weight needs only its source, and going by that spares a lookup in the order of rows.
  HOST_DEVICE bool goes_by_source() const { return source_rows && !weights && !scales && !whole_count; }
  HOST_DEVICE int64_t name_of(int64_t n) const { return goes_by_source() ? source_rows[n] : n; }
  HOST_DEVICE int64_t names() const { return goes_by_source() ? source_count : rows.examples + whole_count; }

  // The term that goes by (n, j). Whole term k goes by (examples + k, 0).
  template <class A>
  HOST_DEVICE Term<A> term(int64_t n, int64_t j) const {
    if (goes_by_source()) return {static_cast<const A*>(sources) + n * features, 1, 1};
    if (const int64_t k = n - rows.examples; k >= 0) {
      const A scale = whole_scale ? *static_cast<const A*>(whole_scale) : A(1);
      return {static_cast<const A*>(whole_weight) + k * features, scale,
              scale * static_cast<const A*>(whole_bias)[k]};
    }
    A weight = weights ? static_cast<const A*>(weights)[n * rows.width + j] : A(1);
    if (scales) weight *= static_cast<const A*>(scales)[n];
    if (source_rows) n = source_rows[n];
    return {static_cast<const A*>(sources) + n * features, weight, weight};
  }
};

// Where the sums go. With `ids`, the i-th touched row goes to slot i, and any spare slots repeat the last
// row's id with zeros. Without, each row goes to its own slot, and the others are zeroed.
struct GradientRows {
  Dtype dtype;
  int64_t table_rows;
  void* weight;                 // (slots, features)
  void* bias;                   // (slots,), or null
  int64_t* ids;                 // (slots,), or null
  int64_t* bias_ids = nullptr;  // a second copy of them, or null
  int64_t slots = 0;

  HOST_DEVICE void name_slot(int64_t slot, int64_t row) const {
    ids[slot] = row;
    if (bias_ids) bias_ids[slot] = row;
  }
};

// How many bits it takes to tell `count` things apart.
inline int bits_for(int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

// The terms that have a row, in order of it. Each is a key with the bits (row, n, j).
struct SortedTerms {
  int64_t table_rows;
  bool is_sparse;
  int column_bits, term_bits;
  // Of the size that sorting_workspace() gives. If `is_sparse`, sorting leaves the number of touched rows
  // first.
  int64_t* workspace = nullptr;

  SortedTerms(const GradientTerms& terms, int64_t table_rows, bool is_sparse)
      : table_rows(table_rows),
        is_sparse(is_sparse),
        column_bits(bits_for(terms.rows.width)),
        term_bits(column_bits + bits_for(terms.names())) {
    if (term_bits + bits_for(table_rows) >= 64)
      raise_value_error("the batch is too large for a table of so many rows");
  }

  HOST_DEVICE uint64_t key(int64_t row, int64_t n, int64_t j) const {
    return uint64_t(row) << term_bits | uint64_t(n) << column_bits | j;
  }
  HOST_DEVICE int64_t row_of(uint64_t key) const { return key >> term_bits; }
  HOST_DEVICE int64_t name_of(uint64_t key) const {
    return (key & ((uint64_t(1) << term_bits) - 1)) >> column_bits;
  }
  HOST_DEVICE int64_t column_of(uint64_t key) const { return key & ((uint64_t(1) << column_bits) - 1); }
  template <class A>
  HOST_DEVICE GradientTerms::Term<A> term_of(const GradientTerms& terms, uint64_t key) const {
    return terms.term<A>(name_of(key), column_of(key));
  }
};

// In words of 8 bytes, for a result of `dtype`.
int64_t sorting_workspace(const GradientTerms& terms, Dtype dtype);
void sort_terms(const GradientTerms& terms, const SortedTerms& sorted);
void sum_terms(const GradientTerms& terms, const SortedTerms& sorted, GradientRows result);

// Two things that the CPU knows at once, and CUDA only by waiting for the device. There, the first gives -1,
// and the second `is_promised`.
int64_t touched_rows_if_known(const SortedTerms& sorted);
bool ascend_strictly(const int64_t* ids, int64_t count, int64_t table_rows, bool is_promised);

}  // namespace torch_ops
