"""`batch_bucketize` and its ATen version. `csrc/common/bucketize.h` describes the kernels.

F lists of boundaries lie end to end in one tensor. List f has `lengths[f]` entries and serves column
`indices[f]` of the feature.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOATS, accumulator_dtype, check_shape, check_tensor
from .._core.ids import checked_ids, require
from .._core.registration import Kernel, Operator

NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDEX_TYPES = (torch.int64, torch.int32)


def check_feature(feature: Tensor, boundaries: Tensor) -> None:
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


def _as_keys(boundaries: Tensor, dtype: torch.dtype) -> Tensor:
    """Reals go to the nearest real. Otherwise they round down, so that `boundary < x` is decided exactly."""
    if boundaries.is_floating_point() == dtype.is_floating_point:
        return boundaries.to(dtype)
    if not dtype.is_floating_point:
        floor = boundaries.double().floor().clamp(min=-(2.0**63))
        return floor.long().masked_fill(floor >= 2.0**63, 2**63 - 1)
    nearest = boundaries.to(dtype)
    is_above = (nearest >= 2.0**63) | (nearest.long() > boundaries)
    return torch.where(is_above, nearest.nextafter(nearest.new_full((), -torch.inf)), nearest)


def _search_padded(columns: Tensor, keys: Tensor, lengths: Tensor, longest: int) -> Tensor:
    if len(keys) == longest * len(columns):
        return torch.searchsorted(keys.view(len(columns), longest), columns, out_int32=True)
    table = keys.new_full((len(columns), longest), torch.inf if keys.is_floating_point() else 2**63 - 1)
    table.masked_scatter_(torch.arange(longest, device=keys.device) < lengths[:, None], keys)
    return torch.searchsorted(table, columns, out_int32=True).clamp_(max=lengths.int()[:, None])


def _search_ranks(columns: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
    """Needs no longest length: numbered by list and then by rank among all keys, the lists sort as one."""
    ordered, span = keys.sort().values, len(keys) + 1
    owners = torch.repeat_interleave(lengths.long(), output_size=len(keys))
    codes = owners * span + torch.searchsorted(ordered, keys)
    firsts = torch.arange(len(columns), device=keys.device)[:, None] * span
    positions = torch.searchsorted(codes, torch.searchsorted(ordered, columns).add_(firsts))
    return positions.sub_((lengths.cumsum(0) - lengths)[:, None]).int()


def _aten_search(
    feature: Tensor, indices: Tensor, boundaries: Tensor, lengths: Tensor, checks_order: bool
) -> Tensor:
    shape, total = feature.shape, boundaries.shape[0]
    # On the CPU, plain lists are the quickest way to see that all is well. A GPU is never waited for.
    sizes, used = (lengths.tolist(), indices.tolist()) if feature.is_cpu else ([], [])
    if not (sizes and min(sizes) >= 0 and sum(sizes) == total and min(used) >= 0 and max(used) < shape[-1]):
        checked_ids(indices, shape[-1], None, "indices")
        check_lengths(lengths, total)
    if checks_order:
        check_order(boundaries, lengths)

    dtype = accumulator_dtype(feature.dtype) if feature.is_floating_point() else torch.int64
    matrix = feature if len(shape) == 2 else feature.reshape(shape[:-1].numel(), shape[-1])
    columns, keys = matrix.t().index_select(0, indices).to(dtype), _as_keys(boundaries, dtype).contiguous()
    if sizes and max(sizes) * len(sizes) <= 4 * total + columns.numel():
        buckets = _search_padded(columns, keys, lengths, max(sizes))
    else:
        buckets = _search_ranks(columns, keys, lengths)
    if dtype == torch.int64 and boundaries.is_floating_point():  # No key stands for one below all integers.
        below = torch.nn.functional.pad((boundaries.double() < -(2.0**63)).cumsum(0), (1, 0))
        ends = lengths.cumsum(0)
        buckets.clamp_(min=(below[ends] - below[ends - lengths]).int()[:, None])
    buckets = buckets.t().contiguous()
    return buckets if len(shape) == 2 else buckets.view(*shape[:-1], len(indices))


def _map_search(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    if all(dim is None for dim in dims[1:]):
        return find_buckets(args[0].movedim(dims[0], 0), *args[1:]), 0
    calls = (
        [arg if dim is None else arg.select(dim, i) for arg, dim in zip(args, dims)]
        for i in range(info.batch_size)
    )
    return torch.stack([find_buckets(*call) for call in calls]), 0


_ARGUMENTS = "(Tensor feature, Tensor indices, Tensor boundaries, Tensor lengths, bool check_order) -> Tensor"

find_buckets: Kernel = Kernel(
    "_batch_bucketize" + _ARGUMENTS,
    fake=lambda feature, indices, *_: feature.new_empty(
        (*feature.shape[:-1], indices.shape[0]), dtype=torch.int32
    ),
    aten=_aten_search,
    vmap=_map_search,
)


class _BatchBucketize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        buckets = find_buckets(*args)
        ctx.mark_non_differentiable(buckets)
        return buckets

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * 5


_batch_bucketize = Operator(
    "batch_bucketize" + _ARGUMENTS, _BatchBucketize, aten=find_buckets, infer=find_buckets.op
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
    """
    check_layout(indices, boundaries, lengths)
    check_feature(feature, boundaries)
    return _batch_bucketize(feature, indices, boundaries, lengths, True)
