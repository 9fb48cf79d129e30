"""The exact softmax over a table, in pieces that also serve one shard of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.ids import may_look
from .._core.registration import Kernel, without_autocast
from .conventions import softplus
from .table_pass import block_size


def exact_nll(logits: Tensor, is_target: Tensor, one_logit: Tensor, others: Tensor) -> Tensor:
    """The mean over the targets' `logits` (N, T), given one of them and the log-sum-exp of all other classes."""
    gaps = torch.where(is_target, one_logit[:, None] - logits, 0).sum(1) / is_target.sum(1).clamp(min=1)
    return torch.where(is_target.any(1), softplus((others - one_logit).clamp(min=-1e30)) + gaps, 0)


@without_autocast
def _aten_all_logits(query: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = accumulator_dtype(weight.dtype)
    return F.linear(query.to(dtype), weight.to(dtype), bias)


_all_logits = Kernel(
    "_all_logits(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    fake=lambda input, weight, _: input.new_empty(
        input.shape[0], weight.shape[0], dtype=accumulator_dtype(weight.dtype)
    ),
    aten=_aten_all_logits,
)


def all_logits(query: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(N, V). `bias` is (V,) in the accumulator's dtype."""
    has_kernel = may_look(query) and not torch.is_grad_enabled()
    return (_all_logits if has_kernel else _aten_all_logits)(query, weight, bias)


def quantile_classes(query: Tensor, weight: Tensor, bias: Tensor | None, points: Tensor) -> Tensor:
    """The classes at which each example's cumulative probability passes `points`, (N, draws) in [0, 1)."""
    size, classes = max(block_size(query, weight.shape[0]), 16), []
    for rows, shares in zip(query.split(size), points.split(size)):
        totals = all_logits(rows, weight, bias).log_softmax(1).exp().cumsum(1, dtype=torch.float64)
        classes.append(torch.searchsorted(totals, shares * totals[:, -1:], right=True))
    return torch.cat(classes).clamp(max=weight.shape[0] - 1)
