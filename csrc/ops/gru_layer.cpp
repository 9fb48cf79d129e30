// One layer and direction of a GRU. The arguments are described in torch_ops/ops/gru_layer.py.
#include "ops/gru_passes.h"

namespace torch_ops::gru {
namespace {

// The output and the last state, and with `Saves` what backward needs.
template <bool Saves>
auto layer_forward_op(const Tensor& input, const OptionalTensor& hidden, const OptionalTensor& weight_ih,
                      const Tensor& weight_hh, const OptionalTensor& bias_ih, const OptionalTensor& bias_hh,
                      const OptionalTensor& lengths, const OptionalTensor& batch_sizes,
                      const OptionalTensor& reset, std::string_view form, std::string_view activation,
                      std::string_view gate_activation, at::ScalarType operands, bool reverse) {
  const CallScope scope(input);
  const Layer layer({input, hidden, weight_ih, weight_hh, bias_ih, bias_hh},
                    checked_cell(weight_hh, form, activation, gate_activation),
                    Schedule(input, lengths, batch_sizes, reset, reverse), operands);
  const auto [output, last_state, saved] = forward_pass(layer, Saves);
  if constexpr (Saves) {
    return std::tuple(output, last_state, saved.gates, saved.carried, saved.previous);
  } else {
    return std::tuple(output, last_state);
  }
}

auto layer_backward_op(const Tensor& input, const OptionalTensor& hidden, const OptionalTensor& weight_ih,
                       const Tensor& weight_hh, const OptionalTensor& bias_ih, const OptionalTensor& bias_hh,
                       const OptionalTensor& lengths, const OptionalTensor& batch_sizes,
                       const OptionalTensor& reset, std::string_view form, std::string_view activation,
                       std::string_view gate_activation, at::ScalarType operands, bool reverse,
                       const Tensor& gates, const Tensor& carried, const Tensor& previous,
                       const OptionalTensor& grad_output, const OptionalTensor& grad_last_state,
                       std::array<bool, 6> needs) {
  const CallScope scope(input);
  const Layer layer({input, hidden, weight_ih, weight_hh, bias_ih, bias_hh},
                    checked_cell(weight_hh, form, activation, gate_activation),
                    Schedule(input, lengths, batch_sizes, reset, reverse), operands);
  const Reals<bool> needed = std::apply([](auto... flags) { return Reals<bool>{flags...}; }, needs);
  const Reals<Tensor> grads =
      backward_pass(layer, {gates, carried, previous}, grad_output, grad_last_state, needed);
  return or_empty(input, grads.input, grads.hidden, grads.weight_ih, grads.weight_hh, grads.bias_ih,
                  grads.bias_hh);
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  for (const std::string overload : {"", ".ragged"}) {
    m.impl(("_gru_layer_infer" + overload).c_str(), &layer_forward_op<false>);
    m.impl(("_gru_layer_forward" + overload).c_str(), &layer_forward_op<true>);
    m.impl(("_gru_layer_backward" + overload).c_str(), &layer_backward_op);
  }
}

}  // namespace torch_ops::gru
