"""Every use of a name that PyTorch keeps private, each with the reason why no public one serves.

Names are looked up when they are used, so that a rename spoils one feature and not the import.
`tests/test_private.py` fails when the meaning of one changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_under_torch_func() -> bool:
    """Whether `vmap`, `grad` or another transform is running. PyTorch has no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which only ATen versions serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_batched_gradients() -> bool:
    """Whether the older vmap is running, which `is_grads_batched` and vectorised Jacobians use."""
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    return torch._C._dispatch_tls_is_dispatch_key_included(key)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a tracer made the tensor, so that it has a shape and no values."""
    subclasses = torch._subclasses
    return isinstance(tensor, (subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor))


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the layer that prepares for `torch.func`, which is a tenth of a small call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would take a second to import the compiler along with this package."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def with_autograd(function: Callable[[], Any]) -> Any:
    """Calls `function` from inside a kernel, where the dispatcher has switched autograd off."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in (torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.ADInplaceOrView):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        return function()


def assert_on_device(holds: Tensor) -> None:
    """Asserts that a scalar is true without waiting for its device."""
    torch._assert_async(holds)


def sparse_rows(
    indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool | None = None
) -> Tensor:
    """A COO tensor of indices that are known to be valid. In PyTorch 2.11 the public function warns of that."""
    options = dict(
        dtype=values.dtype, layout=torch.sparse_coo, device=values.device, is_coalesced=is_coalesced
    )
    return torch.ops.aten._sparse_coo_tensor_unsafe(indices, values, shape, **options)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public methods refuse one that is not marked as coalesced."""
    return tensor._indices(), tensor._values()
