#include "cpu/running_total.h"

#include "cpu/topk_index.h"

namespace torch_ops {

void topk_logits(const Logits& logits, int64_t k, void* values, int64_t* classes, void* log_sums,
                 const TableCodes* codes) {
  const TopRequest request{.examples = logits.examples,
                           .k = k,
                           .exclude = logits.exclude,
                           .excluded = logits.excluded,
                           .exclude_stride = logits.excluded,
                           .values = values,
                           .classes = classes,
                           .exclude_rows = logits.exclude_rows};
  gemm::dispatch_operands(logits.operands, [&]<class P>() {
    using A = Acc<P>;
    const Schedule schedule(logits, 256 + 32 * std::min(k, logits.classes));
    std::vector<BestClasses<A>> best(schedule.states());
    std::vector<RunningTotal<A>> totals(schedule.states());
    const auto scan = [&](const Part& part) {
      for (int64_t i = 0; i < part.examples; ++i) {
        best[part.slot + i].start(request, part.first_example + i);
        totals[part.slot + i] = {};
      }
      if constexpr (std::is_same_v<P, float>) {
        if (codes && codes_are_faster(logits.examples))
          return search_codes(logits, *codes, part, &best[part.slot]);
      }
      Tiles<P>(logits).for_each_row(part, [&](int64_t i, const LogitRow<A>& row) {
        offer_row(row, best[part.slot + i]);
        if (log_sums) totals[part.slot + i].add_powers(row);
      });
    };
    const auto merge = [&](const Part& part) {
      for (int64_t slot = part.slot; slot < part.slot + part.examples; ++slot) {
        for (int64_t other = slot + schedule.wave(); other < schedule.states(); other += schedule.wave()) {
          best[slot].merge(best[other]);
          totals[slot].merge(totals[other], {.log_sum = true});
        }
        best[slot].finish();
        if (log_sums)
          static_cast<A*>(log_sums)[part.first_example + slot - part.slot] = totals[slot].log_sum();
      }
    };
    schedule.run(scan, 256 * (std::min(k, logits.classes) + 1), merge);
  });
}

}  // namespace torch_ops
