"""Which GRU is meant, its one step in ATen, and what the GRU's operators share.

`csrc/common/gru.h` has the same names, and the equations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import FLOATS, HALVES, accumulator_dtype, check_input_dtype, check_tensor
from .._core.registration import Operator, is_traced

Activation = str | int


class Variant(NamedTuple):
    form: str  # "reset_after" or "reset_before" on PyTorch's weights; "paddle_origin" or "paddle" on Paddle's
    activation: str
    gate_activation: str


VARIANT_SCHEMA = "str form, str activation, str gate_activation"
STANDARD = Variant("reset_after", "tanh", "sigmoid")
PADDLE_FORMS = ("paddle_origin", "paddle")


def _hard_sigmoid(x: Tensor, corner: float) -> Tensor:
    # Unlike F.hardsigmoid, this has a second derivative, and an exact slope in float64.
    return torch.where(x >= corner, 1, (x + corner).relu() / (2 * corner))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "hard_sigmoid": lambda x: _hard_sigmoid(x, 3),
    "hard_sigmoid_keras2": lambda x: _hard_sigmoid(x, 2.5),
}
_PADDLE_CODES = ("identity", "sigmoid", "tanh", "relu")


def checked_activation(name: str, value: Activation) -> str:
    if isinstance(value, str) and value in ACTIVATIONS:
        return value
    if isinstance(value, int) and not isinstance(value, bool) and 0 <= value < len(_PADDLE_CODES):
        return _PADDLE_CODES[value]
    choices = ", ".join(map(repr, ACTIVATIONS))
    raise ValueError(f"{name} must be one of {choices}, or one of Paddle's codes 0 to 3, got {value!r}")


def checked_variant(form: str, activation: Activation, gate_activation: Activation) -> Variant:
    if form == "reset_after" and activation == "tanh" and gate_activation == "sigmoid":
        return STANDARD
    return Variant(
        form,
        checked_activation("activation", activation),
        checked_activation("gate_activation", gate_activation),
    )


def describe_activations(activation: Activation, gate_activation: Activation) -> str:
    """What a module's repr adds for activations other than the usual ones."""
    text = "" if activation == "tanh" else f", activation={activation!r}"
    return text if gate_activation == "sigmoid" else f"{text}, gate_activation={gate_activation!r}"


def hidden_size(weight_hh: Tensor, form: str) -> int:
    return weight_hh.shape[0 if form in PADDLE_FORMS else 1]


def paddle_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gates' matrix (H, 2H) and the candidate's (H, H), which Paddle's weight holds end to end."""
    size = weight.shape[0]
    gates, candidate = weight.reshape(-1).split(2 * size * size)
    return gates.view(size, 2 * size), candidate.view(size, size)


def aten_operands(input: Tensor, weight: Tensor, size: int, operands: torch.dtype) -> torch.dtype:
    """What the ATen versions multiply in: halves for a wide layer where those are faster, as the kernels do."""
    if operands not in HALVES or size < 128 or is_traced(input):
        return accumulator_dtype(weight.dtype)
    if not input.is_cpu or (input.shape[:-1].numel() <= 4 and weight.dtype == operands):
        return operands
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("bf16")
    return operands if operands == torch.bfloat16 and has_bfloat16 else torch.float32


def _plus_product(x: Tensor, h: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(x, h, weight) if h.dtype == weight.dtype else x + h.to(weight.dtype) @ weight


class Step:
    """One step of the recurrence, on an input (N, 3H) that is projected and has been through `with_bias`.

    The input and the state have the accumulator's dtype. The weight and the bias may be halves.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, variant: Variant) -> None:
        self.weight = weight
        self.bias = bias
        self.form = variant.form
        self.size = hidden_size(weight, variant.form)
        self.activation = ACTIVATIONS[variant.activation]
        self.gate_activation = ACTIVATIONS[variant.gate_activation]
        if self.form in PADDLE_FORMS:
            self.gate_weight, self.candidate_weight = paddle_blocks(weight)
        elif self.form == "reset_before":
            self.gate_weight, self.candidate_weight = weight.t().split(2 * self.size, 1)

    def with_bias(self, projected: Tensor) -> Tensor:
        """Adds the recurrent bias to all steps at once, unless the reset gate must multiply it."""
        return projected if self.bias is None or self.form == "reset_after" else projected + self.bias

    def __call__(self, projected: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The new state; what the candidate took from the old one; both gates; and the candidate."""
        x_gates, x_candidate = projected.split(2 * self.size, 1)
        if self.form == "reset_after":
            products = F.linear(cast(h, self.weight.dtype), self.weight, self.bias)
            h_gates, carried = cast(products, h.dtype).split(2 * self.size, 1)
            gates = self.gate_activation(x_gates + h_gates)
            r, z = gates.chunk(2, 1)
            c = self.activation(torch.addcmul(x_candidate, r, carried))
        else:
            gates = self.gate_activation(_plus_product(x_gates, h, self.gate_weight))
            first, second = gates.chunk(2, 1)
            r, z = (second, first) if self.form in PADDLE_FORMS else (first, second)
            carried = r * h
            c = self.activation(_plus_product(x_candidate, carried, self.candidate_weight))
        return torch.lerp(h, c, z) if self.form == "paddle" else torch.lerp(c, h, z), carried, gates, c


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Takes None too, and costs a tenth of `to` where there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def fake_gradients(*args: Any) -> tuple[Tensor, ...]:
    """For a backward kernel that begins with its real arguments and ends with `needs`, a flag for each."""
    input, *_, needs = args
    return tuple(
        real.new_empty(real.shape) if needed else input.new_empty(0) for real, needed in zip(args, needs)
    )


def only_needed(grads: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What a `Function.backward` returns, from the gradients of its first arguments."""
    return tuple([grads[i] if needed else None for i, needed in enumerate(needs)])


def fastest(operator: Operator, input: Tensor, size: int) -> Callable[..., Any]:
    """The CPU kernels fill a vector with one sequence's units, so a great many narrow ones go to ATen."""
    if (
        size <= 2
        and input.is_cpu
        and not (is_traced(input) or torch.jit.is_tracing())
        and input.shape[-2] >= 4096
    ):
        return operator.on_aten
    return operator


def check_values(name: str, value: Tensor, weight: Tensor) -> None:
    """`value` is an input or a state that goes with `weight`."""
    check_tensor(name, value, FLOATS, weight)
    check_input_dtype(name, value, weight)
