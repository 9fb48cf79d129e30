"""The rules that every operator and module obeys, as base classes for their tests."""

import contextlib
import copy
import functools
import io
import os
import pickle

import pytest
import torch
import torch._inductor.config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_ops
from tests import shipping
from torch_ops._core.registration import Kernel, Operator

# Inductor takes CXX for one word, so it cannot find `ccache c++`.
torch._inductor.config.cpp.cxx = (None, os.environ.get("CXX", "c++").split()[-1])

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# The error allowed against float64 arithmetic on the same inputs, as a share of the largest value.
# For the halves it is one rounding of the result, which leaves no room for summing in half precision.
ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def assert_accurate(actual, expected, dtype=None):
    actual = actual.to_dense()
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    error = ERROR[dtype or actual.dtype] if actual.is_floating_point() else 0
    assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=error * scale)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def cotangent(output):
    """A fixed upstream gradient that every dtype holds exactly."""
    steps = torch.arange(output.numel(), device=output.device) * 5 % 8
    return ((steps - 2.5) / 4).to(output.dtype).view(output.shape)


def scattered(tensor):
    """The same values at an odd offset, with gaps, and with the dimensions in reverse order."""
    room = tensor.new_zeros([2 * size + 1 for size in reversed(tensor.shape)])
    view = room[(slice(1, None, 2),) * tensor.dim()].permute(tuple(reversed(range(tensor.dim()))))
    return view.copy_(tensor)


def exported(model, inputs, ships, **options):
    """On ATen, only what ships can be exported. A program that is made on the kernels runs there too."""
    with contextlib.nullcontext() if ships else torch_ops.use_backend("native"):
        return torch.export.export(model, inputs, **options)


class KernelCalls(TorchDispatchMode):
    """Records the calls that reach this library's kernels."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_ops":
            self.calls[op] = [arg.detach().clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
        return op(*args, **(kwargs or {}))


class ElementCounts(TorchDispatchMode):
    """Records the size of the largest dense tensor that an operator makes, views aside."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        for result in results if isinstance(results, tuple) else (results,):
            is_made = not op.is_view and not op._schema.is_mutable
            if is_made and isinstance(result, torch.Tensor) and not result.is_sparse:
                self.largest = max(self.largest, result.numel())
        return results


class WithoutFloat64(TorchDispatchMode):
    """Refuses float64, as Apple's GPUs do."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, results)):
            assert getattr(tensor, "dtype", None) != torch.float64, f"{op} uses float64"
        return results


def assert_fake_agrees(kernel, args, keywords):
    results = tree_leaves(kernel(*args, **keywords))
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        args, keywords = tree_map_only(torch.Tensor, mode.from_tensor, (args, keywords))
        fakes = tree_leaves(kernel.op(*args, **keywords))
    for result, fake in zip(results, fakes, strict=True):
        if isinstance(result, torch.Tensor):
            assert (result.dtype, result.dim()) == (fake.dtype, fake.dim()), kernel.op
            for size, promised in zip(result.shape, fake.shape):
                assert isinstance(promised, torch.SymInt) or size == promised, kernel.op


def fixed_entries(module):
    """Copies of the entries of the `state_dict` that are not parameters."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {name: tensor.clone() for name, tensor in module.state_dict().items() if name not in parameters}


