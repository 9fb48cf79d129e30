// The recurrence under gru_unit, GRUCell, GRU and dynamic_gru, for one layer and direction.
//
// T steps, N sequences, H units, and R rows: one for each step that a sequence really has. With x the
// projected input, h the state, and both biases included:
//
//   r = gate(x_r + h W_r)    z = gate(x_z + h W_z)
//   c = activation(x_c + r * (h W_c))   or, with the reset first,    activation(x_c + (r * h) W_c)
//   h = z h + (1 - z) c                 or, in Paddle's default form,  (1 - z) h + z c
//
// A step is a few matrix products with elementwise phases between them. This header has the phases.
#pragma once

#include "common/math.h"
#include "common/product.h"

namespace torch_ops::gru {

enum class Activation { identity, sigmoid, tanh, relu, hard_sigmoid, hard_sigmoid_keras2 };

// The first two have PyTorch's weight (3H, H) and gate order r, z, c. The others have Paddle's order z, r, c,
// and its weight: (H, 2H) followed by (H, H).
enum class Form { reset_after, reset_before, paddle_origin, paddle };

template <class X>
HOST_DEVICE X hard_slope(Activation kind) {
  return math::constant<X>(kind == Activation::hard_sigmoid ? 1.0 / 6 : 0.2);
}

template <class X>
HOST_DEVICE X activate(Activation kind, X x) {
  if (kind == Activation::sigmoid) return math::sigmoid(x);
  if (kind == Activation::tanh) return math::tanh(x);
  if (kind == Activation::relu) return math::relu(x);
  if (kind == Activation::identity) return x;
  // Shifted first, so that the corners come out as exactly 0 and 1.
  const X shift = math::constant<X>(kind == Activation::hard_sigmoid ? 3 : 2.5);
  const X y = math::relu(x + shift) * hard_slope<X>(kind);
  return x >= shift ? math::constant<X>(1) : y;
}

// The gradient of an activation's argument, from that of its result y.
template <class X>
HOST_DEVICE X through(Activation kind, X y, X grad) {
  if (kind == Activation::sigmoid) return grad * (y * (1 - y));
  if (kind == Activation::tanh) return grad * (1 - y * y);
  if (kind == Activation::identity) return grad;
  if (kind == Activation::relu) return y <= 0 ? X{} : grad;
  return y * (1 - y) <= 0 ? X{} : grad * hard_slope<X>(kind);
}

// A matrix inside a flat array.
struct Layout {
  int64_t offset, row_stride, column_stride;
};

struct Cell {
  int64_t size;  // H
  Form form;
  Activation activation, gate_activation;

  HOST_DEVICE bool is_paddle() const { return form == Form::paddle_origin || form == Form::paddle; }
  HOST_DEVICE bool resets_after() const { return form == Form::reset_after; }
  // Which of the three blocks of H each gate is. The candidate is block 2.
  HOST_DEVICE int reset_block() const { return is_paddle(); }
  HOST_DEVICE int update_block() const { return !is_paddle(); }
  // A block's recurrent weights, with a row per unit of h. Block 1 continues the rows of block 0.
  HOST_DEVICE Layout weight_block(int block) const {
    if (!is_paddle()) return {block * size * size, 1, size};
    return block < 2 ? Layout{block * size, 2 * size, 1} : Layout{2 * size * size, size, 1};
  }
};

// Rows are ordered as in a PackedSequence: by time, and within one time by sequence, longest first.
struct Steps {
  int64_t count, sequences;
  bool reverse;
  const int64_t* starts;  // (T + 1,), each time's first row. Null if all sequences have T steps.
  const int64_t* order;   // (N,), each sequence's place in a padded batch. Null if rows need no sorting.
  const bool* reset;      // laid out as the output, or null

