"""Lets an ATen version do its integer arithmetic on a few values in NumPy, whose calls take a fifth of the time.

Such code takes tensors and arrays alike. It uses operators, and functions that both libraries have by one name.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .ids import may_look

Array = Any  # a tensor or a NumPy array

_MOST_VALUES = 2**15  # PyTorch shares more than these among its threads.


def as_small_arrays(count: int, first: Tensor, *others: Tensor) -> tuple[Array, ...]:
    """For work on `count` values: NumPy's views of the tensors where that is faster, and else the tensors."""
    if may_look(first) and count <= _MOST_VALUES:
        return tuple(tensor.numpy() for tensor in (first, *others))
    return first, *others


def library_of(values: Array) -> Any:
    return torch if isinstance(values, Tensor) else np


def as_float32(values: Array) -> Array:
    return values.float() if isinstance(values, Tensor) else values.astype(np.float32)


def as_int64(values: Array) -> Array:
    return values.long() if isinstance(values, Tensor) else values.astype(np.int64)


def as_tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def beside(values: Array, constants: np.ndarray) -> Array:
    """`constants` in the library and on the device of `values`."""
    return torch.from_numpy(constants).to(values.device) if isinstance(values, Tensor) else constants
