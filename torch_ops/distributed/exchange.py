"""How the ranks that share a table talk: all by all-to-all, and each exchange opens with a header.

W ranks, of which this one has N examples. The header gives sizes and names the call, so a rank that fails a
check or makes another call raises an error on every rank, where bare collectives would hang or misread.
"""

import functools
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DeviceMesh

from .._core.checks import accumulator_dtype

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
_FAILED = -1


class _Call(threading.local):
    code = 0  # of the method that is running
    has_spoken = False


_call = _Call()


def collective(method: MethodT) -> MethodT:
    """Marks a sharded module's method that checks its arguments, and only then exchanges anything."""

    @functools.wraps(method)
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = Ranks(module.weight)
        _call.code = zlib.crc32(f"{method.__name__} {module.weight.shape} {torch.is_grad_enabled()}".encode())
        _call.has_spoken = False
        try:
            return method(module, *args, **kwargs)
        except (TypeError, ValueError, IndexError):
            if not _call.has_spoken:
                ranks.headers([(_FAILED, 0, 0, False)] * ranks.size)
            raise

    return cast(MethodT, torch.compiler.disable(run))


def held_rows(rows: int, mesh: DeviceMesh) -> range:
    """This rank's rows under `Shard(0)`. The last ranks may have fewer, or none."""
    chunk, rank = -(-rows // mesh.size()), mesh.get_local_rank()
    return range(min(rank * chunk, rows), min((rank + 1) * chunk, rows))


def _all_to_all(tensor: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(tensor, sent, received, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.way_back), None, None, None


class Ranks:
    """The ranks that share `table`, for the length of one call."""

    def __init__(self, table: Any) -> None:
        mesh, self.rows, self.device = table.device_mesh, table.shape[0], table.device
        self.group, self.size, self.held = mesh.get_group(), mesh.size(), held_rows(self.rows, mesh)
        self.chunk = -(-self.rows // self.size)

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
        return _AllToAll.apply(rows, owed, wanted, self.group)


class Pool:
    """All ranks' examples, for work on the whole table: they go to the rows, and the answers come back.

    `queries` is (sum of N, D), in one dtype whether or not a rank is under autocast. `width` is the greatest
    of what the ranks gave, such as their numbers of targets per example.
    """

    def __init__(self, table: Tensor, query: Tensor, width: int = 0) -> None:
        self.ranks, query = Ranks(table), query.to(accumulator_dtype(table.dtype))
        self.group, self.own = self.ranks.group, [len(query)] * self.ranks.size
        self.counts, self.width, needs_grad = self.ranks.announce(self.own, width, query.requires_grad)
        if needs_grad and not query.requires_grad:  # This rank owes the others their gradients.
            query = query.detach().requires_grad_()
        self.queries = self.gather(query)

    def widen(self, width: int) -> int:
        """Agrees on another `width`."""
        _, self.width, _ = self.ranks.announce(self.own, width)
        return self.width

    def gather(self, tensor: Tensor) -> Tensor:
        """(N, X) from each rank to (sum of N, X). Differentiable."""
        return _AllToAll.apply(tensor.repeat(len(self.own), 1), self.own, self.counts, self.group)

    def gather_padded(self, tensor: Tensor, fill: int) -> Tensor:
        return self.gather(F.pad(tensor, (0, self.width - tensor.shape[1]), value=fill))

    def gather_ids(self, ids: Tensor) -> Tensor:
        """All ranks' `ids` as positions in this rank's shard, and -1 for those of other shards."""
        ids, held = self.gather_padded(ids, -1), self.ranks.held
        return torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, -1)

    def answers(self, tensor: Tensor) -> Tensor:
        """(sum of N, X) from each rank to (N, W, X) for this rank's examples. Differentiable."""
        received = _AllToAll.apply(tensor, self.counts, self.own, self.group)
        return received.view(len(self.own), self.own[0], tensor.shape[1]).transpose(0, 1)
