"""Parameters that are DTensors. Their module is slow to import, so only code that has met one imports it."""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def has_whole_rows(param: Any) -> bool:
    return all(placement.is_replicate() or placement.is_shard(0) for placement in param.placements)


def first_local_row(param: Any) -> int:
    first, rows = 0, len(param)
    for dim, placement in enumerate(param.placements):
        if placement.is_shard(0):
            chunk = -(-rows // param.device_mesh.size(dim))
            skipped = min(rows, chunk * param.device_mesh.get_local_rank(dim))
            first, rows = first + skipped, min(chunk, rows - skipped)
    return first


def _placements(param: Any, dims: int) -> tuple[Any, ...]:
    """How to shard a tensor that has only the first `dims` dimensions of `param`."""
    from torch.distributed.tensor import Replicate

    return tuple(each if getattr(each, "dim", 0) < dims else Replicate() for each in param.placements)


def sharded_like(param: Any, part: Tensor) -> Tensor:
    """The DTensor of which `part` is this rank's share. It has the first dimensions of `param`."""
    whole = torch.empty(param.shape[: part.dim()], device="meta")
    placements = _placements(param, part.dim())
    return param.from_local(part, param.device_mesh, placements, shape=whole.shape, stride=whole.stride())


def share_of(param: Any, tensor: Any) -> Tensor:
    """This rank's share of a DTensor or of a whole tensor, which has the first dimensions of `param`."""
    from torch.distributed.tensor import distribute_tensor

    placements = _placements(param, tensor.dim())
    if not is_dtensor(tensor):
        tensor = distribute_tensor(tensor, param.device_mesh, placements, src_data_rank=None)
    return (tensor if tensor.placements == placements else tensor.redistribute(None, placements)).to_local()
