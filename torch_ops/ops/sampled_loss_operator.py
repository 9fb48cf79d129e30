"""The one operator behind the functions of `sampled_loss.py` and the sampled heads."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.ids import masked
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from ..sampling.candidates import Candidates, CompactWithoutPadding, UsedIds, used_ids
from . import conventions, row_losses
from .conventions import as_rows, sharing_groups
from .kept_negatives import kept_negatives
from .objectives import OBJECTIVES, CandidateLogits
from .rows import aten_lookup_rows, aten_row_logits
from .sampled_logits import shared_logits, shared_operands


def checked_sampled_loss(
    objective: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    exclude: Tensor | None = None,
    remove_accidental_hits: bool = False,
    calibration: float = 1.0,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """One of `OBJECTIVES` on arguments that have been checked. The input may be wider than the table."""
    if type(candidates) is CompactWithoutPadding and ignore_index >= 0:
        raise ValueError(
            f"ignore_index={ignore_index} must be given to `compact` too, which has renumbered the classes"
        )
    negatives, negative_log_count, target_log_count, mask = candidates
    multi_target, scores_labels = target.dim() == input.dim(), OBJECTIVES[objective].scores_labels
    removes_hits = bool(remove_accidental_hits) or scores_labels
    if removes_hits or exclude is not None:
        classes = weight.shape[0]
        mask = kept_negatives(
            target, negatives, mask, exclude, classes, ignore_index, multi_target, removes_hits
        )
    counts_unlabelled = scores_labels and multi_target
    operands = shared_operands(input, weight, negatives.shape[-1])
    if scores_labels and operands == torch.float16:
        operands = torch.float32  # A rare negative's weight can be beyond float16's range.
    tensors = (
        input,
        target,
        weight,
        bias,
        negatives,
        negative_log_count,
        target_log_count,
        mask,
        sample_weight,
    )
    return _sampled_loss(
        *tensors, ignore_index, reduction, objective, float(calibration), counts_unlabelled, operands, sparse
    )


class _Call(NamedTuple):
    """The operator's arguments."""

    input: Tensor  # (*, D)
    target: Tensor  # (*) or (*, T)
    weight: Tensor
    bias: Tensor | None
    negatives: Tensor
    negative_log_count: Tensor | None
    target_log_count: Tensor | None
    mask: Tensor | None
    sample_weight: Tensor | None
    ignore_index: int
    reduction: str
    objective: str
    calibration: float
    counts_unlabelled: bool
    operands: torch.dtype  # of the products with shared negatives
    sparse: bool


_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor weight, Tensor? bias, Tensor negatives, Tensor? negative_log_count,"
    " Tensor? target_log_count, Tensor? mask, Tensor? sample_weight, int ignore_index, str reduction,"
    " str objective, float calibration, bool counts_unlabelled, ScalarType operands"
)


def _aten_logits(call: _Call, used: UsedIds, log_count: Tensor | None) -> tuple[Tensor, Tensor]:
    """The targets' logits (*, T), and the negatives' (*, K) less `log_count`.

    Each table is looked up once, since adding sparse gradients would repeat rows.
    """
    input, weight, bias, targets, negatives = call.input, call.weight, call.bias, used.targets, used.negatives
    shape, groups = (*input.shape[:-1], negatives.shape[-1]), sharing_groups(input, negatives)
    if not groups:
        negatives = negatives.expand(shape)
        if used.is_kept is not None and negatives.shape != used.negatives.shape:
            negatives = torch.where(used.is_kept, negatives, -1)
        ids = torch.cat([targets, negatives], -1)
        logits = aten_row_logits(
            as_rows(input), as_rows(ids), weight, bias, may_be_absent=True, sparse=call.sparse
        )
        true, noise = logits.view(ids.shape).split([targets.shape[-1], shape[-1]], -1)
        return true, _less(noise, log_count)
    ids, sizes = torch.cat([targets.flatten(), negatives.flatten()]), [targets.numel(), negatives.numel()]
    target_rows, negative_rows = aten_lookup_rows(weight, ids, sparse=call.sparse).split(sizes)
    input = masked(input.to(accumulator_dtype(weight.dtype)), used.is_counted)
    biases = (
        input.new_zeros(ids.shape)
        if bias is None
        else aten_lookup_rows(bias, ids, sparse=call.sparse).flatten()
    )
    target_bias, negative_bias = biases.split(sizes)
    true = (target_rows.view(*targets.shape, weight.shape[1]) * input[..., None, :]).sum(-1)
    if log_count is not None and log_count.dim() == negatives.dim() and log_count.shape == negatives.shape:
        negative_bias, log_count = negative_bias - log_count.flatten(), None  # Spares a pass over the logits.
    noise = shared_logits(input, negative_rows, negative_bias, groups, call.operands).view(shape)
    return true + target_bias.view(targets.shape), _less(noise, log_count)


