"""`batch_bucketize` and its ATen version. `csrc/common/batch_bucketize.h` describes the kernels.

F lists of boundaries lie end to end in one tensor. List f has `lengths[f]` entries and serves column
`indices[f]` of the feature.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import FLOATS, accumulator_dtype, check_shape, check_tensor
from .._core.ids import checked_ids, require
from .._core.registration import Kernel, Operator

NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDEX_TYPES = (torch.int64, torch.int32)


def check_feature(feature: Tensor, boundaries: Tensor | None) -> None:
    check_tensor("feature", feature, NUMBERS, boundaries)
    if feature.dim() == 0:
        raise ValueError("feature must have shape (*, columns), got a scalar")


def check_layout(indices: Tensor, boundaries: Tensor, lengths: Tensor) -> None:
    """The checks on lists that need no data."""
    check_tensor("boundaries", boundaries, NUMBERS)
    check_tensor("indices", indices, INDEX_TYPES, boundaries)
    check_tensor("lengths", lengths, INDEX_TYPES, boundaries)
    for name, vector in (("boundaries", boundaries), ("indices", indices)):
        if vector.dim() != 1:
            raise ValueError(f"{name} must have one dimension, got shape {tuple(vector.shape)}")
    check_shape("lengths", lengths, indices.shape)


def check_lengths(lengths: Tensor, total: int) -> None:
    valid = (lengths >= 0) & (lengths <= 2**31 - 1)
    require(valid, lambda: ValueError(f"lengths must be in [0, 2**31), got {lengths[~valid][0].item()}"))
    require(
        lengths.sum() == total,
        lambda: ValueError(f"lengths must add up to the {total} boundaries, got {lengths.sum().item()}"),
    )


def check_order(boundaries: Tensor, lengths: Tensor) -> None:
    owners = torch.repeat_interleave(lengths, output_size=len(boundaries))
    valid = boundaries == boundaries
    valid[1:] &= (boundaries[:-1] <= boundaries[1:]) | (owners[:-1] != owners[1:])
    problem = "boundaries must be sorted and free of NaN, but list {} is not"
    require(valid, lambda: ValueError(problem.format(owners[~valid][0].item())))


def _saturated(reals: Tensor) -> Tensor:
    """Whole reals as int64. NaN becomes the greatest."""
    is_past = ~(reals < 2.0**63)
    return torch.where(is_past, 2**63 - 1, reals.masked_fill(is_past, 0).clamp(min=-(2.0**63)).long())


def _search(
    values: Tensor, boundaries: Tensor, lengths: Tensor, search: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Calls `search` on `values` (F, N) and boundaries of one dtype, in which `boundary < value` is as it was."""
    values = values.to(accumulator_dtype(values.dtype)) if values.is_floating_point() else values.long()
    if values.is_floating_point() == boundaries.is_floating_point():
        return search(values, boundaries.to(values.dtype), lengths)
    # Between reals and integers, the integers decide. Reals outside their range need a word of their own.
    if values.is_floating_point():
        buckets = search(_saturated(values.ceil()), boundaries.long(), lengths)
        return torch.where(values < 2.0**63, buckets, lengths[:, None].int())
    boundaries = boundaries.to(accumulator_dtype(boundaries.dtype))
    below = F.pad((boundaries < -(2.0**63)).long().cumsum(0), (1, 0))
    ends = lengths.cumsum(0)
    least = (below[ends] - below[ends - lengths]).int()
    return torch.maximum(search(values, _saturated(boundaries.floor()), lengths), least[:, None])


def _search_padded(values: Tensor, keys: Tensor, lengths: Tensor, longest: int) -> Tensor:
    if len(keys) == longest * len(values):
        return torch.searchsorted(keys.contiguous().view(len(values), longest), values, out_int32=True)
    table = keys.new_full((len(values), longest), torch.inf if keys.is_floating_point() else 2**63 - 1)
    table.masked_scatter_(torch.arange(longest, device=keys.device) < lengths[:, None], keys)
    return torch.searchsorted(table, values, out_int32=True).clamp_(max=lengths.int()[:, None])


