"""The recurrence in plain ATen: the fallback, and what `torch.func` and second derivatives run on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.private import is_transformed
from .._core.registration import is_traced
from .variants import ACTIVATIONS, PADDLE, PADDLE_ORIGIN, RESET_AFTER, STANDARD, Variant


def hidden_size(weight_hh: Tensor, variant: Variant) -> int:
    return weight_hh.shape[0 if variant[0] >= PADDLE_ORIGIN else 1]


class _Cell:
    """One step, on an input that is projected and split into the gates' part and the candidate's."""

    def __init__(self, weight: Tensor, bias: Tensor | None, variant: Variant) -> None:
        functions = list(ACTIVATIONS.values())
        self.form, self.activation, self.gate_activation = variant[0], *(functions[i] for i in variant[1:])
        self.size = size = hidden_size(weight, variant)
        self.weight, self.bias = weight, bias
        if self.form >= PADDLE_ORIGIN:
            gates, candidate = weight.reshape(-1).split(2 * size * size)
            self.gate_weight, self.candidate_weight = gates.view(size, -1), candidate.view(size, -1)
        elif self.form != RESET_AFTER:
            self.gate_weight, self.candidate_weight = weight.t().split(2 * size, 1)

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        if self.form != RESET_AFTER and self.bias is not None:
            projected = projected + self.bias
        return projected.split(2 * self.size, -1)

    def step(self, x_gates: Tensor, x_candidate: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The new state; what the candidate took from the old one; both gates; and the candidate."""
        if self.form == RESET_AFTER:
            h_gates, carried = F.linear(h, self.weight, self.bias).split(2 * self.size, 1)
            gates = self.gate_activation(x_gates + h_gates)
            r, z = gates.chunk(2, 1)
            c = self.activation(torch.addcmul(x_candidate, r, carried))
        else:
            gates = self.gate_activation(torch.addmm(x_gates, h, self.gate_weight))
            r, z = gates.chunk(2, 1)[:: -1 if self.form >= PADDLE_ORIGIN else 1]
            carried = r * h
            c = self.activation(torch.addmm(x_candidate, carried, self.candidate_weight))
        return torch.lerp(h, c, z) if self.form == PADDLE else torch.lerp(c, h, z), carried, gates, c


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def gru_unit(
    input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, variant: Variant
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, wide = input.dtype, accumulator_dtype(weight.dtype)
    cell = _Cell(_cast(weight, wide), None if bias is None else _cast(bias, wide), variant)
    x_gates, x_candidate = cell.split(_cast(input, wide))
    hidden, carried, gates, c = cell.step(x_gates, x_candidate, _cast(hidden, wide))
    return (
        _cast(hidden, dtype),
        _cast(carried.detach(), dtype),
        _cast(torch.cat([gates, c], 1).detach(), dtype),
    )


class _Sweep:
    """A layer's weights, run from the first step to the last over a full batch."""

    def __init__(self, weights: list[Any], variant: Variant) -> None:
        self.weights, self.variant = weights, variant
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        # Whether torch.gru can do the work. It cannot be mapped, nor differentiated twice on a GPU.
        self.is_pytorchs = (
            tuple(variant) == STANDARD
            and weight_ih is not None
            and (bias_ih is None) == (bias_hh is None)
            and weight_hh.is_cpu
            and not is_transformed()
        )

    def pytorch_options(self) -> tuple[list[Tensor], bool, int, float, bool, bool]:
        has_bias = self.weights[2] is not None
        return self.weights[: 4 if has_bias else 2], has_bias, 1, 0.0, False, False

    def __call__(self, input: Tensor, h: Tensor, restarts: Tensor | None, live: Tensor | None) -> Tensor:
        """(T, N, H). The state is cleared before the steps where `restarts` (T, N) is true."""
        if restarts is None and self.is_pytorchs:
            return torch.gru(input, h[None], *self.pytorch_options(), False)[0]
        weight_ih, weight_hh, bias_ih, bias_hh = self.weights
        if live is not None:  # An unbounded state could overflow in the padding, and spoil the gradients.
            restarts = ~live if restarts is None else restarts | ~live
        if weight_ih is not None:
            input = F.linear(input, weight_ih, bias_ih)
        elif bias_ih is not None:
            input = input + bias_ih
        cell, states = _Cell(weight_hh, bias_hh, self.variant), []
        for t, (x_gates, x_candidate) in enumerate(zip(*(part.unbind() for part in cell.split(input)))):
            if restarts is not None:
                h = h.masked_fill(restarts[t, :, None], 0)
            h = cell.step(x_gates, x_candidate, h)[0]
            states.append(h)
        return torch.stack(states)


def _check_lengths(lengths: Tensor, steps: int) -> None:
    if is_traced(lengths) or is_traced(lengths := torch.func.debug_unwrap(lengths)):
        return
    for length in lengths.flatten().tolist():
        if not 0 <= length <= steps:
            raise ValueError(f"lengths must be in [0, {steps}], got {length}")


def _padded(
    sweep: _Sweep, input: Tensor, h: Tensor, lengths: Tensor | None, reset: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """The output and last state for an input (T, N, *), by turning each row to the order it is read in."""
    steps, count = input.shape[:2]
    if steps == 0:
        # The empty sum joins every argument to the graph, so that each gets its gradient of zero.
        nothing = sum(tensor[:0].sum() for tensor in (input, *sweep.weights) if tensor is not None)
        return h.new_zeros(0, *h.shape) + nothing, h + nothing
    live = None
    if lengths is not None:
        lengths = lengths.to(input.device)
        if reset is None and sweep.is_pytorchs and not is_traced(lengths) and lengths.any():
            starts = torch.arange(steps, device="cpu") * count
            rows, last = _ragged_on_pytorch(sweep, input.flatten(0, 1), h, lengths, starts, reverse)
            return rows.unflatten(0, (steps, count)), last
        times, rows = (
            torch.arange(steps, device=input.device)[:, None],
            torch.arange(count, device=input.device),
        )
        live = times < lengths
        input = torch.where(live[..., None], input, 0)

    def turned(tensor: Tensor) -> Tensor:
        if not reverse:
            return tensor
        return tensor.flip(0) if lengths is None else tensor[(lengths - 1 - times) % steps, rows]

    if reset is not None and reverse:  # Read backwards, a reset takes effect after its own step.
        reset = F.pad(turned(reset)[:-1], (0, 0, 1, 0))
    states = sweep(turned(input), h, reset, live)
    if lengths is None or live is None:
        return turned(states), states[-1]
    last = torch.where(lengths[:, None] > 0, states[(lengths - 1) % steps, rows], h)
    return torch.where(live[..., None], turned(states), 0), last


def _ragged_on_pytorch(
    sweep: _Sweep, rows: Tensor, h: Tensor, lengths: Tensor, starts: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Runs only the real steps, of which there must be one. Sequence n has row `starts[t] + n` at time t."""
    lengths, order = lengths.sort(descending=True, stable=True)
    step = torch.arange(int(lengths[0]), device="cpu")[:, None]
    live = step < lengths
    used, batch_sizes = (starts[lengths - 1 - step if reverse else step] + order)[live], live.sum(1)
    order = order[: batch_sizes[0]]
    states, last = torch.gru(
        rows.index_select(0, used), batch_sizes, h[order][None], *sweep.pytorch_options()
    )
    return h.new_zeros(len(rows), h.shape[1]).index_copy_(0, used, states), h.index_copy(0, order, last[0])


def _packed(
    sweep: _Sweep, input: Tensor, h: Tensor, batch_sizes: Tensor, reset: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    live = torch.arange(len(h), device="cpu") < batch_sizes[:, None]  # (T, N)
    positions = live.flatten().nonzero()[:, 0].to(input.device)
    if (
        len(positions) != len(input)
        or (batch_sizes.diff() > 0).any()
        or not torch.equal(live.sum(1), batch_sizes)
    ):
        raise ValueError(f"batch_sizes must not grow, and must add up to the input's {len(input)} rows")
    if reset is None and sweep.is_pytorchs and len(input):
        return _ragged_on_pytorch(sweep, input, h, live.sum(0), batch_sizes.cumsum(0) - batch_sizes, reverse)

    def pad(rows: Tensor) -> Tensor:
        return (
            rows.new_zeros(live.numel(), *rows.shape[1:])
            .index_copy(0, positions, rows)
            .unflatten(0, live.shape)
        )

    output, last = _padded(sweep, pad(input), h, live.sum(0), None if reset is None else pad(reset), reverse)
    return output.flatten(0, 1).index_select(0, positions), last


def gru_layer(
    input: Tensor,
    hidden: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    variant: Variant,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    dtype, wide, size = input.dtype, accumulator_dtype(weight_hh.dtype), hidden_size(weight_hh, variant)
    weights = [
        w if w is None or w.dtype == wide else w.to(wide) for w in (weight_ih, weight_hh, bias_ih, bias_hh)
    ]
    sweep, input = _Sweep(weights, variant), _cast(input, wide)
    if hidden is None:
        h = input.new_zeros(input.shape[-2], size)
    else:
        h = _cast(hidden if hidden.dim() == 2 else hidden[0], wide)

    if batch_sizes is not None:
        output, last = _packed(sweep, input, h, batch_sizes, reset, reverse)
    elif input.dim() == 3:
        if lengths is not None:
            _check_lengths(lengths, input.shape[0])
        output, last = _padded(sweep, input, h, lengths, reset, reverse)
    else:
        if reset is None and sweep.is_pytorchs:
            output = torch.gru_cell(input, h, *sweep.weights)
        else:
            output = sweep(input[None], h, None if reset is None or reverse else reset[None], None)[0]
        last = output
    return _cast(output, dtype), last.unsqueeze(0).to(dtype, copy=True)
