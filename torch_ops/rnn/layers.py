"""Drop-in replacements for `nn.GRUCell` and `nn.GRU`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.checks import check_integer, check_shape, check_tensor
from . import cudnn, keras
from .recurrence import check_values, checked_lengths, fastest, gru_layer
from .variants import RESET_AFTER, RESET_BEFORE, STANDARD, Activation, describe_activations, variant


class _Options:
    """What the cell and the layer add to PyTorch's base classes."""

    def _set_options(self, reset_after: bool, activation: Activation, gate_activation: Activation) -> None:
        self.reset_after, self.activation, self.gate_activation = reset_after, activation, gate_activation
        self._variant()

    def _variant(self) -> tuple[int, int, int]:
        return variant(
            RESET_AFTER if self.reset_after else RESET_BEFORE, self.activation, self.gate_activation
        )

    def _describe_options(self) -> str:
        text = "" if self.reset_after else ", reset_after=False"
        return text + describe_activations(self.activation, self.gate_activation)


def _check_input(input: Tensor, weight_ih: Tensor, *leading: tuple[str, ...]) -> int:
    """`leading` names the dimensions before the last, for each allowed rank. Returns the input's rank."""
    check_values("input", input, weight_ih)
    shape, features = input.shape, weight_ih.shape[1]
    for names in leading:
        if len(shape) == len(names) + 1 and shape[-1] == features:
            return len(shape)
    expected = " or ".join(f"({', '.join((*names, str(features)))})" for names in leading)
    raise ValueError(f"input must have shape {expected}, got {tuple(shape)}")


