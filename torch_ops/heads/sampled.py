import math
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import accumulator_dtype, check_integer, check_tensor
from .._core.ids import checked_ids, may_look
from .._core.randomness import random_uniform
from .._core.table_module import matching_parts
from ..ops import conventions
from ..ops.conventions import IDS, as_rows, check_table, check_target
from ..ops.rows import lookup_rows, row_logits
from ..ops.sampled_loss import sampled_loss
from ..ops.softmax import all_logits, exact_nll, quantile_classes
from ..ops.table_pass import log_sum_of_others, scan_logits
from ..sampling import Candidates, Sampler, UniformSampler
from ..sampling.candidates import renumbered
from ..sampling.samplers import FormulaSampler
from .head import Head

HeadT = TypeVar("HeadT", bound="SampledHead")


class SampledHead(Head):
    """A softmax over V classes that trains on a few drawn ones, and is evaluated exactly.

    Args:
        sampler: draws the negatives; it is copied, and is uniform by default.
        num_negatives: K, the draws per step (if `shared`) or per example.
        multi_target: targets are (*, T), padded with `ignore_index`, and `nll` is their mean.
        sparse: the training loss gives gradients that hold only the rows it used.
    """

    objective: int
    temperature: float | None = None
    normalize = False
    is_sharded = False

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sampler: Sampler | None = None,
        num_negatives: int = 256,
        shared: bool = True,
        multi_target: bool = False,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_integer("num_classes", num_classes, 1)
        sampler = UniformSampler(num_classes) if sampler is None else sampler
        self._check_sampler(sampler, num_classes, num_negatives)
        super().__init__(
            in_features, num_classes, num_classes, bias, sparse, ignore_index, reduction, device, dtype
        )
        self.num_negatives, self.shared, self.multi_target = int(num_negatives), shared, multi_target
        self.sampler = self.own_copy(sampler)
        self.reset_parameters()

    def _check_sampler(self, sampler: Sampler, num_classes: int, num_negatives: int) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be one of torch_ops' samplers, got {type(sampler).__name__}")
        if sampler.num_classes != num_classes:
            raise ValueError(f"sampler must have num_classes={num_classes}, got {sampler.num_classes}")
        sampler.check_num_negatives(num_negatives)

    @classmethod
    def from_linear(cls: type[HeadT], linear: nn.Linear, **options: Any) -> HeadT:
        """A head that shares a trained layer's parameters, and has its distribution."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        if taken := sorted(options.keys() & {"bias", "device", "dtype"}):
            raise ValueError(f"{', '.join(taken)} must be left out, since the head takes that from linear")
        head = cls(
            linear.in_features, linear.out_features, bias=linear.bias is not None, device="meta", **options
        )
        head.weight, head.bias = linear.weight, linear.bias
        head.sampler = head.own_copy(head.sampler)
        prior = head.prior()
        if (
            head.normalize
            or head.temperature not in (None, 1)
            or (prior is not None and prior.min() != prior.max())
        ):
            raise ValueError(f"these options would change the layer's distribution: {', '.join(options)}")
        return head

    def reset_bias(self) -> None:
        if (bias := self._held_table()[1]) is not None and not bias.is_meta:
            with torch.no_grad():
                bias, start = matching_parts(bias, self.starting_bias(self._held_classes()))
                bias.copy_(start)

    def _held_classes(self) -> Tensor:
        return torch.arange(self.num_classes, device=self.weight.device)

    def floored_log_q(self, ids: Tensor) -> Tensor:
        """Nothing pushes down a class that is never drawn, so it starts far below all the others."""
        return self.sampler.log_q(ids).nan_to_num(neginf=-math.log(self.num_classes) - 20)

    def starting_bias(self, ids: Tensor) -> Tensor:
        return self.floored_log_q(ids)

    def prior(self, ids: Tensor | None = None) -> Tensor | None:
        """What is added to the trained logits of `ids`, or of all held classes, to give the distribution."""
        return None

    def log_count_shift(self) -> float | None:
        """What is added to the log counts in training. None means that they are not used."""
        return 0.0

    def resize(self: HeadT, num_classes: int, sampler: Sampler | None = None) -> HeadT:
        """Changes the number of classes in place, so that a tied embedding follows. Make a new optimizer.

        Old rows are kept. New classes, and those that only the new sampler draws, start as fresh ones do.
        A uniform or log-uniform sampler is resized too if none is given.
        """
        check_integer("num_classes", num_classes, 1)
        if (
            sampler is None
            and num_classes != self.num_classes
            and not isinstance(self.sampler, FormulaSampler)
        ):
            raise ValueError(
                f"sampler must be given, since a {type(self.sampler).__name__} has no counts for new classes"
            )
        if sampler is None:
            sampler = (
                self.sampler.resized(num_classes)
                if isinstance(self.sampler, FormulaSampler)
                else self.sampler
            )
        self._check_sampler(sampler, num_classes, self.num_negatives)
        with torch.no_grad():
            classes, old_weight, old_bias = self._rows_to_keep(num_classes)
        kept = len(old_weight)
        was_drawn = self.sampler.log_q(classes[:kept]) > -torch.inf
        weight = old_weight.new_empty(len(classes), self.in_features)
        weight[:kept] = old_weight.detach()
        self.fill_weight(weight[kept:])
        self.sampler, self.num_classes = self.own_copy(sampler), int(num_classes)
        self._replace_data(self.weight, weight)
        if self.bias is not None and old_bias is not None:
            bias = self.starting_bias(classes).to(self.bias.dtype)
            is_fresh = ~was_drawn & (self.sampler.log_q(classes[:kept]) > -torch.inf)
            bias[:kept] = torch.where(is_fresh, bias[:kept], old_bias.detach())
            self._replace_data(self.bias, bias)
        return self

    def _rows_to_keep(self, num_classes: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The classes that this process holds after a resize, and the rows of those that exist already."""
        classes = torch.arange(num_classes, device=self.weight.device)
        return classes, self.weight[:num_classes], None if self.bias is None else self.bias[:num_classes]

    def _replace_data(self, parameter: Tensor, data: Tensor) -> None:
        parameter.grad = None
        # A graph that is still alive remembers the old shape. Autograd lets go of it when the dtype changes.
        parameter.data = data.new_empty(0, dtype=torch.complex64)
        parameter.data = data

    def _query(self, input: Tensor) -> Tensor:
        if self.temperature is None:
            return input
        input = input.to(accumulator_dtype(input.dtype))
        return (_unit_rows(input) if self.normalize else input) / self.temperature

    def _exact_table(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias whose softmax, on `_query(input)`, is the model's distribution."""
        (weight, bias), prior = self._held_table(), self.prior()
        dtype = accumulator_dtype(weight.dtype)
        bias = None if bias is None else bias.to(dtype)
        if prior is not None:
            bias = prior.to(dtype) if bias is None else bias + prior
        return _unit_rows(weight.to(dtype)) if self.normalize else weight, bias

    def index_vectors(self) -> Tensor:
        """(V, D'), for a nearest-neighbour index. Inner products with `query_vectors` rank as `topk` does."""
        with torch.no_grad():
            weight, bias = self._exact_table()
            weight = weight.to(accumulator_dtype(weight.dtype))
            return weight.clone() if bias is None else torch.cat([weight, bias[:, None]], 1)

    def query_vectors(self, input: Tensor) -> Tensor:
        """(*, D'): see `index_vectors`."""
        check_table(input, self.weight, self.bias)
        query = self._query(input).to(accumulator_dtype(input.dtype))
        return (
            query
            if self.bias is None and self.log_count_shift() is not None
            else F.pad(query, (0, 1), value=1.0)
        )

    def loss(self, input: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
        if not self.training:
            losses = self.nll(input, target).flatten()
            counted = (self._target_rows(target) != self.ignore_index).any(1)
            reduction = conventions.reduction_code(self.reduction, self.ignore_index)
            total = conventions.reduce_losses(
                losses, counted, conventions.flat_sample_weight(input, sample_weight), reduction
            )
            return conventions.shaped_like_examples(total, input)
        weight, bias, sparse, ignore_index = self.weight, self.bias, self.sparse, self.ignore_index
        if self.temperature is None and not self.is_sharded and not self.multi_target:
            check_tensor("target", target, IDS)  # All that the draw needs.
            options = False, False, sample_weight, ignore_index, self.reduction, sparse
            return sampled_loss(self.objective, input, target, weight, bias, self.draw(target), *options)
        check_table(input, weight, bias, sparse)
        check_target(input, target, self.multi_target)
        candidates = self.draw(target)
        if self.temperature is not None:
            input = self._query(self._without_ignored(input, target))
        if self.normalize or self.is_sharded:
            ids, target, candidates = self.renumbered(target, candidates)
            weight, bias = self._rows(ids)
            weight, sparse, ignore_index = _unit_rows(weight) if self.normalize else weight, False, -1
        options = self.multi_target, False, sample_weight, ignore_index, self.reduction, sparse
        return sampled_loss(
            self.objective, input, target, weight, bias, candidates, *options, is_checked=True
        )

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias at the ids of `renumbered`, in the accumulator's dtype."""
        bias = None if self.bias is None else lookup_rows(self.bias, ids, self.sparse)
        return lookup_rows(self.weight, ids, self.sparse), bias

    def draw(self, target: Tensor) -> Candidates:
        """The candidates of one training step."""
        options = self.num_negatives, self.shared, self.multi_target, self.ignore_index
        return self.sampler.draw(target, *options, shift=self.log_count_shift(), must_be_drawable=True)

    def _target_rows(self, target: Tensor) -> Tensor:
        return as_rows(target if self.multi_target else target[..., None])

    def _without_ignored(self, input: Tensor, target: Tensor) -> Tensor:
        is_counted = (self._target_rows(target) != self.ignore_index).any(1)
        return torch.where(is_counted.view(*input.shape[:-1], 1), input, 0)

    def renumbered(self, target: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor, Candidates]:
        """The ids that a step uses, among which is -1, and its targets and candidates as positions in them.

        Ignored targets become -1.
        """
        return renumbered(
            target,
            candidates,
            self.num_classes,
            multi_target=self.multi_target,
            ignore_index=self.ignore_index,
            distinct=self.is_sharded or may_look(target),
        )

    def nll(self, input: Tensor, target: Tensor) -> Tensor:
        check_table(input, self.weight, self.bias)
        check_target(input, target, self.multi_target)
        query = as_rows(self._query(self._without_ignored(input, target))).to(accumulator_dtype(input.dtype))
        targets = F.pad(
            checked_ids(self._target_rows(target), self.num_classes, self.ignore_index, "target"),
            (0, 1),
            value=-1,
        )
        first, position = targets.max(1, keepdim=True)
        logits, others = self._logits_and_log_sum(query, targets, first[:, 0])
        return exact_nll(logits, targets >= 0, logits.gather(1, position)[:, 0], others).view(
            input.shape[:-1]
        )

    def _logits_and_log_sum(self, query: Tensor, ids: Tensor, skipped: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of held rows `ids` (N, T), 0 for -1, and the log-sum-exp of all but `skipped` (N,)."""
        weight, bias = self._exact_table()
        log_sum = log_sum_of_others(query, weight, bias, skipped)
        # Sparse, so that autograd adds these few rows to the dense gradient of the log-sum, and makes no second.
        # It does that in place only if they arrive first, hence the order. On a GPU they would cost a wait.
        logits = row_logits(query, ids, weight, None, True, may_look(query))
        if bias is not None:
            logits = logits + lookup_rows(bias, ids.flatten(), False).view(ids.shape)
        return logits, log_sum

    def _log_prob(self, input: Tensor) -> Tensor:
        logits = all_logits(self._query(input), *self._exact_table())
        if may_look(logits) and not logits.requires_grad:
            return torch.log_softmax(logits, 1, out=logits)  # Halves the memory, and the time to map it.
        return logits.log_softmax(1)

    def _topk(self, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, classes, log_sums = scan_logits(
            self._query(input), *self._exact_table(), k, exclude, None, True
        )
        return logits - log_sums[:, None], classes

    def predict(self, input: Tensor) -> Tensor:
        if self.is_sharded:
            return super().predict(input)
        check_table(input, self.weight, self.bias)
        with torch.no_grad():  # Unlike `topk`, this needs no normaliser.
            query = self._query(as_rows(input.detach()))
            return scan_logits(query, *self._exact_table(), 1, None, None, False)[1].view(input.shape[:-1])

    def _sample(self, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        positions = torch.arange(input.shape[0] * draws, device=input.device).view(input.shape[0], draws)
        return self._quantile_classes(self._query(input), random_uniform(seed, positions))

    def _quantile_classes(self, query: Tensor, points: Tensor) -> Tensor:
        return quantile_classes(query, *self._exact_table(), points)

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, num_negatives={self.num_negatives}, shared={self.shared}"
        text += ", multi_target=True" if self.multi_target else ""
        return text + (
            ""
            if self.temperature is None
            else f", temperature={self.temperature}, normalize={self.normalize}"
        )


def _unit_rows(rows: Tensor) -> Tensor:
    # The floor goes inside the root, so that a zero row has finite derivatives of every order.
    return rows * rows.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()
