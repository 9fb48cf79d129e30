"""`embedding_bags`: the sums of bags of rows, for all categorical columns at once.

B bags hold M ids in all. Bag b belongs to column b % F. A term is one id, as a row of the joint table, or -1.
`csrc/common/embedding_bags.h` describes the kernels.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import export
from .._core.checks import (
    FLOATS,
    accumulator_dtype,
    check_choice,
    check_input_dtype,
    check_tensor,
)
from .._core.ids import require
from .._core.private import is_transformed
from .._core.registration import Kernel, Operator, backward_through, is_traced, needs_aten_backward
from .rows import gather_rows, ragged_table_gradient, row_logits, table_gradient

INTEGERS = (torch.int64, torch.int32)
MODES = ("sum", "mean")


def embedding_bags(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor,
    lengths: Tensor | None = None,
    *,
    mode: str = "sum",
    id_weights: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """Looks up F categorical columns, each in a table of its own, and sums the rows of each bag of ids.

    An id of -1 is skipped, and an empty bag gives zeros. An id outside its own table is an `IndexError`.

    Args:
        ids: int64 or int32. Without `lengths` it is `(*, F)`, one id a column. With them it is flat, bag after
            bag in the order of `lengths`.
        weight: `(rows, D)`, the tables end to end.
        offsets: `(F + 1,)`. Table f is `weight[offsets[f] : offsets[f + 1]]`.
        lengths: `(*, F)`, the number of ids in each bag.
        mode: `"sum"`, or `"mean"`, which divides by the number of ids that are not skipped.
        id_weights: a factor for each id's row. It has the shape of `ids`, and a gradient.
        sparse: give `weight` a sparse gradient, with one sorted entry per touched row.

    Returns:
        `(*, F, D)`, in the dtype of `weight`.

    Example:
        >>> weight, offsets = torch.arange(5.0)[:, None], torch.tensor([0, 2, 5])
        >>> torch_ops.embedding_bags(torch.tensor([[1, 0]]), weight, offsets).tolist()
        [[[1.0], [2.0]]]
        >>> torch_ops.embedding_bags(torch.tensor([1, 0, 2]), weight, offsets, torch.tensor([[1, 2]])).tolist()
        [[[1.0], [6.0]]]
    """
    check_tensor("weight", weight, FLOATS)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape (rows, D), got {tuple(weight.shape)}")
    check_tensor("offsets", offsets, INTEGERS, weight)
    if offsets.dim() != 1 or offsets.shape[0] < 2:
        raise ValueError(
            f"offsets must have shape (F + 1,) with at least one table, got {tuple(offsets.shape)}"
        )
    check_choice("mode", mode, MODES)
    check_bags(ids, lengths, id_weights, weight, offsets.shape[0] - 1)
    check_sparse(weight, sparse)
    return sum_bags(ids, weight, offsets, lengths, id_weights, mode, sparse)


def check_bags(
    ids: Tensor, lengths: Tensor | None, id_weights: Tensor | None, weight: Tensor, columns: int
) -> None:
    check_tensor("ids", ids, INTEGERS, weight)
    if lengths is None:
        if not ids.dim() or ids.shape[-1] != columns:
            raise ValueError(f"without lengths, ids must have shape (*, {columns}), got {tuple(ids.shape)}")
    else:
        check_tensor("lengths", lengths, INTEGERS, weight)
        if not lengths.dim() or lengths.shape[-1] != columns:
            raise ValueError(f"lengths must have shape (*, {columns}), got {tuple(lengths.shape)}")
        if ids.dim() != 1:
            raise ValueError(f"with lengths, ids must have one dimension, got shape {tuple(ids.shape)}")
    if id_weights is not None:
        check_tensor("id_weights", id_weights, FLOATS, weight)
        if id_weights.dtype != accumulator_dtype(weight.dtype):
            check_input_dtype("id_weights", id_weights, weight)
        if id_weights.shape != ids.shape:
            shapes = f"{tuple(ids.shape)}, got {tuple(id_weights.shape)}"
            raise ValueError(f"id_weights must have the shape of ids, {shapes}")


def check_sparse(weight: Tensor, sparse: bool) -> None:
    if sparse and not weight.is_leaf and not is_transformed():
        raise ValueError("with sparse=True, weight must be a leaf tensor")


def _first(faults: Tensor) -> int:
    return int(faults.flatten().nonzero()[0])


def _check_lengths(lengths: Tensor, terms: int, columns: int) -> None:
    def negative() -> ValueError:
        bag = _first(lengths < 0)
        return ValueError(f"lengths must not be negative, got {int(lengths[bag])} in column {bag % columns}")

    def wrong_total() -> ValueError:
        ends = F.pad(lengths.clamp(max=terms + 1).cumsum(0), (1, 0))
        problem = f"lengths must add up to the {terms} ids"
        if ends[-1] > terms:
            return ValueError(f"{problem}, but pass that in column {(_first(ends > terms) - 1) % columns}")
        return ValueError(f"{problem}, but reach {int(ends[-1])} at the end of column {columns - 1}")

    require(lengths >= 0, negative)
    require(lengths.clamp(max=terms + 1).sum() == terms, wrong_total)


def locate_ids(ids: Tensor, offsets: Tensor, lengths: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    """(M,) each: the term's row in a joint table of so many `rows`, or -1, and its bag.

    Where values cannot be looked at, bad data gives a row past the table, so that the lookup fails.
    """
    ids, offsets, columns = ids.reshape(-1).long(), offsets.long(), offsets.shape[0] - 1
    can_check = not is_traced(ids) and not is_transformed()
    starts, sizes = offsets[:-1], offsets[1:] - offsets[:-1]
    is_sound = ((starts >= 0) & (offsets[1:] >= starts) & (offsets[1:] <= rows)).all()
    if can_check:
        require(
            is_sound, lambda: ValueError(f"offsets must ascend within [0, {rows}], got {offsets.tolist()}")
        )
    if lengths is None:
        bags = torch.arange(ids.shape[0], device=ids.device)
    else:
        lengths, terms = lengths.reshape(-1).long(), ids.shape[0]
        if can_check:
            _check_lengths(lengths, terms, columns)
        is_sound = is_sound & ((lengths < 0).long().sum() == 0) & (lengths.sum() == terms)
        ends = lengths.cumsum(0).clamp(0, terms)
        bags = (
            ends.new_zeros(terms + 1)
            .scatter_add(0, ends, torch.ones_like(ends))
            .cumsum(0)
            .narrow(0, 0, terms)
        )
    column = bags % columns
    is_valid = (ids >= -1) & (ids < sizes[column])

    def outside() -> IndexError:
        term = _first(~is_valid)
        name = f"ids of column {int(column[term])}"
        return IndexError(f"{name} must be in [0, {int(sizes[column[term]])}), got {int(ids[term])}")

    if can_check:
        require(is_valid, outside)
    return (ids + starts[column]).where(ids >= 0, -1).where(is_valid & is_sound, rows), bags


def _sum_by_bag(terms: Tensor, bags: Tensor, count: int) -> Tensor:
    zeros = terms.new_zeros(count, terms.shape[1])
    if terms.is_cuda and not export.is_for_onnx():  # There, this is the one that adds in a fixed order.
        return zeros.index_put((bags,), terms, accumulate=True)
    return zeros.scatter_add(0, bags[:, None].expand(terms.shape), terms)


def _aten_look_up(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    id_weights: Tensor | None,
    mode: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, bags = locate_ids(ids, offsets, lengths, weight.shape[0])
    shape, is_present = (ids if lengths is None else lengths).shape, (rows >= 0)[:, None]
    table = weight if weight.shape[0] else F.pad(weight, (0, 0, 0, 1))
    sums = gather_rows(table, rows.clamp(min=0)).where(is_present, 0)
    if id_weights is not None:
        sums = sums * id_weights.reshape(-1, 1).to(sums.dtype).where(is_present, 0)
    scales = sums.new_empty(0)
    if lengths is not None:
        sums = _sum_by_bag(sums, bags, math.prod(shape))
        if mode == "mean":
            counts = _sum_by_bag(is_present.to(sums.dtype), bags, math.prod(shape)).clamp(min=1)
            sums, scales = sums / counts, 1 / counts[:, 0]
    output = sums.to(weight.dtype).view(*shape, weight.shape[1])
    return output, rows, bags.new_empty(0) if lengths is None else bags, scales


def _fake_look_up(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    id_weights: Tensor | None,
    mode: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape, is_ragged = (ids if lengths is None else lengths).shape, lengths is not None
    scales = math.prod(shape) if is_ragged and mode == "mean" else 0
    return (
        weight.new_empty((*shape, weight.shape[1])),
        ids.new_empty(ids.numel(), dtype=torch.int64),
        ids.new_empty(ids.numel() if is_ragged else 0, dtype=torch.int64),
        weight.new_empty(scales, dtype=accumulator_dtype(weight.dtype)),
    )


_ARGUMENTS = "Tensor ids, Tensor weight, Tensor offsets, Tensor? lengths, Tensor? id_weights, str mode"

# The sums, and each term's row. With `lengths` also each term's bag, and for "mean" the factor that each bag's
# sum was given. Otherwise those are empty.
_look_up = Kernel(
    f"_embedding_bags_forward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_look_up,
    aten=_aten_look_up,
)

_sums_alone = Kernel(
    f"_embedding_bags({_ARGUMENTS}) -> Tensor",
    fake=lambda *args: _fake_look_up(*args)[0],
    aten=lambda *args: _aten_look_up(*args)[0],
)


def _term_products(grad: Tensor, bags: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    size = max(2**18 // max(grad.shape[1], 1), 1)  # A part at a time, so that no row is held for each term.
    products = [
        row_logits(grad[part], part_rows[:, None], weight.detach(), None, may_be_absent=True, sparse=False)
        for part, part_rows in zip(bags.split(size), rows.split(size))
    ]
    return torch.cat(products)[:, 0]


# (M,): grad[bags[m]] . weight[rows[m]], or 0 for a skipped term.
_ragged_row_logits = Kernel(
    "_ragged_row_logits(Tensor grad, Tensor bags, Tensor rows, Tensor weight) -> Tensor",
    fake=lambda grad, bags, rows, weight: rows.new_empty(rows.shape, dtype=accumulator_dtype(weight.dtype)),
    aten=_term_products,
)


class _EmbeddingBags(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        weight: Tensor,
        offsets: Tensor,
        lengths: Tensor | None,
        id_weights: Tensor | None,
        mode: str,
        sparse: bool,
    ) -> Tensor:
        output, rows, bags, scales = _look_up(ids, weight, offsets, lengths, id_weights, mode)
        ctx.mode, ctx.sparse, ctx.rows = mode, sparse, weight.shape[0]
        # As with `nn.Embedding`, the table may change before the backward pass, unless that reads it.
        is_read = id_weights is not None and id_weights.requires_grad
        ctx.save_for_backward(
            ids, weight if is_read else None, offsets, lengths, id_weights, rows, bags, scales
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, weight, offsets, lengths, id_weights, rows, bags, scales = ctx.saved_tensors
        _, needs_weight, _, _, needs_id_weights, _, _ = ctx.needs_input_grad
        if needs_aten_backward():
            if weight is None:  # The result is linear in the table, so any will do.
                weight = torch.zeros(
                    ctx.rows, grad.shape[-1], dtype=grad.dtype, device=grad.device, requires_grad=True
                )
            sparse = False  # A sparse gradient cannot be differentiated.
            args = (ids, weight, offsets, lengths, id_weights, ctx.mode, sparse)
            return backward_through(sum_bags.aten, args, ctx.needs_input_grad, [grad])
        dtype = grad.dtype
        grad = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        if lengths is not None and ctx.mode == "mean":
            grad = grad * scales[:, None]
        grad_weight = grad_id_weights = None
        if needs_id_weights:
            owners = torch.arange(rows.shape[0], device=rows.device) if lengths is None else bags
            grad_id_weights = (
                _ragged_row_logits(grad, owners, rows, weight).to(id_weights.dtype).view(ids.shape)
            )
        if needs_weight:
            factors = None if id_weights is None else id_weights.reshape(-1).to(accumulator_dtype(dtype))
            if lengths is None:
                factors = None if factors is None else factors[:, None]
                grad_weight, _ = table_gradient(
                    grad, rows[:, None], factors, ctx.rows, dtype, bias_dim=0, sparse=ctx.sparse
                )
            else:
                grad_weight = ragged_table_gradient(grad, rows, bags, factors, ctx.rows, dtype, ctx.sparse)
        return None, grad_weight, None, None, grad_id_weights, None, None


def _aten_embedding_bags(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    id_weights: Tensor | None,
    mode: str,
    sparse: bool,
) -> Tensor:
    # PyTorch's own sparse gradients hold an entry per lookup, so these come from the row engine.
    if sparse and not is_transformed() and not export.is_standalone():
        return _EmbeddingBags.apply(ids, weight, offsets, lengths, id_weights, mode, sparse)
    return _aten_look_up(ids, weight, offsets, lengths, id_weights, mode)[0]


# `embedding_bags` for checked arguments.
sum_bags: Operator = Operator(
    f"embedding_bags({_ARGUMENTS}, bool sparse) -> Tensor",
    _EmbeddingBags,
    aten=_aten_embedding_bags,
    infer=lambda ids, weight, offsets, lengths, id_weights, mode, sparse: _sums_alone.op(
        ids, weight, offsets, lengths, id_weights, mode
    ),
)
