"""Heads that have a row per class, as `nn.Linear` has: their exact distribution, and the ways in and out."""

import math
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._build import backends
from .._core.checks import accumulator_dtype
from .._core.ids import may_look
from .._core.randomness import random_uniform
from .._core.table_module import matching_parts
from ..ops.conventions import reduce_losses
from ..ops.logits import INSIDE, OUTSIDE, Logits
from ..ops.table_sums import target_nll
from .head import Head, collective
from .similarity import Similarity, unit_rows
from .table import LocalTable

HeadT = TypeVar("HeadT", bound="LinearHead")
# What an index holds for a class outside the model: below any trained logit, and within float16's range.
_LAST_IN_INDEX = -3e4


class LinearHead(Head, Similarity):
    """A head whose `weight` is `(num_classes, in_features)`.

    A class that training never pushes down is outside the model, whatever its weights: it comes after every
    other class, and has a log-probability of `-log(num_classes) - 20`.
    """

    softcap: float | None = None

    @classmethod
    def from_linear(cls: type[HeadT], linear: nn.Linear, **options: Any) -> HeadT:
        """A head that shares a trained layer's parameters, and has its distribution and its mode.

        Args:
            linear: the layer.
            options: for the constructor. Those that would change the distribution are a `ValueError`.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        if taken := sorted(options.keys() & {"bias", "device", "dtype"}):
            raise ValueError(f"{', '.join(taken)} must be left out, since the head takes that from linear")
        num_classes, in_features = linear.weight.shape
        head = cls(in_features, num_classes, bias=linear.bias is not None, device="meta", **options)
        head.weight, head.bias = linear.weight, linear.bias
        head._adopt_all_classes(has_sampler=options.get("sampler") is not None)
        if head._rescales_logits() or head.softcap is not None or head._shifts_logits():
            raise ValueError(f"these options would change the layer's distribution: {', '.join(options)}")
        return head.train(linear.training)

    @collective
    def to_linear(self) -> nn.Linear:
        """An `nn.Linear` in the head's mode, whose softmax is the head's distribution.

        It shares the head's parameters. Where a temperature or the sampler changes the logits, or the head is
        sharded, it has copies with that change.
        """
        if self.normalize or self.softcap is not None:
            raise ValueError("an nn.Linear cannot express normalize or softcap: use logits or index_vectors")
        table = self._sized_table()
        weight, bias = table.weight, table.bias
        with torch.no_grad():
            if self._rescales_logits() or not table.is_whole:
                rows = table.held()[0] / (1 if self.temperature is None else self.temperature)
                weight = nn.Parameter(table.collected(rows), weight.requires_grad)
            if self._shifts_logits() or (bias is not None and not table.is_whole):
                shifts = self._exact_bias(table).clamp(min=torch.finfo(weight.dtype).min / 2)  # type: ignore[union-attr]
                is_trained = (weight if bias is None else bias).requires_grad
                bias = nn.Parameter(table.collected(shifts.to(weight.dtype)), is_trained)
        linear = nn.Linear(weight.shape[1], self.num_classes, bias=bias is not None, device="meta")
        linear.weight, linear.bias = weight, bias  # type: ignore[assignment]
        return linear.train(self.training)

    @collective
    def logits(self, input: Tensor) -> Tensor:
        """All logits, `(*, num_classes)`, whose softmax is the head's distribution.

        Args:
            input: `(*, in_features)`.
        """
        table = self._checked_table(input)
        return table.all_logits(self._logits(table, input)).view(*input.shape[:-1], self.num_classes)

    @torch.no_grad()
    def index_vectors(self) -> Tensor:
        """`(num_classes, D')` for a nearest-neighbour index: their products with `query_vectors` rank as `topk` does.

        A sharded head's are sharded as its table is, and `.to_local()` gives this rank's part.
        """
        table = self._sized_table()
        weight, bias = table.held()[0], self._exact_bias(table)
        weight = weight.to(accumulator_dtype(weight.dtype), copy=True)
        vectors = unit_rows(weight) if self.normalize else weight
        if bias is not None:
            is_outside = bias[:, None] <= INSIDE
            columns = (
                vectors.masked_fill_(is_outside, 0),
                bias[:, None].masked_fill(is_outside, _LAST_IN_INDEX),
            )
            vectors = torch.cat(columns, 1)
        return table.spread(vectors, self.num_classes)

    def query_vectors(self, input: Tensor) -> Tensor:
        """`(*, D')`: see `index_vectors`.

        Args:
            input: `(*, in_features)`.
        """
        self._checked_table(input)
        query = self._scaled(input.to(accumulator_dtype(input.dtype)))
        has_bias = self.bias is not None or self._has_prior or self._outside() is not None
        return F.pad(query, (0, 1), value=1.0) if has_bias else query

    def reset_parameters(self) -> None:
        """Starts `weight` as `nn.Linear` does, `bias` at the starting distribution, and a learnt temperature anew."""
        super().reset_parameters()
        self._reset_temperature()

    def _num_rows(self) -> int:
        return self.num_classes

    def _size_mismatch(self, rows: int) -> str:
        return (
            f"the head has {self.num_classes} classes, but its weight has {rows} rows. "
            f"Call head.resize({rows}) to take them all, or head.resize({self.num_classes})."
        )

    def _reset_bias(self) -> None:
        table = self._sized_table()
        if (bias := table.held()[1]) is not None and not bias.is_meta:
            with torch.no_grad():
                bias, start = matching_parts(bias, self._starting_bias(table.held_ids()))
                bias.copy_(start)

    # The distribution: the trained logits, plus a prior, over the classes that are inside the model.

    _has_prior = False  # whether the trained logits leave out `_log_q`

    def _outside(self) -> Tensor | None:
        """(V,): which classes are outside the model. None if none is."""
        raise NotImplementedError

    def _adopt_all_classes(self, has_sampler: bool) -> None:
        """Ends `from_linear`: no class is outside the model unless the user's sampler says so."""
        raise NotImplementedError

    def _padding_class(self) -> int | None:
        """The class that is left out by default. It is never a target, so training would only push its row away."""
        return (
            self.ignore_index if 0 <= self.ignore_index < self.num_classes and self.num_classes > 1 else None
        )

    def _log_q(self, ids: Tensor) -> Tensor:
        """The log of the starting distribution, up to a constant."""
        raise NotImplementedError

    def _starting_bias(self, ids: Tensor) -> Tensor:
        return self._log_q(ids)

    def _outside_log_prob(self) -> float:
        """Takes no visible mass, and leaves a perplexity finite when such a class is a target after all."""
        return -math.log(self.num_classes) - 20

    def _shifts_logits(self) -> bool:
        """Whether `_exact_bias` gives another distribution than `bias` does."""
        if (outside := self._outside()) is not None and outside.any():
            return True
        if not self._has_prior:
            return False
        prior = self._log_q(torch.arange(self.num_classes, device=self.weight.device))
        return bool(prior.min() != prior.max())

    def _exact_bias(self, table: LocalTable) -> Tensor | None:
        """For the held rows, in the accumulator's dtype."""
        weight, bias = table.held()
        dtype, outside = accumulator_dtype(weight.dtype), self._outside()
        bias = None if bias is None else bias.flatten().to(dtype)
        if self._has_prior:
            prior = self._log_q(table.held_ids()).to(dtype)
            bias = prior if bias is None else bias + prior
        if outside is not None:
            bias = weight.new_zeros(weight.shape[0], dtype=dtype) if bias is None else bias
            bias = bias.masked_fill(table.held_part(outside.to(bias.device)), OUTSIDE)
        return bias

    def _logits(self, table: LocalTable, input: Tensor, exclude: Tensor | None = None) -> Logits:
        return table.logits(
            input,
            self._exact_bias(table),
            scales=self._scales(input),
            softcap=self.softcap,
            unit_rows=self.normalize,
            exclude=exclude,
        )

    def _is_counted(self, input: Tensor, target: Tensor) -> Tensor:
        """(*): which examples have a loss."""
        is_target = target != self.ignore_index
        return is_target.any(-1) if target.dim() == input.dim() else is_target

    def _without_ignored(self, input: Tensor, target: Tensor) -> Tensor:
        """So that a NaN in an ignored example reaches no gradient."""
        return torch.where(self._is_counted(input, target)[..., None], input, 0)

    def _reduced_nll(
        self,
        table: LocalTable,
        input: Tensor,
        target: Tensor,
        sample_weight: Tensor | None,
        exclude: Tensor | None,
    ) -> Tensor:
        losses = self._nll(table, input, target, exclude)
        return reduce_losses(losses, self._is_counted(input, target), sample_weight, self.reduction)

    def _nll(self, table: LocalTable, input: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
        ids = inside_ids = self._target_ids(table, input, target)
        if (outside := self._outside()) is not None:
            is_outside = outside.to(ids.device)[ids.clamp(min=0)] & (ids >= 0)
            inside_ids = ids.masked_fill(is_outside, -1)
        logits = self._logits(table, self._without_ignored(input, target), exclude)
        if target.dim() < input.dim():
            losses = table.cross_entropy(logits, inside_ids[:, 0], reduction="none")[:, None]
        else:
            sums = table.sums(logits, inside_ids, wanted=("log_sum",))
            losses = target_nll(sums.picked, inside_ids, sums.log_sum)
        if outside is not None:
            losses = losses.masked_fill(is_outside, -self._outside_log_prob())
        return (losses.sum(1) / (ids >= 0).sum(1).clamp(min=1)).view(input.shape[:-1])

    def _log_prob(self, table: LocalTable, input: Tensor) -> Tensor:
        log_probs = self._normalized(table.all_logits(self._logits(table, input)))
        if (outside := self._outside()) is None:
            return log_probs
        fill = log_probs.masked_fill if log_probs.requires_grad else log_probs.masked_fill_
        return fill(outside.to(log_probs.device), self._outside_log_prob())

    def _normalized(self, logits: Tensor) -> Tensor:
        if may_look(logits) and not logits.requires_grad and logits.is_contiguous():
            return torch.log_softmax(logits, 1, out=logits)  # Halves the memory, and the time to map it.
        return logits.log_softmax(1)

    def _top_log_probs(self, table: LocalTable, logits: Logits, k: int) -> tuple[Tensor, Tensor]:
        values, classes, log_sums = table.top_classes(logits, k, normalizer=True)
        return values - log_sums[:, None], classes

    def _topk(
        self, table: LocalTable, input: Tensor, k: int, exclude: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        log_probs, classes = self._top_log_probs(table, self._logits(table, input, exclude), k)
        if self._outside() is None:
            return log_probs, classes
        # Classes outside the model get their fixed value, or that of the class before them if it is lower.
        is_inside, fixed = log_probs > INSIDE, self._outside_log_prob()
        last = F.pad(torch.where(is_inside, log_probs, fixed), (0, 1), value=fixed).amin(1, keepdim=True)
        return torch.where(is_inside | (classes < 0), log_probs, last), classes

    def _predict(self, table: LocalTable, input: Tensor) -> Tensor:
        return table.top_classes(self._logits(table, input), 1, normalizer=False)[1]

    def _rank(self, table: LocalTable, input: Tensor, ids: Tensor, exclude: Tensor | None) -> Tensor:
        return table.rank_counts(self._logits(table, input, exclude), ids)

    def _sample(self, table: LocalTable, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        examples = math.prod(input.shape[:-1])
        positions = torch.arange(examples * draws, device=input.device).view(examples, draws)
        # ATen also serves devices that have no float64. There a draw resolves chances to 2**-24.
        is_wide = backends.mode != "aten" and (input.is_cpu or input.is_cuda)
        points = random_uniform(seed, positions, torch.float64 if is_wide else accumulator_dtype(input.dtype))
        return table.quantile_classes(self._logits(table, input), points)
