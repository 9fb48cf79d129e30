"""The private names that `data_parallel` and sharding need. `private.py` has all others, and the rules."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def ignored_by_ddp(model: nn.Module) -> set[str]:
    """The names of the parameters and buffers that the user has told DDP to leave alone."""
    return set(getattr(model, _IGNORED, ()))


@contextlib.contextmanager
def ignoring(model: nn.Module, names: set[str]) -> Iterator[None]:
    """A DDP that is made in this block leaves the named parameters and buffers alone."""
    attributes = vars(model)
    before = attributes.get(_IGNORED)
    attributes[_IGNORED] = names
    try:
        yield
    finally:
        del attributes[_IGNORED]
        if before is not None:
            attributes[_IGNORED] = before


def tensors_in(output: Any) -> Iterable[Tensor]:
    """The tensors that DDP itself finds in a model's output."""
    return torch.nn.parallel.distributed._find_tensors(output)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` when the backward pass that is running has ended. Public hooks all belong to a tensor."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def shadow_forward(ddp: Any) -> bool:
    """For a rank that has joined, matches the others' forward pass. Returns whether they will send gradients.

    DDP's own join hook goes on to match their reducers, which is wrong if those have nothing to reduce.
    """
    ddp._check_and_sync_module_buffers()
    return bool(ddp._check_global_requires_backward_grad_sync(is_joined_rank=True))


def forget_groups(mesh: Any) -> None:
    """A device mesh owns its process groups, and has no public way to let go of them."""
    getattr(mesh, "_pg_registry", {}).clear()
