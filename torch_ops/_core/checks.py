"""Argument checks. Each message names the argument, what was expected and what came."""

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
_STRIDED = torch.strided


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_tensor(name: str, value: Any, dtypes: Collection[torch.dtype], like: Tensor | None = None) -> None:
    """`value` is a strided tensor of one of `dtypes`, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout is not _STRIDED:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if like is not None and not (value.is_cpu and like.is_cpu) and value.device != like.device:
        raise ValueError(f"{name} must be on device {like.device}, got {value.device}")


def check_shape(name: str, value: Tensor, *shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if value.dim() == len(shape) and value.shape == shape:
            return
    expected = " or ".join(str(tuple(shape)) for shape in shapes)
    raise ValueError(f"{name} must have shape {expected}, got {tuple(value.shape)}")


def check_input_dtype(name: str, input: Tensor, weight: Tensor) -> None:
    """An input has its weight's dtype. Under autocast it may be half beside a float32 weight."""
    if input.dtype != weight.dtype and not (
        input.dtype in HALVES
        and weight.dtype == torch.float32
        and torch.is_autocast_enabled(input.device.type)
    ):
        raise TypeError(f"{name} must have the weight's dtype {weight.dtype}, got {input.dtype}")


def check_integer(name: str, value: Any, least: int | None = None) -> None:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt))
    ):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
