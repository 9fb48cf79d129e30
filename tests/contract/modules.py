"""The rules that every module obeys, as a base class for its tests."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
import torch._inductor.config
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ops
from tests import shipping

from .tools import (
    WithoutFloat64,
    as_tuple,
    assert_accurate,
    assert_identical,
    cotangent,
    exported,
    fixed_entries,
    spoiled_versions,
)


class ModuleContract:
    """A subclass gives `build` and `inputs`."""

    repr_shows = ""  # a part of the repr
    ships = False  # whether `serve` runs without the library
    batch_dims = ()  # of each input, where that is not 0

    def build(self, **factory):
        """A new module, with other random state than the last one. `factory` is `device` and `dtype`."""
        raise NotImplementedError

    def inputs(self, dtype):
        """Positional arguments for the module, on the CPU."""
        raise NotImplementedError

    def answers(self, module, device, dtype=torch.float32):
        torch.manual_seed(1)
        return as_tuple(module(*(tensor.to(device) for tensor in self.inputs(dtype))))

    def test_factory_arguments_and_repr(self, device):
        module = self.build(device=device, dtype=torch.float64)
        assert all(parameter.dtype == torch.float64 for parameter in module.parameters())
        assert all(tensor.device.type == device for tensor in module.state_dict().values())
        assert self.answers(module, device, torch.float64)[0].device.type == device
        assert self.repr_shows and self.repr_shows in repr(module)

    def test_reset_parameters(self):
        module = self.build()
        for parameter in module.parameters():
            parameter.detach().fill_(torch.nan)
        module.reset_parameters()
        assert all(parameter.isfinite().all() for parameter in module.parameters())

    def test_float32_needs_no_float64_on_aten(self):
        module, inputs = self.build(), self.inputs(torch.float32)
        with torch_ops.use_backend("aten"), WithoutFloat64():
            output = as_tuple(module.to("cpu")(*inputs))[0]
            if output.requires_grad:
                output.sum().backward()
            self.serve(module.eval(), *inputs)

    def test_copies(self, device):
        module = self.build().to(device)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert_identical(self.answers(twin, device), self.answers(module, device))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
    def test_casts_leave_buffers_alone(self, device, dtype):
        module = self.build(device=device)
        before = fixed_entries(module)
        module.half() if dtype == torch.float16 else module.to(dtype)
        assert_identical(fixed_entries(module), before)
        assert all(parameter.dtype == dtype for parameter in module.parameters())
        assert self.answers(module, device, dtype)[0].isfinite().all()

    @pytest.mark.parametrize("route", ["torch", "safetensors"])
    def test_state_dict_holds_everything(self, device, route):
        module, other = self.build(device=device), self.build(device=device)
        if route == "torch":
            torch.save(module.state_dict(), file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        else:
            safetensors = pytest.importorskip("safetensors.torch")
            state = safetensors.load(safetensors.save(module.state_dict()))
        other.load_state_dict(state)
        assert_identical(self.answers(other, device), self.answers(module, device))

    def test_built_on_meta_then_loaded(self, device):
        module, empty = self.build(device=device), self.build(device="meta")
        empty.to_empty(device=device).load_state_dict(module.state_dict())
        assert_identical(self.answers(empty, device), self.answers(module, device))

    @pytest.mark.parametrize("route", ["mean", "moving", "state_dict"])
    def test_weight_averaging_leaves_fixed_state_alone(self, route):
        module = self.build()
        update = get_ema_multi_avg_fn(0.9) if route == "moving" else None
        averaged = AveragedModel(module, multi_avg_fn=update, use_buffers=True)
        for _ in range(3):
            if route == "state_dict":
                for mean, tensor in zip(averaged.module.state_dict().values(), module.state_dict().values()):
                    mean.copy_(0.9 * mean + 0.1 * tensor)
            else:
                averaged.update_parameters(module)
        assert_identical(fixed_entries(averaged.module), fixed_entries(module))
        assert_close(self.answers(averaged, "cpu"), self.answers(module, "cpu"))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
    @pytest.mark.parametrize("is_cast_back", [False, True])
    def test_cast_checkpoint_is_refused_or_right(self, dtype, is_cast_back):
        module, other = self.build(), self.build()
        fixed = fixed_entries(module)
        cast = {
            name: saved.to(dtype).to(saved.dtype if is_cast_back else dtype) for name, saved in fixed.items()
        }
        try:
            other.load_state_dict(module.state_dict() | cast)
        except ValueError as error:
            assert "damaged" in str(error) and "cast" in str(error)
        else:
            assert_identical(fixed_entries(other), fixed)
            assert_identical(self.answers(other, "cpu"), self.answers(module, "cpu"))

    @pytest.mark.parametrize("by_way_of_meta", [False, True])
    def test_to_empty_and_a_checkpoint_of_parameters_keep_fixed_state(self, device, by_way_of_meta):
        module = self.build(device=device)
        twin = copy.deepcopy(module).to("meta" if by_way_of_meta else device).to_empty(device=device)
        keys = twin.load_state_dict(dict(module.named_parameters()), strict=False)
        assert set(keys.missing_keys) == fixed_entries(module).keys()
        assert_identical(fixed_entries(twin), fixed_entries(module))
        assert_identical(self.answers(twin, device), self.answers(module, device))

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_activation_checkpointing(self, device, reentrant):
        """Two calls come before each backward pass, so that state which a call advances has moved on."""
        module = self.build(device=device)
        if not list(module.parameters()):
            pytest.skip("no gradient")
        batches = [[tensor.to(device) for tensor in self.inputs(torch.float32)] for _ in range(2)]

        def train(module, run):
            def total(scale, *inputs):
                output = as_tuple(module(*inputs))[0]
                return scale * (output * cotangent(output)).sum()

            torch.manual_seed(1)
            scale = torch.ones((), device=device, requires_grad=True)
            for _ in range(2):
                sum(run(total, scale, *inputs) for inputs in batches).backward()
            return [parameter.grad for parameter in module.parameters()], fixed_entries(module)

        expected = train(copy.deepcopy(module), lambda function, *args: function(*args))
        assert_close(train(module, functools.partial(checkpoint, use_reentrant=reentrant)), expected)

    @pytest.mark.kernels
    def test_damaged_checkpoint_raises_or_runs(self, cpu):
        module = self.build()
        state, expected = copy.deepcopy(module.state_dict()), self.answers(module, cpu)
        for name in dict(module.named_buffers()).keys() & state.keys():
            for damaged in spoiled_versions(state[name]):
                with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
                    module.load_state_dict(state | {name: damaged})
                    self.answers(module, cpu)
        module.load_state_dict(state)
        assert_identical(self.answers(module, cpu), expected)

    def serve(self, module, *inputs):
        """The calls that serve a trained model."""
        return module(*inputs)

    @pytest.mark.parametrize("check", [shipping.check_onnx, shipping.check_portable])
    def test_runs_without_the_library(self, check):
        if not self.ships:
            pytest.skip("not for serving")
        example = tuple(self.inputs(torch.float32))
        batches = zip(*(self.inputs(torch.float32) for _ in range(3)))
        dims = self.batch_dims or [0] * len(example)
        larger = tuple(torch.cat(tensors, dim) for tensors, dim in zip(batches, dims))
        check(shipping.Serving(self.build(), self.serve), example, larger)

    def test_compile_and_export(self, device):
        torch.compiler.reset()
        module = self.build(device=device)
        inputs = tuple(tensor.to(device) for tensor in self.inputs(torch.float32))
        expected = self.answers(module, device)
        backend = "aot_eager" if torch_ops.backend(device) == "aten" else "inductor"
        compiled = torch.compile(module, fullgraph=True, backend=backend)
        for traced in (compiled, exported(module, inputs, ships=False).module()):
            with torch._inductor.config.patch(fallback_random=True):
                answers = self.answers(traced, device)
            for result, wanted in zip(answers, expected, strict=True):
                assert_accurate(result, wanted)