  HOST_DEVICE int64_t time(int64_t step) const { return reverse ? count - 1 - step : step; }
  HOST_DEVICE int64_t start(int64_t t) const { return starts ? starts[t] : t * sequences; }
  HOST_DEVICE int64_t active(int64_t t) const { return start(t + 1) - start(t); }
  HOST_DEVICE int64_t place(int64_t j) const { return order ? order[j] : j; }
  // The row of the output that belongs to sequence j at time t.
  HOST_DEVICE int64_t position(int64_t t, int64_t j) const {
    return order ? t * sequences + order[j] : start(t) + j;
  }
  // Whether a reset lies between time t and the one that was processed before it.
  HOST_DEVICE bool restarts(int64_t t, int64_t j) const {
    t += reverse;
    return reset && t < count && j < active(t) && reset[position(t, j)];
  }
};

// Where the rows lie in a tensor that is laid out as the input or output, with a contiguous last dimension.
struct Strides {
  int64_t time, row;  // `time` is 0 for a PackedSequence

  HOST_DEVICE int64_t offset(const Steps& steps, int64_t t, int64_t j) const {
    return t * time + (steps.starts && !steps.order ? steps.start(t) + j : steps.place(j)) * row;
  }
};

// Each running sequence has a workspace of five slots of H values. Slots 0 to 2 hold the recurrent products
// on the way forward, and their gradients on the way back.
constexpr int kCarriedSlot = 3;  // r * h or h W_c, whichever the candidate needs; or the gradient of r * h
constexpr int kStateSlot = 4;    // h, or its gradient
constexpr int kSlots = 5;

// One sequence at one time.
template <class T>
struct Site {
  int64_t t, j, row, position;
  int64_t output;  // the offset of the output, or of its gradient
  T* workspace;
  int64_t pitch;  // from one slot to the next

  HOST_DEVICE T* slot(int index) const { return workspace + index * pitch; }
};

template <class T>
constexpr Dtype kAccumulator = std::is_same_v<T, double> ? Dtype::float64 : Dtype::float32;

enum class Phase { begin, restart, gates, update, gates_and_update, end };

// `Units` names a few of the H units: units.load(values) and units.store(values, x) touch only those.
template <class T>
struct Pass {
  using Value = T;
  Cell cell;
  Steps steps;
  Dtype operands;  // of the products, and the type of the weight
  const void* weight;
  const T* first_state;    // (N, H), or null for zeros
  T* last_state;           // (N, H)
  Strides output_strides;  // on the way back, those of the output's gradient

  HOST_DEVICE Site<T> site(int64_t t, int64_t j, T* workspace, int64_t pitch) const {
    return {t,         j,    steps.start(t) + j, steps.position(t, j), output_strides.offset(steps, t, j),
            workspace, pitch};
  }

  template <Phase P, class Units>
  HOST_DEVICE void move_state(const Site<T>& at, Units units) const {
    using X = typename Units::Value;
    T* state = at.slot(kStateSlot);
    const int64_t place = steps.place(at.j) * cell.size;
    if (P == Phase::begin) units.store(state, first_state ? units.load(first_state + place) : X{});
    if (P == Phase::restart && steps.restarts(at.t, at.j)) units.store(state, X{});
    if (P == Phase::end) units.store(last_state + place, units.load(state));
  }
};

// What backward needs of each row. All are null if it will not run.
template <class T>
struct Saved {
  T* gates;     // (R, 3H): r, z and c, in the cell's order. May overwrite the projected input.
  T* carried;   // (R, H)
  T* previous;  // (R, H): h before the step
};

// begin; then at each time restart, products, gates, [the candidate's product], update; and end.
template <class T>
struct Forward : Pass<T> {
  static constexpr bool kIsForward = true;
  const T* projected;  // (R, 3H), or (T * N, 3H) if it `has_padding`
  bool has_padding;
  const T *bias_ih, *bias_hh;  // (3H,) or null
  T* output;
  Saved<T> saved;

  template <Phase P, class Units>
  HOST_DEVICE void apply(const Site<T>& at, Units units) const {
    if constexpr (P == Phase::gates || P == Phase::gates_and_update) open_gates(at, units);
    if constexpr (P == Phase::update || P == Phase::gates_and_update) update_state(at, units);
    this->template move_state<P>(at, units);
  }

