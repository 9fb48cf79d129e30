"""Gives a parameter another number of rows in place, so that its other owners follow."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from . import shards

count = 0  # of all resizes so far, which spares optimizers a look at each parameter in each step


def former_rows(parameter: Tensor) -> tuple[int, ...]:
    """The parameter's number of rows before each of its resizes, in order."""
    return vars(parameter).get("_former_rows", ())


def replace_rows(parameter: Tensor, data: Tensor) -> None:
    """Makes `data` the parameter's values, and drops its gradient."""
    global count
    history = (*former_rows(parameter), parameter.shape[0])
    parameter.grad = None
    if shards.is_dtensor(parameter):
        torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
    else:
        # A graph that is still alive remembers the old shape. Autograd lets go of it when the dtype changes.
        parameter.data = data.new_empty(0, dtype=torch.complex64)
        parameter.data = data
        torch.autograd.graph.increment_version(parameter)
    if len({*history, data.shape[0]}) > 1:
        vars(parameter)["_former_rows"] = history
        count += 1
        _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_state)


def _refuse_stale_state(optimizer: Optimizer, *_: Any) -> None:
    """PyTorch's fused optimizers do not look at their state's size, and would write past its end."""
    if getattr(optimizer, "follows_resized_tables", False):
        return
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or not (sizes := former_rows(parameter)):
            continue
        for value in state.values():
            if isinstance(value, Tensor) and value.dim() and value.shape[0] in set(sizes) - {len(parameter)}:
                raise RuntimeError(
                    f"a table was resized from {value.shape[0]} to {parameter.shape[0]} rows under this "
                    f"{type(optimizer).__name__}. Make a new optimizer, or use one of torch_ops.optim, "
                    "which carry on."
                )
