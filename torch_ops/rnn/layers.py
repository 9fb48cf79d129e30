"""Drop-in replacements for `nn.GRUCell` and `nn.GRU`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core import export
from .._core.checks import check_integer, check_shape, check_tensor
from ..ops.gru_layer import gru_layer, refuse_packed
from ..ops.gru_onnx import gru_node
from ..ops.gru_variants import (
    STANDARD,
    Activation,
    Variant,
    check_values,
    checked_variant,
    describe_activations,
    fastest,
)
from ..ops.lengths import checked_lengths, longest, on_real_steps
from ..ops.product import operand_dtype
from . import cudnn, keras

Weights = list[list[Any]]  # for each layer and direction: weight_ih, weight_hh, and any bias_ih and bias_hh

_ONE_STEP = (None, None, None)  # the operator's lengths, batch_sizes and reset


class _Options:
    """What the cell and the layer add to PyTorch's base classes. A converted layer has these defaults."""

    reset_after = True
    activation: Activation = "tanh"
    gate_activation: Activation = "sigmoid"

    def _set_options(self, reset_after: bool, activation: Activation, gate_activation: Activation) -> None:
        self.reset_after = reset_after
        self.activation = activation
        self.gate_activation = gate_activation
        self.variant()

    def variant(self) -> Variant:
        """The names of the form and of both activations."""
        form = "reset_after" if self.reset_after else "reset_before"
        return checked_variant(form, self.activation, self.gate_activation)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "TorchScript needs PyTorch's own GRUs: call torch_ops.to_torch(model) first"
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
    """`nn.GRUCell`, with the same parameters and a choice of variant. `GRU` has the equations.

    Args:
        input_size: the number of input features.
        hidden_size: H.
        bias: whether there are `bias_ih` and `bias_hh`.
        reset_after: whether the reset gate comes after the recurrent product, as in PyTorch.
        activation: the candidate's, by a name as for `GRU`.
        gate_activation: that of both gates.
        device, dtype: of the parameters.

    Shape:
        - Input: `input` (N, input_size) and `hx` (N, H), or both without N.
        - Output: the next state, shaped as `hx`.

    Example:
        >>> cell, h = torch_ops.GRUCell(8, 16), None
        >>> for step in torch.randn(5, 3, 8):
        ...     h = cell(step, h)
        >>> h.shape
        torch.Size([3, 16])
    """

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
            input = input.unsqueeze(0)
            hx = None if hx is None else hx.unsqueeze(0)
        weights = weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        run = fastest(gru_layer, input, self.hidden_size)
        output, _ = run(
            input, hx, *weights, *_ONE_STEP, *self.variant(), operand_dtype(input, weight_ih), reverse=False
        )
        return output if batched else output.squeeze(0)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_options()


