"""The losses that score an example's targets against K drawn classes. `objectives.py` has their formulas."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOATS, accumulator_dtype, check_shape, check_tensor
from .._core.ids import masked
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from ..sampling.candidates import Candidates, CompactWithoutPadding, UsedIds, used_ids
from . import conventions
from .conventions import as_rows, check_rows, checked_id_rows, sharing_groups
from .kept_negatives import kept_negatives
from .objectives import OBJECTIVES, CandidateLogits
from .rows import aten_lookup_rows, aten_row_logits
from .sampled_logits import shared_logits, shared_operands


def nce_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    exclude: Tensor | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Noise-contrastive estimation: `sum_targets softplus(-l) + sum_negatives softplus(l)`.

    `l = input . weight[class] + bias[class] - log_count` is the corrected logit. The logits learn the
    log-probabilities themselves, with no normaliser.

    Args:
        input: `(*, D)`.
        target: int64 or int32 `(*)`, or `(*, T)` padded with `ignore_index` if `multi_target`.
        weight: `(V, D)`.
        bias: `(V,)`, `(V, 1)` or None.
        candidates: the negatives and their log counts, as from `sampler.candidates(target, K)`.
        multi_target: whether an example has a row of targets.
        remove_accidental_hits: drops the negatives that equal one of the example's targets. It biases the model.
        exclude: `(E,)` or `(*, E)` classes, padded with -1, that are no negatives for the example. Its own
            targets are never excluded. The leading dimensions broadcast to the examples'.
        sample_weight: `(*)`, scales each example's loss.
        ignore_index: an example with no other target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        A scalar, or `(*)` with `reduction="none"`. It is float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(32, 16), torch.randn(10_000, 16, requires_grad=True)
        >>> target = torch.randint(10_000, (32,))
        >>> candidates = torch_ops.LogUniformSampler(10_000).candidates(target, 20, shared=False)
        >>> torch_ops.nce_loss(input, target, weight, None, candidates, sparse=True).backward()
        >>> weight.grad.is_sparse
        True
    """
    target, candidates, exclude = _checked(
        input, target, weight, bias, candidates, multi_target, exclude, sparse
    )
    conventions.check_options(input, sample_weight, ignore_index, reduction)
    return checked_sampled_loss(
        "nce",
        input,
        target,
        weight,
        bias,
        candidates,
        exclude=exclude,
        remove_accidental_hits=remove_accidental_hits,
        sample_weight=sample_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        sparse=sparse,
    )


