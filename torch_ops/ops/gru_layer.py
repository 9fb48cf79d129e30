"""One layer and direction of a GRU as an operator: what `GRU`, `GRUCell` and `dynamic_gru` are built on.

T steps, N sequences, H units. `csrc/common/gru.h` describes the kernels.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import export, private
from .._core.checks import accumulator_dtype
from .._core.registration import Kernel, Operator, backward_through, is_traced, needs_aten_backward
from . import gru_onnx
from .gru_variants import (
    STANDARD,
    VARIANT_SCHEMA,
    Step,
    Variant,
    aten_operands,
    cast,
    fake_gradients,
    hidden_size,
    only_needed,
)
from .lengths import longest, on_real_steps


class _Call(NamedTuple):
    """The operator's arguments. It returns the output, laid out as the input, and the last state (1, N, H)."""

    input: (
        Tensor  # (T, N, *); or (N, *), one step; or a PackedSequence's data, with `batch_sizes` and `hidden`
    )
    hidden: Tensor | None  # (N, H) or (1, N, H)
    weight_ih: Tensor | None  # None if the input is already projected
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    lengths: Tensor | None  # (N,)
    batch_sizes: Tensor | None
    reset: Tensor | None  # (T, N)
    form: str
    activation: str
    gate_activation: str
    operands: torch.dtype  # of a wide layer's products
    reverse: bool

    @property
    def weights(self) -> list[Any]:
        return [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]

    @property
    def variant(self) -> Variant:
        return Variant(self.form, self.activation, self.gate_activation)


_ARGUMENTS = (
    "Tensor input, Tensor? hidden, Tensor? weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    f"Tensor? lengths, Tensor? batch_sizes, Tensor? reset, {VARIANT_SCHEMA}, ScalarType operands, bool reverse"
)
_LENGTHS = _Call._fields.index("lengths")
_BATCH_SIZES = _Call._fields.index("batch_sizes")
_NUM_REALS = _Call._fields.index("bias_hh") + 1
_NUM_TENSORS = _Call._fields.index("form")


