"""The logits of chosen classes, for losses of one's own."""

import torch
from torch import Tensor

from .._build.backends import uses_kernels
from .._core.checks import HALVES
from .._core.ids import checked_ids, may_look
from .._core.registration import without_autocast
from .conventions import as_rows, check_table, checked_id_rows, sharing_groups
from .product import operand_dtype, product
from .rows import lookup_rows, row_logits


def sampled_logits(
    input: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None = None, *, sparse: bool = False
) -> Tensor:
    """`input . weight[ids] + bias[ids]`, without the logits of the other classes.

    Args:
        input: `(*, D)`.
        ids: int64 or int32 `(K,)` or `(*, K)`, whose leading dimensions broadcast to the examples'.
        weight: `(V, D)`.
        bias: `(V,)`, `(V, 1)` or None.
        sparse: gives `weight` and `bias`, which must be leaves, sparse gradients.

    Returns:
        `(*, K)` logits, which are float32 for half inputs.

    Example:
        >>> input, weight = torch.randn(4, 8), torch.randn(1000, 8, requires_grad=True)
        >>> logits = torch_ops.sampled_logits(input, torch.randint(1000, (4, 2)), weight)
        >>> bpr = torch.nn.functional.softplus(logits[:, 1] - logits[:, 0]).mean()
    """
    check_table(input, weight, bias, sparse)
    ids = checked_id_rows("ids", ids, input)
    shape, groups = (*input.shape[:-1], ids.shape[-1]), sharing_groups(input, ids)
    # With little work, a matrix product does not pay for gathering its operand.
    if not groups or (may_look(ids) and input.numel() * ids.shape[-1] < 2**20 and uses_kernels(ids)):
        own_ids = as_rows(ids if ids.shape == shape else ids.expand(shape))
        logits = row_logits(as_rows(input), own_ids, weight, bias, may_be_absent=False, sparse=sparse)
    else:
        ids = checked_ids(ids, weight.shape[0], None, "ids").flatten()
        rows = lookup_rows(weight, ids, sparse)
        biases = None if bias is None else lookup_rows(bias, ids, sparse)
        logits = shared_logits(input, rows, biases, groups, shared_operands(input, weight, shape[-1]))
    return logits if input.dim() == 2 else logits.reshape(shape)


def shared_operands(input: Tensor, weight: Tensor, negatives: int) -> torch.dtype:
    """The dtype of the products with shared rows. A small one gains nothing from halves."""
    operands = operand_dtype(input, weight)
    if operands in HALVES and negatives * weight.shape[1] < 4096:
        return torch.float32
    return operands


@without_autocast
def shared_logits(
    input: Tensor, rows: Tensor, biases: Tensor | None, groups: int, operands: torch.dtype
) -> Tensor:
    """(N, K), where each of G equal runs of examples has its own K of `rows` (G * K, D) and `biases`."""
    input = as_rows(input)
    biases = None if biases is None else biases.flatten()
    if groups == 1 and operands not in HALVES:
        return torch.nn.functional.linear(input.to(rows.dtype), rows, biases)
    logits = product(input.unflatten(0, (groups, -1)), rows.unflatten(0, (groups, -1)).mT, operands)
    if biases is not None:
        logits = logits + biases.view(groups, 1, logits.shape[2])
    return logits.flatten(0, 1)
