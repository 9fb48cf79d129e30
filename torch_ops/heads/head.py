import copy
import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import FLOATS, check_integer
from .._core.fixed_state import Structure
from .._core.randomness import draw_seed
from .._core.table_module import TableModule
from ..ops.conventions import as_rows, check_table, reduction_code
from ..ops.table_pass import checked_exclude

StructureT = TypeVar("StructureT", bound=Structure)


class Head(TableModule):
    """The interface that all output heads share. `input` is (*, in_features) throughout.

    A subclass gives `loss`, `nll`, and the three methods on (N, D) rows at the end of this class.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        rows: int,
        bias: bool,
        sparse: bool,
        ignore_index: int,
        reduction: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(sparse)
        check_integer("in_features", in_features, 1)
        reduction_code(reduction, ignore_index)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype}")
        self.in_features, self.num_classes = int(in_features), int(num_classes)
        self.ignore_index, self.reduction = int(ignore_index), reduction
        self.weight = nn.Parameter(torch.empty(rows, in_features, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(rows, device=device, dtype=dtype)) if bias else None
        )

    def own_copy(self, structure: StructureT) -> StructureT:
        """A copy, so that loading a state leaves the caller's alone. Beside meta weights it keeps its data."""
        structure = copy.deepcopy(structure)
        return structure if self.weight.is_meta else structure.to(self.weight.device)

    def reset_parameters(self) -> None:
        self.fill_weight(self._held_table()[0])
        self.reset_bias()

    def fill_weight(self, rows: Tensor, generator: torch.Generator | None = None) -> None:
        """Starts rows as `nn.Linear` does."""
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(rows, -bound, bound, generator)

    def reset_bias(self) -> None:
        if (bias := self._held_table()[1]) is not None:
            nn.init.zeros_(bias)

    def _held_table(self) -> tuple[Tensor, Tensor | None]:
        """The rows of `weight` and `bias` that this process holds: all, unless the head is sharded."""
        return self.weight, self.bias

    def forward(
        self, input: Tensor, target: Tensor | None = None, sample_weight: Tensor | None = None
    ) -> Tensor:
        """With a `target`, the loss: the fast one in training mode, and the exact nll in eval mode.

        Without, `log_prob(input)`.
        """
        if target is not None:
            return self.loss(input, target, sample_weight)
        if sample_weight is not None:
            raise ValueError("sample_weight needs a target, got None")
        return self.log_prob(input)

    def log_prob(self, input: Tensor) -> Tensor:
        """(*, V) normalised log-probabilities; float32 for half inputs."""
        check_table(input, self.weight, self.bias)
        return self._log_prob(as_rows(input)).view(*input.shape[:-1], self.num_classes)

    def topk(self, input: Tensor, k: int, *, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The exact k likeliest classes as (log_probs, classes): (*, k) each, best first, with no gradient.

        `exclude` is (E,) or (*, E), padded with -1; the rest are not renormalised. When fewer than k classes
        remain, the others are class -1 at -inf.
        """
        check_table(input, self.weight, self.bias)
        with torch.no_grad():
            log_probs, classes = self._topk(as_rows(input.detach()), k, checked_exclude(input, k, exclude))
        return log_probs.view(*input.shape[:-1], k), classes.view(*input.shape[:-1], k)

    def predict(self, input: Tensor) -> Tensor:
        """(*): the likeliest class."""
        return self.topk(input, 1)[1].squeeze(-1)

    def sample(
        self, input: Tensor, num_samples: int = 1, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """(*, num_samples) classes from the model's distribution, with replacement."""
        check_table(input, self.weight, self.bias)
        check_integer("num_samples", num_samples, 0)
        with torch.no_grad():
            classes = self._sample(as_rows(input.detach()), num_samples, draw_seed(input.device, generator))
        return classes.view(*input.shape[:-1], num_samples)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, bias={self.bias is not None}, "
            f"sparse={self.sparse}, ignore_index={self.ignore_index}, reduction={self.reduction!r}"
        )

    def loss(self, input: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
        raise NotImplementedError

    def nll(self, input: Tensor, target: Tensor) -> Tensor:
        """(*): the exact, differentiable negative log-likelihood, and 0 for an ignored target."""
        raise NotImplementedError

    def _log_prob(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def _topk(self, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _sample(self, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        raise NotImplementedError
