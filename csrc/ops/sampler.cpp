#include "common/sampler.h"

#include "ops/binding.h"

namespace torch_ops {

void LogProbRequest::raise_never_drawn(int64_t id) {
  C10_THROW_ERROR(ValueError, c10::str("target holds class ", id,
                                       ", which the sampler never draws, so it cannot be "
                                       "learnt. Add 1 to the counts, or ignore that target (ignore_index)."));
}

namespace {

struct SamplerTensors {
  Tensor table;
  SamplerTable sampler;

  SamplerTensors(const Tensor& given, int64_t distribution, int64_t classes, const Tensor& on_device_of) {
    TORCH_CHECK_VALUE(distribution >= 0 && distribution <= 2, "unknown distribution ", distribution);
    TORCH_CHECK_VALUE(classes >= 1, "num_classes must be at least 1, got ", classes);
    const int64_t rows =
        Distribution(distribution) == Distribution::unigram ? classes : (classes - 1) / kClassesPerBlock + 1;
    table = checked_contiguous("table", given, at::kLong, {rows, 2}, on_device_of);
    sampler = {Distribution(distribution), classes, rows, read_pointer<int64_t>(table)};
  }
};

Tensor draw_classes_op(const Tensor& seed, const Tensor& table, int64_t distribution, int64_t classes,
                       at::IntArrayRef shape) {
  const CallScope scope(seed);
  check_tensor("seed", seed, at::kLong, {}, seed);
  const SamplerTensors checked(table, distribution, classes, seed);
  Tensor ids = allocate(shape, at::kLong, seed);
  draw_classes(checked.sampler, read_pointer<int64_t>(seed), ids.numel(), write_pointer<int64_t>(ids));
  return ids;
}

Tensor class_log_probs_op(const Tensor& ids, const Tensor& table, int64_t distribution, int64_t classes,
                          double offset, std::optional<int64_t> ignore_index, bool must_be_drawable) {
  const CallScope scope(ids);
  const SamplerTensors checked(table, distribution, classes, ids);
  const Tensor flat = checked_contiguous("ids", ids, at::kLong, ids.sizes(), ids);
  Tensor results = allocate(ids.sizes(), at::kFloat, ids);
  class_log_probs(checked.sampler,
                  {read_pointer<int64_t>(flat), write_pointer<float>(results), ids.numel(), offset,
                   ignore_index.has_value(), ignore_index.value_or(0), must_be_drawable});
  return results;
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_draw_classes", &draw_classes_op);
  m.impl("_class_log_probs", &class_log_probs_op);
}

}  // namespace torch_ops
