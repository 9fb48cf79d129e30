"""One GRU step on an input that is already projected, with PaddlePaddle's weight layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS, accumulator_dtype, check_shape, check_tensor
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from .gru_variants import (
    VARIANT_SCHEMA,
    Activation,
    Step,
    Variant,
    aten_operands,
    cast,
    check_values,
    checked_variant,
    fake_gradients,
    fastest,
    only_needed,
)
from .product import operand_dtype


class GRUUnitOutput(NamedTuple):
    """What `gru_unit` returns. Only `hidden` has a gradient."""

    hidden: Tensor  # (N, H)
    reset_hidden_prev: Tensor  # (N, H): the reset gate times the old state
    gate: Tensor  # (N, 3H): the update gate, the reset gate and the candidate


def gru_unit(
    input: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    origin_mode: bool = True,
) -> GRUUnitOutput:
    """One step of a GRU that applies its reset gate before the recurrent product::

        z, r = gate_activation(x[:, :2H] + hidden @ W_zr)      with x = input + bias
        c    = activation(x[:, 2H:] + (r * hidden) @ W_c)
        new  = z * hidden + (1 - z) * c                        or (1 - z) * hidden + z * c without origin_mode

    For a model from PaddlePaddle take `paddle.gru_unit`, which has Paddle's default for `origin_mode`.

    Args:
        input: (N, 3H), already projected.
        hidden: (N, H).
        weight: (H, 3H). Its memory holds W_zr (H, 2H) and then W_c (H, H), so they are not column blocks.
        bias: (1, 3H) or (3H,).
        activation: the candidate's: a name as for `GRU`, or one of Paddle's codes 0 to 3.
        gate_activation: that of both gates.
        origin_mode: whether z is the share of the old state, as in the original paper.

    Returns:
        `hidden` (N, H), the new state; `reset_hidden_prev` (N, H), r * hidden; and `gate` (N, 3H), [z, r, c].
        Only the first has a gradient.

    Example:
        >>> torch_ops.gru_unit(torch.zeros(1, 6), torch.ones(1, 2), torch.zeros(2, 6)).hidden
        tensor([[0.5000, 0.5000]])
    """
    variant = checked_variant("paddle_origin" if origin_mode else "paddle", activation, gate_activation)
    size = check_paddle_weights(weight, bias)
    check_values("input", input, weight)
    check_values("hidden", hidden, weight)
    if input.dim() != 2 or input.shape[1] != 3 * size:
        raise ValueError(f"input must have shape (N, {3 * size}), got {tuple(input.shape)}")
    check_shape("hidden", hidden, (input.shape[0], size))
    run = fastest(_gru_unit, input, size)
    return GRUUnitOutput(*run(input, hidden, weight, bias, *variant, operand_dtype(input, weight)))


def check_paddle_weights(weight: Tensor, bias: Tensor | None) -> int:
    """Returns H."""
    check_tensor("weight", weight, FLOATS)
    shape = weight.shape
    if len(shape) != 2 or shape[1] != 3 * shape[0] or shape[0] == 0:
        raise ValueError(f"weight must have shape (H, 3H) with H at least 1, got {tuple(shape)}")
    if bias is not None:
        check_tensor("bias", bias, (weight.dtype,), weight)
        check_shape("bias", bias, (1, shape[1]), (shape[1],))
    return shape[0]


def _rounded(
    dtype: torch.dtype, output: Tensor, carried: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return cast(output, dtype), cast(carried, dtype), cast(gates, dtype)


def _aten(
    input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    *variant, operands = options
    operands = aten_operands(input, weight, weight.shape[0], operands)
    wide = accumulator_dtype(weight.dtype)
    step = Step(cast(weight, operands), cast(bias, wide), Variant(*variant))
    output, carried, gates, candidate = step(step.with_bias(cast(input, wide)), cast(hidden, wide))
    return _rounded(input.dtype, output, carried.detach(), torch.cat([gates, candidate], 1).detach())


def _fake_forward(input: Tensor, hidden: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = accumulator_dtype(weight.dtype)
    carried, gates = (like.new_empty(like.shape, dtype=wide) for like in (hidden, input))
    return input.new_empty(hidden.shape), carried, gates


_ARGUMENTS = (
    f"Tensor input, Tensor hidden, Tensor weight, Tensor? bias, {VARIANT_SCHEMA}, ScalarType operands"
)
# The second and third results are in the accumulator's dtype, as backward needs them.
_forward_kernel = Kernel(f"_gru_unit_forward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _fake_forward).op
_backward_kernel = Kernel(
    f"_gru_unit_backward({_ARGUMENTS}, Tensor gates, Tensor carried, Tensor? grad_output, bool[4] needs) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    fake_gradients,
).op


class _GRUUnit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, carried, gates = _forward_kernel(input, hidden, weight, bias, *options)
        ctx.save_for_backward(gates, carried, input, hidden, weight, bias)
        ctx.options = options
        ctx.set_materialize_grads(False)
        output, carried, gates = _rounded(input.dtype, output, carried, gates)
        ctx.mark_non_differentiable(carried, gates)
        return output, carried, gates

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_output, *_ = grads
        gates, carried, *reals = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_gru_unit.aten, (*reals, *ctx.options), needs, [grad_output])
        results = _backward_kernel(*reals, *ctx.options, gates, carried, grad_output, needs[: len(reals)])
        return only_needed(results, needs)


_gru_unit = Operator(
    f"gru_unit({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _GRUUnit,
    _aten,
    lambda input, *rest: _rounded(input.dtype, *_forward_kernel(input, *rest)),
)