class _Sweep:
    """The ATen version's pass over a batch (T, N, *). Its state has the accumulator's dtype."""

    def __init__(self, call: _Call, *, as_scan: bool) -> None:
        self.wide = accumulator_dtype(call.weight_hh.dtype)
        self.size = hidden_size(call.weight_hh, call.form)
        operands = aten_operands(call.input, call.weight_hh, self.size, call.operands)
        self.weights = [cast(weight, operands) for weight in call.weights]
        self.variant = call.variant
        self.reverse = call.reverse
        self.as_scan = as_scan
        # Whether torch.gru can do the work. It cannot be mapped, nor differentiated twice on a GPU.
        self.is_pytorchs = (
            self.variant == STANDARD
            and operands == self.wide
            and call.weight_ih is not None
            and (call.bias_ih is None) == (call.bias_hh is None)
            and call.weight_hh.is_cpu
            and not (as_scan or private.is_transformed())
        )

    def one_step(self, input: Tensor, h: Tensor) -> Tensor:
        if self.is_pytorchs:
            return torch.gru_cell(cast(input, self.wide), h, *self.weights)
        return self._step()(self._projected(input), h)[0]

    def padded(
        self, input: Tensor, h: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the last state."""
        given = [weight for weight in self.weights if weight is not None]
        if not self.as_scan and input.shape[0] == 0:
            # The empty sum joins every argument to the graph, so that each gets its gradient of zero.
            nothing = sum(tensor[:0].sum() for tensor in (input, *given))
            return h.new_zeros(0, *h.shape) + nothing, h + nothing
        if self.is_pytorchs and lengths is None and reset is None:
            plain: dict[str, Any] = dict(
                num_layers=1, dropout=0.0, train=False, bidirectional=False, batch_first=False
            )
            output, last = torch.gru(
                self._turned(cast(input, self.wide)), h[None], given, has_biases=len(given) == 4, **plain
            )
            return self._turned(output), last[0]

        times = torch.arange(input.shape[0], device=input.device)[:, None, None]
        inputs = {}  # each (T, N, *)
        if lengths is not None:
            inputs["live"] = times < lengths.to(input.device)[:, None]
            input = torch.where(inputs["live"], input, 0)
        if reset is not None:
            reset = reset[..., None] if lengths is None else reset[..., None] & inputs["live"]
            # Read backwards, a reset takes effect after its own step, unless that is the last.
            inputs |= {"clear_after": reset & (times > 0)} if self.reverse else {"clear_before": reset}
        inputs["projected"] = self._projected(input)
        loop = self._scan if self.as_scan else self._loop
        last, states = loop(h, {name: self._turned(tensor) for name, tensor in inputs.items()})
        output = self._turned(states)
        return output if lengths is None else torch.where(inputs["live"], output, 0), last

    def packed(self, rows: Tensor, h: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Steps with one batch size form a full batch. PyTorch's packed backward pass is quadratic in T."""
        sizes = torch.func.debug_unwrap(batch_sizes).tolist()
        if sum(sizes) != len(rows) or sizes != sorted(sizes, reverse=True) or sizes[:1] != [len(h)]:
            raise ValueError(f"batch_sizes must not grow, and must add up to the input's {len(rows)} rows")
        shapes = [(len(list(run)), count) for count, run in itertools.groupby(sizes)]
        blocks = list(rows.split([steps * count for steps, count in shapes]))
        for index in sorted(range(len(blocks)), reverse=self.reverse):
            count = shapes[index][1]
            running, waiting = h.split([count, len(h) - count])
            output, running = self.padded(blocks[index].unflatten(0, shapes[index]), running)
            blocks[index] = output.flatten(0, 1)
            h = torch.cat([running, waiting])
        return torch.cat(blocks), h

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.flip(0) if self.reverse else tensor

    def _step(self) -> Step:
        _, weight_hh, _, bias_hh = self.weights
        return Step(weight_hh, bias_hh, self.variant)

    def _projected(self, input: Tensor) -> Tensor:
        weight_ih, _, bias_ih, _ = self.weights
        if weight_ih is not None:
            input = F.linear(cast(input, weight_ih.dtype), weight_ih, bias_ih)
        elif bias_ih is not None:
            input = cast(input, self.wide) + bias_ih
        return self._step().with_bias(cast(input, self.wide))

    @staticmethod
    def _advance(step: Step, h: Tensor, now: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The state to go on with, and the one to put out."""
        if "clear_before" in now:
            h = h.masked_fill(now["clear_before"], 0)
        new = step(now["projected"], h)[0]
        if "live" in now:
            new = torch.where(now["live"], new, h)
        return new.masked_fill(now["clear_after"], 0) if "clear_after" in now else new, new

    def _loop(self, h: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        step = self._step()
        states = []
        for values in zip(*(tensor.unbind() for tensor in inputs.values())):
            h, state = self._advance(step, h, dict(zip(inputs, values)))
            states.append(state)
        return h, torch.stack(states)

    def _scan(self, h: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        # Inductor needs the body to name N, which under strict export it cannot.
        count = -1 if torch.compiler.is_dynamo_compiling() else h.shape[0]

        # No two of a scan's inputs or results may share memory.
        def body(h: Tensor, now: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            h, state = self._advance(self._step(), h, now)
            return h.contiguous(), state.expand(count, -1).clone(memory_format=torch.contiguous_format)

        return private.scan(body, h.clone(memory_format=torch.contiguous_format), inputs)


def _aten(*args: Any, as_scan: bool = False) -> tuple[Tensor, Tensor]:
    call = _Call(*args)
    sweep = _Sweep(call, as_scan=as_scan)
    input = call.input
    if call.hidden is None:
        h = input.new_zeros(input.shape[-2], sweep.size, dtype=sweep.wide)
    else:
        h = cast(call.hidden if call.hidden.dim() == 2 else call.hidden[0], sweep.wide)

    lengths = call.lengths
    if call.batch_sizes is not None:
        output, last = sweep.packed(input, h, call.batch_sizes)
    elif input.dim() == 2:
        output = sweep.one_step(input, h)
        last = output
    elif (
        lengths is None
        or is_traced(lengths)
        or is_traced(torch.func.debug_unwrap(lengths))
        or longest(lengths, input.shape[0]) == 0
        or call.reset is not None
        or private.is_transformed()
    ):
        output, last = sweep.padded(input, h, lengths, call.reset)
    else:
        output, last = on_real_steps(sweep.packed, input, h, lengths)
    return cast(output, input.dtype), last.unsqueeze(0).to(input.dtype, copy=True)


def refuse_packed() -> None:
    export.refuse("a PackedSequence", "its shapes depend on its data. Pass a padded batch with lengths")


def _portable(*args: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*args)
    if call.batch_sizes is not None:
        refuse_packed()
    if call.lengths is not None:
        private.assert_on_device(((call.lengths >= 0) & (call.lengths <= call.input.shape[0])).all())
    return _aten(*call, as_scan=True)


def _onnx(*args: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*args)
    if call.batch_sizes is not None or call.reset is not None or not gru_onnx.has_node(call.variant):
        return _portable(*call)
    hidden = call.hidden if call.hidden is None or call.hidden.dim() == 3 else call.hidden[None]
    steps = call.input if call.input.dim() == 3 else call.input[None]
    output, last = gru_onnx.gru_node(
        steps, hidden, [call.weights], call.lengths, call.variant, reverse=call.reverse
    )
    return output if call.input.dim() == 3 else output.squeeze(0), last


def _fake_infer(*args: Any) -> tuple[Tensor, ...]:
    call = _Call(*args)
    size = hidden_size(call.weight_hh, call.form)
    count = (call.input if call.hidden is None else call.hidden).shape[-2]
    return call.input.new_empty(*call.input.shape[:-1], size), call.input.new_empty(1, count, size)


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    output, last_state = _fake_infer(*args)
    positions, size = output.flatten(0, -2).shape
    wide = accumulator_dtype(_Call(*args).weight_hh.dtype)
    return (
        output,
        last_state,
        *(output.new_empty(positions, blocks * size, dtype=wide) for blocks in (3, 1, 1)),
    )


class _Kernels:
    def __init__(self, overload: str, *tags: torch.Tag) -> None:
        kernel = functools.partial(Kernel, tags=tags)
        self.infer = kernel(f"_gru_layer_infer{overload}({_ARGUMENTS}) -> (Tensor, Tensor)", _fake_infer).op
        # Also returns each step's gates, what its candidate took from the old state, and the old state.
        self.forward = kernel(
            f"_gru_layer_forward{overload}({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
            _fake_forward,
        ).op
        # A gradient for each real argument that `needs` names, and an empty tensor for the others.
        self.backward = kernel(
            f"_gru_layer_backward{overload}({_ARGUMENTS}, Tensor gates, Tensor carried, Tensor previous, "
            "Tensor? grad_output, Tensor? grad_last_state, bool[6] needs) "
            "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
            fake_gradients,
        ).op


_FULL = _Kernels("")
# The same kernels. They read the lengths on the host, which the replay of a CUDA graph would not repeat.
_RAGGED = _Kernels(".ragged", torch.Tag.cudagraph_unsafe)


def _kernels_for(args: tuple[Any, ...]) -> _Kernels:
    return _FULL if args[_LENGTHS] is None and args[_BATCH_SIZES] is None else _RAGGED


class _GRULayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        output, last_state, gates, carried, previous = _kernels_for(args).forward(*args)
        ctx.save_for_backward(gates, carried, previous, *args[:_NUM_TENSORS])
        ctx.options = args[_NUM_TENSORS:]
        ctx.set_materialize_grads(False)
        return output, last_state

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gates, carried, previous, *tensors = ctx.saved_tensors
        call = _Call(*tensors, *ctx.options)
        needs = ctx.needs_input_grad
        if needs_aten_backward():
            return backward_through(gru_layer.aten, call, needs, grads)
        results = _kernels_for(call).backward(*call, gates, carried, previous, *grads, needs[:_NUM_REALS])
        return only_needed(results, needs)


gru_layer = Operator(
    f"gru_layer({_ARGUMENTS}) -> (Tensor, Tensor)",
    _GRULayer,
    _aten,
    lambda *args: _kernels_for(args).infer(*args),
    traceable=False,
    tags=(torch.Tag.cudagraph_unsafe,),
    portable=_portable,
    onnx=_onnx,
)
