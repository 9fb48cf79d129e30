"""Exact passes over all V classes that never hold N x V values: top-k, and the softmax's normaliser."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype, check_integer, check_tensor
from .._core.ids import checked_ids
from .._core.private import is_transformed
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward, without_autocast
from .conventions import IDS, as_rows, check_table


def topk_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, k: int, *, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The k largest of `input . weight[class] + bias[class]` and their classes: (*, k) each, best first.

    `exclude` is (E,) or (*, E), padded with -1. When fewer than k classes remain, the rest are class -1 at
    -inf. Ties break in any order. The logits have no gradient, and are float32 for half inputs.
    """
    check_table(input, weight, bias)
    exclude = checked_exclude(input, k, exclude)
    shifts = None if bias is None else bias.detach().flatten()
    logits, classes, _ = scan_logits(
        as_rows(input.detach()), weight.detach(), shifts, k, exclude, None, False
    )
    return logits.view(*input.shape[:-1], k), classes.view(*input.shape[:-1], k)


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


def block_size(like: Tensor, across: int) -> int:
    """How many rows of `across` values to work on at once: about a cache on a CPU, and more on a GPU."""
    return max((2**20 if like.is_cpu else 2**25) // max(across, 1), 1)


def _ceilings(block: Tensor, ids: Tensor, first: int, fill: float) -> tuple[Tensor, Tensor]:
    columns = (ids - first).expand(block.shape[0], -1)
    is_inside = (columns >= 0) & (columns < block.shape[1])
    return columns.clamp(0, block.shape[1] - 1), torch.where(is_inside, block.new_full((), fill), torch.inf)


def without_classes(logits: Tensor, ids: Tensor | None, first: int = 0, fill: float = -torch.inf) -> Tensor:
    """`logits` of the classes from `first` on, lowered to `fill` at `ids` (1 or N, E) that lie among them."""
    if ids is None or not logits.shape[1]:
        return logits
    return logits.scatter_reduce(1, *_ceilings(logits, ids, first, fill), "amin")


def best_of(values: Tensor, classes: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """The k best of each row. Missing ones are class -1 at -inf, and a row with a NaN is all -1 at NaN."""
    values, columns = values.topk(min(k, values.shape[1]))
    classes = columns if classes is None else classes.gather(1, columns)
    padding = (0, k - values.shape[1])
    values, classes = F.pad(values, padding, value=-torch.inf), F.pad(classes, padding)
    values = torch.where(values[:, :1].isnan(), torch.nan, values)
    return values, torch.where(values > -torch.inf, classes, -1)


def _logit_blocks(input: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The first class of each block, its rows, and its logits."""
    size = max(min(block_size(input, len(input)), block_size(input, weight.shape[1])), 64)
    for first in range(0, max(len(weight), 1), size):
        rows = weight[first : first + size].to(input.dtype)
        yield (
            first,
            rows,
            F.linear(input, rows, None if bias is None else bias[first : first + size].to(input.dtype)),
        )


def _aten_scan_logits(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: int,
    exclude: Tensor | None,
    skipped: Tensor | None,
    needs_log_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    input = input.to(accumulator_dtype(weight.dtype))
    exclude = None if exclude is None else checked_ids(exclude, len(weight), -1, "exclude")
    values, classes = best_of(input[:, :0], None, k)
    block_sums = []
    for first, _, logits in _logit_blocks(input, weight, bias):
        if skipped is not None:  # The stand-in for -inf is finite, so that derivatives are never NaN.
            logits = without_classes(logits, skipped[:, None], first, torch.finfo(logits.dtype).min / 4)
        if needs_log_sums:
            block_sums.append(logits.logsumexp(1))
        if k:
            more_values, columns = without_classes(logits, exclude, first).topk(
                min(k, logits.shape[1]), sorted=False
            )
            values, classes = best_of(
                torch.cat([values, more_values], 1), torch.cat([classes, columns + first], 1), k
            )
    return values, classes, torch.stack(block_sums).logsumexp(0) if needs_log_sums else input.new_empty(0)


def fake_top(input: Tensor, weight: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (input.shape[0], k)
    return input.new_empty(shape, dtype=accumulator_dtype(weight.dtype)), input.new_empty(
        shape, dtype=torch.int64
    )


def _fake_scan_logits(input: Tensor, weight: Tensor, bias: Any, k: int, *options: Any) -> tuple[Tensor, ...]:
    values, classes = fake_top(input, weight, k)
    return values, classes, values.new_empty(input.shape[0] if options[-1] else 0)


# The best logits, their classes, and if asked the log-sum-exp of all logits but that of class skipped[n].
scan_logits = Kernel(
    "_scan_logits(Tensor input, Tensor weight, Tensor? bias, SymInt k, Tensor? exclude, Tensor? skipped,"
    " bool needs_log_sums) -> (Tensor, Tensor, Tensor)",
    fake=_fake_scan_logits,
    aten=_aten_scan_logits,
)


def _aten_log_sum_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skipped: Tensor,
    log_sums: Tensor,
    needs_table: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x, rows_needed = input.to(grad.dtype), len(weight) if needs_table else 0
    log_sums = log_sums.clamp(min=torch.finfo(grad.dtype).min)[:, None]
    grad, grad_input = grad[:, None], x.new_zeros(x.shape)
    scaled, grad_weight, grad_bias = (
        x * grad,
        x.new_empty(rows_needed, x.shape[1]),
        x.new_empty(rows_needed, 1),
    )
    for first, rows, logits in _logit_blocks(x, weight, bias):
        shares = logits.sub_(log_sums).exp_()
        shares.scatter_reduce_(1, *_ceilings(shares, skipped[:, None], first, 0), "amin")
        grad_input.addmm_(shares, rows)
        if needs_table:
            torch.mm(shares.T, scaled, out=grad_weight[first : first + len(rows)])
            torch.mm(shares.T, grad, out=grad_bias[first : first + len(rows)])
    return (grad_input * grad).to(input.dtype), grad_weight.to(weight.dtype), grad_bias.flatten()


_log_sum_backward = Kernel(
    "_log_sum_backward(Tensor grad, Tensor input, Tensor weight, Tensor? bias, Tensor skipped, Tensor log_sums,"
    " bool needs_table) -> (Tensor, Tensor, Tensor)",
    fake=lambda grad, input, weight, *args: (
        input.new_empty(input.shape),
        weight.new_empty(weight.shape[0] if args[-1] else 0, weight.shape[1]),
        grad.new_empty(weight.shape[0] if args[-1] else 0),
    ),
    aten=_aten_log_sum_backward,
)


def _scanned_log_sum(input: Tensor, weight: Tensor, bias: Tensor | None, skipped: Tensor) -> Tensor:
    return scan_logits(input, weight, bias, 0, None, skipped, True)[2]


def _differentiable_log_sum(input: Tensor, weight: Tensor, bias: Tensor | None, skipped: Tensor) -> Tensor:
    return _aten_scan_logits(input, weight, bias, 0, None, skipped, True)[2]


class _LogSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        log_sums = _scanned_log_sum(*args)
        ctx.save_for_backward(*args, log_sums)
        return log_sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(without_autocast(_differentiable_log_sum), saved[:4], needs, [grad])
        gradients = _log_sum_backward(grad, *saved, needs[1] or needs[2])
        return *(gradient if needed else None for gradient, needed in zip(gradients, needs)), None


# (N,): the log-sum-exp of the logits of all classes but skipped[n]. Leaving the target out keeps a tiny loss
# accurate. `bias` is (V,) in the accumulator's dtype. Autograd would save every block, so ATen uses the
# Function too, which makes the blocks again in the backward pass.
log_sum_of_others = Operator(
    "log_sum_of_others(Tensor input, Tensor weight, Tensor? bias, Tensor skipped) -> Tensor",
    _LogSum,
    aten=lambda *args: _differentiable_log_sum(*args) if is_transformed() else _LogSum.apply(*args),
    infer=_scanned_log_sum,
)
