"""The older entry points to the passes over a table."""

from typing import Any

from torch import Tensor

from .._core.checks import accumulator_dtype, check_integer, check_tensor
from .conventions import IDS, as_rows
from .logits import Logits, block_size, without_classes
from .table_sums import table_sums
from .topk_logits import best_of, fake_top, top_classes, topk_logits

__all__ = ["best_of", "block_size", "fake_top", "topk_logits", "without_classes"]


def checked_exclude(input: Tensor, k: int, exclude: Tensor | None) -> Tensor | None:
    """`exclude` as (1, E) or (N, E)."""
    check_integer("k", k, 0)
    if exclude is None:
        return None
    check_tensor("exclude", exclude, IDS, input)
    if exclude.dim() != 1 and (exclude.dim() != input.dim() or exclude.shape[:-1] != input.shape[:-1]):
        expected = ", ".join([*map(str, input.shape[:-1]), "E"])
        raise ValueError(f"exclude must have shape (E,) or ({expected}), got {tuple(exclude.shape)}")
    return as_rows(exclude)


def widened(input: Tensor, weight: Tensor, bias: Tensor | None, exclude: Tensor | None = None) -> Logits:
    return Logits.of(input, weight, bias, exclude=exclude)._replace(operands=accumulator_dtype(weight.dtype))


def scan_logits(input: Tensor, weight: Tensor, bias: Any, k: int, exclude: Any, _: None, sums: bool) -> Any:
    return top_classes(widened(input, weight, bias, exclude), k, sums)


def log_sum_of_others(input: Tensor, weight: Tensor, bias: Tensor | None, skipped: Tensor) -> Tensor:
    return table_sums(widened(input, weight, bias), skipped[:, None]).log_sum
