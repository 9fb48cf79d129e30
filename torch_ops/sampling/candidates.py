from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.ids import checked_ids, where_present


class Candidates(NamedTuple):
    """The negatives of a sampled loss, with what corrects for how they were drawn.

    A log count is the log of how often a class is expected among one example's negatives, `K * q`.
    It has the shape of its ids. None and -inf mean 0.
    """

    negatives: Tensor  # (K,), shared by the batch, or (*, K)
    negative_log_count: Tensor | None = None
    target_log_count: Tensor | None = None
    mask: Tensor | None = None  # (*, K); false drops that negative

    def compact(self, target: Tensor, *, ignore_index: int = -100) -> tuple[Tensor, Tensor, "Candidates"]:
        """The distinct ids, sorted, and `target` and these candidates renumbered into them.

        Then `weight = item_tower(ids)` stands in for a whole table. On a GPU this waits for the device.
        Ignored targets keep their value. If that is not negative, no id is renumbered to it.
        """
        check_tensor("negatives", self.negatives, (torch.int64,))
        check_tensor("target", target, (torch.int64,), self.negatives)
        is_ignored, negatives = target == ignore_index, self.negatives
        # Targets that are ignored, and negatives that are padding, borrow an id that is there anyway.
        both = torch.cat([target.masked_fill(is_ignored, -1).flatten(), negatives.flatten()])
        if not both.numel():
            return both, target, self
        is_absent = torch.cat([is_ignored.flatten(), self._is_dropped().flatten()])
        both = checked_ids(both.masked_fill(is_absent, 0), 2**63 - 1, None, "target and negatives")
        ids, positions = torch.where(is_absent, both.max(), both).unique(return_inverse=True)
        if 0 <= ignore_index < len(ids):
            ids = torch.cat([ids[: ignore_index + 1], ids[ignore_index:]])
            positions = positions + (positions >= ignore_index)
        new_target, new_negatives = positions.split([target.numel(), negatives.numel()])
        new_target = new_target.view(target.shape).masked_fill(is_ignored, ignore_index)
        return ids, new_target, self._replace(negatives=new_negatives.view(negatives.shape))

    def _is_dropped(self) -> Tensor:
        """Which negatives the mask drops for every example that has them."""
        if self.mask is None or not self.mask.numel():
            return torch.zeros_like(self.negatives, dtype=torch.bool)
        return ~self.mask.reshape(-1, *self.negatives.shape).any(0)


def used_ids(
    target: Tensor,
    negatives: Tensor,
    mask: Tensor | None,
    removes_hits: bool,
    ignore_index: int,
    classes: int,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`target` (N, T) and `negatives`, range-checked, with -1 for each id that no example's loss uses.

    The third result says which negatives each example keeps, and broadcasts to (N, K). None means all.
    """
    target = checked_ids(target, classes, ignore_index, "target")
    if mask is None and not removes_hits and target.numel() and where_present(target) is None:
        return target, checked_ids(negatives, classes, None, "negatives"), None
    kept = (target >= 0).any(1, keepdim=True)
    if mask is not None:
        kept = kept & mask
    if removes_hits:
        kept = kept & ~((negatives[..., None] == target[:, None]) & (target[:, None] >= 0)).any(2)
    is_used = kept.any(0) if negatives.dim() == 1 else kept
    negatives = checked_ids(torch.where(is_used, negatives, 0), classes, None, "negatives")
    return target, torch.where(is_used, negatives, -1), kept
