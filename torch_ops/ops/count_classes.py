"""Counts of classes that decay by `exp(-rate)` a step, updated in time proportional to the batch.

A class's count is as of its last step, and decays when it is next touched. Counts are int64 in units of
`1 / ONE`, so that sums are exact in any order and never stall. A count that was positive stays so.
"""

import torch
from torch import Tensor

from .._core.ids import checked_ids
from .._core.registration import Kernel

ONE = 2**20  # as in csrc/common/count_classes.h


def decayed(counts: Tensor, gaps: Tensor, rate: float) -> Tensor:
    lost = (counts.float() * -(gaps.float() * -rate).expm1()).long()
    return torch.maximum(counts - lost, counts.sign())


def _aten_count_classes(
    target: Tensor,
    counts: Tensor,
    last_steps: Tensor,
    total: Tensor,
    steps: Tensor,
    rate: float,
    ignore_index: int,
) -> Tensor:
    ids = checked_ids(target, len(counts), ignore_index, "target").flatten()
    is_counted = ids >= 0
    if ids.numel():  # An ignored target stands for a class that is touched anyway, if there is one.
        ids = torch.where(is_counted, ids, ids.max().clamp(min=0))
    steps.add_(1)
    counts[ids] = decayed(counts[ids], steps - last_steps[ids], rate)
    last_steps[ids] = steps
    counts.index_add_(0, ids, is_counted * ONE)
    total.copy_(decayed(total, torch.ones_like(total), rate) + is_counted.sum() * ONE)
    return torch.where(is_counted, (counts[ids].float() / total.float()).log(), 0).view(target.shape)


# Takes a step, counts the targets, and gives the float32 log of each one's frequency; 0 for an ignored one.
count_classes = Kernel(
    "_count_classes(Tensor target, Tensor(a!) counts, Tensor(b!) last_steps, Tensor(c!) total,"
    " Tensor(d!) steps, float rate, int ignore_index) -> Tensor",
    fake=lambda target, *_: target.new_empty(target.shape, dtype=torch.float32),
    aten=_aten_count_classes,
)
