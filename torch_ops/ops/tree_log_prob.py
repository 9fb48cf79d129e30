"""The log-probabilities of all of a tree's classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.registration import Kernel, Operator, backward_through
from ..trees.walks import sums_from_root


def _aten_log_prob(
    input: Tensor, weight: Tensor, bias: Tensor | None, parent_edges: Tensor, edge_vertices: Tensor
) -> Tensor:
    dtype = accumulator_dtype(weight.dtype)
    logits = weight.to(dtype) @ input.to(dtype).t()  # Examples go last, so the walk moves whole rows.
    if bias is not None:
        logits = logits + bias.reshape(-1, 1)
    return leaf_log_probs(logits, parent_edges)


def leaf_log_probs(logits: Tensor, parent_edges: Tensor) -> Tensor:
    """(N, V) from the logits of all inner nodes, (V - 1, N)."""
    edges = torch.arange(2 * logits.shape[0], device=logits.device)
    edge_log_probs = F.logsigmoid(logits.index_select(0, edges >> 1) * (2 * (edges[:, None] & 1) - 1))
    return sums_from_root(edge_log_probs, parent_edges).t().contiguous()


_ARGUMENTS = "Tensor input, Tensor weight, Tensor? bias, Tensor parent_edges, Tensor edge_vertices"

_kernel = Kernel(
    f"_tree_log_prob({_ARGUMENTS}) -> Tensor",
    fake=lambda input, weight, *_: input.new_empty(
        input.shape[0], weight.shape[0] + 1, dtype=accumulator_dtype(weight.dtype)
    ),
    aten=_aten_log_prob,
)


class _LogProb(torch.autograd.Function):
    """Training goes through the loss, so this backward pass is rare, and saves nothing of size N x V."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args)
        return _kernel.op(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return backward_through(tree_log_prob.aten, ctx.saved_tensors, ctx.needs_input_grad, [grad])


# (N, V), in the accumulator's dtype.
tree_log_prob: Operator = Operator(
    f"tree_log_prob({_ARGUMENTS}) -> Tensor", _LogProb, _aten_log_prob, _kernel.op
)
