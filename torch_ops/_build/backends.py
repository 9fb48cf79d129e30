"""Decides whether a call runs on compiled kernels or on ATen."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from . import build, cuda, recipes
from .compilers import BuildError


def _checked_mode(name: str, source: str) -> str:
    if name not in ("auto", "native", "aten"):
        raise ValueError(f"{source} must be 'auto', 'native' or 'aten', got {name!r}")
    return name


_default_mode = _checked_mode(
    os.environ.get("TORCH_OPS_BACKEND", "").strip().lower() or "auto", "TORCH_OPS_BACKEND"
)
mode = _default_mode
loaded: set[str] = set()  # device types
_choices: dict[object, str] = {}  # the `use_backend` blocks that are open, in the order of entry
_failures: dict[str, str] = {}
_warned: set[str] = set()
_build_lock = threading.Lock()
_choice_lock = threading.Lock()


def _renew_locks() -> None:
    """A child that is forked during a build has no thread that would release the lock."""
    global _build_lock, _choice_lock
    _build_lock, _choice_lock = threading.Lock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


def backend(device: torch.device | str = "cpu") -> str:
    """Names what calls on a device run on, and builds its kernels if need be.

    Args:
        device: a device or its name.

    Returns:
        `"cpu"` or `"cuda"` for the kernels, and `"aten"` for plain PyTorch.

    Example:
        >>> torch_ops.backend("meta")
        'aten'
    """
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a PyTorch device, got {device!r}") from error
    return device.type if _has_kernels(device.type, device.index) else "aten"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses the back end inside a `with` block, for all threads.

    Where blocks overlap, the one that was entered last decides. They may end in any order.

    Args:
        name: `"auto"` runs on the kernels, or on ATen with a warning if they cannot be built. `"native"`
            raises in that case. `"aten"` builds nothing.

    Example:
        >>> with torch_ops.use_backend("aten"):
        ...     torch_ops.backend("cpu")
        'aten'
    """
    global mode
    block = object()
    with _choice_lock:
        _choices[block] = _checked_mode(name, "name")
        mode = name
    try:
        yield
    finally:
        with _choice_lock:
            del _choices[block]
            mode = next(reversed(_choices.values()), _default_mode)


def uses_kernels(tensor: torch.Tensor) -> bool:
    if tensor.is_cpu:  # Reading its device would take longer than the rest.
        return _has_kernels("cpu")
    device = tensor.device
    return _has_kernels(device.type, device.index)


def _has_kernels(device_type: str, index: int | None = None) -> bool:
    if mode == "aten":
        return False
    if device_type in loaded:
        return True
    if device_type == "meta":
        return False
    with _build_lock:
        if device_type not in loaded and device_type not in _failures:
            _try_loading(device_type, index)
        if device_type in loaded:
            return True
        problem = f"torch_ops has no {device_type} kernels: {_failures[device_type]}"
        if mode == "native":
            raise BuildError(problem)
        first_time = device_type not in _warned
        _warned.add(device_type)
    if first_time:
        advice = "Running on ATen, which is slower. TORCH_OPS_BACKEND=aten chooses that without this warning."
        warnings.warn(f"{problem}\n{advice}", RuntimeWarning, stacklevel=2)
    return False


def _try_loading(device_type: str, index: int | None) -> None:
    try:
        if device_type == "cpu":
            build.load(recipes.cpu_recipe())
        elif device_type == "cuda":
            cuda.load(index)
        else:
            raise BuildError("they exist for the CPU and for NVIDIA's GPUs only.")
    except BuildError as error:
        _failures[device_type] = str(error)
    else:
        loaded.add(device_type)
