"""Gradient clipping by the total norm."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._core import private, shards
from .._core.checks import HALVES, accumulator_dtype
from .._core.ids import may_look
from ..ops.summed_rows import gradient_rows, is_engines_own, summed_rows
from .sharing import unshare_gradient


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales all gradients so that their joint norm is at most `max_norm`, and returns the norm before.

    As `torch.nn.utils.clip_grad_norm_`, but gradients may be sparse. They stay so, and the norm is the one that
    they would have if they were dense. With sharded parameters, every rank must call it.

    Args:
        parameters: one or several. Those without a gradient are passed over.
        max_norm: the greatest norm to leave.
        norm_type: the order of the norm: positive, or `inf`.
        error_if_nonfinite: raises `RuntimeError`, and scales nothing, if the norm is infinite or NaN.

    Returns:
        A scalar tensor. It is float32 for half gradients.

    Example:
        >>> table = torch.nn.Embedding(9, 1, sparse=True)
        >>> table(torch.tensor([0, 0, 0, 5, 5, 5, 5])).sum().backward()
        >>> torch_ops.optim.clip_grad_norm_(table.parameters(), 1.0)
        tensor(5.)
        >>> table.weight.grad.to_dense()[[0, 5], 0]
        tensor([0.6000, 0.8000])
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
    dense, sparse = [], []
    whole: list[Tensor] = []
    by_sharding: dict[Any, list[Tensor]] = {}
    claims: dict[int, int] = {}
    for param in params:
        parts = whole
        if shards.is_dtensor(param):  # A rank takes part in the reduction even if it has no gradient.
            parts = by_sharding.setdefault((param.device_mesh, param.placements), [])
            parts.append(param.to_local().new_zeros(()))
        if len(params) > 1:
            unshare_gradient(param, claims)
        if (grad := param.grad) is not None and grad.is_sparse:
            sparse.append(_SparseGradient(grad, max_norm))
            parts.append(sparse[-1].sums)
        elif grad is not None:
            dense.append(shards.local(grad))
            parts.append(gradient_rows(param, grad)[1])
    for (mesh, placements), parts in by_sharding.items():
        whole.append(_over_ranks(_norm(parts, norm_type), mesh, placements, norm_type))
    total = _norm(whole, norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is non-finite: {total.item()}")

    if not may_look(total):
        scale = (max_norm / (total + 1e-6)).clamp_(max=1)
        for group in _grouped([*dense, *(each.values_to_scale() for each in sparse)]):
            private.multiply_each_(group, scale.to(group[0].device))
    elif not (factor := max_norm / (total.item() + 1e-6)) >= 1:
        private.multiply_each_([*dense, *(each.values_to_scale() for each in sparse)], factor)
    for each in sparse:
        each.store()
    return total


_clip_eagerly = private.outside_the_compiler(_clip)


class _SparseGradient:
    """A gradient and its sums by index. It keeps those, so that the optimizer need not take them again."""

    def __init__(self, grad: Tensor, max_norm: float) -> None:
        self.grad = grad
        self.indices, self.values = private.sparse_parts(grad)
        if grad.sparse_dim() == 1:
            summed = summed_rows(self.values, self.indices, grad.shape[0], grad.is_coalesced())
        else:
            summed = private.sparse_parts(grad.to(accumulator_dtype(grad.dtype), copy=True).coalesce())
        self.sums = summed[1] if summed else self.values
        may_overflow = grad.dtype is torch.float16 and max_norm > torch.finfo(torch.float16).max
        self.is_new = bool(summed) and not may_overflow
        if self.is_new:
            self.indices, self.values = summed

    def values_to_scale(self) -> Tensor:
        """Values that PyTorch made may be expanded, or be the memory of a tensor that is not being clipped."""
        if not (self.is_new or is_engines_own(self.values)):
            self.values, self.is_new = self.values.clone(), True
        return self.values

    def store(self) -> None:
        if self.is_new:
            self.grad.data = private.sparse_rows(
                self.indices, self.values.to(self.grad.dtype), self.grad.shape
            )


def _grouped(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return groups.values()


def _norm(tensors: list[Tensor], norm_type: float) -> Tensor:
    filled = [tensor for tensor in tensors if tensor.numel()]
    if not filled:
        return torch.zeros((), device=tensors[0].device if tensors else None)
    if (
        norm_type == 2
        and all(each.is_cpu and each.dtype is torch.float32 for each in filled)
        and may_look(filled[0])
    ):
        # PyTorch's norm runs on one thread of a CPU, and its dot product on all of them.
        squares = sum(flat.dot(flat).item() for flat in map(Tensor.flatten, filled))
        return torch.scalar_tensor(squares**0.5, dtype=torch.float32, device="cpu")
    norms = []
    for group in _grouped(filled):
        each = private.norm_of_each(group, norm_type, torch.float32 if group[0].dtype in HALVES else None)
        norms.append(torch.stack(list(each)).to(filled[0].device))
    return vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms), norm_type)


def _over_ranks(norm: Tensor, mesh: Any, placements: Any, norm_type: float) -> Tensor:
    for dim, placement in enumerate(placements):
        if not placement.is_replicate():
            norms = norm.new_empty(mesh.size(dim), 1)
            torch.distributed.all_gather(list(norms), norm[None], group=mesh.get_group(dim))
            norm = vector_norm(norms, norm_type)
    return norm
