// A GRU layer's two passes on tensors. The input's projection and the gradients of the weights are one
// product each, over all steps. Between them runs the recurrence, whose state and gates are never halves.
#pragma once

#include "common/gru_time_loop.h"
#include "ops/gru_products.h"
#include "ops/gru_schedule.h"

namespace torch_ops::gru {

inline Tensor converted(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined()) return tensor;
  if (tensor.scalar_type() == type) return tensor.contiguous();
  return tensor.to(type, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
}

// The same for readers that follow the strides of all but the last dimension. What is broadcast stays so.
inline Tensor with_contiguous_rows(const Tensor& tensor, at::ScalarType type) {
  if (tensor.scalar_type() == type && tensor.stride(-1) == 1) return tensor;
  Tensor distinct = tensor;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.is_same(tensor) ? converted(tensor, type)
                                  : converted(distinct, type).expand(tensor.sizes());
}

// A real argument of any precision. An absent one gives an undefined tensor.
inline Tensor checked_real(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                           const Tensor& on_device_of) {
  if (!tensor) return {};
  float_dtype(name, *tensor);
  check_tensor(name, *tensor, tensor->scalar_type(), shape, on_device_of);
  return *tensor;
}

inline Activation checked_activation(const char* name, std::string_view value) {
  return choice<Activation>(name, value,
                            {{"sigmoid", Activation::sigmoid},
                             {"tanh", Activation::tanh},
                             {"identity", Activation::identity},
                             {"relu", Activation::relu},
                             {"hard_sigmoid", Activation::hard_sigmoid},
                             {"hard_sigmoid_keras2", Activation::hard_sigmoid_keras2}});
}

inline Cell checked_cell(const Tensor& weight_hh, std::string_view form, std::string_view activation,
                         std::string_view gate_activation) {
  TORCH_CHECK_VALUE(weight_hh.dim() == 2 && weight_hh.numel() > 0,
                    "weight_hh must be a matrix that is not empty");
  return {std::min(weight_hh.size(0), weight_hh.size(1)),
          choice<Form>("form", form,
                       {{"reset_after", Form::reset_after},
                        {"reset_before", Form::reset_before},
                        {"paddle_origin", Form::paddle_origin},
                        {"paddle", Form::paddle}}),
          checked_activation("activation", activation),
          checked_activation("gate_activation", gate_activation)};
}

// One value for each of the arguments that have a gradient.
template <class T>
struct Reals {
  T input{}, hidden{}, weight_ih{}, weight_hh{}, bias_ih{}, bias_hh{};
};

// The tensors of Saved, with a row for each position. Rows to spare are never touched, so they cost no time.
struct SavedTensors {
  Tensor gates, carried, previous;
};

// The arguments that forward and backward share, checked.
struct Layer {
  Reals<OptionalTensor> given;
  Cell cell;
  Schedule schedule;
  at::ScalarType type;          // of the elementwise arithmetic, and of sums
  at::ScalarType operands;      // of the products
  Tensor weight_ih, weight_hh;  // as operands
  at::DimVector output_shape, state_shape, bias_shape;

  Layer(Reals<OptionalTensor> reals, const Cell& cell, Schedule steps, at::ScalarType wanted_operands)
      : given(std::move(reals)),
        cell(cell),
        schedule(std::move(steps)),
        type(accumulator_type(*given.weight_hh)),
        operands(type),
        output_shape(input().sizes()),
        state_shape{1, schedule.host_steps().sequences, cell.size},
        bias_shape{1, 3 * cell.size} {
    const int64_t size = cell.size;
    if (!given.weight_ih) output_shape.back() = 3 * size;
    checked_real("input", given.input, output_shape, *given.weight_hh);
    output_shape.back() = size;

    const Dtype half = operand_dtype(wanted_operands);
    const bool is_stored_so = given.weight_hh->scalar_type() == wanted_operands;
    if (type == at::kFloat && c10::elementSize(wanted_operands) == 2 &&
        prefers_half_products(half, is_stored_so, size, schedule.host_steps().count, schedule.rows())) {
      operands = wanted_operands;
    }
    const auto recurrent_shape = cell.is_paddle() ? std::array{size, 3 * size} : std::array{3 * size, size};
    weight_hh = operand(checked_real("weight_hh", given.weight_hh, recurrent_shape, input()));
    weight_ih = operand(checked_real("weight_ih", given.weight_ih, {3 * size, input().size(-1)}, input()));
  }

