"""How many classes of a table score at least as high as each example's target."""

import torch
from torch import Tensor

from .._core.registration import Kernel
from .logits import SCHEMA, Logits, at_classes, by_examples, on_logits


def rank_counts(logits: Logits, target: Tensor, thresholds: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The number of classes, neither excluded nor `target` (N,), that are not below `thresholds` (N,).

    The second result is the targets' own logits, 0 for -1, which are also the default thresholds. They come
    from the same arithmetic as the others, so that equal rows tie exactly.
    """
    return _rank_counts(*logits.detached(), target, thresholds)


def _count(logits: Logits, target: Tensor, thresholds: Tensor | None) -> tuple[Tensor, Tensor]:
    # A library's sums may depend on the shape of the product, so the target's logit is read from its chunk.
    only_chunk = list(logits.chunks()) if len(logits.class_slices()) == 1 else None
    parts = [at_classes(chunk, target[:, None], first) for first, chunk in only_chunk or logits.chunks()]
    own = torch.cat(parts, 1).sum(1)
    thresholds = (own if thresholds is None else thresholds)[:, None]
    excluded = logits.excluded()
    skipped = target[:, None] if excluded is None else torch.cat([target[:, None], excluded], 1)
    counts = torch.zeros_like(target)
    for first, chunk in only_chunk or logits.chunks():
        width = chunk.shape[1]
        columns = torch.where((skipped >= first) & (skipped < first + width), skipped - first, width)
        is_below = torch.nn.functional.pad(chunk < thresholds, (0, 1), value=True).scatter(1, columns, True)
        counts = counts + (width + 1 - is_below.sum(1))
    return counts, own


_rank_counts = Kernel(
    f"_rank_counts({SCHEMA}, Tensor target, Tensor? thresholds) -> (Tensor, Tensor)",
    fake=on_logits(
        lambda logits, target, _: (
            target.new_empty(target.shape),
            target.new_empty(target.shape, dtype=logits.dtype()),
        )
    ),
    aten=on_logits(lambda logits, target, thresholds: by_examples(_count, logits, target, thresholds)),
)
