// The input's projection and the gradients of the weights are one product each, over all steps. Between them
// runs the recurrence of common/gru.h. Halves are widened on the way in and rounded once on the way out.
#include <ATen/ops/mm.h>

#include "ops/gru_steps.h"

namespace torch_ops::gru {
namespace {

// A matrix inside a contiguous tensor. Unlike a tensor's views, it costs nothing to make.
struct View {
  const Tensor& owner;
  int64_t rows, columns;
  Layout layout;

  static View of(const Tensor& tensor, int64_t rows) {
    return {tensor, rows, tensor.size(-1), {0, tensor.size(-1), 1}};
  }
  View transposed() const {
    return {owner, columns, rows, {layout.offset, layout.column_stride, layout.row_stride}};
  }
  View slice(int64_t first, int64_t count) const {  // of the columns
    return {owner,
            rows,
            count,
            {layout.offset + first * layout.column_stride, layout.row_stride, layout.column_stride}};
  }
  Tensor tensor() const {
    return owner.as_strided({rows, columns}, {layout.row_stride, layout.column_stride},
                            owner.storage_offset() + layout.offset);
  }
};

// `count` consecutive gate blocks of a tensor that is laid out as the recurrent weight: (H, count * H).
View weight_blocks(const Cell& cell, const Tensor& weight, int first, int count) {
  return {weight, cell.size, count * cell.size, cell.weight_block(first)};
}

template <class T>
void multiply(const View& c, const View& a, const View& b) {
  if (c.layout.column_stride != 1) return multiply<T>(c.transposed(), b.transposed(), a.transposed());
  if (a.columns == 0) return void(c.tensor().zero_());
  if (c.rows == 0 || c.columns == 0) return;
  if (try_product(c.rows, c.columns, a.columns, read_pointer<T>(a.owner) + a.layout.offset, a.layout,
                  read_pointer<T>(b.owner) + b.layout.offset, b.layout,
                  write_pointer<T>(c.owner) + c.layout.offset, c.layout.row_stride)) {
    return;
  }
  Tensor result = c.tensor();
  at::mm_out(result, a.tensor(), b.tensor());
}

Tensor converted(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined()) return tensor;
  if (tensor.scalar_type() == type) return tensor.contiguous();
  return tensor.to(type, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
}

// A real argument of any precision, as a contiguous tensor in the accumulator's. An absent one is undefined.
Tensor widened(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape, const Tensor& weight) {
  if (!tensor) return {};
  float_dtype(name, *tensor);
  check_tensor(name, *tensor, tensor->scalar_type(), shape, weight);
  return converted(*tensor, accumulator_type(weight));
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
  at::ScalarType type;  // of the arithmetic
  Tensor weight_ih, weight_hh;
  at::DimVector output_shape, state_shape, bias_shape;

  Layer(const Tensor& input, const OptionalTensor& given_weight_ih, const Tensor& given_weight_hh,
        const OptionalTensor& lengths, const OptionalTensor& batch_sizes, const OptionalTensor& reset,
        at::IntArrayRef variant, bool reverse)
      : cell(checked_cell(given_weight_hh, variant)),
        schedule(input, lengths, batch_sizes, reset, reverse),
        type(accumulator_type(given_weight_hh)),
        output_shape(input.sizes()),
        state_shape{1, schedule.host_steps().sequences, cell.size},
        bias_shape{1, 3 * cell.size} {
    const int64_t size = cell.size, wide = 3 * size;
    weight_hh = widened("weight_hh", given_weight_hh,
                        {cell.is_paddle() ? size : wide, cell.is_paddle() ? wide : size}, given_weight_hh);
    weight_ih = widened("weight_ih", given_weight_ih, {wide, input.size(-1)}, weight_hh);
    if (!given_weight_ih) output_shape.back() = wide;
    float_dtype("input", input);
    check_tensor("input", input, input.scalar_type(), output_shape, weight_hh);
    output_shape.back() = size;
  }

  // The input without its padding.
  Tensor rows_of(const Tensor& input) const { return schedule.gather(converted(input, type)); }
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
    return widened(name, tensor, shape_of_state(tensor), weight_hh);
  }
  Tensor bias(const char* name, const OptionalTensor& tensor) const {
    return widened(name, tensor, shape_of_bias(tensor), weight_hh);
  }

