"""What all losses share: the checks on their arguments, sample weights and the reduction."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    FLOATS,
    check_choice,
    check_input_dtype,
    check_integer,
    check_shape,
    check_tensor,
)
from .._core.ids import masked

REDUCTIONS = ("none", "mean", "sum")
IDS = (torch.int64,)
_ANY_IDS = (torch.int64, torch.int32)


def check_table(input: Tensor, weight: Tensor, bias: Tensor | None, sparse: bool = False) -> None:
    check_tensor("input", input, FLOATS)
    check_tensor("weight", weight, FLOATS, input)
    check_input_dtype("input", input, weight)
    shape = weight.shape
    if len(shape) != 2:
        raise ValueError(f"weight must have shape (rows, features), got {tuple(shape)}")
    rows, features = shape
    if not input.ndim or input.shape[-1] != features:
        raise ValueError(f"input must have shape (*, {features}) to match weight, got {tuple(input.shape)}")
    if bias is not None:
        check_tensor("bias", bias, (weight.dtype,), input)
        check_shape("bias", bias, (rows,), (rows, 1))
    if sparse and not (weight.is_leaf and (bias is None or bias.is_leaf)):
        name = "bias" if weight.is_leaf else "weight"
        raise ValueError(f"with sparse=True, {name} must be a leaf tensor, got the result of an operation")


def checked_id_tensor(name: str, ids: Tensor, like: Tensor | None = None) -> Tensor:
    """Ids may be int32, and come back as int64."""
    check_tensor(name, ids, _ANY_IDS, like)
    return ids if ids.dtype == torch.int64 else ids.long()


def checked_target(input: Tensor, target: Tensor, multi_target: bool | None = False) -> Tensor:
    """`multi_target` is None where there is no such option."""
    target = checked_id_tensor("target", target, input)
    shape, examples = tuple(target.shape), tuple(input.shape)[:-1]
    if not multi_target and len(shape) == len(examples) and shape == examples:
        return target
    has_rows = len(shape) == len(examples) + 1 and shape[:-1] == examples
    if not multi_target:
        hint = ". For several targets per example, pass multi_target=True" if has_rows else ""
        raise ValueError(
            f"target must have shape {examples}, got {shape}{'' if multi_target is None else hint}"
        )
    if not has_rows:
        raise ValueError(
            f"with multi_target=True, target must have shape {_with(examples, 'T')}, got {shape}"
        )
    return target


def check_rows(name: str, rows: Tensor, examples: Sequence[int], width: int | None = None) -> None:
    """`rows` is (*, width), with leading dimensions that broadcast to `examples`."""
    shape = tuple(rows.shape)
    if shape and (width is None or shape[-1] == width):
        leading = shape[:-1]
        if not leading or (len(leading) == len(examples) and leading == examples):
            return
        missing = len(examples) - len(leading)
        if missing >= 0 and _fits(leading, examples[missing:]):
            if not missing or not _fits(leading, examples) or math.prod(leading) == 1:
                return
            # Such as a history (B, E) for examples (B, L) with B = L, which would go to the wrong examples.
            raise ValueError(
                f"{name} of shape {shape} could belong to the first or the last of the examples' dimensions "
                f"{tuple(examples)}. Give it a dimension of size 1 for each of the others."
            )
    expected = _with(examples, "any" if width is None else width)
    raise ValueError(f"{name} must have a shape that broadcasts to {expected}, got {shape}")


def _fits(sizes: Sequence[int], examples: Sequence[int]) -> bool:
    return all(size == 1 or size == wanted for size, wanted in zip(sizes, examples))


def _with(examples: Sequence[int], last: object) -> str:
    return f"({', '.join(map(str, (*examples, last)))})"


def checked_id_rows(name: str, ids: Tensor, input: Tensor) -> Tensor:
    """A row of ids for each example, or rows that broadcast to that, as int64."""
    ids = checked_id_tensor(name, ids, input)
    if ids.dim() != 1:
        check_rows(name, ids, tuple(input.shape)[:-1])
    return ids


def sharing_groups(input: Tensor, ids: Tensor) -> int:
    """How many equal runs of examples have one row of `ids` each, or 0 if the rows are not shared so."""
    if ids.dim() == 1:
        return 1
    if ids.shape[-2] != 1:
        return 0
    examples, sizes = list(input.shape[:-1]), [1] * (input.dim() - ids.dim()) + list(ids.shape[:-1])
    run = 1
    while sizes and sizes[-1] == 1:
        sizes.pop()
        run *= examples.pop()
    return math.prod(sizes) if run > 1 and sizes == examples else 0


def check_reduction(reduction: str, ignore_index: int) -> None:
    check_integer("ignore_index", ignore_index)
    check_choice("reduction", reduction, REDUCTIONS)


def check_options(input: Tensor, sample_weight: Tensor | None, ignore_index: int, reduction: str) -> None:
    check_reduction(reduction, ignore_index)
    if sample_weight is not None:
        check_tensor("sample_weight", sample_weight, FLOATS, input)
        check_shape("sample_weight", sample_weight, input.shape[:-1])


def as_rows(tensor: Tensor) -> Tensor:
    """(*, X) as (N, X)."""
    if tensor.dim() == 2:
        return tensor
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=50)  # The default of 20 is not exact in float64.


def reduce_losses(
    losses: Tensor, counted: Tensor | None, sample_weight: Tensor | None, reduction: str
) -> Tensor:
    """`losses`, `counted` and `sample_weight` have one shape. No `counted` means that all are."""
    if sample_weight is not None:
        losses = losses * masked(sample_weight.to(losses.dtype), counted)
    losses = masked(losses, counted)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (max(losses.numel(), 1) if counted is None else counted.sum().clamp(min=1))
