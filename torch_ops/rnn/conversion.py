"""Turns a model's GRUs into this library's, and back.

A layer changes its class and nothing else. So it keeps its parameters, hooks, mode and device, and whatever
refers to it, an optimizer or a second parent, carries on.
"""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from ..ops.gru_variants import STANDARD
from .layers import GRU, GRUCell
from .unit import GRUUnit

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {nn.GRU: GRU, nn.GRUCell: GRUCell}
_PYTORCHS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Makes each `nn.GRU` and `nn.GRUCell` of a model a `GRU` or `GRUCell`, in place, on the same parameters.

    A subclass of PyTorch's layers has code of its own, and stays as it is.

    Args:
        model: any module, or such a layer itself.

    Returns:
        `model`.

    Example:
        >>> model = torch.nn.ModuleDict({"encoder": torch.nn.GRU(8, 16)})
        >>> isinstance(torch_ops.convert(model).encoder, torch_ops.GRU)
        True
    """
    for _, layer in _layers(model):
        if ours := _OURS.get(parametrize.type_before_parametrizations(layer)):
            _change_class(layer, ours)
    return model


def to_torch(model: Model) -> Model:
    """Makes each `GRU` and `GRUCell` of a model PyTorch's, in place, as TorchScript and quantisation need.

    Heads and embeddings stay as they are. A head has `to_linear`.

    Args:
        model: any module, or such a layer itself.

    Returns:
        `model`.

    Raises:
        ValueError: if PyTorch has no layer for one of the GRUs. Nothing has changed then.

    Example:
        >>> type(torch_ops.to_torch(torch_ops.GRU(8, 16))) is torch.nn.GRU
        True
    """
    layers = {name: layer for name, layer in _layers(model) if isinstance(layer, (GRU, GRUCell, GRUUnit))}
    for name, layer in layers.items():
        if reason := _difference(layer):
            where = f"layer {name!r}" if name else "the model"
            raise ValueError(
                f"PyTorch cannot express {where}, {type(layer).__name__}({layer.extra_repr()}): {reason}"
            )
    for layer in layers.values():
        _change_class(layer, _PYTORCHS[parametrize.type_before_parametrizations(layer)])
    return model


def _layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _difference(layer: GRU | GRUCell | GRUUnit) -> str | None:
    if isinstance(layer, GRUUnit):
        return "it has no step on a projected input"
    if parametrize.type_before_parametrizations(layer) not in _PYTORCHS:
        return "it is a subclass, whose own code would be lost"
    if layer.variant() != STANDARD or getattr(layer, "reverse", False):
        return "its GRU reads forwards, with tanh, sigmoid and reset_after=True"
    return None


def _change_class(layer: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(layer):  # Its class is a subclass that holds the weights' properties.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    layer.__class__ = kind
