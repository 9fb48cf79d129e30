"""The codes that say which GRU is meant. `csrc/common/gru.h` has the same ones, and the equations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Activation = str | int
Variant = Sequence[int]  # the form, the candidate's activation, the gates' activation

RESET_AFTER, RESET_BEFORE, PADDLE_ORIGIN, PADDLE = range(4)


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
# Paddle's own codes are the first four.
_CODES: dict[Activation, int] = {name: code for code, name in enumerate(ACTIVATIONS)}
_CODES |= {code: code for code in range(4)}

STANDARD = (RESET_AFTER, _CODES["tanh"], _CODES["sigmoid"])


def activation_code(name: str, value: Activation) -> int:
    if isinstance(value, (str, int)) and not isinstance(value, bool) and value in _CODES:
        return _CODES[value]
    choices = ", ".join(map(repr, ACTIVATIONS))
    raise ValueError(f"{name} must be one of {choices}, or one of Paddle's codes 0 to 3, got {value!r}")


def variant(form: int, activation: Activation, gate_activation: Activation) -> tuple[int, int, int]:
    return (
        form,
        activation_code("activation", activation),
        activation_code("gate_activation", gate_activation),
    )


def describe_activations(activation: Activation, gate_activation: Activation) -> str:
    """What a module's repr adds for activations other than the usual ones."""
    text = "" if activation == "tanh" else f", activation={activation!r}"
    return text if gate_activation == "sigmoid" else f"{text}, gate_activation={gate_activation!r}"
