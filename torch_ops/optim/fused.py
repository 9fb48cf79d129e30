"""Steps that PyTorch's own code takes fastest. Its fused code steps many dense parameters in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._build.backends import uses_kernels
from .._core import private
from .._core.checks import HALVES
from ..ops.update_rows import Options, State


def suits_sparse_addition(rule: str, options: Options, weight: Tensor, grad: Tensor) -> bool:
    """Plain SGD is linear, so repeated rows need not be summed first, which on ATen would double its time."""
    return (
        rule == "sgd"
        and not options.weight_decay
        and options.lr_tensor is None
        and grad.is_sparse
        and grad.sparse_dim() == 1
        and grad.dtype is weight.dtype
        and weight.dtype not in HALVES
        and weight.is_cpu  # A GPU would add them in any order.
        and not uses_kernels(weight)
    )


def add_sparse(options: Options, weight: Tensor, grad: Tensor) -> None:
    weight.add_(grad, alpha=-options.lr)


def suits_fused_code(rule: str, weight: Tensor, grad: Tensor) -> bool:
    """That code keeps no remainder for a half, and pays no regard to strides."""
    return (
        rule != "rowwise_adagrad"
        and weight.dtype not in HALVES
        and grad.dtype is weight.dtype
        and weight.is_contiguous()
        and grad.is_contiguous()
        and (weight.is_cpu or weight.is_cuda)
    )


def fused_step(
    rule: str, options: Options, weights: Sequence[Tensor], grads: Sequence[Tensor], states: Sequence[State]
) -> None:
    """All weights have one dtype and device. For AdamW, their `row_step` must be zero."""
    means, squares, _, steps, _ = zip(*states)
    shared: dict[str, Any] = dict(lr=options.lr, weight_decay=options.weight_decay)
    if options.lr_tensor is not None:
        shared["lr"] = options.lr_tensor.float() if weights[0].is_cuda else options.lr_tensor
    if rule == "adamw":
        shared |= dict(beta1=options.beta1, beta2=options.beta2)
        private.fused_adamw_(weights, grads, means, squares, steps, eps=options.eps, **shared)
    elif rule == "adagrad":
        private.fused_adagrad_(weights, grads, squares, eps=options.eps, **shared)
    else:
        private.fused_sgd_(
            weights, grads, means if rule == "momentum" else (), momentum=options.beta1, **shared
        )
    torch.autograd.graph.increment_version(weights)  # The fused code does not tell autograd of its writes.
