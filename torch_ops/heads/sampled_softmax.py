import torch

from ..sampling import Sampler
from .sampled import SampledHead
from .similarity import Temperature


class SampledSoftmax(SampledHead):
    """A softmax that trains on its targets and a few drawn classes: the usual choice for very many classes.

    It trains on `sampled_softmax_loss`, and is evaluated exactly. `Head` has the methods.

    Args:
        in_features: D, the size of an input.
        num_classes: V. `weight` is `(V, D)`.
        sampler: draws the negatives, and is copied. A class that it never draws is outside the model. By default
            it is uniform over all classes but `ignore_index`.
        num_negatives: K, the draws for each step if `shared`, and else for each example.
        shared: whether the batch shares its negatives, which makes them a matrix product.
        temperature: makes the logit `input . weight / temperature + bias`. A scalar `nn.Parameter` is learnt.
        normalize: makes that product a cosine. It needs a temperature.
        multi_target: whether `target` is `(*, T)`, padded with `ignore_index`.
        bias: whether each class has a bias, which starts at the sampler's distribution.
        sparse: whether the training loss's gradients hold only the rows that it used.
        ignore_index: a target that has no loss.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        device: of the parameters and the sampler.
        dtype: of the parameters.

    Example:
        >>> head = torch_ops.SampledSoftmax(16, 100_000, sparse=True)
        >>> input, target = torch.randn(8, 20, 16), torch.randint(100_000, (8, 20))
        >>> head(input, target).backward()
        >>> log_probs, classes = head.topk(input[:, -1], 10, exclude=target)
        >>> classes.shape
        torch.Size([8, 10])
    """

    _objective = "softmax"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sampler: Sampler | None = None,
        num_negatives: int = 256,
        shared: bool = True,
        temperature: Temperature = None,
        normalize: bool = False,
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
        self._set_similarity(temperature, normalize)
