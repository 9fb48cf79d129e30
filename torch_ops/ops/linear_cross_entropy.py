"""The exact softmax cross-entropy of a linear layer, in three products and without its N x V logits."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOATS, HALVES, accumulator_dtype, check_shape, check_tensor
from .._core.ids import checked_ids, may_look
from .._core.registration import (
    Kernel,
    backward_through,
    is_traced,
    needs_aten_backward,
    save_arguments,
    saved_arguments,
    without_autocast,
)
from .conventions import check_options, check_table, checked_target, softplus
from .logits import INSIDE, SCHEMA, Logits, on_logits, select, taken_apart
from .table_gradients import (
    Gradients,
    fake_gradients,
    needed_flags,
    returned,
    table_operator,
)
from .table_scan import TableSums, scan, upstream_of
from .table_sums import dense_sums


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float | Tensor | None = None,
    sample_weight: Tensor | None = None,
    exclude: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, without holding the logits.

    It is a drop-in for `F.linear_cross_entropy` on class indices. The loss and its gradients are exact. With
    half inputs, or under autocast, the products take halves, and the logits and the loss are float32.

    Args:
        input: (*, D).
        linear_weight: (V, D).
        target: (*), int64 or int32.
        linear_bias: (V,).
        weight: (V,), each class's weight. "mean" divides by the sum of the targets' weights.
        reduction: "mean", "sum" or "none". The mean of no examples is 0.
        ignore_index: the target of examples that do not count.
        label_smoothing: the share of the target, in [0, 1], that is spread over the classes.
        z_loss: adds this times `logsumexp(logits) ** 2` to each counted example.
        softcap: turns each logit z into `softcap * tanh(z / softcap)`.
        temperature: divides the product, and not the bias. A scalar tensor gets a gradient.
        sample_weight: (*), a factor on each example's loss. It does not change the mean's divisor.
        exclude: classes to take out of an example's softmax, padded with -1: (E,), or (*, E) with leading
            dimensions that broadcast. An example's own target is never excluded.

    Returns:
        A scalar, or (*) for "none".

    Example:
        >>> input, layer = torch.randn(4, 10, 16), torch.nn.Linear(16, 1000)
        >>> target = torch.randint(1000, (4, 10))
        >>> loss = torch_ops.linear_cross_entropy(input, layer.weight, target, linear_bias=layer.bias)
        >>> torch.allclose(loss, torch.nn.functional.cross_entropy(layer(input).flatten(0, 1), target.flatten()))
        True
    """
    ignore_index = -100 if ignore_index is None else ignore_index
    check_loss_options(label_smoothing=label_smoothing, z_loss=z_loss)
    logits = linear_logits(
        input, linear_weight, linear_bias, softcap=softcap, temperature=temperature, exclude=exclude
    )
    if isinstance(target, Tensor) and target.is_floating_point():
        raise TypeError(
            f"target must hold class indices, got {target.dtype}. For class probabilities, weight the results "
            "of linear_log_probs by them."
        )
    target = checked_target(input, target, multi_target=None).flatten()
    check_options(input, sample_weight, ignore_index, reduction)
    if weight is not None:
        check_tensor("weight", weight, FLOATS, input)
        check_shape("weight", weight, linear_weight.shape[:1])
    loss = cross_entropy(
        logits,
        checked_ids(target, linear_weight.shape[0], ignore_index, "target"),
        class_weights=weight,
        sample_weight=None if sample_weight is None else sample_weight.flatten(),
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    return loss.view(input.shape[:-1]) if reduction == "none" else loss


def _check_number(name: str, value: Any, expected: str, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (least <= value <= most and value < math.inf):  # type: ignore[operator]
        raise ValueError(f"{name} must be {expected}, got {value}")


def check_loss_options(
    *, label_smoothing: float = 0.0, z_loss: float = 0.0, softcap: float | None = None
) -> None:
    _check_number("label_smoothing", label_smoothing, "in [0, 1]", 0, 1)
    _check_number("z_loss", z_loss, "finite and not negative", 0)
    if softcap is not None:
        _check_number("softcap", softcap, "positive and finite", 1e-30)


def linear_logits(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    *,
    softcap: float | None,
    temperature: float | Tensor | None,
    exclude: Tensor | None = None,
) -> Logits:
    """Checks the arguments that the public functions share."""
    check_tensor("input", input, FLOATS)
    check_tensor("linear_weight", linear_weight, FLOATS, input)
    is_autocast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    if is_autocast and input.dtype == torch.float32 and linear_weight.dtype in HALVES:
        input = input.to(linear_weight.dtype)  # As after a float32 norm in a half model.
    check_table(input, linear_weight, None)
    if linear_bias is not None:
        check_tensor("linear_bias", linear_bias, FLOATS, input)
        check_shape("linear_bias", linear_bias, linear_weight.shape[:1])
    if softcap is not None:
        check_loss_options(softcap=softcap)
        if linear_bias is not None:  # The formula caps even -inf, so no class is outside the model.
            linear_bias = linear_bias.to(accumulator_dtype(linear_weight.dtype)).clamp(min=INSIDE / 2)
    if isinstance(temperature, Tensor):
        check_tensor("temperature", temperature, FLOATS, None if temperature.is_cpu else input)
        check_shape("temperature", temperature, (), (1,))
        if may_look(temperature):
            _check_number("temperature", temperature.item(), "positive and finite", 1e-30)
        temperature = temperature.reshape(()).to(accumulator_dtype(linear_weight.dtype))
    elif temperature is not None:
        _check_number("temperature", temperature, "positive and finite", 1e-30)
    scales = None if temperature is None else 1 / temperature
    return Logits.of(input, linear_weight, linear_bias, scales=scales, softcap=softcap, exclude=exclude)


def cross_entropy(
    logits: Logits,
    target: Tensor,
    *,
    class_weights: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`linear_cross_entropy` on checked arguments. `target` is (N,), with -1 for an ignored example."""
    is_counted = target >= 0
    factors = is_counted.to(logits.dtype())
    if class_weights is not None:
        class_weights = class_weights.detach().to(logits.dtype())
    if reduction == "mean":
        divisor = (factors if class_weights is None else _target_weights(class_weights, target)).sum()
        factors = torch.where(divisor == 0, 0, factors / divisor)
    if sample_weight is not None:
        factors = factors * torch.where(is_counted, sample_weight.to(factors.dtype), 0)
    options = dict(
        label_smoothing=float(label_smoothing), z_loss=float(z_loss), sums_examples=reduction != "none"
    )
    return _linear_cross_entropy(*logits, target, class_weights, factors, **options)


def _target_weights(class_weights: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.pad(class_weights, (0, 1))[target]  # -1 finds the padding.


def smoothed_losses(
    sums: TableSums, target_weights: Tensor | None = None, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """(N,), from the sums over all classes but the target, which is the one that was picked."""
    own = sums.picked[:, 0]
    nll = softplus(sums.log_sum - own)
    losses = nll if target_weights is None else nll * target_weights
    if label_smoothing:
        # The sum over the classes of weight * (logsumexp - z), with logsumexp = nll + own.
        spread = losses + sums.weight_sum * (nll + own) - sums.logit_sum
        losses = losses.lerp(spread / (sums.count + 1), label_smoothing)
    return losses + z_loss * torch.logaddexp(sums.log_sum, own).square() if z_loss else losses


def _loss_gradients(
    sums: TableSums, target_weights: Tensor | None, factors: Tensor, label_smoothing: float, z_loss: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of `factors * smoothed_losses` in `log_sum`, in the target's logit, and in `logit_sum`."""
    own = sums.picked[:, 0]
    gap = sums.log_sum - own
    grad_nll = factors if target_weights is None else factors * target_weights
    grad_logit_sum = None
    if label_smoothing:
        share = label_smoothing / (sums.count + 1)
        grad_logit_sum = -share * factors
        grad_nll = grad_nll * (1 - label_smoothing + share) - grad_logit_sum * sums.weight_sum
    grad_log_sum = grad_nll * gap.sigmoid()
    grad_own = -grad_log_sum if grad_logit_sum is None else -grad_log_sum - grad_logit_sum * sums.weight_sum
    if z_loss:
        grad_total = 2 * z_loss * factors * torch.logaddexp(sums.log_sum, own)
        grad_log_sum, grad_own = (
            grad_log_sum + grad_total * gap.sigmoid(),
            grad_own + grad_total * (-gap).sigmoid(),
        )
    return grad_log_sum, grad_own, grad_logit_sum


def _wanted(label_smoothing: float) -> list[str]:
    return ["log_sum", "logit_sum"] if label_smoothing else ["log_sum"]


def _losses_and_gradients(
    logits: Logits,
    target: Tensor,
    class_weights: Tensor | None,
    factors: Tensor,
    label_smoothing: float,
    z_loss: float,
    needs: list[bool],
) -> list[Tensor]:
    """Each example's loss, and then the needed gradients of their sum times `factors`."""
    gradients, wanted = Gradients(logits, needs), _wanted(label_smoothing)
    losses = factors.new_zeros(factors.shape)
    spread = factors.new_zeros(len(factors) if label_smoothing else 0)
    all_weights = None if class_weights is None else _target_weights(class_weights, target)
    # Smoothing's gradient is an outer product, unless a cap or exclusions make it differ from logit to logit.
    scans_twice = label_smoothing and (logits.softcap is not None or logits.exclude is not None)
    for rows, block in gradients.blocks(target >= 0):
        ids, weights = (
            select(target, rows)[:, None],
            None if all_weights is None else select(all_weights, rows),
        )
        if scans_twice:
            picked, columns, _, _ = scan(
                *block, ids, class_weights, wanted, upstream=None, weights_rows=False, kept=None
            )
            sums = TableSums(picked, *columns.unbind(1))
        else:
            sums = gradients.scan(block, ids, class_weights, wanted, upstream=None)
        losses[rows] = smoothed_losses(sums, weights, label_smoothing, z_loss)
        if not any(needs):
            continue
        grad_log_sum, grad_own, grad_logit_sum = _loss_gradients(
            sums, weights, select(factors, rows), label_smoothing, z_loss
        )
        if grad_logit_sum is not None and scans_twice:
            upstream = upstream_of(sums, log_sum=grad_log_sum, logit_sum=grad_logit_sum)
            gradients.scan(block, ids, class_weights, wanted, upstream)
        elif grad_logit_sum is not None:
            spread[rows] = grad_logit_sum
            in_outer = grad_logit_sum if weights is None else grad_logit_sum * weights
            grad_own = grad_own - in_outer * (sums.picked[:, 0] > INSIDE)
        gradients.add(rows, block, None if scans_twice else grad_log_sum, ids, sums.picked, grad_own[:, None])
    if label_smoothing and not scans_twice and any(needs):
        gradients.add_outer(spread, class_weights)
    return [losses if losses.is_cpu else losses.masked_fill_(target < 0, 0), *gradients.results()]


_ARGUMENTS = (
    f"{SCHEMA}, Tensor target, Tensor? class_weights, Tensor factors, float label_smoothing, float z_loss"
)
_kernel = Kernel(
    f"_linear_cross_entropy({_ARGUMENTS}, bool[] needs) -> Tensor[]",
    fake=on_logits(
        lambda logits, target, class_weights, factors, label_smoothing, z_loss, needs: [
            factors.new_empty(factors.shape),
            *fake_gradients(logits, needs),
        ]
    ),
    aten=on_logits(_losses_and_gradients),
)


def _weighted(losses: Tensor, factors: Tensor, sums_examples: bool) -> Tensor:
    return (losses * factors).sum() if sums_examples else losses * factors


def _dense(
    logits: Logits,
    target: Tensor,
    class_weights: Tensor | None,
    factors: Tensor,
    label_smoothing: float,
    z_loss: float,
    sums_examples: bool,
) -> Tensor:
    logits = logits._replace(input=logits.input.masked_fill(target[:, None] < 0, 0))
    picked, sums = dense_sums(logits, target[:, None], class_weights, _wanted(label_smoothing))
    weights = None if class_weights is None else _target_weights(class_weights, target)
    losses = smoothed_losses(TableSums(picked, *sums.unbind(1)), weights, label_smoothing, z_loss)
    return _weighted(losses.masked_fill(target < 0, 0), factors, sums_examples)


def _infer(logits: Logits, *others: Any) -> Tensor:
    target, class_weights, factors, label_smoothing, z_loss, sums_examples = others
    (losses,) = _kernel(*logits, target, class_weights, factors, label_smoothing, z_loss, needs=[False] * 4)
    return _weighted(losses, factors, sums_examples)


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in the forward pass, while the logits are there, wherever the upstream gradient can
    be applied afterwards: if it is one number, or if each example has gradients of its own."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        logits, (target, class_weights, factors, label_smoothing, z_loss, sums_examples) = taken_apart(args)
        _, needs_weight, needs_bias, _ = needs = needed_flags(ctx)
        ctx.is_early = sums_examples or not (needs_weight or needs_bias)
        losses, *gradients = _kernel(
            *logits,
            target,
            class_weights,
            factors,
            label_smoothing,
            z_loss,
            needs=needs if ctx.is_early else [False] * 4,
        )
        ctx.gradients = gradients if ctx.is_early else None
        save_arguments(ctx, [*args, losses])
        return _weighted(losses, factors, sums_examples)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *args, losses = saved_arguments(ctx)
        # They are handed over, so that autograd need not copy them. A second backward pass makes them again.
        gradients, ctx.gradients = ctx.gradients, None
        if needs_aten_backward():
            return backward_through(without_autocast(on_logits(_dense)), args, ctx.needs_input_grad, [grad])
        logits, (target, class_weights, factors, label_smoothing, z_loss, _) = taken_apart(args)
        if gradients is None:
            factors = factors if ctx.is_early else factors * grad
            _, *gradients = _kernel(
                *logits, target, class_weights, factors, label_smoothing, z_loss, needs=needed_flags(ctx)
            )
        if ctx.is_early and not (grad.dim() == 0 and may_look(grad) and grad.item() == 1):
            gradients = [_times(gradient, grad) for gradient in gradients]
        results = returned(ctx, logits, gradients)
        if ctx.needs_input_grad[_FACTORS]:
            results[_FACTORS] = losses * grad
        return tuple(results)


def _times(gradient: Tensor, grad: Tensor) -> Tensor:
    grad = grad[:, None] if grad.dim() and gradient.dim() == 2 else grad
    return gradient * grad if is_traced(gradient) else gradient.mul_(grad)


_FACTORS = len(Logits._fields) + 2  # That argument's position.
_linear_cross_entropy = table_operator(
    f"linear_cross_entropy({_ARGUMENTS}, bool sums_examples) -> Tensor", _LinearCrossEntropy, _dense, _infer
)
