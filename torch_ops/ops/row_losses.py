"""What the operators of the losses on the row engine share. `csrc/ops/losses.h` is the kernels' side of it.

Such an operator's arguments begin with input, target, weight and bias. Its forward kernel gives the loss, and
then `rows` and `reals`, which only its backward kernel reads.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.registration import Kernel
from .rows import fake_table_gradient


def fake_forward(
    input: Tensor, weight: Tensor, reduction: str, width: int, needs_grad_input: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each example uses up to `width` rows."""
    examples, features = math.prod(input.shape[:-1]), input.shape[-1] if needs_grad_input else 0
    loss = input.new_empty(
        input.shape[:-1] if reduction == "none" else (), dtype=accumulator_dtype(weight.dtype)
    )
    return (
        loss,
        loss.new_empty(examples, width, dtype=torch.int64),
        loss.new_empty(features + width + 2, examples),
    )


def _fake_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    rows: Tensor,
    reals: Tensor,
    needs_weight: bool,
    bias_dim: int,
    *_: Any,
) -> tuple[Tensor, ...]:
    grad_input = input.new_empty(*input.shape[:-1], reals.shape[0] - rows.shape[1] - 2)
    features = weight.shape[1] if needs_weight else 0
    return grad_input, *fake_table_gradient(input, weight.shape[0], features, weight.dtype, bias_dim)


def backward_kernel(name: str, own_arguments: str) -> Callable[..., tuple[Tensor | None, ...]]:
    """Declares a loss's backward kernel. Returns a function that gives what `Function.backward` must."""
    kernel = Kernel(
        f"{name}(Tensor grad, Tensor input, Tensor weight, Tensor rows, Tensor reals, bool needs_weight,"
        f" int bias_dim, bool sparse, {own_arguments}) -> (Tensor, Tensor, Tensor)",
        _fake_backward,
    ).op

    def gradients(
        needs: tuple[bool, ...], grad: Tensor, call: Any, rows: Tensor, reals: Tensor, *own: Any
    ) -> tuple[Tensor | None, ...]:
        needs_input, _, needs_weight, needs_bias, *others = needs
        bias_dim = call.bias.dim() if needs_bias else 0
        grad_input, grad_weight, grad_bias = kernel(
            grad, call.input, call.weight, rows, reals, needs_weight, bias_dim, call.sparse, *own
        )
        return (
            grad_input if needs_input else None,
            None,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *(None,) * len(others),
        )

    return gradients
