"""The sampled losses in plain ATen: the twins of the functors in `csrc/common/objectives.h`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.ids import masked
from .conventions import softplus


class CandidateLogits(NamedTuple):
    targets: Tensor  # (*, T)
    is_target: Tensor | None  # (*, T), false for padding; None if there is none
    negatives: Tensor  # (*, K), and -inf for one that is dropped
    negative_log_count: Tensor | None  # broadcasts to (*, K)


def _nce(logits: CandidateLogits, calibration: float) -> Tensor:
    return masked(softplus(-logits.targets), logits.is_target).sum(-1) + softplus(logits.negatives).sum(-1)


def _sigmoid(logits: CandidateLogits, calibration: float) -> Tensor:
    terms = softplus(logits.negatives)
    if logits.negative_log_count is not None:
        log_count = torch.where(logits.negatives == -torch.inf, 0, logits.negative_log_count)
        terms = terms / (1 - calibration + calibration * log_count.exp())
    return masked(softplus(-logits.targets), logits.is_target).sum(-1) + terms.sum(-1)


def _softmax(logits: CandidateLogits, calibration: float) -> Tensor:
    negatives = logits.negatives
    if not negatives.shape[-1]:
        negatives = torch.nn.functional.pad(negatives, (0, 1), value=-torch.inf)
    # Unlike `logsumexp`, this keeps the powers for the backward pass, and has derivatives if all are 0.
    peak = negatives.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(negatives.dtype).min)
    total = (negatives - peak).exp_().sum(-1, keepdim=True)
    losses = softplus((peak - logits.targets) + total.masked_fill(total == 0, 1).log())
    if logits.is_target is None:
        return losses.mean(-1)
    return masked(losses, logits.is_target).sum(-1) / logits.is_target.sum(-1).clamp(min=1)


class Objective(NamedTuple):
    losses: Callable[[CandidateLogits, float], Tensor]  # of each example, given the calibration
    subtracts_log_counts: bool  # from the logits, before `losses` gets them
    scores_labels: bool = False  # Then a target is no negative, and an example without targets counts.


OBJECTIVES = {
    "nce": Objective(_nce, subtracts_log_counts=True),
    "negative_sampling": Objective(_nce, subtracts_log_counts=False),
    "sigmoid": Objective(_sigmoid, subtracts_log_counts=False, scores_labels=True),
    "softmax": Objective(_softmax, subtracts_log_counts=True),
}
