"""Range checks on ids for the ATen versions. They survive `vmap` and tracing, and never wait for a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .native import Kernel


def require(holds: Tensor, error: Callable[[], Exception]) -> None:
    """Raises `error()` unless all of `holds`. On a GPU it is a device-side assert."""
    if holds.is_cuda:
        torch._assert_async(holds.all())
    elif not holds.all():
        raise error()


def _checked_ids(ids: Tensor, limit: int, absent: int | None, name: str) -> Tensor:
    if ids.is_cpu and ids.numel():
        least, greatest = (bound.item() for bound in ids.aminmax())
        if least >= 0 and greatest < limit and not (absent is not None and least <= absent <= greatest):
            return ids.clone(memory_format=torch.contiguous_format)
    valid = (ids >= 0) & (ids < limit)
    if absent is not None:
        is_absent = ids == absent
        valid, ids = valid | is_absent, ids.masked_fill(is_absent, -1)
    require(valid, lambda: IndexError(f"{name} must be in [0, {limit}), got {ids[~valid][0].item()}"))
    return ids.clone(memory_format=torch.contiguous_format)


def _map_checked_ids(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int | None]:
    return checked_ids(*args), dims[0]


# `ids`, with -1 for those that equal `absent`. IndexError if any other is outside [0, limit).
checked_ids: Kernel = Kernel(
    "_checked_ids(Tensor ids, SymInt limit, int? absent, str name) -> Tensor",
    fake=lambda ids, *_: ids.new_empty(ids.shape),
    aten=_checked_ids,
    vmap=_map_checked_ids,
)
