"""The three sampled heads, which differ in the objective that they train on."""

import math
import numbers

import torch
from torch import Tensor

from ..ops import sampled_loss as sampled
from ..sampling import InBatchSampler, Sampler
from .sampled import SampledHead


class NCE(SampledHead):
    """Noise-contrastive estimation: see `nce_loss`, and `SampledHead` for the arguments."""

    objective = sampled.NCE

    def log_count_shift(self) -> float:
        # NCE needs logits that start out normalised. Without a bias, a fixed -log V does that.
        return math.log(self.num_classes) if self.bias is None else 0.0


class SampledSoftmax(SampledHead):
    """Sampled softmax: see `sampled_softmax_loss`, and `SampledHead` for the other arguments.

    With a `temperature` the logit is `input . weight / temperature + bias`. `normalize` makes that product
    a cosine, and requires a temperature.
    """

    objective = sampled.SOFTMAX

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sampler: Sampler | None = None,
        num_negatives: int = 256,
        shared: bool = True,
        temperature: float | None = None,
        normalize: bool = False,
        multi_target: bool = False,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if temperature is not None and not isinstance(temperature, numbers.Real):
            raise TypeError(f"temperature must be a number, got {type(temperature).__name__}")
        if temperature is not None and not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {temperature}")
        if normalize and temperature is None:
            raise ValueError(
                "normalize=True needs a temperature, such as 0.05, since cosines lie in [-1, 1]; got None"
            )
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
        self.temperature, self.normalize = None if temperature is None else float(temperature), normalize


class NegativeSampling(SampledHead):
    """Word2vec's loss: see `negative_sampling_loss`, and `SampledHead` for the arguments.

    Its logits learn `log p - log q` up to a constant, so `log_prob` adds the sampler's `log q` back.
    """

    objective = sampled.NEGATIVE_SAMPLING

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

    def starting_bias(self, ids: Tensor) -> Tensor:
        # Where the logit settles when p = q. For in-batch negatives, a usual batch size stands in for K.
        negatives = 256 if isinstance(self.sampler, InBatchSampler) else self.num_negatives
        return torch.full(ids.shape, -math.log(negatives), device=ids.device)

    def prior(self, ids: Tensor | None = None) -> Tensor:
        return self.floored_log_q(self._held_classes() if ids is None else ids)

    def log_count_shift(self) -> None:
        return None