  HOST_DEVICE const T* projected_block(const Site<T>& at, int block) const {
    return projected + (3 * (has_padding ? at.position : at.row) + block) * this->cell.size;
  }

  template <class Units>
  HOST_DEVICE auto input_part(const Site<T>& at, int block, Units units) const {
    const auto x = units.load(projected_block(at, block));
    return bias_ih ? x + units.load(bias_ih + block * this->cell.size) : x;
  }

  template <class Units>
  HOST_DEVICE auto recurrent_part(const Site<T>& at, int block, Units units) const {
    const auto product = units.load(at.slot(block));
    return bias_hh ? product + units.load(bias_hh + block * this->cell.size) : product;
  }

  template <class Units>
  HOST_DEVICE auto open_gate(const Site<T>& at, int block, Units units) const {
    const auto gate =
        activate(this->cell.gate_activation, input_part(at, block, units) + recurrent_part(at, block, units));
    units.store(at.slot(block), gate);
    if (saved.gates) units.store(saved.gates + (3 * at.row + block) * this->cell.size, gate);
    return gate;
  }

  template <class Units>
  HOST_DEVICE void open_gates(const Site<T>& at, Units units) const {
    const Cell& cell = this->cell;
    const auto r = open_gate(at, cell.reset_block(), units);
    open_gate(at, cell.update_block(), units);
    const auto carried =
        cell.resets_after() ? recurrent_part(at, 2, units) : r * units.load(at.slot(kStateSlot));
    units.store(at.slot(kCarriedSlot), carried);
    if (saved.gates) units.store(saved.carried + at.row * cell.size, carried);
  }

  template <class Units>
  HOST_DEVICE void update_state(const Site<T>& at, Units units) const {
    const Cell& cell = this->cell;
    const auto recurrent = cell.resets_after()
                               ? units.load(at.slot(cell.reset_block())) * units.load(at.slot(kCarriedSlot))
                               : recurrent_part(at, 2, units);
    const auto c = activate(cell.activation, input_part(at, 2, units) + recurrent);
    const auto z = units.load(at.slot(cell.update_block())), h = units.load(at.slot(kStateSlot));
    const auto next = cell.form == Form::paddle ? (1 - z) * h + z * c : z * h + (1 - z) * c;
    units.store(at.slot(kStateSlot), next);
    units.store(output + at.output, next);
    if (!saved.gates) return;
    units.store(saved.gates + (3 * at.row + 2) * cell.size, c);
    units.store(saved.previous + at.row * cell.size, h);
  }
};

// begin; then at each time update, [the candidate's product], gates, products, restart; and end.
template <class T>
struct Backward : Pass<T> {
  static constexpr bool kIsForward = false;
  Saved<const T> saved;
  const T* grad_output;  // or null
  T* grad_gates;         // (R, 3H): the gradient of the projected input
  T* grad_carried;       // (R, H), if the reset comes after the product

  template <Phase P, class Units>
  HOST_DEVICE void apply(const Site<T>& at, Units units) const {
    if constexpr (P == Phase::update || P == Phase::gates_and_update) through_update(at, units);
    if constexpr (P == Phase::gates || P == Phase::gates_and_update) through_reset(at, units);
    this->template move_state<P>(at, units);
  }

  template <class Units>
  HOST_DEVICE auto gate(const Site<T>& at, int block, Units units) const {
    return units.load(saved.gates + (3 * at.row + block) * this->cell.size);
  }

  template <class Units>
  HOST_DEVICE void emit(const Site<T>& at, int block, Units units, typename Units::Value grad) const {
    units.store(at.slot(block), grad);
    units.store(grad_gates + (3 * at.row + block) * this->cell.size, grad);
  }

