// The order of a GRU's products and phases in time, for host code. An engine carries them out:
//
//   stage(body)                             calls body(units) on ranges that cover all H, perhaps on threads
//   phase<P>(now, units)
//   spread(now, slot, blocks, units)        each block's slot = that slot times the block's weights
//   gather(now, blocks, slot, add, units)   that slot (+)= the blocks' slots times their transposed weights
//
// A product reads all units of its source, so whatever writes them belongs to another stage.
#pragma once

#include <algorithm>

#include "common/gru.h"
#include "common/product.h"

namespace torch_ops::gru {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// The sequences that have a step at time t.
struct Moment {
  int64_t t;
  Range sequences;
};

constexpr Range kAllBlocks{0, 3}, kGateBlocks{0, 2}, kCandidateBlock{2, 3};

template <class Engine>
void step_forward(const Cell& cell, Moment now, Engine& engine) {
  if (cell.resets_after()) {
    engine.stage([&](Range units) { engine.spread(now, kStateSlot, kAllBlocks, units); });
    engine.stage([&](Range units) { engine.template phase<Phase::gates_and_update>(now, units); });
    return;
  }
  engine.stage([&](Range units) {
    engine.spread(now, kStateSlot, kGateBlocks, units);
    engine.template phase<Phase::gates>(now, units);
  });
  engine.stage([&](Range units) {
    engine.spread(now, kCarriedSlot, kCandidateBlock, units);
    engine.template phase<Phase::update>(now, units);
  });
}

template <class Engine>
void step_backward(const Cell& cell, Moment now, Engine& engine) {
  if (cell.resets_after()) {
    engine.stage([&](Range units) { engine.template phase<Phase::gates_and_update>(now, units); });
  } else {
    engine.stage([&](Range units) { engine.template phase<Phase::update>(now, units); });
    engine.stage([&](Range units) {
      engine.gather(now, kCandidateBlock, kCarriedSlot, /*add=*/false, units);
      engine.template phase<Phase::gates>(now, units);
    });
  }
  const Range blocks = cell.resets_after() ? kAllBlocks : kGateBlocks;
  engine.stage([&](Range units) { engine.gather(now, blocks, kStateSlot, /*add=*/true, units); });
}

// Takes a group of sequences through all their steps.
template <class AnyPass, class Engine>
void run_time_loop(const AnyPass& pass, Range group, Engine& engine) {
  const Steps& steps = engine.steps();
  const Range units{0, pass.cell.size};
  engine.template phase<Phase::begin>({0, group}, units);
  for (int64_t step = 0; step < steps.count; ++step) {
    const int64_t t = steps.time(AnyPass::kIsForward ? step : steps.count - 1 - step);
    const Moment now{t, {group.begin, std::min(group.end, steps.active(t))}};
    if (now.sequences.size() <= 0) continue;
    if constexpr (AnyPass::kIsForward) {
      if (steps.reset) engine.template phase<Phase::restart>(now, units);
      step_forward(pass.cell, now, engine);
    } else {
      step_backward(pass.cell, now, engine);
      if (steps.reset) engine.template phase<Phase::restart>(now, units);
    }
  }
  engine.template phase<Phase::end>({0, group}, units);
}

// The engine for a pass that try_whole_pass declines: one launch for each phase and each product.
template <class AnyPass, class T = typename AnyPass::Value>
struct StepByStep {
  const AnyPass& pass;
  const Steps& host_steps;
  T* workspaces;  // (N, kSlots, H)

  const Steps& steps() const { return host_steps; }

  template <class Body>
  void stage(const Body& body) const {
    body({0, pass.cell.size});
  }

  template <Phase P>
  void phase(Moment now, Range) const {
    run_phase(pass, P, now.t, now.sequences.end, workspaces);
  }

  void spread(Moment now, int slot, Range blocks, Range) const {
    multiply(now, {slot, slot + 1}, weights(blocks), blocks, /*add=*/false);
  }

  void gather(Moment now, Range blocks, int slot, bool add, Range) const {
    multiply(now, blocks, weights(blocks).transposed(), {slot, slot + 1}, add);
  }

  Operand weights(Range blocks) const {
    const Layout layout = pass.cell.weight_block(blocks.begin);
    const void* data = nullptr;
    dispatch(pass.operands, [&]<class W>() { data = static_cast<const W*>(pass.weight) + layout.offset; });
    return {pass.operands, data, layout.row_stride, layout.column_stride};
  }

  void multiply(Moment now, Range source_slots, Operand weights, Range target_slots, bool add) const {
    const int64_t size = pass.cell.size;
    compute({.operands = pass.operands,
             .m = now.sequences.end,
             .n = target_slots.size() * size,
             .k = source_slots.size() * size,
             .a = {kAccumulator<T>, workspaces + source_slots.begin * size, kSlots * size},
             .b = weights,
             .c = workspaces + target_slots.begin * size,
             .c_stride = kSlots * size,
             .add = add});
  }
};

}  // namespace torch_ops::gru
