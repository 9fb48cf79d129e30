"""Every GRU variant in ONNX Runtime, and as a program of PyTorch's own operators."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

from tests import shipping
from tests.gru_reference import ACTIVATIONS
from torch_ops import GRU, GRUCell, paddle, use_backend


def batch(steps, count, spoil=None):
    """The input, `hx` and `lengths`, which has a 0 and a full row where there is room."""
    input, lengths = torch.randn(steps, count, 6), torch.randint(steps + 1, (count,))
    lengths[0], lengths[-1] = 0, steps
    if spoil == "padding":
        input[torch.arange(steps)[:, None] >= lengths] = torch.nan
    if spoil == "feature":
        input[1, -1, 2] = torch.nan
    return input, torch.randn(4, count, 2), lengths


def batches():
    return batch(3, 5), batch(7, 2), batch(1, 1), batch(4, 6, "padding"), batch(4, 6, "feature")


def nodes(program, kind):
    return sum(node.op_type == kind for node in program.model.graph)


def call_each(layers, input, hx, lengths):
    return [layer(input, hx[: len(layer.all_weights)], lengths=lengths) for layer in layers]


@pytest.mark.thorough
def test_one_onnx_node_a_layer_for_every_variant():
    names = list(ACTIVATIONS)
    layouts = [
        dict(bidirectional=True, num_layers=2),
        dict(reverse=True, bias=False),
        dict(bidirectional=True),
        {},
    ]
    layers = nn.ModuleList(
        GRU(
            6,
            2,
            reset_after=i < 6,
            activation=names[i % 6],
            gate_activation=names[(i + i // 6 + 5) % 6],
            **layout,
        )
        for i, layout in zip(range(12), itertools.cycle(layouts))
    )
    program = shipping.check_onnx(shipping.Serving(layers, call_each), *batches())
    assert nodes(program, "GRU") == sum(layer.num_layers for layer in layers) and not nodes(program, "Scan")


def other_calls(layers, input, hx, lengths):
    plain, batch_first, cell, unit = layers
    in_paddle = input.transpose(0, 1), lengths, unit.weight, unit.bias, hx[0]
    return (
        plain(input),
        plain(input[:, 0], hx[:1, 0]),
        batch_first(input.transpose(0, 1), lengths=lengths),
        cell(input[0], hx[0]),
        cell(input[0, 0]),
        paddle.dynamic_gru(*in_paddle, gate_activation="hard_sigmoid"),
        paddle.dynamic_gru(*in_paddle, origin_mode=True, is_reverse=True),
    )


def test_the_other_calls_in_onnx():
    layers = nn.ModuleList(
        [GRU(6, 2), GRU(6, 2, 2, batch_first=True), GRUCell(6, 2, reset_after=False), paddle.GRUUnit(2)]
    )
    program = shipping.check_onnx(shipping.Serving(layers, other_calls), *batches())
    assert nodes(program, "GRU") == 8


def without_a_node(layers, input, hx, lengths):
    layer, unit = layers
    return (
        layer(input, hx[:2], lengths=lengths, reset=input[..., 0] > 0.5),
        paddle.dynamic_gru(input.transpose(0, 1), lengths, unit.weight, gate_activation="tanh"),
    )


def test_what_has_no_node_becomes_a_loop():
    layers = nn.ModuleList([GRU(6, 2, bidirectional=True), paddle.GRUUnit(2)])
    shipping.check_onnx(shipping.Serving(layers, without_a_node), *batches())


@pytest.mark.parametrize("route", ["onnx", "portable"])
def test_a_stream_passes_its_state_on_and_lengths_are_checked(route):
    model = shipping.Serving(nn.ModuleList([GRU(6, 2)]), call_each)
    if route == "onnx":
        run = shipping.in_onnx_runtime(shipping.to_onnx(model, batch(3, 5), [batch(2, 3)]))
    else:
        run = shipping.to_portable(model, batch(3, 5), [batch(2, 3)]).module()
    input, state, _ = batch(8, 2)
    expected, outputs = model.layer[0](input, state[:1]), []
    for chunk in input.split([1, 4, 3]):
        output, state = run((chunk, state.detach().expand(4, 2, 2).clone(), torch.full((2,), len(chunk))))
        outputs.append(output)
    assert_close((torch.cat(outputs), state), expected)
    for length in (-1, 9, 2**32 + 1):
        with pytest.raises(Exception, match=r"sequence_lens|[Aa]ssert|nonzero"):
            run((input, torch.zeros(4, 2, 2), torch.tensor([1, length])))


@pytest.mark.parametrize("export", [shipping.to_onnx, shipping.to_portable])
def test_a_packed_sequence_is_refused_by_name(export):
    model = shipping.Serving(GRU(6, 2), lambda layer, rows, sizes: layer(PackedSequence(rows, sizes))[1])
    with pytest.raises(RuntimeError, match=r"Layer 'layer' \(GRU\): a PackedSequence .* with lengths"):
        export(model, (torch.randn(3, 6), torch.tensor([2, 1])))


def test_strict_export_keeps_the_sizes_dynamic():
    model, example, other = shipping.Serving(GRU(6, 2)), batch(3, 5)[:1], batch(7, 2)[:1]
    with use_backend("aten"):
        shapes = shipping.dynamic_shapes(example, [other])
        program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=True)
    shipping.assert_same_results(program.module(), model, [other])