def negative_sampling_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    exclude: Tensor | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Word2vec's loss: `sum_targets softplus(-z) + sum_negatives softplus(z)` on the logits `z` as they are.

    The logits learn `log p - log q`, up to a constant, where `q` is the negatives' distribution.

    Args:
        input: `(*, D)`.
        target: int64 or int32 `(*)`, or `(*, T)` padded with `ignore_index` if `multi_target`.
        weight: `(V, D)`.
        bias: `(V,)`, `(V, 1)` or None.
        candidates: the negatives. Their log counts are not used.
        multi_target: whether an example has a row of targets.
        remove_accidental_hits: drops the negatives that equal one of the example's targets. It biases the model.
        exclude: `(E,)` or `(*, E)` classes, padded with -1, that are no negatives for the example. Its own
            targets are never excluded. The leading dimensions broadcast to the examples'.
        sample_weight: `(*)`, scales each example's loss.
        ignore_index: an example with no other target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        A scalar, or `(*)` with `reduction="none"`. It is float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(32, 16), torch.randn(10_000, 16, requires_grad=True)
        >>> target = torch.randint(10_000, (32,))
        >>> candidates = torch_ops.Candidates(torch.randint(10_000, (32, 5)))
        >>> torch_ops.negative_sampling_loss(input, target, weight, None, candidates, reduction="none").shape
        torch.Size([32])
    """
    target, candidates, exclude = _checked(
        input, target, weight, bias, candidates, multi_target, exclude, sparse
    )
    conventions.check_options(input, sample_weight, ignore_index, reduction)
    return checked_sampled_loss(
        "negative_sampling",
        input,
        target,
        weight,
        bias,
        candidates,
        exclude=exclude,
        remove_accidental_hits=remove_accidental_hits,
        sample_weight=sample_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        sparse=sparse,
    )


def sampled_softmax_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    remove_accidental_hits: bool = False,
    exclude: Tensor | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Sampled softmax: `mean_targets (logsumexp(l over that target and the negatives) - l_target)`.

    `l = input . weight[class] + bias[class] - log_count` is the corrected logit. The softmax of the logits over
    all classes that are not excluded learns the targets' distribution.

    Args:
        input: `(*, D)`.
        target: int64 or int32 `(*)`, or `(*, T)` padded with `ignore_index` if `multi_target`.
        weight: `(V, D)`.
        bias: `(V,)`, `(V, 1)` or None.
        candidates: the negatives and their log counts, as from `sampler.candidates(target, K)`.
        multi_target: whether an example has a row of targets.
        remove_accidental_hits: drops the negatives that equal one of the example's targets. It biases the model.
        exclude: `(E,)` or `(*, E)` classes, padded with -1, that are no negatives for the example. Its own
            targets are never excluded. The leading dimensions broadcast to the examples'.
        sample_weight: `(*)`, scales each example's loss.
        ignore_index: an example with no other target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        A scalar, or `(*)` with `reduction="none"`. It is float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(32, 16), torch.randn(10_000, 16, requires_grad=True)
        >>> target = torch.randint(10_000, (32,))
        >>> candidates = torch_ops.UniformSampler(10_000).candidates(target, 256)
        >>> seen = torch.randint(10_000, (32, 50))
        >>> torch_ops.sampled_softmax_loss(input, target, weight, None, candidates, exclude=seen).backward()
    """
    target, candidates, exclude = _checked(
        input, target, weight, bias, candidates, multi_target, exclude, sparse
    )
    conventions.check_options(input, sample_weight, ignore_index, reduction)
    return checked_sampled_loss(
        "softmax",
        input,
        target,
        weight,
        bias,
        candidates,
        exclude=exclude,
        remove_accidental_hits=remove_accidental_hits,
        sample_weight=sample_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        sparse=sparse,
    )


def sampled_sigmoid_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    *,
    multi_target: bool = False,
    calibration: float = 1.0,
    exclude: Tensor | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """Binary cross-entropy over all V classes, estimated from the negatives.

    With logits `z`, an example's loss is `sum_targets softplus(-z)` plus
    `sum_negatives softplus(z) / (1 - calibration + calibration * exp(log_count))`. Negatives that equal one of
    its targets are dropped.

    Args:
        input: `(*, D)`.
        target: int64 or int32 `(*)`, or `(*, T)` padded with `ignore_index` if `multi_target`.
        weight: `(V, D)`.
        bias: `(V,)`, `(V, 1)` or None.
        candidates: the negatives and their log counts, as from `sampler.candidates(target, K)`.
        multi_target: whether an example has a row of targets.
        calibration: in `[0, 1]`. At 1 the estimate is unbiased, so `sigmoid(z)` learns each label's own
            probability. At 0 the negatives are not weighted. At 0.75 with a uniform sampler it is gSASRec's gBCE.
        exclude: `(E,)` or `(*, E)` classes, padded with -1, that are no negatives for the example. Its own
            targets are never excluded. The leading dimensions broadcast to the examples'.
        sample_weight: `(*)`, scales each example's loss.
        ignore_index: such a target has loss 0 and no gradient. With `multi_target`, a row of padding alone is an
            example without labels, and counts.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        A scalar, or `(*)` with `reduction="none"`. It is float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(32, 16), torch.randn(10_000, 16, requires_grad=True)
        >>> labels = torch.randint(10_000, (32, 3))
        >>> candidates = torch_ops.UniformSampler(10_000).candidates(labels, 256, multi_target=True)
        >>> torch_ops.sampled_sigmoid_loss(input, labels, weight, None, candidates, multi_target=True).backward()
    """
    check_calibration(calibration)
    target, candidates, exclude = _checked(
        input, target, weight, bias, candidates, multi_target, exclude, sparse
    )
    conventions.check_options(input, sample_weight, ignore_index, reduction)
    return checked_sampled_loss(
        "sigmoid",
        input,
        target,
        weight,
        bias,
        candidates,
        exclude=exclude,
        calibration=calibration,
        sample_weight=sample_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        sparse=sparse,
    )


