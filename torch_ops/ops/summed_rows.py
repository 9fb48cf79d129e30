"""Reads a parameter's gradient as rows, in which the values of repeated indices have been summed."""

import math

import torch
from torch import Tensor

from .._core import shards
from .._core.checks import accumulator_dtype
from .._core.ids import checked_ids, may_look
from .._core.private import sparse_parts
from .._core.registration import Kernel
from .rows import aten_row_sums


def checked_indices(indices: Tensor, rows: int) -> Tensor:
    return checked_ids(indices, rows, None, "a sparse gradient's indices")


def _aten_summed_rows(values: Tensor, indices: Tensor, rows: int, is_coalesced: bool) -> list[Tensor]:
    if is_coalesced and not values.is_cpu:
        return []
    ids = checked_indices(indices, rows)[0]
    order = ids.numpy() if may_look(ids) else ids  # NumPy takes a quarter of the time over a few hundred.
    if (order[1:] > order[:-1]).all():
        return []
    sources = values.reshape(len(ids), math.prod(values.shape[1:])).to(accumulator_dtype(values.dtype))
    touched, sums = aten_row_sums(sources, ids, rows)
    return [touched[None], sums.view(len(touched), *values.shape[1:])]


# Checks a sparse gradient's indices, (1, entries), and sums the values of equal ones in the accumulator's
# dtype. Returns new, ascending indices and their values, or nothing if the gradient is like that already.
#
# The CUDA kernels never wait. They know the gradients that the row engine has made, and take any other to
# need summing unless `is_coalesced`. They keep its length, by repeating the last index with rows of zeros.
summed_rows = Kernel(
    "_summed_rows(Tensor values, Tensor indices, SymInt rows, bool is_coalesced) -> Tensor[]",
    fake=lambda values, indices, *_: [
        indices.new_empty(indices.shape),
        values.new_empty(values.shape, dtype=accumulator_dtype(values.dtype)),
    ],
    aten=_aten_summed_rows,
)

# Whether the row engine allocated these values. Any others may also be another tensor's memory.
is_engines_own = Kernel("_is_engines_own(Tensor values) -> bool", fake=lambda _: False, aten=lambda _: False)

# The CPU kernels keep up to 256 MB of freed sparse gradients for the next steps. This gives them back, so that a
# measurement of memory sees all that a call needs.
release_recycled_memory = Kernel(
    "_release_recycled_memory(Tensor on_device_of) -> ()", fake=lambda _: None, aten=lambda _: None
)


def _as_whole_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a gradient that is sparse in its columns too, as `gather` gives."""
    indices, values = sparse_parts(grad)
    ids, slots = indices[0].unique(return_inverse=True)
    rows = values.new_zeros(len(ids), *grad.shape[1:], dtype=accumulator_dtype(grad.dtype))
    return ids[None], rows.index_put_((slots, *indices[1:]), values.to(rows.dtype), accumulate=True)


def gradient_rows(param: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """Summed indices, (1, rows), and their values; or None and a dense gradient. All within this rank."""
    is_dtensor = shards.is_dtensor(param)
    if not grad.is_sparse:
        if grad.layout != torch.strided:
            raise TypeError(f"a gradient must be dense or sparse COO, got layout {grad.layout}")
        return None, shards.share_of(param, grad) if is_dtensor else grad
    if (sparse_dims := grad.sparse_dim()) == 0:
        return gradient_rows(param, grad.to_dense())
    indices, values = sparse_parts(grad) if sparse_dims == 1 else _as_whole_rows(grad)
    indices, values = summed_rows(values, indices, param.shape[0], grad.is_coalesced()) or (indices, values)
    if is_dtensor:
        if not shards.has_whole_rows(param):
            raise ValueError("a parameter with a sparse gradient must be sharded by rows, as Shard(0)")
        held = shards.local_rows(param)
        indices = checked_indices(indices - held.start, len(held))
    return indices, values