  const Tensor& input() const { return *given.input; }
  Tensor operand(const Tensor& tensor) const { return converted(tensor, operands); }
  Tensor widened(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape) const {
    return converted(checked_real(name, tensor, shape, weight_hh), type);
  }

  // The input without its padding.
  Tensor input_rows(at::ScalarType wanted) const {
    return schedule.has_padding() ? schedule.unpad(with_contiguous_rows(input(), wanted))
                                  : converted(input(), wanted);
  }
  View rows(const Tensor& tensor) const { return View::of(tensor, schedule.rows()); }
  Tensor empty(at::IntArrayRef shape) const { return allocate(shape, type, weight_hh); }

  // Laid out as the input, or as rows if that has padding.
  Tensor empty_rows(int64_t width) const {
    at::DimVector shape = schedule.has_padding() ? at::DimVector{schedule.rows(), 0} : output_shape;
    shape.back() = width;
    return empty(shape);
  }

  // A state or a bias may leave out the leading 1.
  at::IntArrayRef shape_of_state(const OptionalTensor& tensor) const {
    return at::IntArrayRef(state_shape).slice(tensor && tensor->dim() == 2);
  }
  at::IntArrayRef shape_of_bias(const OptionalTensor& tensor) const {
    return at::IntArrayRef(bias_shape).slice(tensor && tensor->dim() == 1);
  }
  Tensor state(const char* name, const OptionalTensor& tensor) const {
    return widened(name, tensor, shape_of_state(tensor));
  }
  Tensor bias(const char* name, const OptionalTensor& tensor) const {
    return widened(name, tensor, shape_of_bias(tensor));
  }

  template <class T>
  Pass<T> pass(const Tensor& first_state, const Tensor& last_state, const Tensor& output) const {
    return {.cell = cell,
            .steps = schedule.steps(),
            .operands = operand_dtype(operands),
            .weight = read_pointer(weight_hh),
            .first_state = read_pointer<T>(first_state),
            .last_state = write_pointer<T>(last_state),
            .output_strides = output.defined() ? Schedule::strides(output) : Strides{}};
  }

