"""The lengths of a padded batch (T, N, *): their checks, and running on its real steps alone."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._core.checks import check_shape, check_tensor


def checked_lengths(lengths: Tensor | Sequence[int], count: int) -> Tensor:
    """(N,) int64. Whoever reads the values checks them."""
    if isinstance(lengths, (list, tuple, np.ndarray)):
        lengths = torch.tensor(lengths, dtype=None if len(lengths) else torch.int64, device="cpu")
    check_tensor("lengths", lengths, (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
    assert isinstance(lengths, Tensor)
    check_shape("lengths", lengths, (count,))
    return lengths.long()


def longest(lengths: Tensor, steps: int) -> int:
    """The greatest length, once all are known to be in range."""
    values = torch.func.debug_unwrap(lengths).flatten().tolist() or [0]
    for length in (min(values), max(values)):
        if not 0 <= length <= steps:
            raise ValueError(f"lengths must be in [0, {steps}], got {length}")
    return max(values)


def on_real_steps(
    run: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    input: Tensor,
    hidden: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """The padded output and the last state, by `run(rows, hidden, batch_sizes)` on a packed batch.

    `hidden` is (*, N, H). Unlike `pack_padded_sequence`, this takes lengths of 0, so long as one is not.
    """
    steps, count = input.shape[:2]
    lengths, order = lengths.cpu().sort(descending=True, stable=True)
    times = torch.arange(int(lengths[0]), device="cpu")[:, None]
    live = times < lengths
    batch_sizes = live.sum(1)
    positions = (times * count + order)[live].to(input.device, non_blocking=input.is_cuda)
    started = positions[: int(batch_sizes[0])]
    rows, last = run(
        input.flatten(0, 1).index_select(0, positions), hidden.index_select(-2, started), batch_sizes
    )
    output = rows.new_zeros(steps * count, rows.shape[1]).index_copy_(0, positions, rows)
    return output.unflatten(0, (steps, count)), hidden.to(last.dtype).index_copy(-2, started, last)
