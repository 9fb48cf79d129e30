"""Declares operators to PyTorch, and routes each call to the kernels or to ATen.

Schemas, fakes and ATen versions live in Python. The native libraries only add CPU and CUDA kernels to them.
A schema's first argument is a tensor on the device that the call runs on.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .._build import backends
from .._build.backends import uses_kernels
from . import export, private
from .private import is_transformed, is_under_torch_func

_LIBRARY = torch.library.Library("torch_ops", "DEF")
_REVISION = zlib.crc32(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

# How a call leaves the library: a function of the schema's arguments, or the reason why there is none.
Form = Callable[..., Any] | str
_NOT_FOR_SERVING = "it is not one of the calls that serve a trained model"


def _define(schema: str, tags: Sequence[torch.Tag]) -> tuple[str, Any]:
    qualified = schema.partition("(")[0]
    name, _, overload = qualified.partition(".")
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return qualified, getattr(getattr(torch.ops.torch_ops, name), overload or "default")


def _argument_names(schema: str) -> list[str]:
    return re.findall(r"(\w+)(?:=[^,]*)?(?:,|\)\s*$)", schema.partition("->")[0])


def _in_order(names: list[str], args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """All arguments by position. The keywords must be the schema's last arguments, in any order."""
    rest = names[len(args) :]
    if rest == list(keywords):
        return (*args, *keywords.values())
    if len(rest) != len(keywords):
        raise TypeError(f"expected the keywords {rest}, got {list(keywords)}")
    return (*args, *[keywords[name] for name in rest])


def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor's values are out of reach, so that Python may not branch on them."""
    return (
        is_compiling()
        or tensor.is_meta
        or (type(tensor) not in _PLAIN_TENSORS and private.is_symbolic(tensor))
    )


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """ATen versions choose their own precision, as the kernels do."""

    def run(*args: Any) -> Any:
        device_type = "cpu" if args[0].is_cpu else args[0].device.type
        if device_type == "meta" or not torch.is_autocast_enabled(device_type):
            return function(*args)
        with torch.autocast(device_type, enabled=False):
            return function(*args)

    return run


