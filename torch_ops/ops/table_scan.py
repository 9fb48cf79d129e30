"""The two steps that every loss over a whole table is made of, for one block of examples.

`scan` makes the logits and sums terms over the classes. For a gradient, it also forms a weight for each logit,
multiplies those by the table, and keeps them. `add_gradients` then multiplies the kept weights by the input. That is
three products in all, or two if the table is frozen.

The CPU has a kernel for each step. CUDA runs the code here, with ATen's products around `_chunk_sums`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.registration import Kernel
from .conventions import softplus
from .logits import (
    INSIDE,
    OUTSIDE,
    SCHEMA,
    Logits,
    at_classes,
    block_size,
    by_examples,
    on_logits,
    without_classes,
)
from .product import allocate, has_half_products, multiply_into, product

_FLOAT16_GAIN = 2.0**10  # Keeps small weights out of float16's subnormal range.


class TableSums(NamedTuple):
    """Sums over the rest: the classes that are not at `ids`, not excluded, and not outside the model.

    Those that were not wanted are zeros. Operators hold the (N,) ones as columns, in this order.
    """

    picked: Tensor  # (N, K): the logits at `ids`, and 0 for -1
    log_sum: Tensor  # the log-sum-exp, and OUTSIDE if there is no rest
    entropy: Tensor  # of the softmax over the rest
    logit_sum: Tensor  # of class_weights[c] * z[c]. Wanting it also gives the next two.
    weight_sum: Tensor  # of class_weights[c]
    count: Tensor  # type: ignore[assignment]
    softplus_sum: Tensor


SUM_COUNT = len(TableSums._fields) - 1


def upstream_of(sums: TableSums, **grads: Tensor) -> Tensor:
    """(N, 5): what `scan` needs to weight the logits by their gradient, given those of some sums by name.

    With p = exp(z - log_sum), the weight is p (a + b log p) + c class_weights + d sigmoid(z).
    """
    zeros = torch.zeros_like(sums.log_sum)
    b = -grads.get("entropy", zeros)
    a = grads.get("log_sum", zeros) + b * sums.entropy
    c, d = grads.get("logit_sum", zeros), grads.get("softplus_sum", zeros)
    return torch.stack([sums.log_sum.clamp(min=INSIDE), a, b, c, d], 1)


def cap_slope(logits: Tensor, softcap: float) -> Tensor:
    """The derivative of the cap, from its results."""
    return 1 - (logits / softcap).square().clamp(max=1)


def merged_softmax(log_sums: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the entropy of a softmax, from those of its parts (N, P)."""
    log_shares = log_sums.log_softmax(1)
    entropy = (log_shares.exp() * (entropies - log_shares)).sum(1)
    total = log_sums.logsumexp(1)
    return total, torch.where(total <= INSIDE, 0, entropy)


def sums_of_chunk(
    chunk: Tensor,
    first: int,
    ids: Tensor,
    excluded: Tensor | None,
    class_weights: Tensor | None,
    wanted: Sequence[str],
) -> tuple[Tensor, Tensor, Tensor]:
    """For finished logits from class `first` on: the picked ones, the sums, and the rest. Differentiable."""
    picked = at_classes(chunk, ids, first)
    rest = without_classes(chunk, ids if excluded is None else torch.cat([ids, excluded], 1), first, OUTSIDE)
    zeros = chunk.new_zeros(chunk.shape[0])
    sums = dict.fromkeys(TableSums._fields[1:], zeros)
    if "log_sum" in wanted or "entropy" in wanted:
        peaks = _peaks(rest)
        gaps = rest - peaks[:, None]
        powers = gaps.exp()
        total = powers.sum(1)
        is_empty = total == 0
        total = total.masked_fill(is_empty, 1)
        sums["log_sum"] = (peaks + total.log()).masked_fill(is_empty, OUTSIDE)
        if "entropy" in wanted:
            sums["entropy"] = total.log() - (powers * gaps.clamp(min=-1e4)).sum(1) / total
    if "logit_sum" in wanted:
        is_outside = rest <= INSIDE
        counts = (~is_outside).to(rest.dtype)
        weights = counts if class_weights is None else counts * class_weights[first : first + rest.shape[1]]
        sums["logit_sum"] = (rest.masked_fill(is_outside, 0) * weights).sum(1)
        sums["weight_sum"], sums["count"] = weights.sum(1), counts.sum(1)
    if "softplus_sum" in wanted:
        sums["softplus_sum"] = softplus(rest).sum(1)
    return picked, torch.stack(list(sums.values()), 1), rest


def _peaks(rest: Tensor) -> Tensor:
    return rest.detach().amax(1).clamp(min=INSIDE) if rest.shape[1] else rest.new_full(rest.shape[:1], INSIDE)


