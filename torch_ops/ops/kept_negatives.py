"""Which negatives each example keeps. Dropping them by id ends here, so the losses see only a mask."""

import torch
from torch import Tensor

from .._core.ids import checked_ids
from .._core.registration import Kernel


def _is_among(ids: Tensor, listed: Tensor) -> Tensor:
    """Whether each of `ids` (*, K) is in its row of `listed` (*, E), where -1 is padding. Rows broadcast."""
    if listed.shape[-1] <= 1:
        return (ids[..., None] == listed[..., None, :]).any(-1) & (ids >= 0)
    rows = torch.broadcast_shapes(ids.shape[:-1], listed.shape[:-1])
    listed = listed.sort().values.expand(*rows, -1).contiguous()
    ids = ids.expand(*rows, -1).contiguous()
    positions = torch.searchsorted(listed, ids).clamp(max=listed.shape[-1] - 1)
    return (listed.gather(-1, positions) == ids) & (ids >= 0)


def _aten_kept_negatives(
    target: Tensor,
    negatives: Tensor,
    mask: Tensor | None,
    exclude: Tensor | None,
    classes: int,
    ignore_index: int,
    multi_target: bool,
    removes_hits: bool,
) -> Tensor:
    targets = target if multi_target else target[..., None]
    is_hit = _is_among(negatives, targets.masked_fill(targets == ignore_index, -1))
    kept = ~is_hit if removes_hits else torch.ones_like(is_hit)
    if exclude is not None:
        kept = kept & (is_hit | ~_is_among(negatives, checked_ids(exclude, classes, -1, "exclude")))
    return (kept if mask is None else kept & mask).contiguous()


def _fake_kept_negatives(
    target: Tensor,
    negatives: Tensor,
    mask: Tensor | None,
    exclude: Tensor | None,
    classes: int,
    ignore_index: int,
    multi_target: bool,
    removes_hits: bool,
) -> Tensor:
    examples = target.shape[:-1] if multi_target else target.shape
    return target.new_empty((*examples, negatives.shape[-1]), dtype=torch.bool)


# (*, K): the mask, less the negatives in `exclude`. One that equals a target of its example is never excluded,
# but is dropped if `removes_hits`.
kept_negatives = Kernel(
    "_kept_negatives(Tensor target, Tensor negatives, Tensor? mask, Tensor? exclude, SymInt classes,"
    " int ignore_index, bool multi_target, bool removes_hits) -> Tensor",
    fake=_fake_kept_negatives,
    aten=_aten_kept_negatives,
)
