// The input's projection and the gradients of the weights are one product each, over all steps. Between them
// runs the recurrence of common/gru.h. Its state and gates are never kept in half precision.
#include "ops/gru_products.h"
#include "ops/gru_steps.h"

namespace torch_ops::gru {
namespace {

Tensor converted(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined()) return tensor;
  if (tensor.scalar_type() == type) return tensor.contiguous();
  return tensor.to(type, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
}

// The same for readers that follow the strides of all but the last dimension. What is broadcast stays so.
Tensor with_contiguous_rows(const Tensor& tensor, at::ScalarType type) {
  if (tensor.scalar_type() == type && tensor.stride(-1) == 1) return tensor;
  Tensor distinct = tensor;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.is_same(tensor) ? converted(tensor, type)
                                  : converted(distinct, type).expand(tensor.sizes());
}

// A real argument of any precision. An absent one gives an undefined tensor.
Tensor checked_real(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                    const Tensor& on_device_of) {
  if (!tensor) return {};
  float_dtype(name, *tensor);
  check_tensor(name, *tensor, tensor->scalar_type(), shape, on_device_of);
  return *tensor;
}

Cell checked_cell(const Tensor& weight_hh, at::IntArrayRef variant) {
  TORCH_CHECK_VALUE(variant.size() == 3 && variant[0] >= 0 && variant[0] <= int(Form::paddle) &&
                        std::min(variant[1], variant[2]) >= 0 &&
                        std::max(variant[1], variant[2]) <= int(Activation::hard_sigmoid_keras2),
                    "variant must be the codes of a form and two activations, got ", variant);
  TORCH_CHECK_VALUE(weight_hh.dim() == 2 && weight_hh.numel() > 0,
                    "weight_hh must be a matrix that is not empty");
  return {std::min(weight_hh.size(0), weight_hh.size(1)), Form(variant[0]), Activation(variant[1]),
          Activation(variant[2])};
}

// The arguments that forward and backward share, checked.
struct Layer {
  Cell cell;
  Schedule schedule;
  at::ScalarType type, product_type;  // of the elementwise arithmetic, and of the products' operands
  Tensor weight_ih, weight_hh;        // in product_type
  at::DimVector output_shape, state_shape, bias_shape;

  Layer(const Tensor& input, const OptionalTensor& given_weight_ih, const Tensor& given_weight_hh,
        const OptionalTensor& lengths, const OptionalTensor& batch_sizes, const OptionalTensor& reset,
        at::IntArrayRef variant, bool reverse)
      : cell(checked_cell(given_weight_hh, variant)),
        schedule(input, lengths, batch_sizes, reset, reverse),
        type(accumulator_type(given_weight_hh)),
        product_type(type),
        output_shape(input.sizes()),
        state_shape{1, schedule.host_steps().sequences, cell.size},
        bias_shape{1, 3 * cell.size} {
    const int64_t size = cell.size, wide = 3 * size;
    if (!given_weight_ih) output_shape.back() = wide;
    checked_real("input", input, output_shape, given_weight_hh);
    output_shape.back() = size;
    if (input.element_size() == 2 && type == at::kFloat &&
        prefers_half_products(float_dtype("input", input), size, schedule.host_steps().count,
                              schedule.rows())) {
      product_type = input.scalar_type();
    }
    const int64_t shape[] = {wide, size, wide};
    weight_hh = operand(checked_real("weight_hh", given_weight_hh, {shape + cell.is_paddle(), 2}, input));
    weight_ih = operand(checked_real("weight_ih", given_weight_ih, {wide, input.size(-1)}, input));
  }

  Tensor operand(const Tensor& tensor) const { return converted(tensor, product_type); }
  Tensor widened(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape) const {
    return converted(checked_real(name, tensor, shape, weight_hh), type);
  }

