"""Makes the ranks agree, once, on what does not travel at every step."""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.fixed_state import FixedState

_SHOWN = 1000  # characters of the shapes that an error shows; a checksum stands for the rest


def fixed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The trees, sampling tables and boundaries, which training never changes."""
    return {
        f"{prefix}.{name}".lstrip("."): module.fixed_state()[name]
        for prefix, module in model.named_modules()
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
