#include "common/count_classes.h"

namespace torch_ops {

void count_classes(ClassCounts counts, CountedBatch batch) {
  const uint64_t step = *counts.steps + 1;
  // This pass only reads, so its cache misses overlap.
  for (int64_t i = 0; i < batch.size; ++i) {
    if (!batch.is_counted(i)) continue;
    check_id("target", batch.target[i], counts.classes);
    batch.scratch[i] = counts.count_at(batch.target[i], step);
  }
  *counts.steps = step;
  *counts.total = counts.decayed(*counts.total, 1);
  for (int64_t i = 0; i < batch.size; ++i) {
    if (!batch.is_counted(i)) continue;
    const int64_t id = batch.target[i];
    const bool is_first = counts.last_steps[id] != step;
    counts.counts[id] = (is_first ? batch.scratch[i] : counts.counts[id]) + ClassCounts::kOne;
    counts.last_steps[id] = step;
    *counts.total += ClassCounts::kOne;
  }
  for (int64_t i = 0; i < batch.size; ++i)
    batch.log_frequencies[i] = batch.is_counted(i) ? counts.log_frequency(batch.target[i]) : 0;
}

}  // namespace torch_ops
