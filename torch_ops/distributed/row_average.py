"""Averages the gradients of replicated tables over ranks, sending only the rows that were touched."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.private import sparse_parts, sparse_rows
from ..ops.rows import table_gradient
from ..ops.summed_rows import gradient_rows

# What a rank announces for a table in place of its number of rows.
NO_GRADIENT, DENSE, RESTING = -1, -2, -3


def _all_gather(own: Tensor, sizes: Sequence[int], group: dist.ProcessGroup) -> list[Tensor]:
    """Every rank's 1-D tensor. Each is as long as the longest, and only its first `sizes[rank]` matter."""
    rank = group.rank()
    if group.size() != 2:
        gathered = list(own.new_empty(group.size(), len(own)))
        dist.all_gather(gathered, own, group)
        return gathered
    # A plain swap needs no padding and no staging buffer, and takes Gloo less than half as long.
    order, other = 1 - 2 * rank, own.new_empty(sizes[1 - rank])
    dist.all_to_all_single(
        other, own[: sizes[rank]], [0, len(other)][::order], [0, sizes[rank]][::order], group
    )
    return [own, other][::order]


class _Message:
    """One rank's bytes: the ids and then the rows of each table, each aligned for any dtype."""

    def __init__(self, tables: Sequence[Tensor], counts: Sequence[int]) -> None:
        self.size = 0
        self.parts = []
        for table, count in zip(tables, counts):
            for dtype, shape in ((torch.int64, (count,)), (table.dtype, (count, *table.shape[1:]))):
                length = math.prod(shape) * dtype.itemsize
                self.parts.append((self.size, length, dtype, shape))
                self.size += length + -length % 8

    def views(self, data: Tensor) -> list[Tensor]:
        return [data[at : at + length].view(dtype).view(shape) for at, length, dtype, shape in self.parts]


def average_gradients(
    tables: Sequence[Tensor], group: dist.ProcessGroup, *, is_resting: bool, counts_resting: bool
) -> None:
    """Replaces each table's gradient by the mean over ranks, with the same bits on all of them.

    It is sparse unless some rank's is dense, and None if every rank's is. A resting rank, which has run out
    of batches, only takes part in the exchange.
    """
    grads = [None if is_resting else table.grad for table in tables]
    rows = [None if grad is None else gradient_rows(table, grad) for table, grad in zip(tables, grads)]
    absent = RESTING if is_resting else NO_GRADIENT
    own = [absent if each is None else DENSE if each[0] is None else len(each[1]) for each in rows]
    announced = _all_gather(torch.tensor(own, device=tables[0].device), [len(own)] * group.size(), group)
    by_table = torch.stack(announced, 1).tolist()
    scale = 1 / (group.size() - (0 if counts_resting else by_table[0].count(RESTING)))

    averages, sparse = {}, []
    for index, (table, grad, counts) in enumerate(zip(tables, grads, by_table)):
        if DENSE in counts:
            averages[index] = (torch.zeros_like(table) if grad is None else grad.to_dense()) * scale
            dist.all_reduce(averages[index], group=group)
        elif max(counts) >= 0:
            sparse.append(index)
    if sparse:
        messages = [
            _Message([tables[index] for index in sparse], [max(by_table[index][rank], 0) for index in sparse])
            for rank in range(group.size())
        ]
        sizes = [max(message.size, 8) for message in messages]
        sent = tables[0].new_empty(max(sizes), dtype=torch.uint8)
        slots = messages[group.rank()].views(sent)
        for index, id_slot, value_slot in zip(sparse, slots[::2], slots[1::2]):
            if (each := rows[index]) is not None:
                id_slot[None].copy_(each[0])  # type: ignore[arg-type]
                value_slot.copy_(each[1])
        received = [message.views(data) for message, data in zip(messages, _all_gather(sent, sizes, group))]
        parts = [torch.cat(from_each_rank) for from_each_rank in zip(*received)]
        for index, ids, values in zip(sparse, parts[::2], parts[1::2]):
            averages[index] = _scaled_sum(tables[index], ids, values, scale)
    if not is_resting:
        for index, average in averages.items():
            tables[index].grad = average


def _scaled_sum(table: Tensor, ids: Tensor, values: Tensor, scale: float) -> Tensor:
    sources = values.view(len(ids), math.prod(table.shape[1:]))
    scales = values.new_full((len(ids), 1), scale, dtype=accumulator_dtype(table.dtype))
    sums, _ = table_gradient(sources, ids[:, None], scales, len(table), table.dtype, bias_dim=0, sparse=True)
    indices, values = sparse_parts(sums)
    return sparse_rows(indices, values.view(len(values), *table.shape[1:]), table.shape, is_coalesced=True)
