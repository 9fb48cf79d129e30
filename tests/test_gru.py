import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.contract import (
    KernelCalls,
    ModuleContract,
    OperatorContract,
    assert_accurate,
    assert_identical,
    assert_survives_bad_arguments,
)
from tests.gru_reference import ACTIVATIONS, fill, run_layers, step, with_gradients
from torch_ops import GRU, GRUCell, use_backend
from torch_ops.rnn import cudnn


def assert_all_accurate(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        assert_accurate(result, wanted)


class LayerContract(OperatorContract):
    """A module as a function of its inputs and parameters."""

    is_module = True
    ships = True

    def parameters(self, dtype):
        return {
            name: (torch.randn(value.shape) / 2).to(dtype) for name, value in self.layer.named_parameters()
        }

    def run_layer(self, *inputs, **arguments):
        parameters = {
            name: arguments.pop(name) for name in list(arguments) if name.startswith(("weight", "bias"))
        }
        return functional_call(self.layer, parameters, inputs, arguments)

    def test_errors_name_the_argument(self, cpu):
        layer = copy.deepcopy(self.layer)
        tensors = {name: arg for name, arg in self.make(cpu).items() if not hasattr(layer, name)}
        for name, tensor in tensors.items():
            for bad in ("text", tensor.to(torch.complex64), tensor.double()):
                with pytest.raises(TypeError, match=name):
                    layer(**tensors | {name: bad})
            with pytest.raises(ValueError, match=f"{name} must have shape"):
                layer(**tensors | {name: tensor[..., :2]})
            if name != "lengths":
                with pytest.raises(ValueError, match=f"{name} must be on device"):
                    layer(**tensors | {name: tensor.to("meta")})


class TestGRUFunction(LayerContract):
    layer = GRU(3, 5)
    differentiable = ("input", "hx", "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
    per_example = ("input", "hx", "reset")
    example_dim = 1
    differentiable_outputs = 2
    inductor = True

    def arguments(self, examples, dtype):
        inputs = dict(input=torch.randn(3, examples, 3).to(dtype), hx=torch.randn(1, examples, 5).to(dtype))
        return inputs | self.parameters(dtype) | dict(reset=torch.rand(3, examples) < 0.2)

    def call(self, input, hx, **arguments):
        return self.run_layer(input, hx, **arguments)


class TestGRUCellFunction(LayerContract):
    layer = GRUCell(3, 5)
    differentiable = ("input", "hx", "weight_ih", "weight_hh", "bias_ih", "bias_hh")
    per_example = ("input", "hx")

    def arguments(self, examples, dtype):
        inputs = dict(input=torch.randn(examples, 3).to(dtype), hx=torch.randn(examples, 5).to(dtype))
        return inputs | self.parameters(dtype)

    def call(self, input, hx, **arguments):
        return self.run_layer(input, hx, **arguments)


class TestGRU(ModuleContract):
    repr_shows = "num_layers=2, batch_first=True, bidirectional=True, reset_after=False"
    ships = True
    batch_dims = (0, 1)

    def build(self, **factory):
        return GRU(3, 5, 2, batch_first=True, bidirectional=True, reset_after=False, **factory)

    def inputs(self, dtype):
        return torch.randn(2, 3, 3).to(dtype), torch.randn(4, 2, 5).to(dtype)


class TestGRUCell(ModuleContract):
    repr_shows = "GRUCell(3, 5, bias=False, gate_activation='hard_sigmoid')"
    ships = True

    def build(self, **factory):
        return GRUCell(3, 5, False, gate_activation="hard_sigmoid", **factory)

    def inputs(self, dtype):
        return (torch.randn(2, 3).to(dtype),)


def check_against_the_equations(device, steps, count, size, dtype, ragged, **options):
    layer = GRU(3, size, device=device, dtype=dtype, **options)
    exact = copy.deepcopy(layer).to("cpu", torch.float64)
    input = torch.randn(steps, count, 3, dtype=dtype, requires_grad=True)
    hx = torch.randn(len(layer.all_weights), count, size, dtype=dtype, requires_grad=True)
    lengths = torch.randint(0 if ragged else steps, steps + 1, (count,))
    reset = torch.rand(steps, count) < (0.25 if ragged else 0)

    def run():
        extras = dict(lengths=lengths, reset=reset.to(device)) if ragged else {}
        return layer(input.to(device), hx.to(device), **extras)

    expected = run_layers(exact, input.double(), hx.double(), lengths.tolist(), reset)
    assert_all_accurate(
        with_gradients(run(), [input, hx, *layer.parameters()]),
        with_gradients(expected, [input, hx, *exact.parameters()]),
    )
    with torch.no_grad():
        assert_all_accurate(run(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_random_variants_follow_the_equations(device, seed):
    torch.manual_seed(seed)
    choose, names = random.Random(seed).choice, list(ACTIVATIONS)
    check_against_the_equations(
        device, choose([1, 2, 4]), choose([1, 3, 4]), choose([1, 7, 17]), torch.float64, ragged=seed % 4 > 0,
        num_layers=choose([1, 1, 2]), bias=choose([True, True, False]), reset_after=seed < 6,
        activation=names[seed % 6], gate_activation=names[(seed + seed // 6 + 1) % 6],
        **choose([{}, {"reverse": True}, {"bidirectional": True}]),
    )  # fmt: skip


# Each size of the kernel that keeps its weights on chip; a loop around products; threads that share a step.
@pytest.mark.kernels
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(("steps", "count", "size"), [(3, 3, 50), (3, 2, 128), (4, 5, 131), (3, 2, 300)])
def test_wide_layers_follow_the_equations(device, steps, count, size, reset_after):
    options = dict(reset_after=reset_after, reverse=size > 130 if reset_after else size < 130)
    check_against_the_equations(device, steps, count, size, torch.float32, ragged=True, **options)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("steps", "count", "size"), [(9, 301, 33), (2, 4100, 2), (1, 500, 70), (5, 7, 330), (2, 40, 260)]
)
def test_threads_and_groups_cover_every_row(steps, count, size, threads):
    layer = GRU(size + 1, size, bidirectional=True, reset_after=threads != 2, dtype=torch.float64)
    input = torch.randn(steps, count, size + 1, dtype=torch.float64, requires_grad=True)
    extras = dict(lengths=torch.randint(steps + 1, (count,)), reset=torch.rand(steps, count) < 0.1)
    with use_backend("aten"):
        expected = with_gradients(layer(input, **extras), [input, *layer.parameters()])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with use_backend("native"):
            assert_all_accurate(
                with_gradients(layer(input, **extras), [input, *layer.parameters()]), expected
            )
    finally:
        torch.set_num_threads(before)


def check_equals_pytorch(device, form, with_state, **options):
    theirs = nn.GRU(4, 6, **options).to(device, torch.float64)
    ours = GRU(4, 6, **options).to(device, torch.float64)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    ours.flatten_parameters()
    batch = () if form == "unbatched" else (5,)
    input = torch.randn(5, *batch, 4, device=device, dtype=torch.float64, requires_grad=True)
    hx = torch.randn(len(ours.all_weights), *batch, 6, device=device, dtype=torch.float64, requires_grad=True)

    def results(layer):
        given = input
        if form in ("sorted", "unsorted"):
            lengths = [5, 4, 4, 2, 1] if form == "sorted" else [2, 4, 1, 3, 4]
            given = pack_padded_sequence(input, lengths, layer.batch_first, enforce_sorted=form == "sorted")
        torch.manual_seed(2)
        output, h_n = layer(given, hx if with_state else None)
        if isinstance(given, PackedSequence):
            assert_identical(output[1:], given[1:])
            output = output.data
        return with_gradients((output, h_n), [input, hx, *layer.parameters()])

    assert_all_accurate(results(ours), results(theirs))


FORMS = ["padded", "unbatched", "sorted", "unsorted"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, dict(bias=False, batch_first=True), dict(num_layers=3, bidirectional=True, batch_first=True)],
    ids=["plain", "no_bias", "deep"],
)
def test_equals_pytorch(device, form, with_state, options):
    check_equals_pytorch(device, form, with_state, **options)


def test_dropout_equals_pytorch(cpu):
    check_equals_pytorch(cpu, "padded", True, num_layers=3, dropout=0.4)
    layer, input = GRU(2, 3, 2, dropout=0.5).eval(), torch.randn(4, 2)
    assert_identical(layer(input), layer(input))


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Sends the CPU down the route to cuDNN, which ends in torch.gru. Lists the calls' batch sizes, or None."""
    calls, gru = [], torch.gru

    def as_strict_as_cudnn(input, *args, **options):
        if "hx" in options:
            assert options["hx"].is_contiguous()
            calls.append(args[0].tolist() if args else None)
        return gru(input, *args, **options)

    monkeypatch.setattr(cudnn, "_is_available", lambda input: True)
    monkeypatch.setattr(torch, "gru", as_strict_as_cudnn)
    return calls


@pytest.mark.parametrize("form", FORMS)
def test_the_route_to_cudnn(cudnn_calls, form):
    check_equals_pytorch("cpu", form, form != "padded", num_layers=2, bidirectional=True, batch_first=True)
    assert len(cudnn_calls) == 1


@pytest.mark.parametrize(
    ("size", "lengths", "calls"),
    [(3, None, [None]), (3, [1, 0, 2], []), (129, [1, 0, 2], [[2, 1]]), (129, [0, 0, 0], [])],
)
def test_cudnn_takes_a_learnt_state_and_wide_layers_with_lengths(cudnn_calls, size, lengths, calls):
    layer = GRU(2, size, 2, bidirectional=True).double()
    input = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    learnt = torch.randn(4, 1, size, dtype=torch.float64, requires_grad=True)
    hx, leaves = learnt.expand(4, 3, size), [input, learnt, *layer.parameters()]
    expected = run_layers(layer, input, hx, lengths or [3] * 3, torch.zeros(3, 3, dtype=torch.bool))
    assert_close(with_gradients(layer(input, hx, lengths=lengths), leaves), with_gradients(expected, leaves))
    assert cudnn_calls == calls
    assert torch.autograd.gradgradcheck(lambda input: layer(input, lengths=lengths), input, fast_mode=True)


@pytest.mark.parametrize(
    ("version", "capability", "expected"),
    [(91300, (8, 0), True), (91002, (9, 0), False), (91500, (7, 5), False)],
)
def test_bfloat16_goes_to_cudnn_where_that_has_it(monkeypatch, version, capability, expected):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert cudnn.serves(torch.ones(1, dtype=torch.bfloat16)) == expected


def test_only_calls_with_lengths_are_kept_out_of_cuda_graphs():
    layer, input = GRU(2, 3), torch.randn(3, 2, 2)
    for lengths in (None, [3, 1]):
        with use_backend("native"), KernelCalls() as recorder:
            layer(input, lengths=lengths)[0].sum().backward()
        assert [torch.Tag.cudagraph_unsafe in op.tags for op in recorder.calls] == [bool(lengths)] * 2


@pytest.mark.kernels
def test_a_schedule_longer_than_one_launch_carries(device):
    layer, input = GRU(1, 3, device=device), torch.randn(2, 601, 1, device=device)
    lengths = torch.randint(1, 3, (601,))
    assert_close(layer(input, lengths=lengths)[1][0], layer(input)[0][lengths - 1, torch.arange(601)])


class Results(TorchDispatchMode):
    """Records the size and dtype of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.elements, self.dtypes = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.elements += tensor.numel()
            self.dtypes.add(tensor.dtype)
        return result


@pytest.mark.parametrize("form", ["lengths", "packed", "reset"])
@pytest.mark.parametrize("options", [{}, dict(reset_after=False, gate_activation="hard_sigmoid")])
def test_aten_is_linear_in_the_steps_and_needs_no_float64(form, options):
    layer, elements = GRU(2, 3, bidirectional=True, **options), []
    for steps in (10, 40):
        input, lengths = torch.randn(steps, 8, 2, requires_grad=True), torch.arange(3, 11) * steps // 10
        extras = {"lengths": lengths} | ({"reset": input[..., 0] > 1} if form == "reset" else {})
        if form == "packed":
            input, extras = pack_padded_sequence(input, lengths, enforce_sorted=False), {}
        with use_backend("aten"), Results() as results:
            layer(input, **extras)[1].sum().backward()
        assert torch.float64 not in results.dtypes
        elements.append(results.elements)
    assert elements[1] <= 4.2 * elements[0]


@pytest.mark.parametrize(("ours", "theirs"), [(GRU, nn.GRU), (GRUCell, nn.GRUCell)])
def test_starts_as_pytorch_does(ours, theirs):
    states = []
    for kind in (ours, theirs):
        torch.manual_seed(0)
        states.append(kind(3, 4).state_dict())
    assert_identical(*states)


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cell_follows_the_equations(device, reset_after, batch):
    cell = GRUCell(4, 19, reset_after=reset_after, device=device)
    input, hx = torch.randn(*batch, 4, device=device), torch.randn(*batch, 19, device=device)
    for given, h in ((hx, hx), (None, torch.zeros_like(hx))):
        rows = [step(cell, "", *pair) for pair in zip(input.view(-1, 4), h.view(-1, 19))]
        assert_close(cell(input, given), torch.stack(rows).view(hx.shape))


@pytest.mark.parametrize(("steps", "size"), [(1, 64), (1000, 64), (30, 300)])
def test_float32_error_is_within_twice_pytorchs(cpu, steps, size):
    theirs, ours, input = nn.GRU(size, size), GRU(size, size), torch.randn(steps, 4, size)
    ours.load_state_dict(theirs.state_dict())

    def results(layer, input):
        return with_gradients(layer(input.requires_grad_())[:1], [input, *layer.parameters()])

    exact = results(copy.deepcopy(theirs).double(), input.double())
    for mine, other, wanted in zip(results(ours, input), results(theirs, input), exact):
        assert (mine - wanted).norm() <= 2 * (other - wanted).norm()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("lengths", "reset_after"),
    [([1], True), ([1, 1, 1], False), ([1] * 7, True), ([1] * 13, True), ([2, 0, 3], True), ([3, 3], False)],
)
def test_wide_half_layers_are_as_accurate_as_a_half_loop(device, dtype, lengths, reset_after):
    # At this size the products may take their operands as halves.
    # One row's gradient needs enough values that the norm of its error is not luck.
    layer = GRU(61, 163, reset_after=reset_after, dtype=dtype)
    shape = max(lengths), len(lengths)
    input, hx = torch.randn(*shape, 61).to(dtype), torch.randn(1, len(lengths), 163).to(dtype)

    def results(run, device, dtype):
        twin = copy.deepcopy(layer).to(device, dtype)
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in (input, hx)]
        found = with_gradients(run(twin, *leaves), [*leaves, *twin.parameters()])
        return [tensor.double().cpu() for tensor in found]

    def loop(*arguments):
        return run_layers(*arguments, lengths, torch.zeros(shape, dtype=torch.bool))

    actual = results(lambda twin, *leaves: twin(*leaves, lengths=lengths), device, dtype)
    for mine, plain, exact in zip(actual, results(loop, "cpu", dtype), results(loop, "cpu", torch.float64)):
        assert (mine - exact).norm() <= 1.1 * (plain - exact).norm()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_layers_under_autocast_are_as_accurate_as_pytorchs(device, dtype):
    theirs, ours = nn.GRU(130, 130, device=device), GRU(130, 130, device=device)
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(5, 14, 130, device=device).to(dtype).requires_grad_()

    def results(layer):
        with torch.autocast(device, torch.bfloat16):
            output = layer(input)[0]
        return with_gradients([output], [input, *layer.parameters()])

    exact = with_gradients(theirs(input.float())[:1], [input, *theirs.parameters()])
    for mine, plain, wanted in zip(results(ours), results(theirs), exact):
        assert (mine - wanted).float().norm() <= 1.1 * (plain - wanted).float().norm()


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(), (3,), (4, 1, 1), (2, 3)])
def test_broadcast_upstream_gradient(device, shape):
    layer, input = GRU(2, 3, batch_first=True, device=device), torch.randn(4, 2, 2, device=device)
    output, upstream = (
        layer(input, lengths=[1, 2, 0, 2])[0],
        torch.randn(shape, device=device).expand(4, 2, 3),
    )
    grads = [
        torch.autograd.grad(output, list(layer.parameters()), grad, retain_graph=True)
        for grad in (upstream, upstream.clone(memory_format=torch.contiguous_format))
    ]
    assert_identical(*grads)


@pytest.mark.parametrize("reset_after", [True, False])
def test_padding_is_never_read(device, reset_after):
    layer = GRU(2, 3, 2, batch_first=True, bidirectional=True, reset_after=reset_after, device=device)
    input, lengths = torch.randn(3, 4, 2, device=device), [2, 0, 4]
    spoiled = input.clone()
    spoiled[0, 2:] = spoiled[1] = torch.nan
    results = [
        with_gradients(layer(x.requires_grad_(), lengths=lengths), [x, *layer.parameters()])
        for x in (input, spoiled)
    ]
    assert_identical(*results)


@pytest.mark.parametrize("reset_after", [True, False])
def test_lengths_and_packing_follow_the_equations(device, reset_after):
    layer = GRU(2, 3, bidirectional=True, reset_after=reset_after, device=device)
    input, hx = torch.randn(5, 4, 2, device=device), torch.randn(2, 4, 3, device=device)
    for lengths in ([0, 0, 0, 0], np.array([2, 0, 4, 0]), [2, 1, 5, 3]):
        expected = run_layers(layer, input, hx, lengths, torch.zeros(5, 4, dtype=torch.bool))
        assert_close(layer(input, hx, lengths=lengths), expected)
    output, h_n = layer(pack_padded_sequence(input, lengths, enforce_sorted=False), hx)
    assert_close((pad_packed_sequence(output)[0], h_n), expected)


@pytest.mark.kernels
def test_inference_on_a_nearly_full_batch(device):
    layer, input = GRU(2, 3, bidirectional=True, device=device), torch.randn(4, 3, 2, device=device)
    input[3, 0] = torch.nan
    expected = layer(input, lengths=[3, 4, 4])
    with torch.no_grad():
        assert_close(layer(input, lengths=[3, 4, 4]), expected)


def test_each_sequence_of_a_row_gives_what_it_would_alone(device):
    layer = GRU(2, 3, 2, bidirectional=True, device=device)
    pieces = [torch.randn(length, 2, device=device) for length in (3, 1, 2, 2)]
    pieces[2][0] = torch.nan
    reset = torch.tensor([0, 0, 0, 1, 1, 0, 1, 0], device=device).bool()
    alone = torch.cat([layer(piece)[0] for piece in pieces])
    assert_close(layer(torch.cat(pieces), reset=reset)[0], alone, equal_nan=True)


@pytest.mark.kernels
@pytest.mark.parametrize("lengths", [None, [0, 0]])
def test_no_steps(device, lengths):
    layer = GRU(2, 3, device=device)
    input, hx = torch.zeros(0, 2, 2, device=device), torch.randn(1, 2, 3, device=device, requires_grad=True)
    output, h_n = layer(input, hx, lengths=lengths)
    assert output.shape == (0, 2, 3) and torch.equal(h_n, hx)
    h_n.sum().backward()
    assert (hx.grad == 1).all() and not any(parameter.grad.any() for parameter in layer.parameters())


def test_output_may_be_changed_in_place(cpu):
    layer, input = GRU(2, 3), torch.randn(4, 2, 2)
    expected = with_gradients([layer(input)[0].relu()], layer.parameters())
    assert_identical(with_gradients([layer(input)[0].relu_()], layer.parameters()), expected)


def test_follows_a_parametrized_weight(device):
    layer, input = GRU(2, 3, device=device), torch.randn(4, 2, 2, device=device)
    expected = layer(input)
    nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    assert_close(layer(input), expected)
    layer(input)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("lengths", [[2, -1], [2, 4]])
def test_lengths_out_of_range(cpu, lengths):
    with pytest.raises(ValueError, match=rf"lengths must be in \[0, 3\], got {lengths[1]}"):
        GRU(2, 3)(torch.zeros(3, 2, 2), lengths=lengths)


def test_bad_options():
    for name, options in [
        ("reverse", dict(reverse=True, bidirectional=True)),
        ("activation", dict(activation="gelu")),
        ("num_layers", dict(num_layers=0)),
        ("dropout", dict(dropout=2)),
    ]:
        with pytest.raises(ValueError, match=name):
            GRU(2, 3, **options)
    with pytest.raises(ValueError, match="lengths"):
        GRU(2, 3)(pack_padded_sequence(torch.zeros(1, 1, 2), [1]), lengths=[1])


@pytest.mark.kernels
def test_packed_call_survives_bad_arguments():
    packed = pack_padded_sequence(torch.randn(3, 2, 2), [3, 1])
    assert_survives_bad_arguments(lambda: GRU(2, 3, reverse=True)(packed)[1].sum().backward())


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.317574), (False, 0.122459)])
def test_reset_gate_is_on_the_right_side(device, reset_after, expected):
    swap, odds = [[0, 0]] * 4 + [[0, 1], [1, 0]], math.log(3)
    cell = fill(GRUCell(1, 2, reset_after=reset_after), weight_hh=swap, bias_ih=[-odds, odds, 0, 0, 0, 0])
    state = cell.to(device)(torch.zeros(1, device=device), torch.tensor([1.0, 0], device=device))
    assert state.tolist() == pytest.approx([0.5, expected], abs=1e-6)


@pytest.mark.parametrize(("name", "expected"), [("hard_sigmoid", 2 / 3), ("hard_sigmoid_keras2", 0.7)])
def test_two_hard_sigmoids(device, name, expected):
    cell = fill(GRUCell(1, 1, gate_activation=name, device=device), bias_ih=[0, 1, 0])
    assert cell(torch.zeros(1, device=device), torch.ones(1, device=device)).item() == pytest.approx(expected)


def test_second_derivative(device):
    layer = fill(GRU(1, 1, device=device), weight_ih=[[0], [0], [1]])
    input = torch.ones(1, 1, device=device, requires_grad=True)
    output = layer(input)[0]
    first = torch.autograd.grad(output, input, create_graph=True)[0]
    values = [value.item() for value in (output, first, torch.autograd.grad(first, input)[0])]
    assert values == pytest.approx([0.380797, 0.209987, -0.319850], abs=1e-6)


def test_batched_gradients(device):
    layer, input = GRU(2, 3, reset_after=False, device=device), torch.randn(3, 2, device=device)
    jacobian = torch.autograd.functional.jacobian(layer, input, vectorize=True)
    assert_close(jacobian, torch.func.jacrev(layer)(input))


def test_inductor_with_some_gradients_left_out():
    layer, packed = GRU(2, 3, bias=False), pack_padded_sequence(torch.randn(3, 2, 2), [3, 1])
    compiled = torch.compile(layer, fullgraph=True)
    assert_close(*(with_gradients(run(packed)[1:], layer.parameters()) for run in (compiled, layer)))


def test_compiles_whole_to_a_graph_that_does_not_grow(device):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    layer, sizes = fill(GRU(1, 1, device=device)), []

    def count_nodes(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return make_boxed_func(graph)

    for steps in (3, 50):
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=count_nodes))
        input, hx = torch.zeros(steps, 1, 1, device=device), torch.ones(1, 1, 1, device=device)
        output = compiled(input, hx, lengths=torch.tensor([3]))[0]
        output.sum().backward()
        assert output.flatten().tolist() == [0.5, 0.25, 0.125] + [0] * (steps - 3)
    assert len(sizes) == 4 and sizes[:2] == sizes[2:]
