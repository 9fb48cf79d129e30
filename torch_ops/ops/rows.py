"""The row engine: logits of a few table rows per example, and the gradients that flow back to them.

N examples, K rows each, D features. An id of -1 means no row. `csrc/common/rows.h` describes the kernels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import HALVES, accumulator_dtype
from .._core.ids import checked_ids, masked, where_present
from .._core.private import is_transformed, sparse_rows
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]` for a 2-D table, in the dtype that it is summed in."""
    if table.dtype in HALVES and table.requires_grad and torch.is_grad_enabled():
        table = table.float()  # Otherwise PyTorch would sum the table's gradient in half precision.
    rows = torch.embedding(table, ids)
    return rows.float() if rows.dtype in HALVES else rows


def _dense_row_logits(
    input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, may_be_absent: bool
) -> Tensor:
    ids = checked_ids(ids, weight.shape[0], -1 if may_be_absent else None, "ids")
    input = input.to(accumulator_dtype(weight.dtype))
    present = where_present(ids) if may_be_absent and ids.shape[1] else None
    if present is not None and not torch.is_grad_enabled():
        ids = ids.clamp(min=0)
    elif present is not None:
        # An absent id borrows a row that the example uses anyway, so no NaN travels through it.
        stand_in = ids.amax(1, keepdim=True)
        ids, input = torch.where(present, ids, stand_in.clamp(min=0)), torch.where(stand_in >= 0, input, 0)
    logits = torch.bmm(gather_rows(weight, ids), input.unsqueeze(2)).squeeze(2)
    if bias is not None:
        logits = logits + gather_rows(bias.reshape(-1, 1), ids).squeeze(2)
    return masked(logits, present)