def _checked_fake(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        # One meta tensor sends a call here, and uninitialised results must not pass for real ones.
        if not args[0].is_meta and any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
            raise ValueError(f"all tensors must be on device {args[0].device}, got one on meta")
        if export.is_for_onnx():
            export.refuse(name.lstrip("_"), "the program calls a kernel. Export the model itself")
        return fake(*args)

    return run


class _Standalone:
    """What a call becomes in a program that runs without this library."""

    def __init__(self, schema: str, portable: Form, onnx: Form | None) -> None:
        self._name = schema.partition("(")[0].lstrip("_")
        self._portable = portable
        self._onnx = onnx or portable

    def __call__(self, *args: Any) -> Any:
        form = self._onnx if export.is_for_onnx() else self._portable
        if isinstance(form, str):
            export.refuse(self._name, form)
        return without_autocast(form)(*args)


class Kernel:
    """A private operator with no gradient, which `torch.compile` treats as one opaque step.

    `fake` gives the outputs' shapes. `aten`, if given, runs wherever no native kernel does, and need not be
    traceable. Without it, only an `Operator`'s `Function` may call the kernel. `vmap` is a rule for
    `torch.library.register_vmap`; without one, `torch.func` transforms go through `aten`. `tags` are
    PyTorch's, such as `cudagraph_unsafe`. A call may pass its last arguments by keyword.

    `portable` is the call in PyTorch's own operators, traceable at any sizes, for `torch.export` under
    `use_backend("aten")`. `torch.onnx.export` takes that too, unless `onnx` gives another.
    """

    def __init__(
        self,
        schema: str,
        fake: Callable[..., Any],
        aten: Callable[..., Any] | None = None,
        vmap: Callable[..., Any] | None = None,
        tags: Sequence[torch.Tag] = (),
        portable: Form = _NOT_FOR_SERVING,
        onnx: Form | None = None,
    ) -> None:
        name, self.op = _define(schema, tags)
        self._standalone = _Standalone(schema, portable, onnx)
        self._names = _argument_names(schema)
        self._aten = without_autocast(aten) if aten else None
        self._has_vmap_rule = vmap is not None
        _LIBRARY.impl(name, self._load_or_fall_back, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The default boxes every call.
        torch.library.register_fake(self.op, _checked_fake(name, fake), lib=_LIBRARY)
        if vmap:
            torch.library.register_vmap(self.op, vmap, lib=_LIBRARY)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = _in_order(self._names, args, keywords)
        if is_compiling():
            return self._standalone(*args) if export.is_standalone() else self.op(*args)
        if is_tracing():
            export.refuse_jit_trace()
        if self._aten is None:
            return self.op(*args)
        if is_under_torch_func():
            return self.op(*args) if self._has_vmap_rule else self._aten(*args)
        if uses_kernels(args[0]) or is_traced(args[0]):
            return self.op(*args)
        return self._aten(*args)

    def _load_or_fall_back(self, *args: Any) -> Any:
        """Runs while the device has no kernel, as when an exported program is a process's first call."""
        device = args[0].device
        if uses_kernels(args[0]):
            key = getattr(torch.DispatchKey, device.type.upper())
            if self.op.has_kernel_for_dispatch_key(key):
                # By key, since a sparse argument or one on another device would lead back here.
                return self.op.redispatch(torch.DispatchKeySet(key), *args)
        if self._aten is None:
            raise RuntimeError(
                f"{self.op} needs the {device.type} kernels, which are not in use. "
                "Run `python -m torch_ops` to see why, or trace the program again on ATen."
            )
        return self._aten(*args)


class Operator:
    """A differentiable operator: an `autograd.Function` over kernels, and its twin in plain ATen.

    `function.forward(ctx, *args)`, `aten(*args)` and `infer(*args)` take the schema's arguments and return
    its results. `infer` calls the kernels and keeps nothing for a backward pass. `aten` is
    differentiable to any order; it is the fallback, and serves `torch.func` and second derivatives.

    Compilers trace through `aten`, unless `traceable` is false: then they see one opaque step forward and
    one backward. That suits a long loop, or shapes that depend on the data. An operator whose last argument
    is `bool sparse` leaves the compiled graph when that is true, since Inductor has no sparse gradients.
    `constants` names arguments that `function` has no gradient for; if one needs it, `aten` runs instead.
    `tags` go on the operator and on those opaque steps. A call may pass its last arguments by keyword.
    `portable` and `onnx` are as for a `Kernel`, and a traceable `aten` is the default for both.
    """

    def __init__(
        self,
        schema: str,
        function: type[torch.autograd.Function],
        aten: Callable[..., Any],
        infer: Callable[..., Any],
        traceable: bool = True,
        constants: tuple[str, ...] = (),
        tags: Sequence[torch.Tag] = (),
        portable: Form | None = None,
        onnx: Form | None = None,
    ) -> None:
        self._standalone = _Standalone(schema, portable or (aten if traceable else _NOT_FOR_SERVING), onnx)
        self._names, self._tags = _argument_names(schema), tags
        self._apply = private.direct_apply(function)
        self._infer = infer
        self.aten = without_autocast(aten)
        self._traced_aten = self.aten if traceable else _opaque(schema, self.aten, infer, tags)
        self._takes_sparse = "bool sparse)" in schema
        self.op = self._register(schema, self._run_in_program)
        # The compiler's disk cache knows a graph by its operators' names, not by what they expand to. So it gets
        # names that tell the back end and the revision, while exported programs get the lasting one.
        self._compiled_op = self._register(schema.replace("(", f".auto_{_REVISION}(", 1), self._run)
        self._compiled_aten_op = self._register(schema.replace("(", f".aten_{_REVISION}(", 1), self._run_aten)
        self._constants = [self._names.index(name) for name in constants]

    def _register(self, schema: str, implementation: Callable[..., Any]) -> Any:
        name, op = _define(schema, self._tags)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _LIBRARY.impl(name, implementation, key)
        return op

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = _in_order(self._names, args, keywords)
        if not is_compiling():
            return export.refuse_jit_trace() if is_tracing() else self._run(*args)
        if private.is_exporting():
            return self._standalone(*args) if export.is_standalone() else self.op(*args)
        if self._takes_sparse and args[-1] and torch.is_grad_enabled():
            return _run_eagerly(self, *args)
        return self._compiled_aten_op(*args) if backends.mode == "aten" else self._compiled_op(*args)

    def on_aten(self, *args: Any, **keywords: Any) -> Any:
        """The same call on the ATen version, for sizes at which that is the faster one."""
        return self.aten(*_in_order(self._names, args, keywords))

    def _run_in_program(self, *args: Any) -> Any:
        """A program that was exported with this operator in it may yet go on to ONNX."""
        return self._standalone(*args) if is_traced(args[0]) and export.is_for_onnx() else self._run(*args)

    def _run(self, *args: Any) -> Any:
        if is_transformed() or not uses_kernels(args[0]):
            return self._run_aten(*args)
        if not (torch.is_grad_enabled() and _any_requires_grad(args)):
            return self._infer(*args)
        for position in self._constants:
            if args[position] is not None and args[position].requires_grad:
                return self._run_aten(*args)
        return self._apply(*args)

    def _run_aten(self, *args: Any) -> Any:
        return self._traced_aten(*args) if is_traced(args[0]) and not is_transformed() else self.aten(*args)


def _any_requires_grad(args: Sequence[Any]) -> bool:
    for arg in args:  # noqa: SIM110  (A generator takes three times as long.)
        if isinstance(arg, Tensor) and arg.requires_grad:
            return True
    return False


@private.outside_the_compiler
def _run_eagerly(operator: Operator, *args: Any) -> Any:
    return operator._run(*args)


def _opaque(
    schema: str, aten: Callable[..., Any], infer: Callable[..., Any], tags: Sequence[torch.Tag]
) -> Callable[..., Any]:
    """`aten` as two kernels. The backward one runs it again, under autograd."""
    name, _, signature = schema.partition("(")
    arguments = signature.partition(") ->")[0]

    def run(*args: Any) -> Any:
        outputs = aten(*args)
        return (
            outputs.contiguous()
            if isinstance(outputs, Tensor)
            else tuple(out.contiguous() for out in outputs)
        )

    def run_backward(*args: Any) -> list[Tensor]:
        *inputs, grads, needs = args
        inputs = [arg.detach().requires_grad_() if needed else arg for arg, needed in zip(inputs, needs)]
        with torch.no_grad():
            results = private.with_autograd(lambda: backward_through(aten, inputs, needs, grads))
        pairs = [
            (arg.new_zeros(arg.shape), grad) for arg, grad, needed in zip(inputs, results, needs) if needed
        ]
        return [zeros if grad is None else zeros.add_(grad) for zeros, grad in pairs]

    forward_kernel = Kernel(f"_{name}_on_aten({signature}", infer, run, tags=tags)
    backward_kernel = Kernel(
        f"_{name}_on_aten_backward({arguments}, Tensor[] grads, bool[] needs) -> Tensor[]",
        lambda *args: [arg.new_empty(arg.shape) for arg, needed in zip(args, args[-1]) if needed],
        run_backward,
        tags=tags,
    )

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            save_arguments(ctx, args)
            return forward_kernel.op(*args)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            results = iter(backward_kernel.op(*saved_arguments(ctx), list(grads), list(ctx.needs_input_grad)))
            return tuple(next(results) if needed else None for needed in ctx.needs_input_grad)

    return Opaque.apply


def save_arguments(ctx: Any, args: Sequence[Any]) -> None:
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
    ctx.options = [None if isinstance(arg, Tensor) else arg for arg in args]


def saved_arguments(ctx: Any) -> list[Any]:
    return [option if tensor is None else tensor for tensor, option in zip(ctx.saved_tensors, ctx.options)]


def needs_aten_backward() -> bool:
    """Whether this backward pass is itself being differentiated or mapped, which kernels cannot serve."""
    return torch.is_grad_enabled() or is_under_torch_func() or private.has_batched_gradients()


def backward_through(
    aten: Callable[..., Any], args: Sequence[Any], needs_grad: Sequence[bool], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """A `Function.backward`'s result, by running `aten(*args)` again. `grads` belong to its first outputs."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases give each argument its own partial derivative, even if it is tied to another one.
        args = [arg.view_as(arg) if needed else arg for arg, needed in zip(args, needs_grad)]
        outputs = aten(*args)
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    pairs = [(out, grad) for out, grad in zip(outputs, grads) if grad is not None and out.requires_grad]
    if not pairs:
        return (None,) * len(args)
    results = iter(
        torch.autograd.grad(
            [out for out, _ in pairs],
            [arg for arg, needed in zip(args, needs_grad) if needed],
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return tuple(next(results) if needed else None for needed in needs_grad)
