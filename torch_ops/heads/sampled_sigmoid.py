import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.ids import may_look
from ..ops.conventions import softplus
from ..ops.logits import INSIDE, Logits
from ..ops.sampled_loss import check_calibration
from ..sampling import Sampler
from .sampled import SampledHead
from .table import LocalTable


class SampledSigmoid(SampledHead):
    """A head for many labels per example, in which `sigmoid(logit)` is each label's own probability.

    It trains on `sampled_sigmoid_loss`, an estimate of binary cross-entropy summed over all classes. `Head`
    has the methods: `log_prob` and `topk` give `logsigmoid(logit)`, `nll` is the exact sum, and there is no
    `sample`.

    Args:
        in_features: D, the size of an input.
        num_classes: V. `weight` is `(V, D)`.
        sampler: draws the negatives, and is copied. A class that it never draws is outside the model. By default
            it is uniform over all classes but `ignore_index`.
        num_negatives: K, the draws for each step if `shared`, and else for each example.
        shared: whether the batch shares its negatives, which makes them a matrix product.
        multi_target: whether `target` is `(*, T)`, padded with `ignore_index`. A row of padding alone is then an
            example without labels, and counts.
        calibration: in [0, 1]. At 1 the probabilities are calibrated, and below it negatives weigh less. At 0.75
            with a uniform sampler this is gSASRec's gBCE.
        bias: whether each class has a bias, which starts at the sampler's distribution.
        sparse: whether the training loss's gradients hold only the rows that it used.
        ignore_index: a target that has no loss.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        device: of the parameters and the sampler.
        dtype: of the parameters.

    Example:
        >>> head = torch_ops.SampledSigmoid(16, 1000, multi_target=True)
        >>> input, labels = torch.randn(2, 16), torch.tensor([[3, 14, 15], [92, -100, -100]])
        >>> head(input, labels).backward()
        >>> head.log_prob(input).exp().shape
        torch.Size([2, 1000])
    """

    _objective = "sigmoid"
    sample = property(doc="Labels do not compete, so there is no one class to draw.")

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sampler: Sampler | None = None,
        num_negatives: int = 256,
        shared: bool = True,
        multi_target: bool = False,
        calibration: float = 1.0,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_calibration(calibration)
        super().__init__(
            in_features,
            num_classes,
            sampler=sampler,
            num_negatives=num_negatives,
            shared=shared,
            multi_target=multi_target,
            bias=bias,
            sparse=sparse,
            ignore_index=ignore_index,
            reduction=reduction,
            device=device,
            dtype=dtype,
        )
        self.calibration = float(calibration)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, calibration={self.calibration}"

    def _is_counted(self, input: Tensor, target: Tensor) -> Tensor:
        is_counted = super()._is_counted(input, target)
        return torch.ones_like(is_counted) if self.multi_target else is_counted

    def _nll(self, table: LocalTable, input: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
        ids = self._target_ids(table, input, target)
        logits = self._logits(table, self._without_ignored(input, target), exclude)
        sums = table.sums(logits, ids, wanted=("softplus_sum",))
        picked = sums.picked.masked_fill(sums.picked < INSIDE, self._outside_log_prob())
        losses = torch.where(ids >= 0, softplus(-picked), 0).sum(1) + sums.softplus_sum
        return torch.where(self._is_counted(input, target), losses.view(input.shape[:-1]), 0)

    def _normalized(self, logits: Tensor) -> Tensor:
        if not may_look(logits) or logits.requires_grad:
            return F.logsigmoid(logits)
        for block in logits.view(-1).split(2**17):  # In place and in cache, which spares two fresh matrices.
            block.copy_(F.logsigmoid(block))
        return logits

    def _top_log_probs(self, table: LocalTable, logits: Logits, k: int) -> tuple[Tensor, Tensor]:
        values, classes, _ = table.top_classes(logits, k, normalizer=False)
        return F.logsigmoid(values), classes