def _aten_chunk_sums(
    logits: Logits,
    products: Tensor,
    first: int,
    ids: Tensor,
    class_weights: Tensor | None,
    wanted: list[str],
    upstream: Tensor | None,
    gain: float,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    classes = slice(first, first + products.shape[1])
    chunk = logits.finished(products, classes)
    summed = wanted if upstream is None else ()
    picked, sums, rest = sums_of_chunk(chunk, first, ids, logits.excluded(), class_weights, summed)
    if weights is None:
        return picked, sums, rest.new_zeros(len(rest))
    if upstream is None:
        peaks = _peaks(rest)
        values = (
            rest.sub_(peaks[:, None]).exp_() if logits.softcap is None else (rest - peaks[:, None]).exp_()
        )
    else:
        log_sum, a, b, c, d = upstream[:, :, None].unbind(1)
        peaks, log_p = rest.new_zeros(len(rest)), rest - log_sum
        if "entropy" in wanted:
            values = log_p.exp().mul_(log_p.clamp_(min=-1e4).mul_(b).add_(a))
        else:
            values = log_p.exp_().mul_(a) if "log_sum" in wanted else log_p.zero_()
        if "logit_sum" in wanted:
            values += (rest > INSIDE) * (c if class_weights is None else c * class_weights[classes])
        if "softplus_sum" in wanted:
            values.addcmul_(rest.sigmoid(), d)
    if logits.softcap is not None:
        values *= cap_slope(rest, logits.softcap)
    weights.copy_(values if gain == 1 else values.mul_(gain))
    return picked, sums, peaks


# All that happens to one chunk's `products`, which are spoiled: the picked logits, the sums, and the peaks.
# `weights` gets gain * exp(z - peak), or with `upstream` gain * the gradient, in either case times the cap's slope.
_chunk_sums = Kernel(
    f"_chunk_sums({SCHEMA}, Tensor(a!) products, int first, Tensor ids, Tensor? class_weights, str[] wanted,"
    " Tensor? upstream, float gain, Tensor(b!)? weights) -> (Tensor, Tensor, Tensor)",
    fake=on_logits(
        lambda logits, products, first, ids, *_: (
            products.new_empty(ids.shape),
            products.new_empty(ids.shape[0], SUM_COUNT),
            products.new_empty(ids.shape[0]),
        )
    ),
    aten=on_logits(_aten_chunk_sums),
)


def kept_dtype(logits: Logits) -> torch.dtype:
    """That of the weights: the operands' if this device multiplies in those."""
    return logits.operands if has_half_products(logits.input, logits.operands) else logits.dtype()


def _bounded(upstream: Tensor, class_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """`upstream` scaled so that no weight is much above 1, and what each example's was divided by."""
    log_sum, coefficients = upstream.split([1, 4], 1)
    bounds = coefficients.abs().sum(1, keepdim=True).clamp(min=1e-30)
    if class_weights is not None and len(class_weights):
        bounds = bounds * class_weights.abs().amax().clamp(min=1)
    return torch.cat([log_sum, coefficients / bounds], 1), bounds


def _scan_chunks(
    logits: Logits,
    ids: Tensor,
    upstream: Tensor | None,
    *,
    class_weights: Tensor | None,
    wanted: list[str],
    weights_rows: bool,
    kept: Tensor | None,
) -> tuple[Tensor, ...]:
    dtype = kept_dtype(logits)
    gain = _FLOAT16_GAIN if dtype == torch.float16 else 1.0
    bounds: Tensor | float = 1.0
    if upstream is not None and dtype == torch.float16:
        upstream, bounds = _bounded(upstream, class_weights)
    picked = ids.new_zeros(ids.shape, dtype=logits.dtype())
    weighted_rows = picked.new_zeros(len(ids), logits.input.shape[1] if weights_rows else 0)
    peak = picked.new_full((len(ids), 1), INSIDE)
    chunk_sums, chunk_peaks = [], []
    for classes in logits.class_slices():
        products = logits.products(classes)
        weights = None if kept is None else kept[:, classes]
        if weights is None and weights_rows:
            weights = allocate(products, products.shape, dtype)
        more_picked, sums, peaks = _chunk_sums(
            *logits, products, classes.start, ids, class_weights, wanted, upstream, gain, weights
        )
        picked += more_picked
        chunk_sums.append(sums)
        chunk_peaks.append(peaks)
        if weights_rows:
            rows = product(weights, logits.weight[classes].to(logits.operands), logits.operands)
            higher = torch.maximum(peak, peaks[:, None])
            weighted_rows *= (peak - higher).exp_()
            weighted_rows.addcmul_(rows, (peaks[:, None] - higher).exp_())
            peak = higher
    parts = torch.stack(chunk_sums, 2)
    sums = parts.sum(2)
    if upstream is None and ("log_sum" in wanted or "entropy" in wanted):
        sums[:, 0], entropy = merged_softmax(parts[:, 0], parts[:, 1])
        sums[:, 1] = entropy if "entropy" in wanted else 0
    log_sum = sums[:, :1].clamp(min=INSIDE)  # With `upstream`, this and the peaks are 0.
    weighted_rows *= (peak - log_sum).exp_() * (bounds / gain)
    factors = (torch.stack(chunk_peaks, 1) - log_sum).exp_() * (bounds / gain)
    return picked, sums, weighted_rows, factors if kept is not None else factors[:, :0]


def _aten_scan(
    logits: Logits,
    ids: Tensor,
    class_weights: Tensor | None,
    wanted: list[str],
    upstream: Tensor | None,
    weights_rows: bool,
    kept: Tensor | None,
) -> tuple[Tensor, ...]:
    run = partial(
        _scan_chunks, class_weights=class_weights, wanted=wanted, weights_rows=weights_rows, kept=kept
    )
    return run(logits, ids, upstream) if kept is not None else by_examples(run, logits, ids, upstream)


def _fake_scan(
    logits: Logits, ids: Tensor, class_weights: Any, wanted: Any, upstream: Any, weights_rows: bool, kept: Any
) -> tuple[Tensor, ...]:
    parts = 0 if kept is None else torch.library.get_ctx().new_dynamic_size()
    widths = ids.shape[1], SUM_COUNT, logits.input.shape[1] if weights_rows else 0, parts
    return tuple(ids.new_empty(ids.shape[0], width, dtype=logits.dtype()) for width in widths)


# Gives the picked logits, the sums (N, 6), the weighted rows (N, D) if `weights_rows`, and the factors (N, parts).
# A logit's weight is the derivative of `log_sum` in its product, or with `upstream` that of the loss. `kept`
# (N, V) gets the weights, in an order of the back end's own, each part of an example's divided by its factor.
scan = Kernel(
    f"_scan_table({SCHEMA}, Tensor ids, Tensor? class_weights, str[] wanted, Tensor? upstream, bool weights_rows,"
    " Tensor(a!)? kept) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=on_logits(_fake_scan),
    aten=on_logits(_aten_scan),
)


def _add_kept(
    logits: Logits,
    kept: Tensor,
    factors: Tensor,
    add: bool,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    def add_product(out: Tensor, weights: Tensor, sources: Tensor) -> None:
        if weights.dtype != torch.float16:
            multiply_into(out, weights.T, sources, weights.dtype, add=add)
            return
        unit = sources.abs().amax().clamp(min=1e-30) / 2**14  # Uses the whole of float16's range.
        sums = product(weights.T, sources / unit, weights.dtype)
        (out if add else out.zero_()).addcmul_(sums, unit)

    input = logits.input.to(logits.operands)
    for classes, column in zip(logits.class_slices(), factors.split(1, 1)):
        if grad_bias is not None:
            add_product(grad_bias[classes, None], kept[:, classes], column)
        if grad_weight is not None:
            scaled = column if logits.scales is None else column * logits.scales[:, None]
            add_product(grad_weight[classes], kept[:, classes], input * scaled)


def _aten_add_gradients(
    logits: Logits,
    kept: Tensor | None,
    factors: Tensor,
    grad_log_sum: Tensor | None,
    ids: Tensor,
    grad_picked: Tensor,
    add: bool,
    weighted_rows: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    if grad_log_sum is not None:
        factors = factors * grad_log_sum[:, None]
        if weighted_rows is not None:
            weighted_rows *= grad_log_sum[:, None]
    if not len(logits.weight):
        return
    if kept is not None:
        _add_kept(logits, kept, factors, add, grad_weight, grad_bias)
    ids, grad_picked = ids.clamp(min=0), grad_picked.masked_fill(ids < 0, 0)
    if grad_bias is not None:
        add_rows(grad_bias, ids.flatten(), grad_picked.flatten())
    input, width = logits.input.to(logits.operands), block_size(logits.input, logits.input.numel())
    for first in range(0, ids.shape[1], width):
        classes, grads = ids[:, first : first + width], grad_picked[:, first : first + width, None]
        if weighted_rows is not None:
            weighted_rows += (logits.weight[classes] * grads).sum(1)
        if grad_weight is not None:
            grads = grads if logits.scales is None else grads * logits.scales[:, None, None]
            add_rows(grad_weight, classes.flatten(), (input[:, None] * grads).flatten(0, 1))


def add_rows(total: Tensor, rows: slice | Tensor, values: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(values)
    elif total.is_cpu:
        total.index_add_(0, rows, values)
    else:  # On a GPU, only this one sums in a fixed order.
        total.index_put_((rows,), values, accumulate=True)


# Takes `scan`'s results times `grad_log_sum`, and the picked logits' terms, which are never rounded to a half.
# It completes the weighted rows in place, and writes or adds the table's gradients.
add_gradients = Kernel(
    f"_add_gradients({SCHEMA}, Tensor? kept, Tensor factors, Tensor? grad_log_sum, Tensor ids, Tensor grad_picked,"
    " bool add, Tensor(a!)? weighted_rows, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias) -> ()",
    fake=lambda *_: None,
    aten=on_logits(_aten_add_gradients),
)
