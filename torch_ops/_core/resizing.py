"""Gives a parameter another number of rows in place, so that its other owners follow."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from . import shards


def replace_rows(parameter: Tensor, data: Tensor) -> None:
    """Makes `data` the parameter's values, and drops its gradient."""
    former_rows = vars(parameter).get("_former_rows", set()) | {parameter.shape[0]}
    parameter.grad = None
    if shards.is_dtensor(parameter):
        torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
    else:
        # A graph that is still alive remembers the old shape. Autograd lets go of it when the dtype changes.
        parameter.data = data.new_empty(0, dtype=torch.complex64)
        parameter.data = data
        torch.autograd.graph.increment_version(parameter)
    if former_rows := former_rows - {data.shape[0]}:
        vars(parameter)["_former_rows"] = former_rows
        _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_state)


def _refuse_stale_state(optimizer: Optimizer, *_: Any) -> None:
    """PyTorch's fused optimizers do not look at their state's size, and would write past its end."""
    if getattr(optimizer, "follows_resized_tables", False):
        return
    for parameter, state in optimizer.state.items():
        if not (former_rows := getattr(parameter, "_former_rows", None)):
            continue
        for value in state.values():
            if isinstance(value, Tensor) and value.dim() and value.shape[0] in former_rows:
                raise RuntimeError(
                    f"a table was resized from {value.shape[0]} to {parameter.shape[0]} rows under this "
                    f"{type(optimizer).__name__}. Make a new optimizer, or use one of torch_ops.optim, "
                    "which carry on."
                )
