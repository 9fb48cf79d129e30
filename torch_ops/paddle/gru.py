"""Paddle's `dynamic_gru`, on a padded batch."""

from collections.abc import Sequence

from torch import Tensor

from .._core.checks import check_shape
from ..rnn.recurrence import check_values, checked_lengths, gru_layer
from ..rnn.unit import check_paddle_weights
from ..rnn.variants import PADDLE, PADDLE_ORIGIN, Activation, activation_code


def dynamic_gru(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    weight: Tensor,
    bias: Tensor | None = None,
    h_0: Tensor | None = None,
    *,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    candidate_activation: Activation = "tanh",
    origin_mode: bool = False,
) -> Tensor:
    """Runs `gru_unit` over each row, and returns all states (N, T, H), with zeros past a row's length.

    Args:
        input: (N, T, 3H), already projected.
        lengths: (N,), in any order and on any device.
        weight, bias: as in `gru_unit`.
        h_0: (N, H). Zeros by default.
        is_reverse: whether a row runs from its own last step to its first. The output stays in input order.
    """
    codes = (
        PADDLE_ORIGIN if origin_mode else PADDLE,
        activation_code("candidate_activation", candidate_activation),
        activation_code("gate_activation", gate_activation),
    )
    size = check_paddle_weights(weight, bias)
    check_values("input", input, weight)
    if input.dim() != 3 or input.shape[2] != 3 * size:
        raise ValueError(f"input must have shape (N, T, {3 * size}), got {tuple(input.shape)}")
    if h_0 is not None:
        check_values("h_0", h_0, weight)
        check_shape("h_0", h_0, (input.shape[0], size))
    lengths = checked_lengths(lengths, input.shape[0])
    output, _ = gru_layer(
        input.transpose(0, 1), h_0, None, weight, None, bias, lengths, None, None, codes, bool(is_reverse)
    )
    return output.transpose(0, 1)
