#include "common/sampler.h"

#include "cpu/parallel.h"

namespace torch_ops {

void draw_classes(SamplerTable sampler, DrawRequest request) {
  parallel_for(request.count, grain_for(32), [&](int64_t begin, int64_t end) {
    const SamplerTable table = sampler;  // Copies, which the stores to `ids` cannot alias.
    const auto [seed, count, ids, log_counts, offset] = request;
    const auto scales = table.scales();
    const uint64_t key = *seed;
    // Each step is taken for a run of draws, so that their cache misses in an alias table overlap.
    const auto keep = [&](int64_t* place, int64_t id) {
      *place = id;
      if (table.distribution == Distribution::unigram) __builtin_prefetch(table.table + 2 * id);
    };
    for (int64_t first = begin; first < end; first += 128) {
      const int64_t last = std::min(first + 128, end);
      for (int64_t i = first; i < last; ++i) keep(ids + i, table.propose(scales, key, i));
      for (int64_t i = first; i < last; ++i) keep(ids + i, table.settle(ids[i], key, i));
      for (int64_t i = first; log_counts && i < last; ++i)
        log_counts[i] = table.log_prob(scales, ids[i]) + offset;
    }
  });
}

void class_log_probs(SamplerTable sampler, LogProbRequest request) {
  parallel_for(request.count, grain_for(32), [&](int64_t begin, int64_t end) {
    const auto scales = sampler.scales();
    for (int64_t i = begin; i < end; ++i) request.answer(sampler, scales, i);
  });
}

}  // namespace torch_ops
