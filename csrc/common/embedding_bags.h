// Bags of ids for categorical columns. Bag b belongs to column b % columns, whose ids count from the start of
// its own table. Locating turns them into rows of the joint table, which the row engine then sums.
#pragma once

#include "common/bag_sums.h"

namespace torch_ops {

[[noreturn]] void raise_bad_offsets(int64_t table_rows);
[[noreturn]] void raise_bad_length(int64_t length, int64_t end, int64_t terms, int64_t column);
[[noreturn]] void raise_id_outside_column(int64_t id, int64_t size, int64_t column);

// The message is put together on the host alone.
#ifdef __CUDA_ARCH__
#define TORCH_OPS_CHECK_BAGS(holds, raise, message) assert((holds) && "torch_ops: " message)
#else
#define TORCH_OPS_CHECK_BAGS(holds, raise, message) \
  if (!(holds)) [[unlikely]]                        \
  raise
#endif

struct ColumnIds {
  const int64_t* ids;      // (terms,)
  const int64_t* offsets;  // (columns + 1,)
  int64_t columns;
  // Results:
  int64_t* rows;    // (terms,)
  int64_t* owners;  // (terms,): each term's bag, or null
  void* scales;     // (bags,), Acc<T>: one over the number of ids that are not skipped, or null

  HOST_DEVICE void check_column(int64_t column, int64_t table_rows) const {
    const int64_t first = offsets[column], last = offsets[column + 1];
    TORCH_OPS_CHECK_BAGS(0 <= first && first <= last && last <= table_rows, raise_bad_offsets(table_rows),
                         "offsets must ascend within the table");
  }

  // False if the fault lies with an earlier bag, which reports it.
  HOST_DEVICE bool check_bag(const Bags& bags, int64_t bag) const {
    const int64_t begin = bags.begin(bag), end = bags.end(bag);
    if (begin < 0 || begin > bags.terms) return false;
    const bool fits = bag + 1 < bags.count ? end <= bags.terms : end == bags.terms;
    TORCH_OPS_CHECK_BAGS(
        begin <= end && fits,
        raise_bad_length(int64_t(uint64_t(end) - uint64_t(begin)), end, bags.terms, bag % columns),
        "lengths must not be negative, and must add up to the number of ids");
    return true;
  }

  // Every `step`-th of a checked bag's terms from `begin` on.
  HOST_DEVICE void locate(int64_t bag, int64_t column, int64_t begin, int64_t end, int step) const {
    const int64_t start = offsets[column], size = offsets[column + 1] - start;
    for (int64_t term = begin; term < end; term += step) {
      const int64_t id = ids[term];
      TORCH_OPS_CHECK_BAGS(uint64_t(id) + 1 <= uint64_t(size), raise_id_outside_column(id, size, column),
                           "an id is outside its column's table");
      rows[term] = id < 0 ? -1 : start + id;
      if (owners) owners[term] = bag;
    }
  }

  HOST_DEVICE void set_scale(const BagSums& sums, int64_t bag) const {
    int64_t present = 0;
    for (int64_t term = sums.bags.begin(bag); term < sums.bags.end(bag); ++term) present += ids[term] >= 0;
    if (sums.table.dtype == Dtype::float64) {
      static_cast<double*>(scales)[bag] = 1 / double(present ? present : 1);
    } else {
      static_cast<float*>(scales)[bag] = 1 / float(present ? present : 1);
    }
  }
};

#undef TORCH_OPS_CHECK_BAGS

// Checks and locates the ids, and sums the bags. `sums` reads the rows and scales of `ids`.
void embedding_bags(const ColumnIds& ids, const BagSums& sums);

}  // namespace torch_ops
