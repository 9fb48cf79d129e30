import copy
import math
import numbers
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._core.arrays import Counts, as_array, checked_counts
from .._core.checks import check_integer, check_tensor
from .._core.fixed_state import FixedState, State, fixed_tensor
from .._core.ids import require
from .._core.private import is_transformed
from .._core.randomness import draw_seed
from .._core.registration import is_traced
from . import tables
from .candidates import Candidates
from .draws import class_log_probs, draw_candidates, draw_classes, never_drawn


class Sampler(nn.Module):
    """Draws negatives for a batch of targets."""

    num_classes: int
    needs_other_examples = False  # whether a batch of one example has no negatives

    @property
    def never_drawn(self) -> Tensor | None:
        """`(V,)` bool: the classes that are never negatives. None stands for no class."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """There is nothing to reset."""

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

        `target` is (*), or (*, T) with `multi_target`. The negatives are (K,) if `shared`, and else (*, K).
        """
        check_tensor("target", target, (torch.int64,))
        check_integer("ignore_index", ignore_index)
        self.check_num_negatives(num_negatives)
        if multi_target and not target.dim():
            raise ValueError("with multi_target=True, target must have shape (*, T), got ()")
        return self.draw(target, num_negatives, shared, multi_target, ignore_index, generator)

    def check_num_negatives(self, num_negatives: int) -> None:
        check_integer("num_negatives", num_negatives, 1)

    def draw(
        self,
        target: Tensor,
        num_negatives: int,
        shared: bool,
        multi_target: bool,
        ignore_index: int,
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

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}"


class _TableSampler(Sampler, FixedState):
    """Draws independently from one fixed distribution. `tables` describes the table."""

    distribution: int

    def __init__(self, num_classes: int, table: NDArray[np.int64]) -> None:
        super().__init__()
        self.num_classes = int(num_classes)
        # The name differs by kind, so that one kind's state is never taken for another's.
        self._hold({_TABLE_NAMES[self.distribution]: torch.from_numpy(table)})

    @property
    def table(self) -> Tensor:
        return self.fixed_state()[_TABLE_NAMES[self.distribution]]

    @property
    def never_drawn(self) -> Tensor | None:
        return self.fixed_state().get("never_drawn")

    def _table_for(self, ids: Tensor, name: str) -> Tensor:
        table = self.table
        if ids.is_meta:
            return table.to("meta")
        if not (ids.is_cpu and table.is_cpu) and ids.device != table.device:
            raise ValueError(f"{name} must be on the sampler's device {table.device}, got {ids.device}")
        return table

    def sample(self, shape: int | Sequence[int], *, generator: torch.Generator | None = None) -> Tensor:
        """Class ids, drawn with replacement on the sampler's device."""
        sizes = list(shape) if isinstance(shape, (tuple, list, torch.Size)) else [shape]
        for size in sizes:
            check_integer("shape", size, 0)
        return draw_classes(
            draw_seed(self.table.device, generator), self.table, self.distribution, self.num_classes, sizes
        )

    def log_prob(self, ids: Tensor) -> Tensor:
        """float32 log q of each id; -inf for a class that is never drawn."""
        check_tensor("ids", ids, (torch.int64,))
        return class_log_probs(
            ids, self._table_for(ids, "ids"), self.distribution, self.num_classes, 0.0, None, False
        )

    log_q = log_prob

    def target_log_prob(self, target: Tensor, ignore_index: int) -> Tensor:
        table = self._table_for(target, "target")
        return class_log_probs(target, table, self.distribution, self.num_classes, 0.0, ignore_index, False)

    def draw(
        self,
        target: Tensor,
        num_negatives: int,
        shared: bool,
        multi_target: bool,
        ignore_index: int,
        generator: torch.Generator | None = None,
        *,
        shift: float | None = 0.0,
        must_be_drawable: bool = False,
    ) -> Candidates:
        examples = () if shared else target.shape[:-1] if multi_target else target.shape
        negatives, negative_log_count, target_log_count = draw_candidates(
            draw_seed(target.device, generator),
            target,
            self._table_for(target, "target"),
            self.distribution,
            self.num_classes,
            (*examples, num_negatives),
            math.log(num_negatives) + (shift or 0.0),
            ignore_index,
            must_be_drawable,
            shift is not None,
        )
        if shift is None:
            return Candidates(negatives)
        return Candidates(negatives, negative_log_count, target_log_count)


_TABLE_NAMES = {
    tables.UNIFORM: "uniform_table",
    tables.LOG_UNIFORM: "log_uniform_table",
    tables.UNIGRAM: "alias_table",
}


def _checked_exclusions(exclude: Iterable[int], classes: int) -> NDArray[np.int64]:
    listed = (
        list(exclude)
        if isinstance(exclude, Iterable) and not isinstance(exclude, (Tensor, np.ndarray))
        else exclude
    )
    ids = np.unique(as_array("exclude", listed, of="integers")).astype(np.int64)
    if len(ids) and (ids[0] < 0 or ids[-1] >= classes):
        raise IndexError(f"exclude must be in [0, {classes}), got {ids[0] if ids[0] < 0 else ids[-1]}")
    return ids


class FormulaSampler(_TableSampler):
    """A distribution with a closed form, which needs only V / 4 bytes, to record what is excluded."""

    def __init__(self, num_classes: int, *, exclude: Iterable[int] = ()) -> None:
        check_integer("num_classes", num_classes, 1)
        excluded = _checked_exclusions(exclude, num_classes)
        super().__init__(num_classes, tables.block_table(self.distribution, num_classes, excluded))

    def _check_state(self, state: State) -> None:
        table = state[_TABLE_NAMES[self.distribution]].numpy()
        tables.check_block_table(table, self.distribution, self.num_classes)

    def _derived_state(self, state: State) -> State:
        table = state[_TABLE_NAMES[self.distribution]].numpy()
        if not len(tables.excluded_classes(table, self.num_classes)):
            return {}
        return {"never_drawn": torch.from_numpy(~tables.allowed_classes(table, self.num_classes))}

    def resized(self, num_classes: int) -> "FormulaSampler":
        """The same kind of sampler, with the same exclusions, for another number of classes."""
        excluded = tables.excluded_classes(self.table.cpu().numpy(), min(self.num_classes, num_classes))
        return type(self)(num_classes, exclude=excluded)


