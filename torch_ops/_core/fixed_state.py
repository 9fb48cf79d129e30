"""What trees and samplers share: they are built from counts, and live in integer buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Counts = Tensor | np.ndarray | Sequence[float]


def as_array(name: str, values: Any, kinds: str, description: str) -> np.ndarray:
    """A tensor, array or list as an array on the host, whose dtype must be one of NumPy's `kinds`."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got rows of different lengths") from error
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(
            f"{name} must be a tensor, array or list of {description}, got {type(values).__name__} of {array.dtype}"
        )
    return array


def checked_counts(counts: Counts, may_be_all_zero: bool) -> NDArray[np.float64]:
    """Scaled by a power of two, which is exact, so that their sum cannot overflow."""
    array = as_array("counts", counts, "biuf", "numbers").astype(np.float64)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"counts must have shape (num_classes,) with at least one class, got {array.shape}")
    if not (array.min() >= 0 and array.max() < np.inf):
        bad = np.flatnonzero(~((array >= 0) & (array < np.inf)))[0]
        raise ValueError(f"counts must be finite and not negative, got {array[bad]} for class {bad}")
    if not may_be_all_zero and not array.any():
        raise ValueError("counts must have a positive entry, got all zeros")
    return array * 2.0**-64 if array.max() > 2.0**900 else array


class Structure(nn.Module):
    """A module without parameters whose buffers cannot be drawn afresh, as weights can.

    They are int64 even where they hold reals, so no cast by PyTorch, FSDP or a model loader rounds them.
    """

    def reset_parameters(self) -> None:
        """There is nothing to reset. FSDP calls this on every module that has buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps the buffers' contents through `to_empty()`, and their dtype through `type()`."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved is buffer or buffer.is_meta else buffer.to(moved.device)

        return super()._apply(move, recurse)
