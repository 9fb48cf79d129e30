"""The one function for large matrix products: half operands where they are faster, and float32 sums."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import HALVES, accumulator_dtype
from .._core.private import is_transformed
from .._core.registration import Kernel, Operator, is_traced, needs_aten_backward


def operand_dtype(input: Tensor, weight: Tensor) -> torch.dtype:
    """What `nn.Linear` would multiply these in: the autocast dtype, or else the weight's."""
    device_type = "cpu" if input.is_cpu else input.device.type
    if weight.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return weight.dtype


def _aten_has_half_products(like: Tensor, operands: torch.dtype) -> bool:
    """Whether ATen multiplies such halves into float32. On a CPU it has only products that round the sums."""
    if not like.is_cuda or torch.version.hip or operands not in HALVES:
        return False
    return operands == torch.float16 or torch.cuda.get_device_capability(like.device) >= (8, 0)


# Whether the back end in use multiplies in `operands`, a half, and not in float32.
has_half_products = Kernel(
    "_has_half_products(Tensor like, ScalarType operands) -> bool",
    fake=lambda like, operands: operands in HALVES,
    aten=_aten_has_half_products,
)

# An uninitialised tensor. On the CPU's kernels, a large one gets huge pages, which are faster to fill.
allocate = Kernel(
    "_allocate(Tensor like, SymInt[] shape, ScalarType dtype) -> Tensor",
    fake=lambda like, shape, dtype: like.new_empty(shape, dtype=dtype),
    aten=lambda like, shape, dtype: like.new_empty(shape, dtype=dtype),
)


def _aten_multiply_into(out: Tensor, a: Tensor, b: Tensor, operands: torch.dtype, add: bool) -> None:
    multiply_add: Any = torch.addmm if out.dim() == 2 else torch.baddbmm
    if _aten_has_half_products(out, operands):
        multiply_add(out, a.to(operands), b.to(operands), out.dtype, beta=int(add), out=out)
    else:
        multiply_add(out, a.to(out.dtype), b.to(out.dtype), beta=int(add), out=out)


# out = a b or out += a b, for matrices or batches of them. `out` has the accumulator's dtype.
multiply_into = Kernel(
    "_multiply_into(Tensor(a!) out, Tensor a, Tensor b, ScalarType operands, bool add) -> ()",
    fake=lambda *_: None,
    aten=_aten_multiply_into,
)


def _aten_product(a: Tensor, b: Tensor, operands: torch.dtype) -> Tensor:
    dtype = accumulator_dtype(operands)
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if a.is_cpu or needs_gradient or is_traced(a) or is_transformed():
        return a.to(dtype) @ b.to(dtype)
    return _kernel_product(a, b, operands)


def _multiply(a: Tensor, b: Tensor, operands: torch.dtype) -> Tensor:
    out = allocate(a, (*a.shape[:-1], b.shape[-1]), accumulator_dtype(operands))
    multiply_into(out, a, b, operands, add=False)
    return out


_kernel_product = Kernel(
    "_product(Tensor a, Tensor b, ScalarType operands) -> Tensor",
    fake=lambda a, b, operands: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=accumulator_dtype(operands)),
    aten=_multiply,
)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, operands: torch.dtype) -> Tensor:
        ctx.save_for_backward(a, b)
        # A gradient has no loss scale to count on, and would underflow in float16.
        ctx.operands = torch.float32 if operands == torch.float16 else operands
        return _kernel_product(a, b, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, _ = ctx.needs_input_grad
        multiply: Any = _aten_product if needs_aten_backward() else _kernel_product
        if multiply is _kernel_product and not is_traced(grad) and has_half_products(grad, ctx.operands):
            grad = allocate(grad, grad.shape, ctx.operands).copy_(grad)  # Once for both products.
        grad_a = multiply(grad, b.mT, ctx.operands).to(a.dtype) if needs_a else None
        grad_b = multiply(a.mT, grad, ctx.operands).to(b.dtype) if needs_b else None
        return grad_a, grad_b, None


# a b in the accumulator's dtype, for matrices or equal batches of them. They may be rounded to `operands`.
product = Operator(
    "product(Tensor a, Tensor b, ScalarType operands) -> Tensor",
    _Product,
    aten=_aten_product,
    infer=_kernel_product,
)
