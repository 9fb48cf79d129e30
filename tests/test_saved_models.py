"""Checkpoints of release 0.1.0 open whole, by each of the three loaders."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import torch_ops
from tests import golden_files
from tests.saved_models import OPTIMIZERS, EveryModule, examples, take_step, trained

FOLDER = golden_files.FOLDER / "checkpoints"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def expected(name):
    return torch.load(FOLDER / "expected.pt")[name]


def assert_is_the_saved_model(model):
    saved = load_file(FOLDER / "model.safetensors")
    assert_close(dict(model.state_dict()), saved, rtol=0, atol=0, check_dtype=False)
    assert_close(model(*examples()), expected("modules"))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(cpu, assign):
    model = EveryModule(variant=2)
    model.load_state_dict(load_file(FOLDER / "model.safetensors"), assign=assign)
    assert_is_the_saved_model(model)


def test_key_by_key():
    model = EveryModule(variant=2)
    for name, tensor in load_file(FOLDER / "model.safetensors").items():
        model.load_state_dict({name: tensor}, strict=False)
    assert_is_the_saved_model(model)


@pytest.mark.parametrize("route", ["in place", "load_state_dict"])
def test_distributed_checkpoint(route):
    model = EveryModule(variant=2)
    dcp.load(state := {"modules": model.state_dict()}, checkpoint_id=FOLDER / "distributed")
    if route == "load_state_dict":
        model.load_state_dict(state["modules"])
    assert_is_the_saved_model(model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("route", ["load_state_dict", "distributed"])
def test_an_optimizer_carries_on(kind, route):
    model, optimizer = trained(kind)
    if route == "distributed":
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load({kind: state}, checkpoint_id=FOLDER / "distributed")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    else:
        for part, state in zip((model, optimizer), torch.load(FOLDER / "runs.pt")[kind]):
            part.load_state_dict(state)
    take_step(model, optimizer, [0, 3, 4])
    assert_close(model.state_dict(), expected(kind))


@pytest.fixture
def from_pretrained(tmp_path):
    """Opens the recorded checkpoint, after `change(state)`, in a model that was built with other state."""
    transformers = pytest.importorskip("transformers")

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig
        forward = EveryModule.forward

        def __init__(self, config):
            super().__init__(config)
            for name, module in EveryModule(variant=2).named_children():
                self.add_module(name, module)
            self.post_init()

        def _init_weights(self, module):
            own = list(module.parameters(recurse=False))
            if own and not any(getattr(parameter, "_is_hf_initialized", False) for parameter in own):
                module.reset_parameters()

    def load(change=None, dtype=torch.float32):
        shutil.copy(FOLDER / "model.safetensors", tmp_path)
        if change:
            save_file(change(load_file(FOLDER / "model.safetensors")), tmp_path / "model.safetensors")
        return Pretrained.from_pretrained(tmp_path, config=transformers.PretrainedConfig(), dtype=dtype)

    return load


def test_from_pretrained(from_pretrained, tmp_path):
    model = from_pretrained()
    model.save_pretrained(tmp_path / "again")
    assert_is_the_saved_model(model)
    assert_is_the_saved_model(type(model).from_pretrained(tmp_path / "again"))


def test_from_pretrained_in_half_precision_keeps_the_fixed_state(from_pretrained):
    model, saved = from_pretrained(dtype=torch.bfloat16), load_file(FOLDER / "model.safetensors")
    for name, _ in model.named_buffers():
        assert torch.equal(model.state_dict()[name], saved[name])


def test_from_pretrained_without_the_keys_gives_fresh_modules(from_pretrained):
    model = from_pretrained(lambda state: {name: state[name] for name in state if name.startswith("gru.")})
    fresh = EveryModule(variant=2)
    for name, _ in fresh.named_buffers():
        assert torch.equal(model.state_dict()[name], fresh.state_dict()[name])
    assert all(parameter.abs().max() < 10 for parameter in model.parameters())
    assert model(*examples())["negative"].isfinite().all()


def test_from_pretrained_ignores_valid_state_that_is_left_in_unset_memory(from_pretrained, monkeypatch):
    fresh, saved = EveryModule(variant=2), load_file(FOLDER / "model.safetensors")
    own = {name: fresh.state_dict()[name] for name, _ in fresh.named_buffers()}
    empty_like, reused = torch.empty_like, []

    def reusing_memory(tensor, **options):
        for name, state in own.items():
            if not tensor.is_meta and torch.equal(tensor, state) and not torch.equal(state, saved[name]):
                reused.append(name)
                return saved[name].clone()
        return empty_like(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", reusing_memory)
    model = from_pretrained(lambda state: {name: state[name] for name in state if name.startswith("gru.")})
    assert "negative.sampler.alias_table" in reused
    assert_close({name: model.state_dict()[name] for name in own}, own, rtol=0, atol=0)


def test_assigned_state_is_taken_if_it_is_whole_and_refused_otherwise():
    tree, other = torch_ops.Tree.complete(4), torch_ops.Tree.huffman([8, 4, 2, 1])
    tree.parent_edges, tree.edge_vertices = other.parent_edges, other.edge_vertices
    assert tree.depths.tolist() == [1, 2, 3, 3]
    with pytest.raises(ValueError, match="damaged"):
        tree.parent_edges, tree.edge_vertices = torch.zeros(2, 7, dtype=torch.int64)
    assert tree.depths.tolist() == [1, 2, 3, 3]


def test_from_pretrained_refuses_a_cast_checkpoint(from_pretrained):
    with pytest.raises(ValueError, match="damaged"):
        from_pretrained(lambda state: {name: tensor.half() for name, tensor in state.items()})
