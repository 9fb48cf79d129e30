#include "common/count_classes.h"

#include "ops/binding.h"

namespace torch_ops {
namespace {

Tensor count_classes_op(const Tensor& target, const Tensor& counts, const Tensor& last_steps,
                        const Tensor& total, const Tensor& steps, double rate, int64_t ignore_index) {
  const CallScope scope(target);
  const Tensor flat = checked_contiguous("target", target, at::kLong, target.sizes(), target);
  const auto in_place = [&](const char* name, const Tensor& tensor, at::IntArrayRef shape) {
    check_tensor(name, tensor, at::kLong, shape, target);
    TORCH_CHECK_VALUE(tensor.is_contiguous(), name, " must be contiguous");
    TORCH_CHECK_VALUE(!tensor.is_alias_of(flat), name, " must not share memory with target");
    return write_pointer<uint64_t>(tensor);
  };
  TORCH_CHECK_VALUE(rate >= 0 && rate <= 1e6, "rate must be in [0, 1e6], got ", rate);
  const ClassCounts state{in_place("counts", counts, {-1}),
                          in_place("last_steps", last_steps, {counts.numel()}),
                          in_place("total", total, {}),
                          in_place("steps", steps, {}),
                          counts.numel(),
                          float(rate)};
  const Tensor scratch = allocate(target.sizes(), at::kLong, target);
  const Tensor log_frequencies = allocate(target.sizes(), at::kFloat, target);
  count_classes(state, {read_pointer<int64_t>(flat), flat.numel(), ignore_index,
                        write_pointer<uint64_t>(scratch), write_pointer<float>(log_frequencies)});
  return log_frequencies;
}

}  // namespace

TORCH_OPS_KERNELS(m) { m.impl("_count_classes", &count_classes_op); }

}  // namespace torch_ops
