"""PyTorch's own output layers behind the interface of this library's heads, for comparison."""

import torch
from torch import Tensor, nn


class LinearSoftmax(nn.Linear):
    """Its bias starts at the log frequencies, so that it has the same head start as the sampled heads."""

    def __init__(self, in_features: int, counts: Tensor) -> None:
        super().__init__(in_features, len(counts))
        self.bias.detach().copy_((counts / counts.sum()).log())

    def forward(self, input: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return nn.functional.cross_entropy(super().forward(input), target)

    def sample(self, input: Tensor) -> Tensor:
        return torch.multinomial(super().forward(input).softmax(-1), 1)


class AdaptiveSoftmax(nn.AdaptiveLogSoftmaxWithLoss):
    """For classes in order of frequency."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        cutoffs = sorted({max(num_classes // 25, 1), max(num_classes // 5, 1)})
        super().__init__(in_features, num_classes, cutoffs, div_value=2, head_bias=True)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input, target).loss

    def sample(self, input: Tensor) -> Tensor:
        return torch.multinomial(self.log_prob(input).exp(), 1)
