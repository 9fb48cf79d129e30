"""The losses that score an example's targets against K drawn classes. `objectives.py` has their formulas."""

import numbers

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_shape, check_tensor
from ..sampling.candidates import Candidates
from . import conventions
from .conventions import check_rows, checked_id_rows
from .sampled_loss_operator import checked_sampled_loss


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
