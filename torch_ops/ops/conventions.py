"""What all losses share: the checks on their arguments, sample weights and the reduction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    FLOATS,
    accumulator_dtype,
    check_choice,
    check_input_dtype,
    check_integer,
    check_shape,
    check_tensor,
)
from .._core.ids import masked
from .rows import fake_table_gradient

REDUCTIONS = ("none", "mean", "sum")  # Operators take the position.
NONE, MEAN = 0, 1
IDS = (torch.int64,)


def check_table(input: Tensor, weight: Tensor, bias: Tensor | None, sparse: bool = False) -> None:
    check_tensor("input", input, FLOATS)
    check_tensor("weight", weight, FLOATS, input)
    check_input_dtype("input", input, weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape (rows, features), got {tuple(weight.shape)}")
    rows, features = weight.shape
    if not input.dim() or input.shape[-1] != features:
        raise ValueError(f"input must have shape (*, {features}) to match weight, got {tuple(input.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (weight.dtype,), input)
        check_shape("bias", bias, (rows,), (rows, 1))
    if sparse and not (weight.is_leaf and (bias is None or bias.is_leaf)):
        name = "bias" if weight.is_leaf else "weight"
        raise ValueError(f"with sparse=True, {name} must be a leaf tensor, got the result of an operation")


def check_target(input: Tensor, target: Tensor, multi_target: bool = False) -> None:
    check_tensor("target", target, IDS, input)
    if not multi_target:
        check_shape("target", target, input.shape[:-1])
    elif target.dim() != input.dim() or target.shape[:-1] != input.shape[:-1]:
        expected = ", ".join([*map(str, input.shape[:-1]), "T"])
        raise ValueError(
            f"with multi_target=True, target must have shape ({expected}), got {tuple(target.shape)}"
        )


def reduction_code(reduction: str, ignore_index: int) -> int:
    check_integer("ignore_index", ignore_index)
    check_choice("reduction", reduction, REDUCTIONS)
    return REDUCTIONS.index(reduction)


def flat_sample_weight(input: Tensor, sample_weight: Tensor | None) -> Tensor | None:
    if sample_weight is None:
        return None
    check_tensor("sample_weight", sample_weight, FLOATS, input)
    check_shape("sample_weight", sample_weight, input.shape[:-1])
    return sample_weight.flatten()


def as_rows(tensor: Tensor) -> Tensor:
    """(*, X) as (N, X)."""
    return tensor if tensor.dim() == 2 else tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def shaped_like_examples(loss: Tensor, input: Tensor) -> Tensor:
    return loss.reshape(input.shape[:-1]) if loss.dim() and input.dim() != 2 else loss


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=50)  # The default of 20 is not exact in float64.


def reduce_losses(
    losses: Tensor, counted: Tensor | None, sample_weight: Tensor | None, reduction: int
) -> Tensor:
    """`losses`, `counted` and `sample_weight` are (N,). No `counted` means that all are."""
    if sample_weight is not None:
        losses = losses * masked(sample_weight.to(losses.dtype), counted)
    losses = masked(losses, counted)
    if reduction == NONE:
        return losses
    if reduction != MEAN:
        return losses.sum()
    return losses.sum() / (max(losses.shape[0], 1) if counted is None else counted.sum().clamp(min=1))


def fake_forward(
    input: Tensor, weight: Tensor, reduction: int, width: int, needs_direction: bool
) -> tuple[Tensor, ...]:
    """The loss, and then the shares, direction, rows and slopes of `csrc/common/losses.h`."""
    examples, features = input.shape
    real = input.new_empty((), dtype=accumulator_dtype(weight.dtype))
    return (
        real.new_empty((examples,) if reduction == NONE else ()),
        real.new_empty(examples),
        real.new_empty(examples, features if needs_direction else 0),
        real.new_empty(examples, width, dtype=torch.int64),
        real.new_empty(examples, width),
    )


def fake_backward(input: Tensor, weight: Tensor, direction: Tensor, needs_weight: bool, bias_dim: int) -> Any:
    features = weight.shape[1] if needs_weight else 0
    return input.new_empty(direction.shape), *fake_table_gradient(
        input, weight.shape[0], features, weight.dtype, bias_dim
    )


def needed_gradients(
    needs: tuple[bool, ...], gradients: tuple[Tensor, Tensor, Tensor]
) -> tuple[Tensor | None, ...]:
    """For a loss whose arguments begin with input, target, weight and bias."""
    grad_input, grad_weight, grad_bias = gradients
    first = (
        grad_input if needs[0] else None,
        None,
        grad_weight if needs[2] else None,
        grad_bias if needs[3] else None,
    )
    return first + (None,) * (len(needs) - 4)
