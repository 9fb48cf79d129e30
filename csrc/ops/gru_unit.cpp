// One step on a projected input. It spares a small call the layer's other arguments and results.
#include "ops/gru_passes.h"

namespace torch_ops::gru {
namespace {

Layer unit_layer(const Tensor& input, const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                 const Cell& cell, at::ScalarType operands) {
  return {{.input = input, .hidden = hidden, .weight_hh = weight, .bias_hh = bias},
          cell,
          Schedule(input, /*lengths=*/{}, /*batch_sizes=*/{}, /*reset=*/{}, /*reverse=*/false),
          operands};
}

auto unit_forward_op(const Tensor& input, const Tensor& hidden, const Tensor& weight,
                     const OptionalTensor& bias, std::string_view form, std::string_view activation,
                     std::string_view gate_activation, at::ScalarType operands) {
  const CallScope scope(input);
  const Cell cell = checked_cell(weight, form, activation, gate_activation);
  const Results results =
      forward_pass(unit_layer(input, hidden, weight, bias, cell, operands), /*saves=*/true);
  return std::tuple(results.output, results.saved.carried, results.saved.gates);
}

auto unit_backward_op(const Tensor& input, const Tensor& hidden, const Tensor& weight,
                      const OptionalTensor& bias, std::string_view form, std::string_view activation,
                      std::string_view gate_activation, at::ScalarType operands, const Tensor& gates,
                      const Tensor& carried, const OptionalTensor& grad_output, std::array<bool, 4> needs) {
  const CallScope scope(input);
  const Cell cell = checked_cell(weight, form, activation, gate_activation);
  const auto [needs_input, needs_hidden, needs_weight, needs_bias] = needs;
  const Reals<Tensor> grads = backward_pass(
      unit_layer(input, hidden, weight, bias, cell, operands),
      {.gates = gates, .carried = carried, .previous = hidden}, grad_output, /*grad_last_state=*/{},
      {.input = needs_input, .hidden = needs_hidden, .weight_hh = needs_weight, .bias_hh = needs_bias});
  return or_empty(input, grads.input, grads.hidden, grads.weight_hh, grads.bias_hh);
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_gru_unit_forward", &unit_forward_op);
  m.impl("_gru_unit_backward", &unit_backward_op);
}

}  // namespace torch_ops::gru
