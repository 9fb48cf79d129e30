"""NCE, negative sampling and sampled softmax, which score the targets against K drawn classes."""

from typing import Any

import torch
from torch import Tensor

from .._build.backends import uses_kernels
from .._core.checks import FLOATS, accumulator_dtype, check_shape, check_tensor
from .._core.ids import checked_ids, masked, may_look, where_present
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward, without_autocast
from ..sampling.candidates import Candidates, used_ids
from . import conventions
from .conventions import IDS, as_rows, needed_gradients, reduce_losses, softplus
from .rows import aten_row_logits, lookup_rows, row_logits

NCE, SOFTMAX, NEGATIVE_SAMPLING = range(3)  # as in csrc/ops/sampled_loss.cpp


def nce_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Noise-contrastive estimation: `sum_targets softplus(-l) + sum_negatives softplus(l)`.

    `l = input . weight[class] + bias[class] - log_count` is the corrected logit.

    Args:
        input: (*, D).
        target: int64 (*), or (*, T) padded with `ignore_index` if `multi_target`.
        weight: (V, D).
        bias: (V,), (V, 1) or None.
        candidates: the negatives and their log counts, as from `sampler.candidates(target, K)`.
        remove_accidental_hits: drops negatives that equal one of the example's targets. It biases the model.
        sample_weight: (*), scales each example's loss.
        ignore_index: an example with no other target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.
    """
    options = multi_target, remove_accidental_hits, sample_weight, ignore_index, reduction, sparse
    return sampled_loss(NCE, input, target, weight, bias, candidates, *options)


def negative_sampling_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Word2vec's loss: `nce_loss` on the logits as they are. The candidates' log counts are not used."""
    options = multi_target, remove_accidental_hits, sample_weight, ignore_index, reduction, sparse
    return sampled_loss(NEGATIVE_SAMPLING, input, target, weight, bias, candidates, *options)


def sampled_softmax_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """`logsumexp(l over targets and negatives) - mean_targets l`. See `nce_loss` for `l` and the arguments."""
    options = multi_target, remove_accidental_hits, sample_weight, ignore_index, reduction, sparse
    return sampled_loss(SOFTMAX, input, target, weight, bias, candidates, *options)


def sampled_logits(
    input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None = None, *, sparse: bool = False
) -> Tensor:
    """`input . weight[ids] + bias[ids]` for losses of one's own: ids (K,) or (*, K) give (*, K).

    Half inputs give float32 logits.
    """
    conventions.check_table(input, weight, bias, sparse)
    _check_ids("ids", ids, input)
    if ids.dim() == 1 and may_look(ids) and input.numel() * ids.shape[0] < 2**20 and uses_kernels(ids):
        rows = as_rows(input)  # Too little work for a matrix product to pay for gathering its operand.
        logits = row_logits(rows, ids.expand(rows.shape[0], -1), weight, bias, False, sparse)
    elif ids.dim() == 1:
        logits = _shared_logits(
            as_rows(input), checked_ids(ids, weight.shape[0], None, "ids"), weight, bias, sparse
        )
    else:
        logits = row_logits(as_rows(input), as_rows(ids), weight, bias, False, sparse)
    return logits if input.dim() == 2 else logits.reshape(*input.shape[:-1], ids.shape[-1])


@without_autocast
def _shared_logits(input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, sparse: bool) -> Tensor:
    rows = lookup_rows(weight, ids, sparse)
    return torch.nn.functional.linear(
        input.to(rows.dtype), rows, None if bias is None else lookup_rows(bias, ids, sparse).flatten()
    )


def _check_ids(name: str, ids: Tensor, input: Tensor) -> None:
    check_tensor(name, ids, IDS, input)
    if ids.dim() != 1 and (ids.dim() != input.dim() or ids.shape[:-1] != input.shape[:-1]):
        expected = ", ".join([*map(str, input.shape[:-1]), "K"])
        raise ValueError(f"{name} must have shape (K,) or ({expected}), got {tuple(ids.shape)}")


