"""Paddle's GRU operators, with its defaults: one step, and `dynamic_gru` on a padded batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import rnn
from .._core.checks import check_shape
from ..ops.gru_layer import gru_layer
from ..ops.gru_unit import check_paddle_weights
from ..ops.gru_variants import Activation, check_values, checked_activation
from ..ops.lengths import checked_lengths
from ..ops.product import operand_dtype


def gru_unit(
    input: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    origin_mode: bool = False,
    **options: Any,
) -> rnn.GRUUnitOutput:
    """`torch_ops.gru_unit` with Paddle's default, in which the update gate is the candidate's share.

    Args:
        input: (N, 3H), already projected.
        hidden: (N, H).
        weight: Paddle's (H, 3H), unchanged.
        bias: Paddle's (1, 3H).
        origin_mode: as the Paddle model passed it, if it did.
        **options: `activation` and `gate_activation`.

    Example:
        >>> opens_update_gate = torch.tensor([[9.0, 0.0, 0.0]])
        >>> torch_ops.paddle.gru_unit(opens_update_gate, torch.ones(1, 1), torch.zeros(1, 3)).hidden
        tensor([[0.0001]])
    """
    return rnn.gru_unit(input, hidden, weight, bias, origin_mode=origin_mode, **options)


class GRUUnit(rnn.GRUUnit):
    """`torch_ops.GRUUnit` with Paddle's default, in which the update gate is the candidate's share.

    Args:
        hidden_size: H, which is a third of Paddle's `size`.
        bias: whether there is a bias.
        origin_mode: as the Paddle model passed it, if it did.
        **options: `activation`, `gate_activation`, `device` and `dtype`.

    Example:
        >>> torch_ops.paddle.GRUUnit(16)
        GRUUnit(16, origin_mode=False)
    """

    def __init__(
        self, hidden_size: int, bias: bool = True, *, origin_mode: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, bias, origin_mode=origin_mode, **options)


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
        weight: Paddle's (H, 3H), unchanged.
        bias: Paddle's (1, 3H).
        h_0: (N, H). Zeros by default.
        is_reverse: whether a row runs from its own last step to its first. The output stays in input order.
        gate_activation: that of both gates: a name as for `GRU`, or one of Paddle's codes 0 to 3.
        candidate_activation: the candidate's.
        origin_mode: whether the update gate is the share of the old state.

    Example:
        >>> states = torch_ops.paddle.dynamic_gru(torch.randn(2, 5, 12), [5, 3], torch.randn(4, 12))
        >>> states.shape, bool(states[1, 3:].any())
        (torch.Size([2, 5, 4]), False)
    """
    size = check_paddle_weights(weight, bias)
    check_values("input", input, weight)
    if input.dim() != 3 or input.shape[2] != 3 * size:
        raise ValueError(f"input must have shape (N, T, {3 * size}), got {tuple(input.shape)}")
    if h_0 is not None:
        check_values("h_0", h_0, weight)
        check_shape("h_0", h_0, (input.shape[0], size))
    output, _ = gru_layer(
        input.transpose(0, 1),
        hidden=h_0,
        weight_ih=None,
        weight_hh=weight,
        bias_ih=None,
        bias_hh=bias,
        lengths=checked_lengths(lengths, input.shape[0]),
        batch_sizes=None,
        reset=None,
        form="paddle_origin" if origin_mode else "paddle",
        activation=checked_activation("candidate_activation", candidate_activation),
        gate_activation=checked_activation("gate_activation", gate_activation),
        operands=operand_dtype(input, weight),
        reverse=bool(is_reverse),
    )
    return output.transpose(0, 1)
