"""The rules that every operator obeys, as a base class for its tests."""

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_ops
from torch_ops._core.registration import Kernel, Operator

from .tools import (
    FLOATS,
    KernelCalls,
    as_tuple,
    assert_accurate,
    assert_fake_agrees,
    assert_identical,
    assert_survives_bad_arguments,
    cotangent,
    exported,
    scattered,
    spoiled_versions,
)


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
