"""The log-probabilities of all of a tree's classes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.ids import may_look
from .._core.registration import Kernel, Operator, backward_through
from ..trees.walks import damaged_tree, sums_from_root
from .logits import block_size
from .product import product

TREE_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor parent_edges, Tensor edge_vertices,"
    " ScalarType operands"
)


class TreeModel(NamedTuple):
    """What follows the input in `TREE_ARGUMENTS`."""

    weight: Tensor
    bias: Tensor | None
    parent_edges: Tensor
    edge_vertices: Tensor
    operands: torch.dtype  # what input and weight are rounded to


def on_model(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function(input, model, ...)` take an operator's flat arguments."""
    count = len(TreeModel._fields)
    return lambda input, *others: function(input, TreeModel(*others[:count]), *others[count:])


def leaf_log_probs(logits: Tensor, parent_edges: Tensor) -> Tensor:
    """(N, V) from the logits of all inner nodes, (V - 1, N). Examples go last, so the walk moves whole rows."""
    edge_log_probs = F.logsigmoid(torch.stack([-logits, logits], 1).flatten(0, 1))
    return sums_from_root(edge_log_probs, parent_edges).t().contiguous()


def _differentiable_log_prob(input: Tensor, model: TreeModel) -> Tensor:
    logits = product(model.weight, input.t(), model.operands)
    return leaf_log_probs(
        logits if model.bias is None else logits + model.bias.reshape(-1, 1), model.parent_edges
    )


def _descend(input: Tensor, model: TreeModel) -> Tensor:
    """The same without a gradient. It visits each node once, a cache's worth of nodes at a time."""
    weight, bias, _, edge_vertices, operands = model
    nodes, size = weight.shape[0], max(block_size(input, 8 * input.shape[0]), 1024)
    input, children = input.to(accumulator_dtype(weight.dtype)).t(), edge_vertices[:-1].view(nodes, 2)
    result = input.new_empty(nodes + 1, input.shape[1])
    pending, reached = [(edge_vertices[-1:], input.new_zeros(1, input.shape[1]))], 0
    while pending and reached <= 2 * nodes + 1:
        vertices, log_probs = pending.pop()
        reached += len(vertices)
        is_leaf = vertices >= nodes
        if len(leaves := is_leaf.nonzero()[:, 0]):
            result.index_copy_(0, vertices[leaves] - nodes, log_probs.index_select(0, leaves))
            inner = (~is_leaf).nonzero()[:, 0]
            vertices, log_probs = vertices[inner], log_probs.index_select(0, inner)
        for ids, sums in zip(vertices.split(size), log_probs.split(size)) if len(vertices) else ():
            logits = product(weight.index_select(0, ids), input, operands)
            if bias is not None:
                logits += bias.index_select(0, ids).view(-1, 1)
            # The likelier child loses log(1 + exp(-|logit|)), and the other |logit| more.
            likelier = sums - logits.abs().neg_().exp_().log1p_()
            below = input.new_empty(2, *logits.shape)
            torch.sub(likelier, logits.relu(), out=below[0])
            torch.add(likelier, logits.clamp_(max=0), out=below[1])
            pending.append((children.index_select(0, ids).t().flatten(), below.flatten(0, 1)))
    if reached != 2 * nodes + 1:
        raise damaged_tree()
    return result.t().contiguous()


@on_model
def _aten_log_prob(input: Tensor, model: TreeModel) -> Tensor:
    # With few examples, a call for each level costs more than summing each node several times.
    if may_look(input) and not torch.is_grad_enabled() and len(input) > 8:
        return _descend(input, model)
    return _differentiable_log_prob(input, model)


def _fake_log_prob(input: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0] + 1, dtype=accumulator_dtype(weight.dtype))


_kernel = Kernel(f"_tree_log_prob({TREE_ARGUMENTS}) -> Tensor", fake=_fake_log_prob, aten=_aten_log_prob)


class _TreeLogProb(torch.autograd.Function):
    """Training goes through the loss, so this backward pass is rare, and saves nothing of size N x V."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.operands = arguments
        ctx.save_for_backward(*tensors)
        return _kernel.op(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = *ctx.saved_tensors, ctx.operands
        return backward_through(tree_log_prob.aten, arguments, ctx.needs_input_grad, [grad])


# (N, V), in the accumulator's dtype.
tree_log_prob: Operator = Operator(
    f"tree_log_prob({TREE_ARGUMENTS}) -> Tensor", _TreeLogProb, aten=_aten_log_prob, infer=_kernel.op
)


def log_prob_blocks(input: Tensor, model: TreeModel) -> Iterator[tuple[slice, Tensor]]:
    """A few examples at a time, and their log-probabilities. There is a block even if there is no example."""
    size = max(block_size(input, model.weight.shape[0] + 1), 64)
    for first in range(0, max(input.shape[0], 1), size):
        examples = slice(first, first + size)
        yield examples, tree_log_prob(input[examples], *model)
