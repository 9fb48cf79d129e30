"""How the ranks that share a table talk: all by all-to-all, and each exchange opens with a header.

W ranks, of which this one has N examples. The header gives sizes and names the call, so a rank that fails a
check or makes another call raises an error on every rank, where bare collectives would hang or misread.
"""

import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._core.checks import accumulator_dtype
from .._core.ids import checked_ids
from .._core.shards import held_rows, rows_per_rank

_FAILED = -1


class _Call(threading.local):
    code = 0  # of the method that is running
    has_spoken = False


_call = _Call()


@torch.compiler.disable
def call_together(method: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a sharded module's method, which must check its arguments before it exchanges anything."""
    ranks = Ranks(module.weight)
    name = f"{method.__name__} {module.weight.shape} {module.training} {torch.is_grad_enabled()}"
    _call.code, _call.has_spoken = zlib.crc32(name.encode()), False
    try:
        return method(module, *args, **kwargs)
    except (TypeError, ValueError, IndexError):
        if not _call.has_spoken:
            ranks.headers([(_FAILED, 0, 0, False)] * ranks.size)
        raise


def checked_on_host(ids: Tensor, limit: int, absent: int | None, name: str) -> Tensor:
    """`checked_ids`, but on a GPU too it raises. An assert there would leave the other ranks waiting."""
    return checked_ids(ids.cpu(), limit, absent, name).to(ids.device)


def _all_to_all(tensor: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], mesh: Any) -> Tensor:
        # A graph that held the process group would keep its threads alive past `destroy_process_group`.
        ctx.sent, ctx.received, ctx.mesh = sent, received, mesh
        return _all_to_all(tensor, sent, received, mesh.get_group())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, ctx.received, ctx.sent, ctx.mesh.get_group()), None, None, None


class Ranks:
    """The ranks that share `table`, for the length of one call."""

    def __init__(self, table: Any) -> None:
        self.mesh, self.rows, self.device, self.dtype = (
            table.device_mesh,
            table.shape[0],
            table.device,
            table.dtype,
        )
        self.group, self.size = self.mesh.get_group(), self.mesh.size()
        self.held, self.chunk = held_rows(self.rows, self.mesh), rows_per_rank(self.rows, self.size)

    def headers(self, to_each: Sequence[tuple[int, int, int, bool]]) -> list[list[int]]:
        _call.has_spoken, ones = True, [1] * self.size
        return _all_to_all(torch.tensor(to_each, device=self.device), ones, ones, self.group).tolist()

    def announce(
        self, counts: Sequence[int], width: int = 0, needs_grad: bool = False
    ) -> tuple[list[int], int, bool]:
        """The count that each rank has for this one, and the greatest of their `width` and `needs_grad`."""
        headers = self.headers([(_call.code, count, width, needs_grad) for count in counts])
        codes, received, widths, needs = zip(*headers)
        if _FAILED in codes:
            raise RuntimeError(f"rank {codes.index(_FAILED)} passed bad arguments: see its error")
        if len(set(codes)) > 1:
            raise RuntimeError(
                "every rank must call the same method of the same sharded module, in the same mode, but rank "
                f"{[code == codes[0] for code in codes].index(False)} and rank 0 differ"
            )
        return list(received), max(widths), any(needs)

    def fetch(self, ids: Tensor, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows at ascending `ids`. Each owner gives `look_up(positions in its shard)`. Differentiable."""
        starts = torch.arange(self.size + 1, device=self.device) * self.chunk
        wanted = torch.searchsorted(ids, starts).diff().tolist()
        owed, _, _ = self.announce(wanted)
        rows = look_up(_all_to_all(ids, wanted, owed, self.group) - self.held.start)
        return _AllToAll.apply(rows, owed, wanted, self.mesh)


class Pool:
    """All ranks' examples, for work on the whole table: they go to the rows, and the answers come back.

    `queries` is (sum of N, D), in one dtype whether or not a rank is under autocast.
    """

    def __init__(self, ranks: Ranks, query: Tensor) -> None:
        query = query.to(accumulator_dtype(ranks.dtype))
        self.ranks, self.mesh, self.own = ranks, ranks.mesh, [len(query)] * ranks.size
        self.counts, _, needs_grad = ranks.announce(self.own, needs_grad=query.requires_grad)
        if needs_grad and not query.requires_grad:  # This rank owes the others their gradients.
            query = query.detach().requires_grad_()
        self.queries = self.gather(query)

    def widest(self, width: int) -> int:
        """The greatest of the ranks' widths, such as their numbers of targets per example."""
        return self.ranks.announce(self.own, width)[1]

    def gather(self, tensor: Tensor) -> Tensor:
        """(N, X) from each rank to (sum of N, X). Differentiable."""
        return _AllToAll.apply(tensor.repeat(len(self.own), 1), self.own, self.counts, self.mesh)

    def gather_padded(self, tensor: Tensor, fill: int) -> Tensor:
        if not (width := self.widest(tensor.shape[1])):
            return tensor.new_empty(len(self.queries), 0)
        return self.gather(F.pad(tensor, (0, width - tensor.shape[1]), value=fill))

    def gather_ids(self, ids: Tensor) -> Tensor:
        """All ranks' `ids` as positions in this rank's shard, and -1 for those of other shards."""
        ids, held = self.gather_padded(ids, -1), self.ranks.held
        return torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, -1)

    def answers(self, tensor: Tensor) -> Tensor:
        """(sum of N, X) from each rank to (N, W, X) for this rank's examples. Differentiable."""
        received = _AllToAll.apply(tensor, self.counts, self.own, self.mesh)
        return received.view(len(self.own), self.own[0], tensor.shape[1]).transpose(0, 1)
