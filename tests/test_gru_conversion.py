import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from torch_ops import GRU, GRUCell, GRUUnit, convert, to_torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(4, 4, 2, batch_first=True, dropout=0.5, bidirectional=True)
        self.cell = nn.GRUCell(8, 4, bias=False)
        self.again = nn.ModuleList([self.encoder])
        self.cell.weight_hh = self.encoder.weight_hh_l0

    def forward(self, input):
        return self.cell(self.encoder(input)[0][:, -1])


def train(model, optimizer):
    torch.manual_seed(1)
    optimizer.zero_grad()
    model(torch.randn(3, 5, 4)).square().sum().backward()
    optimizer.step()


def test_an_optimizer_carries_on_through_both_conversions(cpu):
    model = Model().eval()
    twin, parameters, calls = copy.deepcopy(model), list(model.parameters()), []
    optimizers = {each: torch.optim.Adam(each.parameters(), lr=0.1) for each in (model, twin)}
    model.cell.register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    for change, kind in [(to_torch, nn.GRU), (convert, GRU), (convert, GRU), (to_torch, nn.GRU)]:
        assert change(model) is model and type(model.encoder) is kind and not model.encoder.training
        for pair in optimizers.items():
            train(*pair)
    assert calls == [nn.GRUCell, GRUCell, GRUCell, nn.GRUCell]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model.again[0] is model.encoder and model.cell.weight_hh is model.encoder.weight_hh_l0
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-4)


def test_a_parametrized_layer_keeps_its_parametrization():
    layer, input = parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), torch.randn(4, 2)
    expected = layer(input)
    assert isinstance(convert(layer), GRU)
    assert_close(layer(input), expected)
    assert isinstance(to_torch(layer), nn.GRU)
    assert_close(layer(input), expected)
    assert type(parametrize.remove_parametrizations(convert(layer), "weight_hh_l0")) is GRU


def test_a_subclass_of_pytorchs_keeps_its_own_code():
    class Mine(nn.GRU):
        pass

    assert type(convert(Mine(2, 3))) is Mine


class Subclass(GRU):
    pass


@pytest.mark.parametrize(
    "layer",
    [
        GRU(2, 3, reverse=True),
        GRU(2, 3, reset_after=False),
        GRUCell(2, 3, activation="relu"),
        GRUUnit(3),
        Subclass(2, 3),
    ],
    ids=repr,
)
def test_what_pytorch_lacks_is_refused_and_nothing_changes(layer):
    model = nn.ModuleDict({"first": GRU(2, 3), "odd": layer})
    with pytest.raises(ValueError, match="cannot express layer 'odd'"):
        to_torch(model)
    assert type(model.first) is GRU


def test_takes_only_modules():
    with pytest.raises(TypeError, match=r"model must be an nn.Module"):
        convert(nn.GRU(2, 3).state_dict())


@pytest.mark.filterwarnings("ignore")
def test_to_torch_leads_to_torchscript_and_quantisation():
    model, input = Model().eval(), torch.randn(3, 5, 4)
    model.encoder = GRU(4, 4, 2, batch_first=True, bidirectional=True)
    model.cell = GRUCell(8, 4)
    expected = model(input)
    for trace in (torch.jit.script, lambda model: torch.jit.trace(model, input[:2, :2])):
        with pytest.raises(NotImplementedError, match="to_torch"):
            trace(model)
        assert_close(trace(to_torch(copy.deepcopy(model)))(input), expected)
    quantised = torch.ao.quantization.quantize_dynamic(to_torch(model))
    assert "Quantized" in repr(quantised.encoder)
    assert_close(quantised(input), expected, rtol=0, atol=0.05)
