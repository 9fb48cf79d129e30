"""The embedding of each value's bucket, or the blend of the two knots around it.

A list owns consecutive rows of the table: one per bucket, or per knot if it interpolates, then one for NaN.
An item is one example's value for one list. `csrc/common/bucket_embedding.h` describes the kernels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._core import export
from .._core.checks import accumulator_dtype
from .._core.private import is_transformed
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from .batch_bucketize import find_buckets
from .rows import gather_rows, row_logits, table_gradient


def table_rows(boundaries: Tensor, lengths: Tensor, interpolate: bool) -> int:
    return boundaries.shape[0] + lengths.shape[0] * (1 if interpolate else 2)


def _integer_gap(high: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    """`high - low`, which is not negative, but may pass the greatest int64."""
    gap = high.long() - low.long()
    return gap.to(dtype) + (gap < 0).to(dtype) * 2.0**64


def _place_between(values: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For `low <= values <= high`: the weight of the upper knot, and its derivative by the value."""
    if not low.is_floating_point():  # Large integers keep their low digits.
        whole = values.detach().floor() if values.is_floating_point() else values
        width = _integer_gap(high, low, dtype)
        return (_integer_gap(whole, low, dtype) + (values - whole).to(dtype)) / width, 1 / width
    values, low, high = values.to(dtype), low.to(dtype), high.to(dtype)
    scale = 1 - (high - low).isinf().to(dtype) / 2  # Halves do not overflow.
    width = high * scale - low * scale
    return (values * scale - low * scale) / width, scale / width