  template <class AnyPass>
  void run(const AnyPass& pass) const {
    const int64_t sequences = pass.steps.sequences;
    if (sequences == 0 || try_whole_pass(pass, schedule.rows())) return;
    const Tensor workspaces = empty({sequences, kSlots * cell.size});
    StepByStep<AnyPass> engine{pass, schedule.host_steps(),
                               write_pointer<typename AnyPass::Value>(workspaces)};
    run_time_loop(pass, {0, sequences}, engine);
  }
};

struct Results {
  Tensor output, last_state;
  SavedTensors saved;
};

inline Results forward_pass(const Layer& layer, bool saves) {
  const Schedule& schedule = layer.schedule;
  const int64_t size = layer.cell.size, positions = schedule.positions();
  const Tensor bias_ih = layer.bias("bias_ih", layer.given.bias_ih);
  const Tensor bias_hh = layer.bias("bias_hh", layer.given.bias_hh);
  const Tensor first_state = layer.state("hidden", layer.given.hidden);
  const bool projects = layer.weight_ih.defined();
  // A little padding is cheaper to project, and then ignore, than to take out.
  const bool keeps_padding = !saves && positions - schedule.rows() <= positions / 8;
  const int64_t rows = keeps_padding ? positions : schedule.rows();
  const auto x_type = projects ? layer.operands : layer.type;
  const Tensor x = keeps_padding ? converted(layer.input(), x_type) : layer.input_rows(x_type);

  const Tensor output = layer.empty(layer.output_shape), last_state = layer.empty(layer.state_shape);
  if (schedule.has_padding()) schedule.clear_padding(output);
  SavedTensors saved;
  if (saves)
    saved = {layer.empty({positions, 3 * size}), layer.empty({positions, size}),
             layer.empty({positions, size})};
  Tensor projected = x;
  if (projects) {
    projected = saves ? saved.gates : layer.empty({rows, 3 * size});
    multiply(View::of(projected, rows), View::of(x, rows), View::of(layer.weight_ih, 3 * size).transposed());
  }

  dispatch_accumulator(operand_dtype(layer.type), [&]<class T>() {
    Forward<T> pass{layer.pass<T>(first_state, last_state, output)};
    pass.projected = read_pointer<T>(projected);
    pass.has_padding = keeps_padding;
    pass.bias_ih = read_pointer<T>(bias_ih);
    pass.bias_hh = read_pointer<T>(bias_hh);
    pass.output = write_pointer<T>(output);
    pass.saved = {write_pointer<T>(saved.gates), write_pointer<T>(saved.carried),
                  write_pointer<T>(saved.previous)};
    layer.run(pass);
  });
  const auto type = layer.input().scalar_type();
  return {converted(output, type), converted(last_state, type), saved};
}

// What the recurrence's backward pass gives.
struct StepGradients {
  Tensor gates;    // (R, 3H): that of the projected input
  Tensor carried;  // (R, H), if the reset comes after the product
  Tensor hidden;