def _check(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    multi_target: bool,
    sparse: bool,
) -> None:
    conventions.check_table(input, weight, bias, sparse)
    conventions.check_target(input, target, multi_target)
    if not isinstance(candidates, Candidates):
        raise TypeError(f"candidates must be a Candidates, got {type(candidates).__name__}")
    if not weight.shape[0]:
        raise ValueError(f"weight must have a row per class, got shape {tuple(weight.shape)}")
    negatives, negative_log_count, target_log_count, mask = candidates
    _check_ids("negatives", negatives, input)
    if negative_log_count is not None:
        check_tensor("negative_log_count", negative_log_count, FLOATS, input)
        check_shape("negative_log_count", negative_log_count, negatives.shape)
    if target_log_count is not None:
        check_tensor("target_log_count", target_log_count, FLOATS, input)
        check_shape("target_log_count", target_log_count, target.shape)
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,), input)
        check_shape("mask", mask, (*input.shape[:-1], negatives.shape[-1]))


def sampled_loss(
    objective: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    multi_target: bool,
    removes_hits: bool,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    sparse: bool,
    is_checked: bool = False,
) -> Tensor:
    """Checks and flattens the arguments for the operator. With `is_checked`, the input may be wider than the table."""
    if not is_checked:
        _check(input, target, weight, bias, candidates, multi_target, sparse)
    negatives, negative_log_count, target_log_count, mask = candidates
    if input.dim() != 2:
        if negatives.dim() > 1:
            negatives = as_rows(negatives)
            negative_log_count = None if negative_log_count is None else as_rows(negative_log_count)
        mask = None if mask is None else as_rows(mask)
        flatten = as_rows if multi_target else torch.flatten
        target, target_log_count = (
            flatten(target),
            None if target_log_count is None else flatten(target_log_count),
        )
    loss = _sampled_loss(
        as_rows(input),
        target,
        weight,
        bias,
        negatives,
        negative_log_count,
        target_log_count,
        mask,
        conventions.flat_sample_weight(input, sample_weight),
        ignore_index,
        conventions.reduction_code(reduction, ignore_index),
        objective,
        removes_hits,
        sparse,
    )
    return conventions.shaped_like_examples(loss, input)


def _corrected(logits: Tensor, log_count: Tensor | None) -> Tensor:
    if log_count is None:
        return logits
    return logits - log_count.masked_fill(log_count == -torch.inf, 0).to(logits.dtype)


def _candidate_logits(
    input: Tensor,
    target: Tensor,
    negatives: Tensor,
    negative_log_count: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    sparse: bool,
) -> tuple[Tensor, Tensor]:
    """The targets' logits (N, T), and the negatives' corrected ones (N, K).

    Each table is looked up once, since adding sparse gradients would repeat rows.
    """
    if negatives.dim() == 2:
        logits = aten_row_logits(input, torch.cat([target, negatives], 1), weight, bias, True, sparse)
        true, noise = logits.split([target.shape[1], negatives.shape[1]], 1)
        return true, _corrected(noise, negative_log_count)
    ids, sizes = torch.cat([target.flatten(), negatives]), [target.numel(), negatives.shape[0]]
    target_rows, negative_rows = lookup_rows.aten(weight, ids, sparse).split(sizes)
    input = input.to(accumulator_dtype(weight.dtype))
    if (is_target := where_present(target)) is not None:
        input = masked(input, is_target.any(1, keepdim=True))
    biases = input.new_zeros(ids.shape) if bias is None else lookup_rows.aten(bias, ids, sparse).flatten()
    target_bias, negative_bias = biases.split(sizes)
    true = (target_rows.view(*target.shape, weight.shape[1]) * input[:, None]).sum(2) + target_bias.view(
        target.shape
    )
    return true, torch.addmm(_corrected(negative_bias, negative_log_count), input, negative_rows.T)


def _log_sum_exp(logits: Tensor) -> Tensor:
    """Over dimension 1. Unlike `logsumexp`, it keeps the powers, which spares the backward pass two sweeps."""
    if not logits.shape[1]:
        return logits.logsumexp(1)
    peak = logits.detach().amax(1, keepdim=True).nan_to_num()
    return (logits - peak).exp_().sum(1).log() + peak[:, 0]


