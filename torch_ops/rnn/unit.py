"""One GRU step on an input that is already projected, with PaddlePaddle's weight layout."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import FLOATS, check_integer, check_shape, check_tensor
from ..native import Operator, backward_through, needs_aten_backward
from . import aten
from .recurrence import check_values, forward_kernel, kernel_gradients
from .variants import PADDLE, PADDLE_ORIGIN, Activation, Variant, describe_activations, variant


class GRUUnitOutput(NamedTuple):
    hidden: Tensor  # (N, H)
    reset_hidden_prev: Tensor  # (N, H): the reset gate times the old state
    gate: Tensor  # (N, 3H): the update gate, the reset gate and the candidate


def _as_layer(input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, codes: Variant) -> tuple:
    return input, hidden, None, weight, None, bias, None, None, None, codes, False


def _results(output: Tensor, carried: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if gates.dtype == output.dtype:
        return output, carried, gates
    return output, carried.to(output.dtype), gates.to(output.dtype)


def _infer(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    output, _, gates, carried, _ = forward_kernel(*_as_layer(*args))
    return _results(output, carried, gates)


class _GRUUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        output, _, gates, carried, previous = forward_kernel(*_as_layer(*args))
        results = _results(output, carried, gates)
        ctx.save_for_backward(*args[:4], gates, carried, previous)
        ctx.codes = args[4]
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        input, hidden, weight, bias, *saved = ctx.saved_tensors
        args, needs = (input, hidden, weight, bias, ctx.codes), ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_gru_unit.aten, args, needs, grads[:1])
        grad_input, grad_hidden, _, grad_weight, _, grad_bias = kernel_gradients(
            (*_as_layer(*args), *saved, grads[0], None),
            (needs[0], needs[1], False, needs[2], False, needs[3]),
        )
        return grad_input, grad_hidden, grad_weight, grad_bias, None


_gru_unit = Operator(
    "gru_unit(Tensor input, Tensor hidden, Tensor weight, Tensor? bias, int[] variant) "
    "-> (Tensor, Tensor, Tensor)",
    _GRUUnit,
    aten.gru_unit,
    _infer,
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
    return GRUUnitOutput(*_gru_unit(input, hidden, weight, bias, codes))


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
