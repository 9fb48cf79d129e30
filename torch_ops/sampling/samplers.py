"""The base of all samplers, and those that draw from one fixed distribution."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._core.arrays import Counts, as_array, checked_counts
from .._core.checks import check_integer, check_tensor
from .._core.fixed_state import FixedState, State, fixed_tensor
from .._core.randomness import draw_seed
from ..ops.sampler import class_log_probs, draw_candidates, draw_classes
from . import tables
from .candidates import Candidates


def check_draws(name: str, count: int, least: int) -> None:
    check_integer(name, count, least)
    if count >= 2**31:
        raise ValueError(f"{name} must be below 2**31, got {count}")


def check_num_classes(num_classes: int) -> None:
    check_integer("num_classes", num_classes, 1)
    if num_classes > 2**34:
        raise ValueError(f"num_classes must be at most 2**34, got {num_classes}")


def checked_classes(name: str, ids: Tensor) -> Tensor:
    check_tensor(name, ids, (torch.int64, torch.int32))
    return ids.long()


class Sampler(nn.Module):
    """The base of the samplers, which draw the negatives for a batch of targets.

    Give one to a head, or pass its `candidates` to a sampled loss. It is a module: move it with `.to(device)`.

    Attributes:
        num_classes: V.
        needs_other_examples: whether a batch of one example has no negatives.

    Example:
        >>> sampler = torch_ops.UniformSampler(1000)
        >>> isinstance(sampler, torch_ops.Sampler), sampler.num_classes
        (True, 1000)
    """

    num_classes: int
    needs_other_examples = False

    @property
    def never_drawn(self) -> Tensor | None:
        """`(V,)` bool: the classes that are never negatives. None stands for no class."""
        raise NotImplementedError

    def candidates(
        self,
        target: Tensor,
        num_negatives: int,
        *,
        shared: bool = True,
        multi_target: bool = False,
        ignore_index: int = -100,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        """Negatives for `target`, drawn with replacement, and the log counts of both.

        Args:
            target: `(*)` class ids, or `(*, T)` with `multi_target`.
            num_negatives: K.
            shared: whether the negatives are `(K,)`, for the whole batch, or `(*, K)`.
            multi_target: whether the last dimension of `target` lists one example's targets.
            ignore_index: a target that is left out. Its log count has no meaning.
            generator: the source of randomness, by default PyTorch's own.

        Example:
            >>> sampler = torch_ops.UniformSampler(100)
            >>> candidates = sampler.candidates(torch.tensor([3, 7]), 20, shared=False)
            >>> candidates.negatives.shape, candidates.target_log_count.exp()
            (torch.Size([2, 20]), tensor([0.2000, 0.2000]))
        """
        target = checked_classes("target", target)
        check_integer("ignore_index", ignore_index)
        self.check_num_negatives(num_negatives)
        if multi_target and not target.dim():
            raise ValueError("with multi_target=True, target must have shape (*, T), got ()")
        return self.draw(target, num_negatives, shared, multi_target, ignore_index, generator)

    def check_num_negatives(self, num_negatives: int) -> None:
        """Raises unless this sampler can draw so many."""
        check_draws("num_negatives", num_negatives, 1)

    def draw(
        self,
        target: Tensor,
        num_negatives: int,
        shared: bool = True,
        multi_target: bool = False,
        ignore_index: int = -100,
        generator: torch.Generator | None = None,
        *,
        shift: float | None = 0.0,
        must_be_drawable: bool = False,
    ) -> Candidates:
        """`candidates` for checked arguments. `shift` is added to the log counts; None leaves them out."""
        raise NotImplementedError

    def log_q(self, ids: Tensor) -> Tensor:
        """The log of the distribution that a head on this sampler starts from; -inf if never drawn."""
        raise NotImplementedError

    def resized(self, num_classes: int) -> "Sampler":
        """The same sampler for another number of classes. One that was made from counts raises ValueError."""
        raise ValueError(
            f"sampler must be given, since a {type(self).__name__} has no counts for new classes"
        )

    def reset_parameters(self) -> None:
        """There is nothing to reset."""

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}"


class TableSampler(Sampler, FixedState):
    """Draws independently from one fixed distribution. `tables` describes the table."""

    distribution: ClassVar[str]
    _table_name: ClassVar[str]  # It differs by kind, so that one kind's state is never taken for another's.

    def __init__(self, num_classes: int, table: NDArray[np.int64]) -> None:
        super().__init__()
        self.num_classes = int(num_classes)
        self._hold({self._table_name: torch.from_numpy(table)})

    @property
    def table(self) -> Tensor:
        """The int64 tensor that defines the distribution."""
        return self.fixed_state()[self._table_name]

    @property
    def never_drawn(self) -> Tensor | None:
        """`(V,)` bool: the classes that are excluded or have count 0. None stands for no class."""
        return self.fixed_state().get("never_drawn")

    def sample(self, shape: int | Sequence[int], *, generator: torch.Generator | None = None) -> Tensor:
        """Class ids, drawn with replacement on the sampler's device.

        Args:
            shape: of the result.
            generator: the source of randomness, by default PyTorch's own.

        Example:
            >>> torch_ops.UnigramSampler([0, 0, 7]).sample(4)
            tensor([2, 2, 2, 2])
        """
        sizes: list[Any] = list(shape) if isinstance(shape, (tuple, list, torch.Size)) else [shape]
        for size in sizes:
            check_integer("shape", size, 0)
        if math.prod(sizes) >= 2**36:
            raise ValueError(f"shape must have fewer than 2**36 elements, got {tuple(sizes)}")
        table = self.table
        return draw_classes(
            draw_seed(table.device, generator), table, self.distribution, self.num_classes, sizes
        )

    def log_prob(self, ids: Tensor) -> Tensor:
        """The float32 log of the chance that one draw gives each id; -inf for a class that is never drawn.

        Args:
            ids: `(*)` class ids.

        Example:
            >>> torch_ops.UnigramSampler([1, 3, 0]).log_prob(torch.arange(3)).exp()
            tensor([0.2500, 0.7500, 0.0000])
        """
        return self.target_log_prob(checked_classes("ids", ids), ignore_index=None)

    def log_q(self, ids: Tensor) -> Tensor:
        return self.log_prob(ids)

    def target_log_prob(self, target: Tensor, ignore_index: int | None) -> Tensor:
        """`log_prob` for int64 targets, and 0 for the ignored ones."""
        return class_log_probs(
            target,
            self._state_for(target)[self._table_name],
            self.distribution,
            self.num_classes,
            offset=0.0,
            ignore_index=ignore_index,
            must_be_drawable=False,
        )

    def draw(
        self,
        target: Tensor,
        num_negatives: int,
        shared: bool = True,
        multi_target: bool = False,
        ignore_index: int = -100,
        generator: torch.Generator | None = None,
        *,
        shift: float | None = 0.0,
        must_be_drawable: bool = False,
    ) -> Candidates:
        examples = () if shared else target.shape[:-1] if multi_target else target.shape
        offset, needs_log_counts = math.log(num_negatives) + (shift or 0.0), shift is not None
        negatives, negative_log_count, target_log_count = draw_candidates(
            draw_seed(target.device, generator),
            target,
            self._state_for(target)[self._table_name],
            self.distribution,
            self.num_classes,
            (*examples, num_negatives),
            offset,
            ignore_index,
            must_be_drawable,
            needs_log_counts,
        )
        if not needs_log_counts:
            return Candidates(negatives)
        return Candidates(negatives, negative_log_count, target_log_count)


def _checked_exclusions(exclude: Iterable[int], classes: int) -> NDArray[np.int64]:
    if isinstance(exclude, Iterable) and not isinstance(exclude, (Tensor, np.ndarray)):
        exclude = list(exclude)
    ids = np.unique(as_array("exclude", exclude, of="integers")).astype(np.int64)
    if len(ids) and (ids[0] < 0 or ids[-1] >= classes):
        raise IndexError(f"exclude must be in [0, {classes}), got {ids[0] if ids[0] < 0 else ids[-1]}")
    return ids


class FormulaSampler(TableSampler):
    """A distribution with a closed form, whose table takes V / 4 bytes, to record what is excluded."""

    def __init__(self, num_classes: int, *, exclude: Iterable[int] = ()) -> None:
        check_num_classes(num_classes)
        excluded = _checked_exclusions(exclude, num_classes)
        super().__init__(num_classes, tables.block_table(self.distribution, num_classes, excluded))

    def _check_state(self, state: State) -> None:
        tables.check_block_table(state[self._table_name].numpy(), self.distribution, self.num_classes)

    def _derived_state(self, state: State) -> State:
        table = state[self._table_name].numpy()
        if not len(tables.excluded_classes(table, self.num_classes)):
            return {}
        return {"never_drawn": torch.from_numpy(~tables.allowed_classes(table, self.num_classes))}

    def resized(self, num_classes: int) -> "FormulaSampler":
        """The same kind of sampler, with the same exclusions, for another number of classes."""
        excluded = tables.excluded_classes(self.table.cpu().numpy(), min(self.num_classes, num_classes))
        return type(self)(num_classes, exclude=excluded).to(self.table.device)


class UniformSampler(FormulaSampler):
    """Draws all classes equally often.

    Args:
        num_classes: V.
        exclude: classes that are never drawn, such as padding.

    Example:
        >>> torch_ops.UniformSampler(3, exclude=[0]).log_prob(torch.arange(3)).exp()
        tensor([0.0000, 0.5000, 0.5000])
    """

    distribution = "uniform"
    _table_name = "uniform_table"
    uniform_table: Tensor = fixed_tensor(_table_name)


class LogUniformSampler(FormulaSampler):
    """Zipf's law for classes in order of frequency: `q[c] = log((c + 2) / (c + 1)) / log(V + 1)`.

    Args:
        num_classes: V.
        exclude: classes that are never drawn. The rest are renormalised.

    Example:
        >>> torch_ops.LogUniformSampler(3).log_prob(torch.arange(3)).exp()
        tensor([0.5000, 0.2925, 0.2075])
    """

    distribution = "log_uniform"
    _table_name = "log_uniform_table"
    log_uniform_table: Tensor = fixed_tensor(_table_name)


class UnigramSampler(TableSampler):
    """Draws in proportion to `counts ** power`, in constant time each.

    Args:
        counts: `(V,)`, how often each class occurs. A class with count 0 is never drawn.
        power: below 1 it flattens the distribution. 0.75 is usual.
        exclude: further classes that are never drawn.

    Example:
        >>> torch_ops.UnigramSampler([9, 1], power=0.5).log_prob(torch.arange(2)).exp()
        tensor([0.7500, 0.2500])
    """

    distribution = "unigram"
    _table_name = "alias_table"
    alias_table: Tensor = fixed_tensor(_table_name)

    def __init__(self, counts: Counts, power: float = 1.0, *, exclude: Iterable[int] = ()) -> None:
        if not isinstance(power, numbers.Real):
            raise TypeError(f"power must be a number, got {type(power).__name__}")
        if not math.isfinite(power):
            raise ValueError(f"power must be finite, got {power}")
        weights = checked_counts(counts, may_be_all_zero=False)
        weights[_checked_exclusions(exclude, len(weights))] = 0
        if power != 1 and (seen := weights > 0).any():
            # Relative to the class that comes out heaviest, so that no power overflows.
            weights /= weights.max() if power > 0 else weights[seen].min()
            np.power(weights, power, out=weights, where=seen)
        super().__init__(len(weights), tables.alias_table(weights))

    def _check_state(self, state: State) -> None:
        tables.check_alias_table(state["alias_table"].numpy())

    def _derived_state(self, state: State) -> State:
        never_drawn = np.isneginf(state["alias_table"].numpy()[:, 1].view(np.float64))
        return {"never_drawn": torch.from_numpy(never_drawn)} if never_drawn.any() else {}
