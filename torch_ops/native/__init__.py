"""Builds and loads the kernels, chooses a back end, and registers operators with PyTorch."""

from .backends import backend, use_backend, uses_kernels
from .registration import (
    PLAIN_TENSORS,
    Kernel,
    Operator,
    backward_through,
    is_traced,
    is_transformed,
    needs_aten_backward,
    without_autocast,
)

__all__ = [
    "PLAIN_TENSORS",
    "Kernel",
    "Operator",
    "backend",
    "backward_through",
    "is_traced",
    "is_transformed",
    "needs_aten_backward",
    "use_backend",
    "uses_kernels",
    "without_autocast",
]