def _less(logits: Tensor, log_count: Tensor | None) -> Tensor:
    return logits if log_count is None else logits - log_count


def _aten_sampled_loss(*args: Any) -> Tensor:
    call = _Call(*args)
    objective, dtype = OBJECTIVES[call.objective], accumulator_dtype(call.weight.dtype)
    negative_count, target_count = (
        None if count is None else count.masked_fill(count == -torch.inf, 0).to(dtype)
        for count in (call.negative_log_count, call.target_log_count)
    )
    targets = call.target if call.target.dim() == call.input.dim() else call.target[..., None]
    classes = call.weight.shape[0]
    used = used_ids(targets, call.negatives, call.mask, classes, call.ignore_index, call.counts_unlabelled)
    true, noise = _aten_logits(call, used, negative_count if objective.subtracts_log_counts else None)
    if objective.subtracts_log_counts and target_count is not None:
        true = true - target_count.reshape(targets.shape)
    is_target = None if used.is_counted is None else used.targets >= 0
    noise = masked(noise, used.is_kept, -torch.inf)
    losses = objective.losses(
        CandidateLogits(masked(true, is_target), is_target, noise, negative_count), call.calibration
    )
    is_counted = None if used.is_counted is None else used.is_counted[..., 0]
    return conventions.reduce_losses(losses, is_counted, call.sample_weight, call.reduction)


def _fake_forward(*args: Any) -> tuple[Tensor | None, ...]:
    *arguments, groups, needs_grad_input, needs_weight, needs_bias = args
    call = _Call(*arguments, sparse=False)  # type: ignore[misc]
    input, count = call.input, call.negatives.shape[-1]
    targets = call.target.shape[-1] if call.target.dim() == input.dim() else 1
    shared = count if groups else 0
    outputs = row_losses.fake_forward(
        input, call.weight, call.reduction, targets + count - shared, needs_grad_input
    )
    if not shared:
        return *outputs, None, None
    if not (needs_weight or needs_bias):
        saved_shape: tuple[int, ...] = (0,)
    elif call.reduction == "none":
        saved_shape = (math.prod(input.shape[:-1]), count)
    else:
        saved_shape = (groups * count * (input.shape[-1] + 1 if needs_weight else 1),)
    return *outputs, call.negatives.new_empty(groups, count), outputs[0].new_empty(saved_shape)


_forward = Kernel(
    f"_sampled_loss_forward({_ARGUMENTS}, SymInt groups, bool needs_grad_input, bool needs_weight,"
    " bool needs_bias) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _fake_forward,
).op

_backward = row_losses.backward_kernel(
    "_sampled_loss_backward", "Tensor? shared_ids, Tensor? shared_saved, ScalarType operands"
)


class _SampledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ignore_index, reduction, objective, calibration, counts_unlabelled, operands, sparse = args
        options = ignore_index, reduction, objective, calibration, counts_unlabelled, operands
        input, _, _, _, negatives, *_ = tensors
        needs_input, _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        groups = sharing_groups(input, negatives)
        loss, *saved = _forward(*tensors, *options, groups, needs_input, needs_weight, needs_bias)
        ctx.save_for_backward(*tensors, *saved)
        ctx.options = *options, sparse
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, rows, reals, shared_ids, shared_saved = ctx.saved_tensors
        call, needs = _Call(*tensors, *ctx.options), ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_sampled_loss.aten, call._replace(sparse=False), needs, [grad])
        return _backward(needs, grad, call, rows, reals, shared_ids, shared_saved, call.operands)


def _infer(*args: Any) -> Tensor:
    *arguments, _sparse = call = _Call(*args)
    groups, needs_gradients = sharing_groups(call.input, call.negatives), (False,) * 3
    loss, *_ = _forward(*arguments, groups, *needs_gradients)
    return loss


_sampled_loss: Operator = Operator(
    f"sampled_loss({_ARGUMENTS}, bool sparse) -> Tensor",
    _SampledLoss,
    aten=_aten_sampled_loss,
    infer=_infer,
    constants=("negative_log_count", "target_log_count", "sample_weight"),
)
