#include "common/tree.h"
#include "ops/losses.h"

namespace torch_ops {
namespace {

struct TreeTensors {
  Tensor target, parent_edges;
  TreeBatch batch;

  TreeTensors(const LossInput& in, const Tensor& given_target, const OptionalTensor& given_edges,
              const Table& table, int64_t ignore_index)
      : target(checked_contiguous("target", given_target, at::kLong, in.shape, in.x)),
        parent_edges(checked_edges(given_edges, table, in.x)),
        batch{.parent_edges = read_pointer<int64_t>(parent_edges),
              .classes = table.rows + 1,
              .target = read_pointer<int64_t>(target),
              .examples = in.count(),
              .ignore_index = ignore_index} {}
};

// Returns the loss, and then a SavedLoss.
std::tuple<Tensor, Tensor, Tensor> hsigmoid_loss_forward_op(const Tensor& input, const Tensor& target,
                                                            const Tensor& weight, const OptionalTensor& bias,
                                                            const OptionalTensor& parent_edges,
                                                            const OptionalTensor& sample_weight,
                                                            int64_t ignore_index, std::string_view reduction,
                                                            int64_t width, bool needs_grad_input) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const LossInput in(input, weight);
  const TreeTensors tree(in, target, parent_edges, table, ignore_index);
  TORCH_CHECK_VALUE(width >= 0 && width <= table.rows, "width must be in [0, ", table.rows, "], got ", width);
  const LossForward step(in, width, needs_grad_input, sample_weight, reduction);
  hsigmoid_loss(table, tree.batch, read_pointer(in.x), step.outputs);
  return {step.reduce(), step.saved.rows, step.saved.reals};
}

// The forward pass recorded a fixed number of steps, enough for any but a very lopsided tree. The depth is
// in the tree's buffer, which shapes must not depend on, so the rest of a longer path is made up for here.
std::tuple<Tensor, Tensor, Tensor> hsigmoid_loss_backward_op(
    const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& rows, const Tensor& reals,
    bool needs_weight, int64_t bias_dim, bool sparse, const Tensor& target, const OptionalTensor& bias,
    const OptionalTensor& parent_edges, int64_t ignore_index) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, bias, grad);
  LossBackward step(grad, input, weight, rows, reals);
  if (!needs_weight && !bias_dim) return step.input_alone(weight);
  const Tensor& x = step.in.x;
  const TreeTensors tree(step.in, target, parent_edges, table, ignore_index);
  const auto recorded_gradients = [&](at::ScalarType type) {
    GradientTerms terms = step.terms(needs_weight);
    terms.run_keys = tree.batch.target;
    const auto [grad_weight, grad_bias] = table_gradient(terms, x, {table.rows, type, bias_dim, sparse});
    return std::tuple(step.grad_input, grad_weight, grad_bias);
  };

  while (parent_edges && step.saved.rows.numel() && step.saved.rows.size(1) < table.rows) {
    const Tensor any_cut = allocate({}, at::kLong, x);
    if (!find_cut_paths(step.terms(needs_weight).rows, write_pointer<int64_t>(any_cut))) break;
    if (!sparse) {
      const auto [_, grad_weight, grad_bias] = recorded_gradients(x.scalar_type());
      add_unrecorded_steps(table, tree.batch, read_pointer(x), read_pointer(step.scales),
                           step.terms(needs_weight).rows,
                           {.dtype = table.dtype,
                            .table_rows = table.rows,
                            .weight = needs_weight ? write_pointer(grad_weight) : nullptr,
                            .bias = bias_dim ? write_pointer(grad_bias) : nullptr});
      return {step.grad_input, grad_weight.to(weight.scalar_type()), grad_bias.to(weight.scalar_type())};
    }
    // This copy has arrived by the time a sparse gradient has waited for its size.
    const Tensor on_host = any_cut.to(any_cut.options().device(at::kCPU), /*non_blocking=*/true);
    const auto result = recorded_gradients(weight.scalar_type());
    if (!*read_pointer<int64_t>(on_host)) return result;
    const int64_t wider = std::min(4 * step.saved.rows.size(1), table.rows);
    step.saved = SavedLoss(step.in, wider, /*needs_grad_input=*/false);
    hsigmoid_loss(table, tree.batch, read_pointer(x), step.saved.buffers());
  }
  return recorded_gradients(weight.scalar_type());
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_hsigmoid_loss_forward", &hsigmoid_loss_forward_op);
  m.impl("_hsigmoid_loss_backward", &hsigmoid_loss_backward_op);
}

}  // namespace torch_ops
