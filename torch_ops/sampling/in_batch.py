"""Negatives that are the other targets of the batch."""

import copy
import math

import torch
from torch import Tensor

from .._core.arrays import Counts
from ..ops.in_batch_candidates import in_batch_candidates
from .candidates import Candidates
from .samplers import Sampler, TableSampler, UnigramSampler, check_draws, checked_classes
from .streaming import StreamingCounts


class InBatchSampler(Sampler):
    """Uses the batch's targets, in order, as negatives, and then `num_negatives` draws from `extra`.

    An example's own targets and the ignored ones are masked, but other copies of its class stay: removing
    those would bias the model. Without `extra` the negatives are `(K,)`, whatever `shared` is.

    Args:
        counts: `(V,)`, how often each class is a target. Where they are not known, see `streaming`.
        extra: a uniform, log-uniform or unigram sampler, which is copied. It reaches the classes that are
            seldom or never targets.

    Example:
        >>> sampler = torch_ops.InBatchSampler([5, 3, 1, 1])
        >>> candidates = sampler.candidates(torch.tensor([0, 2, 0]), 0)
        >>> candidates.negatives, candidates.mask[0]
        (tensor([0, 2, 0]), tensor([False,  True,  True]))
    """

    frequencies: UnigramSampler | StreamingCounts

    def __init__(self, counts: Counts | StreamingCounts, extra: Sampler | None = None) -> None:
        super().__init__()
        is_streaming = isinstance(counts, StreamingCounts)
        self.frequencies = copy.deepcopy(counts) if is_streaming else UnigramSampler(counts)  # type: ignore[arg-type, assignment]
        self.num_classes = self.frequencies.num_classes
        if extra is not None and not isinstance(extra, TableSampler):
            raise TypeError(
                f"extra must be a uniform, log-uniform or unigram sampler, got {type(extra).__name__}"
            )
        if extra is not None and extra.num_classes != self.num_classes:
            raise ValueError(f"extra must have {self.num_classes} classes, got {extra.num_classes}")
        self.extra = copy.deepcopy(extra)
        self.needs_other_examples = extra is None

    @classmethod
    def streaming(
        cls, num_classes: int, extra: Sampler | None = None, *, half_life: float = 1000
    ) -> "InBatchSampler":
        """A sampler that estimates the targets' frequencies from the training batches, each one included.

        A step costs nothing in proportion to V, and in eval mode nothing is counted. The counts are in the
        `state_dict`. Without `extra`, a class is outside a head's model until it has been a target, and again
        once it has clearly stopped being one.

        Args:
            num_classes: V. A head's `resize` keeps the counts.
            extra: as for the constructor.
            half_life: after so many steps, an occurrence counts half.

        Example:
            >>> sampler = torch_ops.InBatchSampler.streaming(4)
            >>> sampler.candidates(torch.tensor([0, 2, 0, 0]), 0).target_log_count.exp()
            tensor([2.2500, 0.7500, 2.2500, 2.2500])
            >>> sampler.never_drawn
            tensor([False,  True, False,  True])
        """
        return cls(StreamingCounts(num_classes, half_life), extra)

    @property
    def never_drawn(self) -> Tensor | None:
        """`(V,)` bool: the classes that are neither targets nor drawn by `extra`. None stands for no class."""
        if self.extra is None:
            return self.frequencies.never_drawn
        if (never_extra := self.extra.never_drawn) is None:
            return None
        never_target = self.frequencies.never_drawn
        return None if never_target is None else never_target & never_extra

    def check_num_negatives(self, num_negatives: int) -> None:
        check_draws("num_negatives", num_negatives, 0 if self.extra is None else 1)

    def log_q(self, ids: Tensor) -> Tensor:
        log_q = self.frequencies.log_prob(checked_classes("ids", ids))
        if self.extra is None:
            return log_q
        # The batch's size is not known yet, so only the classes that `extra` alone draws get their share here.
        return torch.where(log_q > -torch.inf, log_q, self.extra.log_prob(ids) - math.log(self.num_classes))

    def resized(self, num_classes: int) -> "InBatchSampler":
        if not isinstance(self.frequencies, StreamingCounts):
            return super().resized(num_classes)  # type: ignore[return-value]
        extra = None if self.extra is None else self.extra.resized(num_classes)
        return type(self)(self.frequencies.resized(num_classes), extra).train(self.training)

    def _log_frequencies(
        self, targets: Tensor, drawn: Tensor | None, ignore_index: int
    ) -> tuple[Tensor, Tensor | None]:
        frequencies = self.frequencies
        if isinstance(frequencies, StreamingCounts):
            return frequencies.observe(targets, drawn, ignore_index)
        own = frequencies.target_log_prob(targets, ignore_index)
        return own, None if drawn is None else frequencies.log_prob(drawn)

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
        examples = target.shape[:-1] if multi_target else target.shape
        targets = target.reshape(math.prod(examples), target.shape[-1] if multi_target else 1)
        drawn = drawn_log_count = extra_log_count = None
        if self.extra is not None:
            drawn, drawn_log_count, extra_log_count, _ = self.extra.draw(
                targets,
                num_negatives,
                shared,
                multi_target=True,
                ignore_index=ignore_index,
                generator=generator,
            )
        frequency, drawn_frequency = self._log_frequencies(targets, drawn, ignore_index)
        negatives, negative_log_count, target_log_count, mask = in_batch_candidates(
            targets,
            frequency,
            drawn,
            drawn_frequency,
            drawn_log_count,
            extra_log_count,
            shift or 0.0,
            ignore_index,
            must_be_drawable,
        )
        mask = mask.view(*examples, mask.shape[1])
        if negatives.dim() > 1:
            negatives, negative_log_count = negatives.view(mask.shape), negative_log_count.view(mask.shape)
        if shift is None:
            return Candidates(negatives, mask=mask)
        return Candidates(negatives, negative_log_count, target_log_count.view(target.shape), mask)
