#include "common/embedding_bags.h"

#include "cpu/bag_sums.h"

namespace torch_ops {
namespace {

constexpr int64_t kTermsAtOnce = 4096;  // Their rows are still in cache when they are summed.

// The arguments are copies, which stay in registers while the loop writes.
void locate_range(const ColumnIds ids, const Bags bags, int64_t begin, int64_t end) {
  int64_t column = begin % ids.columns;
  const auto for_each_bag = [&](auto locate) {
    for (int64_t bag = begin; bag < end; ++bag) {
      locate(bag);
      if (++column == ids.columns) column = 0;
    }
  };
  if (!bags.ends) return for_each_bag([&](int64_t bag) { ids.locate(bag, column, bag, bag + 1, 1); });
  for_each_bag([&](int64_t bag) { ids.locate(bag, column, bags.begin(bag), bags.end(bag), 1); });
}

}  // namespace

void embedding_bags(const ColumnIds& ids, const BagSums& sums) {
  const Bags bags = sums.bags;
  for (int64_t column = 0; column < ids.columns; ++column) ids.check_column(column, sums.table.rows);
  for (int64_t bag = 0; bags.ends && bag < bags.count; ++bag) ids.check_bag(bags, bag);
  const int64_t step = ceil_div(kTermsAtOnce, 1 + bags.terms / std::max<int64_t>(bags.count, 1));
  parallel_for(bags.count, bag_grain(sums), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += step) {
      const int64_t last = std::min(first + step, end);
      locate_range(ids, bags, first, last);
      for (int64_t bag = first; ids.scales && bag < last; ++bag) ids.set_scale(sums, bag);
      sum_bag_range(sums, first, last);
    }
  });
}

}  // namespace torch_ops
