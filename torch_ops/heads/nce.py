import math

from .sampled import SampledHead


class NCE(SampledHead):
    """Noise-contrastive estimation: a sampled head whose logits also come out close to normalised.

    It trains on `nce_loss`, and is evaluated as an exact softmax. `Head` has the methods.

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
        >>> head = torch_ops.NCE(16, 1000, sampler=torch_ops.LogUniformSampler(1000), num_negatives=64)
        >>> input, target = torch.randn(4, 16), torch.tensor([3, 1, 4, 1])
        >>> head(input, target).backward()
        >>> head.nll(input, target).shape
        torch.Size([4])
    """

    _objective = "nce"

    def _log_count_shift(self) -> float:
        # NCE needs logits that start out normalised. Without a bias, a fixed -log V does that.
        return math.log(self.num_classes) if self.bias is None else 0.0
