"""`gru_unit` as a module."""

import math

import torch
from torch import Tensor, nn

from .._core.checks import check_integer
from ..ops.gru_unit import GRUUnitOutput, gru_unit
from ..ops.gru_variants import Activation, checked_variant, describe_activations


class GRUUnit(nn.Module):
    """`gru_unit` with its `weight` (H, 3H) and `bias` (1, 3H), which start as `nn.GRUCell`'s do.

    For a model from PaddlePaddle take `paddle.GRUUnit`, which has Paddle's default for `origin_mode`.

    Args:
        hidden_size: H.
        bias: whether there is a bias.
        activation: the candidate's, as for `gru_unit`.
        gate_activation: that of both gates.
        origin_mode: whether the update gate is the share of the old state.
        device, dtype: of the parameters.

    Shape:
        - Input: `input` (N, 3H), already projected, and `hidden` (N, H).
        - Output: `hidden` (N, H), `reset_hidden_prev` (N, H) and `gate` (N, 3H).

    Example:
        >>> unit = torch_ops.GRUUnit(16)
        >>> unit(torch.randn(2, 48), torch.zeros(2, 16)).hidden.shape
        torch.Size([2, 16])
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        bias: bool = True,
        *,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        origin_mode: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("hidden_size", hidden_size, 1)
        checked_variant("paddle", activation, gate_activation)
        self.hidden_size = hidden_size
        self.activation = activation
        self.gate_activation = gate_activation
        self.origin_mode = origin_mode
        self.weight = nn.Parameter(torch.empty(hidden_size, 3 * hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(1, 3 * hidden_size)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters anew, uniformly within 1 / sqrt(H)."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, hidden: Tensor) -> GRUUnitOutput:
        """One step, from `input` (N, 3H) and `hidden` (N, H)."""
        return gru_unit(
            input,
            hidden,
            self.weight,
            self.bias,
            activation=self.activation,
            gate_activation=self.gate_activation,
            origin_mode=self.origin_mode,
        )

    def extra_repr(self) -> str:
        text = f"{self.hidden_size}" + (", bias=False" if self.bias is None else "")
        text += describe_activations(self.activation, self.gate_activation)
        return text if self.origin_mode else f"{text}, origin_mode=False"
