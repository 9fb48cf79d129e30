"""How many other classes of a tree are at least as likely as each target."""

import torch
from torch import Tensor

from .._core.registration import Kernel
from .logits import without_classes
from .tree_log_prob import TREE_ARGUMENTS, TreeModel, log_prob_blocks, on_model


def count_rivals(log_probs: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
    """(N,) from (N, V) log-probabilities. A NaN counts against the target, and target -1 gives any count."""
    target = target.clamp(min=0)[:, None]
    is_rival = (~(log_probs < log_probs.gather(1, target))).to(log_probs.dtype)
    not_counted = target if exclude is None else torch.cat([target, exclude], 1)
    return without_classes(is_rival, not_counted, fill=0).count_nonzero(1)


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
