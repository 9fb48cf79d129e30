"""The interface of every head. Its methods check their arguments, and a subclass does the arithmetic."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._core.checks import FLOATS, check_integer
from .._core.randomness import draw_seed
from .._core.table_module import TableModule
from ..ops.conventions import check_options, check_reduction, check_table, checked_id_rows, checked_target
from .table import LocalTable

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def collective(method: MethodT) -> MethodT:
    """Marks a method that all ranks call together if the head is sharded."""

    @functools.wraps(method)
    def run(head: "Head", *args: Any, **kwargs: Any) -> Any:
        return head._table_type.call(method, head, *args, **kwargs)

    return cast(MethodT, run)


class Head(TableModule):
    """What all output heads share. A head replaces `nn.Linear` plus `cross_entropy`.

    `input` is `(*, in_features)` throughout. Losses and log-probabilities of half inputs are float32.

    Example:
        >>> head = torch_ops.SampledSoftmax(16, 1000)
        >>> isinstance(head, torch_ops.Head)
        True
        >>> head(torch.randn(4, 16), torch.tensor([3, 1, 4, 1])).backward()
    """

    weight: Tensor
    bias: Tensor | None
    _table_type: type[LocalTable] = LocalTable  # `shard_rows` gives a head another.

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool,
        sparse: bool,
        ignore_index: int,
        reduction: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(sparse)
        check_integer("in_features", in_features, 1)
        check_integer("num_classes", num_classes, 1)
        check_reduction(reduction, ignore_index)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype}")
        self.in_features, self.num_classes = int(in_features), int(num_classes)
        self.ignore_index, self.reduction = int(ignore_index), reduction
        self.weight = nn.Parameter(torch.empty(self._num_rows(), in_features, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self._num_rows())) if bias else None
        )

    @collective
    def forward(
        self,
        input: Tensor,
        target: Tensor | None = None,
        sample_weight: Tensor | None = None,
        *,
        exclude: Tensor | None = None,
    ) -> Tensor:
        """The loss: the fast one in training mode, and the exact `nll` in eval mode, reduced the same way.

        Args:
            input: `(*, in_features)`.
            target: `(*)`, or `(*, T)` for a head with `multi_target`. Without it the result is `log_prob(input)`.
            sample_weight: `(*)`, scales each example's loss.
            exclude: `(*, E)` classes, padded with -1, that are out of an example's competition. Its leading
                dimensions broadcast. An example's own targets are never excluded.
        """
        if target is None:
            if sample_weight is not None or exclude is not None:
                raise ValueError("sample_weight and exclude need a target, got None")
            return self.log_prob(input)
        table = self._checked_table(input, needs_leaves=self.sparse)
        target = checked_target(input, target, self._takes_several_targets())
        check_options(input, sample_weight, self.ignore_index, self.reduction)
        return self._loss(table, input, target, sample_weight, self._checked_exclude(table, input, exclude))

    @collective
    def nll(self, input: Tensor, target: Tensor, *, exclude: Tensor | None = None) -> Tensor:
        """The exact, differentiable negative log-likelihood, `(*)`. It never holds N x V values.

        Args:
            input: `(*, in_features)`.
            target: as in `forward`. An ignored target gives 0, and several give their mean.
            exclude: as in `forward`. The model is then the softmax over the other classes.
        """
        table = self._checked_table(input)
        target = checked_target(input, target, self._takes_several_targets())
        return self._nll(table, input, target, self._checked_exclude(table, input, exclude))

    @collective
    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all classes, `(*, num_classes)`.

        Args:
            input: `(*, in_features)`.
        """
        return self._log_prob(self._checked_table(input), input).view(*input.shape[:-1], self.num_classes)

    @collective
    def topk(self, input: Tensor, k: int, *, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The exact k likeliest classes as `(log_probs, classes)`: `(*, k)` each, best first, with no gradient.

        Args:
            input: `(*, in_features)`.
            k: when fewer classes remain, the others are class -1 at -inf.
            exclude: classes to leave out, shaped as in `forward`. The rest are not renormalised.
        """
        table = self._checked_table(input)
        check_integer("k", k, 0)
        if k > max(self.num_classes, 2**31):
            raise ValueError(f"k must be at most 2**31 or the number of classes, got {k}")
        exclude = self._checked_exclude(table, input, exclude)
        with torch.no_grad():
            log_probs, classes = self._topk(table, input.detach(), k, exclude)
        return log_probs.view(*input.shape[:-1], k), classes.view(*input.shape[:-1], k)

    @collective
    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class, `(*)`, or -1 for an input with a NaN.

        Args:
            input: `(*, in_features)`.
        """
        table = self._checked_table(input)
        with torch.no_grad():
            return self._predict(table, input.detach()).view(input.shape[:-1])

    @collective
    def rank(self, input: Tensor, target: Tensor, *, exclude: Tensor | None = None) -> Tensor:
        """How many other classes score at least as high as the target. So 0 is best, and ties count against it.

        The result is int64 and has the shape of `target`. It never holds N x V values.

        Args:
            input: `(*, in_features)`.
            target: `(*)`, or also `(*, T)` for a head with `multi_target`. An ignored target gives -1.
            exclude: classes that are not counted, shaped as in `forward`.
        """
        table = self._checked_table(input)
        has_several = (
            self._takes_several_targets() and isinstance(target, Tensor) and target.dim() == input.dim()
        )
        target = checked_target(input, target, has_several)
        ids = self._target_ids(table, input, target)
        exclude = self._checked_exclude(table, input, exclude)
        with torch.no_grad():
            counts = self._rank(table, input.detach(), ids, exclude)
        return counts.masked_fill(ids < 0, -1).view(target.shape)

    @collective
    def sample(
        self, input: Tensor, num_samples: int = 1, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Classes from the model's distribution, `(*, num_samples)`, or -1 for an input with a NaN.

        Args:
            input: `(*, in_features)`.
            num_samples: the draws for each example, with replacement.
            generator: by default, PyTorch's random state.
        """
        table = self._checked_table(input)
        check_integer("num_samples", num_samples, 0)
        if num_samples > 2**31:
            raise ValueError(f"num_samples must be at most 2**31, got {num_samples}")
        with torch.no_grad():
            classes = self._sample(table, input.detach(), num_samples, draw_seed(input.device, generator))
        return classes.view(*input.shape[:-1], num_samples)

    def reset_parameters(self) -> None:
        """Starts `weight` as `nn.Linear` does, and `bias` at the head's starting distribution."""
        self._reset_weight()
        self._reset_bias()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, bias={self.bias is not None}, "
            f"sparse={self.sparse}, ignore_index={self.ignore_index}, reduction={self.reduction!r}"
        )

    def _takes_several_targets(self) -> bool | None:
        """None for a head that has no such option."""
        return None

    def _table(self) -> LocalTable:
        return self._table_type(self.weight, self.bias, self.sparse)

    def _sized_table(self) -> LocalTable:
        """A tie can give `weight` another number of rows than the head was made for."""
        table = self._table()
        if table.weight.shape[0] != self._num_rows():
            raise ValueError(self._size_mismatch(table.weight.shape[0]))
        return table

    def _checked_table(self, input: Tensor, needs_leaves: bool = False) -> LocalTable:
        table = self._sized_table()
        check_table(input, table.weight, table.bias, sparse=needs_leaves)
        return table

    def _checked_exclude(self, table: LocalTable, input: Tensor, exclude: Tensor | None) -> Tensor | None:
        if exclude is None:
            return None
        return table.checked_ids(checked_id_rows("exclude", exclude, input), self.num_classes, -1, "exclude")

    def _target_ids(self, table: LocalTable, input: Tensor, target: Tensor) -> Tensor:
        """(N, T), range-checked, and -1 where a target is ignored."""
        ids = table.checked_ids(target, self.num_classes, self.ignore_index, "target")
        return ids.reshape(math.prod(input.shape[:-1]), ids.shape[-1] if ids.dim() == input.dim() else 1)

    def _own_copy(self, module: ModuleT) -> ModuleT:
        """So that loading a state leaves the caller's tree or sampler alone. Beside meta weights it keeps its data."""
        module = copy.deepcopy(module)
        return module if self.weight.is_meta else module.to(self.weight.device)

    def _fill_rows(self, rows: Tensor) -> None:
        bound = 1 / math.sqrt(rows.shape[1])
        nn.init.uniform_(rows, -bound, bound, self._table().generator())

    def _reset_weight(self) -> None:
        self._fill_rows(self._table().held()[0])

    def _reset_bias(self) -> None:
        if (bias := self._table().held()[1]) is not None:
            nn.init.zeros_(bias)

    # What a subclass gives. Arguments are checked. `_loss` and `_nll` keep the leading dimensions, and the
    # others flatten them to N. `_rank` takes and gives (N, T).
    _num_rows: Callable[..., int]
    _size_mismatch: Callable[..., str]
    _loss: Callable[..., Tensor]
    _nll: Callable[..., Tensor]
    _log_prob: Callable[..., Tensor]
    _topk: Callable[..., tuple[Tensor, Tensor]]
    _predict: Callable[..., Tensor]
    _rank: Callable[..., Tensor]
    _sample: Callable[..., Tensor]
