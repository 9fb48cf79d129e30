"""The training step of the heads that draw negatives."""

from typing import TypeVar

import torch
from torch import Tensor

from .._core.checks import check_integer
from .._core.ids import may_look
from ..ops.sampled_loss_operator import checked_sampled_loss
from ..ops.sampler import never_drawn
from ..sampling import Sampler, UniformSampler
from ..sampling.candidates import renumbered
from .head import collective
from .linear import LinearHead
from .resize import resize_table
from .similarity import unit_rows
from .table import LocalTable

HeadT = TypeVar("HeadT", bound="SampledHead")


class SampledHead(LinearHead):
    """A head that trains on a few drawn classes, and is evaluated exactly."""

    _objective: str
    calibration = 1.0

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
        super().__init__(
            in_features,
            num_classes,
            bias=bias,
            sparse=sparse,
            ignore_index=ignore_index,
            reduction=reduction,
            device=device,
            dtype=dtype,
        )
        if sampler is None:
            padding = self._padding_class()
            sampler = UniformSampler(num_classes, exclude=[] if padding is None else [padding])
        self._check_sampler(sampler, num_classes, num_negatives)
        self.num_negatives, self.shared, self.multi_target = int(num_negatives), shared, multi_target
        self.sampler = self._own_copy(sampler)
        self._set_similarity(None, normalize=False)
        self.reset_parameters()

    @collective
    def resize(self: HeadT, num_classes: int, sampler: Sampler | None = None) -> HeadT:
        """Changes the number of classes in place, so that a tied embedding follows. Returns the head.

        The old classes keep their odds, and new or newly drawable ones start like the average old class.
        An optimizer from `torch_ops.optim` carries on, and one of PyTorch's raises at its next step.

        Args:
            num_classes: the new number. Classes are added or dropped at the end.
            sampler: replaces the head's. One that was made from counts must be replaced.
        """
        check_integer("num_classes", num_classes, 1)
        if sampler is None:
            sampler = self.sampler if num_classes == self.num_classes else self.sampler.resized(num_classes)
        self._check_sampler(sampler, num_classes, self.num_negatives)
        resize_table(self, num_classes, lambda: setattr(self, "sampler", self._own_copy(sampler)))
        return self

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, num_negatives={self.num_negatives}, shared={self.shared}"
        return text + (", multi_target=True" if self.multi_target else "") + self._describe_similarity()

    def _takes_several_targets(self) -> bool:
        return bool(self.multi_target)

    def _check_sampler(self, sampler: Sampler, num_classes: int, num_negatives: int) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be one of torch_ops' samplers, got {type(sampler).__name__}")
        if sampler.num_classes != num_classes:
            raise ValueError(f"sampler must have num_classes={num_classes}, got {sampler.num_classes}")
        sampler.check_num_negatives(num_negatives)

    def _outside(self) -> Tensor | None:
        return self.sampler.never_drawn

    def _adopt_all_classes(self, has_sampler: bool) -> None:
        self.sampler = self._own_copy(self.sampler if has_sampler else UniformSampler(self.num_classes))

    def _log_q(self, ids: Tensor) -> Tensor:
        return self.sampler.log_q(ids).nan_to_num(neginf=self._outside_log_prob())

    def _log_count_shift(self) -> float | None:
        """What is added to the log counts. None means that they are not used."""
        return 0.0

    def _loss(
        self,
        table: LocalTable,
        input: Tensor,
        target: Tensor,
        sample_weight: Tensor | None,
        exclude: Tensor | None,
    ) -> Tensor:
        if not self.training:
            return self._reduced_nll(table, input, target, sample_weight, exclude)
        sampler, weight, bias, ignore_index = self.sampler, table.weight, table.bias, self.ignore_index
        if not table.is_whole:
            self._check_target_on_host(table, target)
        candidates = sampler.draw(
            target,
            self.num_negatives,
            shared=self.shared,
            multi_target=self.multi_target,
            ignore_index=ignore_index,
            shift=self._log_count_shift(),
            must_be_drawable=True,
        )
        # Alone in its batch, an example has no negatives, and its loss would only push its target up.
        has_negatives = self._is_counted(input, target).sum() > 1 if sampler.needs_other_examples else None
        if self.temperature is not None:
            input = self._scaled(self._without_ignored(input, target))
        gathers_rows = self.normalize or not table.is_whole
        if gathers_rows:
            ids, target, candidates = renumbered(
                target,
                candidates,
                self.num_classes,
                multi_target=self.multi_target,
                ignore_index=ignore_index,
                distinct=not table.is_whole or may_look(target),  # Less work, where its size costs no wait.
                exclude=exclude,
                is_sigmoid=self._objective == "sigmoid",
            )
            weight, bias = table.rows_at(ids)
            weight = unit_rows(weight) if self.normalize else weight
        loss = checked_sampled_loss(
            self._objective,
            input,
            target,
            weight,
            bias,
            candidates,
            exclude=None if gathers_rows else exclude,
            calibration=self.calibration,
            sample_weight=sample_weight,
            ignore_index=-1 if gathers_rows else ignore_index,
            reduction=self.reduction,
            sparse=table.sparse and not gathers_rows,
        )
        return loss if has_negatives is None else loss * has_negatives

    def _check_target_on_host(self, table: LocalTable, target: Tensor) -> None:
        """The draw checks this too, but on a GPU by an assert, which the other ranks would wait for."""
        ids = table.checked_ids(target, self.num_classes, self.ignore_index, "target")
        ids = ids[ids >= 0]
        if len(refused := ids[self.sampler.log_q(ids) == -torch.inf]):
            raise never_drawn(int(refused[0]))
