"""Log-probabilities of chosen classes under the exact softmax of a linear layer, and its entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.ids import checked_ids
from .conventions import as_rows, checked_id_tensor
from .linear_cross_entropy import linear_logits
from .table_scan import merged_softmax
from .table_sums import distinct_logits, table_sums, target_nll


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`log_softmax(logits)` at `ids`, and the softmax's entropy, without holding the N x V logits.

    Both are exact and differentiable. They serve preference training, policy gradients, and distillation from
    a teacher's best classes. The logits are those of `linear_cross_entropy`.

    Args:
        input: (*, D).
        linear_weight: (V, D).
        ids: (*) or (*, K), int64 or int32. A negative id gives 0.
        linear_bias: (V,).
        softcap: turns each logit z into `softcap * tanh(z / softcap)`.
        temperature: divides the product, and not the bias. A scalar tensor gets a gradient.

    Returns:
        The log-probabilities, shaped as `ids`, and the entropy, (*). They are float32 for half inputs.

    Example:
        >>> input, weight = torch.zeros(2, 8), torch.randn(4, 8)
        >>> log_probs, entropy = torch_ops.linear_log_probs(input, weight, torch.tensor([3, -100]))
        >>> log_probs, entropy
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 1.3863]))
    """
    logits = linear_logits(input, linear_weight, linear_bias, softcap=softcap, temperature=temperature)
    ids, examples = checked_id_tensor("ids", ids, input), input.shape[:-1]
    is_single = ids.dim() == len(examples)
    if ids.dim() - len(examples) not in (0, 1) or (ids.shape if is_single else ids.shape[:-1]) != examples:
        with_k = ", ".join([*map(str, examples), "K"])
        raise ValueError(f"ids must have shape {tuple(examples)} or ({with_k}), got {tuple(ids.shape)}")
    rows = as_rows(ids[..., None] if is_single else ids).clamp(min=-1)
    rows = checked_ids(rows, linear_weight.shape[0], -1, "ids")
    sums = table_sums(logits, rows, wanted=("log_sum", "entropy"))
    # Each picked class is a part of the softmax that has no entropy of its own.
    parts = torch.cat([distinct_logits(sums.picked, rows), sums.log_sum[:, None]], 1)
    _, entropy = merged_softmax(parts, F.pad(sums.entropy[:, None], (rows.shape[1], 0)))
    log_probs = 0 - target_nll(sums.picked, rows, sums.log_sum)  # Negation would give -0.
    return log_probs.view(ids.shape), entropy.view(examples)
