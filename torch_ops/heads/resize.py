"""Changes a head's number of classes, and keeps its distribution over those that stay."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.resizing import replace_rows
from .linear import LinearHead
from .table import LocalTable


@torch.no_grad()
def resize_table(head: LinearHead, num_classes: int, change_sampler: Callable[[], None]) -> None:
    """New classes start around the mean of the old ones' logits, at the sampler's odds.

    By Jensen's inequality that mean lies below the normaliser for every input, so they cannot take over,
    however far training has moved all logits from zero.
    """
    table = head._table()
    classes = table.held_ids(num_classes)
    weight = table.held_after_resize(table.weight, num_classes)
    bias = None if table.bias is None else table.held_after_resize(table.bias, num_classes).flatten()
    # A tie may have given the weight more or fewer rows than the head has classes.
    known = classes[: len(weight)][classes[: len(weight)] < head.num_classes]
    was_trained, old_log_q = _padded(_is_inside(head, known), classes), _padded(head._log_q(known), classes)

    change_sampler()
    head.num_classes = int(num_classes)
    dtype = accumulator_dtype(weight.dtype)
    new_rows = weight.new_empty(len(classes) - len(weight), weight.shape[1])
    head._fill_rows(new_rows)
    new_rows += _mean(table, weight.to(dtype), was_trained[: len(weight)])
    _replace(table, table.weight, torch.cat([weight, new_rows]), num_classes)
    if bias is None or table.bias is None:
        return

    bias, start = _padded(bias.to(dtype), classes), head._starting_bias(classes)
    if head._has_prior:
        bias = bias + (old_log_q - head._log_q(classes))
    is_inside = _is_inside(head, classes)
    offset = _mean(table, (bias - start)[:, None], was_trained & is_inside & bias.isfinite())
    bias = torch.where(was_trained, bias, start + offset)
    _replace(table, table.bias, bias.to(table.bias.dtype), num_classes)


def _is_inside(head: LinearHead, classes: Tensor) -> Tensor:
    outside = head._outside()
    return torch.ones_like(classes, dtype=torch.bool) if outside is None else ~outside[classes]


def _padded(values: Tensor, classes: Tensor) -> Tensor:
    return F.pad(values, (0, len(classes) - len(values)))


def _mean(table: LocalTable, rows: Tensor, is_chosen: Tensor) -> Tensor:
    """Over the chosen rows of all processes. Zero if there are none."""
    return table.total(rows[is_chosen].sum(0)) / table.total(is_chosen.sum()).clamp(min=1)


def _replace(table: LocalTable, parameter: Tensor, part: Tensor, rows: int) -> None:
    replace_rows(parameter, table.spread(part, rows))
