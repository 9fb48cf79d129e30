// The tensors that a loss on the row engine passes from its forward kernel to its backward kernel.
#pragma once

#include "common/losses.h"
#include "ops/rows.h"

namespace torch_ops {

// See LossOutputs. `x` is from checked_input.
struct LossTensors {
  Tensor losses, shares, direction, rows, slopes;

  LossTensors(const Tensor& x, int64_t width, bool needs_direction)
      : losses(allocate({x.size(0)}, x.scalar_type(), x)),
        shares(allocate({x.size(0)}, x.scalar_type(), x)),
        direction(allocate({x.size(0), needs_direction ? x.size(1) : 0}, x.scalar_type(), x)),
        rows(allocate({x.size(0), width}, at::kLong, x)),
        slopes(allocate({x.size(0), width}, x.scalar_type(), x)) {}

  LossOutputs outputs() const {
    return {write_pointer(losses),
            write_pointer(shares),
            direction.numel() ? write_pointer(direction) : nullptr,
            write_pointer<int64_t>(rows),
            write_pointer(slopes),
            rows.size(1)};
  }

  // The loss that the user sees. `reduction` is in the order of the enum.
  Tensor reduce(const OptionalTensor& sample_weight, int64_t reduction) const {
    TORCH_CHECK_VALUE(reduction >= 0 && reduction <= 2, "unknown reduction ", reduction);
    const Tensor weights = checked_reals("sample_weight", sample_weight, losses.sizes(), losses);
    Tensor total =
        Reduction(reduction) == Reduction::none ? losses : allocate({}, losses.scalar_type(), losses);
    reduce_losses(float_dtype("input", losses), losses.size(0), Reduction(reduction), read_pointer(weights),
                  write_pointer(losses), write_pointer(shares), write_pointer(total));
    return total;
  }
};

// The first part of a backward kernel: checks what the forward one saved, and applies the upstream gradient.
class LossBackward {
 public:
  LossBackward(const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& shares,
               const Tensor& direction, const Tensor& saved_rows, const Tensor& saved_slopes)
      : x(checked_input(input, weight)),
        rows(checked_contiguous("rows", saved_rows, at::kLong, {x.size(0), -1}, x)),
        slopes(checked_contiguous("slopes", saved_slopes, x.scalar_type(), rows.sizes(), x)),
        scales(allocate({x.size(0)}, x.scalar_type(), x)),
        grad_(grad),
        shares_(checked_contiguous("shares", shares, x.scalar_type(), {x.size(0)}, x)) {
    check_tensor("grad", grad, x.scalar_type(), grad.dim() ? shares_.sizes() : at::IntArrayRef{}, x);
    grad_input = scaled(checked_contiguous("direction", direction, x.scalar_type(), {x.size(0), -1}, x));
    if (input.scalar_type() != x.scalar_type()) grad_input = grad_input.to(input.scalar_type());
  }

  // scales[n] * values[n], and zero for an ignored example.
  Tensor scaled(const Tensor& values) const {
    Tensor result = allocate(values.sizes(), x.scalar_type(), x);
    const Upstream upstream{read_pointer(grad_), grad_.dim() ? grad_.stride(0) : 0, read_pointer(shares_),
                            x.size(0)};
    scale_rows(float_dtype("input", x), upstream, values.size(1), read_pointer(values), write_pointer(result),
               write_pointer(scales));
    return result;
  }

  // Without `needs_weight`, the weight's gradient has no columns.
  GradientTerms terms(bool needs_weight) const {
    return {{read_pointer<int64_t>(rows), rows.size(0), rows.size(1)},
            read_pointer(slopes),
            read_pointer(scales),
            read_pointer(x),
            needs_weight ? x.size(1) : 0};
  }

  // The result when the table is frozen.
  std::tuple<Tensor, Tensor, Tensor> input_alone(const Tensor& weight) const {
    return {grad_input, allocate({weight.size(0), 0}, weight.scalar_type(), x),
            allocate({0}, weight.scalar_type(), x)};
  }

  Tensor x, rows, slopes, scales, grad_input;

 private:
  const Tensor grad_, shares_;
};

}  // namespace torch_ops
