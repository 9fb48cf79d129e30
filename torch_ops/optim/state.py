"""Makes a parameter's optimizer state, whose keys and shapes never depend on the layout of its gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import shards
from .._core.checks import FLOATS, HALVES, accumulator_dtype
from ..ops.update_rows import State

# How many of a parameter's dimensions a state tensor has.
PER_ELEMENT, PER_ROW, PER_PARAMETER = None, 1, 0
# For each rule, the fields of `State` that it uses, with their keys in a `state_dict` and their dimensions.
_FIELDS: dict[str, dict[str, tuple[str, int | None]]] = {
    "sgd": {},
    "momentum": dict(mean=("momentum_buffer", PER_ELEMENT)),
    "adagrad": dict(squares=("sum", PER_ELEMENT)),
    "rowwise_adagrad": dict(squares=("sum", PER_ROW)),
    "adamw": dict(
        mean=("exp_avg", PER_ELEMENT),
        squares=("exp_avg_sq", PER_ELEMENT),
        row_step=("row_step", PER_ROW),
        step=("step", PER_PARAMETER),
    ),
}
_POSITIONS = {field: position for position, field in enumerate(State.__annotations__)}


class _Entry(NamedTuple):
    position: int  # in a `State`
    key: str
    dims: int | None
    dtype: torch.dtype


def _entries(rule: str, dtype: torch.dtype) -> list[_Entry]:
    fields = _FIELDS[rule] | (dict(remainder=("remainder", PER_ELEMENT)) if dtype in HALVES else {})
    return [
        _Entry(
            _POSITIONS[field], key, dims, torch.float32 if key.endswith("step") else accumulator_dtype(dtype)
        )
        for field, (key, dims) in fields.items()
    ]


_ENTRIES = {(rule, dtype): _entries(rule, dtype) for rule in _FIELDS for dtype in FLOATS}


def local_state(weight: Tensor, rule: str, state: dict[str, Any], is_dtensor: bool) -> State | None:
    """This rank's state for its `weight`. None if any is missing or does not fit."""
    entries = _ENTRIES.get((rule, weight.dtype))
    if entries is None:
        raise TypeError(f"a parameter must have dtype {' or '.join(map(str, FLOATS))}, got {weight.dtype}")
    tensors: list[Tensor | None] = [None] * len(_POSITIONS)
    shape = weight.shape
    for position, key, dims, dtype in entries:
        tensor: Any = shards.local(state.get(key)) if is_dtensor else state.get(key)
        if not (
            isinstance(tensor, Tensor)
            and tensor.dtype is dtype
            and tensor.shape == (shape if dims is None else shape[:dims])
            and tensor.is_contiguous()
            and (tensor.is_cpu if weight.is_cpu else tensor.device == weight.device)
        ):
            return None
        tensors[position] = tensor
    return State(*tensors)


def _starting_value(key: str, group: dict[str, Any]) -> float:
    return group["initial_accumulator_value"] if key == "sum" else 0


def fitted_state(param: Tensor, rule: str, group: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """A complete copy of `old`, in the dtypes, on the device and in the shards that `param` needs."""
    weight, state = shards.local(param), {key: value for key, value in old.items() if key != "remainder"}
    if rule == "rowwise_adagrad" and shards.is_dtensor(param) and not shards.has_whole_rows(param):
        raise ValueError("rowwise=True needs a parameter that is sharded by rows, as Shard(0)")
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("take one step before capturing a graph, or each replay would reset the state")
    for _, key, dims, dtype in _entries(rule, param.dtype):
        is_sharded = shards.is_dtensor(param) and dims != PER_PARAMETER
        tensor = torch.empty(weight.shape[:dims], dtype=dtype, device=weight.device)
        if old.get(key) is None:
            tensor.fill_(_starting_value(key, group))
        elif (saved := torch.as_tensor(old[key])).shape == param.shape[:dims]:
            tensor.copy_(shards.share_of(param, saved) if is_sharded else saved)
        else:
            raise ValueError(
                f"state {key!r} must have shape {tuple(param.shape[:dims])}, got {tuple(saved.shape)}. "
                "A parameter that has changed its shape other than by `resize` needs a new optimizer."
            )
        state[key] = shards.sharded_like(param, tensor) if is_sharded else tensor
    return state


def resize_state(state: dict[str, Any], group: dict[str, Any], kept: int, rows: int) -> None:
    """Keeps the state of the first `kept` rows, and adds fresh ones up to `rows`. Every rank must call it."""
    for key, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.dim():
            # A new row has had none of the dense steps, so its count starts from zero too.
            fill = -state["step"] if key == "row_step" else _starting_value(key, group)
            state[key] = shards.resized(tensor, kept, rows, fill)
