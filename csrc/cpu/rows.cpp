#include "cpu/rows.h"

namespace torch_ops {

void row_logits(Table table, RowIds rows, bool may_be_absent, const void* input, void* logits) {
  dispatch(table.dtype, [&]<class T>() {
    parallel_for(rows.examples, row_grain(table, rows.width), [&](int64_t begin, int64_t end) {
      RowList<T> list(table, rows.width);
      for (int64_t n = begin; n < end; ++n) {
        const int64_t* ids = rows.ids + n * rows.width;
        list.clear();
        for (int64_t j = 0; j < rows.width; ++j) {
          if (n + 1 < end) list.prefetch(ids[rows.width + j]);
          if (may_be_absent && ids[j] == -1) continue;
          check_id("ids", ids[j], table.rows);
          list.push(ids[j]);
        }
        list.score(static_cast<const Acc<T>*>(input) + n * table.features);
        Acc<T>* out = static_cast<Acc<T>*>(logits) + n * rows.width;
        for (int64_t j = 0, i = 0; j < rows.width; ++j) out[j] = ids[j] < 0 ? 0 : list.values()[i++];
      }
    });
  });
}

void weighted_row_sums(Table table, RowIds rows, const void* weights, void* sums) {
  dispatch(table.dtype, [&]<class T>() {
    parallel_for(rows.examples, row_grain(table, rows.width), [&](int64_t begin, int64_t end) {
      RowList<T> list(table, rows.width);
      for (int64_t n = begin; n < end; ++n) {
        list.clear();
        for (int64_t at = n * rows.width; at < (n + 1) * rows.width; ++at) {
          if (n + 1 < end) list.prefetch(rows.ids[at + rows.width]);
          if (rows.ids[at] == -1) continue;
          check_id("ids", rows.ids[at], table.rows);
          list.values()[list.size()] = static_cast<const Acc<T>*>(weights)[at];
          list.push(rows.ids[at]);
        }
        list.combine(static_cast<Acc<T>*>(sums) + n * table.features);
      }
    });
  });
}

}  // namespace torch_ops