def spoiled_versions(value):
    if isinstance(value, torch.Tensor):
        yield value[None]
        yield value.to(torch.int8)
        for dim in range(value.dim()):
            yield value.narrow(dim, 0, value.shape[dim] // 2).clone()
            yield value.narrow(dim, 0, 0).clone()
            yield torch.cat([value, value], dim)
        if value.dtype in (torch.int32, torch.int64):
            limits = torch.iinfo(value.dtype)
            yield from (
                torch.full_like(value, fill) for fill in (limits.min, -2, -1, 0, 1, 10**6, limits.max)
            )
        if value.is_floating_point():
            yield value.to(torch.float32 if value.dtype == torch.float64 else torch.float64)
            yield torch.full_like(value, torch.nan)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (-(2**63), -1, 0, value + 1, 2**63 - 1)
    if value is not None:
        yield None


def assert_survives_bad_arguments(run):
    """Repeats the kernel calls of `run()` through `torch.ops`, with one argument spoiled at a time.

    Each must raise or return. A stray access ends the process, with certainty under the sanitizers. And no
    tensor goes unchecked: a native kernel refuses some other dtype, shape or value of each that it reads.
    """
    with torch_ops.use_backend("native"), KernelCalls() as recorder:
        run()
    assert recorder.calls
    errors = (TypeError, ValueError, IndexError, RuntimeError, AttributeError, OverflowError, MemoryError)
    for op, args in recorder.calls.items():
        for position, arg in enumerate(args):
            is_checked = False
            for spoiled in spoiled_versions(arg):
                try:
                    op(*args[:position], spoiled, *args[position + 1 :])
                except errors as error:
                    assert "emulated CUDA" not in str(error)
                    is_checked |= spoiled is not None  # The dispatcher refuses that by itself.
            is_native = op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
            if is_native and torch.is_tensor(arg) and arg.numel() and not is_checked:
                problem = f"{op} reads {op._schema.arguments[position].name}, and takes any tensor for it"
                other = op(*args[:position], torch.ones_like(arg), *args[position + 1 :])
                assert_close(other, op(*args), equal_nan=True, msg=lambda text: f"{problem}: {text}")  # noqa: B023


class OperatorContract:
    """A subclass gives `arguments` and `call`, and names the arguments' roles."""

    differentiable = ()  # arguments with a gradient
    per_example = ("input",)  # arguments with one slice per example; the first is real-valued
    example_dim = 0  # of those arguments and of the outputs
    autocast = ("input",)  # arguments that may be half beside float32 weights
    differentiable_outputs = 1  # how many of the first outputs have a gradient
    is_loss = False  # whether half inputs give a float32 result
    is_module = False  # whether the other arguments than the per-example ones are a module's own state
    ships = False  # whether it has a form in PyTorch's own operators
    inductor = False  # Inductor takes seconds, so one contract per operator asks for it.

    def arguments(self, examples, dtype):
        """Keyword arguments for `call`, on the CPU. Keep the sizes small and odd."""
        raise NotImplementedError

    def call(self, **arguments):
        """One tensor or a tuple, with a slice per example."""
        raise NotImplementedError

    def make(self, device, dtype=torch.float32, examples=5):
        return self.convert(self.arguments(examples, dtype), lambda tensor: tensor.to(device))

    @staticmethod
    def convert(arguments, change):
        return {
            name: change(arg) if isinstance(arg, torch.Tensor) else arg for name, arg in arguments.items()
        }

    def with_leaves(self, arguments):
        return arguments | {name: arguments[name].detach().requires_grad_() for name in self.differentiable}

    def results(self, arguments, call=None):
        """The outputs, then the gradients."""
        arguments = self.with_leaves(arguments)
        outputs = as_tuple((call or self.call)(**arguments))
        return *outputs, *self.gradients(outputs, arguments)

    def gradients(self, outputs, arguments):
        if not self.differentiable:
            return ()
        outputs, leaves = outputs[: self.differentiable_outputs], [arguments[n] for n in self.differentiable]
        return torch.autograd.grad(outputs, leaves, [cotangent(out) for out in outputs], retain_graph=True)

    def exact_results(self, arguments):
        with torch_ops.use_backend("aten"):
            return self.results(
                self.convert(arguments, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())
            )

    def as_function(self, device):
        """The differentiable outputs as a function of the differentiable arguments, and values for those."""
        if not self.differentiable:
            pytest.skip("no gradient")
        arguments = self.with_leaves(self.make(device, torch.float64, examples=3))

        def function(*values):
            outputs = self.call(**arguments | dict(zip(self.differentiable, values)))
            return as_tuple(outputs)[: self.differentiable_outputs]

        return function, tuple(arguments[name] for name in self.differentiable)

    @pytest.mark.kernels
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_matches_float64_on_aten(self, device, dtype):
        arguments = self.make(device, dtype, examples=11)
        actual = self.results(arguments)
        for result, expected in zip(actual, self.exact_results(arguments), strict=True):
            assert_accurate(result, expected)
        if actual[0].is_floating_point():
            assert actual[0].dtype == (torch.promote_types(dtype, torch.float32) if self.is_loss else dtype)

    @pytest.mark.kernels
    def test_any_strides(self, device):
        arguments = self.make(device)
        for result, expected in zip(
            self.results(self.convert(arguments, scattered)), self.results(arguments)
        ):
            assert_accurate(result, expected)

    @pytest.mark.kernels
    def test_empty_batch(self, device):
        arguments = self.make(device, examples=0)
        outputs = as_tuple(self.call(**arguments))
        assert all(out.shape[self.example_dim] == 0 for out in outputs)
        assert not any(grad.any() for grad in self.results(arguments)[len(outputs) :])

    @pytest.mark.kernels
    def test_nan_stays_in_its_example(self, device):
        arguments, name = self.make(device), self.per_example[0]
        clean = as_tuple(self.call(**arguments))
        arguments[name].select(self.example_dim, 2).fill_(torch.nan)
        others = torch.tensor([0, 1, 3, 4], device=device)
        spoiled = as_tuple(self.call(**arguments))
        for result, expected in zip(spoiled, clean):
            assert_identical(*(out.index_select(self.example_dim, others) for out in (result, expected)))
        assert not torch.equal(spoiled[0], clean[0])

    @pytest.mark.kernels
    def test_survives_bad_arguments_through_torch_ops(self):
        assert_survives_bad_arguments(lambda: self.results(self.make("cpu", examples=3)))

    def test_autocast(self, device):
        arguments = self.make(device)
        arguments |= {name: arguments[name].bfloat16() for name in self.autocast}

        def call(**arguments):
            with torch.autocast(device, torch.bfloat16):
                return self.call(**arguments)

        for result, expected in zip(self.results(arguments, call), self.exact_results(arguments)):
            assert_accurate(result, expected, None if self.is_loss else torch.bfloat16)

    def test_repeats_bit_for_bit(self, device):
        arguments = self.make(device, examples=700)
        assert_identical(self.results(arguments), self.results(arguments))

    def test_backward_twice(self, device):
        function, values = self.as_function(device)
        outputs, arguments = function(*values), dict(zip(self.differentiable, values))
        assert_identical(self.gradients(outputs, arguments), self.gradients(outputs, arguments))

    def test_each_gradient_alone(self, device):
        function, values = self.as_function(device)
        together = self.gradients(function(*values), dict(zip(self.differentiable, values)))
        for leaf, expected in zip(values, together):
            outputs = function(*(value if value is leaf else value.detach() for value in values))
            total = sum((out * cotangent(out)).sum() for out in outputs)
            assert_close(torch.autograd.grad(total, leaf)[0], expected)

    def test_gradcheck(self, device):
        function, values = self.as_function(device)
        assert torch.autograd.gradcheck(function, values, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, values, fast_mode=True)

    def test_func_grad_and_jvp(self, device):
        function, values = self.as_function(device)

        def total(*values):
            return sum((out * cotangent(out)).sum() for out in function(*values))

        expected = torch.autograd.grad(total(*values), values)
        assert_close(torch.func.grad(total, tuple(range(len(values))))(*values), expected)
        tangents = tuple(map(torch.randn_like, values))
        slope = torch.func.jvp(total, values, tangents)[1]
        assert_close(slope, sum((grad * tangent).sum() for grad, tangent in zip(expected, tangents)))

    def test_func_vmap(self, device):
        arguments = self.make(device, examples=6)
        groups = {name: arguments[name].unflatten(self.example_dim, (2, 3)) for name in self.per_example}
        dim = self.example_dim
        mapped = torch.func.vmap(lambda group: as_tuple(self.call(**arguments | group)), dim, dim)(groups)
        for result, expected in zip(mapped, as_tuple(self.call(**arguments))):
            assert_accurate(result.flatten(dim, dim + 1), expected)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_activation_checkpointing(self, device, reentrant):
        function, values = self.as_function(device)
        expected = self.gradients(function(*values), dict(zip(self.differentiable, values)))
        outputs = checkpoint(function, *values, use_reentrant=reentrant)
        torch.autograd.backward(outputs, [cotangent(out) for out in outputs])
        assert_close([value.grad for value in values], expected)

    @pytest.mark.kernels
    def test_inference_mode(self, device):
        arguments = self.make(device)
        expected = self.results(arguments)
        with torch.inference_mode():
            outputs = as_tuple(self.call(**self.convert(arguments, torch.clone)))
        for result, wanted in zip(outputs, expected):
            assert_accurate(result, wanted)

    def test_opcheck(self, device, monkeypatch):
        """Also compares each kernel's results, from whichever back end, with its fake's."""
        calls = {Operator: {}, Kernel: {}}

        def recording(kind, method):
            def run(self, *args, **keywords):
                calls[kind][self] = args, keywords
                return method(self, *args, **keywords)

            return run

        with monkeypatch.context() as patch, KernelCalls() as recorder:
            for kind in calls:
                patch.setattr(kind, "__call__", recording(kind, kind.__call__))
            self.results(self.make(device))
        if not (calls[Operator] or calls[Kernel] or recorder.calls):
            assert torch_ops.backend(device) == "aten"
            pytest.skip("made of PyTorch's own operators")

        def as_leaf(tensor):
            return tensor.detach().requires_grad_(tensor.requires_grad)

        for operator, arguments in calls[Operator].items():
            torch.library.opcheck(operator.op, *tree_map_only(torch.Tensor, as_leaf, arguments))
        for op, args in recorder.calls.items():
            torch.library.opcheck(op, tuple(args), test_utils=("test_schema", "test_faketensor"))
        for kernel, arguments in calls[Kernel].items():
            assert_fake_agrees(kernel, *tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))

    def test_compile(self, device):
        torch.compiler.reset()
        native = torch_ops.backend(device) != "aten"
        compiled = torch.compile(
            self.call, fullgraph=True, backend="inductor" if self.inductor and native else "aot_eager"
        )
        for examples in (5, 7) if self.inductor else (5,):  # The second size makes the batch dynamic.
            arguments = self.make(device, examples=examples)
            with torch._functorch.config.patch(donated_buffer=False):
                actual = self.results(arguments, compiled)
            for result, expected in zip(actual, self.results(arguments), strict=True):
                assert_accurate(result, expected)

    def test_export(self, device):
        arguments = self.make(device)
        call = self.call

        class Model(torch.nn.Module):
            def forward(self, tensors):
                return as_tuple(call(**arguments | tensors))

        def tensors_of(arguments):
            return {name: arg for name, arg in arguments.items() if isinstance(arg, torch.Tensor)}

        batch = {self.example_dim: torch.export.Dim("batch")}
        shapes = {name: batch if name in self.per_example else None for name in tensors_of(arguments)}
        program = exported(Model(), (tensors_of(arguments),), self.ships, dynamic_shapes=(shapes,))
        fresh = self.make(device, examples=8)
        for result, expected in zip(
            program.module()(tensors_of(fresh)), as_tuple(call(**fresh)), strict=True
        ):
            assert_accurate(result, expected)

    def test_errors_name_the_argument(self, cpu):
        arguments = self.make(cpu)
        tensors = {name: arg for name, arg in arguments.items() if isinstance(arg, torch.Tensor)}
        for name, tensor in tensors.items():
            for bad in (tensor.tolist(), tensor.to(torch.complex64)):
                with pytest.raises(TypeError, match=name):
                    self.call(**arguments | {name: bad})
            with pytest.raises(TypeError, match=name):
                self.call(**arguments | {name: tensor.to_sparse()})
            if len(tensors) > 1:
                with pytest.raises(ValueError, match="device"):
                    self.call(**arguments | {name: tensor.to("meta")})
        for name in self.per_example[1:]:
            with pytest.raises(ValueError, match=name):
                self.call(**arguments | {name: arguments[name].narrow(self.example_dim, 0, 4)})

    def test_back_ends_refuse_the_same_arguments(self):
        """Some calls leave their checks to the bindings, which must be as strict as Python's."""
        arguments = self.make("cpu")

        def refusal(backend, spoiled):
            try:
                with torch_ops.use_backend(backend):
                    self.call(**arguments | spoiled)
            except (TypeError, ValueError, IndexError) as error:
                return type(error)

        for name in self.per_example if self.is_module else arguments:
            for bad in spoiled_versions(arguments[name]) if torch.is_tensor(arguments[name]) else ():
                assert refusal("native", {name: bad}) == refusal("aten", {name: bad}), (name, bad)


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
