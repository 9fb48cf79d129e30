"""The hierarchical sigmoid: a class's probability is a product of yes-or-no decisions on its tree path."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.ids import checked_ids, where_present
from .._core.registration import Kernel, Operator, backward_through, needs_aten_backward
from ..trees import Tree
from ..trees.walks import complete_edges, path_edges
from . import conventions
from .conventions import IDS, as_rows, needed_gradients, reduce_losses, softplus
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
        input: (*, D).
        target: int64 (*), with classes in [0, V) or `ignore_index`.
        weight: (V - 1, D), a row per inner node.
        bias: (V - 1,) or (V - 1, 1).
        tree: by default `Tree.complete(V)`.
        sample_weight: (*), scales each example's loss.
        ignore_index: such a target has loss 0 and no gradient.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.
    """
    conventions.check_table(input, weight, bias, sparse)
    conventions.check_target(input, target)
    loss = _hsigmoid_loss(
        as_rows(input),
        target if target.dim() == 1 else target.flatten(),
        weight,
        bias,
        None if tree is None else checked_parent_edges(tree, weight),
        conventions.flat_sample_weight(input, sample_weight),
        ignore_index,
        conventions.reduction_code(reduction, ignore_index),
        sparse,
    )
    return conventions.shaped_like_examples(loss, input)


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


def _aten_hsigmoid_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parent_edges: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    sparse: bool,
) -> Tensor:
    classes = weight.shape[0] + 1
    target = checked_ids(target, classes, ignore_index, "target")
    edges = complete_edges(target, classes) if parent_edges is None else path_edges(target, parent_edges)
    logits = aten_row_logits(input, edges >> 1, weight, bias, True, sparse)
    return reduce_losses(edge_losses(logits, edges).sum(1), where_present(target), sample_weight, reduction)


def _recorded_steps(weight: Tensor, parent_edges: Tensor | None) -> int:
    """How much of each path the forward pass saves. The backward pass redoes the rest of a longer one."""
    nodes = int(weight.shape[0])
    return nodes.bit_length() if parent_edges is None else min(2 * nodes.bit_length() + 4, nodes)


_forward = Kernel(
    "_hsigmoid_forward(Tensor input, Tensor target, Tensor weight, Tensor? bias, Tensor? parent_edges,"
    " Tensor? sample_weight, int ignore_index, int reduction, int width, bool needs_direction)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda input, target, weight, *args: conventions.fake_forward(input, weight, *args[-3:]),
).op

_backward = Kernel(
    "_hsigmoid_backward(Tensor grad, Tensor input, Tensor target, Tensor weight, Tensor? bias,"
    " Tensor? parent_edges, Tensor shares, Tensor direction, Tensor rows, Tensor slopes, int ignore_index,"
    " bool needs_weight, int bias_dim, bool sparse) -> (Tensor, Tensor, Tensor)",
    fake=lambda grad, input, target, weight, bias, edges, shares, direction, *args: conventions.fake_backward(
        input, weight, direction, *args[-3:-1]
    ),
).op


class _HsigmoidLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.options = args[6:]
        loss, *saved = _forward(*args[:-1], _recorded_steps(args[2], args[4]), ctx.needs_input_grad[0])
        ctx.save_for_backward(*args[:6], *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs, (ignore_index, reduction, sparse) = ctx.saved_tensors, ctx.needs_input_grad, ctx.options
        if needs_aten_backward():
            return backward_through(
                _hsigmoid_loss.aten, (*saved[:6], ignore_index, reduction, False), needs, [grad]
            )
        bias_dim = saved[3].dim() if needs[3] else 0
        return needed_gradients(
            needs, _backward(grad, *saved[:5], *saved[6:], ignore_index, needs[2], bias_dim, sparse)
        )


_hsigmoid_loss: Operator = Operator(
    "hsigmoid_loss(Tensor input, Tensor target, Tensor weight, Tensor? bias, Tensor? parent_edges,"
    " Tensor? sample_weight, int ignore_index, int reduction, bool sparse) -> Tensor",
    _HsigmoidLoss,
    aten=_aten_hsigmoid_loss,
    infer=lambda *args: _forward(*args[:-1], 0, False)[0],
    traceable=False,  # The paths' length depends on the tree's buffer.
    constants=("sample_weight",),
)
