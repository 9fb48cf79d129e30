"""Translates a Keras GRU's weights and configuration. Keras itself is not needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_shape

_DEFAULTS = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "use_bias": True,
    "reset_after": True,
    "go_backwards": False,
    "return_sequences": False,
}
_ACTIVATIONS = {None: "identity", "linear": "identity", "sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}
# What a GRU here does not do, and what to do instead.
_REFUSED = {
    "dropout": "for inference set it to 0, and for training put an nn.Dropout before the layer",
    "recurrent_dropout": "for inference set it to 0, which gives the same outputs",
    "stateful": "set it to False, and pass each call's h_n to the next as hx",
    "time_major": "set it to False, and pass batch_first=False",
}


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """One direction's configuration, which may come wrapped with its class name, with the defaults added."""
    if "class_name" in config:
        if config["class_name"] != "GRU":
            raise ValueError(f"config must describe a GRU, got a {config['class_name']}")
        config = config["config"]
    for key, remedy in _REFUSED.items():
        if config.get(key):
            raise ValueError(f"config has {key}={config[key]!r}, which cannot be reproduced: {remedy}")
    return {key: config.get(key, default) for key, default in (_DEFAULTS | {"units": None}).items()}


def _directions(config: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The settings of the layer, and whether it is bidirectional."""
    if config.get("class_name") == "Bidirectional":
        config = config["config"]
    if "layer" not in config:
        return _settings(config), False
    if (mode := config.get("merge_mode", "concat")) != "concat":
        raise ValueError(
            f"config must have merge_mode='concat', got {mode!r}: set it so, and merge output.chunk(2, -1)"
        )
    forward = _settings(config["layer"])
    mirrored = forward | {"go_backwards": True}
    backward = _settings(config["backward_layer"]) if config.get("backward_layer") else mirrored
    if forward["go_backwards"] or backward != mirrored:
        raise ValueError(
            "config must describe a forward layer and a backward layer with the same settings, "
            f"got {forward} and {backward}. Convert each on its own."
        )
    return forward, True


def _activation(option: str, value: Any) -> str:
    if value == "hard_sigmoid":
        raise ValueError(
            f"Keras has two functions called 'hard_sigmoid'. Pass {option}='hard_sigmoid' for Keras 3's "
            f"(slope 1/6), or {option}='hard_sigmoid_keras2' for that of Keras 2 (slope 0.2)."
        )
    if not isinstance(value, (str, type(None))) or value not in _ACTIVATIONS:
        raise ValueError(
            f"config's {option} must be linear, sigmoid, tanh, relu or hard_sigmoid, got {value!r}"
        )
    return _ACTIVATIONS[value]


def _in_pytorch_order(tensor: Tensor) -> Tensor:
    update, reset, candidate = tensor.chunk(3, -1)
    return torch.cat([reset, update, candidate], -1)


def convert(
    weights: Sequence[Any], config: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments of `GRU`, and its `state_dict`."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be the dict from get_config(), got {type(config).__name__}")
    settings, bidirectional = _directions(config)
    if settings["go_backwards"] and settings["return_sequences"] and "reverse" not in options:
        raise ValueError(
            "With go_backwards=True Keras returns the last step first, and a GRU here keeps the input's order. "
            "Pass reverse=True, and take output.flip(1) where the model needs the order of Keras."
        )
    arguments = {
        "bias": bool(settings["use_bias"]),
        "batch_first": True,
        "bidirectional": bidirectional,
        "reset_after": bool(settings["reset_after"]),
        "reverse": bool(settings["go_backwards"]),
    } | dict(options)
    for option, key in (("activation", "activation"), ("gate_activation", "recurrent_activation")):
        if option not in options:
            arguments[option] = _activation(option, settings[key])

    names = ["kernel", "recurrent_kernel", "bias"][: 2 + arguments["bias"]]
    suffixes = ["_l0", "_l0_reverse"][: 1 + arguments["bidirectional"]]
    tensors = [weight if isinstance(weight, Tensor) else torch.tensor(weight) for weight in weights]
    if len(tensors) != len(names) * len(suffixes) or tensors[0].dim() != 2 or tensors[1].dim() != 2:
        raise ValueError(
            f"weights must be {', '.join(names * len(suffixes))} for this config, "
            f"got shapes {[tuple(tensor.shape) for tensor in tensors]}"
        )
    features, size = len(tensors[0]), settings["units"] or len(tensors[1])
    bias_shape = (2, 3 * size) if arguments["reset_after"] else (3 * size,)
    shapes = {"kernel": (features, 3 * size), "recurrent_kernel": (size, 3 * size), "bias": bias_shape}

    state, remaining = {}, iter(tensors)
    for suffix in suffixes:
        for name in names:
            tensor = next(remaining)
            label = f"bias, with reset_after={arguments['reset_after']}," if name == "bias" else name
            check_shape(f"weights: the {label}", tensor, shapes[name])
            tensor = _in_pytorch_order(tensor)
            if name == "bias":
                pair = tensor if arguments["reset_after"] else (tensor, torch.zeros_like(tensor))
                state[f"bias_ih{suffix}"], state[f"bias_hh{suffix}"] = pair
            else:
                state[f"weight_{'ih' if name == 'kernel' else 'hh'}{suffix}"] = tensor.t()
    dtype = tensors[0].dtype if tensors[0].is_floating_point() else None
    return {"input_size": features, "hidden_size": size, "dtype": dtype} | arguments, state
