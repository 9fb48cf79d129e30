// The tensors that a loss on the row engine passes from its forward kernel to its backward kernel.
#pragma once

#include "common/losses.h"
#include "ops/rows.h"

namespace torch_ops {

// The examples of an input (*, D). What is saved for the backward pass is flat, and what users see is not.
struct LossInput {
  Tensor rows;          // (N, D), as given
  Tensor x;             // the same from checked_input
  at::DimVector shape;  // (*)

  LossInput(const Tensor& input, const Tensor& weight) {
    float_dtype("input", input);
    check_tensor("input", input, input.scalar_type(), input.sizes(), weight);
    TORCH_CHECK_TYPE(accumulator_type(input) == accumulator_type(weight),
                     "input must have the weight's dtype");
    TORCH_CHECK_VALUE(input.dim() > 0, "input must have shape (*, D), got ()");
    shape.assign(input.sizes().begin(), input.sizes().end() - 1);
    const int64_t count = c10::multiply_integers(shape);
    rows = input.dim() == 2 ? input : input.reshape({count, input.size(-1)});
    x = checked_input(rows, weight);
  }

  int64_t count() const { return x.size(0); }
  at::DimVector shape_with(int64_t width) const {
    at::DimVector longer = shape;
    longer.push_back(width);
    return longer;
  }
  // Uninitialised, in the accumulator's type.
  Tensor reals(at::IntArrayRef sizes) const { return allocate(sizes, x.scalar_type(), x); }
};

inline Reduction checked_reduction(std::string_view name) {
  return choice<Reduction>("reduction", name,
                           {{"none", Reduction::none}, {"mean", Reduction::mean}, {"sum", Reduction::sum}});
}

// See LossOutputs.
struct LossTensors {
  Tensor losses, grad_losses, grad_input, rows, grad_logits;

  LossTensors(const LossInput& in, int64_t width, bool needs_grad_input)
      : losses(in.reals(in.shape)),
        grad_losses(in.reals({in.count()})),
        grad_input(in.reals({in.count(), needs_grad_input ? in.x.size(1) : 0})),
        rows(allocate({in.count(), width}, at::kLong, in.x)),
        grad_logits(in.reals({in.count(), width})) {}

  LossOutputs outputs() const {
    return {.losses = write_pointer(losses),
            .grad_losses = write_pointer(grad_losses),
            .grad_input = grad_input.numel() ? write_pointer(grad_input) : nullptr,
            .rows = write_pointer<int64_t>(rows),
            .grad_logits = write_pointer(grad_logits),
            .width = rows.size(1)};
  }

  // The loss that the user sees. `weights` are from checked_reals.
  Tensor reduce(const Tensor& weights, Reduction reduction) const {
    Tensor total = reduction == Reduction::none ? losses : allocate({}, losses.scalar_type(), losses);
    reduce_losses(float_dtype("input", losses), losses.numel(), reduction, read_pointer(weights),
                  write_pointer(losses), write_pointer(grad_losses), write_pointer(total));
    return total;
  }
};

// The first part of a backward kernel: checks what the forward one saved, and applies the upstream gradient.
class LossBackward {
 public:
  LossBackward(const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& grad_losses,
               const Tensor& saved_grad_input, const Tensor& saved_rows, const Tensor& saved_grad_logits)
      : in(input, weight),
        rows(checked_contiguous("rows", saved_rows, at::kLong, {in.count(), -1}, in.x)),
        grad_logits(checked_saved("grad_logits", saved_grad_logits, rows.sizes())),
        scales(in.reals({in.count()})) {
    const Tensor factors = checked_saved("grad_losses", grad_losses, {in.count()});
    check_tensor("grad", grad, in.x.scalar_type(), grad.dim() ? in.shape : at::DimVector{}, in.x);
    const Tensor flat = grad.dim() > 1 ? grad.reshape({in.count()}) : grad;
    const Tensor unscaled = checked_saved("grad_input", saved_grad_input, {in.count(), -1});
    grad_input = allocate(in.shape_with(unscaled.size(1)), input.scalar_type(), in.x);
    const Upstream upstream{.grad = read_pointer(flat),
                            .stride = flat.dim() ? flat.stride(0) : 0,
                            .grad_losses = read_pointer(factors),
                            .examples = in.count()};
    scale_rows(float_dtype("input", input), upstream, unscaled.size(1), read_pointer(unscaled),
               write_pointer(grad_input), write_pointer(scales));
  }

  // Without `needs_weight`, the weight's gradient has no columns.
  GradientTerms terms(bool needs_weight) const {
    return {.rows = {read_pointer<int64_t>(rows), rows.size(0), rows.size(1)},
            .weights = read_pointer(grad_logits),
            .scales = read_pointer(scales),
            .sources = read_pointer(in.x),
            .features = needs_weight ? in.x.size(1) : 0};
  }

  // The result when the table is frozen.
  std::tuple<Tensor, Tensor, Tensor> input_alone(const Tensor& weight) const {
    return {grad_input, allocate({weight.size(0), 0}, weight.scalar_type(), in.x),
            allocate({0}, weight.scalar_type(), in.x)};
  }

  const LossInput in;
  Tensor rows, grad_logits, scales, grad_input;

 private:
  Tensor checked_saved(const char* name, const Tensor& saved, at::IntArrayRef shape) const {
    return checked_contiguous(name, saved, in.x.scalar_type(), shape, in.x);
  }
};

}  // namespace torch_ops
