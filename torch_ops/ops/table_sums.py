"""Differentiable sums over all classes of a table, or of one shard of it, that never hold N x V values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.registration import (
    Kernel,
    backward_through,
    needs_aten_backward,
    save_arguments,
    saved_arguments,
    without_autocast,
)
from .conventions import softplus
from .logits import OUTSIDE, SCHEMA, Logits, dense_logits, on_logits, select, taken_apart
from .table_gradients import (
    Gradients,
    fake_gradients,
    needed_flags,
    returned,
    table_operator,
)
from .table_scan import SUM_COUNT, TableSums, scan, sums_of_chunk, upstream_of


def table_sums(
    logits: Logits, ids: Tensor, wanted: Sequence[str] = ("log_sum",), class_weights: Tensor | None = None
) -> TableSums:
    """The logits at `ids` (N, K), which are in range or -1, and the `wanted` sums over the other classes.

    Leaving those out keeps a tiny loss accurate. The backward pass makes the logits again.
    """
    class_weights = None if class_weights is None else class_weights.detach().to(logits.dtype())
    picked, sums = _table_sums(*logits, ids, class_weights, list(wanted))
    return TableSums(picked, *sums.unbind(1))


def distinct_logits(picked: Tensor, ids: Tensor) -> Tensor:
    """`picked` (N, K) in another order, with OUTSIDE for -1 and for the repeats of an id."""
    if ids.shape[1] > 1:
        ids, order = ids.sort(1)
        picked = picked.gather(1, order)
        ids = torch.cat([ids[:, :1], ids[:, 1:].masked_fill(ids[:, 1:] == ids[:, :-1], -1)], 1)
    return picked.clamp(min=OUTSIDE).masked_fill(ids < 0, OUTSIDE)


def log_normalizer(picked: Tensor, ids: Tensor, log_sum: Tensor) -> Tensor:
    """(N,): the log-sum-exp of the picked logits and the rest."""
    return torch.cat([distinct_logits(picked, ids), log_sum[:, None]], 1).logsumexp(1)


def target_nll(picked: Tensor, ids: Tensor, log_sum: Tensor) -> Tensor:
    """(N, K): -log p of each id, and 0 for -1. The likeliest one's keeps its relative accuracy near 0."""
    if not ids.shape[1]:
        return picked.clone()
    distinct = distinct_logits(picked, ids)
    best, position = distinct.max(1, keepdim=True)
    others = log_sum[:, None]
    if ids.shape[1] > 1:
        others = torch.cat([distinct.scatter(1, position, OUTSIDE), others], 1).logsumexp(1, keepdim=True)
        return (softplus(others - best) + (best - picked)).masked_fill(ids < 0, 0)
    return softplus(others - picked).masked_fill(ids < 0, 0)


def dense_sums(
    logits: Logits, ids: Tensor, class_weights: Tensor | None, wanted: Sequence[str]
) -> tuple[Tensor, Tensor]:
    picked, sums, _ = sums_of_chunk(dense_logits(logits), 0, ids, logits.excluded(), class_weights, wanted)
    return picked, sums


def _forward(
    logits: Logits, ids: Tensor, class_weights: Tensor | None, wanted: list[str]
) -> tuple[Tensor, Tensor]:
    picked, sums, _, _ = scan(
        *logits, ids, class_weights, wanted, upstream=None, weights_rows=False, kept=None
    )
    return picked, sums


def _backward(
    logits: Logits,
    ids: Tensor,
    class_weights: Tensor | None,
    wanted: list[str],
    upstream: Tensor,
    picked: Tensor,
    grad_picked: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    gradients = Gradients(logits, needs)
    counted = (upstream[:, 1:] != 0).any(1) | ((grad_picked != 0) & (ids >= 0)).any(1)
    upstream, picked = upstream.masked_fill(~counted[:, None], 0), picked.masked_fill(~counted[:, None], 0)
    for rows, block in gradients.blocks(counted):
        block_ids = select(ids, rows)
        gradients.scan(block, block_ids, class_weights, wanted, select(upstream, rows))
        gradients.add(rows, block, None, block_ids, select(picked, rows), select(grad_picked, rows))
    return gradients.results()


_ARGUMENTS = f"{SCHEMA}, Tensor ids, Tensor? class_weights, str[] wanted"
_forward_kernel = Kernel(
    f"_table_sums({_ARGUMENTS}) -> (Tensor, Tensor)",
    fake=on_logits(
        lambda logits, ids, *_: (
            ids.new_empty(ids.shape, dtype=logits.dtype()),
            ids.new_empty(ids.shape[0], SUM_COUNT, dtype=logits.dtype()),
        )
    ),
    aten=on_logits(_forward),
)
_backward_kernel = Kernel(
    f"_table_sums_backward({_ARGUMENTS}, Tensor upstream, Tensor picked, Tensor grad_picked, bool[] needs)"
    " -> Tensor[]",
    fake=on_logits(lambda logits, *others: fake_gradients(logits, needs=others[-1])),
    aten=on_logits(_backward),
)


class _TableSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        results = _forward_kernel(*args)
        save_arguments(ctx, [*args, *results])
        return results

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        *args, picked, sums = saved_arguments(ctx)
        if needs_aten_backward():
            dense = without_autocast(on_logits(dense_sums))
            return backward_through(dense, args, ctx.needs_input_grad, [grad_picked, grad_sums])
        logits, (_, _, wanted) = taken_apart(args)
        grads = TableSums(grad_picked, *grad_sums.unbind(1))._asdict()
        names = [*wanted, "log_sum"] if "entropy" in wanted else wanted
        upstream = upstream_of(TableSums(picked, *sums.unbind(1)), **{name: grads[name] for name in names})
        gradients = _backward_kernel(*args, upstream, picked, grad_picked, needs=needed_flags(ctx))
        return tuple(returned(ctx, logits, gradients))


_table_sums = table_operator(
    f"table_sums({_ARGUMENTS}) -> (Tensor, Tensor)",
    _TableSums,
    dense=dense_sums,
    infer=lambda logits, *others: _forward_kernel(*logits, *others),
)
