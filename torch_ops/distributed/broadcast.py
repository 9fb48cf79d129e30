"""Makes the ranks agree, once, on what does not travel at every step."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._core.fixed_state import FixedState


def fixed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The trees, sampling tables and boundaries, which training never changes."""
    return {
        f"{prefix}.{name}".lstrip("."): module.fixed_state()[name]
        for prefix, module in model.named_modules()
        if isinstance(module, FixedState)
        for name, _ in module.named_buffers(recurse=False)
    }


def check_same_shapes(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, [f"{tuple(each.shape)} {each.dtype}" for each in tensors], group)
    for rank, shapes in enumerate(by_rank):
        if shapes != by_rank[0]:
            raise ValueError(
                "tables, trees, samplers and boundaries must have the same shapes and dtypes on all ranks, "
                f"got {', '.join(by_rank[0])} on rank 0 and {', '.join(shapes)} on rank {rank}"
            )


def broadcast_(tensors: Sequence[Tensor], group: dist.ProcessGroup, source: int = 0) -> None:
    """One tensor at a time and in place, so that no table is held twice."""
    check_same_shapes(tensors, group)
    for tensor in map(Tensor.detach, tensors):
        dist.broadcast(data := tensor.contiguous(), group=group, group_src=source)
        tensor.copy_(data)
