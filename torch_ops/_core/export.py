"""Programs that run without this library: which kind is being exported, and how a call is refused.

`torch.onnx.export` needs standard ONNX operators, and `torch.export` under `use_backend("aten")` needs
PyTorch's own. Any other exported program calls this library's operators, and so runs on the kernels.
"""

import sys
import traceback
from typing import NoReturn

import torch
from torch import nn

from .._build import backends
from . import private


def is_for_onnx() -> bool:
    """Whether `torch.onnx.export` is running."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()  # It is slow to import.


def is_standalone() -> bool:
    """Whether a program is being exported that must run without this library."""
    return (
        torch.compiler.is_compiling()
        and private.is_exporting()
        and (backends.mode == "aten" or is_for_onnx())
    )


def refuse(what: str, reason: str) -> NoReturn:
    """Ends an export that `is_standalone`, and names the layer that is running."""
    if is_for_onnx():
        raise NotImplementedError(f"{_running_layer()}{what} has no ONNX form: {reason}")
    raise NotImplementedError(
        f"{_running_layer()}{what} has no form in PyTorch's own operators: {reason}. "
        "Outside use_backend('aten') it exports to a program that needs torch_ops."
    )


def refuse_jit_trace() -> NoReturn:
    """A trace would keep the sizes and branches of its one example, and give wrong results for others."""
    raise NotImplementedError(
        f"{_running_layer()}torch_ops does not run under torch.jit.trace or torch.onnx.export(dynamo=False). "
        "Use torch.export, or first replace its layers: torch_ops.to_torch(model), head.to_linear()."
    )


def _running_layer() -> str:
    """The innermost module on the call stack, with its name in the outermost one that has it."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    layers = [owner for owner in owners if isinstance(owner, nn.Module)]
    if not layers:
        return ""
    names = [name for model in layers for name, layer in model.named_modules() if layer is layers[0]]
    name = names[-1].removeprefix("_export_root").removeprefix(".")  # The exporter's wrapper adds that.
    kind = type(layers[0]).__name__
    return f"Layer {name!r} ({kind}): " if name else f"{kind}: "
