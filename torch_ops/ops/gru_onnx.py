"""A GRU layer as ONNX's `GRU` node, which runtimes have fused kernels for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .gru_variants import PADDLE_FORMS, Variant, hidden_size, paddle_blocks

# ONNX's name for each activation, and its alpha and beta if it has them.
_ACTIVATIONS: dict[str, tuple[str, list[float], list[float]]] = {
    "identity": ("Affine", [1.0], [0.0]),
    "sigmoid": ("Sigmoid", [], []),
    "tanh": ("Tanh", [], []),
    "relu": ("Relu", [], []),
    "hard_sigmoid": ("HardSigmoid", [1 / 6], [0.5]),
    "hard_sigmoid_keras2": ("HardSigmoid", [0.2], [0.5]),
}


def has_node(variant: Variant) -> bool:
    """Paddle's default form needs 1 - z as its gate. A sigmoid gives that for the opposite argument."""
    return variant.form != "paddle" or "sigmoid" in variant.gate_activation


def _in_onnx_order(blocks: Tensor, form: str) -> Tensor:
    """(3H, *) with the blocks z, r, c, where z is the share of the old state."""
    size = blocks.shape[0] // 3
    first, second, candidate = (blocks[start : start + size] for start in (0, size, 2 * size))
    update, reset = (first, second) if form in PADDLE_FORMS else (second, first)
    return torch.cat([-update if form == "paddle" else update, reset, candidate])


def _onnx_weights(weights: Sequence[Any], form: str) -> tuple[Tensor, Tensor, Tensor]:
    """W (3H, features), R (3H, H) and B (6H,) of one direction."""
    weight_ih, weight_hh, *biases = weights
    if form in PADDLE_FORMS:
        weight_hh = torch.cat(paddle_blocks(weight_hh), 1).t()
    width = weight_hh.shape[0]
    if weight_ih is None:
        weight_ih = torch.eye(width, dtype=weight_hh.dtype, device=weight_hh.device)
    biases = [weight_hh.new_zeros(width) if bias is None else bias.flatten() for bias in biases]
    both_biases = torch.cat([_in_onnx_order(bias, form) for bias in biases])
    return _in_onnx_order(weight_ih, form), _in_onnx_order(weight_hh, form), both_biases


def _nan_marks(input: Tensor, lengths: Tensor | None, directions: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """What to add to the node's two results: NaN once a NaN has been read, and otherwise 0.

    ONNX Runtime's activations clamp a NaN to a number, so that a bad input would give a plausible output.
    """
    sums = input.sum(2, keepdim=True)[:, None]  # (T, 1, N, 1)
    is_nan = sums.isnan()
    if lengths is not None:
        live = torch.arange(input.shape[0], device=input.device)[:, None, None, None] < lengths[:, None]
        is_nan = is_nan & live
    marks = torch.where(is_nan, sums, 0)
    so_far = torch.cat(
        [marks.flip(0).cumsum(0).flip(0) if reverse else marks.cumsum(0) for reverse in directions], 1
    )
    return so_far if lengths is None else torch.where(live, so_far, 0), marks.sum(0)


def gru_node(
    input: Tensor,
    hidden: Tensor | None,
    weights: Sequence[Sequence[Any]],
    lengths: Tensor | None,
    variant: Variant,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """The output (T, N, directions * H) and the last state (directions, N, H), for an input (T, N, features).

    `weights` has `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh` for each of one or two directions.
    """
    directions = len(weights)
    stacked = [torch.stack(parts) for parts in zip(*(_onnx_weights(own, variant.form) for own in weights))]
    size = hidden_size(weights[0][1], variant.form)
    steps, count = input.shape[:2]
    names, alphas, betas = zip(
        *[_ACTIVATIONS[variant.gate_activation], _ACTIVATIONS[variant.activation]] * directions
    )
    attributes: dict[str, Any] = {
        "hidden_size": size,
        "direction": "bidirectional" if directions == 2 else "reverse" if reverse else "forward",
        "linear_before_reset": int(variant.form == "reset_after"),
        "activations": list(names),
    }
    if any(alphas):
        attributes["activation_alpha"] = [alpha for own in alphas for alpha in own]
        attributes["activation_beta"] = [beta for own in betas for beta in own]
    if lengths is not None:  # What is out of range must stay so in 32 bits, for the runtime to refuse it.
        lengths = lengths.clamp(-1, 2**31 - 1).to(input.device, torch.int32)
    output, last_state = torch.onnx.ops.symbolic_multi_out(
        "GRU",
        [input, *stacked, lengths, hidden],
        attributes,
        dtypes=[input.dtype, input.dtype],
        shapes=[(steps, directions, count, size), (directions, count, size)],
    )
    if lengths is not None and hidden is not None:  # The node gives zeros for a sequence without steps.
        last_state = torch.where(lengths[:, None] > 0, last_state, hidden)
    output_marks, last_marks = _nan_marks(input, lengths, [False, True] if directions == 2 else [reverse])
    output = output + output_marks
    return output.squeeze(1) if directions == 1 else output.transpose(1, 2).flatten(
        2
    ), last_state + last_marks
