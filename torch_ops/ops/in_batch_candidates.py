"""Joins a batch's N x T targets, and K extra draws if there are any, into its W = N * T + K negatives.

An example sees `others = counted targets * (1 - 1 / counted examples)` of the batch's targets on average, so a
class is expected `others * frequency` times among its negatives, plus its count among the extra draws.
Frequencies and counts are float32 logarithms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.ids import require
from .._core.private import is_transformed
from .._core.registration import Kernel
from .sampler import never_drawn


def _aten_in_batch_candidates(
    target: Tensor,
    frequency: Tensor,
    drawn: Tensor | None,
    drawn_frequency: Tensor | None,
    drawn_log_count: Tensor | None,
    extra_log_count: Tensor | None,
    shift: float,
    ignore_index: int,
    must_be_drawable: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    is_counted = target != ignore_index
    counted_examples = is_counted.any(1).sum(dtype=torch.float32).clamp(min=1)
    log_others = (is_counted.sum() * (1 - 1 / counted_examples)).log()
    log_count, is_drawable = frequency + log_others, frequency > -torch.inf
    is_negative = (is_counted & is_drawable).flatten()
    if extra_log_count is not None:
        log_count = torch.logaddexp(log_count, extra_log_count)
        is_drawable = is_drawable | (extra_log_count > -torch.inf)
    if must_be_drawable and not is_transformed():
        require(is_drawable, lambda: never_drawn(int(target[~is_drawable][0])))

    negatives, negative_log_count = target.masked_fill(~is_counted, 0).flatten(), log_count.flatten()
    if drawn is not None and drawn_frequency is not None and drawn_log_count is not None:
        lists = drawn.shape[:-1]
        drawn_log_count = torch.logaddexp(drawn_frequency + log_others, drawn_log_count)
        negatives = torch.cat([negatives.expand(*lists, -1), drawn], -1)
        negative_log_count = torch.cat([negative_log_count.expand(*lists, -1), drawn_log_count], -1)
        is_negative = F.pad(is_negative, (0, drawn.shape[-1]), value=True)
    own = torch.arange(target.numel(), device=target.device).view(target.shape)
    mask = is_negative.expand(target.shape[0], -1).scatter(1, own, False)
    return negatives, negative_log_count + shift, (log_count + shift).contiguous(), mask.contiguous()


def _fake_in_batch_candidates(
    target: Tensor, frequency: Tensor, drawn: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *lists, draws = (0,) if drawn is None else drawn.shape
    shape = (*lists, target.numel() + draws)
    mask = target.new_empty((target.shape[0], shape[-1]), dtype=torch.bool)
    return target.new_empty(shape), frequency.new_empty(shape), frequency.new_empty(target.shape), mask


# The negatives and their log counts, (W,), or (N, W) if `drawn` is (N, K); the targets' log counts; and the mask
# (N, W), which leaves out an example's own targets, the ignored ones and those of frequency 0.
in_batch_candidates = Kernel(
    "_in_batch_candidates(Tensor target, Tensor frequency, Tensor? drawn, Tensor? drawn_frequency,"
    " Tensor? drawn_log_count, Tensor? extra_log_count, float shift, int ignore_index, bool must_be_drawable)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_in_batch_candidates,
    aten=_aten_in_batch_candidates,
)
