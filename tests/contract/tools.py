"""Comparisons, dispatch modes and spoiled arguments, for the contracts and for other tests."""

import contextlib
import os

import torch
import torch._inductor.config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ops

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
