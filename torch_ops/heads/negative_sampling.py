import math

import torch
from torch import Tensor

from ..sampling import InBatchSampler, Sampler
from .sampled import SampledHead


class NegativeSampling(SampledHead):
    """Word2vec's head, for when the table itself is the product.

    It trains on `negative_sampling_loss`, whose logits learn `log p - log q` up to a constant. So the exact
    methods, which `Head` has, add the sampler's `log q` back.

    Args:
        in_features: D, the size of an input.
        num_classes: V. `weight` is `(V, D)`.
        sampler: draws the negatives, and is copied. A class that it never draws is outside the model. By default
            it is uniform over all classes but `ignore_index`.
        num_negatives: K, the draws for each step if `shared`, and else for each example.
        shared: whether the batch shares its negatives, which makes them a matrix product.
        multi_target: whether `target` is `(*, T)`, padded with `ignore_index`.
        bias: whether each class has a bias, which starts at the sampler's distribution.
        sparse: whether the training loss's gradients hold only the rows that it used.
        ignore_index: a target that has no loss.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        device: of the parameters and the sampler.
        dtype: of the parameters.

    Example:
        >>> sampler = torch_ops.UnigramSampler(1 / torch.arange(1, 1001), power=0.75)
        >>> head = torch_ops.NegativeSampling(16, 1000, sampler=sampler, sparse=True)
        >>> head(torch.randn(4, 16), torch.tensor([3, 1, 4, 1])).backward()
        >>> head.weight.grad.is_sparse
        True
    """

    _objective = "negative_sampling"
    _has_prior = True

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sampler: Sampler | None = None,
        num_negatives: int = 5,
        shared: bool = False,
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

    def _check_sampler(self, sampler: Sampler, num_classes: int, num_negatives: int) -> None:
        super()._check_sampler(sampler, num_classes, num_negatives)
        if isinstance(sampler, InBatchSampler) and sampler.extra is not None:
            raise ValueError(
                "sampler must have one fixed distribution for NegativeSampling, got an InBatchSampler with extra, "
                "whose mix depends on the batch size. Use NCE or SampledSoftmax."
            )

    def _starting_bias(self, ids: Tensor) -> Tensor:
        # Where the logit settles when p = q. For in-batch negatives, a usual batch size stands in for K.
        negatives = 256 if isinstance(self.sampler, InBatchSampler) else self.num_negatives
        return torch.full(ids.shape, -math.log(negatives), device=ids.device)

    def _log_count_shift(self) -> None:
        return None