  // (R, 2H) and (R, H): those of the recurrent products.
  View of_gate_products(const Layer& layer) const { return layer.rows(gates).slice(0, 2 * layer.cell.size); }
  View of_candidate_product(const Layer& layer) const {
    const int64_t size = layer.cell.size;
    return carried.defined() ? layer.rows(carried) : layer.rows(gates).slice(2 * size, size);
  }
};

inline StepGradients backward_steps(const Layer& layer, const SavedTensors& saved,
                                    const OptionalTensor& grad_output,
                                    const OptionalTensor& grad_last_state) {
  const int64_t size = layer.cell.size;
  Tensor upstream = checked_real("grad_output", grad_output, layer.output_shape, layer.input());
  if (grad_output) upstream = with_contiguous_rows(upstream, layer.type);
  const Tensor grad_state = layer.state("grad_last_state", grad_last_state);
  const StepGradients grads{
      .gates = layer.empty_rows(3 * size),
      .carried = layer.cell.resets_after() ? layer.empty({layer.schedule.rows(), size}) : Tensor(),
      .hidden = layer.empty(layer.shape_of_state(layer.given.hidden))};
  dispatch_accumulator(operand_dtype(layer.type), [&]<class T>() {
    Backward<T> pass{layer.pass<T>(grad_state, grads.hidden, upstream)};
    pass.saved = {read_pointer<T>(saved.gates), read_pointer<T>(saved.carried),
                  read_pointer<T>(saved.previous)};
    pass.grad_output = read_pointer<T>(upstream);
    pass.grad_gates = write_pointer<T>(grads.gates);
    pass.grad_carried = write_pointer<T>(grads.carried);
    layer.run(pass);
  });
  return grads;
}

// The gradients that `needs` asks for, in their arguments' types. The others are undefined.
inline Reals<Tensor> backward_pass(const Layer& layer, const SavedTensors& given_saved,
                                   const OptionalTensor& grad_output, const OptionalTensor& grad_last_state,
                                   Reals<bool> needs) {
  const Reals<OptionalTensor>& given = layer.given;
  const int64_t size = layer.cell.size, rows = layer.schedule.rows(), positions = layer.schedule.positions();
  TORCH_CHECK_VALUE((given.hidden || !needs.hidden) && (given.weight_ih || !needs.weight_ih) &&
                        (given.bias_ih || !needs.bias_ih) && (given.bias_hh || !needs.bias_hh),
                    "an absent argument has no gradient");
  const SavedTensors saved{layer.widened("gates", given_saved.gates, {positions, 3 * size}),
                           layer.widened("carried", given_saved.carried, {positions, size}),
                           layer.widened("previous", given_saved.previous, {positions, size})};
  StepGradients steps = backward_steps(layer, saved, grad_output, grad_last_state);

  Reals<Tensor> grads;
  if (needs.hidden) grads.hidden = steps.hidden;
  if (needs.input && !given.weight_ih) grads.input = steps.gates;
  if (needs.bias_ih) {
    grads.bias_ih = layer.empty(layer.shape_of_bias(given.bias_ih));
    sum_rows(View::of(grads.bias_ih, 1), layer.rows(steps.gates));
  }
  if (needs.bias_hh) {
    grads.bias_hh = layer.empty(layer.shape_of_bias(given.bias_hh));
    sum_rows(View::of(grads.bias_hh, 1).slice(0, 2 * size), steps.of_gate_products(layer));
    sum_rows(View::of(grads.bias_hh, 1).slice(2 * size, size), steps.of_candidate_product(layer));
  }

  steps.gates = layer.operand(steps.gates);
  const bool writes_halves = rows <= kShallow && given.weight_hh->scalar_type() == layer.operands;
  const auto empty_like = [&](const Tensor& weight) {
    return allocate(weight.sizes(), writes_halves ? layer.operands : layer.type, weight);
  };
  if (needs.weight_hh) {
    const auto as_operand = [&](const Tensor& tensor) {
      return layer.operands == layer.type ? tensor : layer.operand(tensor.narrow(0, 0, rows));
    };
    steps.carried = layer.operand(steps.carried);
    const Tensor states = as_operand(saved.previous);
    const Tensor sources = layer.cell.resets_after() ? states : as_operand(saved.carried);
    grads.weight_hh = empty_like(layer.weight_hh);
    multiply(weight_blocks(layer.cell, grads.weight_hh, kGateBlocks), layer.rows(states).transposed(),
             steps.of_gate_products(layer));
    multiply(weight_blocks(layer.cell, grads.weight_hh, kCandidateBlock), layer.rows(sources).transposed(),
             steps.of_candidate_product(layer));
  }
  steps.carried.reset();
  if (needs.weight_ih) {
    grads.weight_ih = empty_like(layer.weight_ih);
    multiply(View::of(grads.weight_ih, 3 * size), layer.rows(steps.gates).transposed(),
             layer.rows(layer.input_rows(layer.operands)));
  }
  if (needs.input && given.weight_ih) {
    grads.input = layer.empty_rows(layer.input().size(-1));
    multiply(layer.rows(grads.input), layer.rows(steps.gates), View::of(layer.weight_ih, 3 * size));
  }
  if (needs.input && layer.schedule.has_padding()) grads.input = layer.schedule.pad(grads.input);

  const auto like = [](const Tensor& grad, const OptionalTensor& argument) {
    return grad.defined() ? converted(grad, argument->scalar_type()) : grad;
  };
  return {like(grads.input, given.input),         like(grads.hidden, given.hidden),
          like(grads.weight_ih, given.weight_ih), like(grads.weight_hh, given.weight_hh),
          like(grads.bias_ih, given.bias_ih),     like(grads.bias_hh, given.bias_hh)};
}

// An operator's results must be tensors, so one that was not asked for is empty.
template <class... Grads>
auto or_empty(const Tensor& input, const Grads&... grads) {
  return std::tuple((grads.defined() ? grads : allocate({0}, input.scalar_type(), input))...);
}

}  // namespace torch_ops::gru
