"""Stand-ins that go through a model's own code in place of its logits, and note what it does with them.

So no table of architectures is needed: a scale, a cap or a shift is whatever the model's `forward` applies.
Its call of `F.cross_entropy` becomes `linear_cross_entropy`, and any other use of the logits is refused.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import HALVES
from ..ops.linear_cross_entropy import linear_cross_entropy


class Refusal(ValueError, AttributeError):
    """The model's loss cannot be reproduced. Being an AttributeError too, it lets `hasattr` answer."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"fuse_loss cannot reproduce this model's loss: {reason}")


def _refuse(use: str) -> NoReturn:
    raise Refusal(f"it needs the logits for {use}")


class HeadInput:
    """What an output layer gets in place of its input, so that `F.linear` gives `Logits`."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden

    def to(self, *args: Any, **options: Any) -> "HeadInput":
        return HeadInput(self.hidden.to(*args, **options))

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"its output layer is more than F.linear, and asks for its input's {name}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Logits":
        if function is not F.linear:
            raise Refusal(f"its output layer is more than F.linear, and calls {function.__name__}")
        return Logits.of(*args, **(kwargs or {}))


class _Term(NamedTuple):
    hidden: Tensor  # (*, D)
    weight: Tensor  # (V, D)
    scale: float


@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """z = bias + the sum over the terms of scale * hidden . weight; or `cap` * tanh(z). An adapter is a term."""

    terms: tuple[_Term, ...]
    bias: Tensor | None
    cap: float | None = None

    @staticmethod
    def of(input: HeadInput, weight: Tensor, bias: Tensor | None = None) -> "Logits":
        return Logits((_Term(input.hidden, weight, 1.0),), bias)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.terms[0].hidden.shape[:-1], self.terms[0].weight.shape[0]])

    @property
    def dtype(self) -> torch.dtype:
        return self.terms[0].weight.dtype

    @property
    def device(self) -> torch.device:
        return self.terms[0].hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *_: Any, **__: Any) -> "Logits":
        """Casts and copies change nothing: the logits are formed in float32, where the hidden states are."""
        return self

    def view(self, *shape: Any) -> "Logits":
        *leading, last = shape[0] if len(shape) == 1 else shape
        if last != self.shape[-1]:
            _refuse(f"a view of shape {shape}")
        return self._with_hidden(lambda hidden: hidden.reshape(*leading, hidden.shape[-1]))

    def __getitem__(self, index: Any) -> "Logits":
        index = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) or part is ... for part in index):
            _refuse("an index that is no slice")
        if len(index) < len(self.shape) and ... not in index[:-1]:
            return self._with_hidden(lambda hidden: hidden[index])
        *leading, classes = index
        examples = self._with_hidden(lambda hidden: hidden[(*leading, slice(None))])
        if classes in (..., slice(None)):
            return examples
        terms = tuple(term._replace(weight=term.weight[classes]) for term in examples.terms)
        return Logits(terms, None if self.bias is None else self.bias[classes], self.cap)

    def __mul__(self, factor: Any) -> "Logits":
        if not isinstance(factor, (int, float)) or not factor > 0:
            _refuse("a factor that is no positive number")
        if self.cap is not None:
            return Logits(self.terms, self.bias, self.cap * factor)
        terms = tuple(term._replace(scale=term.scale * factor) for term in self.terms)
        return Logits(terms, None if self.bias is None else _widened(self.bias) * factor)

    def __truediv__(self, divisor: Any) -> "Logits":
        return self * (1 / divisor)

    def __add__(self, other: Any) -> "Logits":
        if isinstance(other, Tensor) and other.shape[-1:] == (other.numel(),) == self.shape[-1:]:
            other = Logits((), other.flatten())
        if not isinstance(other, Logits) or self.cap or other.cap:
            _refuse("a sum with something other than a bias")
        biases = [_widened(bias) for bias in (self.bias, other.bias) if bias is not None]
        return Logits(self.terms + other.terms, sum(biases[1:], biases[0]) if biases else None)

    def tanh(self) -> "Logits":
        if self.cap is not None:
            _refuse("a second tanh")
        return Logits(self.terms, self.bias, cap=1.0)

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "contiguous", "clone"):
            return self.to
        return self.view if name == "reshape" else _refuse(name)

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh:
            return args[0].tanh()
        if function is F.cross_entropy and isinstance(args[0], Logits):
            return Logits.cross_entropy(*args, **(kwargs or {}))
        _refuse(function.__name__)

    def cross_entropy(
        self, target: Tensor, size_average: Any = None, reduce: Any = None, **options: Any
    ) -> Tensor:
        if (
            len(self.shape) != 2
            or size_average is not None
            or reduce is not None
            or target.is_floating_point()
        ):
            _refuse("a cross-entropy that is not one of (N, V) logits against class indices")
        (hidden, weight, scale), *adapters = self.terms
        if adapters:  # x W + a B = [x, a] [W, B]
            hidden = torch.cat(
                [hidden, *((term.hidden * (term.scale / scale)).to(hidden) for term in adapters)], 1
            )
            weight = torch.cat([weight, *(term.weight.to(weight) for term in adapters)], 1)
        factor = self.cap or 1.0  # The loss has cap * tanh(z / cap).
        return linear_cross_entropy(
            hidden.to(weight.dtype) if weight.dtype in HALVES else hidden,
            weight,
            target.to(hidden.device),
            linear_bias=None if self.bias is None else (_widened(self.bias) * factor).to(weight.dtype),
            softcap=self.cap,
            temperature=None if scale * factor == 1 else 1 / (scale * factor),
            **options,
        )

    def _with_hidden(self, change: Callable[[Tensor], Tensor]) -> "Logits":
        return Logits(
            tuple(term._replace(hidden=change(term.hidden)) for term in self.terms), self.bias, self.cap
        )


def _widened(bias: Tensor) -> Tensor:
    return bias.float() if bias.dtype in HALVES else bias
