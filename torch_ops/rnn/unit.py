"""One GRU step on an input that is already projected, with PaddlePaddle's weight layout."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.checks import FLOATS, accumulator_dtype, check_integer, check_shape, check_tensor
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from . import aten
from .recurrence import check_values, fake_gradients, fastest, only_needed
from .variants import PADDLE, PADDLE_ORIGIN, Activation, Variant, describe_activations, variant


class GRUUnitOutput(NamedTuple):
    hidden: Tensor  # (N, H)
    reset_hidden_prev: Tensor  # (N, H): the reset gate times the old state
    gate: Tensor  # (N, 3H): the update gate, the reset gate and the candidate


_REALS = "Tensor input, Tensor hidden, Tensor weight, Tensor? bias"


def _fake_forward(input: Tensor, hidden: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = accumulator_dtype(weight.dtype)
    carried, gates = (like.new_empty(like.shape, dtype=wide) for like in (hidden, input))
    return input.new_empty(hidden.shape), carried, gates


# The second and third results are in the accumulator's dtype, as backward needs them.
_forward_kernel = Kernel(f"_gru_unit({_REALS}, int[] variant) -> (Tensor, Tensor, Tensor)", _fake_forward).op
_backward_kernel = Kernel(
    f"_gru_unit_backward({_REALS}, Tensor carried, Tensor gates, int[] variant, Tensor? grad_output, "
    "bool[4] needs) -> (Tensor, Tensor, Tensor, Tensor)",
    fake_gradients,
).op


def _rounded(output: Tensor, carried: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if gates.dtype == output.dtype:
        return output, carried, gates
    return output, carried.to(output.dtype), gates.to(output.dtype)


class _GRUUnit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, codes: Variant
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, carried, gates = _forward_kernel(input, hidden, weight, bias, codes)
        results = _rounded(output, carried, gates)
        ctx.save_for_backward(input, hidden, weight, bias, carried, gates)
        ctx.codes = codes
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_gru_unit.aten, (*saved[:4], ctx.codes), needs, grads[:1])
        return only_needed(_backward_kernel(*saved, ctx.codes, grads[0], needs[:4]), needs)


_gru_unit = Operator(
    f"gru_unit({_REALS}, int[] variant) -> (Tensor, Tensor, Tensor)",
    _GRUUnit,
    aten.gru_unit,
    lambda *args: _rounded(*_forward_kernel(*args)),
)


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
    """One step of a GRU that applies its reset gate before the recurrent product.

        u, r = gate_activation(x[:, :2H] + hidden @ W_ur)      with x = input + bias
        c    = activation(x[:, 2H:] + (r * hidden) @ W_c)
        new  = u * hidden + (1 - u) * c                        or (1 - u) * hidden + u * c without origin_mode

    Args:
        input: (N, 3H), already projected.
        hidden: (N, H).
        weight: (H, 3H). Its memory holds W_ur (H, 2H) and then W_c (H, H), so they are not column blocks.
        bias: (1, 3H) or (3H,).

    Returns:
        `hidden`, the new state; `reset_hidden_prev`, r * hidden; and `gate`, [u, r, c]. Only the first has a
        gradient.
    """
    codes = variant(PADDLE_ORIGIN if origin_mode else PADDLE, activation, gate_activation)
    size = check_paddle_weights(weight, bias)
    check_values("input", input, weight)
    check_values("hidden", hidden, weight)
    if input.dim() != 2 or input.shape[1] != 3 * size:
        raise ValueError(f"input must have shape (N, {3 * size}), got {tuple(input.shape)}")
    check_shape("hidden", hidden, (input.shape[0], size))
    return GRUUnitOutput(*fastest(_gru_unit, input, size)(input, hidden, weight, bias, codes))


class GRUUnit(nn.Module):
    """`gru_unit` with its `weight` (H, 3H) and `bias` (1, 3H), which start as `nn.GRUCell`'s do."""

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        bias: bool = True,
        *,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        origin_mode: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("hidden_size", hidden_size, 1)
        variant(PADDLE, activation, gate_activation)
        self.hidden_size, self.origin_mode = hidden_size, origin_mode
        self.activation, self.gate_activation = activation, gate_activation
        self.weight = nn.Parameter(torch.empty(hidden_size, 3 * hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(1, 3 * hidden_size)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, hidden: Tensor) -> GRUUnitOutput:
        return gru_unit(
            input,
            hidden,
            self.weight,
            self.bias,
            activation=self.activation,
            gate_activation=self.gate_activation,
            origin_mode=self.origin_mode,
        )

    def extra_repr(self) -> str:
        text = f"{self.hidden_size}" + (", bias=False" if self.bias is None else "")
        text += describe_activations(self.activation, self.gate_activation)
        return text if self.origin_mode else f"{text}, origin_mode=False"