  template <class T>
  Pass<T> pass(const Tensor& first_state, const Tensor& last_state) const {
    return {cell, schedule.steps(), read_pointer<T>(weight_hh), read_pointer<T>(first_state),
            write_pointer<T>(last_state)};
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
    Tensor gates = slots(0, 2 + after), state = slots(kStateSlot, 1);
    if (AnyPass::kIsForward) {
      if (pass.steps.reset) run(Phase::restart);
      at::mm_out(gates, state, gate_weights);
    }
    if (after) {
      run(Phase::gates_and_update);
    } else {
      Tensor candidate = slots(2, 1), carried = slots(kCarriedSlot, 1);
      run(AnyPass::kIsForward ? Phase::gates : Phase::update);
      AnyPass::kIsForward ? at::mm_out(candidate, carried, candidate_weights)
                          : at::mm_out(carried, candidate, candidate_weights);
      run(AnyPass::kIsForward ? Phase::update : Phase::gates);
    }
    if (!AnyPass::kIsForward) {
      state.addmm_(gates, gate_weights);
      if (pass.steps.reset) run(Phase::restart);
    }
  }
  run_phase(pass, Phase::end, 0, steps.sequences, write_pointer<T>(workspaces));
}

template <class AnyPass>
void run(const Layer& layer, const AnyPass& pass) {
  if (pass.steps.sequences > 0 && !try_whole_pass(pass)) run_step_by_step(layer, pass);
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
  const Tensor first_state = layer.state("hidden", hidden), x = layer.rows_of(input);

  const Tensor output = layer.empty(layer.output_shape), last_state = layer.empty(layer.state_shape);
  if (layer.schedule.has_padding()) output.zero_();
  Tensor gates, carried, previous;
  if (Saves || weight_ih) gates = layer.empty({Saves ? positions : layer.schedule.rows(), 3 * size});
  if (Saves) carried = layer.empty({positions, size}), previous = layer.empty({positions, size});

  dispatch_accumulator(float_dtype("weight_hh", weight_hh), [&]<class T> {
    if (weight_ih)
      multiply<T>(layer.rows(gates), layer.rows(x), View::of(layer.weight_ih, 3 * size).transposed());
    const Saved<T> saved{Saves ? write_pointer<T>(gates) : nullptr, write_pointer<T>(carried),
                         write_pointer<T>(previous)};
    run(layer, Forward<T>{layer.pass<T>(first_state, last_state), read_pointer<T>(weight_ih ? gates : x),
                          read_pointer<T>(input_bias), read_pointer<T>(recurrent_bias),
                          write_pointer<T>(output), saved});
  });

  const auto results =
      std::tuple(converted(output, input.scalar_type()), converted(last_state, input.scalar_type()));
  if constexpr (Saves) {
    return std::tuple_cat(results, std::tuple(gates, carried, previous));
  } else {
    return results;
  }
}

// The gradients of those of the first six arguments that `needs` asks for, in the accumulator's precision.
std::vector<Tensor> backward_op(const Tensor& input, const OptionalTensor& hidden,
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
  const Tensor gates = widened("gates", saved_gates, {positions, 3 * size}, weight_hh),
               carried = widened("carried", saved_carried, {positions, size}, weight_hh),
               previous = widened("previous", saved_previous, {positions, size}, weight_hh);
  const bool has_padding = layer.schedule.has_padding(), after = cell.resets_after();
  // Laid out as the input, or as Schedule::scatter() wants it.
  const auto empty_rows = [&](int64_t width) {
    at::DimVector shape = has_padding ? at::DimVector{rows + 1, 0} : layer.output_shape;
    shape.back() = width;
    return layer.empty(shape);
  };
  const Tensor grad_gates = empty_rows(3 * size), grad_carried = after ? layer.empty({rows, size}) : Tensor();
  const Tensor grad_hidden = layer.empty(layer.shape_of_state(hidden));

  std::vector<Tensor> grads;
  dispatch_accumulator(float_dtype("weight_hh", weight_hh), [&]<class T> {
    run(layer,
        Backward<T>{layer.pass<T>(layer.state("grad_last_state", grad_last_state), grad_hidden),
                    {read_pointer<T>(gates), read_pointer<T>(carried), read_pointer<T>(previous)},
                    read_pointer<T>(widened("grad_output", grad_output, layer.output_shape, weight_hh)),
                    write_pointer<T>(grad_gates),
                    write_pointer<T>(grad_carried)});
    const View all = layer.rows(grad_gates);
    const View candidate = after ? layer.rows(grad_carried) : all.slice(2 * size, size);

    if (needs[0]) {
      const Tensor grad = weight_ih ? empty_rows(input.size(-1)) : grad_gates;
      if (weight_ih) multiply<T>(layer.rows(grad), all, View::of(layer.weight_ih, 3 * size));
      grads.push_back(has_padding ? layer.schedule.scatter(grad) : grad);
    }
    if (needs[1]) grads.push_back(grad_hidden);
    if (needs[2]) {
      const Tensor& grad = grads.emplace_back(layer.empty({3 * size, input.size(-1)}));
      multiply<T>(View::of(grad, 3 * size), all.transposed(), layer.rows(layer.rows_of(input)));
    }
    if (needs[3]) {
      const Tensor& grad = grads.emplace_back(layer.empty(weight_hh.sizes()));
      multiply<T>(weight_blocks(cell, grad, 0, 2), layer.rows(previous).transposed(), all.slice(0, 2 * size));
      multiply<T>(weight_blocks(cell, grad, 2, 1), layer.rows(after ? previous : carried).transposed(),
                  candidate);
    }
    if (needs[4] || needs[5]) {
      const Tensor ones = layer.empty({rows}).fill_(1);
      const Tensor sums = grads.emplace_back(layer.empty(layer.shape_of_bias(needs[4] ? bias_ih : bias_hh)));
      multiply<T>(View::of(sums, 1), View::of(ones, 1), all);
      if (needs[4] && needs[5])
        grads.push_back(layer.empty(layer.shape_of_bias(bias_hh)).copy_(sums.view(-1)));
      if (needs[5] && after)
        multiply<T>(View::of(grads.back(), 1).slice(2 * size, size), View::of(ones, 1), candidate);
    }
  });
  return grads;
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_gru_infer", &forward_op<false>);
  m.impl("_gru_forward", &forward_op<true>);
  m.impl("_gru_backward", &backward_op);
}

}  // namespace torch_ops::gru
