"""Gradient clipping by the total norm."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._core import shards
from .._core.checks import HALVES
from .._core.private import sparse_rows
from .gradients import gradient_rows


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales all gradients so that their joint norm is at most `max_norm`, and returns the norm before.

    As `torch.nn.utils.clip_grad_norm_`, but gradients may be sparse: repeated indices are summed before the
    norm is taken, and halves are summed in float32. With sharded parameters, every rank must call it.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, got {norm_type}")
    params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    clip = _clip_eagerly if torch.compiler.is_compiling() else _clip
    with torch.set_grad_enabled(False):
        return clip(params, max_norm, norm_type, error_if_nonfinite)


def _clip(params: list[Any], max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    scaled_in_place, replaced = [], []
    whole: list[Tensor] = []
    by_sharding: dict[Any, list[Tensor]] = {}
    for param in params:
        parts, is_dtensor = whole, shards.is_dtensor(param)
        if is_dtensor:  # A rank takes part in the reduction even if it has no gradient.
            parts = by_sharding.setdefault((param.device_mesh, param.placements), [])
            parts.append(param.to_local().new_zeros(()))
        if (grad := param.grad) is not None:
            in_place = not grad.is_sparse or _owns_its_values(grad)
            indices, values = gradient_rows(param, grad, is_dtensor)
            parts.append(values)
            if not grad.is_sparse:
                scaled_in_place.append(shards.local(grad))
            elif indices is not None and len(values) < grad._nnz() and not is_dtensor:
                # Shorter, and so not padded. Keeping the sums saves the optimizer from taking them again.
                replaced.append((grad, indices, values))
            elif in_place:
                scaled_in_place.append(grad._values())
            else:
                replaced.append((grad, grad._indices(), grad._values()))
    for (mesh, placements), parts in by_sharding.items():
        whole.append(_over_ranks(_norm(parts, norm_type), mesh, placements, norm_type))
    total = _norm(whole, norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is non-finite: {total.item()}")
    if total.is_cpu and total.item() + 1e-6 <= max_norm:
        return total
    scale = (max_norm / (total + 1e-6)).clamp_(max=1)
    for device, grads in _grouped(scaled_in_place, lambda grad: grad.device).items():
        torch._foreach_mul_(grads, scale.to(device))
    for grad, indices, values in replaced:
        values = (values * scale.to(values.device)).to(grad.dtype)
        grad.data = sparse_rows(indices, values, grad.shape)
    return total


_clip_eagerly = torch._disable_dynamo(_clip)


def _owns_its_values(grad: Tensor) -> bool:
    """Autograd gives the same memory to two embeddings whose outputs were added, and may expand one value."""
    values = grad._values()
    storage = values.untyped_storage()
    return values.is_contiguous() and torch._C._storage_Use_Count(storage._cdata) == 3  # These two, and grad.


def _grouped(tensors: list[Tensor], key: Any) -> dict[Any, list[Tensor]]:
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(key(tensor), []).append(tensor)
    return groups


def _norm(tensors: list[Tensor], norm_type: float) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.numel()]
    if not filled:
        return torch.zeros((), device=tensors[0].device if tensors else None)
    norms = []
    for (_, dtype), group in _grouped(filled, lambda tensor: (tensor.device, tensor.dtype)).items():
        each = torch._foreach_norm(group, norm_type, dtype=torch.float32 if dtype in HALVES else None)
        norms.append(torch.stack(each).to(filled[0].device))
    return vector_norm(torch.cat(norms), norm_type)


def _over_ranks(norm: Tensor, mesh: Any, placements: Any, norm_type: float) -> Tensor:
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            norms = norm.new_empty(mesh.size(dim), 1)
            torch.distributed.all_gather(list(norms), norm[None], group=mesh.get_group(dim))
            norm = vector_norm(norms, norm_type)
    return norm