class UniformSampler(FormulaSampler):
    """Draws all classes but those in `exclude` equally often."""

    distribution = tables.UNIFORM
    uniform_table: Tensor = fixed_tensor("uniform_table")


class LogUniformSampler(FormulaSampler):
    """Zipf's law for classes in order of frequency: `q[c] = log((c + 2) / (c + 1)) / log(V + 1)`.

    Classes in `exclude` are never drawn, and the rest are renormalised.
    """

    distribution = tables.LOG_UNIFORM
    log_uniform_table: Tensor = fixed_tensor("log_uniform_table")


class UnigramSampler(_TableSampler):
    """Draws in proportion to `counts ** power`, in O(1) each. Count 0 and `exclude` mean never."""

    distribution = tables.UNIGRAM
    alias_table: Tensor = fixed_tensor("alias_table")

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


class InBatchSampler(Sampler):
    """Uses the batch's targets, in order, as negatives, and then `num_negatives` draws from `extra`.

    `counts` are the frequencies of the targets. An example's own targets and the ignored ones are masked,
    but other copies of its class stay: removing those would bias the model.
    """

    def __init__(self, counts: Counts, extra: Sampler | None = None) -> None:
        super().__init__()
        self.frequencies = UnigramSampler(counts)
        self.num_classes = self.frequencies.num_classes
        if extra is not None and not isinstance(extra, _TableSampler):
            raise TypeError(
                f"extra must be a uniform, log-uniform or unigram sampler, got {type(extra).__name__}"
            )
        if extra is not None and extra.num_classes != self.num_classes:
            raise ValueError(
                f"extra must have {self.num_classes} classes, as counts has, got {extra.num_classes}"
            )
        self.extra = copy.deepcopy(extra)
        self.needs_other_examples = extra is None

    @property
    def never_drawn(self) -> Tensor | None:
        never_target = self.frequencies.never_drawn
        if never_target is None or self.extra is None:
            return never_target
        never_extra = self.extra.never_drawn
        return None if never_extra is None else never_target & never_extra

    def check_num_negatives(self, num_negatives: int) -> None:
        check_integer("num_negatives", num_negatives, 0 if self.extra is None else 1)

    def log_q(self, ids: Tensor) -> Tensor:
        log_q = self.frequencies.log_prob(ids)
        if self.extra is None:
            return log_q
        # The batch's size is not known yet, so only the classes that `extra` alone draws get their share here.
        return torch.where(log_q > -torch.inf, log_q, self.extra.log_prob(ids) - math.log(self.num_classes))

    def draw(
        self,
        target: Tensor,
        num_negatives: int,
        shared: bool,
        multi_target: bool,
        ignore_index: int,
        generator: torch.Generator | None = None,
        *,
        shift: float | None = 0.0,
        must_be_drawable: bool = False,
    ) -> Candidates:
        examples = target.shape[:-1] if multi_target else target.shape
        targets = target.reshape(math.prod(examples), target.shape[-1] if multi_target else 1)
        is_counted = targets != ignore_index
        # How many of the batch's targets one example sees as negatives, on average.
        counted_examples = is_counted.any(1).sum(dtype=torch.float32).clamp(min=1)
        log_others = (is_counted.sum() * (1 - 1 / counted_examples)).log()

        frequency = self.frequencies.target_log_prob(targets, ignore_index)
        log_count, is_drawable = frequency + log_others, frequency > -torch.inf
        is_negative = (is_counted & is_drawable).flatten()
        if self.extra is not None:
            drawn, drawn_count, target_count, _ = self.extra.draw(
                targets, num_negatives, shared, True, ignore_index, generator
            )
            assert drawn_count is not None and target_count is not None
            log_count, is_drawable = (
                torch.logaddexp(log_count, target_count),
                is_drawable | (target_count > -torch.inf),
            )
        if must_be_drawable and not is_traced(target) and not is_transformed():
            require(is_drawable, lambda: never_drawn(int(targets[~is_drawable][0])))

        shared = shared or self.extra is None  # The mask says what each example keeps of the batch.
        rows = () if shared else targets.shape[:1]
        negatives = targets.masked_fill(~is_counted, 0).flatten().expand(*rows, -1)
        negative_count = log_count.flatten().expand(*rows, -1)
        if self.extra is not None:
            assert drawn_count is not None
            drawn_count = torch.logaddexp(self.frequencies.log_prob(drawn) + log_others, drawn_count)
            negatives, negative_count = (
                torch.cat([negatives, drawn], -1),
                torch.cat([negative_count, drawn_count], -1),
            )
            is_negative = torch.nn.functional.pad(is_negative, (0, num_negatives), value=True)

        width, own = (
            is_negative.shape[0],
            torch.arange(targets.numel(), device=target.device).view(targets.shape),
        )
        mask = is_negative.expand(targets.shape[0], -1).scatter(1, own, False).view(*examples, width)
        shape = (width,) if shared else mask.shape
        if shift is None:
            return Candidates(negatives.reshape(shape), mask=mask)
        return Candidates(
            negatives.reshape(shape),
            negative_count.reshape(shape) + shift,
            log_count.view(target.shape) + shift,
            mask,
        )