  // The input without its padding.
  Tensor rows_of(const Tensor& input, at::ScalarType wanted) const {
    return schedule.has_padding() ? schedule.unpad(with_contiguous_rows(input, wanted))
                                  : converted(input, wanted);
  }
  View rows(const Tensor& tensor) const { return View::of(tensor, schedule.rows()); }
  Tensor empty(at::IntArrayRef shape) const { return allocate(shape, type, weight_hh); }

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
    return {cell,
            schedule.steps(),
            read_pointer<T>(weight_hh),
            read_pointer<T>(first_state),
            write_pointer<T>(last_state),
            output.defined() ? Schedule::strides(output) : Strides{}};
  }
};

// The time loop for sizes at which the recurrent products are better left to ATen.
template <class AnyPass>
void run_step_by_step(const Layer& layer, const AnyPass& pass) {
  using T = typename AnyPass::Value;
  const Steps& steps = layer.schedule.host_steps();
  const int64_t size = layer.cell.size;
  const bool after = layer.cell.resets_after();
  const Tensor workspaces = layer.empty({steps.sequences, kSlots * size});
  Tensor gate_weights = weight_blocks(layer.cell, layer.weight_hh, 0, 2 + after).tensor();
  Tensor candidate_weights = weight_blocks(layer.cell, layer.weight_hh, 2, 1).tensor();
  if (!AnyPass::kIsForward) gate_weights = gate_weights.t(), candidate_weights = candidate_weights.t();

  run_phase(pass, Phase::begin, 0, steps.sequences, write_pointer<T>(workspaces));
  for (int64_t step = 0; step < steps.count; ++step) {
    const int64_t t = steps.time(AnyPass::kIsForward ? step : steps.count - 1 - step),
                  active = steps.active(t);
    if (active == 0) continue;
    const auto run = [&](Phase phase) { run_phase(pass, phase, t, active, write_pointer<T>(workspaces)); };
    const auto slots = [&](int first, int count) {
      return View::of(workspaces, active).slice(first * size, count * size).tensor();
    };
    const Tensor gates = slots(0, 2 + after), state = slots(kStateSlot, 1);
    if (AnyPass::kIsForward) {
      if (pass.steps.reset) run(Phase::restart);
      multiply_on_aten(gates, state, gate_weights);
    }
    if (after) {
      run(Phase::gates_and_update);
    } else {
      const Tensor candidate = slots(2, 1), carried = slots(kCarriedSlot, 1);
      run(AnyPass::kIsForward ? Phase::gates : Phase::update);
      AnyPass::kIsForward ? multiply_on_aten(candidate, carried, candidate_weights)
                          : multiply_on_aten(carried, candidate, candidate_weights);
      run(AnyPass::kIsForward ? Phase::update : Phase::gates);
    }
    if (!AnyPass::kIsForward) {
      multiply_on_aten(state, gates, gate_weights, /*add=*/true);
      if (pass.steps.reset) run(Phase::restart);
    }
  }
  run_phase(pass, Phase::end, 0, steps.sequences, write_pointer<T>(workspaces));
}

template <class AnyPass>
void run(const Layer& layer, const AnyPass& pass) {
  if (pass.steps.sequences == 0) return;
  if (layer.product_type != layer.type || !try_whole_pass(pass)) run_step_by_step(layer, pass);
}

// The output and the last state. With `Saves`, also the tensors of Saved, with room for a row per position:
// the rows to spare are never touched, so they cost no time.
template <bool Saves>
auto forward_op(const Tensor& input, const OptionalTensor& hidden, const OptionalTensor& weight_ih,
                const Tensor& weight_hh, const OptionalTensor& bias_ih, const OptionalTensor& bias_hh,
                const OptionalTensor& lengths, const OptionalTensor& batch_sizes, const OptionalTensor& reset,
                at::IntArrayRef variant, bool reverse) {
  const CallScope scope(input);
  const Layer layer(input, weight_ih, weight_hh, lengths, batch_sizes, reset, variant, reverse);
  const int64_t size = layer.cell.size, positions = layer.schedule.positions();
  const Tensor input_bias = layer.bias("bias_ih", bias_ih), recurrent_bias = layer.bias("bias_hh", bias_hh);
  const Tensor first_state = layer.state("hidden", hidden);
  // A little padding is cheaper to project, and then ignore, than to take out.
  const bool keeps_padding = !Saves && positions - layer.schedule.rows() <= positions / 8;
  const int64_t rows = keeps_padding ? positions : layer.schedule.rows();
  const auto x_type = weight_ih ? layer.product_type : layer.type;
  const Tensor x = keeps_padding ? converted(input, x_type) : layer.rows_of(input, x_type);

  const Tensor output = layer.empty(layer.output_shape), last_state = layer.empty(layer.state_shape);
  if (layer.schedule.has_padding()) layer.schedule.clear_padding(output);
  Tensor gates, carried, previous;
  if (Saves || weight_ih) gates = layer.empty({Saves ? positions : rows, 3 * size});
  if (Saves) carried = layer.empty({positions, size}), previous = layer.empty({positions, size});

  dispatch_accumulator(float_dtype("weight_hh", weight_hh), [&]<class T>() {
    if (weight_ih)
      multiply<T>(View::of(gates, rows), View::of(x, rows), View::of(layer.weight_ih, 3 * size).transposed());
    const Saved<T> saved{Saves ? write_pointer<T>(gates) : nullptr, write_pointer<T>(carried),
                         write_pointer<T>(previous)};
    run(layer, Forward<T>{layer.pass<T>(first_state, last_state, output),
                          read_pointer<T>(weight_ih ? gates : x), keeps_padding, read_pointer<T>(input_bias),
                          read_pointer<T>(recurrent_bias), write_pointer<T>(output), saved});
  });

  const auto results =
      std::tuple(converted(output, input.scalar_type()), converted(last_state, input.scalar_type()));
  if constexpr (Saves) {
    return std::tuple_cat(results, std::tuple(gates, carried, previous));
  } else {
    return results;
  }
}

// The gradients of those of the first six arguments that `needs` asks for. The others are undefined.
std::array<Tensor, 6> gradients(const Tensor& input, const OptionalTensor& hidden,
                                const OptionalTensor& weight_ih, const Tensor& weight_hh,
                                const OptionalTensor& bias_ih, const OptionalTensor& bias_hh,
                                const OptionalTensor& lengths, const OptionalTensor& batch_sizes,
                                const OptionalTensor& reset, at::IntArrayRef variant, bool reverse,
                                const Tensor& saved_gates, const Tensor& saved_carried,
                                const Tensor& saved_previous, const OptionalTensor& grad_output,
                                const OptionalTensor& grad_last_state, std::array<bool, 6> needs) {
  const CallScope scope(input);
  const Layer layer(input, weight_ih, weight_hh, lengths, batch_sizes, reset, variant, reverse);
  const Cell& cell = layer.cell;
  const int64_t size = cell.size, rows = layer.schedule.rows(), positions = layer.schedule.positions();
  const Tensor gates = layer.widened("gates", saved_gates, {positions, 3 * size}),
               carried = layer.widened("carried", saved_carried, {positions, size}),
               previous = layer.widened("previous", saved_previous, {positions, size});
  const bool has_padding = layer.schedule.has_padding(), after = cell.resets_after();
  const OptionalTensor arguments[] = {input, hidden, weight_ih, weight_hh, bias_ih, bias_hh};
  for (int i = 0; i < 6; ++i)
    TORCH_CHECK_VALUE(arguments[i] || !needs[i], "an absent argument has no gradient");

  // Laid out as the input, or as rows if that has padding.
  const auto empty_rows = [&](int64_t width, at::ScalarType type) {
    at::DimVector shape = has_padding ? at::DimVector{rows, 0} : layer.output_shape;
    shape.back() = width;
    return allocate(shape, type, input);
  };
  const auto as_operand = [&](const Tensor& saved) {
    return layer.product_type == layer.type ? saved : layer.operand(saved.narrow(0, 0, rows));
  };
  Tensor grad_input, grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh;
  Tensor grad_gates = empty_rows(3 * size, layer.type),
         grad_carried = after ? layer.empty({rows, size}) : Tensor();
  const Tensor grad_hidden = layer.empty(layer.shape_of_state(hidden));

  dispatch_accumulator(float_dtype("weight_hh", weight_hh), [&]<class T>() {
    Tensor upstream = checked_real("grad_output", grad_output, layer.output_shape, input);
    if (grad_output) upstream = with_contiguous_rows(upstream, layer.type);
    run(layer,
        Backward<T>{layer.pass<T>(layer.state("grad_last_state", grad_last_state), grad_hidden, upstream),
                    {read_pointer<T>(gates), read_pointer<T>(carried), read_pointer<T>(previous)},
                    read_pointer<T>(upstream),
                    write_pointer<T>(grad_gates),
                    write_pointer<T>(grad_carried)});
    upstream.reset();

    // These follow the two tensors as they change to product_type.
    const View all = layer.rows(grad_gates), both_gates = all.slice(0, 2 * size);
    const View candidate = after ? layer.rows(grad_carried) : all.slice(2 * size, size);
    if (needs[4]) {
      grad_bias_ih = layer.empty(layer.shape_of_bias(bias_ih));
      sum_rows<T>(View::of(grad_bias_ih, 1), all);
    }
    if (needs[5]) {
      grad_bias_hh = layer.empty(layer.shape_of_bias(bias_hh));
      sum_rows<T>(View::of(grad_bias_hh, 1).slice(0, 2 * size), both_gates);
      sum_rows<T>(View::of(grad_bias_hh, 1).slice(2 * size, size), candidate);
    }
    grad_gates = layer.operand(grad_gates), grad_carried = layer.operand(grad_carried);

    if (needs[3]) {
      grad_weight_hh = allocate(weight_hh.sizes(), layer.product_type, input);
      const Tensor states = as_operand(previous), sources = after ? states : as_operand(carried);
      multiply<T>(weight_blocks(cell, grad_weight_hh, 0, 2), layer.rows(states).transposed(), both_gates);
      multiply<T>(weight_blocks(cell, grad_weight_hh, 2, 1), layer.rows(sources).transposed(), candidate);
    }
    grad_carried.reset();
    if (needs[2]) {
      grad_weight_ih = allocate(weight_ih->sizes(), layer.product_type, input);
      multiply<T>(View::of(grad_weight_ih, 3 * size), all.transposed(),
                  layer.rows(layer.rows_of(input, layer.product_type)));
    }
    if (needs[0]) {
      grad_input = weight_ih ? empty_rows(input.size(-1), layer.product_type) : grad_gates;
      if (weight_ih) multiply<T>(layer.rows(grad_input), all, View::of(layer.weight_ih, 3 * size));
      if (has_padding) grad_input = layer.schedule.pad(grad_input);
    }
  });

  std::array grads{grad_input, grad_hidden, grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh};
  for (int i = 0; i < 6; ++i)
    grads[i] = needs[i] ? converted(grads[i], arguments[i]->scalar_type()) : Tensor();
  return grads;
}

// An operator's results must be tensors, so one that was not asked for is empty.
template <class... Grads>
auto or_empty(const Tensor& input, const Grads&... grads) {
  return std::tuple((grads.defined() ? grads : allocate({0}, input.scalar_type(), input))...);
}

template <class... Arguments>
auto backward_op_for(std::array<Tensor, 6> (*)(const Tensor&, Arguments...)) {
  return +[](const Tensor& input, Arguments... arguments) {
    return std::apply([&](const auto&... grads) { return or_empty(input, grads...); },
                      gradients(input, arguments...));
  };
}

// One step on a projected input. These two spare a small call the arguments and results that it has no use
// for.
std::tuple<Tensor, Tensor, Tensor> unit_op(const Tensor& input, const Tensor& hidden, const Tensor& weight,
                                           const OptionalTensor& bias, at::IntArrayRef variant) {
  const auto [output, last_state, gates, carried, previous] =
      forward_op<true>(input, hidden, {}, weight, {}, bias, {}, {}, {}, variant, false);
  return {output, carried, gates};
}

auto unit_backward_op(const Tensor& input, const Tensor& hidden, const Tensor& weight,
                      const OptionalTensor& bias, const Tensor& carried, const Tensor& gates,
                      at::IntArrayRef variant, const OptionalTensor& grad_output, std::array<bool, 4> needs) {
  const auto grads =
      gradients(input, hidden, {}, weight, {}, bias, {}, {}, {}, variant, false, gates, carried, hidden,
                grad_output, {}, {needs[0], needs[1], false, needs[2], false, needs[3]});
  return or_empty(input, grads[0], grads[1], grads[3], grads[5]);
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_gru_infer", &forward_op<false>);
  m.impl("_gru_forward", &forward_op<true>);
  m.impl("_gru_backward", backward_op_for(&gradients));
  m.impl("_gru_unit", &unit_op);
  m.impl("_gru_unit_backward", &unit_backward_op);
}

}  // namespace torch_ops::gru