def _aten_sampled_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    negatives: Tensor,
    negative_log_count: Tensor | None,
    target_log_count: Tensor | None,
    mask: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    objective: int,
    removes_hits: bool,
    sparse: bool,
) -> Tensor:
    if objective == NEGATIVE_SAMPLING:
        negative_log_count = target_log_count = None
    if target.dim() == 1:
        target, target_log_count = (
            target[:, None],
            None if target_log_count is None else target_log_count[:, None],
        )
    target, negatives, kept = used_ids(target, negatives, mask, removes_hits, ignore_index, weight.shape[0])
    is_target = where_present(target) if target.shape[1] == 1 else target >= 0
    true, noise = _candidate_logits(input, target, negatives, negative_log_count, weight, bias, sparse)
    # Absent entries get a finite stand-in for -inf, which adds nothing and has no NaN derivative.
    lowest = torch.finfo(true.dtype).min / 4
    true, noise = masked(_corrected(true, target_log_count), is_target, lowest), masked(noise, kept, lowest)
    if objective != SOFTMAX:
        losses = masked(softplus(-true), is_target).sum(1) + softplus(noise).sum(1)
    elif is_target is None or true.shape[1] == 1:
        losses = softplus(_log_sum_exp(noise) - true[:, 0])  # This form keeps a tiny loss accurate.
    else:
        true_sum = true.logsumexp(1)
        spread = torch.where(is_target, true_sum[:, None] - true, 0).sum(1) / is_target.sum(1).clamp(min=1)
        losses = softplus(_log_sum_exp(noise) - true_sum) + spread
    return reduce_losses(losses, None if is_target is None else is_target.any(1), sample_weight, reduction)


def _fake_forward(
    input: Tensor, target: Tensor, weight: Tensor, bias: Any, negatives: Tensor, *args: Any
) -> Any:
    *_, reduction, _, _, needs_direction = args
    shared = negatives.shape[0] if negatives.dim() == 1 else 0
    width = (target.shape[1] if target.dim() == 2 else 1) + negatives.shape[-1] - shared
    outputs = conventions.fake_forward(input, weight, reduction, width, needs_direction)
    return *outputs, negatives.new_empty(shared), outputs[0].new_empty(input.shape[0], shared)


# `target` is (N,) or (N, T).
_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor weight, Tensor? bias, Tensor negatives, Tensor? negative_log_count,"
    " Tensor? target_log_count, Tensor? mask, Tensor? sample_weight, int ignore_index, int reduction,"
    " int objective, bool removes_hits"
)

_forward = Kernel(
    f"_sampled_forward({_ARGUMENTS}, bool needs_direction) -> ({', '.join(['Tensor'] * 7)})", _fake_forward
).op

_backward = Kernel(
    "_sampled_backward(Tensor grad, Tensor input, Tensor weight, Tensor shares, Tensor direction, Tensor rows,"
    " Tensor slopes, Tensor shared_ids, Tensor shared_slopes, bool needs_weight, int bias_dim, bool sparse)"
    " -> (Tensor, Tensor, Tensor)",
    fake=lambda grad, input, weight, shares, direction, *args: conventions.fake_backward(
        input, weight, direction, *args[-3:-1]
    ),
).op


class _SampledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.options = args[9:]
        loss, *saved = _forward(*args[:-1], ctx.needs_input_grad[0])
        ctx.save_for_backward(*args[:9], *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_sampled_loss.aten, (*saved[:9], *ctx.options[:-1], False), needs, [grad])
        bias_dim = saved[3].dim() if needs[3] else 0
        return needed_gradients(
            needs, _backward(grad, saved[0], saved[2], *saved[9:], needs[2], bias_dim, ctx.options[-1])
        )


_sampled_loss: Operator = Operator(
    f"sampled_loss({_ARGUMENTS}, bool sparse) -> Tensor",
    _SampledLoss,
    aten=_aten_sampled_loss,
    infer=lambda *args: _forward(*args[:-1], False)[0],
    constants=("negative_log_count", "target_log_count", "sample_weight"),
)
