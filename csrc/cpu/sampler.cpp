#include "common/sampler.h"

#include "cpu/parallel.h"

namespace torch_ops {

void draw_classes(SamplerTable sampler, const int64_t* seed, int64_t count, int64_t* ids) {
  parallel_for(count, grain_for(32), [&](int64_t begin, int64_t end) {
    const SamplerTable table = sampler;  // A copy, which the stores to `ids` cannot alias.
    const auto scales = table.scales();
    const uint64_t key = *seed;
    for (int64_t i = begin; i < end; ++i) ids[i] = table.draw(scales, key, i);
  });
}

void class_log_probs(SamplerTable sampler, LogProbRequest request) {
  parallel_for(request.count, grain_for(32), [&](int64_t begin, int64_t end) {
    const auto scales = sampler.scales();
    for (int64_t i = begin; i < end; ++i) request.answer(sampler, scales, i);
  });
}

}  // namespace torch_ops
