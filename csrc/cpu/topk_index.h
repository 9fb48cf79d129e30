// What the two searches for a table's best classes share.
#pragma once

#include "cpu/tile_logits.h"

#include "cpu/best_classes.h"

namespace torch_ops {

// Offers a row's logits, whose j-th is that of class_of(j).
template <class A, class ClassOf>
SIMD_INLINE void offer_row(const LogitRow<A>& row, BestClasses<A>& best, ClassOf class_of) {
  if (row.peak <= best.floor()) return;
  if (row.peak != row.peak) return best.offer(row.peak, -1);
  row.for_each_vector([&](int64_t j, simd::Vec<A> logits) SIMD_LAMBDA {
    simd::for_each_lane(logits > best.floor(),
                        [&](int lane) { best.offer(row.values[j + lane], class_of(j + lane)); });
  });
}

template <class A>
SIMD_INLINE void offer_row(const LogitRow<A>& row, BestClasses<A>& best) {
  offer_row(row, best, [&](int64_t j) { return row.first + j; });
}

// Offers best[i] all of the part's classes that could be among the i-th example's best.
void search_codes(const Logits& logits, const TableCodes& codes, const Part& part, BestClasses<float>* best);

}  // namespace torch_ops
