import math

import pytest
import torch
from torch.testing import assert_close

from tests import golden_files
from tests.contract import ModuleContract, OperatorContract, assert_accurate
from tests.gru_reference import with_gradients
from torch_ops import GRUUnit, gru_unit, paddle, use_backend


class TestGRUUnitFunction(OperatorContract):
    differentiable = ("input", "hidden", "weight", "bias")
    per_example = autocast = ("input", "hidden")
    ships = True

    def arguments(self, examples, dtype):
        shapes = dict(input=(examples, 21), hidden=(examples, 7), weight=(7, 21), bias=(1, 21))
        return {name: (torch.randn(shape) / 2).to(dtype) for name, shape in shapes.items()}

    def call(self, **arguments):
        return tuple(gru_unit(**arguments))


class TestGRUUnit(ModuleContract):
    repr_shows = "GRUUnit(5, activation='relu', origin_mode=False)"
    ships = True

    def build(self, **factory):
        return GRUUnit(5, activation="relu", origin_mode=False, **factory)

    def inputs(self, dtype):
        return torch.randn(3, 15).to(dtype), torch.randn(3, 5).to(dtype)


class TestDynamicGRU(OperatorContract):
    differentiable = ("input", "weight", "bias", "h_0")
    per_example = ("input", "lengths", "h_0")
    ships = True

    def arguments(self, examples, dtype):
        shapes = dict(input=(examples, 3, 15), weight=(5, 15), bias=(1, 15), h_0=(examples, 5))
        reals = {name: (torch.randn(shape) / 2).to(dtype) for name, shape in shapes.items()}
        return reals | dict(lengths=(torch.arange(examples) * 3 + 1) % 4)

    def call(self, **arguments):
        return paddle.dynamic_gru(**arguments, is_reverse=True)

    def test_errors_name_the_argument(self, cpu):
        arguments = self.make(cpu)
        for name, tensor in arguments.items():
            for bad in ("text", tensor.to(torch.complex64)):
                with pytest.raises(TypeError, match=name):
                    self.call(**arguments | {name: bad})
            with pytest.raises(ValueError, match=name):
                self.call(**arguments | {name: tensor[..., :4]})
            if name != "lengths":  # These may be a list, and on any device.
                with pytest.raises(ValueError, match="device"):
                    self.call(**arguments | {name: tensor.to("meta")})


def check_golden(case, output, leaves, **tolerance):
    grads = torch.autograd.grad(output, list(leaves.values()), case["grad_output"])
    for name, grad in zip(leaves, grads):
        assert_close(grad, case[f"grad_{name}"], **tolerance)


def leaves_of(case, *names):
    return {name: case[name].requires_grad_() for name in names if name in case}


@pytest.mark.parametrize("name", golden_files.names("paddle_gru_unit_*"))
def test_paddle_unit_vectors(device, name):
    case = golden_files.load(name, device)
    leaves = leaves_of(case, "input", "hidden_prev", "weight", "bias")
    options = {key: case[key] for key in ("activation", "gate_activation", "origin_mode")}
    result = gru_unit(*leaves.values(), **options)
    for field, value in result._asdict().items():
        assert_close(value, case[field], rtol=0, atol=1e-10)
        assert value.requires_grad == (field == "hidden")
    check_golden(case, result.hidden, leaves, rtol=0, atol=1e-10)


@pytest.mark.kernels
@pytest.mark.parametrize("name", golden_files.names("paddle_gru_seq_*"))
def test_paddle_sequence_vectors(device, name):
    case = golden_files.load(name, device)
    leaves = leaves_of(case, "input", "weight", "bias", "h0")
    output = paddle.dynamic_gru(
        *(case.get(key) for key in ("input", "lengths", "weight", "bias", "h0")),
        candidate_activation=case["activation"],
        **{key: case[key] for key in ("is_reverse", "gate_activation", "origin_mode")},
    )
    # Paddle clamps the argument of its sigmoid, which only the saturated case reaches.
    tolerance = dict(rtol=0, atol=1e-4 if "saturated" in name else 1e-10)
    assert_close(output, case["output"], **tolerance)
    check_golden(case, output, leaves, **tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize(("count", "size"), [(1, 1), (1, 50), (14, 131), (3, 300), (260, 3)])
def test_unit_at_sizes_that_take_other_paths(count, size):
    shapes = [(count, 3 * size), (count, size), (size, 3 * size), (3 * size,)]
    leaves = [(torch.randn(shape) / size**0.5).requires_grad_() for shape in shapes]
    actual = with_gradients(gru_unit(*leaves)[:1], leaves)
    with use_backend("aten"):
        expected = with_gradients(gru_unit(*(leaf.double() for leaf in leaves))[:1], leaves)
    for result, wanted in zip(actual, expected, strict=True):
        assert_accurate(result, wanted)


@pytest.mark.parametrize(("origin_mode", "expected"), [(True, 0.75), (False, 0.25)])
def test_update_gate_is_the_right_way_round(device, origin_mode, expected):
    input = torch.tensor([[math.log(3), 0, 0]], device=device)
    result = gru_unit(input, input.new_ones(1, 1), input.new_zeros(1, 3), origin_mode=origin_mode)
    assert result.hidden.item() == pytest.approx(expected)


def test_everything_named_paddle_has_paddles_default():
    unit, input, hidden = paddle.GRUUnit(3), torch.randn(2, 9), torch.randn(2, 3)
    expected = gru_unit(input, hidden, unit.weight, unit.bias, origin_mode=False).hidden
    assert_close(unit(input, hidden).hidden, expected)
    assert_close(paddle.gru_unit(input, hidden, unit.weight, unit.bias).hidden, expected)
    assert_close(paddle.dynamic_gru(input[:, None], [1, 1], unit.weight, unit.bias, hidden)[:, 0], expected)


def test_paddle_codes_name_the_activations(device):
    arguments = [torch.randn(shape, device=device) for shape in [(2, 9), (2, 3), (3, 9)]]
    for code, name in enumerate(["identity", "sigmoid", "tanh", "relu"]):
        by_code = gru_unit(*arguments, activation=code, gate_activation=code)
        assert_close(by_code, gru_unit(*arguments, activation=name, gate_activation=name))


@pytest.mark.parametrize("bad", ["gelu", 4, -1, True, None, 1.0, torch.tanh, []])
def test_unknown_activation(bad):
    with pytest.raises(ValueError, match="gate_activation must be one of 'identity'"):
        gru_unit(torch.zeros(1, 3), torch.zeros(1, 1), torch.zeros(1, 3), gate_activation=bad)
    with pytest.raises(ValueError, match="activation must be one of"):
        GRUUnit(1, activation=bad)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("input", (2, 8)), ("input", (9,)), ("hidden", (2, 4)), ("weight", (9, 3)), ("bias", (9, 1))],
)
def test_wrong_sizes(name, shape):
    shapes = dict(input=(2, 9), hidden=(2, 3), weight=(3, 9), bias=(1, 9)) | {name: shape}
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        gru_unit(**{key: torch.zeros(value) for key, value in shapes.items()})
