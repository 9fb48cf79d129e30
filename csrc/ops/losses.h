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

// The buffers of LossOutputs, which the forward kernel leaves for the backward one. They make up two tensors,
// since each further one would cost a small step 2% on its way through Python.
struct SavedLoss {
  Tensor rows;   // (N, width)
  Tensor reals;  // (features + width + 2, N): the memory of grad_input, grad_logits, grad_losses and losses

  SavedLoss(const LossInput& in, int64_t width, bool needs_grad_input)
      : rows(allocate({in.count(), width}, at::kLong, in.x)),
        reals(in.reals({(needs_grad_input ? in.x.size(1) : 0) + width + 2, in.count()})) {}

  SavedLoss(const LossInput& in, const Tensor& given_rows, const Tensor& given_reals)
      : rows(checked_contiguous("rows", given_rows, at::kLong, {in.count(), -1}, in.x)),
        reals(checked_contiguous("reals", given_reals, in.x.scalar_type(), {-1, in.count()}, in.x)) {
    TORCH_CHECK_VALUE(features() >= 0, "reals must have at least ", rows.size(1) + 2, " rows");
  }

  // Those of grad_input: 0 if it is not needed.
  int64_t features() const { return reals.size(0) - rows.size(1) - 2; }

  LossOutputs buffers() const {
    const int64_t width = rows.size(1), bytes = rows.size(0) * reals.element_size();
    char* const start = static_cast<char*>(reals.data_ptr());
    return {.losses = start + (features() + width + 1) * bytes,
            .grad_losses = start + (features() + width) * bytes,
            .grad_input = features() ? start : nullptr,
            .rows = static_cast<int64_t*>(rows.data_ptr()),
            .grad_logits = start + features() * bytes,
            .width = width};
  }
};

// What a forward kernel fills in, and the loss that the user sees.
class LossForward {
 public:
  LossForward(const LossInput& in, int64_t width, bool needs_grad_input, const OptionalTensor& sample_weight,
              std::string_view reduction_name)
      : reduction(checked_reduction(reduction_name)),
        weights(checked_reals("sample_weight", sample_weight, in.shape, in.x)),
        saved(in, width, needs_grad_input),
        outputs(saved.buffers()),
        loss_(in.reals(reduction == Reduction::none ? in.shape : at::DimVector{})) {
    if (reduction == Reduction::none) outputs.losses = write_pointer(loss_);
  }

  // To be called once, after `outputs` have been written.
  Tensor reduce() const {
    reduce_losses(float_dtype("input", loss_), saved.rows.size(0), reduction, read_pointer(weights),
                  outputs.losses, outputs.grad_losses, write_pointer(loss_));
    return loss_;
  }

  const Reduction reduction;
  const Tensor weights;
  const SavedLoss saved;
  LossOutputs outputs;

 private:
  const Tensor loss_;
};

// The first part of a backward kernel: checks what the forward one saved, and applies the upstream gradient.
class LossBackward {
 public:
  LossBackward(const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& rows,
               const Tensor& reals)
      : in(input, weight),
        saved(in, rows, reals),
        scales(in.reals({in.count()})),
        grad_input(allocate(in.shape_with(saved.features()), input.scalar_type(), in.x)) {
    check_tensor("grad", grad, in.x.scalar_type(), grad.dim() ? in.shape : at::DimVector{}, in.x);
    const Tensor flat = grad.dim() > 1 ? grad.reshape({in.count()}) : grad;
    const LossOutputs buffers = saved.buffers();
    const Upstream upstream{.grad = read_pointer(flat),
                            .stride = flat.dim() ? flat.stride(0) : 0,
                            .grad_losses = buffers.grad_losses,
                            .examples = in.count()};
    scale_rows(float_dtype("input", input), upstream, saved.features(), buffers.grad_input,
               write_pointer(grad_input), write_pointer(scales));
  }

  // Without `needs_weight`, the weight's gradient has no columns.
  GradientTerms terms(bool needs_weight) const {
    const LossOutputs buffers = saved.buffers();
    return {.rows = {buffers.rows, in.count(), buffers.width},
            .weights = buffers.grad_logits,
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
  SavedLoss saved;
  const Tensor scales, grad_input;
};

}  // namespace torch_ops
