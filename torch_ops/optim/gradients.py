"""Reads a parameter's gradient as distinct rows."""

import math

import torch
from torch import Tensor

from .._core import shards
from .._core.checks import accumulator_dtype
from .._core.ids import require
from .._core.registration import Kernel
from ..ops.rows import table_gradient


def _aten_sum_repeated_rows(values: Tensor, indices: Tensor, rows: int) -> list[Tensor]:
    ids = indices[0]
    if not len(ids) or ((ids[1:] > ids[:-1]).all() and int(ids[0]) >= 0 and int(ids[-1]) < rows):
        return []
    valid = (ids >= 0) & (ids < rows)
    message = f"a sparse gradient's indices must be in [0, {rows}), got "
    require(valid, lambda: IndexError(message + str(ids[~valid][0].item())))
    sources, dtype = values.reshape(len(ids), math.prod(values.shape[1:])), accumulator_dtype(values.dtype)
    summed = table_gradient(sources, ids[:, None], None, rows, dtype, 0, True)[0]
    return [summed._indices(), summed._values().view(summed._nnz(), *values.shape[1:])]


# Checks a sparse gradient's indices, (1, entries), and sums the values of equal ones in the accumulator's
# dtype. Returns the new indices and values, or nothing if they ascend already. The CUDA kernel never waits to
# learn that, nor how many rows there are: it keeps the length, and pads with rows of zeros at index -1.
sum_repeated_rows = Kernel(
    "_sum_repeated_rows(Tensor values, Tensor indices, SymInt rows) -> Tensor[]",
    fake=lambda values, indices, rows: [
        indices.new_empty(indices.shape),
        values.new_empty(values.shape, dtype=accumulator_dtype(values.dtype)),
    ],
    aten=_aten_sum_repeated_rows,
)


def _as_whole_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a gradient that is sparse in its columns too, as `gather` gives."""
    indices, values = grad._indices(), grad._values().to(accumulator_dtype(grad.dtype))
    ids, slots = indices[0].unique(return_inverse=True)
    rows = values.new_zeros(len(ids), *grad.shape[1:])
    return ids[None], rows.index_put_((slots, *indices[1:]), values, accumulate=True)


def gradient_rows(param: Tensor, grad: Tensor, is_dtensor: bool) -> tuple[Tensor | None, Tensor]:
    """Distinct indices, (1, rows), and their values; or None and a dense gradient. All within this rank."""
    if not grad.is_sparse:
        if grad.layout != torch.strided:
            raise TypeError(f"a gradient must be dense or sparse COO, got layout {grad.layout}")
        return None, shards.share_of(param, grad) if is_dtensor else grad
    indices, values = grad._indices(), grad._values()
    if (sparse_dims := grad.sparse_dim()) == 0:
        return gradient_rows(param, grad.to_dense(), is_dtensor)
    if sparse_dims > 1:
        indices, values = _as_whole_rows(grad)
    if is_dtensor:
        if not shards.has_whole_rows(param):
            raise ValueError("a parameter with a sparse gradient must be sharded by rows, as Shard(0)")
        indices, param = indices - shards.first_local_row(param), shards.local(param)
    if values.is_cuda and grad.is_coalesced():
        return indices, values
    return sum_repeated_rows(values, indices, param.shape[0]) or (indices, values)
