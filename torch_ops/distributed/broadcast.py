"""Makes the ranks agree on what is no gradient: fixed state once, and streaming counts after each step."""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.fixed_state import FixedState
from ..sampling.streaming import StreamingCounts

_SHOWN = 1000  # characters of the shapes that an error shows; a checksum stands for the rest


def fixed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The trees, sampling tables and boundaries, which training never changes."""
    return {
        f"{prefix}.{name}".lstrip("."): module.fixed_state()[name]
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, FixedState)
        for name, _ in module.named_buffers(recurse=False)
    }


def _wire_device(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> torch.device:
    """That of the tensors. NCCL takes none from the CPU, and there the current GPU is the only clue."""
    for tensor in tensors:
        if not tensor.is_cpu and not tensor.is_meta:
            return tensor.device
    return torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")


def check_same_shapes(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    text = ", ".join(f"{tuple(each.shape)} {each.dtype}" for each in tensors).encode()
    message = zlib.crc32(text).to_bytes(4, "little") + text[:_SHOWN].ljust(_SHOWN)
    own = torch.tensor(list(message), dtype=torch.uint8, device=_wire_device(tensors, group))
    gathered = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(gathered, own, group)
    by_rank = [bytes(each.tolist()) for each in gathered]
    for rank, shapes in enumerate(by_rank):
        if shapes != by_rank[0]:
            raise ValueError(
                "tables, trees, samplers and boundaries must have the same shapes and dtypes on all ranks, got "
                f"{by_rank[0][4:].decode().strip()} on rank 0 and {shapes[4:].decode().strip()} on rank {rank}"
            )


def broadcast_(tensors: Sequence[Tensor], group: dist.ProcessGroup, source: int = 0) -> None:
    """One tensor at a time and in place, so that no table is held twice."""
    check_same_shapes(tensors, group)
    device = _wire_device(tensors, group)
    for tensor in map(Tensor.detach, tensors):
        data = tensor.to(device).contiguous()
        dist.broadcast(data, group=group, group_src=source)
        tensor.copy_(data)


def streaming_counts(model: nn.Module) -> list[StreamingCounts]:
    return [module for module in model.modules() if isinstance(module, StreamingCounts)]


def share_counts(counters: Sequence[StreamingCounts], group: dist.ProcessGroup) -> None:
    """Adds the other ranks' targets since the last call, so that all agree on which classes occur."""
    for counter in counters:
        ids = torch.cat([counter.steps.new_empty(0), *(counter.unshared or ())])
        counter.unshared = []
        longest = ids.new_tensor(len(ids))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group)
        if size := int(longest):
            by_rank = [ids.new_empty(size) for _ in range(group.size())]
            dist.all_gather(by_rank, nn.functional.pad(ids, (0, size - len(ids)), value=-1), group)
            by_rank[group.rank()].fill_(-1)
            others = torch.cat(by_rank)
            counter.add(others[others >= 0])
