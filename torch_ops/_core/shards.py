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


def rows_per_rank(rows: int, ranks: int) -> int:
    return -(-rows // ranks)


def _part(rows: range, ranks: int, rank: int) -> range:
    """A rank's part of `rows` under `Shard(0)`. The last ranks may have fewer, or none."""
    size = rows_per_rank(len(rows), ranks)
    return rows[rank * size : (rank + 1) * size]


def held_rows(rows: int, mesh: Any) -> range:
    """This rank's rows of a table that is sharded over a 1-D mesh."""
    return _part(range(rows), mesh.size(), mesh.get_local_rank())


def _dims_that_split_rows(param: Any) -> list[int]:
    return [dim for dim, placement in enumerate(param.placements) if placement.is_shard(0)]


def local_rows(param: Any) -> range:
    """This rank's rows of a DTensor, on a mesh of any shape."""
    rows, mesh = range(len(param)), param.device_mesh
    for dim in _dims_that_split_rows(param):
        rows = _part(rows, mesh.size(dim), mesh.get_local_rank(dim))
    return rows


def resized(tensor: Any, kept: int, rows: int, fill: float | Tensor) -> Tensor:
    """`tensor[:kept]`, and then `fill` up to `rows` rows. A DTensor's rows go straight to their new ranks."""
    if not is_dtensor(tensor):
        result = tensor.new_empty(rows, *tensor.shape[1:])
        result[:kept] = tensor[:kept]
        result[kept:] = fill
        return result
    (dim,), mesh = _dims_that_split_rows(tensor), tensor.device_mesh
    ranks, own = mesh.size(dim), mesh.get_local_rank(dim)
    before, after = (
        [_part(range(size), ranks, rank) for rank in range(ranks)] for size in (len(tensor), rows)
    )

    def moved(source: int, target: int) -> int:
        old, new = before[source], after[target]
        return max(min(old.stop, new.stop, kept) - max(old.start, new.start), 0)

    sent, received = [moved(own, rank) for rank in range(ranks)], [moved(rank, own) for rank in range(ranks)]
    shard = local(tensor).new_empty(len(after[own]), *tensor.shape[1:])
    torch.distributed.all_to_all_single(
        shard[: sum(received)], local(tensor)[: sum(sent)], received, sent, mesh.get_group(dim)
    )
    shard[sum(received) :] = fill
    whole = torch.empty(rows, *tensor.shape[1:], device="meta")
    return tensor.from_local(shard, mesh, tensor.placements, shape=whole.shape, stride=whole.stride())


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
