"""The exact softmax over a table, in pieces that also serve one shard of it."""

import torch
from torch import Tensor

from . import logits as table_logits
from . import quantile_classes as quantiles
from .conventions import softplus
from .table_pass import widened


def exact_nll(logits: Tensor, is_target: Tensor, one_logit: Tensor, others: Tensor) -> Tensor:
    """The mean over the targets' `logits` (N, T), given one of them and the log-sum-exp of all other classes."""
    gaps = torch.where(is_target, one_logit[:, None] - logits, 0).sum(1) / is_target.sum(1).clamp(min=1)
    return torch.where(is_target.any(1), softplus((others - one_logit).clamp(min=-1e30)) + gaps, 0)


def all_logits(query: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return table_logits.all_logits(widened(query, weight, bias))


def quantile_classes(query: Tensor, weight: Tensor, bias: Tensor | None, points: Tensor) -> Tensor:
    return quantiles.quantile_classes(widened(query, weight, bias), points)
