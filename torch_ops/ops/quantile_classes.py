"""Draws from a table's softmax, as the inverse of its cumulative distribution."""

import torch
from torch import Tensor

from .._core.registration import Kernel
from .logits import INSIDE, SCHEMA, Logits, by_examples, on_logits, without_classes


def quantile_classes(logits: Logits, points: Tensor) -> Tensor:
    """The classes at which each example's cumulative probability passes `points`, (N, draws) in [0, 1).

    An example with a NaN, or without any class, gets -1.
    """
    return _quantile_classes(*logits.detached(), points)


def split_points(log_masses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Which of the parts (N, P) each point falls in, or -1, and where within that part, again in [0, 1)."""
    peaks = log_masses.amax(1, keepdim=True).clamp(min=INSIDE)
    masses = (log_masses - peaks).exp().to(points.dtype)
    ends = masses.cumsum(1)
    below_one = 1 - torch.finfo(points.dtype).eps
    points = points.clamp(max=below_one) * ends[:, -1:]
    parts = torch.searchsorted(ends, points, right=True).clamp(max=ends.shape[1] - 1)
    within = 1 - (ends.gather(1, parts) - points) / masses.gather(1, parts)
    return torch.where(ends[:, -1:] > 0, parts, -1), within.clamp(0, below_one)


def _draw(logits: Logits, points: Tensor) -> Tensor:
    classes = torch.full_like(points, -1, dtype=torch.int64, memory_format=torch.contiguous_format)
    if not logits.weight.shape[0]:
        return classes
    excluded = logits.excluded()
    log_masses = [without_classes(chunk, excluded, first).logsumexp(1) for first, chunk in logits.chunks()]
    parts, within = split_points(torch.stack(log_masses, 1), points)
    for part, (first, chunk) in enumerate(logits.chunks()):
        columns, _ = split_points(without_classes(chunk, excluded, first), within)
        classes = torch.where(parts == part, columns + first, classes)
    return classes


_quantile_classes = Kernel(
    f"_quantile_classes({SCHEMA}, Tensor points) -> Tensor",
    fake=on_logits(lambda _, points: points.new_empty(points.shape, dtype=torch.int64)),
    aten=on_logits(lambda logits, points: by_examples(_draw, logits, points)),
    portable="it draws at random in two passes. Export log_prob, and draw from that",
)
