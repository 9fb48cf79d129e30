"""Makes a parameter's optimizer state, whose keys and shapes never depend on the layout of its gradient."""

from typing import Any

import torch
from torch import Tensor

from .._core import shards
from .._core.checks import FLOATS, HALVES, accumulator_dtype
from .rules import PER_ELEMENT, ROWWISE_ADAGRAD, RULES, Rule


def _layout(rule: Rule, dtype: torch.dtype) -> list[tuple[str, int | None, torch.dtype]]:
    state = rule.state | ({"remainder": PER_ELEMENT} if dtype in HALVES else {})
    return [
        (name, dims, torch.float32 if name.endswith("step") else accumulator_dtype(dtype))
        for name, dims in state.items()
    ]


_LAYOUTS = {(rule.code, dtype): _layout(rule, dtype) for rule in RULES for dtype in FLOATS}


def state_tensors(weight: Tensor, rule: Rule, state: dict[str, Any], is_dtensor: bool) -> list[Tensor] | None:
    """This rank's state for its `weight`, in the kernels' order. None if any is missing or does not fit."""
    layout = _LAYOUTS.get((rule.code, weight.dtype))
    if layout is None:
        raise TypeError(f"a parameter must have dtype {' or '.join(map(str, FLOATS))}, got {weight.dtype}")
    tensors, shape = [], weight.shape
    for name, dims, dtype in layout:
        tensor: Any = shards.local(state.get(name)) if is_dtensor else state.get(name)
        if not (
            isinstance(tensor, Tensor)
            and tensor.dtype is dtype
            and tensor.shape == (shape if dims is None else shape[:dims])
            and tensor.is_contiguous()
            and (tensor.is_cpu if weight.is_cpu else tensor.device == weight.device)
        ):
            return None
        tensors.append(tensor)
    return tensors


def fitted_state(param: Tensor, rule: Rule, group: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """A complete copy of `old`, in the dtypes, on the device and in the shards that `param` needs."""
    weight, state = shards.local(param), dict(old)
    if rule is ROWWISE_ADAGRAD and shards.is_dtensor(param) and not shards.has_whole_rows(param):
        raise ValueError("rowwise=True needs a parameter that is sharded by rows, as Shard(0)")
    for name, dims, dtype in _layout(rule, param.dtype):
        is_sharded = shards.is_dtensor(param) and dims != 0
        tensor = torch.empty(weight.shape[:dims], dtype=dtype, device=weight.device)
        if old.get(name) is None:
            tensor.fill_(group["initial_accumulator_value"] if name == "sum" else 0)
        elif (saved := torch.as_tensor(old[name])).shape == param.shape[:dims]:
            tensor.copy_(shards.share_of(param, saved) if is_sharded else saved)
        else:
            raise ValueError(
                f"state {name!r} must have shape {tuple(param.shape[:dims])}, got {tuple(saved.shape)}. "
                "A parameter that has changed its shape needs a new optimizer."
            )
        state[name] = shards.sharded_like(param, tensor) if is_sharded else tensor
    return state