def check_calibration(calibration: float) -> None:
    if type(calibration) is not float and not isinstance(calibration, numbers.Real):
        raise TypeError(f"calibration must be a number, got {type(calibration).__name__}")
    if not 0 <= calibration <= 1:
        raise ValueError(f"calibration must be in [0, 1], got {calibration}")


def _checked(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    candidates: Candidates,
    multi_target: bool,
    exclude: Tensor | None,
    sparse: bool,
) -> tuple[Tensor, Candidates, Tensor | None]:
    """`target`, `candidates` and `exclude`, with int64 ids."""
    conventions.check_table(input, weight, bias, sparse)
    target = conventions.checked_target(input, target, multi_target)
    if not isinstance(candidates, Candidates):
        raise TypeError(f"candidates must be a Candidates, got {type(candidates).__name__}")
    if not weight.shape[0]:
        raise ValueError(f"weight must have a row per class, got shape {tuple(weight.shape)}")
    given_negatives, negative_log_count, target_log_count, mask = candidates
    negatives = checked_id_rows("negatives", given_negatives, input)
    if negative_log_count is not None:
        check_tensor("negative_log_count", negative_log_count, FLOATS, input)
        if negative_log_count.dim() != negatives.dim() or negative_log_count.shape != negatives.shape:
            check_rows("negative_log_count", negative_log_count, input.shape[:-1], negatives.shape[-1])
    if target_log_count is not None:
        check_tensor("target_log_count", target_log_count, FLOATS, input)
        check_shape("target_log_count", target_log_count, target.shape)
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,), input)
        check_rows("mask", mask, input.shape[:-1], negatives.shape[-1])
    if negatives is not given_negatives:
        candidates = candidates._replace(negatives=negatives)
    return target, candidates, None if exclude is None else checked_id_rows("exclude", exclude, input)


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


_TENSOR_COUNT = _Call._fields.index("ignore_index")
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
    outputs = conventions.fake_forward(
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
    " bool needs_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _fake_forward,
).op

_backward = Kernel(
    f"_sampled_loss_backward({conventions.BACKWARD_ARGUMENTS}, Tensor? shared_ids, Tensor? shared_saved,"
    " ScalarType operands) -> (Tensor, Tensor, Tensor)",
    conventions.fake_backward,
).op


def _run_forward(args: tuple[Any, ...], needs: tuple[bool, ...] = (False,) * 4) -> tuple[Tensor, ...]:
    """`needs` says which of the operator's first arguments need a gradient."""
    *arguments, _sparse = args
    input, _, _, _, negatives, *_ = arguments
    needs_grad_input, _, needs_weight, needs_bias, *_ = needs
    return _forward(*arguments, sharing_groups(input, negatives), needs_grad_input, needs_weight, needs_bias)


class _SampledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        loss, *saved = _run_forward(args, ctx.needs_input_grad)
        tensors, ctx.options = args[:_TENSOR_COUNT], args[_TENSOR_COUNT:]
        ctx.save_for_backward(*tensors, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, grad_losses, grad_input, rows, grad_logits, shared_ids, shared_saved = ctx.saved_tensors
        call, needs = _Call(*tensors, *ctx.options), ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(_sampled_loss.aten, call._replace(sparse=False), needs, [grad])
        needs_weight, bias_dim = conventions.table_needs(needs, call.bias)
        saved = grad_losses, rows, grad_logits, shared_ids, shared_saved, call.operands
        gradients = _backward(
            grad, call.input, call.weight, grad_input, needs_weight, bias_dim, call.sparse, *saved
        )
        return conventions.needed_gradients(needs, gradients)


_sampled_loss: Operator = Operator(
    f"sampled_loss({_ARGUMENTS}, bool sparse) -> Tensor",
    _SampledLoss,
    aten=_aten_sampled_loss,
    infer=lambda *args: _run_forward(args)[0],
    constants=("negative_log_count", "target_log_count", "sample_weight"),
)
