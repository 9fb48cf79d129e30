#include "common/embedding_bags.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

// Each bag gets 2**shift neighbouring lanes, which share its ids.
__global__ void locate_ids_kernel(ColumnIds ids, BagSums sums, int shift) {
  const int64_t bag = global_thread() >> shift, place = global_thread() - (bag << shift);
  if (bag >= sums.bags.count) return;
  const int64_t column = bag % ids.columns;
  ids.check_column(column, sums.table.rows);
  if (!ids.check_bag(sums.bags, bag)) return;
  ids.locate(bag, column, sums.bags.begin(bag) + place, sums.bags.end(bag), 1 << shift);
  if (ids.scales && place == 0) ids.set_scale(sums, bag);
}

}  // namespace

void embedding_bags(const ColumnIds& ids, const BagSums& sums) {
  if (sums.bags.count == 0) return;
  const int shift = bits_for(lanes_for(sums.bags.terms / sums.bags.count));
  launch(locate_ids_kernel, thread_each(sums.bags.count << shift), ids, sums, shift);
  sum_bags(sums);
}

}  // namespace torch_ops
