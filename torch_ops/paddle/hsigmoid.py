import math

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_integer, check_shape, check_tensor
from .._core.ids import checked_ids
from ..ops.conventions import IDS, check_table
from ..ops.hsigmoid_loss import edge_losses
from ..ops.rows import lookup_rows, row_logits
from ..trees.walks import complete_edges

_CLIPPED_LOSSES = math.exp(-40), 40.0  # softplus of -40 and of 40, where Paddle clips a logit


def hsigmoid_loss(
    input: Tensor,
    label: Tensor,
    num_classes: int,
    weight: Tensor,
    bias: Tensor | None = None,
    path_table: Tensor | None = None,
    path_code: Tensor | None = None,
    is_sparse: bool = False,
) -> Tensor:
    """`paddle.nn.functional.hsigmoid_loss`, as (N, 1).

    As in Paddle, each unused slot of a path costs log 2, and logits are clipped to [-40, 40] in the loss but
    not in its gradient.

    Args:
        input: `(N, D)`.
        label: `(N, 1)` or `(N,)`, int64.
        num_classes: V, for the default tree.
        weight: `(V - 1, D)`, a row per inner node, or `(N, V - 1, D)`, with a table for each example.
        bias: `(V - 1, 1)`, `(V - 1,)` or `(1, V - 1)`.
        path_table, path_code: `(N, L)` each, the nodes and branches of a tree of your own. A path ends at its
            first negative node.
        is_sparse: give `weight` and `bias` sparse gradients.

    Example:
        >>> torch_ops.paddle.hsigmoid_loss(torch.zeros(1, 3), torch.tensor([[2]]), 4, torch.zeros(3, 3))
        tensor([[1.3863]])
    """
    check_tensor("input", input, FLOATS)
    check_tensor("weight", weight, FLOATS, input)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (N, D), got {tuple(input.shape)}")
    examples, is_batched = input.shape[0], weight.dim() == 3
    check_tensor("label", label, IDS, input)
    check_shape("label", label, (examples, 1), (examples,))
    if is_batched:
        check_shape("weight", weight, (examples, weight.shape[1], input.shape[1]))
    table = weight.flatten(0, 1) if is_batched else weight
    check_table(input, table, None)
    rows = weight.shape[-2]
    if bias is not None:
        check_tensor("bias", bias, (weight.dtype,), input)
        check_shape("bias", bias, (rows, 1), (rows,), (1, rows))

    edges = _edges(label.flatten(), num_classes, rows, path_table, path_code)
    nodes = edges >> 1
    if is_batched:
        starts = torch.arange(examples, device=input.device)[:, None] * rows
        nodes = torch.where(nodes < 0, -1, nodes + starts)
    # Only a leaf can take a sparse gradient, and the first form's tables are reshaped here.
    column = bias if bias is None or bias.shape[0] == rows else bias.T
    shares_ids = column is not None and not is_batched and table.is_leaf == column.is_leaf
    sparse = is_sparse and table.is_leaf
    logits = row_logits(
        input, nodes, table, column if shares_ids else None, may_be_absent=True, sparse=sparse
    )
    if column is not None and not shares_ids:
        biases = lookup_rows(column, (edges >> 1).flatten(), sparse=is_sparse and column.is_leaf)
        logits = logits + biases.view(edges.shape)

    exact = edge_losses(logits, edges)
    clipped = exact.detach().clamp(*_CLIPPED_LOSSES).masked_fill(edges < 0, math.log(2))
    return (clipped + (exact - exact.detach())).sum(1, keepdim=True)


def _edges(
    label: Tensor, num_classes: int, rows: int, path_table: Tensor | None, path_code: Tensor | None
) -> Tensor:
    if path_table is None and path_code is None:
        check_integer("num_classes", num_classes, 2)
        if rows != num_classes - 1:
            raise ValueError(f"weight must have num_classes - 1 = {num_classes - 1} rows, got {rows}")
        return complete_edges(checked_ids(label, num_classes, None, "label"), num_classes)
    if path_table is None or path_code is None:
        raise ValueError("path_table and path_code must be given together, got only one")
    check_tensor("path_table", path_table, IDS, label)
    check_tensor("path_code", path_code, IDS, label)
    check_shape("path_table", path_table, (label.shape[0], path_table.shape[-1] if path_table.dim() else 1))
    check_shape("path_code", path_code, path_table.shape)
    has_ended = (path_table < 0).cumsum(1) > 0
    nodes = checked_ids(path_table.masked_fill(has_ended, -1), rows, -1, "path_table")
    return torch.where(has_ended, -1, 2 * nodes + (path_code != 0))
