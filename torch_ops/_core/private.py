"""Every use of a name that PyTorch keeps private, each with the reason why no public one serves.

Names are looked up when they are used, so that a rename spoils one feature and not the import.
`tests/test_private.py` fails when the meaning of one changes.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.optim import Optimizer


def is_under_torch_func() -> bool:
    """Whether `vmap`, `grad` or another transform is running. PyTorch has no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which only ATen versions serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def _vmap_mode() -> Any:
    return torch._C._parse_dispatch_key("VmapMode")


def has_batched_gradients() -> bool:
    """Whether the older vmap is running, which `is_grads_batched` and vectorised Jacobians use."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_vmap_mode())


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
    return torch.ops.aten._sparse_coo_tensor_unsafe.default(indices, values, shape, **options)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public methods refuse one that is not marked as coalesced."""
    return tensor._indices(), tensor._values()


sparse_values: Callable[[Tensor], Tensor] = operator.methodcaller("_values")


# How often a tensor was written in place. PyTorch has a public way to raise the count, but none to read it.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def will_run_in_this_backward(node: Any) -> bool:
    """Whether the backward pass that is running reaches a node of the graph."""
    return torch._C._will_engine_execute_node(node)


def set_grad_enabled(enabled: bool) -> None:
    """The public context managers add a tenth to an optimizer's small step."""
    torch._C._set_grad_enabled(enabled)


def is_step_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or a profiler waits for the step. Serving them unasked adds a twentieth to a small step."""
    module = sys.modules[Optimizer.__module__]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


# The public functions around the next five sort their tensors by device and dtype again, which doubles the time
# of a small dense step. The one for norms also sums halves in half precision.


def norm_of_each(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)


def multiply_each_(tensors: list[Tensor], factor: float | Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def fused_sgd_(params: Any, grads: Any, buffers: Any, **options: Any) -> None:
    """`options` are `lr`, `weight_decay` and `momentum`."""
    plain: dict[str, Any] = dict(dampening=0, nesterov=False, maximize=False, is_first_step=False)
    torch._fused_sgd_(params, grads, buffers, **plain, **options)


def fused_adagrad_(params: Any, grads: Any, sums: Any, **options: Any) -> None:
    """`options` are `lr`, `weight_decay` and `eps`."""
    steps = [params[0].new_ones((), dtype=torch.float32)] * len(params)  # Only `lr_decay` looks at them.
    torch._fused_adagrad_(params, grads, sums, steps, lr_decay=0, maximize=False, **options)


def fused_adamw_(params: Any, grads: Any, means: Any, squares: Any, steps: Any, **options: Any) -> None:
    """Counts the step too. `options` are `lr`, `weight_decay`, `beta1`, `beta2` and `eps`."""
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options)


def refresh_flat_weights(layer: torch.nn.RNNBase) -> None:
    """Gathers weights that were replaced into cuDNN's one buffer. `flatten_parameters` may see stale ones."""
    layer._update_flat_weights()


def scan(step: Callable[..., Any], state: Any, inputs: Any) -> Any:
    """A loop that an exported program keeps as one. `torch.while_loop` would copy all outputs at each step."""
    return torch._higher_order_ops.scan(step, state, inputs)


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, which would import the compiler along with this package."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
