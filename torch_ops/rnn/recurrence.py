"""One layer and direction of a GRU as an operator: what every public function and module is built on.

T steps, N sequences, H units. `csrc/common/gru.h` describes the kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, accumulator_dtype, check_input_dtype, check_shape, check_tensor
from ..native import Kernel, Operator, backward_through, needs_aten_backward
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


def _fake_backward(*args: Any) -> list[Tensor]:
    return [real.new_empty(real.shape) for real, needed in zip(args, args[-1]) if needed]


infer_kernel = Kernel(f"_gru_infer({_REALS}, {_OPTIONS}) -> (Tensor, Tensor)", _fake_infer).op
# Also returns each step's gates, what its candidate took from the old state, and the old state.
forward_kernel = Kernel(
    f"_gru_forward({_REALS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fake_forward
).op
_backward_kernel = Kernel(
    f"_gru_backward({_REALS}, {_OPTIONS}, Tensor gates, Tensor carried, Tensor previous, "
    "Tensor? grad_output, Tensor? grad_last_state, bool[6] needs) -> Tensor[]",
    _fake_backward,
).op


def kernel_gradients(arguments: Sequence[Any], needs: Sequence[bool]) -> list[Tensor | None]:
    """A gradient or None for each of the six real arguments."""
    grads = iter(_backward_kernel(*arguments, needs))
    return [next(grads) if needed else None for needed in needs]


class _GRULayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        output, last_state, *saved = forward_kernel(*args)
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
        return *kernel_gradients((*args, *tensors[9:], *grads), needs[:6]), None, None, None, None, None


# `input` is (T, N, *); or (N, *), one step; or a PackedSequence's data, with `batch_sizes` and `hidden`.
# Without `weight_ih` it is already projected. `hidden` is (N, H) or (1, N, H), and `reset` is shaped like the
# input without its last dimension. Returns the output, laid out as the input, and the last state (1, N, H).
gru_layer = Operator(
    f"gru_layer({_REALS}, {_OPTIONS}) -> (Tensor, Tensor)",
    _GRULayer,
    aten.gru_layer,
    infer_kernel,
    traceable=False,
)


def check_values(name: str, value: Tensor, weight: Tensor) -> None:
    """`value` is an input or a state that goes with `weight`."""
    check_tensor(name, value, FLOATS, weight)
    check_input_dtype(name, value, weight)


def checked_lengths(lengths: Tensor | Sequence[int], count: int) -> Tensor:
    """(N,) int64. The operator checks the values."""
    if isinstance(lengths, (list, tuple)):
        lengths = torch.tensor(lengths) if lengths else torch.empty(0, dtype=torch.int64)
    check_tensor("lengths", lengths, (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
    assert isinstance(lengths, Tensor)
    check_shape("lengths", lengths, (count,))
    return lengths.long()
