"""One layer and direction of a GRU as an operator: what every public function and module is built on.

T steps, N sequences, H units. `csrc/common/gru.h` describes the kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import FLOATS, accumulator_dtype, check_input_dtype, check_shape, check_tensor
from .._core.registration import Kernel, Operator, backward_through, is_traced, needs_aten_backward
from . import aten
from .aten import hidden_size

_REALS = "Tensor input, Tensor? hidden, Tensor? weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh"
_OPTIONS = "Tensor? lengths, Tensor? batch_sizes, Tensor? reset, int[] variant, bool reverse"


def _fake_infer(
    input: Tensor, hidden: Tensor | None, _: Any, weight_hh: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    size, count = hidden_size(weight_hh, rest[-2]), (input if hidden is None else hidden).shape[-2]
    return input.new_empty(*input.shape[:-1], size), input.new_empty(1, count, size)


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    output, last_state = _fake_infer(*args)
    (positions, size), dtype = output.flatten(0, -2).shape, accumulator_dtype(args[3].dtype)
    return output, last_state, *(output.new_empty(positions, k * size, dtype=dtype) for k in (3, 1, 1))


def fake_gradients(*args: Any) -> tuple[Tensor, ...]:
    return tuple(
        real.new_empty(real.shape) if needed else args[0].new_empty(0) for real, needed in zip(args, args[-1])
    )


def only_needed(grads: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What a `Function.backward` returns, from the gradients of its first arguments."""
    return tuple([grads[i] if needed else None for i, needed in enumerate(needs)])


_infer_kernel = Kernel(f"_gru_infer({_REALS}, {_OPTIONS}) -> (Tensor, Tensor)", _fake_infer).op
# Also returns each step's gates, what its candidate took from the old state, and the old state.
_forward_kernel = Kernel(
    f"_gru_forward({_REALS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fake_forward
).op
# A gradient for each of the first six arguments that `needs` names, and an empty tensor for the others.
_backward_kernel = Kernel(
    f"_gru_backward({_REALS}, {_OPTIONS}, Tensor gates, Tensor carried, Tensor previous, "
    "Tensor? grad_output, Tensor? grad_last_state, bool[6] needs) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake_gradients,
).op


class _GRULayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        output, last_state, *saved = _forward_kernel(*args)
        ctx.save_for_backward(*args[:9], *saved)
        ctx.options = args[9:]
        ctx.set_materialize_grads(False)
        return output, last_state

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad
        args = (*tensors[:9], *ctx.options)
        if needs_aten_backward():
            return backward_through(gru_layer.aten, args, needs, grads)
        return only_needed(_backward_kernel(*args, *tensors[9:], *grads, needs[:6]), needs)


# `input` is (T, N, *); or (N, *), one step; or a PackedSequence's data, with `batch_sizes` and `hidden`.
# Without `weight_ih` it is already projected. `hidden` is (N, H) or (1, N, H), and `reset` is shaped like the
# input without its last dimension. Returns the output, laid out as the input, and the last state (1, N, H).
gru_layer = Operator(
    f"gru_layer({_REALS}, {_OPTIONS}) -> (Tensor, Tensor)",
    _GRULayer,
    aten.gru_layer,
    _infer_kernel,
    traceable=False,
)


def fastest(operator: Operator, input: Tensor, size: int) -> Callable[..., Any]:
    """The CPU kernels fill a vector with one sequence's units, so a great many narrow ones go to ATen."""
    if size <= 2 and input.is_cpu and not is_traced(input) and input.shape[-2] >= 4096:
        return operator.aten
    return operator


def check_values(name: str, value: Tensor, weight: Tensor) -> None:
    """`value` is an input or a state that goes with `weight`."""
    check_tensor(name, value, FLOATS, weight)
    check_input_dtype(name, value, weight)


def checked_lengths(lengths: Tensor | Sequence[int], count: int) -> Tensor:
    """(N,) int64. The operator checks the values."""
    if isinstance(lengths, (list, tuple, np.ndarray)):
        lengths = torch.tensor(lengths) if len(lengths) else torch.empty(0, dtype=torch.int64)
    check_tensor("lengths", lengths, (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
    assert isinstance(lengths, Tensor)
    check_shape("lengths", lengths, (count,))
    return lengths.long()