  template <class Units>
  HOST_DEVICE void through_update(const Site<T>& at, Units units) const {
    const Cell& cell = this->cell;
    auto grad = units.load(at.slot(kStateSlot));
    if (grad_output) grad += units.load(grad_output + at.output);
    const auto z = gate(at, cell.update_block(), units), c = gate(at, 2, units);
    const auto h = units.load(saved.previous + at.row * cell.size);
    const bool z_keeps = cell.form != Form::paddle;
    emit(at, cell.update_block(), units, through(cell.gate_activation, z, grad * (z_keeps ? h - c : c - h)));
    emit(at, 2, units, through(cell.activation, c, grad * (z_keeps ? 1 - z : z)));
    units.store(at.slot(kStateSlot), grad * (z_keeps ? z : 1 - z));
  }

  template <class Units>
  HOST_DEVICE void through_reset(const Site<T>& at, Units units) const {
    const Cell& cell = this->cell;
    // r multiplies h W_c or h, and `grad` belongs to the result.
    const bool after = cell.resets_after();
    const auto r = gate(at, cell.reset_block(), units), grad = units.load(at.slot(after ? 2 : kCarriedSlot));
    const auto factor = units.load((after ? saved.carried : saved.previous) + at.row * cell.size);
    emit(at, cell.reset_block(), units, through(cell.gate_activation, r, grad * factor));
    if (after) {
      units.store(at.slot(2), grad * r);
      units.store(grad_carried + at.row * cell.size, grad * r);
    } else {
      units.store(at.slot(kStateSlot), units.load(at.slot(kStateSlot)) + grad * r);
    }
  }
};

// Calls `body.template operator()<phase>()`.
template <class Body>
void dispatch_phase(Phase phase, Body&& body) {
  if (phase == Phase::begin) body.template operator()<Phase::begin>();
  if (phase == Phase::restart) body.template operator()<Phase::restart>();
  if (phase == Phase::gates) body.template operator()<Phase::gates>();
  if (phase == Phase::update) body.template operator()<Phase::update>();
  if (phase == Phase::gates_and_update) body.template operator()<Phase::gates_and_update>();
  if (phase == Phase::end) body.template operator()<Phase::end>();
}

// The launchers, for Forward and Backward of float and double.

// Runs the whole pass, products included, or returns false where common/gru_time_loop.h's StepByStep is
// faster.
template <class AnyPass>
bool try_whole_pass(const AnyPass& pass, int64_t rows);

// One phase of that loop, for the first `sequences`. `workspaces` is (N, kSlots, H).
template <class AnyPass>
void run_phase(const AnyPass& pass, Phase phase, int64_t t, int64_t sequences,
               typename AnyPass::Value* workspaces);

// The sum of a matrix's rows, in its own type, which is an accumulator's. False leaves it to ATen.
bool try_sum_rows(Operand matrix, int64_t rows, int64_t columns, void* sums);

// Whether a layer's products should take their operands in this half type, rather than in float32. That
// rounds them, but reads half the bytes and can use matrix units. `is_stored_so` says that the weights have
// that type.
bool prefers_half_products(Dtype half, bool is_stored_so, int64_t size, int64_t steps, int64_t rows);

// Neither waits for the device nor reads `ids` after it has returned, so a CUDA graph can hold it.
void copy_from_host(const int64_t* ids, int64_t count, int64_t* on_device);

// Between a padded batch (T, N, width) and its rows (R, width). `unpad` leaves the padding out, `pad` fills
// it with zeros, and `clear_padding` does only the latter.
enum class Move { unpad, pad, clear_padding };
void move_rows(Move move, Dtype dtype, const Steps& steps, int64_t width, void* padded, Strides strides,
               void* rows);

#define TORCH_OPS_GRU_PASS(...)                              \
  template bool try_whole_pass(const __VA_ARGS__&, int64_t); \
  template void run_phase(const __VA_ARGS__&, Phase, int64_t, int64_t, __VA_ARGS__::Value*);
#define TORCH_OPS_GRU_LAUNCHERS(T) \
  TORCH_OPS_GRU_PASS(Forward<T>)   \
  TORCH_OPS_GRU_PASS(Backward<T>)

}  // namespace torch_ops::gru