def _bag_sums(table: Tensor, ids: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Sums `weights * table[ids]` over the runs that begin at `starts`, without holding the terms."""
    if not table.shape[1] or not starts.shape[0]:
        return table.new_zeros(starts.shape[0], table.shape[1])
    return torch.embedding_bag(table, ids, starts, per_sample_weights=weights)[0]


def _aten_weighted_row_sums(weight: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    ids, weight, weights = checked_ids(ids, weight.shape[0], -1, "ids"), weight.detach(), weights.detach()
    if (present := where_present(ids)) is None:
        starts, ids, weights = (
            torch.arange(ids.shape[0], device=ids.device) * ids.shape[1],
            ids.flatten(),
            weights.flatten(),
        )
    else:
        counts, kept = present.sum(1), present.flatten().nonzero()[:, 0]
        starts, ids, weights = counts.cumsum(0) - counts, ids.take(kept), weights.take(kept)
    if weight.dtype in HALVES or not weight.is_contiguous():
        weight, ids = gather_rows(weight, ids), torch.arange(ids.shape[0], device=ids.device)
    return _bag_sums(weight, ids, starts, weights)


def _group_by_row(ids: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions in `ids` in order of row, the touched rows, and where each begins in that order."""
    bits = ids.numel().bit_length()
    if not (ids.is_cpu and rows << bits < 2**63):
        sorted_ids, order = ids.flatten().sort(stable=True)
        absent = int((sorted_ids < 0).sum())
        touched, counts = sorted_ids[absent:].unique_consecutive(return_counts=True)
        return order[absent:], touched, counts.cumsum(0) - counts
    # NumPy's sort of packed keys is vectorised, and ten times faster than PyTorch's on the CPU.
    keys = np.sort(ids.numpy().ravel() << bits | np.arange(ids.numel()))
    keys = keys[keys.searchsorted(0) :]
    sorted_rows, is_first = keys >> bits, np.ones(len(keys), dtype=bool)
    is_first[1:] = sorted_rows[1:] != sorted_rows[:-1]
    starts = is_first.nonzero()[0]
    return (
        torch.from_numpy(keys & (1 << bits) - 1),
        torch.from_numpy(sorted_rows[starts]),
        torch.from_numpy(starts),
    )


def aten_row_sums(sources: Tensor, ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The distinct ones of the checked, 1-D `ids`, and for each the sum of its `sources`."""
    order, touched, starts = _group_by_row(ids, rows)
    return touched, _bag_sums(sources.contiguous(), order, starts, None)


def _as_gradient(sums: Tensor, touched: Tensor, rows: int, dtype: torch.dtype, sparse: bool) -> Tensor:
    values, shape = sums.to(dtype), (rows, *sums.shape[1:])
    if sparse:
        return sparse_rows(touched[None].clone(), values, shape, is_coalesced=True)
    return values.new_zeros(shape).index_copy_(0, touched, values)


def _aten_table_gradient(
    sources: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    bias_dim: int,
    sparse: bool,
) -> tuple[Tensor, Tensor]:
    sources = sources.detach().to(accumulator_dtype(dtype)).contiguous()
    order, touched, starts = _group_by_row(checked_ids(ids, rows, -1, "ids"), rows)
    factors = None if weights is None else weights.detach().take(order)
    examples = order // ids.shape[1] if ids.shape[1] > 1 else order
    grad_weight = _as_gradient(_bag_sums(sources, examples, starts, factors), touched, rows, dtype, sparse)
    if not bias_dim:
        return grad_weight, sources.new_empty(0, dtype=dtype)
    bias_sums = _bag_sums(sources.new_ones(len(sources), 1), examples, starts, factors)
    return grad_weight, _as_gradient(
        bias_sums if bias_dim == 2 else bias_sums[:, 0], touched, rows, dtype, sparse
    )


def _aten_ragged_table_gradient(
    sources: Tensor,
    ids: Tensor,
    source_rows: Tensor,
    weights: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    sparse: bool,
) -> Tensor:
    sources = sources.detach().to(accumulator_dtype(dtype)).contiguous()
    order, touched, starts = _group_by_row(checked_ids(ids, rows, -1, "ids"), rows)
    factors = None if weights is None else weights.detach().take(order)
    owners = checked_ids(source_rows.take(order), len(sources), None, "source_rows")
    return _as_gradient(_bag_sums(sources, owners, starts, factors), touched, rows, dtype, sparse)


def fake_table_gradient(
    like: Tensor, rows: int, features: int, dtype: torch.dtype, bias_dim: int
) -> tuple[Tensor, Tensor]:
    bias_shape = ((0,), (rows,), (rows, 1))[bias_dim]
    return like.new_empty((rows, features), dtype=dtype), like.new_empty(bias_shape, dtype=dtype)


_row_logits = Kernel(
    "_row_logits(Tensor input, Tensor ids, Tensor weight, Tensor? bias, bool may_be_absent) -> Tensor",
    fake=lambda input, ids, weight, *_: input.new_empty(ids.shape, dtype=accumulator_dtype(weight.dtype)),
    aten=_dense_row_logits,
)

# (N, D): sum_j weights[n, j] * weight[ids[n, j]]. `weights` and the result are in the accumulator's dtype.
weighted_row_sums = Kernel(
    "_weighted_row_sums(Tensor weight, Tensor ids, Tensor weights) -> Tensor",
    fake=lambda weight, ids, weights: weights.new_empty(ids.shape[0], weight.shape[1]),
    aten=_aten_weighted_row_sums,
)


def _fake_table_gradient(
    sources: Tensor, ids: Tensor, weights: Any, rows: int, dtype: torch.dtype, bias_dim: int, sparse: bool
) -> tuple[Tensor, Tensor]:
    weight, bias = fake_table_gradient(sources, rows, sources.shape[1], dtype, bias_dim)
    if sparse:
        weight = weight.new_empty(weight.shape, layout=torch.sparse_coo)
        bias = bias.new_empty(bias.shape, layout=torch.sparse_coo) if bias_dim else bias
    return weight, bias


# The segment sum. Row ids[n, j] of the first result gets weights[n, j] * sources[n], and that of the second,
# which has `bias_dim` dimensions (0: it is empty), gets weights[n, j]. No `weights` means ones. Both have
# `rows` rows of `dtype`; sparse ones have one sorted entry per touched row.
table_gradient = Kernel(
    "_table_gradient(Tensor sources, Tensor ids, Tensor? weights, SymInt rows, ScalarType dtype,"
    " int bias_dim, bool sparse) -> (Tensor, Tensor)",
    fake=_fake_table_gradient,
    aten=_aten_table_gradient,
)

# The same for bags of any length: row ids[m] gets weights[m] * sources[source_rows[m]]. There is no bias.
ragged_table_gradient = Kernel(
    "_ragged_table_gradient(Tensor sources, Tensor ids, Tensor source_rows, Tensor? weights, SymInt rows,"
    " ScalarType dtype, bool sparse) -> Tensor",
    fake=lambda sources, ids, source_rows, weights, rows, dtype, sparse: _fake_table_gradient(
        sources, ids, weights, rows, dtype, bias_dim=0, sparse=sparse
    )[0],
    aten=_aten_ragged_table_gradient,
)


class _RowLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        ids: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        may_be_absent: bool,
        sparse: bool,
    ) -> Tensor:
        ctx.save_for_backward(input, ids, weight, bias)
        ctx.may_be_absent, ctx.sparse = may_be_absent, sparse
        return _row_logits(input, ids, weight, bias, may_be_absent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, ids, weight, bias = ctx.saved_tensors
        if needs_aten_backward():
            sparse = False  # A sparse gradient cannot be differentiated.
            args = (input, ids, weight, bias, ctx.may_be_absent, sparse)
            return backward_through(row_logits.aten, args, ctx.needs_input_grad, [grad])
        needs_input, _, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        grad_input = weighted_row_sums(weight, ids, grad).to(input.dtype) if needs_input else None
        grad_weight = grad_bias = None
        if needs_weight or needs_bias:
            sources, bias_dim = input if needs_weight else input[:, :0], bias.dim() if needs_bias else 0
            grad_weight, grad_bias = table_gradient(
                sources, ids, grad, weight.shape[0], weight.dtype, bias_dim, ctx.sparse
            )
        return (
            grad_input,
            None,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            None,
            None,
        )


def aten_row_logits(
    input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, may_be_absent: bool, sparse: bool
) -> Tensor:
    # PyTorch's own sparse gradients hold an entry per lookup, so these come from the engine's ATen passes.
    if sparse and not is_transformed():
        return _RowLogits.apply(input, ids, weight, bias, may_be_absent, sparse)
    return _dense_row_logits(input, ids, weight, bias, may_be_absent)


# (N, K): input[n] . weight[ids[n, j]] + bias[ids[n, j]], in the accumulator's dtype; 0 for an absent id.
row_logits: Operator = Operator(
    "row_logits(Tensor input, Tensor ids, Tensor weight, Tensor? bias, bool may_be_absent,"
    " bool sparse) -> Tensor",
    _RowLogits,
    aten=aten_row_logits,
    infer=lambda input, ids, weight, bias, may_be_absent, sparse: _row_logits.op(
        input, ids, weight, bias, may_be_absent
    ),
)


def _dense_lookup(table: Tensor, ids: Tensor) -> Tensor:
    present = where_present(ids)
    rows = gather_rows(
        table if table.dim() == 2 else table[:, None], ids if present is None else ids.clamp(min=0)
    )
    rows = masked(rows, None if present is None else present[:, None])
    return rows if table.dim() == 2 else rows[:, 0]


class _LookupRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(table, ids)
        ctx.sparse = sparse
        return _dense_lookup(table, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, ids = ctx.saved_tensors
        if needs_aten_backward():
            return backward_through(lookup_rows.aten, (table, ids, False), ctx.needs_input_grad, [grad])
        layout = dict(rows=table.shape[0], dtype=table.dtype, sparse=ctx.sparse)
        if table.dim() == 2:
            grad_table, _ = table_gradient(grad, ids[:, None], weights=None, bias_dim=0, **layout)
        else:
            column = grad[:, None]
            _, grad_table = table_gradient(column[:, :0], ids[:, None], weights=column, bias_dim=1, **layout)
        return grad_table, None, None


def aten_lookup_rows(table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
    return (
        _LookupRows.apply(table, ids, sparse)
        if sparse and not is_transformed()
        else _dense_lookup(table, ids)
    )


# table[ids] for a weight or a bias and 1-D ids, in the accumulator's dtype; zeros for an absent id.
lookup_rows: Operator = Operator(
    "lookup_rows(Tensor table, Tensor ids, bool sparse) -> Tensor",
    _LookupRows,
    aten=aten_lookup_rows,
    infer=lambda table, ids, sparse: _dense_lookup(table, ids),
)
