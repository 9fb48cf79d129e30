#include "common/kept_negatives.h"

#include "ops/broadcast.h"

namespace torch_ops {
namespace {

Tensor kept_negatives_op(const Tensor& target, const Tensor& negatives, const OptionalTensor& mask,
                         const OptionalTensor& exclude, int64_t classes, int64_t ignore_index,
                         bool multi_target, bool removes_hits) {
  const CallScope scope(target);
  const Tensor target_ids = checked_contiguous("target", target, at::kLong, target.sizes(), target);
  TORCH_CHECK_VALUE(target.dim() > 0 || !multi_target, "target must have shape (*, T), got ()");
  at::DimVector shape(target.sizes().slice(0, target.dim() - multi_target));
  const CheckedBroadcast negative_ids("negatives", negatives, at::kLong, shape, -1, target);
  const CheckedBroadcast allowed("mask", mask, at::kBool, shape, negatives.size(-1), target);
  const CheckedBroadcast excluded("exclude", exclude, at::kLong, shape, -1, target);
  const DropRules rules{.examples = c10::multiply_integers(shape),
                        .targets = multi_target ? target.size(-1) : 1,
                        .classes = classes,
                        .target_ids = read_pointer<int64_t>(target_ids),
                        .negatives = negative_ids.rows(),
                        .mask = allowed.rows(),
                        .exclude = excluded.rows(),
                        .ignore_index = ignore_index,
                        .removes_hits = removes_hits};
  shape.push_back(negatives.size(-1));
  Tensor kept = allocate(shape, at::kBool, target);
  if (kept.numel()) kept_negatives(rules, write_pointer<uint8_t>(kept));
  return kept;
}

}  // namespace

TORCH_OPS_KERNELS(m) { m.impl("_kept_negatives", &kept_negatives_op); }

}  // namespace torch_ops
