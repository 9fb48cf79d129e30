"""The hierarchical sigmoid: a class's probability is a product of yes-or-no decisions on its tree path."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.ids import checked_ids, where_present
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from ..trees import Tree
from ..trees.walks import complete_edges, path_edges
from . import conventions, row_losses
from .conventions import IDS, as_rows, reduce_losses, softplus
from .rows import aten_row_logits


def hsigmoid_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    tree: Tree | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    sparse: bool = False,
) -> Tensor:
    """The exact negative log-likelihood of `target` under a binary tree of V classes, in O(depth) each.

    `sigmoid(input . weight[node] + bias[node])` is the chance of bit 1 at a node.

    Args:
        input: `(*, D)`.
        target: int64 or int32 `(*)`, with classes in `[0, V)` or `ignore_index`.
        weight: `(V - 1, D)`, a row per inner node.
        bias: `(V - 1,)`, `(V - 1, 1)` or None.
        tree: by default `Tree.complete(V)`.
        sample_weight: `(*)`, scales each example's loss.
        ignore_index: such a target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        A scalar, or `(*)` with `reduction="none"`. It is float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(16).expand(4, 16), torch.randn(3, 16)
        >>> losses = torch_ops.hsigmoid_loss(input, torch.arange(4), weight, reduction="none")
        >>> round((-losses).exp().sum().item(), 4)
        1.0
    """
    conventions.check_table(input, weight, bias, sparse)
    target = conventions.checked_target(input, target, multi_target=None)
    conventions.check_options(input, sample_weight, ignore_index, reduction)
    parent_edges = None if tree is None else checked_parent_edges(tree, weight)
    return checked_hsigmoid_loss(
        input, target, weight, bias, parent_edges, sample_weight, ignore_index, reduction, sparse
    )


def checked_parent_edges(tree: Tree, weight: Tensor) -> Tensor:
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a Tree, got {type(tree).__name__}")
    edges = tree.parent_edges.to("meta") if weight.is_meta else tree.parent_edges
    check_tensor("tree", edges, IDS, weight)
    if edges.shape[0] != 2 * weight.shape[0] + 1:
        classes = tree.num_classes
        raise ValueError(
            f"weight must have {classes - 1} rows for a tree of {classes} classes, got {weight.shape[0]}"
        )
    return edges


def edge_losses(logits: Tensor, edges: Tensor) -> Tensor:
    """-log of the chance of taking each edge, and 0 for edge -1."""
    return torch.where(edges >= 0, softplus(logits * (1 - 2 * (edges & 1))), 0)


class _Call(NamedTuple):
    """The operator's arguments."""

    input: Tensor  # (*, D)
    target: Tensor  # (*)
    weight: Tensor
    bias: Tensor | None
    parent_edges: Tensor | None  # None for the complete tree
    sample_weight: Tensor | None
    ignore_index: int
    reduction: str
    sparse: bool


_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor weight, Tensor? bias, Tensor? parent_edges, Tensor? sample_weight,"
    " int ignore_index, str reduction"
)


def _aten_hsigmoid_loss(*args: Any) -> Tensor:
    input, target, weight, bias, parent_edges, sample_weight, ignore_index, reduction, sparse = args
    classes = weight.shape[0] + 1
    target = checked_ids(target, classes, ignore_index, "target")
    leaves = target.flatten()
    edges = complete_edges(leaves, classes) if parent_edges is None else path_edges(leaves, parent_edges)
    logits = aten_row_logits(as_rows(input), edges >> 1, weight, bias, may_be_absent=True, sparse=sparse)
    losses = edge_losses(logits, edges).sum(1).view(target.shape)
    return reduce_losses(losses, where_present(target), sample_weight, reduction)


def _recorded_steps(weight: Tensor, parent_edges: Tensor | None) -> int:
    """How much of each path the forward pass saves. The backward pass redoes the rest of a longer one."""
    nodes = int(weight.shape[0])
    return nodes.bit_length() if parent_edges is None else min(2 * nodes.bit_length() + 4, nodes)


def _fake_forward(input: Tensor, target: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *_, reduction, width, needs_grad_input = others
    return row_losses.fake_forward(input, weight, reduction, width, needs_grad_input)


_forward = Kernel(
    f"_hsigmoid_loss_forward({_ARGUMENTS}, int width, bool needs_grad_input) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
).op

_backward = row_losses.backward_kernel(
    "_hsigmoid_loss_backward", "Tensor target, Tensor? bias, Tensor? parent_edges, int ignore_index"
)


class _HsigmoidLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        input, target, weight, bias, parent_edges, sample_weight, ignore_index, reduction, sparse = args
        tensors = input, target, weight, bias, parent_edges, sample_weight
        width, needs_grad_input = _recorded_steps(weight, parent_edges), ctx.needs_input_grad[0]
        loss, rows, reals = _forward(*tensors, ignore_index, reduction, width, needs_grad_input)
        ctx.save_for_backward(*tensors, rows, reals)
        ctx.options = ignore_index, reduction, sparse
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, rows, reals = ctx.saved_tensors
        call, needs = _Call(*tensors, *ctx.options), ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(checked_hsigmoid_loss.aten, call._replace(sparse=False), needs, [grad])
        return _backward(
            needs, grad, call, rows, reals, call.target, call.bias, call.parent_edges, call.ignore_index
        )


def _infer(*args: Any) -> Tensor:
    *arguments, _sparse = args
    width, needs_grad_input = 0, False
    loss, _, _ = _forward(*arguments, width, needs_grad_input)
    return loss


checked_hsigmoid_loss: Operator = Operator(
    f"hsigmoid_loss({_ARGUMENTS}, bool sparse) -> Tensor",
    _HsigmoidLoss,
    aten=_aten_hsigmoid_loss,
    infer=_infer,
    traceable=False,  # The paths' length depends on the tree's buffer.
    constants=("sample_weight",),
)
