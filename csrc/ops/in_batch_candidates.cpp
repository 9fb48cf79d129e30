#include "common/in_batch_candidates.h"

#include "ops/rows_memory.h"

namespace torch_ops {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> in_batch_candidates_op(
    const Tensor& target, const Tensor& frequency, const OptionalTensor& drawn,
    const OptionalTensor& drawn_frequency, const OptionalTensor& drawn_log_count,
    const OptionalTensor& extra_log_count, double shift, int64_t ignore_index, bool must_be_drawable) {
  const CallScope scope(target);
  const Tensor targets = checked_contiguous("target", target, at::kLong, {-1, -1}, target);
  const int64_t examples = target.size(0);
  TORCH_CHECK_VALUE(!drawn || (drawn_frequency && drawn_log_count),
                    "drawn needs its frequencies and log counts");
  const bool is_shared = !drawn || drawn->dim() == 1;
  const Tensor draws = is_shared ? checked_contiguous("drawn", drawn, at::kLong, {-1}, target)
                                 : checked_contiguous("drawn", drawn, at::kLong, {examples, -1}, target);
  at::DimVector shape = drawn ? at::DimVector(draws.sizes()) : at::DimVector{0};
  const Tensor frequencies = checked_contiguous("frequency", frequency, at::kFloat, target.sizes(), target);
  const Tensor draw_frequencies =
      checked_contiguous("drawn_frequency", drawn_frequency, at::kFloat, shape, target);
  const Tensor draw_counts =
      checked_contiguous("drawn_log_count", drawn_log_count, at::kFloat, shape, target);
  const Tensor extra_counts =
      checked_contiguous("extra_log_count", extra_log_count, at::kFloat, target.sizes(), target);

  const int64_t draws_each = shape.back();
  shape.back() += target.numel();
  const Tensor log_others = allocate({}, at::kFloat, target);
  const Tensor negatives = allocate(shape, at::kLong, target);
  const Tensor negative_log_count = allocate(shape, at::kFloat, target);
  const Tensor target_log_count = allocate(target.sizes(), at::kFloat, target);
  const Tensor mask = allocate_recycled({examples, shape.back()}, at::kBool, target);
  in_batch_candidates({.target = read_pointer<int64_t>(targets),
                       .frequency = read_pointer<float>(frequencies),
                       .examples = examples,
                       .slots = target.size(1),
                       .ignore_index = ignore_index,
                       .drawn = read_pointer<int64_t>(draws),
                       .drawn_frequency = read_pointer<float>(draw_frequencies),
                       .drawn_log_count = read_pointer<float>(draw_counts),
                       .extra_log_count = read_pointer<float>(extra_counts),
                       .lists = is_shared ? 1 : examples,
                       .draws = draws_each,
                       .shift = float(shift),
                       .must_be_drawable = must_be_drawable,
                       .log_others = write_pointer<float>(log_others),
                       .negatives = write_pointer<int64_t>(negatives),
                       .negative_log_count = write_pointer<float>(negative_log_count),
                       .target_log_count = write_pointer<float>(target_log_count),
                       .mask = write_pointer<bool>(mask)});
  return {negatives, negative_log_count, target_log_count, mask};
}

}  // namespace

TORCH_OPS_KERNELS(m) { m.impl("_in_batch_candidates", &in_batch_candidates_op); }

}  // namespace torch_ops
