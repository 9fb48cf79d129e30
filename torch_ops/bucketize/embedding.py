"""`BucketEmbedding`, its ATen version and its gradients.

A list owns consecutive rows of the table: one per bucket, or per knot if it interpolates, then one for NaN.
An item is one example's value for one list.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import FLOATS, accumulator_dtype, check_integer, check_tensor
from .._core.private import is_transformed
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from .._core.resizing import replace_rows
from .._core.table_module import TableModule, matching_parts
from ..ops.rows import gather_rows, row_logits, table_gradient
from .module import BatchBucketize, Device
from .search import check_feature, find_buckets


def _table_rows(boundaries: Tensor, lengths: Tensor, interpolate: bool) -> int:
    return boundaries.shape[0] + lengths.shape[0] * (1 if interpolate else 2)


def _half_gap(a: Tensor, b: Tensor) -> Tensor:
    """(a - b) / 2 in float64, without overflow, and without losing the low digits of two large integers."""
    if a.is_floating_point() or b.is_floating_point():
        return a.double() / 2 - b.double() / 2
    a, b = a.long(), b.long()
    return ((a >> 32) - (b >> 32)).double() * 2.0**31 + ((a & 0xFFFFFFFF) - (b & 0xFFFFFFFF)).double() / 2


def _aten_embed(
    feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, weight: Tensor, interpolate: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = _table_rows(boundaries, lengths, interpolate)
    if weight.shape[0] != rows:
        raise ValueError(f"weight must have {rows} rows, got {weight.shape[0]}")
    buckets = find_buckets(feature.detach(), indices, boundaries, lengths, False)
    values, sum_dtype = feature.index_select(-1, indices), accumulator_dtype(weight.dtype)
    if not interpolate:
        sizes, unused = lengths + 2, weight.new_empty(0, dtype=sum_dtype)
        ids = (buckets + (sizes.cumsum(0) - sizes)).add_(values.isnan())
        return gather_rows(weight, ids).to(weight.dtype), ids.view(-1, 1), unused.new_empty(0, 2), unused

    if feature.is_floating_point() and boundaries.is_floating_point():
        limits = torch.finfo(key_dtype := accumulator_dtype(feature.dtype))
        boundaries = boundaries.double().clamp(limits.min, limits.max).to(key_dtype)
    positions, is_between = lengths.cumsum(0) - lengths + buckets, (buckets > 0) & (buckets < lengths)
    padded = F.pad(boundaries, (1, 1))
    low, high = padded[positions], padded[positions + 1]
    width = torch.where(is_between, _half_gap(high, low), 1)
    share = torch.where(is_between, _half_gap(values, low), 0) / width
    share = torch.where(share <= 1, share, 1).to(sum_dtype)
    first = positions + torch.arange(indices.shape[0], device=indices.device)
    first = first - ((buckets > 0) & ~values.isnan()).long()
    second = first + is_between
    output = torch.lerp(gather_rows(weight, first), gather_rows(weight, second), share[..., None])
    weights = torch.stack([1 - share, share], -1)
    ids = torch.stack([first, torch.where(is_between, second, -1)], -1)
    slopes = (is_between / (2 * width)).to(sum_dtype)
    return output.to(weight.dtype), ids.view(-1, 2), weights.view(-1, 2), slopes.flatten()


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

# The embeddings, then each item's ids, weights and slope: see BucketRows in csrc/common/bucketize.h.
_embed = Kernel(
    f"_bucket_embedding({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", _fake_embed, _aten_embed
)


def _feature_gradient(feature: Tensor, indices: Tensor, derivatives: Tensor) -> Tensor:
    """Adds up the derivatives of the lists that serve each column, in a fixed order."""
    by_list = derivatives.view(math.prod(feature.shape[:-1]), indices.shape[0]).t()
    by_column, _ = table_gradient(
        by_list, indices.long()[:, None], None, feature.shape[-1], feature.dtype, 0, False
    )
    return by_column.t().reshape(feature.shape)


class _BucketEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        output, ids, weights, slopes = _embed(*args[:6])
        weight, ctx.interpolate, ctx.sparse = args[4:]
        ctx.rows = weight.shape[0]
        ctx.save_for_backward(*((ids, weights, slopes, *args[:5]) if ctx.interpolate else (ids,)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = _interpolated_backward if ctx.interpolate else _plain_backward
        return backward(ctx, grad, *ctx.saved_tensors)


def _plain_backward(ctx: Any, grad: Tensor, ids: Tensor) -> tuple[Tensor | None, ...]:
    grad = grad.reshape(ids.shape[0], grad.shape[-1])
    if needs_aten_backward():
        terms = grad.to(accumulator_dtype(grad.dtype))
        sums = torch.ops.aten.embedding_dense_backward(terms, ids[:, 0], ctx.rows, -1, False).to(grad.dtype)
    else:
        sums, _ = table_gradient(grad, ids, None, ctx.rows, grad.dtype, 0, ctx.sparse)
    return None, None, None, None, sums, None, None


def _interpolated_backward(
    ctx: Any, grad: Tensor, ids: Tensor, weights: Tensor, slopes: Tensor, *inputs: Tensor
) -> tuple[Tensor | None, ...]:
    if needs_aten_backward():
        return backward_through(_bucket_embedding.aten, (*inputs, True, False), ctx.needs_input_grad, [grad])
    feature, indices, _, _, weight = inputs
    grad, grad_feature, grad_weight = grad.reshape(ids.shape[0], grad.shape[-1]), None, None
    if ctx.needs_input_grad[0]:
        low, high = row_logits(grad, ids, weight, None, True, False).unbind(1)
        grad_feature = _feature_gradient(feature, indices, (high - low) * slopes)
    if ctx.needs_input_grad[4]:
        if ctx.sparse:  # A value on a knot does not touch the knot before it.
            ids = ids.masked_fill(weights == 0, -1)
        grad_weight, _ = table_gradient(grad, ids, weights, ctx.rows, grad.dtype, 0, ctx.sparse)
    return grad_feature, None, None, None, grad_weight, None, None


def _aten_bucket_embedding(*args: Any) -> Tensor:
    # PyTorch's own sparse gradients hold an entry per lookup, so these come from the row engine.
    if args[-1] and not is_transformed():
        return _BucketEmbedding.apply(*args)
    return _aten_embed(*args[:-1])[0]


_bucket_embedding: Operator = Operator(
    f"bucket_embedding({_ARGUMENTS}, bool sparse) -> Tensor",
    _BucketEmbedding,
    aten=_aten_bucket_embedding,
    infer=lambda *args: _embed.op(*args[:-1])[0],
)


class BucketEmbedding(TableModule):
    """A learnt vector for each bucket of each column: `(*, C)` features to `(*, F, embedding_dim)`.

    NaN has a row of its own in each column, which starts at zero. The other rows start from a normal of
    standard deviation 0.02. Features may have any dtype, and the result has that of `weight`.

    Args:
        bucketize: the boundaries. A copy of it becomes the submodule `bucketize`.
        interpolate: learn a vector for each knot instead, and blend the two around a value. The result is
            then continuous, differentiable in the feature, and flat outside the outer knots. The knots are
            the distinct finite boundaries, and after `from_quantiles` also the least and the greatest value.
        sparse: give `weight` a sparse gradient, with one sorted entry per touched row.
    """

    def __init__(
        self,
        bucketize: BatchBucketize,
        embedding_dim: int,
        *,
        interpolate: bool = False,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(sparse)
        if not isinstance(bucketize, BatchBucketize):
            raise TypeError(f"bucketize must be a BatchBucketize, got {type(bucketize).__name__}")
        check_integer("embedding_dim", embedding_dim, 1)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be a floating-point type, got {dtype}")
        if interpolate and not bucketize.is_fitted & 1:
            for position in (bucketize.knot_lengths < 2).nonzero().flatten().tolist():
                raise ValueError(
                    f"interpolate needs two distinct finite boundaries, but list {position} has fewer"
                )
        self.embedding_dim, self.interpolate = embedding_dim, bool(interpolate)
        rows = _table_rows(*self._lists(bucketize.fixed_state()), self.interpolate)
        if device is None and not bucketize.indices.is_cpu:
            device = bucketize.indices.device
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim, device=device, dtype=dtype))
        self.bucketize = copy.deepcopy(bucketize).to(self.weight.device)
        self.reset_parameters()

    def _lists(self, state: Any) -> tuple[Tensor, Tensor]:
        return (
            (state["knots"], state["knot_lengths"])
            if self.interpolate
            else (state["boundaries"], state["lengths"])
        )

    @property
    def offsets(self) -> Tensor:
        """`(F + 1,)`: list f owns `weight[offsets[f] : offsets[f + 1]]`, whose last row is that of NaN."""
        _, lengths = self._lists(self.bucketize.fixed_state())
        return F.pad((lengths + (1 if self.interpolate else 2)).cumsum(0), (1, 0))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_(std=0.02)
        nan_rows = self.offsets[1:].to(self.weight.device) - 1
        is_nan_row = nan_rows.new_zeros(len(self.weight), dtype=torch.bool).index_fill_(0, nan_rows, True)
        weight, is_nan_row = matching_parts(self.weight, is_nan_row)
        weight.masked_fill_(is_nan_row[:, None], 0)

    def forward(self, feature: Tensor) -> Tensor:
        state, weight = self.bucketize.state_for(feature), self.weight
        boundaries, lengths = self._lists(state)
        check_feature(feature, boundaries)
        check_tensor("weight", weight, FLOATS, feature)
        if self.sparse and not weight.is_leaf and not is_transformed():
            raise ValueError("with sparse=True, weight must be a leaf tensor")
        if feature.requires_grad and not self.interpolate:
            feature = feature.detach()
        return _bucket_embedding(
            feature, state["indices"], boundaries, lengths, weight, self.interpolate, self.sparse
        )

    def extra_repr(self) -> str:
        return f"embedding_dim={self.embedding_dim}, interpolate={self.interpolate}, sparse={self.sparse}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Makes room for the table of the saved boundaries."""
        state = self.bucketize._state_after_loading(state_dict, prefix + "bucketize.")
        rows = _table_rows(*self._lists(state), self.interpolate)
        if rows != len(self.weight):
            shape, saved = (
                (rows, self.embedding_dim),
                getattr(state_dict.get(prefix + "weight"), "shape", None),
            )
            if saved != shape:
                raise ValueError(f"the saved boundaries need a saved weight of shape {shape}, got {saved}")
            replace_rows(self.weight, self.weight.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
