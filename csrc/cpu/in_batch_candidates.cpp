#include "common/in_batch_candidates.h"

#include <cstring>
#include <memory>

#include "cpu/parallel.h"

namespace torch_ops {

void in_batch_candidates(const InBatch& batch) {
  int64_t targets = 0, examples = 0;
  for (int64_t n = 0; n < batch.examples; ++n) {
    const int64_t count = batch.counted_targets(n);
    targets += count;
    examples += count > 0;
  }
  batch.set_log_others(targets, examples);

  const int64_t width = batch.width();
  if (width == 0) return;
  parallel_for(batch.lists, grain_for(32 * width), [&](int64_t begin, int64_t end) {
    for (int64_t list = begin; list < end; ++list) {
      for (int64_t j = 0; j < width; ++j) batch.fill(list, j);
    }
  });

  const std::unique_ptr<bool[]> is_negative(new bool[width]);
  for (int64_t j = 0; j < width; ++j) is_negative[j] = batch.is_negative(j);
  parallel_for(batch.examples, grain_for(width / 16), [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      std::memcpy(batch.mask + n * width, is_negative.get(), width);
      std::memset(batch.mask + n * (width + batch.slots), 0, batch.slots);
    }
  });
}

}  // namespace torch_ops
