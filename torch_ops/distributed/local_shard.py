"""A sharded parameter's own rows as a plain tensor, and the way back for their gradient."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from .._core.private import sparse_parts, sparse_rows, will_run_in_this_backward
from .._core.shards import held_rows

# The live graph nodes that will give their table a dense gradient.
_dense_uses: weakref.WeakSet[Any] = weakref.WeakSet()


def from_shard(shard: Tensor, rows: int, mesh: DeviceMesh) -> DTensor:
    whole = torch.empty(rows, *shard.shape[1:], device="meta")
    return DTensor.from_local(shard, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def _ends_up_dense(table: Tensor) -> bool:
    """Autograd cannot add a sparse gradient to a DTensor, so all of a table's must have one layout."""
    return isinstance(table.grad, DTensor) or any(
        node.table is table and will_run_in_this_backward(node) for node in _dense_uses
    )


class _LocalShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Any, sparse: bool) -> Tensor:
        ctx.table = table
        if not sparse:
            _dense_uses.add(ctx)
        return table.to_local().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, mesh = ctx.table, ctx.table.device_mesh
        rows = table.shape[0]
        first = held_rows(rows, mesh).start
        if grad.is_sparse and not _ends_up_dense(table):
            indices, values = sparse_parts(grad)
            return sparse_rows(indices + first, values / mesh.size(), table.shape), None
        if (earlier := table.grad) is not None and earlier.is_sparse:
            indices, values = sparse_parts(earlier)
            shard = values.new_zeros(grad.shape).index_add_(0, indices[0] - first, values)
            table.grad = from_shard(shard, rows, mesh)
        return from_shard(grad.to_dense().div_(mesh.size()), rows, mesh), None


def local_shard(table: Tensor, sparse: bool) -> Tensor:
    """`sparse` says which layout the shard's gradient will have. It sums over ranks, and becomes their mean.

    The table gets a dense DTensor or, since a DTensor cannot be sparse, a COO tensor of the whole table's
    shape that holds this rank's rows.
    """
    return _LocalShard.apply(table, sparse)


def shard_generator(table: Any) -> torch.Generator:
    """Another stream on each rank, for one draw from the global one. Ranks that were in step stay so."""
    seed = int(torch.randint(2**62, (), device="cpu")) + table.device_mesh.get_local_rank()
    return torch.Generator(table.device).manual_seed(seed)