def _bisect(values: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
    """Needs no longest length, and nothing that ONNX lacks: every list takes a step for each bit of the total."""
    ends = lengths.cumsum(0)[:, None]
    starts = ends - lengths[:, None]
    passed = starts.expand(values.shape)  # the position of the first boundary that is not known to be below
    padded = torch.cat([keys.new_zeros(1), keys])
    for bit in reversed(range(int(keys.shape[0]).bit_length())):
        further = torch.minimum(passed + 2**bit, ends)
        last = padded.gather(0, further.flatten()).view(values.shape)
        passed = torch.where(values <= last, passed, further)
    return (passed - starts).int()


def _by_column(
    feature: Tensor,
    indices: Tensor,
    boundaries: Tensor,
    lengths: Tensor,
    search: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    if feature.dim() != 2:
        matrix = feature.reshape(math.prod(feature.shape[:-1]), feature.shape[-1])
        buckets = _by_column(matrix, indices, boundaries, lengths, search)
        return buckets.view(*feature.shape[:-1], indices.shape[0])
    return _search(feature.t().index_select(0, indices), boundaries, lengths, search).t().contiguous()


def _aten_batch_bucketize(
    feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, checks_order: bool
) -> Tensor:
    columns, total = feature.shape[-1], boundaries.shape[0]
    # On the CPU, plain lists are the quickest way to see that all is well. A GPU is never waited for.
    sizes, used = (lengths.tolist(), indices.tolist()) if feature.is_cpu else ([], [])
    if not (sizes and min(sizes) >= 0 and sum(sizes) == total and min(used) >= 0 and max(used) < columns):
        checked_ids(indices, columns, None, "indices")
        check_lengths(lengths, total)
    if checks_order:
        check_order(boundaries, lengths)
    pads_little = sizes and max(sizes) * len(sizes) <= 4 * total + feature.numel()
    search = functools.partial(_search_padded, longest=max(sizes)) if pads_little else _bisect
    return _by_column(feature, indices, boundaries, lengths, search)


def _map_batch_bucketize(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    if all(dim is None for dim in dims[1:]):
        return find_buckets(args[0].movedim(dims[0], 0), *args[1:]), 0
    calls = (
        [arg if dim is None else arg.select(dim, i) for arg, dim in zip(args, dims)]
        for i in range(info.batch_size)
    )
    return torch.stack([find_buckets(*call) for call in calls]), 0


_ARGUMENTS = (
    "(Tensor feature, Tensor indices, Tensor boundaries, Tensor lengths, bool checks_order) -> Tensor"
)

# For the modules, whose lists were checked when they were built.
find_buckets: Kernel = Kernel(
    "_batch_bucketize" + _ARGUMENTS,
    fake=lambda feature, indices, *_: feature.new_empty(
        (*feature.shape[:-1], indices.shape[0]), dtype=torch.int32
    ),
    aten=_aten_batch_bucketize,
    vmap=_map_batch_bucketize,
    portable=lambda feature, indices, boundaries, lengths, checks_order: _by_column(
        feature, indices, boundaries, lengths, _bisect
    ),
)


class _BatchBucketize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, checks_order: bool
    ) -> Tensor:
        buckets = find_buckets(feature, indices, boundaries, lengths, checks_order)
        ctx.mark_non_differentiable(buckets)
        return buckets

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * 5


_batch_bucketize = Operator(
    "batch_bucketize" + _ARGUMENTS,
    _BatchBucketize,
    aten=find_buckets,
    infer=find_buckets.op,
    portable="it checks its lists at each call; use the module BatchBucketize",
)


def batch_bucketize(feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor) -> Tensor:
    """The bucket of each chosen column, in a list of boundaries of its own, as in Caffe2's `BatchBucketize`.

    A value on a boundary goes to the lower bucket, and NaN to the last. Integers are compared exactly. Real
    boundaries are rounded to a real feature's precision, but not below float32.

    Args:
        feature: `(*, C)`, real or integer.
        indices: `(F,)`, int32 or int64: the column that each list serves. They may repeat.
        boundaries: the F sorted lists, end to end.
        lengths: `(F,)`, int32 or int64: the length of each list.

    Returns:
        `(*, F)`, int32: how many boundaries of list f lie below `feature[..., indices[f]]`.

    Example:
        >>> feature = torch.tensor([[3.0, 10.0], [float("nan"), 11.0]])
        >>> boundaries, lengths = torch.tensor([1.0, 3.0, 10.0]), torch.tensor([2, 1])
        >>> torch_ops.batch_bucketize(feature, torch.tensor([0, 1]), boundaries, lengths).tolist()
        [[1, 0], [2, 1]]
    """
    check_layout(indices, boundaries, lengths)
    check_feature(feature, boundaries)
    return _batch_bucketize(feature, indices, boundaries, lengths, checks_order=True)