def _aten_embed(
    feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, weight: Tensor, interpolate: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = table_rows(boundaries, lengths, interpolate)
    if weight.shape[0] != rows:
        raise ValueError(f"weight must have {rows} rows, got {weight.shape[0]}")
    buckets = find_buckets(feature.detach(), indices, boundaries, lengths, checks_order=False)
    values, sum_dtype = feature.index_select(-1, indices), accumulator_dtype(weight.dtype)
    is_nan = values != values
    if not interpolate:
        sizes, unused = lengths + 2, weight.new_empty(0, dtype=sum_dtype)
        ids = buckets + (sizes.cumsum(0) - sizes) + is_nan.long()
        return gather_rows(weight, ids).to(weight.dtype), ids.view(-1, 1), unused.new_empty(0, 2), unused

    if (
        feature.is_floating_point() and boundaries.is_floating_point()
    ):  # Rounded as in the search, but finite.
        key_dtype = accumulator_dtype(feature.dtype)
        limits = torch.finfo(min(key_dtype, boundaries.dtype, key=lambda dtype: dtype.itemsize))
        boundaries = boundaries.clamp(limits.min, limits.max).to(key_dtype)
    positions, is_between = lengths.cumsum(0) - lengths + buckets, (buckets > 0) & (buckets < lengths)
    padded = torch.cat([boundaries.new_zeros(1), boundaries, boundaries.new_zeros(1)])
    # Where the result is flat, a value stands at the start of [0, 1].
    low, high = padded[positions].where(is_between, 0), padded[positions + 1].where(is_between, 1)
    is_wide = torch.float64 in (feature.dtype, boundaries.dtype, sum_dtype)
    upper_weight, derivative = _place_between(
        values.where(is_between, 0), low, high, torch.float64 if is_wide else torch.float32
    )
    upper_weight = upper_weight.where(upper_weight <= 1, 1).to(sum_dtype)

    lower = (
        positions + torch.arange(indices.shape[0], device=indices.device) - ((buckets > 0) & ~is_nan).long()
    )
    upper = lower + is_between.long()
    output = torch.lerp(gather_rows(weight, lower), gather_rows(weight, upper), upper_weight[..., None])
    ids = torch.stack([lower, upper.where(is_between, -1)], -1)
    weights = torch.stack([1 - upper_weight, upper_weight], -1)
    derivatives = derivative.where(is_between, 0).to(sum_dtype)
    return output.to(weight.dtype), ids.view(-1, 2), weights.view(-1, 2), derivatives.flatten()


def _fake_embed(
    feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, weight: Tensor, interpolate: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    output = weight.new_empty((*feature.shape[:-1], indices.shape[0], weight.shape[1]))
    items, sum_dtype = math.prod(output.shape[:-1]), accumulator_dtype(weight.dtype)
    mixed = items if interpolate else 0
    return (
        output,
        weight.new_empty((items, 2 if interpolate else 1), dtype=torch.int64),
        weight.new_empty((mixed, 2), dtype=sum_dtype),
        weight.new_empty((mixed,), dtype=sum_dtype),
    )


_ARGUMENTS = (
    "Tensor feature, Tensor indices, Tensor boundaries, Tensor lengths, Tensor weight, bool interpolate"
)

# The embeddings, then each item's ids, weights and derivative: see BucketRows in the kernels' header.
_embed = Kernel(
    f"_bucket_embedding({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", _fake_embed, _aten_embed
)


class _BucketEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feature: Tensor,
        indices: Tensor,
        boundaries: Tensor,
        lengths: Tensor,
        weight: Tensor,
        interpolate: bool,
        sparse: bool,
    ) -> Tensor:
        output, ids, weights, derivatives = _embed(feature, indices, boundaries, lengths, weight, interpolate)
        ctx.interpolate, ctx.sparse, ctx.rows = interpolate, sparse, weight.shape[0]
        if interpolate:
            ctx.save_for_backward(feature, indices, boundaries, lengths, weight, ids, weights, derivatives)
        else:
            ctx.save_for_backward(ids)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _interpolated_backward(ctx, grad) if ctx.interpolate else _plain_backward(ctx, grad)


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (ids,) = ctx.saved_tensors
    grad = grad.reshape(ids.shape[0], grad.shape[-1])
    if needs_aten_backward():
        terms = grad.to(accumulator_dtype(grad.dtype))
        sums = torch.ops.aten.embedding_dense_backward(
            terms, ids[:, 0], ctx.rows, padding_idx=-1, scale_grad_by_freq=False
        )
        grad_weight = sums.to(grad.dtype)
    else:
        grad_weight, _ = table_gradient(grad, ids, None, ctx.rows, grad.dtype, bias_dim=0, sparse=ctx.sparse)
    return None, None, None, None, grad_weight, None, None


def _interpolated_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    feature, indices, boundaries, lengths, weight, ids, weights, derivatives = ctx.saved_tensors
    if needs_aten_backward():
        sparse = False  # A sparse gradient cannot be differentiated.
        args = (feature, indices, boundaries, lengths, weight, ctx.interpolate, sparse)
        return backward_through(bucket_embedding.aten, args, ctx.needs_input_grad, [grad])
    needs_feature, _, _, _, needs_weight, _, _ = ctx.needs_input_grad
    grad = grad.reshape(ids.shape[0], grad.shape[-1])
    grad_feature = grad_weight = None
    if needs_feature:
        lower, upper = row_logits(grad, ids, weight, None, may_be_absent=True, sparse=False).unbind(1)
        by_list = ((upper - lower) * derivatives).view(math.prod(feature.shape[:-1]), indices.shape[0]).t()
        # The lists that serve one column are added in a fixed order, as the terms of a table's row are.
        by_column, _ = table_gradient(
            by_list, indices.long()[:, None], None, feature.shape[-1], feature.dtype, bias_dim=0, sparse=False
        )
        grad_feature = by_column.t().reshape(feature.shape)
    if needs_weight:
        if ctx.sparse:  # A value on a knot does not touch the knot before it.
            ids = ids.masked_fill(weights == 0, -1)
        grad_weight, _ = table_gradient(
            grad, ids, weights, ctx.rows, grad.dtype, bias_dim=0, sparse=ctx.sparse
        )
    return grad_feature, None, None, None, grad_weight, None, None


def _aten_bucket_embedding(
    feature: Tensor,
    indices: Tensor,
    boundaries: Tensor,
    lengths: Tensor,
    weight: Tensor,
    interpolate: bool,
    sparse: bool,
) -> Tensor:
    # PyTorch's own sparse gradients hold an entry per lookup, so these come from the row engine.
    if sparse and not is_transformed() and not export.is_standalone():
        return _BucketEmbedding.apply(feature, indices, boundaries, lengths, weight, interpolate, sparse)
    return _aten_embed(feature, indices, boundaries, lengths, weight, interpolate)[0]


bucket_embedding: Operator = Operator(
    f"bucket_embedding({_ARGUMENTS}, bool sparse) -> Tensor",
    _BucketEmbedding,
    aten=_aten_bucket_embedding,
    infer=lambda feature, indices, boundaries, lengths, weight, interpolate, sparse: _embed.op(
        feature, indices, boundaries, lengths, weight, interpolate
    )[0],
)
