#include "common/tree.h"
#include "ops/losses.h"

namespace torch_ops {
namespace {

struct TreeTensors {
  Tensor target, parent_edges;
  TreeBatch batch;

  TreeTensors(const Tensor& x, const Tensor& given_target, const OptionalTensor& given_edges,
              const Table& table, int64_t ignore_index)
      : target(checked_contiguous("target", given_target, at::kLong, {x.size(0)}, x)),
        parent_edges(checked_edges(given_edges, table, x)),
        batch{read_pointer<int64_t>(parent_edges), table.rows + 1, read_pointer<int64_t>(target), x.size(0),
              ignore_index} {}
};

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> hsigmoid_forward_op(
    const Tensor& input, const Tensor& target, const Tensor& weight, const OptionalTensor& bias,
    const OptionalTensor& parent_edges, const OptionalTensor& sample_weight, int64_t ignore_index,
    int64_t reduction, int64_t width, bool needs_direction) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight);
  const TreeTensors tree(x, target, parent_edges, table, ignore_index);
  TORCH_CHECK_VALUE(width >= 0 && width <= table.rows, "width must be in [0, ", table.rows, "], got ", width);
  const LossTensors out(x, width, needs_direction);
  hsigmoid_loss(table, tree.batch, read_pointer(x), out.outputs());
  return {out.reduce(sample_weight, reduction), out.shares, out.direction, out.rows, out.slopes};
}

// On the host: whether some path fills its row of `rows`, and so may go on past it.
[[maybe_unused]] bool fills_a_row(const Tensor& rows) {
  const int64_t *ids = read_pointer<int64_t>(rows), width = rows.size(1), count = rows.numel();
  for (int64_t last = width - 1; last < count; last += width) {
    if (ids[last] >= 0) return true;
  }
  return false;
}

// The forward pass recorded a fixed number of steps, enough for any but a very lopsided tree. The depth is
// in the tree's buffer, which shapes must not depend on, so the rest of a longer path is made up for here.
std::tuple<Tensor, Tensor, Tensor> hsigmoid_backward_op(
    const Tensor& grad, const Tensor& input, const Tensor& target, const Tensor& weight,
    const OptionalTensor& bias, const OptionalTensor& parent_edges, const Tensor& shares,
    const Tensor& direction, const Tensor& rows, const Tensor& slopes, int64_t ignore_index,
    bool needs_weight, int64_t bias_dim, bool sparse) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, bias, grad);
  LossBackward step(grad, input, weight, shares, direction, rows, slopes);
  if (!needs_weight && !bias_dim) return step.input_alone(weight);
  const TreeTensors tree(step.x, target, parent_edges, table, ignore_index);
  const auto gradients = [&](at::ScalarType type) {
    return std::tuple_cat(std::tuple(step.grad_input), table_gradient(step.terms(needs_weight), {step.rows},
                                                                      {table.rows, type, bias_dim, sparse}));
  };
  const auto may_be_cut = [&] { return parent_edges && step.rows.numel() && step.rows.size(1) < table.rows; };
  const auto record_more = [&] {
    const LossTensors wider(step.x, std::min(4 * step.rows.size(1), table.rows), false);
    hsigmoid_loss(table, tree.batch, read_pointer(step.x), wider.outputs());
    step.rows = wider.rows, step.slopes = wider.slopes;
  };

#if TORCH_OPS_CUDA_KERNELS
  for (; may_be_cut(); record_more()) {
    const Tensor any_cut = step.rows.select(1, -1).max();
    if (!sparse) {
      const auto [grad_input, grad_weight, grad_bias] = gradients(step.x.scalar_type());
      add_unrecorded_steps(table, tree.batch, read_pointer(step.x), read_pointer(step.scales),
                           step.rows.size(1), read_pointer<int64_t>(any_cut),
                           {table.dtype, table.rows, needs_weight ? write_pointer(grad_weight) : nullptr,
                            bias_dim ? write_pointer(grad_bias) : nullptr, nullptr});
      return {grad_input, grad_weight.to(weight.scalar_type()), grad_bias.to(weight.scalar_type())};
    }
    // This copy has arrived by the time a sparse gradient has waited for its size.
    const Tensor on_host = any_cut.to(any_cut.options().device(at::kCPU), /*non_blocking=*/true);
    const auto result = gradients(weight.scalar_type());
    if (*read_pointer<int64_t>(on_host) < 0) return result;
  }
#else
  while (may_be_cut() && fills_a_row(step.rows)) record_more();
#endif
  return gradients(weight.scalar_type());
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_hsigmoid_forward", &hsigmoid_forward_op);
  m.impl("_hsigmoid_backward", &hsigmoid_backward_op);
}

}  // namespace torch_ops