class GRUCell(nn.RNNCellBase, _Options):
    """`nn.GRUCell`, with the same parameters, and a choice of variant: see `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        reset_after: bool = True,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_integer("input_size", input_size, 0)
        check_integer("hidden_size", hidden_size, 1)
        super().__init__(input_size, hidden_size, bias, num_chunks=3, device=device, dtype=dtype)
        self._set_options(reset_after, activation, gate_activation)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """The next state (N, H), from `input` (N, input_size) and `hx` (N, H) or zeros. N may be left out."""
        weight_ih = self.weight_ih
        batched = _check_input(input, weight_ih, ("N",), ()) == 2
        if hx is not None:
            check_values("hx", hx, weight_ih)
            check_shape("hx", hx, (input.shape[0], self.hidden_size) if batched else (self.hidden_size,))
        if not batched:
            input, hx = input.unsqueeze(0), None if hx is None else hx.unsqueeze(0)
        weights = weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        run = fastest(gru_layer, input, self.hidden_size)
        output = run(input, hx, *weights, None, None, None, self._variant(), False)[0]
        return output if batched else output.squeeze(0)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_options()


# The base of nn.GRU rather than nn.GRU itself, whose instances torch.compile refuses to trace.
class GRU(nn.RNNBase, _Options):
    """`nn.GRU`, with the same parameters, gate order (r, z, c) and initialisation, and more variants.

        r = gate_activation(W_ir x + b_ir + W_hr h + b_hr)
        z = gate_activation(W_iz x + b_iz + W_hz h + b_hz)
        c = activation(W_ic x + b_ic + r * (W_hc h + b_hc))      with reset_after
        c = activation(W_ic x + b_ic + W_hc (r * h) + b_hc)      without
        h = z * h + (1 - z) * c

    An activation is "identity", "sigmoid", "tanh", "relu", "hard_sigmoid" (slope 1/6) or
    "hard_sigmoid_keras2" (slope 0.2). With `reverse`, every layer reads from the last step to the first; the
    outputs stay in input order.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        reset_after: bool = True,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        reverse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        for name, size in sizes.items():
            check_integer(name, size, 1)
        if reverse and bidirectional:
            raise ValueError("reverse must be False when bidirectional is True, which already runs both ways")
        layout = (
            int(input_size),
            int(hidden_size),
            int(num_layers),
            bias,
            batch_first,
            dropout,
            bidirectional,
        )
        super().__init__("GRU", *layout, device=device, dtype=dtype)
        self._set_options(reset_after, activation, gate_activation)
        self.reverse = reverse

    @classmethod
    def from_keras(cls, weights: Sequence[Any], config: Mapping[str, Any], **options: Any) -> "GRU":
        """A batch-first layer from `get_weights()` and `get_config()` of a Keras GRU, or Bidirectional GRU.

        `options` go to the constructor and override the configuration. Keras's "hard_sigmoid" changed its
        slope between versions, so it must be named here: `gate_activation="hard_sigmoid"` for Keras 3, or
        "hard_sigmoid_keras2".
        """
        arguments, state = keras.convert(weights, config, options)
        layer = cls(**arguments)
        layer.load_state_dict(state)
        return layer

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns `(output, h_n)` as `nn.GRU` does.

        Args:
            input: (T, N, input_size), or (N, T, input_size) with `batch_first`; (T, input_size); or packed.
            hx: (layers * directions, N, H), without N for an unbatched input. Zeros by default.
            lengths: (N,), in any order and on any device. Past its length a row outputs zeros, keeps its
                state and does not read its input.
            reset: bool, shaped like the input without its last dimension. Where it is true, a new sequence
                begins from a zero state. Neither direction carries anything across that boundary.
        """
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if isinstance(input, PackedSequence):
            if lengths is not None or reset is not None:
                raise ValueError("lengths and reset must be None for a PackedSequence; pass a padded input")
            return self._forward_packed(input, hx, weights)

        batch_first = self.batch_first
        batched = _check_input(input, weights[0], ("N", "T") if batch_first else ("T", "N"), ("T",)) == 3
        count = input.shape[0 if batch_first else 1] if batched else 1
        if hx is not None:
            self._check_state(hx, (count,) if batched else (), weights[0])
        if lengths is not None:
            lengths = checked_lengths(lengths, count)
        if reset is not None:
            check_tensor("reset", reset, (torch.bool,), input)
            check_shape("reset", reset, tuple(input.shape[:-1]))

        if not batched:
            hx, reset = (None if tensor is None else tensor.unsqueeze(1) for tensor in (hx, reset))
            output, h_n = self._run(input.unsqueeze(1), hx, weights, lengths, None, reset)
            return output.squeeze(1), h_n.squeeze(1)
        if batch_first:
            output, h_n = self._run(
                input.transpose(0, 1), hx, weights, lengths, None, None if reset is None else reset.t()
            )
            return output.transpose(0, 1), h_n
        return self._run(input, hx, weights, lengths, None, reset)

    def _check_state(self, hx: Tensor, batch: tuple[int, ...], weight: Tensor) -> None:
        check_values("hx", hx, weight)
        check_shape("hx", hx, (len(self._all_weights), *batch, self.hidden_size))

    def _forward_packed(
        self, input: PackedSequence, hx: Tensor | None, weights: list[Tensor]
    ) -> tuple[PackedSequence, Tensor]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        _check_input(data, weights[0], ("rows",))
        count = int(batch_sizes[0]) if sorted_indices is None else sorted_indices.shape[0]
        if hx is None:
            hx = data.new_zeros(len(self._all_weights), count, self.hidden_size)
        else:
            self._check_state(hx, (count,), weights[0])
            hx = self.permute_hidden(hx, sorted_indices)
        output, h_n = self._run(data, hx, weights, None, batch_sizes, None)
        packed = PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices)
        return packed, self.permute_hidden(h_n, unsorted_indices)

    def _run(
        self,
        input: Tensor,
        hx: Tensor | None,
        weights: list[Tensor],
        lengths: Tensor | None,
        batch_sizes: Tensor | None,
        reset: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """All layers, on a time-major input."""
        codes = self._variant()
        plain = codes == STANDARD and not self.reverse and lengths is None and reset is None
        dropout = self.dropout if self.training and self.num_layers > 1 else 0.0
        if plain and cudnn.serves(input):
            return cudnn.run(self, input, hx, weights, dropout, batch_sizes)
        return self._run_layers(input, hx, weights, dropout, lengths, batch_sizes, reset, codes)

    def _run_layers(
        self, input: Tensor, hx: Tensor | None, weights: Sequence[Tensor], dropout: float, *options: Any
    ) -> tuple[Tensor, Tensor]:
        no_bias = () if self.bias else (None, None)
        parts, width = len(self._all_weights), 4 - len(no_bias)
        run = fastest(gru_layer, input, self.hidden_size) if input.dim() == 3 else gru_layer
        if parts == 1:
            return run(input, hx, *weights, *no_bias, *options, self.reverse)

        states = [None] * parts if hx is None else hx.unbind()
        directions = (False, True) if self.bidirectional else (self.reverse,)
        last_states: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer and dropout:
                input = F.dropout(input, dropout)
            outputs = []
            for reverse in directions:
                part = len(last_states)
                own = weights[part * width : (part + 1) * width]
                output, last_state = run(input, states[part], *own, *no_bias, *options, reverse)
                outputs.append(output)
                last_states.append(last_state)
            input = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return input, torch.cat(last_states)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_options() + (", reverse=True" if self.reverse else "")