# The base of nn.GRU rather than nn.GRU itself, whose instances torch.compile refuses to trace.
class GRU(nn.RNNBase, _Options):
    """`nn.GRU`, with the same parameters, gate order (r, z, c) and initialisation, and more variants::

        r = gate_activation(W_ir x + b_ir + W_hr h + b_hr)
        z = gate_activation(W_iz x + b_iz + W_hz h + b_hz)
        c = activation(W_ic x + b_ic + r * (W_hc h + b_hc))      with reset_after
        c = activation(W_ic x + b_ic + W_hc (r * h) + b_hc)      without
        h = z * h + (1 - z) * c

    An activation is "identity", "sigmoid", "tanh", "relu", "hard_sigmoid" (slope 1/6) or
    "hard_sigmoid_keras2" (slope 0.2).

    Args:
        input_size: the number of input features.
        hidden_size: H.
        num_layers: how many layers are stacked.
        bias: whether the layers have `bias_ih` and `bias_hh`.
        batch_first: whether the input and the output begin with N rather than T.
        dropout: the probability of dropout between layers, in training.
        bidirectional: whether each layer also reads backwards, with weights of its own.
        reset_after: whether the reset gate comes after the recurrent product, as in PyTorch.
        activation: the candidate's.
        gate_activation: that of both gates.
        reverse: whether every layer reads from a row's last step to its first. The outputs stay in input order.
        device, dtype: of the parameters.

    Shape:
        - Input: (T, N, input_size), (T, input_size) or a `PackedSequence`; see `forward` for the rest.
        - Output: `output` (T, N, directions * H) and `h_n` (num_layers * directions, N, H).

    Example:
        >>> layer = torch_ops.GRU(8, 16, batch_first=True, bidirectional=True)
        >>> output, h_n = layer(torch.randn(3, 5, 8), lengths=[5, 0, 2])
        >>> output.shape, h_n.shape
        (torch.Size([3, 5, 32]), torch.Size([2, 3, 16]))
    """

    reverse = False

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
        super().__init__(
            "GRU",
            int(input_size),
            int(hidden_size),
            int(num_layers),
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
        )
        self._set_options(reset_after, activation, gate_activation)
        self.reverse = reverse

    @classmethod
    def from_keras(cls, weights: Sequence[Any], config: Mapping[str, Any], **options: Any) -> "GRU":
        """A batch-first layer from a Keras GRU, or a Bidirectional one.

        Args:
            weights: the Keras layer's `get_weights()`.
            config: its `get_config()`. Missing keys have the defaults of Keras.
            **options: for the constructor, over the configuration. Keras's "hard_sigmoid" changed its slope
                between versions, so it must be named here: `gate_activation="hard_sigmoid"` for Keras 3, or
                "hard_sigmoid_keras2".

        Example:
            >>> weights = [torch.randn(8, 48), torch.randn(16, 48), torch.randn(48)]
            >>> torch_ops.GRU.from_keras(weights, {"units": 16, "reset_after": False})
            GRU(8, 16, batch_first=True, reset_after=False)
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
        weights = self.all_weights
        if isinstance(input, PackedSequence):
            if lengths is not None or reset is not None:
                raise ValueError("lengths and reset must be None for a PackedSequence; pass a padded input")
            return self._forward_packed(input, hx, weights)

        batch_first = self.batch_first
        batched = _check_input(input, weights[0][0], ("N", "T") if batch_first else ("T", "N"), ("T",)) == 3
        count = input.shape[0 if batch_first else 1] if batched else 1
        if hx is not None:
            self._check_state(hx, (count,) if batched else (), weights)
        if lengths is not None:
            lengths = checked_lengths(lengths, count)
        if reset is not None:
            check_tensor("reset", reset, (torch.bool,), input)
            check_shape("reset", reset, tuple(input.shape[:-1]))

        if not batched:
            hx, reset = (None if tensor is None else tensor.unsqueeze(1) for tensor in (hx, reset))
            output, h_n = self._run(weights, input.unsqueeze(1), hx, lengths=lengths, reset=reset)
            return output.squeeze(1), h_n.squeeze(1)
        if batch_first:
            reset = None if reset is None else reset.t()
            output, h_n = self._run(weights, input.transpose(0, 1), hx, lengths=lengths, reset=reset)
            return output.transpose(0, 1), h_n
        return self._run(weights, input, hx, lengths=lengths, reset=reset)

    def _check_state(self, hx: Tensor, batch: tuple[int, ...], weights: Weights) -> None:
        check_values("hx", hx, weights[0][0])
        check_shape("hx", hx, (len(weights), *batch, self.hidden_size))

    def _forward_packed(
        self, input: PackedSequence, hx: Tensor | None, weights: Weights
    ) -> tuple[PackedSequence, Tensor]:
        if export.is_standalone():
            refuse_packed()
        data, batch_sizes, sorted_indices, unsorted_indices = input
        _check_input(data, weights[0][0], ("rows",))
        count = int(batch_sizes[0]) if sorted_indices is None else sorted_indices.shape[0]
        if hx is None:
            hx = data.new_zeros(len(weights), count, self.hidden_size)
        else:
            self._check_state(hx, (count,), weights)
            hx = self.permute_hidden(hx, sorted_indices)
        output, h_n = self._run(weights, data, hx, batch_sizes)
        packed = PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices)
        return packed, self.permute_hidden(h_n, unsorted_indices)

    def _run(
        self,
        weights: Weights,
        input: Tensor,
        hx: Tensor | None,
        batch_sizes: Tensor | None = None,
        lengths: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """All layers, on a time-major or packed input."""
        dropout = self.dropout if self.training and self.num_layers > 1 else 0.0
        if cudnn.serves(input) and self.variant() == STANDARD and not self.reverse and reset is None:
            run = functools.partial(self._run_on_cudnn, weights, dropout)
            state = input.new_zeros(len(weights), input.shape[1], self.hidden_size) if hx is None else hx
            if lengths is None:
                return run(input, state, batch_sizes)
            if cudnn.repays_packing(input, self.hidden_size):
                lengths = lengths.cpu()
                if longest(lengths, len(input)) > 0:
                    return on_real_steps(run, input, state, lengths)
        return self._run_layers(weights, dropout, input, hx, batch_sizes, lengths, reset)

    def _run_on_cudnn(
        self, weights: Weights, dropout: float, input: Tensor, hx: Tensor, batch_sizes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        width = len(weights[0])

        def again(input: Tensor, hx: Tensor, *flat: Tensor) -> tuple[Tensor, Tensor]:
            grouped = [list(flat[start : start + width]) for start in range(0, len(flat), width)]
            return self._run_layers(grouped, dropout, input, hx, batch_sizes)

        flat = [weight for own in weights for weight in own]
        return cudnn.run(self, input, hx, batch_sizes, flat, dropout, again)

    def _run_layers(
        self,
        weights: Weights,
        dropout: float,
        input: Tensor,
        hx: Tensor | None,
        batch_sizes: Tensor | None,
        lengths: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not self.bias:
            weights = [[*own, None, None] for own in weights]
        variant = self.variant()
        options = lengths, batch_sizes, reset, *variant, operand_dtype(input, weights[0][0])
        run = fastest(gru_layer, input, self.hidden_size) if batch_sizes is None else gru_layer
        if len(weights) == 1:
            return run(input, hx, *weights[0], *options, reverse=self.reverse)

        directions = (False, True) if self.bidirectional else (self.reverse,)
        as_onnx_node = reset is None and export.is_standalone() and export.is_for_onnx()
        last_states = []
        for first in range(0, len(weights), len(directions)):
            if first and dropout:
                input = F.dropout(input, dropout)
            parts = slice(first, first + len(directions))
            if as_onnx_node:  # One node takes both directions.
                hidden = None if hx is None else hx[parts]
                input, last_state = gru_node(
                    input, hidden, weights[parts], lengths, variant, reverse=self.reverse
                )
                last_states.append(last_state)
                continue
            outputs = []
            for part, reverse in enumerate(directions, first):
                output, last_state = run(
                    input, None if hx is None else hx[part], *weights[part], *options, reverse=reverse
                )
                outputs.append(output)
                last_states.append(last_state)
            input = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return input, torch.cat(last_states)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_options() + (", reverse=True" if self.reverse else "")
