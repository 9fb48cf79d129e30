#include "common/sampler.h"

#include "ops/binding.h"

namespace torch_ops {

void LogProbRequest::raise_never_drawn(int64_t id) {
  C10_THROW_ERROR(ValueError, c10::str("target holds class ", id,
                                       ", which the sampler never draws, so it cannot be "
                                       "learnt. Add 1 to the counts, or ignore that target (ignore_index)."));
}

namespace {

// A checked table, and the two things that it can be asked.
class CheckedSampler {
 public:
  CheckedSampler(const Tensor& table, std::string_view distribution, int64_t classes,
                 const Tensor& on_device_of) {
    const auto kind = choice<Distribution>("distribution", distribution,
                                           {{"uniform", Distribution::uniform},
                                            {"log_uniform", Distribution::log_uniform},
                                            {"unigram", Distribution::unigram}});
    TORCH_CHECK_VALUE(classes >= 1, "num_classes must be at least 1, got ", classes);
    const int64_t rows = kind == Distribution::unigram ? classes : (classes - 1) / kClassesPerBlock + 1;
    table_ = checked_contiguous("table", table, at::kLong, {rows, 2}, on_device_of);
    sampler_ = {kind, classes, rows, read_pointer<int64_t>(table_)};
  }

  // The ids, and with an `offset` their log q + offset.
  std::pair<Tensor, Tensor> draw(const Tensor& seed, at::IntArrayRef shape,
                                 std::optional<double> offset) const {
    check_tensor("seed", seed, at::kLong, {}, table_);
    const Tensor ids = allocate(shape, at::kLong, seed);
    const Tensor log_counts = allocate(offset ? shape : at::IntArrayRef{0}, at::kFloat, seed);
    draw_classes(sampler_, {read_pointer<int64_t>(seed), ids.numel(), write_pointer<int64_t>(ids),
                            offset ? write_pointer<float>(log_counts) : nullptr, offset.value_or(0)});
    return {ids, log_counts};
  }

  Tensor log_probs(const Tensor& ids, double offset, std::optional<int64_t> ignore_index,
                   bool must_be_drawable) const {
    const Tensor flat = checked_contiguous("ids", ids, at::kLong, ids.sizes(), table_);
    Tensor results = allocate(ids.sizes(), at::kFloat, ids);
    class_log_probs(sampler_, {read_pointer<int64_t>(flat), write_pointer<float>(results), ids.numel(),
                               offset, ignore_index.has_value(), ignore_index.value_or(0), must_be_drawable});
    return results;
  }

 private:
  Tensor table_;
  SamplerTable sampler_;
};

Tensor draw_classes_op(const Tensor& seed, const Tensor& table, std::string_view distribution,
                       int64_t classes, at::IntArrayRef shape) {
  const CallScope scope(seed);
  return CheckedSampler(table, distribution, classes, seed).draw(seed, shape, std::nullopt).first;
}

Tensor class_log_probs_op(const Tensor& ids, const Tensor& table, std::string_view distribution,
                          int64_t classes, double offset, std::optional<int64_t> ignore_index,
                          bool must_be_drawable) {
  const CallScope scope(ids);
  return CheckedSampler(table, distribution, classes, ids)
      .log_probs(ids, offset, ignore_index, must_be_drawable);
}

std::tuple<Tensor, Tensor, Tensor> draw_candidates_op(const Tensor& seed, const Tensor& target,
                                                      const Tensor& table, std::string_view distribution,
                                                      int64_t classes, at::IntArrayRef shape, double offset,
                                                      int64_t ignore_index, bool must_be_drawable,
                                                      bool needs_log_counts) {
  const CallScope scope(seed);
  const CheckedSampler sampler(table, distribution, classes, seed);
  const Tensor target_counts = sampler.log_probs(target, offset, ignore_index, must_be_drawable);
  const auto [ids, counts] =
      sampler.draw(seed, shape, needs_log_counts ? std::optional(offset) : std::nullopt);
  return {ids, counts, target_counts};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_draw_classes", &draw_classes_op);
  m.impl("_class_log_probs", &class_log_probs_op);
  m.impl("_draw_candidates", &draw_candidates_op);
}

}  // namespace torch_ops
