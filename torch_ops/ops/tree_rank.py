"""How many other classes of a tree are at least as likely as each target."""

import torch
from torch import Tensor

from .._core.private import is_transformed
from .._core.registration import Kernel
from .tree_log_prob import TREE_ARGUMENTS, TreeModel, log_prob_blocks, on_model


def count_rivals(log_probs: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
    """(N,) from (N, V) log-probabilities, which are spoiled. A NaN counts against the target."""
    target = target.clamp(min=0)[:, None]
    own = log_probs.gather(1, target)
    not_counted = target if exclude is None else torch.cat([target, exclude], 1)
    # In place they stay floats, which ATen compares by vectors, and ten times as fast. `vmap` has no rule for it.
    is_below = (log_probs < own).to(own.dtype) if is_transformed() else log_probs.lt_(own)
    examples = torch.arange(len(target), device=target.device)[:, None]
    is_below[examples, not_counted.where(not_counted >= 0, target)] = own.new_ones(())
    classes = log_probs.shape[1]
    return classes - is_below.sum(1, dtype=torch.int32 if classes < 2**31 else torch.int64).long()


@on_model
def _aten_tree_rank(input: Tensor, model: TreeModel, target: Tensor, exclude: Tensor | None) -> Tensor:
    exclude = None if exclude is None else exclude.expand(input.shape[0], -1)
    counts = [
        count_rivals(log_probs, target[examples], None if exclude is None else exclude[examples])
        for examples, log_probs in log_prob_blocks(input, model)
    ]
    return torch.cat(counts)


# A loop over `tree_log_prob`'s kernels, which compilers see as one step. `exclude` is (1 or N, E).
tree_rank = Kernel(
    f"_tree_rank({TREE_ARGUMENTS}, Tensor target, Tensor? exclude) -> Tensor",
    fake=lambda input, *_: input.new_empty(input.shape[0], dtype=torch.int64),
    aten=_aten_tree_rank,
    portable="it loops over the examples. Export log_prob, and count from that",
)
