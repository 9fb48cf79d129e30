import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests import golden_files
from torch_ops import GRU

RANDOM = np.random.default_rng(0)
WEIGHTS = [RANDOM.normal(size=shape).astype(np.float32) for shape in [(2, 9), (3, 9), (2, 9)] * 2]


def keras_order(tensor):
    reset, update, candidate = tensor.chunk(3, -1)
    return torch.cat([update, reset, candidate], -1)


@pytest.mark.parametrize("name", golden_files.names("keras_gru_*"))
def test_keras_vectors(device, name):
    case = golden_files.load(name, device)
    weights = [case[key].cpu().numpy() for key in ("kernel", "recurrent_kernel", "bias") if key in case]
    config = {key: case[key] for key in ("reset_after", "go_backwards")} | {"use_bias": "bias" in case}
    layer = GRU.from_keras(weights, config, device=device)
    leaves = {key: case[key].requires_grad_() for key in ("input", "h0") if key in case}
    output, h_n = layer(case["input"], case["h0"][None] if "h0" in case else None, lengths=case["lengths"])

    expected, upstream = (
        case[key].flip(1) if layer.reverse else case[key] for key in ("output", "grad_output")
    )
    live = torch.arange(output.shape[1], device=device) < case["lengths"][:, None]
    torch.autograd.backward([output, h_n[0]], [upstream, case["grad_final_hidden"]])
    actual = {f"grad_{key}": leaf.grad for key, leaf in leaves.items()} | {
        "final_hidden": h_n[0],
        "grad_kernel": keras_order(layer.weight_ih_l0.grad.t()),
        "grad_recurrent_kernel": keras_order(layer.weight_hh_l0.grad.t()),
    }
    if "bias" in case:
        both = keras_order(torch.stack([layer.bias_ih_l0.grad, layer.bias_hh_l0.grad]))
        actual["grad_bias"] = both if layer.reset_after else both[0]
    assert_close(output, expected * live[..., None], rtol=0, atol=1e-10)
    assert_close(actual, {key: case[key] for key in actual}, rtol=0, atol=1e-10)


def test_gate_order_survives_conversion(device):
    weights = [np.zeros((1, 3)), np.zeros((1, 3)), np.array([math.log(3), 0, 0])]
    layer = GRU.from_keras(weights, {"reset_after": False}, device=device, dtype=torch.float32)
    assert layer(torch.zeros(1, 1, device=device), torch.ones(1, 1, device=device))[
        0
    ].item() == pytest.approx(0.75)


@pytest.mark.parametrize("with_backward_layer", [False, True])
def test_bidirectional_equals_its_two_layers(with_backward_layer):
    inner = {"units": 3, "activation": "relu"}
    config = {"layer": {"class_name": "GRU", "config": inner}, "merge_mode": "concat"}
    if with_backward_layer:
        config["backward_layer"] = {"class_name": "GRU", "config": inner | {"go_backwards": True}}
    halves = GRU.from_keras(WEIGHTS[:3], inner), GRU.from_keras(WEIGHTS[3:], inner | {"go_backwards": True})
    input = torch.randn(4, 5, 2)
    assert_close(
        GRU.from_keras(WEIGHTS, config)(input)[0], torch.cat([half(input)[0] for half in halves], -1)
    )


def test_missing_keys_take_the_defaults_of_keras():
    assert repr(GRU.from_keras(WEIGHTS[:3], {})) == "GRU(2, 3, batch_first=True)"
    assert GRU.from_keras(WEIGHTS[:3], {"activation": "linear"}).activation == "identity"


def test_asks_which_hard_sigmoid_is_meant():
    config = {"recurrent_activation": "hard_sigmoid"}
    with pytest.raises(ValueError, match="gate_activation='hard_sigmoid_keras2'"):
        GRU.from_keras(WEIGHTS[:3], config)
    layer = GRU.from_keras(WEIGHTS[:3], config, gate_activation="hard_sigmoid_keras2")
    assert layer.gate_activation == "hard_sigmoid_keras2"


def test_says_that_a_backward_sequence_comes_in_another_order():
    config = {"go_backwards": True, "return_sequences": True}
    with pytest.raises(ValueError, match=r"output.flip\(1\)"):
        GRU.from_keras(WEIGHTS[:3], config)
    assert GRU.from_keras(WEIGHTS[:3], config, reverse=True).reverse


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"activation": "selu"}, "selu"),
        ({"activation": {"class_name": "function", "config": "mine"}}, "mine"),
        ({"recurrent_dropout": 0.1}, "recurrent_dropout"),
        ({"stateful": True}, "stateful"),
        ({"reset_after": False}, "bias, with reset_after=False"),
        ({"units": 4}, "kernel must have shape"),
        ({"use_bias": False}, "weights must be kernel, recurrent_kernel for"),
        ({"layer": {"class_name": "LSTM", "config": {}}}, "LSTM"),
        ({"layer": {}, "merge_mode": "sum"}, "merge_mode"),
        ({"layer": {}, "backward_layer": {"go_backwards": True, "activation": "relu"}}, "same settings"),
    ],
)
def test_refuses_what_it_cannot_reproduce(config, message):
    with pytest.raises(ValueError, match=message):
        GRU.from_keras(WEIGHTS[:3], config)
