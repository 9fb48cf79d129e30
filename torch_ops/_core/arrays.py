"""Reads the lists, arrays and tensors from which trees, samplers and boundaries are built."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Counts = Tensor | np.ndarray | Sequence[float]

_KINDS = {"real numbers": "biuf", "integers": "iu", "bits": "biu"}


def as_array(name: str, values: Any, of: str = "real numbers") -> np.ndarray:
    """The values as an array on the host, none of them rounded. Masked ones become NaN."""
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif np.ma.is_masked(values):
        values = np.where(values.mask, np.nan, values.data)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got rows of different lengths") from error
    if array.dtype.kind not in _KINDS[of if array.size else "real numbers"]:
        raise TypeError(
            f"{name} must be a tensor, array or list of {of}, got {type(values).__name__} of {array.dtype}"
        )
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} must fit in int64, got {array.max()}")
    return array


def checked_counts(counts: Counts, *, may_be_all_zero: bool) -> NDArray[np.float64]:
    """Scaled by a power of two, which is exact, so that their sum cannot overflow."""
    array = as_array("counts", counts).astype(np.float64)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"counts must have shape (num_classes,) with at least one class, got {array.shape}")
    if not (array.min() >= 0 and array.max() < np.inf):
        bad = np.flatnonzero(~((array >= 0) & (array < np.inf)))[0]
        raise ValueError(f"counts must be finite and not negative, got {array[bad]} for class {bad}")
    if not may_be_all_zero and not array.any():
        raise ValueError("counts must have a positive entry, got all zeros")
    return array * 2.0**-64 if array.max() > 2.0**900 else array
