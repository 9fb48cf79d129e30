"""Range checks on ids for the ATen versions. They survive `vmap` and tracing, and never wait for a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .private import assert_on_device, is_transformed
from .registration import Kernel, is_traced


def may_look(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor's values, and without waiting for a device."""
    return tensor.is_cpu and not is_traced(tensor) and not is_transformed()


def require(holds: Tensor, error: Callable[[], Exception]) -> None:
    """Raises `error()` unless all of `holds`. On a GPU it is a device-side assert."""
    if holds.is_cuda:
        assert_on_device(holds.all())
    elif not holds.all():
        raise error()


def checked_ids(ids: Tensor, limit: int, absent: int | None, name: str) -> Tensor:
    """`ids`, with -1 for those that equal `absent`. IndexError if any other is outside [0, limit)."""
    if may_look(ids) and ids.numel():
        least, greatest = (bound.item() for bound in ids.aminmax())
        if greatest < limit and (
            least >= -1
            if absent == -1
            else least >= 0 and not least <= (-1 if absent is None else absent) <= greatest
        ):
            return ids
    return _check_each(ids, limit, absent, name)


def where_present(ids: Tensor) -> Tensor | None:
    """Which of the checked `ids` are not -1. None, which spares the masking, if all are known to be."""
    return None if may_look(ids) and (not ids.numel() or ids.min().item() >= 0) else ids >= 0


def masked(values: Tensor, present: Tensor | None, fill: float = 0) -> Tensor:
    return values if present is None else torch.where(present, values, fill)


def _validity(ids: Tensor, limit: int, absent: int | None) -> tuple[Tensor, Tensor]:
    valid = (ids >= 0) & (ids < limit)
    if absent is None:
        return ids, valid
    return ids.masked_fill(ids == absent, -1), valid | (ids == absent)


def _aten_check_each(ids: Tensor, limit: int, absent: int | None, name: str) -> Tensor:
    ids, valid = _validity(ids, limit, absent)
    require(valid, lambda: IndexError(f"{name} must be in [0, {limit}), got {ids[~valid][0].item()}"))
    return ids.clone(memory_format=torch.contiguous_format)


def _portable_check_each(ids: Tensor, limit: int, absent: int | None, name: str) -> Tensor:
    """ONNX has no asserts, but every runtime refuses to read past the end of a tensor."""
    ids, valid = _validity(ids, limit, absent)
    return ids + ids.new_zeros(1).index_select(0, (~valid).flatten().long()).view(ids.shape)


def _map_check_each(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int | None]:
    return _check_each(*args), dims[0]


_check_each: Kernel = Kernel(
    "_checked_ids(Tensor ids, SymInt limit, int? absent, str name) -> Tensor",
    fake=lambda ids, *_: ids.new_empty(ids.shape),
    aten=_aten_check_each,
    vmap=_map_check_each,
    portable=_portable_check_each,
)
