"""The negatives of a step, and which rows of a table that step uses."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.ids import checked_ids, where_present
from ..ops.conventions import check_rows, checked_id_tensor
from ..ops.kept_negatives import kept_negatives

_NO_LIMIT = 2**63 - 1


class Candidates(NamedTuple):
    """The negatives of a sampled loss, with what corrects for how they were drawn.

    A log count is the log of `K * q`, how often a class is expected among one example's negatives. None and
    -inf mean 0. The leading dimensions of `negatives`, `negative_log_count` and `mask` broadcast to the
    examples', so for input `(B, L, D)`, negatives `(B, 1, K)` are shared by each sequence.

    Args:
        negatives: int64 or int32 ids: `(K,)`, shared by the batch, or `(*, K)`.
        negative_log_count: `(K,)` or `(*, K)`.
        target_log_count: has the shape of the target.
        mask: bool `(K,)` or `(*, K)`. False drops that negative, whose id may then be padding.

    Example:
        >>> negatives = torch.randint(1000, (20,))
        >>> log_count = torch.tensor(20 / 1000).log()
        >>> candidates = torch_ops.Candidates(negatives, log_count.expand(20), log_count.expand(4))
        >>> input, target, weight = torch.randn(4, 8), torch.randint(1000, (4,)), torch.randn(1000, 8)
        >>> torch_ops.nce_loss(input, target, weight, None, candidates).shape
        torch.Size([])
    """

    negatives: Tensor
    negative_log_count: Tensor | None = None
    target_log_count: Tensor | None = None
    mask: Tensor | None = None

    def compact(
        self,
        target: Tensor,
        *,
        ignore_index: int = -100,
        exclude: Tensor | None = None,
        multi_target: bool = False,
    ) -> tuple[Tensor, Tensor, "Candidates"]:
        """The distinct ids, sorted, and `target` and these candidates renumbered into them.

        Then `weight = item_tower(ids)` stands in for a whole table. On a GPU this waits for the device.

        Args:
            target: `(*)`, or `(*, T)` with `multi_target`.
            ignore_index: such targets keep their value. If it is not negative, no id is renumbered to it.
            exclude: as in the losses. It becomes part of the new candidates' mask.
            multi_target: matters only with `exclude`.

        Example:
            >>> candidates = torch_ops.Candidates(torch.tensor([70, 5, 70]))
            >>> ids, target, candidates = candidates.compact(torch.tensor([9, 5]))
            >>> ids.tolist(), target.tolist(), candidates.negatives.tolist()
            ([5, 9, 70], [1, 0], [2, 0, 2])
        """
        negatives, mask = checked_id_tensor("negatives", self.negatives), self.mask
        target = checked_id_tensor("target", target, negatives)
        if exclude is not None:
            exclude = checked_id_tensor("exclude", exclude, negatives)
            for name, rows in (("negatives", negatives), ("exclude", exclude)):
                check_rows(name, rows, target.shape[:-1] if multi_target else target.shape)
            mask = kept_negatives(
                target, negatives, mask, exclude, _NO_LIMIT, ignore_index, multi_target, removes_hits=False
            )
        is_ignored = target == ignore_index
        ids, new_target, new_negatives = _positions(
            target.masked_fill(is_ignored, -1), _where_used(negatives, mask, _NO_LIMIT), distinct=True
        )
        checked_ids(target, _NO_LIMIT, ignore_index, "target")
        # Leave out the -1, whose users borrow the first id. If there is no other, row 0 stands in.
        ids = ids[1:] if len(ids) > 1 else ids.clamp(min=0)
        new_target, new_negatives = new_target - 1, (new_negatives - 1).clamp(min=0)
        if 0 <= ignore_index < len(ids):
            ids = torch.cat([ids[: ignore_index + 1], ids[ignore_index:]])
            new_target = new_target + (new_target >= ignore_index)
            new_negatives = new_negatives + (new_negatives >= ignore_index)
        new_target = new_target.masked_fill(is_ignored, ignore_index)
        kind = Candidates if ignore_index >= 0 else CompactWithoutPadding
        return ids, new_target, kind(*self._replace(negatives=new_negatives, mask=mask))


class CompactWithoutPadding(Candidates):
    """From `compact`, when it kept no class apart for padding. Any small id may now be a real target."""

    __slots__ = ()


def renumbered(
    target: Tensor,
    candidates: Candidates,
    num_classes: int,
    *,
    multi_target: bool,
    ignore_index: int,
    distinct: bool,
    exclude: Tensor | None = None,
    is_sigmoid: bool = False,
) -> tuple[Tensor, Tensor, Candidates]:
    """The ids that a step uses, and its targets and candidates as positions in them.

    Among the ids is always -1, so there is a row even if the batch is empty. They are sorted and `distinct`,
    which waits for a GPU, or else one for each slot. Ignored targets become -1. What the loss would drop by
    id (`exclude`, and the sigmoid's hits) goes into the mask.
    """
    negatives, mask = candidates.negatives, candidates.mask
    if exclude is not None or is_sigmoid:
        mask = kept_negatives(
            target, negatives, mask, exclude, num_classes, ignore_index, multi_target, removes_hits=is_sigmoid
        )
    targets = target if multi_target else target[..., None]
    used = used_ids(
        targets, negatives, mask, num_classes, ignore_index, counts_unlabelled=is_sigmoid and multi_target
    )
    ids, new_targets, new_negatives = _positions(used.targets, used.negatives, distinct)
    new_target = new_targets.masked_fill(used.targets < 0, -1).view(target.shape)
    return ids, new_target, candidates._replace(negatives=new_negatives, mask=mask)


def _positions(target: Tensor, negatives: Tensor, distinct: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A list of both tensors' ids and -1, and where in it each of their ids stands."""
    ids = torch.cat([target.flatten(), negatives.flatten(), target.new_full((1,), -1)])
    if distinct:
        ids, positions = ids.unique(return_inverse=True)
    else:
        positions = torch.arange(ids.shape[0], device=ids.device)
    of_target, of_negatives, _ = positions.split([target.numel(), negatives.numel(), 1])
    return ids, of_target.view(target.shape), of_negatives.view(negatives.shape)


class UsedIds(NamedTuple):
    """Range-checked ids, with -1 for each that no example's loss uses. None means all."""

    targets: Tensor  # (*, T)
    negatives: Tensor
    is_counted: Tensor | None  # (*, 1): which examples are not ignored
    is_kept: Tensor | None  # broadcasts to (*, K): which negatives each example uses


def used_ids(
    targets: Tensor,
    negatives: Tensor,
    mask: Tensor | None,
    classes: int,
    ignore_index: int,
    counts_unlabelled: bool,
) -> UsedIds:
    targets = checked_ids(targets, classes, ignore_index, "target")
    if targets.numel() and where_present(targets) is None:
        return UsedIds(targets, _where_used(negatives, mask, classes), None, mask)
    is_counted = (targets >= 0).any(-1, keepdim=True) | counts_unlabelled
    is_kept = is_counted if mask is None else is_counted & mask
    return UsedIds(targets, _where_used(negatives, is_kept, classes), is_counted, is_kept)


def _where_used(negatives: Tensor, is_kept: Tensor | None, classes: int) -> Tensor:
    """-1 for the negatives that no example keeps. Only the others are checked."""
    if is_kept is None:
        return checked_ids(negatives, classes, None, "negatives")
    while is_kept.dim() > negatives.dim():
        is_kept = is_kept.any(0)
    for dim in range(-is_kept.dim(), -1):
        if negatives.shape[dim] == 1:
            is_kept = is_kept.any(dim, keepdim=True)
    return torch.where(
        is_kept, checked_ids(torch.where(is_kept, negatives, 0), classes, None, "negatives"), -1
    )
